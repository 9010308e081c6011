"""Time and memory of `scan_checkpoints` on a generated sharded checkpoint.

    python benchmarks/scan.py [--gigabytes 8] [--checkpoints 1] [--dtype bfloat16]

The baseline loads each tensor with safetensors and takes its float64 norm. Each contender runs in
a process of its own, in turns, and the files are deleted at the end. Needs Linux or macOS.
"""

import argparse
import json
import math
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from normprobe import scan_checkpoints

NAMES = ("Load each tensor, float64 norm", "`scan_checkpoints`")
WIDTH, INNER, VOCABULARY = 4096, 11008, 32000
LLAMA_BLOCK = {
    **{f"self_attn.{name}_proj.weight": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj.weight": (INNER, WIDTH),
    "mlp.up_proj.weight": (INNER, WIDTH),
    "mlp.down_proj.weight": (WIDTH, INNER),
    "input_layernorm.weight": (WIDTH,),
    "post_attention_layernorm.weight": (WIDTH,),
}


def generate(folder: Path, gigabytes: float, dtype: torch.dtype, seed: int) -> None:
    """Llama-7B's embedding, then one of its blocks to a shard until the size is reached."""
    folder.mkdir()
    generator = torch.Generator().manual_seed(seed)
    # Drawing billions of numbers would take longer than the benchmark, so windows of one pool do.
    pool = (0.02 * torch.randn(VOCABULARY * WIDTH + 10**6, generator=generator)).to(dtype)
    homes: dict[str, str] = {}
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (VOCABULARY, WIDTH)}
    size = block = 0
    while size < gigabytes * 1e9:
        tensors = {}
        for name, shape in shapes.items():
            start = int(torch.randint(10**6, (), generator=generator))
            tensors[name] = pool[start : start + math.prod(shape)].view(shape).clone()
            homes[name] = f"model-{block:05}.safetensors"
            size += tensors[name].nbytes
        save_file(tensors, folder / f"model-{block:05}.safetensors")
        shapes = {f"model.layers.{block}.{name}": shape for name, shape in LLAMA_BLOCK.items()}
        block += 1
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def load_each_tensor(root: Path) -> dict[str, float]:
    norms = {}
    for shard in sorted(root.glob("*/*.safetensors")):
        with safe_open(shard, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                norms[name] = float(tensors.get_tensor(name).double().norm())
    return norms


def scan(root: Path) -> dict[str, float]:
    run = scan_checkpoints(root)
    return run.table("param_norm").at(int(run.steps[-1]))


def timed(contender: Callable[[Path], dict[str, float]], root: Path) -> dict[str, Any]:
    wall, cpu = time.perf_counter(), time.process_time()
    norms = contender(root)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    return {"wall": wall, "cpu": cpu, "megabytes": megabytes, "norms": norms}


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="of each checkpoint")
    parser.add_argument("--checkpoints", type=int, default=1)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to write; default: a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        root, dtype = Path(temporary), getattr(torch, options.dtype)
        for step in range(options.checkpoints):
            in_own_process(generate, root / f"step{step:04}", options.gigabytes, dtype, step)
        size = sum(path.stat().st_size for path in root.glob("*/*"))
        rounds = [
            [in_own_process(timed, contender, root) for contender in (load_each_tensor, scan)]
            for _ in range(options.rounds)
        ]
    print(f"{size / 1e9:.2f} GB of {options.dtype}, {torch.get_num_threads()} thread(s)\n")
    print("| | Wall | CPU | Peak resident memory |\n|---|---|---|---|")
    for name, results in zip(NAMES, zip(*rounds, strict=True), strict=True):
        wall, cpu = (statistics.median(r[key] for r in results) for key in ("wall", "cpu"))
        peak = max(result["megabytes"] for result in results)
        print(f"| {name} | {wall:.1f} s | {cpu:.1f} s | {peak:,.0f} MB |")
    exact, scanned = (result["norms"] for result in rounds[0])
    error = max(abs(scanned[name] / value - 1) for name, value in exact.items())
    print(f"\nLargest relative difference of a norm: {error:.1e}")


if __name__ == "__main__":
    main()
