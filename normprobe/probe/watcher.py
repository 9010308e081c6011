"""Shows a callback every torch function that a pass calls, and changes none."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from normprobe.structure import op_name


class Watcher(TorchFunctionMode):
    """`on_operation` gets the function's name, its arguments and its result."""

    def __init__(self, on_operation: Callable[[str, tuple[Any, ...], Any, Any], None]) -> None:
        super().__init__()
        self._on_operation = on_operation

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and (
            result is None or not isinstance(result, int | torch.Size | torch.dtype | torch.device)
        ):
            self._on_operation(op_name(func), args, kwargs or {}, result)
        return result
