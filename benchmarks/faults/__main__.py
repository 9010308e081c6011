"""python -m benchmarks.faults {calibration,revision,held-out} FOLDER

Trains whatever FOLDER does not hold yet, then diagnoses all of it and prints the rates.
"""

import argparse
import json
import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import normprobe
from normprobe.diagnosis import Finding, reaches

if TYPE_CHECKING:
    from benchmarks.faults.planted import Expected
    from benchmarks.faults.training import Training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["calibration", "revision", "held-out"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-training", action="store_true", help="score the stored runs only")
    options = parser.parse_args()
    folder = options.folder / options.set
    if not options.no_training:
        train(options.set, folder)
    score(folder)


def train(name: str, folder: Path) -> None:
    for case, training, expected in _cases(name, folder):
        print(case, file=sys.stderr)
        training.run().save(folder / case, overwrite=True)
        record = {
            "stack": training.family.blocks,
            "expected": expected and asdict(expected),
            "losses": training.losses,
        }
        (folder / case / "case.json").write_text(json.dumps(record))


def _cases(name: str, folder: Path) -> Iterator[tuple[str, "Training", "Expected | None"]]:
    import transformers

    from benchmarks.faults import healthy, models, planted
    from benchmarks.faults.training import Training

    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", ".*First NaN")

    def seed_if_missing(case: str) -> int | None:
        done = (folder / case / "case.json").exists()
        salt = "calibration" if name == "calibration" else "held-out"
        return None if done else zlib.crc32(f"{salt}/{case}".encode())

    for family in models.SETS[name]:
        for kind, plant in planted.FAULTS.items():
            if seed := seed_if_missing(case := f"{kind}.{family.name}"):
                training = Training.of(family, seed, planted.STEPS)
                if expected := plant(training):
                    yield case, training, expected
        for kind, change in healthy.RECIPES.items():
            if seed := seed_if_missing(case := f"{kind}.{family.name}"):
                training = Training.of(family, seed, healthy.STEPS)
                if change(training) is not False:
                    yield case, training, None
    for source, task in healthy.PRETRAINED[name].items():
        if seed := seed_if_missing(case := f"fine_tuning.{source.split('/')[1]}"):
            yield case, healthy.fine_tuning(source, task, seed), None


def names_fault(finding: Finding, expected: dict[str, Any], stack: str) -> bool:
    first, last = expected["steps"]
    if expected["block"] is not None:
        placed = (finding.stack, finding.block) == (stack, expected["block"])
    else:
        # A spike of the whole model must not be blamed on a block.
        placed = finding.block is None or finding.id != "spike"
    return (
        finding.id == expected["id"]
        and reaches([finding], expected["severity"])
        and placed
        and first <= finding.step <= last
        and expected["says"] in finding.message
    )


def score(folder: Path) -> None:
    named: dict[str, list[bool]] = defaultdict(list)
    leads, extras, alarms = [], [], []
    for path in sorted(folder.glob("*/case.json")):
        case, expected = path.parent.name, (record := json.loads(path.read_text()))["expected"]
        findings = normprobe.diagnose(normprobe.load_run(path.parent))
        raised = [finding for finding in findings if finding.severity != "note"]
        if expected is None:
            alarms.append(bool(raised))
            wrong = raised
        else:
            right = [f for f in findings if names_fault(f, expected, record["stack"])]
            named[expected["id"]].append(bool(right))
            leads.append(not raised or raised[0].id == expected["id"])
            extras.append(any(finding.id != expected["id"] for finding in raised))
            wrong = [] if right else findings or ["no finding"]
        for finding in wrong:
            print(f"{case}, expected {expected}\n    {finding}")
    print("\n| Finding | Named |\n|---|---|")
    for id, results in sorted(named.items()):
        print(f"| `{id}` | {sum(results)} of {len(results)} |")
    every = [result for results in named.values() for result in results]
    for label, flags in {
        "Faults named, with block and step": every,
        "Faults where no other kind of warning comes first": leads,
        "Faults with a further warning of another kind": extras,
        "Healthy runs with a warning": alarms,
    }.items():
        print(f"{label}: {sum(flags)} of {len(flags)} ({sum(flags) / max(len(flags), 1):.1%})")


if __name__ == "__main__":
    main()
