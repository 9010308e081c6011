"""The wrapper around every place where training calls into the probe."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from normprobe.errors import NormProbeWarning
from normprobe.probe import private


class Guarded(Protocol):
    @property
    def listening(self) -> bool: ...
    def fault(self, error: Exception) -> None: ...


_Self = TypeVar("_Self", bound=Guarded)
_Arguments = ParamSpec("_Arguments")


def guarded(
    method: Callable[Concatenate[_Self, _Arguments], None],
) -> Callable[Concatenate[_Self, _Arguments], None]:
    """Runs `method` unseen by autograd, the compiler and torch's modes, and absorbs its errors."""

    def unseen(self: _Self, /, *args: Any, **kwargs: Any) -> None:
        if not self.listening:
            return
        grad_was_enabled = torch.is_grad_enabled()
        private.set_grad_enabled(False)
        try:
            with private.without_function_modes():
                if private.dispatch_modes():
                    with private.without_dispatch_modes():
                        method(self, *args, **kwargs)
                else:
                    method(self, *args, **kwargs)
        except NormProbeWarning:
            raise  # Only where the user has turned warnings into errors.
        except Exception as error:
            self.fault(error)
        finally:
            private.set_grad_enabled(grad_was_enabled)

    uncompiled = private.never_compiled(unseen)

    # Turning the compiler off costs as much as a small reduction, so it is done only if it is on.
    @functools.wraps(method)
    @private.compiled_only_inline
    def wrapper(self: _Self, /, *args: Any, **kwargs: Any) -> None:
        compiler_is_on = torch.compiler.is_dynamo_compiling() or private.compiler_callback()
        (uncompiled if compiler_is_on else unseen)(self, *args, **kwargs)

    return wrapper
