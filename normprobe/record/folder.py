"""Chooses and checks a command's output folder, before any long work."""

import re
import tempfile
from contextlib import closing
from datetime import datetime
from pathlib import Path

from normprobe.errors import NormProbeError
from normprobe.record.storage import MANIFEST, Writer

_RESULTS = (MANIFEST, f"*/{MANIFEST}", "report.html", "results.json")


def prepare_folder(out: Path | None, *, overwrite: bool, stem: str) -> Path:
    """A folder that can be written: `out`, or a new one named after `stem`.

    Nothing is created or deleted in `out`, so a command that fails later leaves it as it was.
    """
    if out is None:
        name = re.sub(r"[^\w.-]+", "-", stem).strip("-.")[:60]
        out = base = Path("normprobe-out", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
        copies = 1
        while out.exists():
            copies += 1
            out = base.with_name(f"{base.name}-{copies}")
    out = out.expanduser()
    try:
        nearest = next(path for path in [out, *out.absolute().parents] if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise NormProbeError(f"Cannot write to {out}: {error.strerror}.") from error
    if not overwrite and any(any(out.glob(pattern)) for pattern in _RESULTS):
        raise NormProbeError(
            f"{out} already holds a run. Choose another --out, or replace it with --overwrite."
        )
    return out


def erase_run(folder: Path) -> None:
    """Delete the run stored in `folder`, and nothing else there. Refused while it is written."""
    with closing(Writer(folder)) as writer:
        writer.erase_steps()
        (folder / MANIFEST).unlink(missing_ok=True)
