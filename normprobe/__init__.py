"""Why a Transformer will not train, layer by layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from normprobe.errors import NormProbeError, NormProbeWarning

if TYPE_CHECKING:
    from normprobe.checkpoints import scan_checkpoints
    from normprobe.diagnosis import Finding, diagnose
    from normprobe.probe import Probe, snapshot
    from normprobe.record import Run, load_run
    from normprobe.report import write_report

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "NormProbeError",
    "NormProbeWarning",
    "Probe",
    "Run",
    "diagnose",
    "load_run",
    "scan_checkpoints",
    "snapshot",
    "write_report",
]

# Loaded on first use, so that reading and reporting a run never import torch.
_HOMES = {
    "Finding": "diagnosis",
    "Probe": "probe",
    "Run": "record",
    "diagnose": "diagnosis",
    "load_run": "record",
    "scan_checkpoints": "checkpoints",
    "snapshot": "probe",
    "write_report": "report",
}
_SUBPACKAGES = ("integrations", "reference", "studies")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"normprobe.{name}")
    if name in _HOMES:
        return getattr(import_module(f"normprobe.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'normprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
