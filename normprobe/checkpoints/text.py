"""The text that models are measured on."""

from pathlib import Path
from pydoc_data.topics import topics

from normprobe.errors import NormProbeError

#: The rest of a longer file is not read, so that a whole corpus can be given.
MAX_CHARACTERS = 50_000_000


def read_text(path: Path | None) -> str:
    """The UTF-8 text of `path`, or for None the language reference that Python ships."""
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics))
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except OSError as error:
        raise NormProbeError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise NormProbeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not text.strip():
        raise NormProbeError(f"{path} holds no text.")
    return text


def describe_text(path: Path | None) -> str:
    return "Python's language reference (pydoc_data.topics)" if path is None else path.name
