"""`rillet estimate`, and the report that `rillet simulate` shares with it."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.io import overwrites

if TYPE_CHECKING:
    from rillet.estimate.simulator.results import Estimate

PlatformSource = Annotated[
    str, typer.Option("--platform", metavar="P", help="A platform's YAML file, or a preset such as raspberry-pi-5.")
]
TraceFile = Annotated[str | None, typer.Option("--trace", metavar="FILE", help="Write a timeline for Perfetto.")]
PageFile = Annotated[
    str | None, typer.Option("--html", metavar="FILE", help="Write a page with the timeline and a roofline plot.")
]

_MOST_ROWS = 20


def estimate(
    source: options.ModelSource,
    platform: PlatformSource,
    sizes: options.Sizes = None,
    as_json: options.AsJson = False,
    trace: TraceFile = None,
    page: PageFile = None,
    timetable: Annotated[
        str | None, typer.Option("--timetable", metavar="FILE", help="Write the schedule in GWR's format.")
    ] = None,
    weights: options.Weights = options.Storage.f32,
    precision: options.Precision = options.Arithmetic.f32,
    along: options.Along = None,
    size: options.PulseSize = None,
    max_length: options.MaxLength = None,
    feedback: options.FeedbackPairs = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
) -> None:
    """Predict how long a model, or one step of a stream, would take on a platform. The model is not run."""
    from rillet.estimate.platforms import Platform  # for start-up time

    overwrites.refuse([timetable, trace, page], [platform])
    symbols, machine = options.symbol_values(sizes), Platform.load(platform)
    loaded = options.load_model(source, facts, outputs, ops, writes=[timetable, trace, page])
    model = options.with_state(loaded, along, size, max_length, feedback)
    with terminal.progress("Estimating"):
        result = model.estimate(machine, weights=weights.value, precision=precision.value, sizes=symbols)
    if timetable is not None:
        result.save_timetable(timetable)
    report(result, as_json, trace, page)


def report(result: "Estimate", as_json: bool, trace: str | None, page: str | None) -> None:
    if trace is not None:
        result.save_trace(trace)
    if page is not None:
        result.save_html(page)
    if result.unknown:
        names = ", ".join(f'"{name}"' for name in result.unknown)
        terminal.warn(f"the time is a lower bound: the cost of {names} is not known. Give machine_ops= to rillet.op.")
    if as_json:
        print(json.dumps(result.as_json()))
        return
    nodes, total = sorted(result.nodes, key=lambda node: -node.ticks), max(result.ticks, 1)
    rows = [
        (_short(n.origins), f"{n.ticks:,.0f}", f"{n.ticks / total:.1%}", f"{n.flops:,}", f"{n.bytes:,}", n.bound)
        for n in nodes[:_MOST_ROWS]
    ]
    if rest := nodes[_MOST_ROWS:]:
        ticks = sum(node.ticks for node in rest)
        rows.append((f"{len(rest)} more", f"{ticks:,.0f}", f"{ticks / total:.1%}", "", "", ""))
    terminal.table(("node", "ticks", "share", "FLOPs", "bytes", "bound by"), rows, folded=["node"])
    terminal.say()
    terminal.table(("element", "utilisation"), ((name, f"{share:.1%}") for name, share in result.utilisation.items()))
    terminal.say()
    counts = {"ticks": result.ticks, "compute ticks": result.compute_ticks, **result.machine_ops}
    heading = "time" if result.seconds_per_pulse is None else "time per pulse"
    terminal.table((heading, *counts), [(terminal.duration(result.seconds), *(f"{n:,}" for n in counts.values()))])


def _short(origins: tuple[str, ...]) -> str:
    return origins[0] + f" and {len(origins) - 1} more" * (len(origins) > 1)
