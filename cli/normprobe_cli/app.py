"""Gathers the verbs. Each imports the library inside its function, so `--help` is instant."""

import sys
from typing import Annotated

import typer

from normprobe import NormProbeError, __version__
from normprobe_cli import export, inspect, report, reproduce, run, variants
from normprobe_cli.console import print_error

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(inspect.inspect)
# Everything after the script's name belongs to the script.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(report.report)
app.command()(variants.variants)
app.command()(reproduce.reproduce)
app.command()(export.export)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Why a Transformer will not train, layer by layer."""


def main() -> None:
    try:
        app(prog_name="normprobe")
    except NormProbeError as error:
        print_error(str(error))
        sys.exit(2)
