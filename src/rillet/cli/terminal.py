"""Everything that the commands print. Text from a model or a user is never markup, nor a terminal escape."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn
from rich.table import Column, Table
from rich.text import Text

from rillet.support.text import printable

PATIENCE = 2.0
"""Seconds of work after which a user is told what is going on."""

_UNLIMITED_WIDTH = 1 << 20
_QUOTED_LINE = "\n    "  # how an error sets off a line of the user's code


def say(line: str = "") -> None:
    Console().print(_literal(line), soft_wrap=True)


def complain(message: str) -> None:
    lines = Text(_QUOTED_LINE).join(map(_literal, message.split(_QUOTED_LINE)))
    Console(stderr=True).print(Text("error:", "bold red"), lines, soft_wrap=True)


def warn(message: str) -> None:
    Console(stderr=True).print(Text("warning:", "bold yellow"), _literal(message), soft_wrap=True)


def note(message: str) -> None:
    Console(stderr=True).print(Text("note:", "bold"), _literal(message), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], folded: Sequence[str] | None = None) -> None:
    """On a narrow terminal the `folded` columns give way: by default, all."""
    columns = (Column(name, overflow="fold", no_wrap=name not in (folded or headings)) for name in headings)
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(_literal(str(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH  # a folded name could not be searched for
    console.print(grid)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Say on stderr what is being done, once it has taken long: a spinner on a terminal, one line in a log."""
    console = Console(stderr=True)
    text = TextColumn("{task.description}... {task.elapsed:.0f} s", markup=False)
    spinner = Progress(SpinnerColumn(), text, console=console, transient=True, redirect_stdout=False)
    spinner.add_task(activity)
    timer = threading.Timer(
        PATIENCE, spinner.start if console.is_interactive else lambda: console.out(f"{activity}...")
    )
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if spinner.live.is_started:
            spinner.stop()


@contextmanager
def progress_bar(activity: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances it. Only a terminal gets the bar."""
    console = Console(stderr=True)
    if not console.is_interactive:
        with progress(activity):
            yield lambda steps: None
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(activity, total=total)
        yield lambda steps: bar.advance(task, steps)


def _literal(text: str) -> Text:
    return Text(printable(text))
