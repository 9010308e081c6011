"""Opens the stored runs that a report is asked for, and keeps a copy beside the report."""

import re
from collections.abc import Sequence
from pathlib import Path

from normprobe.errors import NormProbeError
from normprobe.record import Run, load_run
from normprobe.record.storage import MANIFEST, holds_run
from normprobe.report.subject import MOST_RUNS, distinct


def run_folders(paths: Sequence[Path]) -> list[Path]:
    """Each path that is not itself a run stands for the runs in its subfolders."""
    folders = []
    for path in (path.expanduser() for path in paths):
        path = path.parent if path.name == MANIFEST and path.is_file() else path
        inside = [] if holds_run(path) else [found.parent for found in path.glob(f"*/{MANIFEST}")]
        folders += sorted(inside, key=_natural_order) or [path]
    if len(folders) > MOST_RUNS:
        raise NormProbeError(f"A report takes 1 to {MOST_RUNS} runs, and got {len(folders)}.")
    return folders


def load_runs(folders: Sequence[Path]) -> list[Run]:
    """Runs that share a name are named after as much of their path as tells them apart."""
    runs = [load_run(folder) for folder in folders]
    names = [run.info.name for run in runs]
    paths = [folder.resolve().parts for folder in folders]
    for run, path in zip(runs, paths, strict=True):
        rivals = {p for p, name in zip(paths, names, strict=True) if name == run.info.name} - {path}
        if rivals:
            tails = (path[-length:] for length in range(1, len(path) + 1))
            tail = next(t for t in tails if all(rival[-len(t) :] != t for rival in rivals))
            run.info.name = "/".join(tail)
    return runs


def holds_only(out: Path, folders: Sequence[Path]) -> bool:
    """Whether `out` is the home of these very runs, so that a report there replaces no run."""
    sources = {folder.resolve() for folder in folders}
    out = out.expanduser().resolve()
    return out in sources or all(source.parent == out for source in sources)


def copy_runs(runs: Sequence[Run], folders: Sequence[Path], out: Path, *, overwrite: bool) -> None:
    """Store one run in `out`, or several in a subfolder each. No source is ever written to."""
    if holds_only(out, folders):
        return
    names = distinct(
        [re.sub(r"[^\w.-]+", "-", r.info.name).strip("-.")[:60] or "run" for r in runs]
    )
    targets = [out / name for name in names] if len(runs) > 1 else [out]
    sources = {folder.resolve() for folder in folders}
    for run, target in zip(runs, targets, strict=True):
        if target.resolve() not in sources:
            run.save(target, overwrite=overwrite)


def _natural_order(path: Path) -> list[tuple[int, str]]:
    parts = re.split(r"(\d+)", path.name)
    return [(int(part), "") if part.isdecimal() else (0, part) for part in parts]
