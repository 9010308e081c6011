"""NormFormer narrows Pre-LN's gradient mismatch in training."""

from functools import partial

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import STEP, along
from normprobe.studies.readings import W2, first_over_last, geometric_mean, over_steps
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.training import Recipe
from normprobe.studies.trial import Trial

_DESIGNS = ("Post-LN", "Pre-LN", "NormFormer")
_INITS = ("gpt-scaled", "fairseq")
# The paper's figure ends at step 600, inside its warm-up.
_RECIPE = Recipe(steps=601, lr=3e-3, warm_up=750, weight_decay=0.01, detail_every=10)
_LAST_READINGS = 6


def _train(design: str, init: str, trial: Trial) -> Readings:
    model = trial.model(design.lower(), init=init, vocabulary=1024, activation="gelu", tied=True)
    run = trial.train(model, _RECIPE, batch_size=16)
    gradients = over_steps(run, "grad_l1", W2)
    return {
        "step": run.table("grad_l1").steps,
        "ratio": first_over_last(gradients),
        "first": gradients[0],
        "last": geometric_mean(gradients[-_LAST_READINGS:].T),
    }


def _ratio(design: str, init: str, data: Data) -> Floats:
    return first_over_last(data[f"{design}, {init}"]["last"])


def _narrowing(init: str, data: Data) -> Floats:
    return _ratio("NormFormer", init, data) / _ratio("Pre-LN", init, data)


def _charts(data: Data) -> list[Chart]:
    def series(init: str, name: str) -> dict[str, Floats]:
        return {design: data[f"{design}, {init}"][name] for design in _DESIGNS}

    steps = next(iter(data.values()))["step"]
    ratio = Axis("L1 gradient, first / last block", "log")
    gradient = Axis("L1 gradient, 2nd FFN matrix", "log")
    return [
        Chart(
            "normformer",
            "The mismatch during warm-up, under two inits",
            [along(f"{init} init", series(init, "ratio"), ratio, STEP, steps) for init in _INITS],
            "At 1, the first and the last block get the same gradient.",
        ),
        *(
            Chart(
                f"{name}-steps",
                title,
                [along(f"{init} init", series(init, name), gradient) for init in _INITS],
            )
            for name, title in (("last", "By block, at the end"), ("first", "By block, at step 0"))
        ),
    ]


STUDY = Study(
    id="normformer",
    claim="NormFormer's extra norms and head gains narrow Pre-LN's gradient mismatch in training.",
    source="Shleifer et al. 2021, arXiv:2110.09456",
    arms={
        f"{design}, {init}": partial(_train, design, init)
        for design in _DESIGNS[::-1]
        for init in _INITS
    },
    criteria=[
        criterion
        for init in _INITS
        for criterion in (
            Criterion(
                f"{init} init: NormFormer's first-over-last ratio over Pre-LN's",
                partial(_narrowing, init),
                below=1,
            ),
            Criterion(
                f"{init} init: Pre-LN's first over last",
                partial(_ratio, "Pre-LN", init),
                above=2,
                control=True,
            ),
            Criterion(
                f"{init} init: Post-LN's first over last",
                partial(_ratio, "Post-LN", init),
                below=1,
                control=True,
            ),
        )
    ],
    measured="Under the gpt-scaled init Pre-LN's first block gets {1}× the last's gradient, and "
    "NormFormer multiplies that ratio by {0}. Under the fairseq init it gets {4}×, and NormFormer "
    "multiplies it by {3}.",
    charts=_charts,
    setting="Decoder-only, 12 blocks, width 64, GELU, tied embeddings, 1,024 word tokens, batches "
    "of 16 × 32, the first 600 steps of a 750-step warm-up of Adam to 0.003. Ratios are of the L1 "
    "gradient of the second FFN matrix, over steps 550 to 600.",
    differences=[
        "The paper's model has width 768, dropout, and batches of about half a million tokens. "
        "A batch of 512 tokens measures mostly the gradient's noise.",
        "Head gains come before the output matrix, as in the paper; fairseq applies them after.",
        "The faster convergence at 125M to 2.7B parameters is out of reach on a CPU.",
    ],
)
