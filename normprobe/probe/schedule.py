"""Which tiers of metrics a step records."""

from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral

from normprobe.errors import NormProbeError
from normprobe.record import Site

# Most runs that fail at all show it in their first steps.
_OPENING_STEPS = 20


class Tier(IntEnum):
    """Each includes the ones before it."""

    PULSE = 0
    FULL = 1
    DETAIL = 2


def tier_of(site: Site) -> Tier:
    """The first tier at which a site's activation is read."""
    return Tier.PULSE if site.kind == "block" else Tier.DETAIL if site.role == "norm" else Tier.FULL


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise NormProbeError(f"{name} must be a whole number of at least {least}; got {value!r}.")


@dataclass(frozen=True)
class Schedule:
    every: int = 10
    detail_every: int | None = 200

    def __post_init__(self) -> None:
        require_count("every", self.every, 1)
        if self.detail_every is not None:
            require_count("detail_every", self.detail_every, 1)

    def tier(self, step: int) -> Tier:
        if step == 0 or (self.detail_every and step % self.detail_every == 0):
            return Tier.DETAIL
        return Tier.FULL if step < _OPENING_STEPS or step % self.every == 0 else Tier.PULSE
