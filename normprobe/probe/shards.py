"""What one rank holds of a tensor, and which tensors cannot be read at all."""

import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from normprobe.probe import private

FSDP1 = "FSDP1 flattens and shards it; not supported (FSDP2, fully_shard, is)"
PARTIAL = "each rank holds a partial sum of it"


def is_distributed(tensor: Tensor) -> bool:
    if type(tensor) is Tensor:
        return False
    # If nobody has imported DTensor there is none, and the import is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Tensor) -> Tensor | None:
    """This rank's values as a dense tensor that can be reduced. None for a partial sum."""
    if type(tensor) not in (Tensor, nn.Parameter):
        if is_distributed(tensor):
            sharded: Any = tensor
            if any(placement.is_partial() for placement in sharded.placements):
                return None
            tensor = sharded.to_local()
        if hasattr(tensor, "trigger_wait"):  # the result of a collective still under way
            tensor = tensor.trigger_wait()
    if tensor.is_nested:
        return torch.cat([sequence.reshape(-1, sequence.shape[-1]) for sequence in tensor.unbind()])
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.cpu() if tensor.is_mps else tensor  # Apple's GPUs have no float64.


def shard_count(tensor: Tensor) -> int:
    """How many ranks hold distinct pieces of it."""
    if not is_distributed(tensor):
        return 1
    sharded: Any = tensor
    cuts = zip(sharded.placements, sharded.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in cuts if not placement.is_replicate())


def mesh_size(tensor: Tensor) -> int:
    sharded: Any = tensor
    return int(sharded.device_mesh.size()) if is_distributed(tensor) else 1


def tensor_parallel_size(parameters: list[nn.Parameter], fsdp2_groups: list[Any]) -> int:
    """The size of the parameters' mesh, apart from the dimensions that FSDP2 adds."""
    data_parallel: int = max((group.mesh_info.mesh.size() for group in fsdp2_groups), default=1)
    return max(max(map(mesh_size, parameters), default=1) // data_parallel, 1)


def uses_fsdp1(model: nn.Module) -> bool:
    marks = ("_fsdp_flattened", "_is_flat_param")
    return any(hasattr(parameter, mark) for parameter in model.parameters() for mark in marks)


def unreadable_because(parameter: nn.Parameter) -> str | None:
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return "it holds no data: it is lazy, offloaded or on the meta device"
    if hasattr(parameter, "ds_id") or (parameter.numel() == 0 and not is_distributed(parameter)):
        return "it is an empty placeholder, as DeepSpeed ZeRO-3 leaves; not supported"
    if getattr(parameter, "tensor_model_parallel", False):
        return "it is split across ranks without DTensor; not supported"
    plain = type(parameter.data) is Tensor or is_distributed(parameter)
    numeric = parameter.is_floating_point() or parameter.is_complex()
    if not (plain and numeric) or parameter.itemsize == 1 or hasattr(parameter, "quant_state"):
        return f"it is stored quantized ({parameter.dtype}), so its numbers are not the weights"
    if not is_distributed(parameter) and not (
        parameter.is_sparse or parameter.untyped_storage().size()
    ):
        return "its memory has been released, as sharding and offloading do"
    return None


def sharded_originals(
    parameters: dict[str, nn.Parameter], groups: list[Any]
) -> dict[str, nn.Parameter]:
    originals = private.fsdp2_originals(groups)
    return {name: originals.get(id(p), p) for name, p in parameters.items()}
