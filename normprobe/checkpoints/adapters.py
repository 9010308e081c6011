"""The size of what a LoRA adapter adds to a weight, which neither of its factors shows."""

import math
import re
from typing import Any

from torch import Tensor

from normprobe.checkpoints.checkpoint import Checkpoint
from normprobe.checkpoints.stored import whole

ADAPTER_PREFIX = "base_model.model."
_SECOND_FACTOR = re.compile(r"(?P<module>.*)\.lora_(embedding_B|B\.weight)")


def adapter_norms(checkpoint: Checkpoint) -> dict[str, float]:
    """‖scale · B·A‖ by the name of B. Empty without an adapter_config.json to give the scale."""
    if "lora_alpha" not in checkpoint.adapter:
        return {}
    norms = {}
    for name, second in checkpoint.tensors.items():
        first = checkpoint.tensors.get(re.sub(r"(lora_(embedding_)?)B", r"\1A", name))
        if (match := _SECOND_FACTOR.fullmatch(name)) and first:
            a, b = (whole(factor).double().flatten(1) for factor in (first, second))
            if len(a) == b.shape[1]:
                scale = _scale(checkpoint.adapter, match["module"], rank=len(a))
                norms[name] = abs(scale) * _product_norm(b, a)
    return norms


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    module = module.removeprefix(ADAPTER_PREFIX)
    special = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in special if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha: float = next(alphas, config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _product_norm(b: Tensor, a: Tensor) -> float:
    """‖BA‖² = Σ (BᵀB ∘ AAᵀ), which needs only rank × rank matrices."""
    return float(((b.T @ b) * (a @ a.T)).sum().clamp(min=0).sqrt())
