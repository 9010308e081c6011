"""python -m benchmarks.overhead.breakdown

Where the time of a full-tier step goes on a CPU: the median for each way into the probe.
"""

import statistics
import time
from collections import Counter

import normprobe
from benchmarks.overhead.training import SHAPES, Training
from normprobe.probe.hooks import ModuleHook
from normprobe.probe.reader import ActivationReader
from normprobe.probe.session import Session

STEPS = 100
ENTRIES = {
    "Activations": (ModuleHook, "leave"),
    "Activation gradients": (ActivationReader, "_gradient"),
    "Parameter gradients": (Session, "_backward_ends"),
    "Gradients again, for `clip_factor`": (Session, "gradients_are_final"),
    "Weights, and their copy": (Session, "update_begins"),
    "Updates": (Session, "update_ends"),
    "Checking the model for changes, and recording": (ModuleHook, "enter"),
}
spent = Counter()


def timed(label, method):
    def wrapper(*args):
        start = time.perf_counter()
        result = method(*args)
        spent[label] += time.perf_counter() - start
        return result

    return wrapper


def main():
    for label, (owner, name) in ENTRIES.items():
        setattr(owner, name, timed(label, getattr(owner, name)))
    columns = []
    for shape in SHAPES["cpu"]:
        training, steps = Training(shape), []
        with normprobe.Probe(training.model, training.optimizer, every=1):
            for _ in range(STEPS):
                spent.clear()
                training.step()
                steps.append(spent.copy())
        columns.append({label: statistics.median(s[label] for s in steps) for label in ENTRIES})
    print("| |", " | ".join(map(str, SHAPES["cpu"])), "|\n|---|---|---|")
    for label in ENTRIES:
        print(f"| {label} |", " | ".join(f"{c[label] * 1e3:.1f} ms" for c in columns), "|")


if __name__ == "__main__":
    main()
