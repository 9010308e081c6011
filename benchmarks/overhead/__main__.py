"""python -m benchmarks.overhead [--device cuda] [--compile] [--steps 200] [--only NAME...]

The contenders take turns in one process, a few steps at a time, so drift hits them all alike.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import torch

from benchmarks.overhead.contenders import CONTENDERS
from benchmarks.overhead.training import SHAPES, Training

TURN, WARM_UP = 10, 3
# TorchLens wraps torch's functions for the whole process, so it runs after the others.
LAST = "TorchLens"


def seconds_per_step(names, shape, options, turns):
    """Each turn's mean for each contender."""
    wait = torch.cuda.synchronize if options.device == "cuda" else lambda: None
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        steps = {
            name: stack.enter_context(
                CONTENDERS[name](
                    Training(shape, options.device, options.compile), Path(scratch, str(index))
                )
            )
            for index, name in enumerate(names)
        }
        for step in list(steps.values()) * WARM_UP:
            step()
        times = {name: [] for name in names}
        for turn in range(turns):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                wait()
                start = options.clock()
                for _ in range(TURN):
                    steps[name]()
                wait()
                times[name].append((options.clock() - start) / TURN)
    return times


def added(times, bare):
    """The mean, so that the rare detail steps count, with its standard error."""
    extra = [own - base for own, base in zip(times, bare, strict=True)]
    mean, error = statistics.mean(extra), statistics.stdev(extra) / len(extra) ** 0.5
    return f"{mean * 1e3:+.1f} ± {error * 1e3:.1f} ms ({mean / statistics.mean(bare):+.0%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--steps", type=int, default=200, help="200 hold one detail step")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a busy machine, with OMP_NUM_THREADS=1",
    )
    options = parser.parse_args()
    names = [n for n in CONTENDERS if n == "bare" or any(part in n for part in options.only)]
    shapes = SHAPES[options.device]
    cells = {name: [] for name in names}
    for shape in shapes:
        together = [name for name in names if name != LAST]
        times = seconds_per_step(together, shape, options, options.steps // TURN)
        cells["bare"].append(f"{statistics.mean(times['bare']) * 1e3:.1f} ms")
        for name in together[1:]:
            cells[name].append(added(times[name], times["bare"]))
    for shape in shapes if LAST in names else []:
        times = seconds_per_step(["bare", LAST], shape, options, 2)
        cells[LAST].append(added(times[LAST], times["bare"]))
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| |", " | ".join(map(str, shapes)), "|\n|---|" + "---|" * len(shapes))
    for name, row in cells.items():
        print(f"| {name} |", " | ".join(row), "|")


if __name__ == "__main__":
    main()
