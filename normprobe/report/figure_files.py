"""Keeps `figures/` in step with its page, and leaves the user's own files in it alone."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from normprobe.report.chart import Chart
from normprobe.report.png import png_bytes

FOLDER = "figures"


def figure_names(charts: Sequence[Chart], folder: Path) -> list[str]:
    """A file name for each chart, taken neither by another nor by a file of the user's."""
    taken = {path.name.lower() for path in (folder / FOLDER).glob("*") if not _is_ours(path)}
    names = []
    for chart in charts:
        stem = re.sub(r"[^a-z0-9]+", "-", chart.name.lower()).strip("-")[:80] or "figure"
        options = (f"{stem}.png" if copy == 1 else f"{stem}-{copy}.png" for copy in count(1))
        names.append(next(name for name in options if name not in taken))
        taken.add(names[-1])
    return names


def write_figures(charts: Sequence[Chart], names: Sequence[str], folder: Path) -> None:
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    for chart, name in zip(charts, names, strict=True):
        (folder / FOLDER / name).write_bytes(png_bytes(chart, {"Software": _signature(name)}))
    for path in (folder / FOLDER).glob("*.png"):
        if path.name not in names and _is_ours(path):
            path.unlink()


def _signature(name: str) -> str:
    # It holds the name, so that a figure which the user renamed or copied counts as theirs.
    return f"normprobe <{name}>"


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return _signature(path.name).encode(errors="replace") in file.read(512)
