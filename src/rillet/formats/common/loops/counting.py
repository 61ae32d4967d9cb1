"""How often a loop runs, told from its counters and its condition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rillet.formats.common.loops.trips import least_sizes
from rillet.formats.common.size_tracing import Unknown, trace_sizes
from rillet.graph import I64, Dim, Input, Validation, ancestry, dims, scope
from rillet.ops import Elementwise, MiniOp, Reshape, Wire, maximum, measure
from rillet.ops import elementwise as mini
from rillet.ops.positions import Positions
from rillet.ops.positions.analysis import as_size
from rillet.ops.positions.rounding import Rounding


def _bare(wire: Wire) -> Wire:
    """Exporters wrap a scalar in vectors of one element, and widen it."""
    op, inputs = wire.producer.op, wire.producer.inputs
    widens = op == Elementwise(mini.CAST, I64) and inputs[0].dtype.kind == "i"
    return _bare(inputs[0]) if widens or isinstance(op, Reshape) else wire


def _operands(wire: Wire, function: MiniOp) -> Sequence[Wire]:
    node = _bare(wire).producer
    return node.inputs if isinstance(node.op, Elementwise) and node.op.function is function else ()


def _as_sum(wire: Wire) -> tuple[Wire, int]:
    """An integer of one element, as another plus a constant."""
    sums, differences = _operands(wire, mini.ADD), _operands(wire, mini.SUB)
    for operands, sign in ((sums, 1), (sums[::-1], 1), (differences, -1)):
        if operands and operands[1].value is not None:
            base, offset = _as_sum(operands[0])
            return base, offset + sign * int(operands[1].value.item())
    return _bare(wire), 0


def _may_count(wire: Wire) -> bool:
    return wire.size == 1 and wire.dtype.kind == "i" and wire.dtype.itemsize >= 4


def increment(before: object, after: object) -> int:
    """What a trip adds to an integer of one element, if that is a constant."""
    if not (isinstance(before, Wire) and isinstance(after, Wire) and _may_count(before) and before.fact == after.fact):
        return 0
    base, amount = _as_sum(after)
    return amount if base is before else 0


def trip_limits(holds: Wire, counters: Mapping[Wire, tuple[Wire, int]], first_serial: int) -> list[Wire | None]:
    """For each term of the condition, the trips that it allows, if it compares a counter with a fixed bound.

    `counters` gives the first value and the increment of each. The nodes after `first_serial` are the body's.
    """
    if terms := _operands(holds, mini.AND):
        doubtful = (term for term in terms if term.value is None or not term.value)
        return [limit for term in doubtful for limit in trip_limits(term, counters, first_serial)]
    negated = _operands(holds, mini.NOT)
    for function, reach in ((mini.LESS, 0), (mini.LESS_EQUAL, 1)):
        operands = _operands(negated[0], function)[::-1] if negated else _operands(holds, function)
        if not operands or not _may_count(operands[0]):
            continue
        for (moving, bound), sign in ((operands, 1), (operands[::-1], -1)):
            counter, offset = _as_sum(moving)
            start, amount = counters.get(counter, (None, 0))
            made = ancestry([bound], lambda node: node.serial > first_serial)
            moves = any(isinstance(node.op, Input) or node.op.validation is Validation.RANDOM for node in made)
            if start and amount * sign > 0 and not moves:
                gap = bound.astype(I64).reshape(()) - start.astype(I64).reshape(())
                distance = maximum(gap * sign + ((1 - reach if negated else reach) - offset * sign), 0)
                return [distance if abs(amount) == 1 else (distance + (abs(amount) - 1)) / abs(amount)]
    return [None]


def as_count(trips: Wire) -> Dim:
    """An integer scalar as a dim, or 0 if it is negative.

    PyTorch counts `range(0, T, 3)` as `ceil(T / 3.0)`. That is taken as exact, and a length at which float32 might
    round another way breaks a guard, and so gets a graph of its own.
    """
    (traced,) = trace_sizes(trips)
    if not isinstance(traced, Unknown):
        return scope.larger(traced, 0)
    exact = as_size(Positions(rounding := Rounding()).formula(trips).tree)
    if exact is None or not all(scope.may_assume(guard.left) for guard in rounding.guards):
        return measure(trips, signed=False)
    for guard in rounding.guards:
        scope.current_scope().add_guard(guard)
    return scope.larger(exact, 0)


def are_zero_together(a: Dim, b: Dim) -> bool:
    """Whether two counts are sure to be both zero or both positive."""
    if dims.minimum(a, 1) == dims.minimum(b, 1) or all(scope.proves(n, at_least=1) for n in (a, b)):
        return True
    least = least_sizes(a)
    enough = {name: dims.symbol(name) + size for name, size in least.items()}
    return (
        bool(least)
        and least == least_sizes(b)
        and all(dims.lower_bound(dims.substitute(n, enough)) > 0 for n in (a, b))
    )
