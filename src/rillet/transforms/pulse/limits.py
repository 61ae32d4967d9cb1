"""Models that take clips only up to some length, because of a table or a slice of fixed size.

Under that limit `pe[:T]` has `T` rows and `x[:65535]` is `x`. So the limit becomes a guard, sizes are written as they
are under it, and the rest of pulsing sees a model that could go on for ever. Likewise at the other end, where only the
clamps that a short clip meets keep a model from streaming.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

from rillet.graph import Dim, Graph, Guard, Node, dims, inequalities, periodic, scope
from rillet.graph.graph import ancestry
from rillet.graph.streaming import limit_among
from rillet.ops import Gather, Measure, Scatter, Slice, Wire, emit
from rillet.ops.functions import maximum, minimum
from rillet.ops.positions.analysis import is_exact, positions_in_scope, symbols_in
from rillet.ops.positions.trees import pieces
from rillet.transforms.pulse.growth import TOO_SHORT, fails_when_long, for_one_clip, slope, steady
from rillet.transforms.resizing import resized

_LONGEST_HEAD = 15
"""A slice of so few frames picks the start of a clip. A longer one that is the output is a limit."""
_MOST_SHORT = 1 << 13
"""Steps, in the longest clip that may be refused as too short."""
_MOST_SLACK = 1 << 12  # in a bound that the prover finds


def within_limits(graph: Graph, symbol: str, max_length: int | None = None) -> Graph:
    """The same graph, if it has no limit."""
    graph = _with_guarded_lookups(graph, symbol)
    if max_length:
        graph = _under(graph, symbol, _limit(symbol, max_length, "max_length"))
    while limit := _lowest_limit(graph, symbol) or _truncation(graph, symbol):
        graph = _under(graph, symbol, limit)
    return graph


def without_short_clips(graph: Graph, symbol: str) -> tuple[Graph, int]:
    """For the clips that are past every clamp, and in which indices keep to the clip. Also the shortest of them."""
    clamps = {steps for dim in _sizes_in(graph) for steps in _clamps(dim, symbol)}
    with graph.scope():
        clamps.update(steps for node in graph.nodes for steps in _fitting_indices(node, symbol))
    shortest = max([1, *(steps for steps in clamps if steps <= _MOST_SHORT)])
    guard = Guard(dims.symbol(symbol), shortest, False, "", TOO_SHORT)
    conditions = frozenset([guard.left - shortest])

    def when_long(dim: Dim) -> Dim:
        dim = _unclamped(dim, symbol, conditions)
        return periodic.plain(dim, conditions) if dims.symbols_of(dim) == {symbol} else dim

    return resized(graph, when_long, [guard]), shortest


def _fitting_indices(node: Node[Any], symbol: str) -> Iterator[int]:
    """The lengths from which on its indices are not negative, and are within their axis."""
    if isinstance(node.op, Gather | Scatter) and positions_in_scope().is_positional(node.inputs[1]):
        formula, length = positions_in_scope().formula(node.inputs[1]), node.inputs[0].shape[node.op.axis]
        for part, index in pieces(formula.tree, formula.region):
            longest = (part.where(outside).bounds(dims.symbol(symbol))[1] for outside in (-1 - index, index - length))
            yield from (steps + 1 for steps in longest if isinstance(steps, int))


def _sizes_in(graph: Graph) -> set[Dim]:
    sizes = {dim for node in graph.walk() for wire in node.outputs for dim in wire.shape}
    return sizes | {guard.left - guard.right for guard in graph.guards}


def unmet_guards(graph: Graph, symbol: str) -> list[Guard]:
    """Those that a long clip breaks, and that are no mere limit: an export may have fixed the length."""

    def is_limit(guard: Guard) -> bool:
        return not guard.exact and guard.symbols == {symbol} and _longest_clip(guard, symbol) > 0

    return [g for g in graph.guards if symbol in g.symbols and fails_when_long(g, symbol) and not is_limit(g)]


def as_limits(guards: Sequence[Guard], symbol: str) -> list[Guard]:
    """Those that hold up to some length, in the form that each pulse checks."""
    found = ((guard, _longest_clip(guard, symbol)) for guard in guards if guard.symbols == {symbol})
    return [replace(guard, left=steps, right=dims.symbol(symbol)) for guard, steps in found if steps]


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
        (steps, _slice_behind(graph, guard, symbol, steps))
        for guard in (_for_one_clip(guard, symbol) for guard in graph.guards)
        if guard.symbols == {symbol} and fails_when_long(guard, symbol) and (steps := _longest_clip(guard, symbol))
    ]
    lowest = _limit(symbol, *min(limits)) if limits else None
    return lowest if lowest and _is_new(lowest, graph, symbol) else None


def _for_one_clip(guard: Guard, symbol: str) -> Guard:
    """A reshape takes two products to be equal, in which a batch is only a factor."""
    if not guard.exact:
        return guard
    return replace(guard, left=for_one_clip(guard.left, symbol), right=for_one_clip(guard.right, symbol))


def _longest_clip(guard: Guard, symbol: str) -> int:
    """0 if none is found."""
    slack = guard.left - guard.right
    most = inequalities.greatest(dims.symbol(symbol), frozenset([slack, -slack] if guard.exact else [slack]))
    nearby: Sequence[int] = range(most, max(most - _MOST_SLACK, 0), -1) if isinstance(most, int) else ()
    nearby = nearby or sorted(_clamps(slack, symbol), reverse=True)  # the prover is lost in products
    return next((steps for steps in nearby if guard.holds({symbol: steps})), 0)


def _slice_behind(graph: Graph, guard: Guard, symbol: str, steps: int) -> str:
    """The slice that runs out, where the guard is only that of a later node, which takes two lengths to be equal."""
    slices = (node for node in graph.nodes if guard.exact and isinstance(node.op, Slice))
    ends = [(n, node.origin) for node in slices for n in _clamps(node.op.count, symbol) if steps // 2 < n <= steps]
    return max(ends, key=itemgetter(0), default=(0, guard.origin))[1]


def _truncation(graph: Graph, symbol: str) -> Guard | None:
    """The limit of a slice that keeps an output from growing."""

    def is_cut_short(wire: Wire) -> bool:
        return any(
            slope(for_one_clip(dim, symbol), symbol) == 0 for dim in wire.shape if symbol in dims.symbols_of(dim)
        )

    limits = [
        (steps, node.origin)
        for node in ancestry(graph.outputs, lambda node: any(map(is_cut_short, node.outputs)))
        if isinstance(op := node.op, Slice) and op.step > 0 and isinstance(steady(op.start, symbol), int)
        if not is_cut_short(node.inputs[0])
        if slope(op.count, symbol) == 0 and periodic.long_run_extent(steady(op.count, symbol))[0] > _LONGEST_HEAD
        for steps in _clamps(op.count, symbol)
    ]
    # A much shorter slice may be a margin. One that is about as long is the cause, of which the others are echoes.
    chosen = min((limit for limit in limits if 2 * limit[0] > max(limits)[0]), default=None)
    return found if chosen and _is_new(found := _limit(symbol, *chosen), graph, symbol) else None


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


@lru_cache(maxsize=1 << 12)
def _unclamped(dim: Dim, symbol: str, conditions: inequalities.Conditions) -> Dim:
    """Without the clamps that treat all clips alike which meet the conditions."""

    def unclamped(atom: dims.Atom) -> Dim:
        match atom:
            case dims.Floor(dividend, divisor):
                return _unclamped(dividend, symbol, conditions) // _unclamped(divisor, symbol, conditions)
            case dims.Ramp(argument):
                inner = _unclamped(argument, symbol, conditions)
                if inequalities.holds(inner, conditions):
                    return inner
                return 0 if inequalities.holds(-inner, conditions) else dims.ramp(inner)
        return dims.from_atom(atom)

    return dims.with_atoms(dim, unclamped) if symbol in dims.symbols_of(dim) else dim


def _under(graph: Graph, symbol: str, limit: Guard) -> Graph:
    steps, conditions = dims.value_of(limit.left, {}), frozenset([limit.left - limit.right])

    @cache
    def under(dim: Dim) -> Dim:
        changed = _unclamped(dim, symbol, conditions)
        # A clamp may start just short of the limit and yet not show, as in a table of odd size that is read in twos.
        for earlier in sorted({n for n in _clamps(changed, symbol) if steps // 2 < n < steps}, reverse=True):
            gap = changed - (guess := _unclamped(changed, symbol, frozenset([earlier - limit.right])))
            changed = guess if inequalities.holds(gap, conditions) and inequalities.holds(-gap, conditions) else changed
        return periodic.plain(changed) if changed != dim and dims.symbols_of(changed) == {symbol} else changed

    if all(under(dim) == dim for dim in _sizes_in(graph)):
        return replace(graph, guards=(*graph.guards, limit))
    return resized(graph, under, [limit])


def _with_guarded_lookups(graph: Graph, symbol: str) -> Graph:
    """`table[arange(T)]` gets a guard. A pulse may look ahead of the clip's end, so its indices are clamped too."""
    with graph.scope():
        lookups = {
            node: Guard(steps - 1, dims.symbol(symbol), False, node.origin, "its table is too short")
            for node in graph.nodes
            if isinstance(node.op, Gather) and isinstance(rows := node.inputs[0].shape[node.op.axis], int)
            if (steps := _overrun(node.inputs[1], rows, symbol))
        }
    if not lookups:
        return graph

    def build(node: Node[Any], inputs: list[Wire]) -> Sequence[Wire]:
        if node in lookups:
            with scope.origin(node.origin):
                inputs = [inputs[0], minimum(inputs[1], inputs[0].shape[node.op.axis] - 1)]
        return node.rebuilt(inputs).outputs

    with graph.scope() as current:
        for guard in lookups.values():
            current.add_guard(guard)
        closed = Graph.close(graph.inputs, graph.replay(graph.inputs, build))
    return replace(graph, outputs=closed.outputs, guards=closed.guards, binders=closed.binders)


def _overrun(indices: Wire, rows: int, symbol: str) -> int | None:
    """The shortest clip with an index past the table, if they are positions that go on growing."""
    positions, steps = positions_in_scope(), dims.symbol(symbol)
    if sum(symbol in dims.symbols_of(dim) for dim in indices.shape) != 1 or not positions.is_positional(indices):
        return None
    formula = positions.formula(indices)
    if not is_exact(formula.tree) or symbol in symbols_in(formula.tree):
        return None
    past = (part.where(index - rows).conditions for part, index in pieces(formula.tree, formula.region))
    shortest = min(inequalities.least(steps, conditions) for conditions in past)
    return shortest if isinstance(shortest, int) and shortest > 1 else None
