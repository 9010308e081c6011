"""Measures a live model. docs/architecture.md tells how the files fit together."""

from normprobe.probe.probe import Probe
from normprobe.probe.snapshot import snapshot

__all__ = ["Probe", "snapshot"]
