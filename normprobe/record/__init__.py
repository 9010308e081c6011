"""The stored run: the seam between measuring, which needs torch, and explaining, which does not."""

from normprobe.record.folder import erase_run, prepare_folder
from normprobe.record.layout import MODEL, Kind, Layout, Placement, Role, Site, Stack
from normprobe.record.manifest import Info, Unmeasured
from normprobe.record.metrics import METRICS, Metric, metric_label
from normprobe.record.recorder import Recorder
from normprobe.record.run import Run, load_run
from normprobe.record.table import Table

__all__ = [
    "METRICS",
    "MODEL",
    "Info",
    "Kind",
    "Layout",
    "Metric",
    "Placement",
    "Recorder",
    "Role",
    "Run",
    "Site",
    "Stack",
    "Table",
    "Unmeasured",
    "erase_run",
    "load_run",
    "metric_label",
    "prepare_folder",
]
