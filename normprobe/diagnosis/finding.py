"""What a rule has to say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from normprobe.errors import NormProbeError

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong or worth knowing: where, since when, and what to change.

    An error means that training is broken, a warning that you should act; all else is a note.
    The first sentence of `message` stands alone. `metric` is the metric that shows it.
    """

    id: str
    severity: Severity
    stack: str | None = None
    block: int | None = None
    site: str | None = None
    step: int | None = None
    message: str
    advice: str
    metric: str | None = None

    def __str__(self) -> str:
        return f"{self.severity}: {self.id}: {self.message} {self.advice}"


class Unchecked(Exception):
    """Raised by a rule whose data is missing. The argument says what it needs."""


def reaches(findings: Iterable[Finding], level: str) -> bool:
    """Whether any finding is at least as severe as `level`."""
    if level not in SEVERITIES:
        raise NormProbeError(f"No severity {level!r}. Choose from {', '.join(SEVERITIES)}.")
    severe = SEVERITIES[: SEVERITIES.index(level) + 1]
    return any(finding.severity in severe for finding in findings)
