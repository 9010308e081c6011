"""Options that several verbs share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Level(StrEnum):
    error = "error"
    warning = "warning"
    note = "note"


Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Folder for the results. Default: a new one each time."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the results that --out already holds.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
FailOn = Annotated[
    Level | None, typer.Option(help="Exit with code 1 if a finding is this severe or worse.")
]
Device = Annotated[str, typer.Option(help="Where to compute, such as cpu or cuda.")]
