"""GPT-2's 1/√N on residual weights keeps the stream's scale apart from depth."""

from functools import partial

from normprobe.report.chart import Axis, Chart
from normprobe.studies.panels import DEPTH, STREAM, along, pick
from normprobe.studies.readings import by_block, log_slope
from normprobe.studies.study import Criterion, Data, Floats, Readings, Study
from normprobe.studies.trial import Trial

_DEPTHS = (6, 12, 24, 48, 96)


def _measure(variant: str, trial: Trial) -> Readings:
    runs = (trial.snapshot(trial.model(variant, depth, init="gpt-scaled")) for depth in _DEPTHS)
    streams = [by_block(run, "act_rms") for run in runs]
    return {
        "depth": [len(stream) for stream in streams],
        "final": [stream[-1] ** 2 for stream in streams],
        "deepest": streams[-1],
    }


def _exponent(arm: str, data: Data) -> Floats:
    return log_slope(data[arm]["depth"], data[arm]["final"])


def _charts(data: Data) -> list[Chart]:
    square, depths = Axis("final mean square", "log"), data["plain"]["depth"]
    panels = [
        along("By depth", pick(data, "final"), square, DEPTH, depths),
        along("Along the deepest model", pick(data, "deepest"), STREAM),
    ]
    return [Chart("gpt2-init", "The residual stream at initialization", panels)]


STUDY = Study(
    id="gpt2-init",
    claim="Scaling the last matrix of each of N branches by 1/√N keeps the stream's scale at "
    "initialization independent of depth.",
    source="Radford et al. 2019, Language Models are Unsupervised Multitask Learners",
    arms={"scaled by 1/√N": partial(_measure, "gpt2-init"), "plain": partial(_measure, "pre-ln")},
    criteria=[
        Criterion(
            "With the scaling: exponent of the final mean square against depth (theory: 0)",
            partial(_exponent, "scaled by 1/√N"),
            above=-0.2,
            below=0.2,
        ),
        Criterion(
            "Without it: the same (theory: 1)",
            partial(_exponent, "plain"),
            above=0.8,
            below=1.2,
            control=True,
        ),
    ],
    measured="The stream's final mean square goes as depth^{0} with the scaling, and as "
    "depth^{1} without it.",
    charts=_charts,
    setting="Pre-LN decoder-only models of 6 to 96 blocks, width 64, at initialization.",
    differences=[
        "Weights have std 0.02·√(768/64), which gives this narrow model the branch sizes of GPT-2."
    ],
)
