"""`rillet compile`."""

from typing import Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.io import arrays
from rillet.codegen.options import Options
from rillet.driver import cache
from rillet.driver.deployment import deploy, targets_named
from rillet.driver.programs import checked_sizes
from rillet.graph import CompileError


def compile(
    source: options.ModelSource,
    more_levels: Annotated[
        list[str] | None, typer.Argument(metavar="LEVEL", help="Further levels after --cpu.")
    ] = None,
    levels: Annotated[
        list[str] | None,
        typer.Option(
            "--cpu", metavar="LEVEL", help="avx512, avx2, sse2 or neon. By default, all of this architecture."
        ),
    ] = None,
    samples: Annotated[
        list[str] | None,
        typer.Option("--feeds", metavar="FILE", help="Also store any code that just these feeds need. Repeatable."),
    ] = None,
    threads: Annotated[
        list[int] | None,
        typer.Option("--threads", metavar="N", min=1, help="The threads that hosts will ask for. Repeatable."),
    ] = None,
    along: options.Along = None,
    size: options.PulseSize = None,
    max_length: options.MaxLength = None,
    feedback: options.FeedbackPairs = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
    weights: options.Weights = options.Storage.f32,
    precision: options.Precision = options.Arithmetic.f32,
    sizes: options.TunedSizes = None,
) -> None:
    """Fill the cache with a model's code for some levels of processor, so that hosts start without compiling."""
    targets = targets_named([*(levels or ()), *(more_levels or ())])
    if (folder := cache.trusted_folder()) is None:
        raise CompileError("there is no cache to fill. Set RILLET_CACHE to a folder that only you can write.")
    loaded = options.load_model(source, facts, outputs, ops)
    model = options.with_state(loaded, along, size, max_length, feedback)
    feeds = [arrays.read_numbers([sample], model) for sample in samples or ()]
    tuned = checked_sizes(model.recipe, options.symbol_values(sizes))
    for target in targets:
        for count in dict.fromkeys(threads or [1]):
            level = "+".join([target.name, *target.extensions])
            chosen = Options(
                target, count, weights=weights.value, sizes=tuned, precision=precision.value, shares_weights=True
            )
            with terminal.progress(f"Compiling for {level}"):
                deploy(model.recipe, chosen, feeds)
            terminal.say(f'Stored {level} with {count} thread{"s" * (count > 1)} in "{folder}".')
