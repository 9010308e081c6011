"""Finds the studies."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from normprobe.errors import NormProbeError
from normprobe.studies import claims
from normprobe.studies.study import Study

HEADLINE = ("post-ln-vanishing", "pre-ln-mismatch")


@cache
def all_studies() -> dict[str, Study]:
    """Every study by its id, the two headline findings first."""
    names = (module.name for module in iter_modules(claims.__path__, f"{claims.__name__}."))
    studies: list[Study] = [import_module(name).STUDY for name in names]
    studies.sort(key=lambda study: (study.id not in HEADLINE, study.id))
    return {study.id: study for study in studies}


def find_studies(ids: Sequence[str]) -> list[Study]:
    known = all_studies()
    for name in ids:
        if name not in known:
            close = get_close_matches(name.lower(), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."
            raise NormProbeError(f"No study {name!r}. {hint}")
    return [known[name] for name in dict.fromkeys(ids)]
