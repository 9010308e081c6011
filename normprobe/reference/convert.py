"""Turns a Pre-LN model into one with a cheaper norm and the same logits (arXiv:2305.14858)."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from normprobe.errors import NormProbeError
from normprobe.reference.model import Transformer


@torch.no_grad()
def convert_pre_ln(model: Transformer, variant: Literal["rmsnorm", "pre-crmsnorm"]) -> Transformer:
    """A new model that computes what `model` does.

    Each norm's gain and bias move into the matrices that read it. Everything that writes to the
    stream is centred, so the stream has zero mean and LayerNorm has no mean to remove. The
    compressed form then drops the last coordinate, which is minus the sum of the others.
    """
    if model.variant.name != "pre-ln" or variant not in ("rmsnorm", "pre-crmsnorm"):
        raise NormProbeError(
            f"Only pre-ln converts, to rmsnorm or pre-crmsnorm; got {model.variant.name} "
            f"to {variant}."
        )
    # The head must be free to differ from the embedding, and to take up the last norm's bias.
    converted = Transformer(variant, replace(model.config, tied=False, head_bias=True))
    converted.to(model.head.weight).train(model.training)
    old, new = model.state_dict(), converted.state_dict()
    compressed = converted.variant.compressed

    def centred(tensor: Tensor, dim: int) -> Tensor:
        tensor = tensor - tensor.mean(dim, keepdim=True)
        return tensor.narrow(dim, 0, tensor.shape[dim] - compressed)

    for name in ("embedding.weight", "embedding.positions"):
        new[name].copy_(centred(old[name], 1))
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear):
            continue
        weight, bias = layer.weight, old.get(f"{name}.bias", 0)
        if name.endswith((".output", ".down")):
            weight, bias = centred(weight, 0), centred(bias, 0)
        else:
            norm = _norm_read_by(name, model)
            weight, bias = weight * old[f"{norm}.weight"], bias + weight @ old[f"{norm}.bias"]
            weight = weight[:, :-1] - weight[:, -1:] if compressed else weight
        new[f"{name}.weight"].copy_(weight)
        if not name.endswith(".key"):  # The softmax ignores a key's bias.
            new[f"{name}.bias"].copy_(bias)
    return converted


def _norm_read_by(layer: str, model: Transformer) -> str:
    if layer == "head":
        return "decoder.final_norm" if model.config.has_decoder else "encoder.final_norm"
    if layer.endswith(("cross_attention.branch.key", "cross_attention.branch.value")):
        return "encoder.final_norm"
    return f"{layer.rpartition('.branch.')[0]}.in_norm"
