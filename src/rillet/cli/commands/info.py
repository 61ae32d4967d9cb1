"""`rillet info`."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.io import arrays
from rillet.cli.random_feeds import complete_feeds
from rillet.graph import Array, Dim, InputError, dims
from rillet.model import Model
from rillet.support.text import printable

if TYPE_CHECKING:
    from rillet.inspection.listing import Entry, Listing
    from rillet.inspection.survey import Survey

_WIDEST_COLUMN = 36
_MOST_STATES = 12


class Stage(StrEnum):
    imported = "imported"
    decluttered = "decluttered"
    pulsed = "pulsed"
    fused = "fused"
    lowered = "lowered"
    scheduled = "scheduled"
    llvm = "llvm"


_PROGRAM_STAGES = Stage.lowered, Stage.scheduled, Stage.llvm


def info(
    source: options.ModelSource,
    files: options.FeedFiles = None,
    stage: Annotated[Stage | None, typer.Option(help="List the graph or the program, as it is at this stage.")] = None,
    as_json: options.AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page that draws the graph.")] = None,
    profiled: Annotated[bool, typer.Option("--profile", help="Run the model, and show each node's time.")] = False,
    sizes: options.Sizes = None,
    along: options.Along = None,
    size: options.PulseSize = None,
    max_length: options.MaxLength = None,
    feedback: options.FeedbackPairs = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
) -> None:
    """Show a model's inputs, outputs, operators and costs, how it can be streamed, and what is not native code."""
    from rillet.inspection.survey import Survey, page  # for start-up time: it imports every stage

    if html:
        if html.suffix.lower() not in (".html", ".htm"):
            raise InputError(f'cannot write "{html}": its name must end in .html.')
        arrays.check_folder(html)
    if stage in (Stage.imported, Stage.decluttered) and (along or size or feedback):
        raise InputError(f"a model is {stage} before it is streamed. Leave out --along, --pulse and --feedback.")
    if stage in _PROGRAM_STAGES and (as_json or html or profiled):
        raise InputError(f"--stage {stage} is a program, as text. For --json, --html or --profile, use --stage fused.")
    symbols = options.symbol_values(sizes)
    loaded = options.load_model(source, facts, outputs, ops, feeds=files, writes=[html])
    model = options.with_state(loaded, along, size, max_length, feedback)
    if stage is Stage.pulsed and model is loaded and not model.recipe.has_state:
        raise InputError("--stage pulsed needs --along, to say which size is time, or --feedback.")
    needs_feeds = profiled or files or (symbols and model.recipe.core_graph is None)
    feeds = _feeds(model, files, symbols) if needs_feeds else None
    shown = stage or (Stage.decluttered if model is loaded else Stage.pulsed)
    with terminal.progress("Looking at the model"):
        survey = Survey(loaded, model, shown.value, feeds, symbols)
        if not survey.has_graph and (html or stage):
            raise InputError(f"cannot show this model. {_why_no_graph(model)}")
        lines = survey.program_lines() if stage in _PROGRAM_STAGES else None
        listing = survey.listing if survey.has_graph and lines is None else None
        if profiled:
            survey.measure_times()
        report = survey.as_json() if as_json or html else {}
    if html:
        with arrays.whole_file(html) as file:
            file.write(page(report, Path(source).name).encode())
    if as_json:
        print(json.dumps(report))
    elif html:
        terminal.say(f'Saved "{html}".')
    elif lines is not None:
        print("\n".join(map(printable, lines)))
    elif stage and listing:
        _list_nodes(listing, profiled)
        terminal.say()
        _show_cost(survey)
    else:
        _summarise(survey, profiled)


def describe(model: Model) -> None:
    for heading, tensors in (("input", model.inputs), ("output", model.outputs)):
        terminal.table((heading, "fact"), tensors.items())
        terminal.say()
    if pulsing := model.recipe.signature.pulsing:
        delays = ", ".join(f'{delay} of "{name}"' for name, delay in model.delays.items())
        terminal.say(f"Pulsed along {pulsing.symbol}, {pulsing.size} at a time. Frames of delay: {delays}.")
        terminal.say()


def _feeds(model: Model, files: Sequence[str] | None, sizes: dict[str, int]) -> dict[str, Array]:
    """The other `sizes` are those that the model finds in the data."""
    own = dims.symbols_of(*(dim for fact in model.inputs.values() for dim in fact.shape or ()))
    fed_sizes = {name: value for name, value in sizes.items() if name in own}
    return complete_feeds(arrays.read_feeds(files, model.inputs), model.inputs, fed_sizes)


def _why_no_graph(model: Model) -> str:
    return f"There is no graph yet: {model.recipe.why_no_graph()}. Give feeds, or say more with --input."


def _summarise(survey: Survey, timed: bool) -> None:
    describe(survey.model)
    if not survey.has_graph:
        terminal.say(_why_no_graph(survey.model))
        return
    if states := list(survey.states.items()):
        more = [(f"and {len(states) - _MOST_STATES} more", "")] if states[_MOST_STATES:] else []
        terminal.table(("state", "fact"), states[:_MOST_STATES] + more)
        terminal.say()
    _count_operators(survey.listing, timed)
    terminal.say()
    _show_cost(survey)
    terminal.say()
    with terminal.progress("Trying to stream"):
        streaming = survey.streaming
    for symbol, found in streaming.items():
        delays = ", ".join(f'{delay} of "{name}"' for name, delay in found.delays.items())
        line = found.refusal or f"it streams along {symbol}, {found.pulse} at a time. Frames of delay: {delays}."
        for part in (line[0].upper() + line[1:]).split("\n"):
            terminal.say(part)
    if streaming:
        terminal.say()
    with terminal.progress("Compiling"):
        host_ops = survey.host_ops
    if host_ops:
        terminal.table(("runs in NumPy",), ((name,) for name in host_ops))
    else:
        terminal.say("Every operator runs as native code.")


def _count_operators(listing: Listing, timed: bool) -> None:
    by_operator: dict[str, list[Entry]] = defaultdict(list)
    for entry in listing.walk():
        if entry.kind not in ("input", "constant"):
            by_operator[entry.operator].append(entry)
    flops = {name: sum(entry.operations or 0 for entry in entries) for name, entries in by_operator.items()}

    def row(name: str) -> list[object]:
        entries = by_operator[name]
        is_known = all(entry.operations is not None for entry in entries)
        time = [_time(sum(entry.seconds or 0 for entry in entries))] if timed else []
        return [name, len(entries), _flops(flops[name] if is_known else None), *time, _families(entries)]

    order = sorted(by_operator, key=lambda name: (-flops[name], -len(by_operator[name])))
    terminal.table(("operator", "count", "flops", *["time"] * timed, "families"), map(row, order))


def _families(entries: Sequence[Entry]) -> str:
    names = dict.fromkeys(family for entry in entries for family in entry.families)
    return " ".join([*names, *["(not canonic)"] * (not all(entry.is_canonic for entry in entries))])


def _show_cost(survey: Survey) -> None:
    cost, sizes = survey.cost, ", ".join(f"{name}={value}" for name, value in survey.sizes.items())
    call = (f"At {sizes}, one " if sizes else "One ") + ("step" if survey.states else "run")
    state = f", and {_rounded(cost.state_bytes)} bytes of state" if survey.states else ""
    terminal.say(f"{call} takes {_rounded(cost.known.flops or 0)} flops.")
    terminal.say(
        f"It needs {_rounded(cost.parameters)} parameters, "
        f"up to {_rounded(cost.peak_activation_bytes)} bytes of activations{state}."
    )
    if cost.unknown:
        terminal.say(f"That leaves out the unknown cost of: {' '.join(cost.unknown)}")


def _list_nodes(listing: Listing, timed: bool) -> None:
    """Plain lines, since Rich takes seconds over a table of thousands of rows."""
    rows = [["id", "operator", "reads", "facts", "flops", *["time"] * timed, "families", "names", "info"]]
    rows += [[printable(cell) for cell in row] for row in _rows(listing, timed, "")]
    # A rare long cell pushes its own row along, instead of widening every row.
    widths = [max(len(cell) for cell in cells if len(cell) <= _WIDEST_COLUMN) for cells in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _rows(listing: Listing, timed: bool, indent: str) -> Iterator[list[str]]:
    blanks = [""] * (3 + timed)
    for entry in listing.entries:
        reads, facts, names = (" ".join(map(str, some)) for some in (entry.inputs, entry.facts, entry.origins))
        costs = [_flops(entry.operations), *[_time(entry.seconds or 0)] * timed]
        yield [f"{indent}%{entry.number}", entry.operator, reads, facts, *costs, _families([entry]), names, entry.info]
        for label, body in entry.graphs.items():
            yield [f"{indent}  {label}:", "", "", *blanks, "", ""]
            yield from _rows(body, timed, f"{indent}  ")
    for name, reference in listing.outputs:
        yield [f"{indent}->", "Output", str(reference), *blanks, name, ""]


def _flops(count: int | None) -> str:
    return "?" if count is None else _rounded(count) if count else ""


def _time(seconds: float) -> str:
    return terminal.duration(seconds) if seconds else ""


def _rounded(count: Dim) -> str:
    number = dims.value_of(count, {})
    for power, prefix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if number >= 0.9995 * 10**power:
            return f"{number / 10**power:.3g}{prefix}"
    return str(number)
