"""Checkpoint files, series of them, and the models that they belong to.

`formats` indexes a file, `checkpoint` picks out its weights, `locate` and `series` find and order
several, and `scan` streams their norms. `models` builds the model and a loss, for `gradients`.
"""

from normprobe.checkpoints.inspection import Request, inspect_model, usable_device
from normprobe.checkpoints.scan import scan_checkpoints

__all__ = ["Request", "inspect_model", "scan_checkpoints", "usable_device"]
