"""Everything about a run but its values, and its form as JSON."""

import platform
import re
import shlex
import sys
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from normprobe.errors import NormProbeError
from normprobe.record.layout import Layout, Site, Stack

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Unmeasured:
    """A value that is missing, first at `step`. A metric of "*" stands for all at the site."""

    site: str
    metric: str
    reason: str
    step: int | None = None

    def __str__(self) -> str:
        return f"{self.site} {self.metric}: {self.reason}"


_SECRET_OPTION = r"[\w.+-]*(token|secret|passw(or)?d|[_.-]key|apikey|credentials?|auth)"
_SECRET = re.compile(rf"(?i)^({_SECRET_OPTION}=).*|(://)[^/\s]*(?=@)|\bhf_[a-z0-9]{{30,}}")


def _command() -> str:
    """The command line without its passwords and tokens, since reports get passed on."""
    words = [
        "HIDDEN"
        if before.startswith("-") and re.fullmatch(_SECRET_OPTION, before, re.I)
        else _SECRET.sub(r"\1\4HIDDEN", word)
        for before, word in pairwise(sys.argv)
    ]
    return shlex.join([Path(sys.argv[0]).name, *words]) if sys.argv else ""


def _versions() -> dict[str, str]:
    names = ("normprobe", "torch", "transformers")
    loaded = {name: str(sys.modules[name].__version__) for name in names if name in sys.modules}
    return {"python": platform.python_version(), **loaded}


@dataclass
class Info:
    """What was measured and how. Fields may be set on a finished run before it is saved."""

    name: str = "run"
    kind: Literal["training", "snapshot", "checkpoints"] = "training"
    #: The model's class or source.
    model: str = ""
    #: What the weights were at the first step.
    weights: Literal["initial", "trained", "unknown"] = "unknown"
    #: The batch and the loss, in words.
    data: str = ""
    seed: int | None = None
    #: The width of the head's output, usually the vocabulary.
    classes: int | None = None
    #: True when `update_norm` comes from a sample of each large tensor.
    update_norm_estimated: bool = False
    #: Sentences that a reader needs in order to read the numbers rightly.
    notes: list[str] = field(default_factory=list)
    command: str = field(default_factory=_command)
    versions: dict[str, str] = field(default_factory=_versions)


@dataclass
class Manifest:
    info: Info
    layout: Layout
    #: (metric, site) of each stored column. Columns are only ever added.
    columns: list[tuple[str, str]] = field(default_factory=list)
    unmeasured: list[Unmeasured] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": "normprobe",
            "version": FORMAT_VERSION,
            "info": asdict(self.info),
            "stacks": [vars(stack) for stack in self.layout.stacks],
            "sites": [vars(site) for site in self.layout.sites.values()],
            "columns": self.columns,
            "unmeasured": [vars(entry) for entry in self.unmeasured],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Manifest":
        if stored["version"] > FORMAT_VERSION:
            raise NormProbeError(
                f"This run has format version {stored['version']}, and this normprobe reads up "
                f"to version {FORMAT_VERSION}. Upgrade normprobe."
            )
        sites = [Site(**{k: _tuples(v) for k, v in site.items()}) for site in stored["sites"]]
        return cls(
            Info(**stored["info"]),
            Layout([Stack(**stack) for stack in stored["stacks"]], {s.name: s for s in sites}),
            [(metric, site) for metric, site in stored["columns"]],
            [Unmeasured(**entry) for entry in stored["unmeasured"]],
        )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
