"""The output folder of a reproduction: what may be replaced there, and the cache of its jobs.

Until every job is done, only the cache is written. An interruption therefore leaves earlier
results as they were.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from normprobe.errors import NormProbeError
from normprobe.record import prepare_folder
from normprobe.report.page import REPORT
from normprobe.studies.catalogue import all_studies
from normprobe.studies.markdown import README, is_foreign

RESULTS = "results.json"
_CACHE = ".normprobe-cache"
_UNFINISHED = "unfinished.json"
_STEM = "reproduce"


def choose_folder(out: Path | None, ids: Sequence[str], setup: str, *, overwrite: bool) -> Path:
    """`out`; else the newest default folder where the same work was cut off; else a new one."""
    folder = prepare_folder(out, overwrite=True, stem=_STEM)
    if out is None:
        earlier = sorted(folder.parent.glob(f"{_STEM}-*"), reverse=True)
        folder = next((path for path in earlier if _was_cut_off(path, ids, setup)), folder)
    # Study pages may be there already if the cut came while they were being written.
    resumes = _was_cut_off(folder, ids, setup) and not (folder / REPORT).exists()
    prepare_folder(folder, overwrite=overwrite or resumes, stem=_STEM)
    for page in (folder, *(folder / name for name in ids)):
        prepare_folder(page, overwrite=overwrite or resumes, stem=_STEM)
        if is_foreign(page / README):
            raise NormProbeError(
                f"{page / README} was not written by normprobe, and would be replaced. "
                "Choose another --out."
            )
    return folder


@contextmanager
def open_cache(folder: Path, ids: Sequence[str], setup: str, *, reuse: bool) -> Iterator[Path]:
    """The folder for this set-up's jobs: empty, unless work resumes or is to be reused."""
    cache = folder / _CACHE / setup
    resumes = (cache / _UNFINISHED).exists()
    cache.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = _lock(folder).acquire(timeout=0)
    except Timeout:
        raise NormProbeError(f"Another `normprobe reproduce` is writing to {folder}.") from None
    with lock:
        if cache.exists() and not (resumes or reuse):
            shutil.rmtree(cache)
        cache.mkdir(exist_ok=True)
        (cache.parent / ".gitignore").write_text("*\n")
        (cache / _UNFINISHED).write_text(json.dumps(list(ids)))
        yield cache
        (cache / _UNFINISHED).unlink()


def other_reports(folder: Path) -> list[Path]:
    """The subfolders with a report that is not a study's. The index links to them."""
    found = (page.parent for page in folder.glob(f"*/{REPORT}"))
    return sorted(path for path in found if path.name not in all_studies())


def _was_cut_off(folder: Path, ids: Sequence[str], setup: str) -> bool:
    with suppress(OSError):  # No marker; or the lock is held, so the work is still going on.
        marker = (folder / _CACHE / setup / _UNFINISHED).read_text()
        with _lock(folder).acquire(timeout=0):
            return marker == json.dumps(list(ids))
    return False


def _lock(folder: Path) -> FileLock:
    return FileLock(folder / _CACHE / "lock")
