"""Finds everything that keeps a model from streaming, once it is known not to.

The analysis runs again, and goes on past each refusal: the refused wire gets a *stand-in*, the course that it would
have as an input. A node that is refused even so is an obstacle of its own. A wire that no input could be, such as a
table of attention scores, gets no stand-in, and whatever is refused for reading it only follows from the first refusal.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rillet.graph import Graph, Guard, Node, StreamError, dims, scope
from rillet.graph.graph import ancestry
from rillet.ops import Argsort, Concat, Gather, If, Loop, Pad, Reshape, Sizes, ViewOp, Wire
from rillet.transforms.pulse.attention import involves_grid
from rillet.transforms.pulse.pulser import Pulser, StreamValue
from rillet.transforms.pulse.tracks import Refusal, Track

_USUAL_PULSES = 64
"""The length of the clip for which work is counted."""
_LEAST_SHARE = 0.1
"""Of the model's work. A cut that holds less is not worth suggesting."""


@dataclass(frozen=True)
class Obstacle:
    origin: str
    cause: str
    way_out: str


class Obstructed(StreamError):
    """Says only the first obstacle. The driver, which has the model's file, tells the user of them all."""

    def __init__(
        self, symbol: str, obstacles: Sequence[Obstacle], outputs: Sequence[str] = (), origins: Sequence[str] = ()
    ) -> None:
        super().__init__(symbol, obstacles, outputs, origins)
        self.symbol, self.obstacles = symbol, obstacles
        self.outputs = outputs
        """Those that no obstacle touches."""
        self.origins = origins
        """The last nodes before the obstacles, if streaming just as far as them would be of use."""

    def __str__(self) -> str:
        first = self.obstacles[0]
        return f'cannot stream "{first.origin}" along {self.symbol}: {first.cause}. {first.way_out}'


class Analysis(NamedTuple):
    """The steps of the analysis. `enter` and `leave` may raise a `Refusal`."""

    enter: Callable[[Pulser, Wire], StreamValue]
    follow: Callable[[Pulser, Graph, Node[Any]], list[StreamValue]]
    leave: Callable[[Pulser, Wire], Track]


def obstructed(pulser: Pulser, graph: Graph, analysis: Analysis, limits: Iterable[Guard]) -> Obstructed:
    """`pulser` is a fresh one. `limits` are the guards that a long clip breaks."""
    search = _Search(pulser, graph, analysis)
    for node in graph.nodes:
        with scope.origin(node.origin):
            search.visit(node)
    blamed = search.blame_of([*graph.inputs, *graph.outputs, *(node.outputs[0] for node in graph.binders)])
    guards = [_limit(guard) for guard in limits if search.measured.keys().isdisjoint(guard.symbols)]

    # One node of the file is often several here. It is reported once, by the cause that says most.
    nodes = sorted(blamed, key=search.rank)
    sorting = [search.found[node] for node in nodes if isinstance(node.op, Argsort)]
    by_origin: dict[str, Obstacle] = {}
    for obstacle in [*sorting, *guards, *(search.found[node] for node in nodes)]:
        by_origin.setdefault(obstacle.origin, obstacle)
    order = {node.origin: i for i, node in enumerate(graph.nodes)}
    obstacles = sorted(by_origin.values(), key=lambda obstacle: order.get(obstacle.origin, len(order)))

    limited = {obstacle.origin for obstacle in guards}
    stopped = _past(graph, limited) | {wire for wire, blame in search.blame.items() if blame & blamed}
    outputs = []
    for name, wire in graph.results.items():
        try:
            if wire not in stopped and limited <= order.keys():  # a guard that has outlived its node may touch any
                analysis.leave(pulser, wire)
                outputs.append(name)
        except Refusal as refusal:
            obstacles.append(Obstacle(name, refusal.cause, refusal.way_out))
    origins = _last_before(pulser, graph, {wire.producer for wire in stopped}, search.of_clip)
    return Obstructed(pulser.symbol, obstacles, outputs, origins)


def _past(graph: Graph, origins: Collection[str]) -> set[Wire]:
    """The wires that depend on nodes of these origins."""
    wires: set[Wire] = set()
    for node in graph.nodes:
        if node.origin in origins or not wires.isdisjoint(node.inputs):
            wires.update(node.outputs)
    return wires


class _Courses(dict[Wire, StreamValue]):
    """Notes which wires a rule asks for. A rule may look past an input, which then does not matter."""

    def __init__(self) -> None:
        self.asked: set[Wire] = set()

    def __getitem__(self, wire: Wire) -> StreamValue:
        self.asked.add(wire)
        return super().__getitem__(wire)

    def get(self, wire: Wire, default: Any = None) -> Any:
        """Whoever asks like this can do without a refused wire."""
        if wire in self and not isinstance(super().get(wire), Refusal):
            self.asked.add(wire)
        return super().get(wire, default)


class _Search:
    def __init__(self, pulser: Pulser, graph: Graph, analysis: Analysis) -> None:
        self._pulser, self._graph, self._analysis = pulser, graph, analysis
        self._courses = pulser.courses = _Courses()
        self.of_clip = {wire for wire in graph.inputs if pulser.time_axes(wire)}
        """The wires that depend on what the clip holds, and not only on its length."""
        self._of_inputs = set(graph.inputs)
        self._lengths: set[Wire] = set()
        """Numbers that are computed from the clip's length alone."""
        self.found: dict[Node[Any], Obstacle] = {}
        self.blame: dict[Wire, frozenset[Node[Any]]] = {}
        """For each wire, the nodes in `found` that it depends on."""
        self.measured: dict[str, Wire] = {}
        """For each size that is bound while running, a result of the node that binds it."""

    def reads_clip(self, node: Node[Any]) -> bool:
        return node.outputs[0] in self.of_clip

    def rank(self, node: Node[Any]) -> tuple[bool, bool, int]:
        """Work on the clip says more than work on positions, of which the last step tells what they are for."""
        return not self.reads_clip(node), not node.op.binds, node.serial if self.reads_clip(node) else -node.serial

    def visit(self, node: Node[Any]) -> None:
        sizes = [self.measured[name] for name in node.symbols if name in self.measured]
        for wires in (self.of_clip, self._of_inputs):
            if not wires.isdisjoint([*node.inputs, *sizes]):
                wires.update(node.outputs)
        if isinstance(node.op, Sizes) or not self._lengths.isdisjoint(node.inputs):
            self._lengths.update(x for x in node.outputs if x not in self._of_inputs and not self._pulser.time_axes(x))
        self.measured |= dict.fromkeys(node.op.binds, node.outputs[0])
        self._courses.asked.clear()
        courses = [Refusal("its size is not known")] * len(node.outputs) if sizes else self._follow(node)
        asked = set(self._courses.asked)
        for wire, course in zip(node.outputs, courses, strict=True):
            if sizes:
                self.blame[wire] = self.blame_of([*sizes, *node.inputs])
            elif isinstance(course, Refusal):
                self.blame[wire] = self._refuse(node, course, asked)
            else:
                used = (x for x in asked if not isinstance(self._courses[x], Refusal))
                self.blame[wire] = self.blame_of(used)
            self._courses[wire] = self._stand_in(wire, course) if isinstance(course, Refusal) else course

    def _follow(self, node: Node[Any]) -> list[StreamValue]:
        if not node.op.binds:
            return self._analysis.follow(self._pulser, self._graph, node)
        return [_size_at_run_time(node, self._pulser.symbol, node.outputs[0] in self._of_inputs)] * len(node.outputs)

    def blame_of(self, wires: Iterable[Wire]) -> frozenset[Node[Any]]:
        return frozenset[Node[Any]]().union(*(self.blame[wire] for wire in wires))

    def _refuse(self, node: Node[Any], refusal: Refusal, asked: set[Wire]) -> frozenset[Node[Any]]:
        """Decide whether the node is an obstacle of its own, and give all the obstacles that it depends on."""
        wires = asked.union(wire for wire in node.inputs if not asked or self._pulser.time_axes(wire))
        refused = {wire: course for wire in wires if isinstance(course := self._courses[wire], Refusal)}
        if refusal in map(refused.get, lengths := self._lengths.intersection(refused)):
            wires -= lengths  # all who need a number share one node, so the line to show is the one that uses it
        elif self._follows(node, refusal, refused, wires):
            return self.blame_of(wires)
        else:
            wires -= refused.keys()  # indices and the like, which go when this node does
        self.found[node] = Obstacle(node.origin, refusal.cause, refusal.way_out)
        return self.blame_of(wires) | {node}

    def _follows(self, node: Node[Any], refusal: Refusal, refused: Mapping[Wire, Refusal], wires: set[Wire]) -> bool:
        """Whether the refusal may be due to an earlier one. `refused` are those of its `wires` with no stand-in."""
        if refusal in refused.values() or not self.of_clip.isdisjoint(refused):
            return True
        if isinstance(node.op, Reshape) and self.blame_of(wires):  # a stand-in is never merged with other axes
            return True
        is_of_positions = not self.reads_clip(node) and not node.op.binds
        return is_of_positions and any(earlier.origin != node.origin for earlier in self.blame_of(refused))

    def _stand_in(self, wire: Wire, refusal: Refusal) -> StreamValue:
        """Masks, indices and moved elements get none, since rules look into how those are made."""
        is_data = wire in self.of_clip and (wire.dtype.kind == "f" or not self._pulser.time_axes(wire))
        is_moved = isinstance(wire.producer.op, ViewOp | Concat | Gather | Pad)
        if is_data and not is_moved and self.measured.keys().isdisjoint(dims.symbols_of(*wire.shape)):
            with suppress(Refusal):
                return self._analysis.enter(self._pulser, wire)
        return refusal


def _size_at_run_time(node: Node[Any], symbol: str, is_from_data: bool) -> Refusal:
    if isinstance(node.op, Loop):
        return Refusal("the size of its result changes as it loops", "Write it as a scan over the frames.")
    if isinstance(node.op, If):
        return Refusal("its branches give results of different sizes", "Export just the branch that long clips take.")
    if is_from_data:
        return Refusal("it takes a size from the data", "Keep the size fixed, and mask what you would drop.")
    return Refusal(
        f"it needs a size that rillet cannot write as a formula in {symbol}",
        "Compute sizes with whole numbers, by +, -, * and //.",
    )


def _limit(guard: Guard) -> Obstacle:
    condition = f"{guard.left} {'==' if guard.exact else '>='} {guard.right}"
    way_out = "Export it with a dynamic time axis, and no size that is fixed to the example's."
    return Obstacle(guard.origin, f"it needs {condition}, which a long clip breaks", way_out)


def _last_before(pulser: Pulser, graph: Graph, stopped: Collection[Node[Any]], of_clip: set[Wire]) -> list[str]:
    """The origins of the last tracks before the `stopped` nodes, but for those that hold no real work."""
    partly_stopped = {node.origin for node in stopped}
    usual = {pulser.symbol: _USUAL_PULSES * pulser.size}
    work = {node: _work(node, usual) for node in graph.nodes}
    seen: set[Wire] = set()
    last: list[Wire] = []
    edge = [
        (node, wire) for node in stopped for wire in of_clip.intersection(node.inputs) if wire.producer not in stopped
    ]
    pending = [wire for node, wire in edge if not involves_grid(pulser, node)]
    # Queries, keys and values are of no use by themselves, so the cut goes where they part.
    if attended := [set(ancestry([wire])) for node, wire in edge if involves_grid(pulser, node)]:
        shared = [wire for node in set.intersection(*attended) for wire in of_clip.intersection(node.outputs)]
        pending += sorted(shared, key=lambda wire: (wire.producer.serial, wire.slot))[-1:]
    while pending:
        if (wire := pending.pop()) not in seen:
            seen.add(wire)
            track = pulser.courses[wire]
            if not isinstance(track, Track) or track.is_merged or wire.producer.origin in partly_stopped:
                pending += of_clip.intersection(wire.producer.inputs)
            elif any(map(work.get, ancestry([wire]))):
                last.append(wire)
    if sum(work[node] for node in ancestry(last)) < _LEAST_SHARE * sum(work.values()):
        return []
    return list(dict.fromkeys(wire.producer.origin for wire in sorted(last, key=lambda wire: wire.producer.serial)))


def _work(node: Node[Any], sizes: dict[str, int]) -> int:
    """Its operations, if it is a sum, a loop or the user's own. Pointwise arithmetic alone is not worth a stream."""
    if not {"reduction", "control", "opaque"}.intersection(node.op.families) or not node.symbols:
        return 0
    cost = node.op.cost(node.input_facts)
    count = cost.operations if cost else dims.total(wire.fact.size for wire in node.outputs)
    return dims.value_of(count, dict.fromkeys(dims.symbols_of(count), 1) | sizes)
