"""While, as a Scan wherever the number of trips can be told before the first, and as a Loop otherwise."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from rillet.formats.common.operands import size
from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.common.tf_dialect.carrying import Arguments, Body, allocated_like, conformed, truth
from rillet.formats.common.tf_dialect.values import TensorList, Value, describe, settled, wires_of, with_wires
from rillet.graph import I64, Dim, Input, Scope, Validation, ancestry, dims, next_serial, scope
from rillet.ops import Elementwise, Loop, MiniOp, Wire, constant, placeholder, while_loop
from rillet.ops import elementwise as mini
from rillet.ops.bodies import scan
from rillet.ops.functions import arange, maximum, measure, minimum, pad
from rillet.ops.wire import as_wire

_Step = Callable[[list[Wire]], Sequence[Wire]]
_MOST_RESERVED = 1 << 12  # the most trips to allocate for, in a loop that may stop early


@dataclass(frozen=True)
class _Trial:
    """What translating the body once, in a scope that is thrown away, shows of the loop. Keys are positions."""

    counters: Mapping[int, int]
    """The integers that a fixed amount is added to, and that amount."""
    logs: Mapping[int, int | None]
    """The lists that get one item a step and are never read, and the counter that places it. None appends."""
    limits: Sequence[Wire | None]
    """The trips that each term of the condition allows, where that is known beforehand."""
    keeps_shapes: bool
    is_random: bool
    following: Mapping[int, Value]

    @property
    def trips(self) -> Wire | None:
        known = [limit for limit in self.limits if limit]
        return reduce(minimum, known) if len(known) == len(self.limits) else None

    @property
    def most_trips(self) -> Wire | None:
        """A loop that can stop early may have a bound that only stands for "never", which is no size to allocate."""
        sizes = [limit for limit in self.limits if limit and limit.symbolic_value is not None]
        modest = [limit for limit in sizes if limit.value is None or limit.value <= _MOST_RESERVED]
        return self.trips or (reduce(minimum, modest) if modest else None)


def check_arity(inputs: int, body_inputs: int, body_outputs: int, condition_outputs: int) -> None:
    if (body_inputs, body_outputs, condition_outputs) != (inputs, inputs, 1):
        raise malformed(f"its body must take and give {inputs} values, and its condition give one")


class WhileLoop:
    def __init__(self, inputs: Sequence[Value], cond: Body, body: Body, fixed: Collection[int]) -> None:
        """`fixed` holds the positions of the loop's invariants, which the body gives back as it got them."""
        self._cond, self._body, self._arguments = cond, body, Arguments(inputs, fixed)
        self._initial = self._arguments.values
        self._moving = [position for position in range(len(self._initial)) if position not in fixed]

    def results(self) -> list[Value]:
        starts = self._holds({})
        if starts.value is not None and not starts.value and not self._has_unshaped_lists():
            return self._arguments.finish(self._initial)
        trial = self._allocating_trial()
        if not trial.keeps_shapes and starts.value and self._settles_in_one_trip():
            self._initial = self._after_one_trip()
            return self.results()
        grows = any(
            counter is None or _as_list(trial.following[position]).grows for position, counter in trial.logs.items()
        )
        if trial.keeps_shapes and trial.trips and (trial.logs or trial.trips.symbolic_value is not None):
            final = self._counted(trial, measure(trial.trips, signed=False))
        elif trial.keeps_shapes and grows and not trial.is_random:  # twice the steps, but no size changes in them
            final = self._counted(trial, measure(self._repeated(starts, trial.logs)[0], signed=False))
        else:
            self._allocate(trial, trial.logs)
            final = self._repeated(starts, (), None if trial.keeps_shapes else trial.most_trips)[1]
        return self._arguments.finish(self._with(final))

    def _allocating_trial(self) -> _Trial:
        trial = self._trial()
        while self._allocate(trial, (position for position in self._moving if position not in trial.logs)):
            trial = self._trial()
        return trial

    def _after_one_trip(self) -> list[Value]:
        return list(map(settled, self._with(self._step({}))))

    def _settles_in_one_trip(self) -> bool:
        """As a sum does that starts as a scalar 0 and is then broadcast."""
        initial = self._initial
        with Scope(nested=True):
            self._initial = self._after_one_trip()
            keeps_shapes = self._allocating_trial().keeps_shapes
        self._initial = initial
        return keeps_shapes

    def _has_unshaped_lists(self) -> bool:
        return any(isinstance(value, TensorList) and value.rows is None for value in self._initial)

    def _with(self, changed: Mapping[int, Value]) -> list[Value]:
        return [changed.get(position, value) for position, value in enumerate(self._initial)]

    def _from_wires(self, positions: Iterable[int], wires: Iterable[Wire]) -> dict[int, Value]:
        source = iter(wires)
        return {position: with_wires(self._initial[position], source) for position in positions}

    def _holds(self, values: Mapping[int, Value]) -> Wire:
        (result,) = self._arguments.call_condition(self._cond, self._with(values))
        return truth(result)

    def _step(self, values: Mapping[int, Value]) -> dict[int, Value]:
        results = self._arguments.call(self._body, self._with(values))
        for position in self._moving:
            if type(old := self._initial[position]) is not type(new := results[position]):
                raise unsupported(f"its value {position} turns from {describe(old)} into {describe(new)}")
        return {position: results[position] for position in self._moving}

    def _allocate(self, trial: _Trial, positions: Iterable[int]) -> bool:
        """Give rows to the lists whose first items the body writes. Says whether there were any."""
        shaped = {
            position: allocated_like(self._initial[position], trial.following[position]) for position in positions
        }
        before, self._initial = self._initial, self._with(shaped)
        return any(old is not new for old, new in zip(before, self._initial, strict=True))

    def _trial(self) -> _Trial:
        first_serial, facts = next_serial(), [w.fact for w in wires_of([self._initial[i] for i in self._moving])]
        with Scope(nested=True) as trial:
            before = self._from_wires(self._moving, [placeholder("trial", fact) for fact in facts])
            holds = self._holds(before)
            is_plain = not trial.binders
            after = self._step(before)
            counters = {i: amount for i in self._moving if (amount := _increment(before[i], after[i]))}
            places = {before[i]: i for i, amount in counters.items() if amount == 1 and self._start(i) is not None}
            inner_sizes = {name for node in trial.binders for name in node.op.binds}
            logs = {
                i: places[write.index] if write.index else None
                for i, (old, new) in enumerate(zip(self._with(before), self._with(after), strict=True))
                if isinstance(old, TensorList) and isinstance(new, TensorList) and (write := new.pending)
                if new.readers is old.readers and not old.readers and (write.index is None or write.index in places)
                if inner_sizes.isdisjoint(dims.symbols_of(*write.item.shape))
            }
            following = {i: settled(new) for i, new in after.items()}
            kept = [i for i in self._moving if i not in logs]
            old_wires, new_wires = (wires_of([values[i] for i in kept]) for values in (before, following))
            new_wires = conformed(new_wires, old_wires) if len(old_wires) == len(new_wires) else new_wires
        if any(
            inner_sizes & dims.symbols_of(*x.item_shape or ()) for x in following.values() if isinstance(x, TensorList)
        ):
            raise unsupported("the items of a list that it fills differ in shape")
        made = ancestry([holds, *new_wires], lambda node: node.serial > first_serial)
        steps = {before[i]: (self._initial[i], amount) for i, amount in counters.items()}
        return _Trial(
            counters,
            logs,
            _limits(holds, steps, first_serial) if is_plain else [None],
            [wire.fact for wire in old_wires] == [wire.fact for wire in new_wires],
            any(node.op.validation is Validation.RANDOM for node in made),
            following,
        )

    def _start(self, counter: int) -> Dim | None:
        start = self._initial[counter]
        return size(start, "a counter") if isinstance(start, Wire) and start.symbolic_value is not None else None

    def _counted(self, trial: _Trial, trips: Dim) -> dict[int, Value]:
        """Counters are scanned, not carried, so that whatever they index can be scanned in turn."""
        carried = [i for i in self._moving if i not in trial.counters and i not in trial.logs]

        def counters(steps: Wire) -> dict[int, Value]:
            found: dict[int, Value] = {}
            for position, amount in trial.counters.items():
                (start,) = wires_of([self._initial[position]])
                gone = (steps if amount == 1 else steps * amount).astype(start.dtype)
                found[position] = gone if self._start(position) == 0 else gone + start
            return found

        def advance(wires: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            after = self._step(self._from_wires(carried, wires) | counters(items[0]))
            lists = (after[position] for position in trial.logs)
            written = [x.pending.item for x in lists if isinstance(x, TensorList) and x.pending]
            return conformed(wires_of([after[position] for position in carried]), wires), written

        last, stacks = scan(advance, wires_of([self._initial[i] for i in carried]), [arange(trips)])
        final = self._from_wires(carried, last) | counters(as_wire(trips, I64))
        for (position, counter), items in zip(trial.logs.items(), stacks, strict=True):
            log = replace(_as_list(self._initial[position]), grows=_as_list(trial.following[position]).grows)
            start = None if counter is None else self._start(counter)
            final[position] = log.extended(items) if start is None else log.overwritten(start, items)
        return final

    def _repeated(
        self, starts: Wire, left_out: Collection[int], most: Wire | None = None
    ) -> tuple[Wire, dict[int, Value]]:
        """The number of trips, and the last values."""
        carried = [position for position in self._moving if position not in left_out]

        def advance(wires: list[Wire]) -> list[Wire]:
            after = self._step(self._from_wires(carried, wires[2:]))
            following = conformed(wires_of([after[position] for position in carried]), wires[2:])
            return [self._holds(self._from_wires(carried, following)), wires[1] + 1, *following]

        initial = [starts, constant(0, I64), *wires_of([self._initial[position] for position in carried])]
        _, trips, *last = _bounded_loop(advance, initial, most) if most else while_loop(advance, initial)
        return trips, self._from_wires(carried, last)


def _as_list(value: Value) -> TensorList:
    assert isinstance(value, TensorList)
    return value


def _operands(wire: Value, function: MiniOp) -> Sequence[Wire]:
    op = wire.producer.op if isinstance(wire, Wire) else None
    return (
        wire.producer.inputs
        if isinstance(wire, Wire) and isinstance(op, Elementwise) and op.function is function
        else ()
    )


def _increment(before: Value, after: Value) -> int:
    """What a step adds to an integer scalar, if that is a constant."""
    if isinstance(before, Wire) and before.rank == 0 and before.dtype.kind == "i" and before.dtype.itemsize >= 4:
        sums, differences = _operands(after, mini.ADD), _operands(after, mini.SUB)
        for operands, sign in ((sums, 1), (sums[::-1], 1), (differences, -1)):
            if operands and operands[0] is before and operands[1].value is not None:
                return sign * int(operands[1].value)
    return 0


def _limits(holds: Wire, counters: Mapping[Value, tuple[Value, int]], first_serial: int) -> list[Wire | None]:
    """For each term of the condition, the trips that it allows, if it compares a counter with a fixed bound."""
    if terms := _operands(holds, mini.AND):
        doubtful = (term for term in terms if term.value is None or not term.value)
        return [limit for term in doubtful for limit in _limits(term, counters, first_serial)]
    for function, reach in ((mini.LESS, 0), (mini.LESS_EQUAL, 1)):
        operands = _operands(holds, function)
        for (counter, bound), sign in ((operands, 1), (operands[::-1], -1)) if operands else ():
            start, amount = counters.get(counter, (None, 0))
            made = ancestry([bound], lambda node: node.serial > first_serial)
            moves = any(isinstance(node.op, Input) or node.op.validation is Validation.RANDOM for node in made)
            if isinstance(start, Wire) and amount * sign > 0 and not moves:
                distance = maximum((bound.astype(I64) - start.astype(I64)) * sign + reach, 0)
                return [distance if abs(amount) == 1 else (distance + (abs(amount) - 1)) / abs(amount)]
    return [None]


def _bounded_loop(step: _Step, initial: Sequence[Wire], most: Wire) -> list[Wire]:
    """`while_loop`, whose second value counts at most `most` trips.

    What grows by the same amount at every trip, as a decoder's tokens and caches do, is carried at its largest size.
    So no shape changes, and the loop is native.
    """
    if not (rates := _rates(step, initial)):
        return while_loop(step, initial)
    limit = measure(most, signed=False)

    def size(position: int, axis: int, trips: Dim) -> Dim:
        return initial[position].shape[axis] + rates[position, axis] * trips

    def filled(wires: Sequence[Wire]) -> list[Wire]:
        wires = list(wires)
        for position, axis in rates:
            spare = size(position, axis, limit) - wires[position].shape[axis]
            scope.require(spare, at_least=0, reason="the loop runs past its bound")
            wires[position] = pad(wires[position], axis, 0, spare)
        return wires

    def used(wires: Sequence[Wire]) -> list[Wire]:
        wires, trips = list(wires), measure(wires[1], signed=False)
        for position, axis in rates:
            wires[position] = wires[position].narrow(axis, 0, size(position, axis, trips))
        return wires

    return used(while_loop(lambda wires: filled(step(used(wires))), filled(initial)))


def _rates(step: _Step, initial: Sequence[Wire]) -> Mapping[tuple[int, int], Dim]:
    """What a trip adds to each axis that changes. Nothing, unless all of them grow steadily."""
    with Scope(nested=True):
        loop = while_loop(step, initial)[0].producer.op
    assert isinstance(loop, Loop)
    inner = {*loop.varying, *(name for node in loop.body.binders for name in node.op.binds)}
    changes = {
        (position, axis): (before, after)
        for position, (old, new) in enumerate(zip(loop.body.inputs, loop.body.outputs, strict=False))
        for axis, (before, after) in enumerate(zip(old.shape, new.shape, strict=True))
        if inner & dims.symbols_of(before)
    }
    # No size falls below its first if no rate is negative. That makes `x[-1:]` one row.
    grown = {str(size): size + initial[position].shape[axis] for (position, axis), (size, _) in changes.items()}
    rates = {place: dims.substitute(after - before, grown) for place, (before, after) in changes.items()}
    is_steady = inner.isdisjoint(dims.symbols_of(*rates.values()))
    return rates if is_steady and all(rate != 0 and scope.proves(rate, at_least=0) for rate in rates.values()) else {}
