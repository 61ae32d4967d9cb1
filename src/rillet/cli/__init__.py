"""The `rillet` command, with a file for each subcommand."""

import sys
import warnings
from collections.abc import Sequence
from io import TextIOWrapper
from typing import Annotated

import typer

import rillet
from rillet.cli import terminal
from rillet.cli.commands.bench import bench
from rillet.cli.commands.calibrate import calibrate
from rillet.cli.commands.compare import compare
from rillet.cli.commands.compile import compile
from rillet.cli.commands.convert import convert
from rillet.cli.commands.demo import demo
from rillet.cli.commands.estimate import estimate
from rillet.cli.commands.export import export
from rillet.cli.commands.info import info
from rillet.cli.commands.quantize import quantize
from rillet.cli.commands.run import run
from rillet.cli.commands.simulate import simulate
from rillet.cli.commands.stream import stream
from rillet.graph import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS = run, stream, bench, info, compare, compile, convert, export, quantize, estimate, simulate, calibrate, demo
for command in _COMMANDS:
    app.command()(command)

_OPTIONS = {
    "inputs=": "--input NAME=FACT",
    "outputs=": "--output NAME",
    "ops=": "--ops FILE.py",
    "bounds=": "--bound SIZE=N",
}
"""The arguments that the library's messages name, as a command spells them."""


def _show_version(is_asked: bool) -> None:
    if is_asked:
        terminal.say(f"rillet {rillet.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile neural networks to native code for this processor, and run them."""


def _with_options(message: str) -> str:
    named = [f"{argument} is {option}" for argument, option in _OPTIONS.items() if f" {argument}" in message]
    return f"{message} On the command line, {'; '.join(named)}." if named else message


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names may be beyond the terminal's encoding
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: terminal.warn(_with_options(str(message)))
            app(arguments, prog_name="rillet")
    except Error as error:
        terminal.complain(_with_options(str(error)))
        sys.exit(1)
