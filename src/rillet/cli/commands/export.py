"""`rillet export`."""

from pathlib import Path
from typing import Annotated

import typer

from rillet.cli import options, terminal
from rillet.graph import InputError
from rillet.target.systems import NAMES

_ENDINGS = ".o", ".h", "_example.c", "Config.cmake", ".wasm", ".mjs"
"""Of the files of a library, for any target."""


def export(
    source: options.ModelSource,
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Where to write the library. It is made if need be.")
    ],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="Of the files, and of the functions.")] = "model",
    target: Annotated[
        str, typer.Option("--target", metavar="TARGET", help=f"One of host, {', '.join(NAMES)}.")
    ] = "host",
    bounds: Annotated[
        list[str] | None,
        typer.Option("--bound", metavar="SIZE=N", help="The most that a symbolic size may be. Repeatable."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--setting", metavar="INPUT", help="An input for NAME_set to take, and not each run. Repeatable."),
    ] = None,
    along: options.Along = None,
    size: options.PulseSize = None,
    up_to: Annotated[
        int | None, typer.Option("--up-to", metavar="N", min=1, help="The most steps in a call, for any block size.")
    ] = None,
    max_length: options.MaxLength = None,
    feedback: options.FeedbackPairs = None,
    weights: options.Weights = options.Storage.f32,
    precision: options.Precision = options.Arithmetic.f32,
    sizes: options.TunedSizes = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
) -> None:
    """Write a model as a C library that needs no runtime: an object file, its header and an example."""
    limits = {symbol: _whole(symbol, text) for symbol, text in options.assignments(bounds, "--bound", "T=1000").items()}
    tuned = options.symbol_values(sizes)
    loaded = options.load_model(source, facts, outputs, ops, writes=[folder / (name + end) for end in _ENDINGS])
    model = options.with_state(loaded, along, size, max_length, feedback, up_to)
    with terminal.progress("Compiling"):
        paths = model.export(
            folder,
            name=name,
            target=target,
            bounds=limits,
            settings=settings or (),
            weights=weights.value,
            sizes=tuned,
            precision=precision.value,
        )
    terminal.table(("file", "bytes"), ((path, f"{path.stat().st_size:,}") for path in paths))


def _whole(symbol: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InputError(f'cannot read --bound "{symbol}={text}": "{text}" is not a whole number.') from None
