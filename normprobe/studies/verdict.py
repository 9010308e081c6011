"""From a study's data to its verdict."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from normprobe.report.theme import number
from normprobe.studies.study import Criterion, Data, Floats, Study

Verdict = Literal["reproduced", "partly", "not-reproduced", "skipped"]


@dataclass(frozen=True)
class Check:
    """A criterion with its value at each seed. A NaN meets no bound."""

    criterion: Criterion
    values: Floats

    @property
    def seeds_met(self) -> int:
        above, below = self.criterion.above, self.criterion.below
        low_met = above is None or self.values > above
        high_met = below is None or self.values < below
        return int(np.sum(low_met & high_met))

    @property
    def holds(self) -> bool:
        return self.seeds_met > len(self.values) / 2

    @property
    def median(self) -> float:
        return float(np.median(self.values))

    @property
    def bounds(self) -> str:
        above, below = self.criterion.above, self.criterion.below
        if above is not None and below is not None:
            return f"{number(above)} to {number(below)}"
        return f"above {number(above)}" if above is not None else f"below {number(below or 0)}"

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.criterion.text,
            "control": self.criterion.control,
            "above": self.criterion.above,
            "below": self.criterion.below,
            "values": [value if math.isfinite(value) else None for value in self.values.tolist()],
            "holds": self.holds,
        }


@dataclass(frozen=True)
class Result:
    study: Study
    data: Data
    checks: list[Check]
    cpu_seconds: float = 0.0
    #: Why the study was skipped.
    reason: str | None = None

    @property
    def verdict(self) -> Verdict:
        if self.reason is not None:
            return "skipped"
        if all(check.holds for check in self.checks):
            return "reproduced"
        claims = [check for check in self.checks if not check.criterion.control]
        return "partly" if any(check.holds for check in claims) else "not-reproduced"

    @property
    def measured(self) -> str:
        if self.reason is not None:
            return f"Not measured. {self.reason}"
        return self.study.measured.format(*(number(check.median, 2) for check in self.checks))

    @property
    def seeds(self) -> int:
        return len(self.checks[0].values) if self.checks else 0

    def to_json(self) -> dict[str, Any]:
        head = {"id": self.study.id, "verdict": self.verdict}
        head |= {"claim": self.study.claim, "source": self.study.source}
        if self.reason is not None:
            return head | {"reason": self.reason}
        return head | {
            "measured": self.measured,
            "seeds": self.seeds,
            "criteria": [check.to_json() for check in self.checks],
            "cpu_seconds": round(self.cpu_seconds, 1),
        }


def judge(study: Study, data: Data, cpu_seconds: float = 0.0) -> Result:
    # A diverged or collapsed arm gives NaN, inf and 0, and those simply fail their criteria.
    with np.errstate(all="ignore"):
        checks = [Check(c, np.asarray(c.value(data), dtype=np.float64)) for c in study.criteria]
    return Result(study, data, checks, cpu_seconds)
