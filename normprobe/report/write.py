"""The entry points: a report in a folder, or in a notebook."""

from collections.abc import Iterable
from html import escape
from os import PathLike
from pathlib import Path

from normprobe.record import Run
from normprobe.report.comparison import Comparison
from normprobe.report.comparison_page import comparison_page
from normprobe.report.document import Page
from normprobe.report.page import page_html, write_page
from normprobe.report.run_page import run_page
from normprobe.report.subject import subjects_of


def write_report(run_or_runs: Run | Iterable[Run], folder: str | PathLike[str]) -> Path:
    """Write `report.html` and `figures/*.png` into `folder`, and return the path of the page.

    Several runs give a comparison, with the first as its baseline. An earlier report in the
    folder is replaced, figures and all. A stored run and any other file are left as they are.
    """
    return write_page(report_page(Comparison(subjects_of(run_or_runs))), folder)


def report_page(comparison: Comparison) -> Page:
    first, *others = comparison.subjects
    return comparison_page(comparison) if others else run_page(first)


def notebook_html(run: Run) -> str:
    """The report in a frame of its own, so that its styles and the notebook's stay apart."""
    page = page_html(run_page(subjects_of(run)[0]))
    return (
        f'<iframe title="{escape(repr(run))}" sandbox="allow-scripts" srcdoc="{escape(page)}" '
        'style="box-sizing:border-box;width:100%;height:780px;border:1px solid #8884;'
        'border-radius:8px"></iframe>'
    )
