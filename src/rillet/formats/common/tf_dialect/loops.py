"""While, as a Scan wherever the number of trips can be told before the first, and as a Loop otherwise."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

from rillet.formats.common.loops.counting import increment, trip_limits
from rillet.formats.common.loops.growth import bounded_loop
from rillet.formats.common.loops.induction import Irregular
from rillet.formats.common.loops.scanning import counted_loop
from rillet.formats.common.operands import size
from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.common.tf_dialect.carrying import Arguments, Body, allocated_like, conformed, truth
from rillet.formats.common.tf_dialect.values import TensorList, Value, describe, settled, wires_of, with_wires
from rillet.graph import I64, Dim, Scope, Validation, ancestry, dims, next_serial
from rillet.ops import Wire, constant, measure, minimum, placeholder, while_loop

_MOST_RESERVED = 1 << 12  # the most trips to allocate for, in a loop that may stop early


@dataclass(frozen=True)
class _Trial:
    """What translating the body once, in a scope that is thrown away, shows of the loop. Keys are positions."""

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
        final = None
        with suppress(Irregular):
            if trial.trips and (trial.logs or trial.trips.symbolic_value is not None):
                final = self._counted(trial, measure(trial.trips, signed=False))
            elif trial.keeps_shapes and grows and not trial.is_random:  # twice the steps, but no size changes in them
                final = self._counted(trial, measure(self._repeated(starts, trial.logs)[0], signed=False))
        if final is None:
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
            counters = {i: amount for i in self._moving if (amount := increment(before[i], after[i]))}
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
        steps = {wires_of([before[i]])[0]: (wires_of([self._initial[i]])[0], amount) for i, amount in counters.items()}
        return _Trial(
            logs,
            trip_limits(holds, steps, first_serial) if is_plain else [None],
            [wire.fact for wire in old_wires] == [wire.fact for wire in new_wires],
            any(node.op.validation is Validation.RANDOM for node in made),
            following,
        )

    def _start(self, counter: int) -> Dim | None:
        start = self._initial[counter]
        return size(start, "a counter") if isinstance(start, Wire) and start.symbolic_value is not None else None

    def _counted(self, trial: _Trial, trips: Dim) -> dict[int, Value]:
        carried = [position for position in self._moving if position not in trial.logs]

        def advance(_: Dim, wires: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            before = self._from_wires(carried, wires)
            if not trial.keeps_shapes and not self._holds(before).value:  # the bound may be a size that changes
                raise Irregular
            after = self._step(before)
            lists = (after[position] for position in trial.logs)
            written = [x.pending.item for x in lists if isinstance(x, TensorList) and x.pending]
            return conformed(wires_of([after[position] for position in carried]), wires), written

        last, stacks = counted_loop(advance, wires_of([self._initial[i] for i in carried]), trips)
        final = self._from_wires(carried, last)
        if not trial.keeps_shapes and not (~self._holds(final)).value:
            raise Irregular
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
        _, trips, *last = bounded_loop(advance, initial, most) if most else while_loop(advance, initial)
        return trips, self._from_wires(carried, last)


def _as_list(value: Value) -> TensorList:
    assert isinstance(value, TensorList)
    return value
