"""Turns a `Page` into one HTML file that needs no network, with a PNG of each chart."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from normprobe.errors import NormProbeError
from normprobe.report import svg, theme
from normprobe.report.chart import Chart
from normprobe.report.document import Card, Folded, Page, Part
from normprobe.report.figure_files import FOLDER, figure_names, write_figures
from normprobe.report.plot import Drawing, draw

REPORT = "report.html"


def write_page(page: Page, folder: str | PathLike[str]) -> Path:
    """Write `report.html` and `figures/*.png` into `folder`, and return the path of the first."""
    folder = Path(folder).expanduser()
    drawings = _drawings(page)
    try:
        names = figure_names(drawings, folder)
        html = _render(page, drawings, [f"{FOLDER}/{name}" for name in names])
        write_figures(drawings, names, folder)
        # A browser that reloads meanwhile sees the old page or the new, never half of one.
        draft = folder / f".{REPORT}.part"
        draft.write_text(html, encoding="utf-8", errors="replace")
        return draft.replace(folder / REPORT)
    except OSError as error:
        raise NormProbeError(f"Cannot write the report to {folder}: {error}.") from error


def page_html(page: Page) -> str:
    """The page alone, with no files beside it."""
    drawings = _drawings(page)
    return _render(page, drawings, [""] * len(drawings))


def _drawings(page: Page) -> list[Drawing]:
    return [draw(chart) for section in page.sections for chart in _charts(section.parts)]


def _charts(parts: Iterable[Part | None]) -> Iterator[Chart]:
    for part in parts:
        if isinstance(part, Chart):
            yield part
        elif isinstance(part, Card):
            yield from _charts([part.chart])
        elif isinstance(part, Folded):
            yield from _charts(part.parts)


def _render(page: Page, drawings: Sequence[Drawing], links: Sequence[str]) -> str:
    drawn = {id(d.chart): (d, link) for d, link in zip(drawings, links, strict=True)}
    template = _environment().get_template("page.html")
    return template.render(page=page, drawn=lambda chart: drawn[id(chart)])


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, Integral) else theme.number(float(value))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("normprobe.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"svg": svg, "theme": theme}
    environment.filters |= {
        "kind": lambda part: type(part).__name__,
        "figure": _figure,
        "link": lambda href: quote(href, safe="/#"),
        "across": lambda fraction: f"{fraction:.2%}",
        "down": lambda fraction: f"{1 - fraction:.2%}",
    }
    environment.tests["numeric"] = lambda value: isinstance(value, Real)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
