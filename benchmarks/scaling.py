"""python -m benchmarks.scaling

CPU seconds of the public functions on a base input, and on inputs ten times larger in one way.
"""

import gc
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

import normprobe
from benchmarks.overhead.training import Shape, Training
from normprobe.report.export import export

BASE, STEPS, COPIES = Shape(depth=8, width=48, batch=2, length=16, vocabulary=300), 30, 2
INPUTS = {
    "base": (BASE, STEPS, COPIES),
    "depth × 10": (replace(BASE, depth=80), STEPS, COPIES),
    "weights × 10": (replace(BASE, width=152), STEPS, COPIES),
    "steps × 10": (BASE, 10 * STEPS, COPIES),
    "checkpoints, runs × 10": (BASE, STEPS, 10 * COPIES),
}


def seconds(shape, steps, copies, folder):
    times = {}

    def timed(name, function, *args):
        # A collection of all that torch has imported would fall on one call at random.
        gc.collect()
        gc.freeze()
        start = time.process_time()
        result = function(*args)
        times[name] = time.process_time() - start
        return result

    training = Training(shape)

    def train():
        with normprobe.Probe(training.model, training.optimizer, out=folder / "run"):
            for _ in range(steps):
                training.step()

    timed("`snapshot`", normprobe.snapshot, training.model, lambda m: m(*training.batch()))
    timed("training under `Probe`", train)
    run = timed("`load_run`", normprobe.load_run, folder / "run")
    timed("`Run.frame`", lambda: run.frame)
    timed("`diagnose`", normprobe.diagnose, run)
    timed("`write_report`", normprobe.write_report, run, folder / "report")
    runs = [normprobe.load_run(folder / "run") for _ in range(copies)]
    timed("`write_report`, comparing", normprobe.write_report, runs, folder / "comparison")
    timed("`export` to CSV", export, run, folder / "run.csv")
    files = [folder / f"step-{index}.pt" for index in range(copies)]
    for file in files:
        training.step()
        torch.save(training.model.state_dict(), file)
    timed("`scan_checkpoints`", normprobe.scan_checkpoints, files)
    return times


def main():
    columns = []
    # The first round is dropped: it pays for the imports.
    for job in [(replace(BASE, depth=2), 3, 2), *INPUTS.values()]:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(seconds(*job, Path(folder)))
    print("| |", " | ".join(INPUTS), "|\n|---|" + "---|" * len(INPUTS))
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{column[name]:.3f}" for column in columns[1:]), "|")


if __name__ == "__main__":
    main()
