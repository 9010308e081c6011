"""Tells the weights in a file from its extras, and finds the step that it was saved at."""

import math
import re
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path

from normprobe.checkpoints.stored import Entries, NoWeightsError, Stored, Unreadable, whole
from normprobe.errors import NormProbeError
from normprobe.structure import strip_wrappers

_Key = tuple[str, ...]

_MODEL_KEY = re.compile(
    r"(model_?)?state(_?dict)?|(model|module|net|network|weights|params)(_state(_dict)?)?", re.I
)
_AVERAGE_KEY = re.compile(r"(.*[_.])?(ema|swa|averaged?)([_.].*)?", re.I)
_EXTRA_KEY = re.compile(
    r"[^.]*(optim|sched|scaler|rng|random_state|loader|sampler)[^.]*|opt(_state.*)?|exp_avg.*"
    r"|param_groups|callbacks|loops|hyper_parameters|(extra|task|train)_state|criterion|amp",
    re.I,
)
_OPTIMIZER_SLOTS = ("exp_avg", "momentum_buffer", "square_avg")
#: In order of trust.
STEP_KEYS = (
    *("global_step", "global_steps", "num_updates", "iter_num", "iteration"),
    *("step", "steps", "iter", "n_iter", "train_step"),
)


def pick_weights(entries: Entries, path: Path) -> tuple[dict[str, Stored], list[str]]:
    """The model's tensors by name, and notes on what else the file holds."""
    tensors = {
        key: value
        for key, value in entries.items()
        if key
        and not isinstance(value, int | float)
        and not any(_EXTRA_KEY.fullmatch(part) for part in key[:-1])
    }
    if not tensors or any(key[-1] in _OPTIMIZER_SLOTS for key in _outside_models(tensors)):
        raise NoWeightsError(f"{path} holds no weights: it has no tensors, or only an optimizer's.")
    chosen, depth = _model_keys(tensors)
    weights: dict[str, Stored] = {}
    for key in chosen:
        name, tensor = ".".join(key[depth:]), tensors[key]
        if isinstance(tensor, Unreadable):
            raise NormProbeError(
                f"{path}: {name} is a {tensor.kind}. Save the weights as plain, whole tensors."
            )
        weights[name] = tensor
    others = sorted({key[0] for key in tensors.keys() - set(chosen) if len(key) > 1})
    read = ".".join(chosen[0][:depth]) or "the top level"
    notes = [f"The weights were read from `{read}`, not `{'`, `'.join(others)}`."] if others else []
    return _unwrapped(weights, path), notes


def find_count(entries: Entries, names: Collection[str]) -> int | None:
    """The whole number stored under the first of `names` that the file has."""
    found = {}
    # Shallower keys win, and of fairseq's `optimizer_history` the last.
    for key in sorted(entries, key=len, reverse=True):
        if key and key[-1] in names and _may_hold_count(key[:-1]):
            found[key[-1]] = entries[key]
    for value in (found[name] for name in names if name in found):
        if not isinstance(value, int | float | Unreadable) and math.prod(value.shape) == 1:
            value = whole(value).item()
        if isinstance(value, int | float) and 0 <= value < 2**62 and value == int(value):
            return int(value)
    return None


def common_start(paths: Collection[_Key]) -> _Key:
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return tuple(parts[0] for parts in levels)


def _may_hold_count(parents: _Key) -> bool:
    """A `steps` among the settings is the plan, and an optimizer's `step` is one parameter's."""
    return parents[:1] == ("optimizer_history",) or all(
        re.fullmatch(r"__metadata__|meta(data)?|app|(\w+_)?state|trainer|progress", part)
        for part in parents
    )


def _outside_models(keys: Collection[_Key]) -> Collection[_Key]:
    """An optimizer saved alone has its tensors under `state` and a number."""
    return keys if all(key[0] == "state" and len(key) > 2 for key in keys) else ()


def _model_keys(keys: Collection[_Key]) -> tuple[list[_Key], int]:
    """The keys of the weights, and how many leading parts of each only lead to the model."""
    plain = [key for key in keys if not any(_AVERAGE_KEY.fullmatch(p) for p in key[:-1])]
    # Beside nested dicts, a tensor such as `best_val_loss` is no weight. Those have dotted names.
    candidates = [k for k in plain if len(k) > 1 or "." in k[0]] or [
        key for key in keys if len(key) > 1
    ]
    if not any(len(key) > 1 for key in candidates):
        return plain, 0
    named = [
        key[: index + 1]
        for key in candidates
        for index, part in enumerate(key[:-1])
        if _MODEL_KEY.fullmatch(part)
    ]
    if named:
        root = min(named, key=len)
        candidates = [key for key in candidates if key[: len(root)] == root]
    # With no such name, parts like `encoder` and `decoder` together are the model.
    return candidates, len(common_start([key[:-1] for key in candidates]))


def _unwrapped(weights: dict[str, Stored], path: Path) -> dict[str, Stored]:
    names = [strip_wrappers(name) for name in weights]
    # Only DDP puts `module.` before every name. A model may have a part of that name.
    while all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    unwrapped: dict[str, Stored] = {}
    for name, tensor in zip(names, weights.values(), strict=True):
        if unwrapped.setdefault(name, tensor) != tensor:
            raise NormProbeError(
                f"{path} has two tensors named {name} once wrapper prefixes are removed."
            )
    return unwrapped
