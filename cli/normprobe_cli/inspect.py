"""`normprobe inspect`: a report on a model or a series of checkpoints."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from normprobe_cli.console import progress_bar
from normprobe_cli.options import Device, FailOn, Json, Out, Overwrite

Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE...",
        help="A hub id (NAME, NAME@REVISION or 'NAME@step*'), a model folder, checkpoint files, "
        "or a folder of checkpoints.",
        show_default=False,
    ),
]
Init = Annotated[bool, typer.Option("--init", help="Measure fresh weights made from the config.")]
WeightsOnly = Annotated[
    bool, typer.Option("--weights-only", help="Stream the weights, and build no model.")
]
Model = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:FUNCTION",
        help="Your own code. The function returns a model, or (model, loss_fn).",
    ),
]
Text = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="UTF-8 text for the batch. Default: Python's reference."),
]
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="SOURCE", help="A hub id or folder, if the model has no tokenizer."),
]
Steps = Annotated[
    str | None,
    typer.Option(metavar="N,N,...", help="The step of each checkpoint, if they do not tell it."),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32, help="Seeds fresh weights and the batch.")]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the Python code that a model comes with.")
]


def inspect(
    sources: Sources = None,
    init: Init = False,
    weights_only: WeightsOnly = False,
    model: Model = None,
    text: Text = None,
    tokenizer: Tokenizer = None,
    steps: Steps = None,
    seed: Seed = 0,
    device: Device = "cpu",
    trust_remote_code: Trust = False,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    fail_on: FailOn = None,
) -> None:
    """Report on a model, a checkpoint or a series of checkpoints."""
    from normprobe.record import prepare_folder

    stem = Path(sources[0] if sources else model or "").name
    folder = prepare_folder(out, overwrite=overwrite, stem=stem or "inspect")

    from normprobe.checkpoints import Request, inspect_model
    from normprobe_cli.present import present

    request = Request(
        sources=sources or (),
        init=init,
        weights_only=weights_only,
        model=model,
        text=text,
        tokenizer=tokenizer,
        steps=_parse_steps(steps),
        device=device,
        seed=seed,
        trust_remote_code=trust_remote_code,
    )
    # What model code prints must not get into the JSON.
    with progress_bar() as on_progress, redirect_stdout(sys.stderr):
        run = inspect_model(request, on_progress)
    run.save(folder, overwrite=overwrite)
    present([run], folder, as_json=as_json, fail_on=fail_on)


def _parse_steps(steps: str | None) -> list[int] | None:
    if steps is None:
        return None
    counts = [count.strip() for count in steps.split(",")]
    if not all(count.isdecimal() and len(count) < 16 for count in counts):
        raise typer.BadParameter(f"--steps takes whole numbers such as 0,500,1000, not {steps!r}.")
    return [int(count) for count in counts]
