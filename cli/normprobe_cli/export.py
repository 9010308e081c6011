import json
from pathlib import Path
from typing import Annotated

import typer

from normprobe_cli.console import printable, progress_bar
from normprobe_cli.options import Json


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .csv or .parquet file.")],
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this metric. May be repeated.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE if it exists.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a run as a table, with one row for each step, site and metric."""
    from normprobe.record import load_run
    from normprobe.report.export import check_target, export

    file = file.expanduser()
    check_target(file, overwrite=overwrite)
    loaded = load_run(run)
    with progress_bar() as on_progress:
        rows = export(loaded, file, metrics=metric, overwrite=overwrite, on_progress=on_progress)
    if as_json:
        typer.echo(json.dumps({"file": str(file), "rows": rows}))
    else:
        typer.echo(f"Wrote {rows:,} rows to {printable(str(file))}")
