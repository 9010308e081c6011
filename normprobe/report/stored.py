"""Opens the stored runs that a report is asked for, and keeps a copy beside the report."""

import re
from collections.abc import Sequence
from pathlib import Path

from normprobe.errors import NormProbeError
from normprobe.record import Run, erase_run, load_run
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
    for folder in folders:
        if not holds_run(folder):
            load_run(folder)  # It says what is wrong, before any long run is read.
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


def is_home(out: Path, folders: Sequence[Path]) -> bool:
    """Whether `out` holds these runs and no other results, so that a report there loses nothing."""
    sources = {folder.resolve() for folder in folders}
    out = out.expanduser().resolve()
    if holds_run(out):
        return sources == {out}
    inside = {found.parent.resolve() for found in out.glob(f"*/{MANIFEST}")}
    return sources == inside and not (out / "results.json").exists()


def copy_runs(runs: Sequence[Run], folders: Sequence[Path], out: Path, *, overwrite: bool) -> None:
    """Store one run in `out`, or several in a subfolder each. No source is ever written to."""
    out, sources = out.resolve(), [folder.resolve() for folder in folders]
    if len(runs) == 1:
        if sources[0] != out and not is_home(out, sources):
            runs[0].save(out, overwrite=overwrite)
        return
    taken = [source.name for source in dict.fromkeys(sources) if source.parent == out]
    away = [run for run, source in zip(runs, sources, strict=True) if source.parent != out]
    names = [re.sub(r"[^\w.-]+", "-", run.info.name).strip("-.")[:60] or "run" for run in away]
    for run, name in zip(away, distinct([*taken, *names])[len(taken) :], strict=True):
        if (out / name).resolve() not in sources:
            run.save(out / name, overwrite=overwrite)
    if overwrite and holds_run(out) and out not in sources:
        erase_run(out)  # Or it would pass for one of the runs of the new report.


def _natural_order(path: Path) -> list[tuple[int, str]]:
    parts = re.split(r"(\d+)", path.name)
    return [(int(part), "") if part.isdecimal() else (0, part) for part in parts]
