"""The `normprobe` command: wiring only, one verb a file."""
