"""Progress and errors, both on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

#: Called with what is being done, how much is finished, and how much there is.
OnProgress = Callable[[str, int, int], None]


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def print_error(message: str) -> None:
    typer.echo(f"Error: {printable(message)}", err=True)


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """A bar in a terminal, and one line for each new stage in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    live = console.is_terminal
    with Progress(
        *columns, console=console, transient=True, disable=not live, redirect_stdout=False
    ) as bar:
        task = bar.add_task("starting", total=None)

        def advance(stage: str, done: int, total: int) -> None:
            stage = printable(stage)
            if not live and stage != bar.tasks[0].description:
                typer.echo(f"{stage} ...", err=True)
            bar.update(task, description=stage, completed=done, total=total)

        yield advance
