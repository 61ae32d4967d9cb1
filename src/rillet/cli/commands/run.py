"""`rillet run`."""

from pathlib import Path
from typing import Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.io import arrays
from rillet.graph import Array, Fact
from rillet.runtime.edges import Translator
from rillet.runtime.feeds import conform


def run(
    source: options.ModelSource,
    files: options.FeedFiles = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the outputs to an .npz file, or the only one to an .npy.")
    ] = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
    threads: options.Threads = 1,
    weights: options.Weights = options.Storage.f32,
    precision: options.Precision = options.Arithmetic.f32,
    sizes: options.TunedSizes = None,
) -> None:
    """Run a model once on arrays from files."""
    model = options.load_model(source, facts, outputs, ops, feeds=files, writes=[save])
    translator = Translator(model.recipe.signature.edges)
    feeds, words = translator.encoded(arrays.read_feeds(files, model.inputs))
    conform(feeds, model.inputs)  # so that a slip does not cost a compile
    if save:
        arrays.check_destination(save, model.outputs)
    program = options.compile_model(model, threads, weights, options.symbol_values(sizes), precision)
    with terminal.progress("Running"):
        results = translator.as_arrays(program.run_numbers(feeds), words.astype(str))
    if save:
        arrays.write_arrays(save, results)
    rows = ((name, _fact(x), *_extremes(x)) for name, x in results.items())
    terminal.table(("output", "fact", "min", "max"), rows)


def _fact(x: Array) -> str:
    return ",".join([*map(str, x.shape), "string"]) if x.dtype.kind == "U" else str(Fact(x.dtype, x.shape))


def _extremes(x: Array) -> tuple[str, str]:
    if x.dtype.kind == "U":
        return min(x.flat, default=""), max(x.flat, default="")
    return (str(x.min()), str(x.max())) if x.size else ("", "")
