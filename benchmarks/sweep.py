"""Probes a tiny model of every language architecture in `transformers`, and a few others.

python benchmarks/sweep.py [NAME...]
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

import transformers

from normprobe import NormProbeWarning

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from architectures import FAMILIES, examine, tiny_model


def main(names):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", NormProbeWarning)
    outcomes = Counter()
    for family, members in FAMILIES.items():
        for name in (name for name in members if name in names or not names):
            outcome, detail = "not built", ""
            if built := tiny_model(family, name):
                try:
                    run, stacks, problem = examine(family, *built)
                except Exception as error:
                    outcome, detail = "crashed", repr(error)
                else:
                    roles = Counter(s.role for s in run.layout.of_kind("module") if s.block == 1)
                    found = [f"{s.name} x{len(s.blocks)} {s.placement}" for s in stacks]
                    outcome = "missed" if problem else "right"
                    detail = f"{problem or ''} {found} {dict(roles)}"
            outcomes[outcome] += 1
            print(f"{outcome:9} {family:7} {name:26} {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(outcomes)}")


if __name__ == "__main__":
    main(sys.argv[1:])
