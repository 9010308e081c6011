"""Finds the loss in a model's output. The compiler traces this."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from normprobe.probe.tally import Statistics


def loss_statistics(
    output: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: tuple[tuple[int, str], ...]
) -> Statistics:
    """`labels` has the position and name of each argument that takes labels."""
    given = [args[i] if i < len(args) else kwargs.get(name) for i, name in labels]
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple | list) and any(value is not None for value in given):
        # Without labels, a scalar beside the logits is an auxiliary loss, not the loss.
        scalars = [item for item in loss if isinstance(item, Tensor) and item.dim() == 0]
        loss = scalars[0] if len(scalars) == 1 else None
    if not isinstance(loss, Tensor) or loss.dim() != 0 or not loss.is_floating_point():
        return {}
    # A copy, since loops divide the loss in place.
    value = loss.detach().float().clone() if loss.itemsize < 8 else loss.detach().clone()
    if kwargs.get("num_items_in_batch") is not None:
        return {"loss_share": value}  # Hugging Face has divided it by the whole step's tokens.
    return {"loss": value, "loss/n": 1.0}
