"""A simulation as a trace for Perfetto, and as one HTML page with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple, Protocol

from rillet.estimate.hardware import Element, Hardware
from rillet.estimate.simulator.network import Network
from rillet.graph import Error

_WIDTH, _MARGIN, _LANE, _PLOT_HEIGHT = 1100, 110, 11, 360
_MOST_SPANS = 20_000
_STYLE = """
body { font: 14px/1.4 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
svg { width: 100%; font-size: 11px } line, polyline { stroke: #ddd; fill: none } polyline { stroke: #222 }
.compute { fill: #2166ac; color: #2166ac } .transfer { fill: #e08214; color: #b35806 }
.overhead, .unknown { fill: #777; color: #777 } circle { fill-opacity: .6 } rect:hover, circle:hover { fill: #000 }
table { border-collapse: collapse; width: 100% } td, th { padding: 2px 8px; text-align: right }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere } tr:nth-child(even) { background: #f5f5f5 }
"""


@dataclass(frozen=True)
class NodeEstimate:
    """One kernel, over all its pieces and all the trips of the loops around it."""

    name: str
    origins: tuple[str, ...]
    """The model's nodes that are fused in it."""
    ticks: float
    """How far it moves the end of the run. Those of all nodes add up to the whole, less the call's overhead."""
    compute_ticks: float
    transfer_ticks: float
    flops: int
    bytes: int
    bound: str
    """What its pieces spend the longest on: "compute", "transfer" or "overhead"."""
    elements: tuple[str, ...]


class Span(NamedTuple):
    element: str
    kind: str
    name: str
    start: float
    end: float


class Totals(Protocol):
    ticks: int
    seconds: float
    unknown: tuple[str, ...]
    utilisation: dict[str, float]
    nodes: list[NodeEstimate]


def trace(spans: Sequence[Span], hardware: Hardware) -> dict[str, Any]:
    """Slices of one track may not overlap, so an element gets as many tracks of each kind as it needs."""
    processes = {element.name: i for i, element in enumerate(hardware.processing_elements, 1)}
    events = [{"ph": "M", "name": "process_name", "pid": i, "args": {"name": name}} for name, i in processes.items()]
    tracks: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for span in sorted(spans, key=lambda span: span.start):
        start, end = (round(tick / hardware.clock_ghz) for tick in (span.start, span.end))
        ends, process = tracks[span.element, span.kind], processes[span.element]
        if (thread := next((thread for thread, last in ends.items() if last <= start), None)) is None:
            thread = len(events) + 1
            events.append(
                {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": span.kind}}
            )
        ends[thread] = end
        timing = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        events.append({"ph": "X", "name": span.name, "cat": span.kind, "pid": process, "tid": thread, **timing})
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def page(estimate: Totals, spans: Sequence[Span], hardware: Hardware) -> str:
    rows = "".join(
        f"<tr><td>{escape(node.name)}<td>{node.ticks:,.0f}<td>{node.ticks / max(estimate.ticks, 1):.1%}"
        f'<td>{node.flops:,}<td>{node.bytes:,}<td class="{node.bound}">{node.bound}'
        for node in sorted(estimate.nodes, key=lambda node: -node.ticks)
    )
    unknown = f"<p>This leaves out the unknown cost of {escape(', '.join(estimate.unknown))}." * bool(estimate.unknown)
    return f"""<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>rillet estimate</title><style>{_STYLE}</style>
<h1>{estimate.seconds * 1e6:,.1f} µs, {estimate.ticks:,} ticks</h1>
<p>{escape(hardware.description)}{unknown}
<h2>Timeline</h2>
<p>Each element's <span class="compute">computing</span> and <span class="transfer">transfers</span>, in ticks.
Point at a bar for its name.{_timeline(estimate, spans)}
<h2>Roofline</h2>
<p>Each node's FLOPs a tick, by its FLOPs for each byte that it moves. The roof is the platform's float32 peak and
its memory's bandwidth; a node that is fed from SRAM or a cache can stand above the slope.
{_roofline(estimate, hardware)}
<h2>Nodes</h2>
<table><tr><th>node<th>ticks<th>share<th>FLOPs<th>bytes<th>bound by{rows}</table></html>
"""


def _timeline(estimate: Totals, spans: Sequence[Span]) -> str:
    tops = {name: 20 + i * (2 * _LANE + 6) for i, name in enumerate(estimate.utilisation)}
    height, scale = 20 + len(tops) * (2 * _LANE + 6), (_WIDTH - _MARGIN - 40) / max(estimate.ticks, 1)
    parts = []
    for tick in (estimate.ticks * i / 5 for i in range(6)):
        x = _MARGIN + tick * scale
        parts.append(f'<line x1="{x:.1f}" x2="{x:.1f}" y1="14" y2="{height}"/>{_text(x, 10, f"{tick:,.0f}", "middle")}')
    parts += [
        _text(_MARGIN - 6, y + 15, f"{name}  {estimate.utilisation[name]:.0%}", "end") for name, y in tops.items()
    ]
    for span in sorted(spans, key=lambda span: span.start - span.end)[:_MOST_SPANS]:
        x, y = _MARGIN + span.start * scale, tops[span.element] + _LANE * (span.kind != "compute")
        length = span.end - span.start
        parts.append(
            f'<rect class="{span.kind}" x="{x:.2f}" y="{y}" width="{length * scale:.3f}" height="{_LANE - 1}">'
            f"<title>{escape(span.name)}: {length:,.0f} ticks</title></rect>"
        )
    note = f"<p>Only the {_MOST_SPANS:,} longest bars are drawn. The trace has them all." * (len(spans) > _MOST_SPANS)
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="Timeline">{"".join(parts)}</svg>{note}'


def _roofline(estimate: Totals, hardware: Hardware) -> str:
    nodes = [node for node in estimate.nodes if node.flops and node.bytes and node.ticks > 0]
    peak, bandwidth = sum(map(_peak, hardware.processing_elements)), _bandwidth(hardware)
    if not (nodes and peak and bandwidth):
        return "<p>No node both computes and moves data."
    points = [(node.flops / node.bytes, node.flops / node.ticks) for node in nodes]
    (left, right), (bottom, top) = (
        (math.floor(math.log10(min(found)) - 0.1), math.ceil(math.log10(max(found)) + 0.1))
        for found in zip(*points, (peak / bandwidth, peak), strict=True)
    )

    def place(intensity: float, rate: float) -> tuple[float, float]:
        x, y = (math.log10(intensity) - left) / (right - left), (top - math.log10(rate)) / (top - bottom)
        return round(_MARGIN + x * (_WIDTH - _MARGIN - 40), 1), round(10 + y * (_PLOT_HEIGHT - 50), 1)

    (x0, y0), (x1, y1), parts = place(10**left, 10**bottom), place(10**right, 10**top), []
    for value in (10**power for power in range(left, right + 1)):
        x, _ = place(value, 1)
        parts.append(f'<line x1="{x}" x2="{x}" y1="{y0}" y2="{y1}"/>{_text(x, y0 + 14, f"{value:g}", "middle")}')
    for value in (10**power for power in range(bottom, top + 1)):
        _, y = place(1, value)
        parts.append(f'<line x1="{x0}" x2="{x1}" y1="{y}" y2="{y}"/>{_text(x0 - 6, y + 4, f"{value:g}", "end")}')
    parts += [_text((x0 + x1) / 2, y0 + 32, "FLOPs a byte", "middle"), _text(0, (y0 + y1) / 2, "FLOPs a tick", "start")]
    foot = max(10**left, 10**bottom / bandwidth)
    roof = place(foot, foot * bandwidth), place(peak / bandwidth, peak), place(10**right, peak)
    parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in roof)}"/>')
    for node, point in zip(nodes, points, strict=True):
        (x, y), radius = place(*point), 3 + 14 * math.sqrt(node.ticks / estimate.ticks)
        title = f"<title>{escape(node.name)}</title>"
        parts.append(f'<circle class="{node.bound}" cx="{x}" cy="{y}" r="{radius:.1f}">{title}</circle>')
    return f'<svg viewBox="0 0 {_WIDTH} {_PLOT_HEIGHT}" role="img" aria-label="Roofline">{"".join(parts)}</svg>'


def _peak(element: Element) -> float:
    """FLOPs a tick of a matrix product."""
    with suppress(Error):
        return 2 / (1 / element.rate("muls") + (0 if element.config.fused_multiply_add else 1 / element.rate("adds")))
    return 0


def _bandwidth(hardware: Hardware) -> float:
    network, asked = Network(hardware), 0.0
    for element in hardware.processing_elements:
        reached = (memory for memory in hardware.memories_of(element) if network.route(element, memory))
        asked += max((network.bandwidth(element, memory) for memory in reached), default=0)
    return min(asked, sum(memory.bw_bytes_per_cycle for memory in hardware.memories))


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
