"""python -m benchmarks.overhead [--device cuda] [--compile] [--rounds 2] [--only NAME...]

The contenders take turns in one process, a few steps at a time, so drift hits them all alike.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import torch

from benchmarks.overhead.contenders import CONTENDERS
from benchmarks.overhead.training import SHAPES, Training

# A round of 200 steps holds one of normprobe's detail steps.
TURN, TURNS, WARM_UP = 10, 20, 3
# These meet the bare step alone, at the end. The first works on in another process, and the
# second wraps torch's functions for good, so either would slow the others.
APART = ("wandb.watch", "TorchLens")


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
        chance = random.Random(0)
        for _ in range(turns):
            for name in chance.sample(names, len(names)):
                wait()
                start = time.perf_counter()
                for _ in range(TURN):
                    steps[name]()
                wait()
                times[name].append((time.perf_counter() - start) / TURN)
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
    parser.add_argument("--rounds", type=int, default=2, help="each with fresh models")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    options = parser.parse_args()
    names = [n for n in CONTENDERS if n == "bare" or any(part in n for part in options.only)]
    shapes = SHAPES[options.device]
    cells = {name: [] for name in names}
    together = [name for name in names if name not in APART]
    for shape in shapes:
        rounds = [seconds_per_step(together, shape, options, TURNS) for _ in range(options.rounds)]
        times = {name: [turn for found in rounds for turn in found[name]] for name in together}
        cells["bare"].append(f"{statistics.mean(times['bare']) * 1e3:.1f} ms")
        for name in together[1:]:
            cells[name].append(added(times[name], times["bare"]))
    for name in (name for name in names if name in APART):
        for shape in shapes:
            times = seconds_per_step(["bare", name], shape, options, 3)
            cells[name].append(added(times[name], times["bare"]))
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| |", " | ".join(map(str, shapes)), "|\n|---|" + "---|" * len(shapes))
    for name, row in cells.items():
        print(f"| {name} |", " | ".join(row), "|")


if __name__ == "__main__":
    main()
