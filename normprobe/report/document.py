"""What a page says, as data. Every string is plain text, and stays so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from normprobe.report.chart import Chart
from normprobe.report.theme import Pen

Tone = Literal["error", "warning", "note", "good", "plain"]


@dataclass(frozen=True)
class Cell:
    """A table cell that is more than text: a badge, a link, or a name with its colour."""

    text: str
    tone: Tone | None = None
    href: str | None = None
    pen: Pen | None = None


class Ratio(float):
    """A number in a table that reads as 2.6× or 1/940."""


@dataclass(frozen=True)
class Grid:
    """A table. Numbers are formatted and aligned, and None reads "not measured"."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str | float | None]]
    caption: str = ""


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Terms and their values. Those with an empty value are left out."""

    items: Mapping[str, str]


@dataclass(frozen=True)
class Card:
    """A statement set apart, such as a finding or a claim, beside the chart that shows it."""

    tone: Tone
    badge: str
    title: str
    text: str
    where: str = ""
    #: What stands between backticks is set as code.
    advice: str = ""
    chart: Chart | None = None
    #: A card with an anchor gets a link beside the page's headline.
    anchor: str = ""


@dataclass(frozen=True)
class Folded:
    summary: str
    parts: Sequence["Part"]


#: A string is a paragraph.
Part = str | Chart | Grid | Bullets | Facts | Card | Folded


@dataclass(frozen=True)
class Section:
    """A section with no parts is left out."""

    title: str
    parts: Sequence[Part]

    @classmethod
    def of(cls, title: str, *parts: Part | None) -> "Section":
        return cls(title, [part for part in parts if part is not None])


@dataclass(frozen=True)
class Page:
    """`headline` is the one sentence to take away, and `badge` its verdict in a word or two."""

    title: str
    headline: str
    sections: Sequence[Section]
    subtitle: str = ""
    tone: Tone = "plain"
    badge: str = ""
    #: A few key figures under the headline, by their label.
    figures: Mapping[str, str] = field(default_factory=dict)
