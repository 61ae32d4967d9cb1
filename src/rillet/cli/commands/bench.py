"""`rillet bench`."""

import json
import math
from functools import partial
from typing import Annotated

import typer

from rillet.cli import options, terminal, timing
from rillet.cli.io import arrays
from rillet.cli.kernels import Profile
from rillet.cli.random_feeds import complete_feeds
from rillet.driver.programs import host_options, sizes_among
from rillet.graph import Fact, InputError
from rillet.runtime.threads import usable_cores

_JSON_FORMAT = 1


def bench(
    source: options.ModelSource,
    files: options.FeedFiles = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--size", metavar="SYMBOL=N", help="A value to tune for and make inputs at: T=100. Repeatable."),
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", min=0, help="How long to measure for.")] = 2.0,
    as_json: options.AsJson = False,
    profiled: Annotated[bool, typer.Option("--profile", help="Also time each kernel.")] = False,
    along: options.Along = None,
    size: options.PulseSize = None,
    max_length: options.MaxLength = None,
    feedback: options.FeedbackPairs = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
    threads: options.Threads = 1,
    weights: options.Weights = options.Storage.f32,
    precision: options.Precision = options.Arithmetic.f32,
) -> None:
    """Time a model, or one step of a stream. Inputs that are not fed get random floats, or zeros for integers."""
    if not math.isfinite(seconds):
        raise InputError(f"--seconds must be finite, not {seconds}.")
    symbols = options.symbol_values(sizes)
    model = options.with_state(options.load_model(source, facts, outputs, ops), along, size, max_length, feedback)
    given = arrays.read_numbers(files, model)
    feeds = complete_feeds(given, model.inputs, symbols)
    threads = min(threads, usable_cores())
    how = host_options(threads, weights.value, sizes_among(model.recipe, symbols), precision.value)
    program = options.compile_model(model, threads, weights, dict(how.sizes), precision)
    is_step = bool(feedback or (program.general and program.general.interface.state.layouts))
    call = partial(program.stream().step if is_step else program.run_numbers, feeds)
    with terminal.progress("Running once"):
        results = call()
    if is_step and program.general and not program.general.interface.late:  # the outputs keep their shapes
        call = partial(call, results)
    latency = timing.measure(call, seconds)
    with terminal.progress("Profiling"):
        profile = Profile.measure(model, program, feeds, how, seconds) if profiled else None

    inputs = {name: str(Fact(x.dtype, x.shape)) for name, x in feeds.items()}
    times = {"p50": latency.p50, "p99": latency.p99, "worst": latency.worst}
    if as_json:
        report = {"format": _JSON_FORMAT, "inputs": inputs, "threads": threads, "weights": weights.value}
        report["precision"] = precision.value
        report |= {"call": "step" if is_step else "run", "runs": latency.runs}
        report |= {f"{name}_us": round(time * 1e6, 3) for name, time in times.items()}
        print(json.dumps(report | (profile.as_json() if profile else {})))
        return
    rows = ((name, fact, "given" if name in given else "made up") for name, fact in inputs.items())
    terminal.table(("input", "fact", "values"), rows)
    terminal.say()
    if profile:
        profile.show()
        terminal.say()
    headings = "threads", "steps" if is_step else "runs", *times
    terminal.table(headings, [(threads, latency.runs, *map(terminal.duration, times.values()))])
