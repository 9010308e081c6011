"""Puts checkpoints in the order of their steps."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import normpath
from pathlib import Path

from normprobe.checkpoints.checkpoint import Checkpoint
from normprobe.checkpoints.contents import common_start
from normprobe.checkpoints.locate import Source, find_checkpoints, without_repeats
from normprobe.checkpoints.stored import identical
from normprobe.errors import NormProbeError

_NAMED_STEP = re.compile(r"(?:steps?|iter(?:ation)?s?|updates?)[-_= ]?(\d{1,15})(k\b)?", re.I)
_LONE_STEP = re.compile(r"(?:checkpoint|ckpt)[-_= ]?(\d{1,15})(\.[a-z.]+)?", re.I)
_DIGITS = re.compile(r"\d+")
# A number with decimals is a loss or a rate.
_NUMBER = re.compile(r"(\d+\.\d+|\d{1,15}(?:k\b)?)")


@dataclass
class Series:
    """The checkpoints of one model by step, in order. One checkpoint is a series too."""

    name: str
    checkpoints: dict[int, Checkpoint]
    notes: list[str]
    #: False where the steps only number the checkpoints.
    real_steps: bool

    @property
    def first(self) -> Checkpoint:
        return next(iter(self.checkpoints.values()))


def open_series(sources: Sequence[Source], steps: Sequence[int] | None = None) -> Series:
    """`steps` gives the step of each checkpoint, in place of what contents and names say."""
    if not sources:
        raise NormProbeError("No checkpoint was given.")
    sources = without_repeats(sources)
    found = [checkpoint for source in sources for checkpoint in find_checkpoints(source)]
    notes = [note for checkpoint in found for note in checkpoint.notes]
    labels = _labels(found)
    if steps is None:
        counts, real = _infer_steps(found, labels, len(sources) == 1, notes)
    elif len(steps) == len(found) == len(sources) or _lists_revisions(found, steps):
        counts, real = list(steps), True
    else:
        raise NormProbeError(
            f"{len(steps)} steps were given for {len(found)} checkpoints. Name each checkpoint, "
            "and give one step for each."
        )
    ordered: dict[int, Checkpoint] = {}
    for step, checkpoint, label in zip(counts, found, labels, strict=True):
        if step is None:
            notes.append(f"{label} is left out: neither its contents nor its name give a step.")
        elif (kept := ordered.setdefault(step, checkpoint)) is not checkpoint:
            _require_copy(kept, checkpoint, step)
            notes.append(f"{label} is left out: it is a copy of the checkpoint at step {step}.")
    series = Series(_title(found), dict(sorted(ordered.items())), [*dict.fromkeys(notes)], real)
    if len(sources) == 1:
        _require_one_folder(series.checkpoints, str(sources[0]))
    for checkpoint in series.checkpoints.values():
        _require_same_model(series.first, checkpoint)
    return series


def logged_scalars(series: Series) -> dict[int, dict[str, float]]:
    """By step, the last loss and learning rate that the Trainer logged since the one before."""
    scalars: dict[int, dict[str, float]] = {}
    previous = -1
    for step, checkpoint in series.checkpoints.items():
        scalars[step] = {m: value for m, (at, value) in checkpoint.logged.items() if at > previous}
        previous = checkpoint.step or step
    return scalars


def _lists_revisions(found: list[Checkpoint], steps: Sequence[int]) -> bool:
    return len(steps) == len(found) and all(checkpoint.hub for checkpoint in found)


def _infer_steps(
    found: list[Checkpoint], labels: list[str], may_skip: bool, notes: list[str]
) -> tuple[list[int | None], bool]:
    """One rule for all, so that epochs and steps never share an axis."""
    stated = [
        _named_step(label) if checkpoint.step is None else checkpoint.step
        for checkpoint, label in zip(found, labels, strict=True)
    ]
    if None not in stated:
        return stated, True
    if len(found) == 1:
        lone = _LONE_STEP.fullmatch(labels[0])
        return [int(lone[1]) if lone else 0], bool(lone)
    epochs = [checkpoint.epoch for checkpoint in found]
    if None not in epochs and len(set(epochs)) > 1:
        notes.append("The checkpoints hold no step, so the step axis counts epochs.")
        return epochs, False
    steps = stated
    if sum(step is not None for step in stated) < 2:
        steps = _varying_numbers(labels)
        notes.append("The steps are the numbers in the checkpoints' names.")
    known = sum(step is not None for step in steps)
    if known == len(found) or (may_skip and known >= 2):
        return steps, True
    if known == 0 and not may_skip:
        notes[-1] = "The checkpoints hold no step, so they are numbered in the order given."
        return list(range(len(found))), False
    raise NormProbeError(
        f"Cannot tell the step of {found[steps.index(None)].name} from its contents or its name. "
        "Name each checkpoint, and give their steps with --steps."
    )


def _named_step(label: str) -> int | None:
    matches = _NAMED_STEP.findall(label)
    return _count("".join(matches[-1])) if matches else None


def _varying_numbers(labels: list[str]) -> list[int | None]:
    """Among the names that share a pattern, the number that tells them apart."""
    pieces = [_NUMBER.split(label.lower()) for label in labels]
    patterns = [(*(text.partition(".")[0] for text in parts[::2]),) for parts in pieces]
    (pattern, members), *rest = Counter(patterns).most_common()
    if members > 1 and rest and rest[0][1] > 1:
        raise NormProbeError(
            f"These are several series, such as {labels[patterns.index(pattern)]} and "
            f"{labels[patterns.index(rest[0][0])]}. Name the checkpoints of one."
        )
    rows = {index: pieces[index][1::2] for index, own in enumerate(patterns) if own == pattern}
    columns = [
        dict(zip(rows, map(_count, column), strict=True))
        for column in zip(*rows.values(), strict=True)
        if len(set(column)) == members > 1 and "." not in "".join(column)
    ]
    if len({tuple(sorted(column, key=column.__getitem__)) for column in columns}) != 1:
        return [None] * len(labels)
    # Of an epoch and a step, the step is the larger.
    widest = max(columns, key=lambda column: max(column.values()) - min(column.values()))
    return [widest.get(index) for index in range(len(labels))]


def _count(text: str) -> int:
    return int(text.lower().replace("k", "000"))


def _labels(found: list[Checkpoint]) -> list[str]:
    """The names without the folders that they share, whose numbers are not steps."""
    parts = [_parts(checkpoint) for checkpoint in found]
    shared = len(common_start([name[:-1] for name in parts]))
    return ["/".join(name[shared:]) for name in parts]


def _title(found: list[Checkpoint]) -> str:
    if hub := found[0].hub:
        return found[0].name if len(found) == 1 else hub[0]
    shared = common_start([_parts(checkpoint) for checkpoint in found])
    return shared[-1] if shared else "checkpoints"


def _parts(checkpoint: Checkpoint) -> tuple[str, ...]:
    return (
        (checkpoint.name,)
        if checkpoint.hub
        else Path(normpath(Path(checkpoint.name).absolute())).parts
    )


def _require_copy(kept: Checkpoint, other: Checkpoint, step: int) -> None:
    ours, theirs = kept.weights, other.weights
    if ours.keys() != theirs.keys() or not all(identical(ours[n], theirs[n]) for n in ours):
        raise NormProbeError(
            f"{kept.name} and {other.name} are both at step {step}, with different weights. "
            "Name the checkpoints of one run, or give their steps with --steps."
        )


def _require_one_folder(checkpoints: dict[int, Checkpoint], source: str) -> None:
    """version_0/step=100.ckpt and version_1/step=200.ckpt may be one run resumed, or two runs."""
    homes = set()
    for step, label in zip(checkpoints, _labels(list(checkpoints.values())), strict=True):
        folders = label.split("/")
        named = (n for n, part in enumerate(folders) if step in map(int, _DIGITS.findall(part)))
        if (depth := next(named, None)) is not None:
            homes.add("/".join(folders[:depth]) or ".")
    if len(homes) > 1:
        first, second, *_ = sorted(homes)
        raise NormProbeError(
            f"{source} holds checkpoints in several folders, such as {first} and {second}. Give "
            "the folder of one run. If they are parts of one run, give each folder."
        )


def _require_same_model(first: Checkpoint, other: Checkpoint) -> None:
    for ours, theirs in ((first, other), (other, first)):
        weights = ours.weights
        # Formats differ in whether they keep both names of a tied tensor.
        held = {tensor for name, tensor in weights.items() if name in theirs.tensors}
        for name, tensor in weights.items():
            twin = theirs.tensors.get(name)
            if tensor not in held or (twin is not None and twin.shape != tensor.shape):
                there = "is absent from" if twin is None else f"is {list(twin.shape)} in"
                raise NormProbeError(
                    f"These are not checkpoints of one model: {name} is {list(tensor.shape)} in "
                    f"{ours.name} and {there} {theirs.name}. To compare two models, inspect each "
                    "and give both results to `normprobe report`."
                )
