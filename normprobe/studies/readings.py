"""Numbers that several studies take from a run or a model, and the arithmetic on them.

The arithmetic works along the last axis, so it serves one seed and all seeds alike.
"""

from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
from numpy.typing import ArrayLike

from normprobe.record import Run
from normprobe.reference import Transformer
from normprobe.studies.study import Floats, Readings
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

#: The FFN's second matrix, whose gradient the papers plot.
W2 = "ffn.branch.down.weight"
#: `diagnose` calls a stack vanishing when its first block gets less than this share of the last's.
VANISHING = 1 / 30
#: Deep Post-LN collapses under this recipe within tens of steps.
NO_WARM_UP = Recipe(steps=60, lr=3e-3)


def over_steps(run: Run, metric: str, part: str = "", stack: int = -1) -> Floats:
    """A steps × blocks matrix of the metric at each block, or at one `part` of each."""
    sites = [f"{block}.{part}" if part else block for block in run.layout.stacks[stack].blocks]
    table = run.table(metric, sites)
    if table.empty or not table.present.all():
        raise LookupError(f"The probe has no {metric} for some of {sites}: {run.unmeasured[:1]}")
    return table.values


def by_block(run: Run, metric: str, part: str = "", stack: int = -1) -> Floats:
    """The metric along the stack, at the first step."""
    first: Floats = over_steps(run, metric, part, stack)[0]
    return first


def deep_encoder_decoder(variant: str, trial: Trial, init: str = "xavier") -> Run:
    """A snapshot of the 18+18 model in whose decoder Post-LN's gradient vanishes."""
    return trial.snapshot(trial.model(variant, 18, 128, stack="encoder-decoder", init=init))


def stack_gradients(variant: str, trial: Trial, init: str = "xavier") -> Readings:
    run = deep_encoder_decoder(variant, trial, init)
    return {
        "encoder": by_block(run, "grad_norm", W2, stack=0),
        "decoder": by_block(run, "grad_norm", W2),
    }


def ratio_without_warm_up(variant: str, trial: Trial) -> Readings:
    run = trial.train(trial.model(variant), NO_WARM_UP)
    return {"step": run.steps, "ratio": first_over_last(over_steps(run, "grad_norm", W2))}


def damage(trial: Trial, model: Transformer, removals: list[Collection[int]]) -> Floats:
    """The rise in held-out loss when each of these sets of blocks is skipped."""
    blocks, intact, gains = model.stacks[-1].blocks, trial.gain(model), []
    for removed in removals:
        with ExitStack() as hooks:
            for index in removed:
                hooks.enter_context(blocks[index].register_forward_hook(lambda _, x, y: x[0]))
            gains.append(trial.gain(model))
    return np.array([intact - gain for gain in gains])


def angles(run: Run) -> Floats:
    """How far each block turns the stream, in degrees."""
    degrees: Floats = np.degrees(np.arccos(by_block(run, "block_cosine").clip(-1, 1)))
    return degrees


def first_over_last(values: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return values[..., 0] / values[..., -1]


def last_over_first(values: Floats) -> Floats:
    return first_over_last(values[..., ::-1])


def geometric_mean(values: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        mean: Floats = np.exp(np.log(values).mean(-1))
    return mean


def ending(values: Floats, share: float = 1 / 6) -> Floats:
    """The geometric mean over the last `share` of the steps."""
    return geometric_mean(values[..., -max(1, round(share * values.shape[-1])) :])


def positions(values: Floats) -> Floats:
    """1, 2, 3, ... for each entry."""
    return np.arange(1.0, values.shape[-1] + 1)


def log_slope(x: ArrayLike, y: ArrayLike) -> Floats:
    """The exponent p of the best fit y ∝ x^p."""
    across, up = _centred(np.log(x)), _centred(np.log(y))
    slope: Floats = (across * up).sum(-1) / (across**2).sum(-1)
    return slope


def r_squared(x: ArrayLike, y: ArrayLike) -> Floats:
    """The share of y's variance that a line in x explains."""
    across, up = _centred(x), _centred(y)
    share: Floats = (across * up).sum(-1) ** 2 / ((across**2).sum(-1) * (up**2).sum(-1))
    return share


def _centred(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=np.float64)
    centred: Floats = array - array.mean(-1, keepdims=True)
    return centred
