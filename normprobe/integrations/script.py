"""Probes a training script that has never heard of normprobe."""

import os
import runpy
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.optim import Optimizer

from normprobe.errors import NormProbeError
from normprobe.probe import Probe
from normprobe.record import Run, erase_run


class Finder:
    """Attaches a probe to the largest model that an optimizer holds, before its first pass.

    It learns of modules and optimizers as they are constructed or copied. The model is chosen
    anew whenever an optimizer appears, until a step has been recorded. After that, a new
    optimizer for the same model continues the run.
    """

    def __init__(self, attach: Callable[[nn.Module, list[Optimizer], int | None], Probe]) -> None:
        self.probe: Probe | None = None
        self._model: nn.Module | None = None
        self._refusal: NormProbeError | None = None
        self._attach = attach
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = (
            weakref.WeakValueDictionary()
        )
        self._process = os.getpid()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            for owner, method, callback in (
                (nn.Module, "__init__", self._module_made),
                (nn.Module, "__setstate__", self._module_made),
                (Optimizer, "__init__", self._optimizer_made),
            ):
                plain = getattr(owner, method)
                undo.enter_context(patch.object(owner, method, _followed_by(plain, callback)))
            try:
                yield
            finally:
                if self.probe is not None:
                    self.probe.close()

    def _module_made(self, module: nn.Module) -> None:
        self._modules[id(module)] = module

    def _optimizer_made(self, optimizer: Optimizer) -> None:
        if os.getpid() != self._process:
            return
        self._optimizers[id(optimizer)] = optimizer
        steps = [] if self.probe is None else self.probe.run.steps.tolist()
        model = self._model if steps else self._largest_trained_model()
        own = set() if model is None else set(map(id, model.parameters()))
        optimizers = [o for o in self._optimizers.values() if not own.isdisjoint(_held(o))]
        if model is not None and optimizer in optimizers:
            if self.probe is not None:
                self.probe.close()
            self._model, self._refusal = model, None
            try:
                self.probe = self._attach(model, optimizers, steps[-1] + 1 if steps else None)
            except NormProbeError as error:
                # The model that the folder's run belongs to may be yet to come.
                self.probe, self._refusal = None, error
                optimizer.register_step_pre_hook(self._refuse)

    def _refuse(self, *_: object) -> None:
        if self._refusal is not None:
            raise self._refusal

    def _largest_trained_model(self) -> nn.Module | None:
        held = {key for optimizer in self._optimizers.values() for key in _held(optimizer)}
        modules = list(self._modules.values())
        inner = {id(child) for module in modules for child in module.children()}
        return max(
            (module for module in modules if id(module) not in inner),
            key=lambda root: sum(p.numel() for p in root.parameters() if id(p) in held),
            default=None,
        )


def run_script(
    script: Path, arguments: Sequence[str], folder: Path, *, replace: bool, every: int
) -> tuple[int, Run | None]:
    """Run the script as `python` would. Gives its exit code, and the run if it trained anything."""
    if not script.is_file():
        raise NormProbeError(f"The script {script} does not exist.")
    folder = folder.absolute()  # The script may change directory.

    def attach(model: nn.Module, optimizers: list[Optimizer], step: int | None) -> Probe:
        if replace and finder.probe is None:
            erase_run(folder)
        return Probe(model, optimizers, out=folder, start_step=step, every=every)

    finder = Finder(attach)
    with (
        patch.object(sys, "argv", [str(script), *arguments]),
        patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
        _exit_on_termination(),
        finder.watching(),
    ):
        code = _exit_code(script)
    run = None if finder.probe is None else finder.probe.run
    return code, run if run is not None and len(run.steps) else None


def _exit_code(script: Path) -> int:
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        sys.stderr.write(f"{leaving.code}\n")
        return 1
    except NormProbeError:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Schedulers and torchrun stop a job with SIGTERM, which would skip the report."""
    process = os.getpid()

    def leave(number: int, frame: object) -> None:
        if os.getpid() == process:
            sys.exit(128 + number)
        signal.signal(number, signal.SIG_DFL)  # A forked worker just dies, as it would have.
        os.kill(os.getpid(), number)

    earlier = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _followed_by(
    method: Callable[..., None], callback: Callable[[Any], None]
) -> Callable[..., None]:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            callback(self)

    return wrapper


def _held(optimizer: Optimizer) -> Iterator[int]:
    return (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
