"""`normprobe run`"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from normprobe_cli.console import print_error
from normprobe_cli.options import FailOn, Json, Out, Overwrite


def run(
    script: Annotated[Path, typer.Argument(help="The training script.")],
    args: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run that --out already holds.")
    ] = False,
    every: Annotated[int, typer.Option(min=1, help="Steps between full-tier readings.")] = 10,
    start_step: Annotated[
        int | None, typer.Option(min=0, help="The first step, if the optimizer does not count.")
    ] = None,
    as_json: Json = False,
    fail_on: FailOn = None,
) -> None:
    """Probe an unedited training script, and report when it ends.

    Options go before SCRIPT. For several ranks:
    torchrun --nproc-per-node 2 -m normprobe_cli run train.py
    """
    from normprobe import NormProbeError
    from normprobe.integrations.script import run_script
    from normprobe.probe.ranks import launched_rank
    from normprobe.record import prepare_folder
    from normprobe_cli.present import present

    leads = launched_rank() == 0
    # Only rank 0 writes, and it may have begun before a slower rank looks.
    folder = prepare_folder(out, overwrite=overwrite or resume or not leads, stem=script.stem)
    folder = folder.absolute()
    with _stdout_to_stderr() if as_json else nullcontext():
        code, recorded = run_script(
            script, args or [], folder, replace=overwrite, every=every, start_step=start_step
        )
    if leads and recorded is None:
        print_error(f"{script} took no step with a torch.optim optimizer, so there is no report.")
        raise typer.Exit(code or 2)
    if leads and recorded is not None:
        try:
            present([recorded], folder, as_json=as_json, fail_on=None if code else fail_on)
        except NormProbeError as error:
            print_error(str(error))
            code = code or 2
    raise typer.Exit(code)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor, so that it holds for the script's child processes too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
