"""`normprobe reproduce`: the papers' findings, measured again."""

import json
import textwrap
from enum import StrEnum
from typing import Annotated

import typer

from normprobe import NormProbeError
from normprobe_cli.console import printable, progress_bar
from normprobe_cli.options import Device, Json, Out, Overwrite

_COLOURS = {"reproduced": "green", "partly": "yellow", "not-reproduced": "red"}


class Scale(StrEnum):
    toy = "toy"
    standard = "standard"
    large = "large"


def reproduce(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="STUDY", help="Default: post-ln-vanishing, pre-ln-mismatch."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run every study.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List the studies and stop.")] = False,
    scale: Annotated[
        Scale, typer.Option(help="toy only shows that a study runs; large suits a GPU.")
    ] = Scale.standard,
    device: Device = "cpu",
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Processes. Default: one a core, up to 8; 1 on a GPU."),
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="With --overwrite: keep the measurements, and redraw.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Measure the papers' findings again.

    After an interruption, the same command resumes.
    """
    if everything and names:
        raise NormProbeError("Give the names of studies or --all, not both.")
    from normprobe import studies

    known = studies.all_studies()
    if listing:
        claims = [{"id": s.id, "claim": s.claim, "source": s.source} for s in known.values()]
        entries = (f"{study.id}\n{_indented(study.claim)}" for study in known.values())
        typer.echo(json.dumps({"studies": claims}) if as_json else "\n".join(entries))
        return
    with progress_bar() as on_progress:
        done = studies.reproduce(
            list(known) if everything else names or studies.HEADLINE,
            out,
            scale=scale.value,
            device=device,
            workers=workers,
            overwrite=overwrite,
            reuse=reuse,
            on_progress=on_progress,
        )
    report = str(done.folder / "report.html")
    if as_json:
        typer.echo(json.dumps(done.to_json()))
        typer.echo(f"Report: {printable(report)}", err=True)
        return
    for result in done.results:
        verdict = typer.style(result.verdict, fg=_COLOURS.get(result.verdict), bold=True)
        typer.echo(f"{result.study.id}: {verdict}\n{_indented(printable(result.measured))}\n")
    if done.caveat:
        typer.echo(textwrap.fill(done.caveat, 80))
    typer.echo(f"Report: {printable(report)}")


def _indented(text: str) -> str:
    return textwrap.indent(textwrap.fill(text, 78), "  ")
