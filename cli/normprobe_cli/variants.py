"""`normprobe variants`: normalization designs side by side."""

import json
import textwrap
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from normprobe import NormProbeError
from normprobe_cli.console import progress_bar
from normprobe_cli.options import Device, FailOn, Json, Out, Overwrite

_RATE = 1e-3


class Stack(StrEnum):
    encoder = "encoder"
    decoder = "decoder"
    decoder_only = "decoder-only"
    encoder_decoder = "encoder-decoder"


Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="NAME", help="With none, list the variants and the inits."),
]
Depth = Annotated[int | None, typer.Option(metavar="N", help="Blocks in each stack.")]
Width = Annotated[int, typer.Option(metavar="N", help="The width of the residual stream.")]
Heads = Annotated[
    int | None, typer.Option(metavar="N", help="Default: heads 64 wide, and at least 4.")
]
Kind = Annotated[Stack, typer.Option(help="decoder and decoder-only are the same.")]
Init = Annotated[
    str, typer.Option(metavar="PRESET", help="theory, xavier, fairseq, small, gpt or gpt-scaled.")
]
Steps = Annotated[
    int, typer.Option(min=0, metavar="N", help="Steps of Adam. 0 measures the initialization.")
]
Rate = Annotated[
    float | None, typer.Option(metavar="RATE", help=f"Adam's learning rate. Default: {_RATE}.")
]
WarmUp = Annotated[int, typer.Option(min=0, metavar="N", help="Steps over which the rate rises.")]
Text = Annotated[
    Path | None, typer.Option(metavar="FILE", help="UTF-8 text. Default: Python's reference.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32, help="Seeds the weights and the batches.")]


def variants(
    names: Names = None,
    depth: Depth = None,
    width: Width = 128,
    heads: Heads = None,
    stack: Kind = Stack.decoder,
    init: Init = "xavier",
    steps: Steps = 0,
    lr: Rate = None,
    warm_up: WarmUp = 0,
    text: Text = None,
    seed: Seed = 0,
    device: Device = "cpu",
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    fail_on: FailOn = None,
) -> None:
    """Compare normalization designs at your own depth and width."""
    if not names:
        _list_variants(as_json)
        return
    if depth is None:
        raise NormProbeError("Give the number of blocks with --depth.")
    if not steps and (lr is not None or warm_up):
        raise NormProbeError("--lr and --warm-up apply to training. Give --steps too.")
    from normprobe.record import prepare_folder

    folder = prepare_folder(out, overwrite=overwrite, stem="variants")

    from normprobe.reference import STACK_KINDS, Config
    from normprobe.studies.comparison import compare_variants, leak_notes, store_runs, usual_heads
    from normprobe.studies.training import Recipe
    from normprobe_cli.present import present

    kind = next(kind for kind in STACK_KINDS if kind == stack.removesuffix("-only"))
    config = Config(
        kind, depth, width, usual_heads(width) if heads is None else heads, init.lower()
    )
    recipe = Recipe(steps, _RATE if lr is None else lr, warm_up) if steps else None
    with progress_bar() as on_progress:
        runs = compare_variants(
            names, config, recipe, text=text, seed=seed, device=device, on_progress=on_progress
        )
    store_runs(runs, folder, overwrite=overwrite)
    for note in leak_notes([run.info.name for run in runs], config):
        typer.echo(f"{textwrap.fill(note, 100)}\n", err=as_json)
    present(runs, folder, as_json=as_json, fail_on=fail_on)


def _list_variants(as_json: bool) -> None:
    from normprobe.reference import PRESETS, VARIANTS

    if as_json:
        rows = [
            {"name": v.name, "summary": v.summary, "citation": v.citation, "leaks": v.leaks}
            for v in VARIANTS.values()
        ]
        inits = [{"name": name, "summary": preset.summary} for name, preset in PRESETS.items()]
        typer.echo(json.dumps({"variants": rows, "inits": inits}, indent=2))
        return
    for variant in VARIANTS.values():
        _print_entry(variant.name, variant.summary)
        if variant.leaks:
            _print_entry("", "It leaks future tokens in a causal stack.")
        _print_entry("", variant.citation)
    typer.echo("\nInits, for --init:")
    for name, preset in PRESETS.items():
        _print_entry(name, preset.summary)


def _print_entry(name: str, text: str) -> None:
    typer.echo(textwrap.fill(text, 100, initial_indent=f"{name:20}", subsequent_indent=" " * 20))
