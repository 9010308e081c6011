"""What a long run costs: to record, on disk, and to report. Prints Markdown.

    python benchmarks/long_run.py [--steps 100000] [--trained 10000] [--keep FOLDER]

A narrow 32-block Transformer is really trained under the probe for `--trained` steps. The long
run has SYNTHETIC values: the real run's steps, each value times random noise, replayed on the
default schedule through the probe's own recorder. So its columns, files and code are real, and
noise compresses no better than measurements. `--trained` equal to `--steps` trains all of it.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

BLOCKS, WIDTH, LENGTH, BATCH = 32, 16, 16, 2
SHORT_STEPS = 200
#: For each tier of the default schedule: how often it recurs, and a step that has it.
TIERS = {200: 0, 10: 10, 1: 21}
COMMAND = """
import sys
from normprobe_cli.app import main
try:
    main()
finally:
    print("yes" if "torch" in sys.modules else "no", file=sys.stderr)
"""


class Tenths:
    """CPU time a step and peak memory, at each tenth of a run."""

    def __init__(self, steps):
        self.size, self.started, self.costs, self.peaks = steps // 10, time.process_time(), [], []

    def passed(self, step):
        if (step + 1) % self.size == 0:
            self.costs.append((time.process_time() - self.started) / self.size * 1e3)
            self.peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
            self.started = time.process_time()


def train(folder, steps, blocks=BLOCKS):
    from pydoc_data.topics import topics

    import torch
    from torch import nn

    import normprobe

    torch.manual_seed(0)
    torch.set_num_threads(1)
    text = torch.tensor(list("".join(topics.values()).encode()))
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, blocks, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(256, WIDTH), encoder, nn.Linear(WIDTH, 256))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with normprobe.Probe(model, optimizer, out=folder) as probe:
        tenths = Tenths(steps)
        for step in range(steps):
            ids = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
            hidden = ids.masked_fill(torch.rand(ids.shape) < 0.3, 0)
            loss = nn.functional.cross_entropy(model(hidden).mT, ids)
            probe.log(loss=loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            tenths.passed(step)
    return tenths.costs, tenths.peaks


def replay(source, folder, steps, seed=0):
    """Flushes after every step, as a probe does when steps are slow. That takes the most disk."""
    import numpy as np

    from normprobe.record import METRICS, Recorder, load_run

    run, random = load_run(source), np.random.default_rng(seed)
    patterns = {period: {} for period in TIERS}
    for metric in (name for name in run.metrics if METRICS[name].tier != "derived"):
        for period, step in TIERS.items():
            values = run.table(metric, steps=[step]).at(step)
            if METRICS[metric].pool:  # The recorder pools these itself.
                values = {s: v for s, v in values.items() if run.layout.pools_of(s)}
            if values:
                patterns[period][metric] = list(values), np.array(list(values.values()))
    info = replace(run.info, name=folder.name, notes=["The values are synthetic."])
    recorder, tenths = Recorder(run.layout, info, folder), Tenths(steps)
    for step in range(steps):
        period = 10 if 0 < step < 20 else next(every for every in TIERS if step % every == 0)
        values = {}
        for metric, (sites, typical) in patterns[period].items():
            if metric in ("lr", "clip_factor"):
                factors = 1.0
            elif metric == "param_norm":
                factors = 1 + np.sqrt(step) * random.normal(2e-3, 1e-6, len(sites))
            else:
                factors = random.lognormal(0, 0.1, len(sites))
            values[metric] = dict(zip(sites, (typical * factors).tolist(), strict=True))
        recorder.add_step(step, values)
        recorder.flush()
        tenths.passed(step)
    recorder.close()
    return tenths.costs, tenths.peaks


def apart(job, *arguments):
    """In a process of its own, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def recording_row(label, folder, steps, costs, peaks):
    disk = sum(path.stat().st_size for path in folder.glob("steps/*"))
    return (
        f"| {label} | {steps:,} | {costs[1]:.2f} → {costs[-1]:.2f} ms "
        f"| {peaks[1]:,.0f} → {peaks[-1]:,.0f} MB | {disk / 1e6:,.1f} MB | {disk / steps:,.0f} |"
    )


def command_row(label, folders, exported=None):
    """Times `normprobe report`, or `normprobe export` to the file named `exported`."""
    with tempfile.TemporaryDirectory() as out:
        result = Path(out, exported or "report.html")
        words = ["export", *folders, result] if exported else ["report", *folders, "--out", out]
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-c", COMMAND, *words],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        said = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
        wall = time.perf_counter() - started
        if status:
            sys.exit(said)
        size = result.stat().st_size
    return (
        f"| `{words[0]}`, {label} | {wall:.1f} s | {usage.ru_utime + usage.ru_stime:.1f} s "
        f"| {usage.ru_maxrss / 1e3:,.0f} MB | {size / 1e6:,.2f} MB | {said.splitlines()[-1]} |"
    )


def measure(home, steps, trained):
    real, long, tenth, short, deep = (home / n for n in ("real", "long", "tenth", "short", "deep"))
    print(
        "| Recording | Steps | CPU a step, 2nd → last tenth | Peak memory | Disk | Bytes a step |"
    )
    print("|---|---|---|---|---|---|")
    measured = apart(train, real, trained)
    print(recording_row("Real training under the probe", real, trained, *measured), flush=True)
    if trained < steps:
        measured = apart(replay, real, long, steps)
        print(recording_row("The recorder alone, synthetic values", long, steps, *measured))
    else:
        long = real
    apart(train, short, SHORT_STEPS)
    apart(train, home / "deep-pattern", 30, 10 * BLOCKS)
    apart(replay, home / "deep-pattern", deep, SHORT_STEPS)
    apart(replay, real, tenth, steps // 10)
    compared = [home / f"seed-{seed}" for seed in range(20)]
    for seed, folder in enumerate(compared):
        apart(replay, real, folder, SHORT_STEPS, seed)

    print("\n| Command | Wall | CPU | Peak memory | HTML or table | Imports torch |")
    print("|---|---|---|---|---|---|")
    for label, *folders in (
        (f"{SHORT_STEPS} steps, real", short),
        (f"{steps // 10:,} steps, synthetic", tenth),
        (f"{steps:,} steps, {'real' if long == real else 'synthetic'}", long),
        (f"{SHORT_STEPS} steps of {10 * BLOCKS} blocks, synthetic", deep),
        (f"2 runs of {SHORT_STEPS} steps, synthetic", *compared[:2]),
        (f"20 runs of {SHORT_STEPS} steps, synthetic", *compared),
    ):
        print(command_row(label, folders), flush=True)
    for label, folder in ((f"{steps // 10:,} steps", tenth), (f"{steps:,} steps", long)):
        made = "real" if folder == real else "synthetic"
        print(command_row(f"{label} to Parquet, {made}", [folder], "rows.parquet"), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000, help="steps of the long run")
    parser.add_argument("--trained", type=int, default=10_000, help="steps of real training")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    options = parser.parse_args()
    if min(options.steps, options.trained) < 100:
        parser.error("--steps and --trained must be at least 100")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists")
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.keep or Path(scratch), options.steps, options.trained)
