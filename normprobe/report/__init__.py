"""Runs as people read them: one offline page, and a PNG of each figure."""

from normprobe.report.write import notebook_html, write_report

__all__ = ["notebook_html", "write_report"]
