"""Probes a training script that has never heard of normprobe."""

import os
import signal
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from normprobe.errors import NormProbeError, NormProbeWarning
from normprobe.probe import Probe
from normprobe.probe.ranks import launched_rank
from normprobe.record import Run, erase_run


class Finder:
    """Attaches a probe to the largest model that an optimizer holds, before its first pass.

    It learns of modules and optimizers as they are constructed or copied. Once a model has been
    trained, a new optimizer for it continues the run, and only a larger model takes its place.
    """

    def __init__(self, folder: Path, *, replace: bool, every: int, start_step: int | None) -> None:
        self.probe: Probe | None = None
        self._folder, self._replace, self._every, self._step = folder, replace, every, start_step
        self._model: nn.Module | None = None
        self._trained = False
        self._refusal: NormProbeError | None = None
        self._modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self._process = os.getpid()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            for owner, method, callback in (
                (nn.Module, "__init__", self._module_made),
                (nn.Module, "__setstate__", self._module_made),
                (Optimizer, "__init__", self._optimizer_made),
                (Optimizer, "add_param_group", self._group_added),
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

    def _group_added(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._optimizers:  # Else its constructor is still running.
            self._optimizer_made(optimizer)

    def _optimizer_made(self, optimizer: Optimizer) -> None:
        if os.getpid() != self._process:
            return
        self._optimizers[id(optimizer)] = optimizer
        model = self._largest_trained_model()
        if self._trained and (
            _trains(optimizer, self._model) or _size(model) <= _size(self._model)
        ):
            model = self._model
        if model is not None and _trains(optimizer, model):
            self._attach(model)
        elif self._trained:
            message = "normprobe: Another model has an optimizer now. It is not probed."
            warnings.warn(message, NormProbeWarning, stacklevel=4)

    def _attach(self, model: nn.Module) -> None:
        if self.probe is not None:
            self.probe.close()
            if self._trained and model is self._model:
                self._step = int(self.probe.run.steps.max(initial=-1)) + 1
            elif self._trained:
                self._set_aside(self.probe.run)
        if self._replace and not launched_rank():
            erase_run(self._folder)
            (self._folder / "report.html").unlink(missing_ok=True)
        self._model, self._refusal, self._replace = model, None, False
        optimizers = [o for o in self._optimizers.values() if _trains(o, model)]
        try:
            self.probe = Probe(
                model, optimizers, out=self._folder, start_step=self._step, every=self._every
            )
        except NormProbeError as error:
            # The model that the folder's run belongs to may be yet to come.
            self.probe, self._refusal = None, error
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(partial(self._stepping, weakref.ref(model)))

    def _set_aside(self, run: Run) -> None:
        """That of a smaller model, such as a smoke test."""
        if not launched_rank():
            places = (self._folder / f"earlier-{number}" for number in count(1))
            run.save(next(place for place in places if not place.exists()))
        self._replace, self._trained, self._step = True, False, None

    def _stepping(self, model: "weakref.ref[nn.Module]", *_: object) -> None:
        if model() is self._model:
            if self._refusal is not None:
                raise self._refusal
            self._trained = True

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
    script: Path,
    arguments: Sequence[str],
    folder: Path,
    *,
    replace: bool,
    every: int,
    start_step: int | None = None,
) -> tuple[int, Run | None]:
    """Run the script as `python` would. Gives its exit code, and the run if it trained anything.

    The script stays `__main__` afterwards, since its threads and exit handlers may still run.
    """
    if not script.is_file():
        raise NormProbeError(f"The script {script} does not exist.")
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    # Absolute, since the script may change directory.
    finder = Finder(folder.absolute(), replace=replace, every=every, start_step=start_step)
    with _exit_on_termination(), finder.watching():
        code = _exit_code(script.absolute())
    run = None if finder.probe is None else finder.probe.run
    return code, run if run is not None and len(run.steps) else None


def _exit_code(script: Path) -> int:
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script)
    try:
        exec(compile(script.read_bytes(), script, "exec"), vars(main))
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


def _trains(optimizer: Optimizer, model: nn.Module | None) -> bool:
    return model is not None and not set(map(id, model.parameters())).isdisjoint(_held(optimizer))


def _size(model: nn.Module | None) -> int:
    return 0 if model is None else sum(parameter.numel() for parameter in model.parameters())
