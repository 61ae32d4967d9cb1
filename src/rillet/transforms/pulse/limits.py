"""Models that take clips only up to some length, because of a table or a slice of fixed size.

Under that limit `pe[:T]` has `T` rows and `x[:65535]` is `x`. So the limit becomes a guard, sizes are written as they
are under it, and the rest of pulsing sees a model that could go on for ever.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from rillet.graph import Dim, Graph, Guard, Node, dims, inequalities, periodic, scope
from rillet.graph.facts import I64
from rillet.graph.graph import ancestry
from rillet.graph.streaming import limit_among
from rillet.ops import Elementwise, Gather, Iota, Measure, Reshape, Slice, Transpose, Wire, emit
from rillet.ops import elementwise as mini
from rillet.ops.functions import maximum, minimum
from rillet.transforms.pulse.growth import fails_when_long, slope, steady
from rillet.transforms.resizing import resized

_LONGEST_HEAD = 15
"""A slice of so few frames picks the start of a clip. A longer one that is the output is a limit."""
_MOST_SLACK = 1 << 12  # in a bound that the prover finds


def within_limits(graph: Graph, symbol: str) -> Graph:
    """The same graph, if it has no limit."""
    graph = _with_guarded_lookups(graph, symbol)
    while limit := _lowest_limit(graph, symbol) or _truncation(graph, symbol):
        graph = _under(graph, symbol, limit)
    return graph


def unmet_guards(graph: Graph, symbol: str) -> list[Guard]:
    """Those that a long clip breaks, and that are no mere limit: an export may have fixed the length."""

    def is_limit(guard: Guard) -> bool:
        return not guard.exact and guard.symbols == {symbol} and _longest_clip(guard, symbol) > 0

    return [g for g in graph.guards if symbol in g.symbols and fails_when_long(g, symbol) and not is_limit(g)]


def excess(guards: Sequence[Guard], symbol: str, steps: Wire) -> Wire | None:
    """By how much `steps` pass the limit. A guard makes that 0, but lives only while this is read."""
    if (limit := limit_among(guards, symbol)) is None:
        return None
    with scope.origin(limit.origin):
        name = scope.current_scope().fresh_name()
        scope.current_scope().add_guard(replace(limit, left=0, right=dims.symbol(name), exact=True))
        return emit(Measure(name), maximum(steps - limit.left, 0))


def _limit(symbol: str, steps: int, origin: str) -> Guard:
    reason = f"it takes clips only up to {symbol}={steps}. End the clip by then, and start another"
    return Guard(steps, dims.symbol(symbol), False, origin, reason)


def _is_new(limit: Guard, graph: Graph, symbol: str) -> bool:
    """Whether it is lower than those that `_under` has applied."""
    known = (g for g in graph.guards if isinstance(g.left, int) and g == _limit(symbol, g.left, g.origin))
    return all(dims.lower_bound(guard.left - limit.left) > 0 for guard in known)


def _lowest_limit(graph: Graph, symbol: str) -> Guard | None:
    """Of the guards that hold for no clip past some length."""
    limits = [
        (steps, _table_behind(graph, guard, symbol))
        for guard in graph.guards
        if guard.symbols == {symbol} and fails_when_long(guard, symbol) and (steps := _longest_clip(guard, symbol))
    ]
    lowest = _limit(symbol, *min(limits)) if limits else None
    return lowest if lowest and _is_new(lowest, graph, symbol) else None


def _longest_clip(guard: Guard, symbol: str) -> int:
    """0 if none is found."""
    slack = guard.left - guard.right
    most = inequalities.greatest(dims.symbol(symbol), frozenset([slack, -slack] if guard.exact else [slack]))
    nearby = range(most, max(most - _MOST_SLACK, 0), -1) if isinstance(most, int) else ()
    return next((steps for steps in nearby if guard.holds({symbol: steps})), 0)


def _table_behind(graph: Graph, guard: Guard, symbol: str) -> str:
    """The slice that runs out, where the guard is only that of a later node, which takes two lengths to be equal."""
    clamps = set(_clamps(guard.left - guard.right, symbol))
    slices = (node for node in graph.nodes if isinstance(node.op, Slice))
    return next((node.origin for node in slices if clamps.intersection(_clamps(node.op.count, symbol))), guard.origin)


def _truncation(graph: Graph, symbol: str) -> Guard | None:
    """The limit of a slice that keeps an output from growing."""

    def is_cut_short(wire: Wire) -> bool:
        timed = [dim for dim in wire.shape if symbol in dims.symbols_of(dim)]
        return any(isinstance(steady(dim, symbol), int) for dim in timed)

    limits = [
        (steps, node.origin)
        for node in ancestry(graph.outputs, lambda node: any(map(is_cut_short, node.outputs)))
        if isinstance(op := node.op, Slice) and op.step > 0 and isinstance(steady(op.start, symbol), int)
        if isinstance(count := steady(op.count, symbol), int) and count > _LONGEST_HEAD
        for steps in _clamps(op.count, symbol)
    ]
    highest = _limit(symbol, *max(limits)) if limits else None
    return highest if highest and _is_new(highest, graph, symbol) else None


def _clamps(dim: Dim, symbol: str) -> Iterator[int]:
    """For each clamp in `dim`, the longest clip that it treats as it does the shortest."""
    for atom in dims.atoms_in(dim):
        if (
            isinstance(atom, dims.Ramp)
            and atom.argument.symbols == {symbol}
            and (trend := slope(atom.argument, symbol))
        ):
            short = -atom.argument if trend > 0 else atom.argument
            if isinstance(steps := inequalities.greatest(dims.symbol(symbol), frozenset([short])), int):
                yield steps


def _under(graph: Graph, symbol: str, limit: Guard) -> Graph:
    conditions = frozenset([limit.left - limit.right])

    def atom_under(atom: dims.Atom) -> Dim:
        match atom:
            case dims.Floor(dividend, divisor):
                return dims.floor_divide(under(dividend), under(divisor))
            case dims.Ramp(argument):
                inner = under(argument)
                if inequalities.holds(inner, conditions):
                    return inner
                return 0 if inequalities.holds(-inner, conditions) else dims.ramp(inner)
        return dims.from_atom(atom)

    @cache
    def under(dim: Dim) -> Dim:
        if symbol not in dims.symbols_of(dim) or (changed := dims.with_atoms(dim, atom_under)) == dim:
            return dim
        return periodic.plain(changed) if dims.symbols_of(changed) == {symbol} else changed

    sizes = {dim for node in graph.walk() for wire in node.outputs for dim in wire.shape}
    sizes.update(guard.left - guard.right for guard in graph.guards)
    if all(under(dim) == dim for dim in sizes):
        return replace(graph, guards=(*graph.guards, limit))
    return resized(graph, under, [limit])


def _with_guarded_lookups(graph: Graph, symbol: str) -> Graph:
    """`table[arange(T)]` gets a guard. A pulse may look ahead of the clip's end, so its indices are clamped too."""
    lookups: dict[Node[Any], Guard] = {}
    for node in graph.nodes:
        if isinstance(node.op, Gather) and isinstance(rows := node.inputs[0].shape[node.op.axis], int):
            last = _last_of_range(node.inputs[1])
            if last is not None and dims.symbols_of(last) == {symbol} and (slope(last, symbol) or 0) > 0:
                lookups[node] = Guard(rows, last + 1, False, node.origin, "its table is too short")
    if not lookups:
        return graph

    def build(node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        if node in lookups:
            with scope.origin(node.origin):
                inputs = [inputs[0], minimum(inputs[1], lookups[node].left - 1)]
        return node.rebuilt(inputs).outputs

    with graph.scope() as current:
        for guard in lookups.values():
            current.add_guard(guard)
        closed = Graph.close(graph.inputs, graph.replay(graph.inputs, build))
    return replace(graph, outputs=closed.outputs, guards=closed.guards, binders=closed.binders)


def _last_of_range(indices: Wire) -> Dim | None:
    """The greatest element, if they are a range with some numbers added and multiplied in."""
    node = indices.producer
    match node.op:
        case Iota(count):
            return count - 1
        case Reshape() | Transpose():
            return _last_of_range(node.inputs[0])
        case Elementwise(mini.CAST) if indices.dtype.kind == "i" and indices.dtype.itemsize >= I64.itemsize // 2:
            return _last_of_range(node.inputs[0])
        case Elementwise(mini.ADD | mini.MUL):
            for x, other in (node.inputs, node.inputs[::-1]):
                if (value := other.value) is not None and value.size == 1 and (number := int(value.item())) > 0:
                    last = _last_of_range(x)
                    return None if last is None else last + number if node.op.function is mini.ADD else last * number
    return None
