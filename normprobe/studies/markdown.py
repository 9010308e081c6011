"""The same pages as Markdown, which GitHub shows where it would not show HTML."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from normprobe.report.chart import Chart
from normprobe.report.figure_files import FOLDER
from normprobe.report.page import REPORT
from normprobe.studies.overview import overview
from normprobe.studies.pages import (
    CRITERIA_HEADER,
    OTHERS,
    RULE,
    charts_of,
    criterion_row,
    main_chart,
    tally,
)
from normprobe.studies.verdict import Result

README = "README.md"
_SIGNATURE = "<!-- Written by normprobe reproduce. Edits will be lost. -->"
_ABOUT = (
    "Each measures a published claim again on small models. Its page gives the setting and the "
    f"criteria, and [{REPORT}]({REPORT}) is this index for a browser."
)


def is_foreign(path: Path) -> bool:
    """Whether this is somebody's own README, which must not be replaced."""
    return path.exists() and not (
        path.is_file() and path.read_bytes().startswith(_SIGNATURE.encode())
    )


def study_markdown(result: Result, caveat: str, facts: Mapping[str, str]) -> str:
    study = result.study
    parts = [f"# {study.id}", _plain(f"{study.claim} ({study.source})"), "## Measured"]
    parts.append(_plain(result.measured))
    if result.reason is None:
        parts += [_plain(study.setting), caveat]
        parts += [_image(chart) for chart in charts_of(result)]
        rows = [[_plain(cell) for cell in criterion_row(check)] for check in result.checks]
        parts += [f"## Verdict: {result.verdict}", _table(CRITERIA_HEADER, rows), RULE]
        parts += ["## How this setting differs", _bullets(study.differences), _facts(facts)]
    return _document(parts)


def index_markdown(
    results: Sequence[Result], caveat: str, facts: Mapping[str, str], others: Sequence[Path] = ()
) -> str:
    # GitHub would shrink a figure in a cell to a thumbnail, so the figures follow the table.
    rows, figures = [], []
    for result in results:
        name, figure = result.study.id, ""
        if chart := main_chart(result):
            figure = f"[below](#{name})"
            figures += [f"## {name}", _image(chart)]
        claim, measured = _plain(result.study.claim), _plain(result.measured)
        rows.append(
            [f"[{name}]({name}/{README})", claim, measured, f"**{result.verdict}**", figure]
        )
    table = _table(["study", "claim", "measured", "verdict", "figure"], rows)
    files = "[results.json](results.json) has every seed's value."
    parts = ["# Studies", f"{tally(results)} {_ABOUT}", caveat]
    if chart := overview(results):
        parts.append(_image(chart))
    if others:
        parts.append(f"{OTHERS}: {', '.join(_link(other) for other in others)}.")
    return _document([*parts, table, f"{RULE} {files}", *figures, _facts(facts)])


def _image(chart: Chart) -> str:
    return f"![{_plain(chart.title)}]({FOLDER}/{chart.name}.png)"


def _link(folder: Path) -> str:
    """To its README if it has one, and else to its page and its figures, which GitHub can show."""
    name, path = _plain(folder.name), quote(folder.name)
    if (folder / README).is_file():
        return f"[{name}]({path}/{README})"
    figures = f" ([figures]({path}/{FOLDER}))" if (folder / FOLDER).is_dir() else ""
    return f"[{name}]({path}/{REPORT}){figures}"


def _document(parts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, [_SIGNATURE, *parts])) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {_plain(item)}" for item in items)


def _facts(facts: Mapping[str, str]) -> str:
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    return f"## How it was made\n\n{_bullets(lines)}"


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|])", r"\\\1", " ".join(text.split()))
