"""Calls into transformers and PEFT, quietly and with their errors explained."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from normprobe.checkpoints.models.subject import CannotRunError, cause_of
from normprobe.errors import NormProbeError


@contextmanager
def building(name: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except NormProbeError:
        raise
    except Exception as error:  # Model code may raise anything at a config that it does not expect.
        raise CannotRunError(f"transformers cannot build {name} ({cause_of(error)})") from error


@contextmanager
def quiet() -> Iterator[None]:
    """What transformers would print about loading is checked here and reported in the run."""
    log = transformers.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()
