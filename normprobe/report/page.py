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
from normprobe.report.document import Card, Folded, Page, Part, Ratio
from normprobe.report.figure_files import FOLDER, figure_names, write_figures
from normprobe.report.plot import draw

REPORT = "report.html"
_MOST_LINKS = 12


def write_page(page: Page, folder: str | PathLike[str]) -> Path:
    """Write `report.html` and `figures/*.png` into `folder`, and return the path of the first."""
    folder = Path(folder).expanduser()
    charts = _charts(page)
    try:
        names = figure_names(charts, folder)
        html = _render(page, [f"{FOLDER}/{name}" for name in names])
        write_figures(charts, names, folder)
        # A browser that reloads meanwhile sees the old page or the new, never half of one.
        draft = folder / f".{REPORT}.part"
        draft.write_text(html, encoding="utf-8", errors="replace")
        return draft.replace(folder / REPORT)
    except OSError as error:
        raise NormProbeError(f"Cannot write the report to {folder}: {error}.") from error


def page_html(page: Page) -> str:
    """The page alone, with no files beside it."""
    return _render(page, [""] * len(_charts(page)))


def _within(parts: Iterable[Part]) -> Iterator[Part]:
    for part in parts:
        yield part
        if isinstance(part, Folded):
            yield from _within(part.parts)
        elif isinstance(part, Card) and part.chart:
            yield part.chart


def _parts(page: Page) -> Iterator[Part]:
    return _within(part for section in page.sections for part in section.parts)


def _charts(page: Page) -> list[Chart]:
    return [part for part in _parts(page) if isinstance(part, Chart)]


def _render(page: Page, links: Sequence[str]) -> str:
    link_of = dict(zip(map(id, _charts(page)), links, strict=True))
    linked = [part for part in _parts(page) if isinstance(part, Card) and part.anchor]
    return (
        _environment()
        .get_template("page.html")
        .render(
            page=page,
            linked=linked[:_MOST_LINKS] if len(linked) > 1 else [],
            drawn=lambda chart: (draw(chart), link_of[id(chart)]),
        )
    )


def _figure(value: float) -> str:
    if isinstance(value, Ratio):
        return theme.ratio(value)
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
