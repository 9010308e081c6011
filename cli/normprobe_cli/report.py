from pathlib import Path
from typing import Annotated

import typer

from normprobe_cli.options import FailOn, Json, Out, Overwrite
from normprobe_cli.present import present


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...",
            help="A run's folder, or a folder of runs. Several runs are compared with the first.",
        ),
    ],
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    fail_on: FailOn = None,
) -> None:
    """Report on stored runs, finished or still being written.

    Give the run's own folder as --out to refresh the report beside it.
    """
    from rich.console import Console

    from normprobe.record import prepare_folder
    from normprobe.report.stored import copy_runs, is_home, load_runs, run_folders

    folders = run_folders(paths)
    at_home = out is not None and is_home(out, folders)
    stem = folders[0].resolve().name if len(folders) == 1 else "comparison"
    folder = prepare_folder(out, overwrite=overwrite or at_home, stem=stem)
    with Console(stderr=True).status("reading the steps"):
        runs = load_runs(folders)
        copy_runs(runs, folders, folder, overwrite=overwrite)
    present(runs, folder, as_json=as_json, fail_on=fail_on)
