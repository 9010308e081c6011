"""One claim a file. Each file defines `STUDY`, and is found by being here."""
