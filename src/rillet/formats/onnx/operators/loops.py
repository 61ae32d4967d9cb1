"""Loop: a `Scan` if its trips can be counted beforehand, else a core `Loop`, and unrolled as a last resort."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rillet.formats.common.loops.counting import are_zero_together, as_count, increment, trip_limits
from rillet.formats.common.loops.induction import Irregular, Variable, trace_body
from rillet.formats.common.loops.scanning import counted_loop
from rillet.formats.common.loops.trips import settled
from rillet.formats.common.operands import Unsettled, known, scalar
from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.onnx.growing import GrowingLoop
from rillet.formats.onnx.lists import FEW_ITEMS, Packing
from rillet.formats.onnx.operators.sequences import append, join, tensors
from rillet.formats.onnx.registry import (
    AnySequence,
    FileSubgraph,
    SplitSequence,
    Subgraph,
    Value,
    WireSequence,
    importer,
)
from rillet.graph import BOOL, I64, Dim, Fact, Scope, ShapeError, ancestry, dims, next_serial, scope
from rillet.ops import (
    Wire,
    constant,
    from_sizes,
    full,
    placeholder,
    scan,
    stack,
    while_loop,
    with_dim,
)

_MOST_UNROLLED = 2000
_ENDLESS = 1 << 62  # exporters give a `while` this many trips, or more


class _TooManyTrips(Exception):
    """A loop has more trips than are to be unrolled."""


@dataclass(frozen=True)
class _Trial:
    """What one trip on unknown values shows of a loop. Its nodes are thrown away."""

    carried: Sequence[Value]
    items: Sequence[Wire]
    limits: Sequence[Wire | None]
    """The trips that each term of the body's condition would allow, were it tested before the first trip too."""
    tested: set[str]
    """The symbols that the condition mentions."""
    measured: set[str]
    """The symbols that the body takes from its data."""
    counters: Mapping[int, Variable]
    """The carried integers that start at a size, and to which each trip adds a constant."""


@dataclass(frozen=True)
class _Loop:
    body: Subgraph
    trips: Wire | None
    condition: Wire | None
    """Without one, the body's condition is ignored too."""
    initial: Sequence[Value]
    packing: Packing

    @property
    def has_lists(self) -> bool:
        return not all(isinstance(value, Wire) for value in self.initial)

    @property
    def is_endless(self) -> bool:
        """Whether only its condition can end it."""
        return not self.trips or (self.trips.value is not None and bool(self.trips.value >= _ENDLESS))

    def step(self, count: Wire, carried: Sequence[Value]) -> tuple[Wire, list[Value], list[Wire]]:
        """Whether to go on, the carried values, and the values to stack."""
        results, end = self.body([count, constant(True), *carried]), 1 + len(carried)
        if len(results) < end:
            raise malformed(f"its body gives {len(results)} values, but must give at least {end}")
        goes_on = scalar(tensors(results[:1])[0]) if self.condition else constant(True)
        return goes_on, results[1:end], tensors(results[end:])

    def continues(self, count: Wire, condition: Wire) -> Wire:
        return (count < self.trips) & condition if self.trips and not self.is_endless else condition

    @property
    def starts(self) -> Wire:
        return self.continues(constant(0, I64), self.condition or constant(True))

    def trial(self) -> _Trial | None:
        """None if the body's graph depends on the trip's number or on what is carried."""
        first_serial = next_serial()
        try:
            trial = self._trial_on(self.initial)
        except Unsettled as doubt:
            if self.has_lists or any(node.serial > first_serial for node in doubt.sources):
                return None
            raise
        except ShapeError:
            if self.has_lists:  # only later trips may have the item that the body asks for
                return None
            raise
        return replace(trial, limits=self._lasting_limits(trial)) if any(trial.limits) else trial

    def _trial_on(self, values: Sequence[Value]) -> _Trial:
        first_serial = next_serial()
        count = placeholder("trial", Fact(I64, ()))
        before = [placeholder("trial", x.fact) if isinstance(x, Wire) else _of_unknown_items(x) for x in values]
        with Scope(nested=True) as inner:
            goes_on, after, items = self.step(count, before)
        counters, variables = {count: (constant(-1, I64), 1)}, {}
        for i, (first, old, new) in enumerate(zip(self.initial, before, after, strict=True)):
            if (amount := increment(old, new)) and isinstance(first, Wire) and isinstance(old, Wire):
                counters[old] = first.astype(I64) - amount, amount
                if (variable := Variable.first_guess(first)).start is not None:
                    variables[i] = replace(variable, rate=amount)
        return _Trial(
            after,
            items,
            [] if goes_on.value else trip_limits(goes_on, counters, first_serial),
            {name for node in ancestry([goes_on], lambda node: node.serial > first_serial) for name in node.symbols},
            {name for node in inner.binders for name in node.op.binds},
            variables,
        )

    def _lasting_limits(self, trial: _Trial) -> Sequence[Wire | None]:
        """A bound that seems fixed may be a size that changes. So try again, with a symbol for each such size."""
        values, changing = list(self.initial), set[str]()
        with suppress(Irregular, Unsettled, ShapeError):
            while True:
                widened = [_widened(old, new, changing) for old, new in zip(values, trial.carried, strict=True)]
                if all(new is old for old, new in zip(values, widened, strict=True)):
                    return trial.limits if changing.isdisjoint(trial.tested) else [None]
                values, trial = widened, self._trial_on(widened)
        return [None]

    def count(self, limits: Sequence[Wire | None]) -> Dim | None:
        """The number of trips, if each term of the condition has a limit."""
        if not all(limits) or not (limits or self.trips):
            return None
        starts = as_count((self.condition or constant(True)).astype(I64))
        bounds = [as_count(limit) for limit in limits if limit]
        # The first trip is the first condition's to decide. In a `while`, that is the same test as the body's.
        bounds = [n if are_zero_together(n, starts) else scope.larger(n, 1) * starts for n in bounds]
        if self.trips and not (bounds and self.is_endless):
            most = as_count(self.trips)
            bounds.append(most if bounds or are_zero_together(most, starts) else most * starts)
        count = bounds[0]
        for bound in bounds[1:]:
            count = scope.smaller(count, bound)
        return count

    def counted(self, count: Dim, *, is_checked: bool) -> list[Value]:
        """Unless `is_checked` already, the body's condition must prove to be always true."""

        def advance(trip: Dim, carried: Sequence[Value]) -> tuple[list[Value], list[Wire]]:
            goes_on, following, items = self.step(from_sizes(trip), carried)
            if not is_checked and not goes_on.value:
                raise Irregular
            return following, items

        def step(trip: Dim, carried: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            following, items = advance(trip, carried)
            return _only_tensors(following), items

        if not self.has_lists:
            last, stacks = counted_loop(step, tensors(list(self.initial)), count)
            return [*last, *stacks]

        # Only a trip shows the shape of the items, and so the tensor that each list is to be.
        lists = {i: _settled_list(x, count) for i, x in enumerate(self.initial) if not isinstance(x, Wire)}

        def with_last_items(trip: Dim, wires: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            given = iter(wires)
            following, _ = advance(trip, [lists.get(i) or next(given) for i in range(len(self.initial))])
            others = [x for i, x in enumerate(following) if i not in lists]
            return _only_tensors(others), [_last_item(following[i]) for i in lists]

        wires = [settled(x, count) for x in self.initial if isinstance(x, Wire)]
        try:
            body = trace_body(with_last_items, wires, count)
        except Irregular:  # a value may take its shape in the first trip
            with Scope(nested=True):
                wires = with_last_items(0, wires)[0]
            body = trace_body(lambda trip, values: with_last_items(trip + 1, values), wires, count - 1)
        if any({body.trips.name, *body.graph.bound_symbols} & dims.symbols_of(*item.shape) for item in body.items):
            raise Irregular
        layouts = {
            i: _as_split(x, item, body.trips.whole) for (i, x), item in zip(lists.items(), body.items, strict=True)
        }
        return self._with_lists_as(layouts, count, is_checked=is_checked)

    def as_written(self, trial: _Trial, count: Dim | None) -> list[Value]:
        """For a loop of tensors that keep their shapes, with the trip's number as data."""
        before, after = ([x.fact for x in _only_tensors(values)] for values in (self.initial, trial.carried))
        if before != after or any(trial.measured & dims.symbols_of(*item.shape) for item in trial.items):
            raise Irregular
        if count is not None:
            return [*self._scanned(count)]
        if trial.items:
            raise Irregular

        def advance(state: list[Wire]) -> list[Wire]:
            goes_on, carried, _ = self.step(state[1], state[2:])
            count = state[1] + 1
            return [self.continues(count, goes_on), count, *tensors(carried)]

        return [*while_loop(advance, [self.starts, constant(0, I64), *tensors(list(self.initial))])[2:]]

    def growing(self, trial: _Trial | None, count: Dim | None) -> list[Value]:
        """For a loop whose tensors change their sizes, or that fills lists. What it stacks is a list too."""
        stacks = [WireSequence((), item.dtype) for item in (trial.items if trial else ())]
        limits, end = [limit for limit in trial.limits if limit] if trial else [], len(self.initial)

        def step(trip: Dim, values: Sequence[Value]) -> tuple[Wire, list[Value]]:
            goes_on, following, items = self.step(from_sizes(trip), values[:end])
            if len(items) != len(stacks):
                raise Irregular
            if not (limits or goes_on.value):  # the trial saw only the first sizes, at which it may be constant
                built.is_counted = False
            lists = (x for x in values[end:] if isinstance(x, AnySequence))
            return self.continues(from_sizes(trip + 1), goes_on), [*following, *map(append, lists, items)]

        most = None if self.is_endless and not limits else self.count(limits) if count is None else count
        built: GrowingLoop = GrowingLoop(
            step, self.packing, most, count is not None, dict(trial.counters if trial else {})
        )
        last = built.results(self.starts, [*self.initial, *stacks])
        return [*last[:end], *(join(x, axis=0, new_axis=1) for x in last[end:] if isinstance(x, AnySequence))]

    def _with_lists_as(self, layouts: Mapping[int, SplitSequence], count: Dim, *, is_checked: bool) -> list[Value]:
        """The counted loop that carries each list as a tensor."""

        def as_lists(values: Sequence[Value]) -> list[Value]:
            return [replace(layouts[i], whole=tensors([x])[0]) if i in layouts else x for i, x in enumerate(values)]

        def body(inputs: Sequence[Value]) -> list[Value]:
            goes_on, *results = self.body([*inputs[:2], *as_lists(inputs[2:])])
            for i, layout in layouts.items():
                if not isinstance(x := results[i], SplitSequence) or replace(x, whole=layout.whole) != layout:
                    raise Irregular
                results[i] = x.whole
            return [goes_on, *results]

        initial = [layouts[i].whole if i in layouts else x for i, x in enumerate(self.initial)]
        return as_lists(replace(self, body=body, initial=initial).counted(count, is_checked=is_checked))

    def unrolled(self, most: int, most_with_data_sizes: int) -> list[Value]:
        """For a loop whose steps do not all have one graph. The second limit holds if the data decide their sizes."""
        carried, condition = list(self.initial), self.condition or constant(True)
        rows, binders = list[list[Wire]](), scope.current_scope().binders
        bound_before = len(binders)
        while known(self.continues(count := constant(len(rows), I64), condition), "how often it runs"):
            if len(rows) == most or (len(rows) == most_with_data_sizes and len(binders) > bound_before):
                raise _TooManyTrips
            condition, carried, row = self.step(count, carried)
            rows.append(row)
        if not rows:
            with Scope(nested=True):
                facts = [item.fact for item in self.step(placeholder("trial", count.fact), carried)[2]]
            return [*carried, *map(_no_rows, facts)]
        return [*carried, *(stack(column, 0) for column in zip(*rows, strict=True))]

    def _scanned(self, length: Dim) -> list[Wire]:
        def advance(state: list[Wire], _: list[Wire]) -> tuple[list[Wire], list[Wire]]:
            carried, items = self.step(state[0], state[1:])[1:]
            return [state[0] + 1, *tensors(carried)], items

        last, stacks = scan(advance, [constant(0, I64), *tensors(list(self.initial))], [], length=length)
        return last[1:] + stacks


@importer("Loop")
def loop(trips: Wire | None, condition: Wire | None, *initial: Value, body: Subgraph) -> Sequence[Value]:
    if trips is None and condition is None:
        raise malformed("it has neither a trip count nor a condition, so it never ends")
    # tf2onnx carries a layer's weights through its loop. They must be seen as the constants that they are.
    passes_on = body.passes_on if isinstance(body, FileSubgraph) else {}
    unchanged = {i: value for i, value in enumerate(initial) if passes_on.get(1 + i) == 2 + i}

    def with_unchanged(others: Sequence[Value]) -> list[Value]:
        values = list(others)
        for i, value in unchanged.items():
            values.insert(i, value)
        return values

    def without_unchanged(values: Sequence[Value]) -> list[Value]:
        return [value for i, value in enumerate(values) if i not in unchanged]

    def lighter(inputs: Sequence[Value]) -> list[Value]:
        results = body([*inputs[:2], *with_unchanged(inputs[2:])])
        return [*results[:1], *without_unchanged(results[1:])]

    trips, condition = trips and scalar(trips).astype(I64), condition and scalar(condition).astype(BOOL)
    return with_unchanged(_results(_Loop(lighter, trips, condition, without_unchanged(initial), Packing())))


def _results(plan: _Loop) -> Sequence[Value]:
    trial = plan.trial()
    count = plan.count(trial.limits if trial else ())
    if count is not None:
        with suppress(Irregular, Unsettled, ShapeError):
            return plan.counted(count, is_checked=bool(trial and trial.limits))
    if trial:
        with suppress(Irregular):
            return plan.as_written(trial, count)
    # Trips with nodes of their own have known shapes, which gradients and exports without bounds need.
    if not trial or plan.has_lists or not _keeps_ranks(plan.initial, trial.carried):
        with suppress(Unsettled, _TooManyTrips):
            is_long = count is not None and dims.lower_bound(count) > _MOST_UNROLLED and not plan.is_endless
            return plan.unrolled(0 if is_long else _MOST_UNROLLED, FEW_ITEMS)
    with suppress(Irregular, Unsettled, ShapeError):
        return plan.growing(trial, count)
    try:
        return plan.unrolled(_MOST_UNROLLED, _MOST_UNROLLED)
    except _TooManyTrips:
        raise unsupported(
            f"its steps do not all have one graph, so it must be unrolled, but there are over {_MOST_UNROLLED}"
        ) from None


def _keeps_ranks(before: Sequence[Value], after: Sequence[Value]) -> bool:
    ranks = ([(x.dtype, x.rank) if isinstance(x, Wire) else None for x in values] for values in (before, after))
    return next(ranks) == next(ranks)


def _of_unknown_items(value: Value) -> Value:
    return replace(value, whole=placeholder("trial", value.whole.fact)) if isinstance(value, SplitSequence) else value


def _widened(old: Value, new: Value, changing: set[str]) -> Value:
    """A stand-in for `old`, with a symbol for each size that a trip changes. It adds those to `changing`."""

    def fresh() -> Dim:
        changing.add(name := scope.current_scope().fresh_name())
        return dims.symbol(name)

    if not isinstance(old, Wire):
        if isinstance(old, SplitSequence) and changing & dims.symbols_of(old.parts):
            return old
        item = _last_item(new)
        return SplitSequence(placeholder("trial", Fact(item.dtype, (fresh(), *item.shape))))
    if not isinstance(new, Wire) or new.rank != old.rank:
        raise Irregular
    pairs = zip(old.shape, new.shape, strict=True)
    shape = tuple(a if a == b or changing & dims.symbols_of(a) else fresh() for a, b in pairs)
    return old if shape == old.shape else placeholder("trial", Fact(old.dtype, shape))


def _no_rows(item: Fact) -> Wire:
    return full((0, *item.shape), 0, item.dtype)


def _only_tensors(values: Sequence[Value]) -> list[Wire]:
    if not all(isinstance(value, Wire) for value in values):
        raise Irregular
    return tensors(list(values))


def _settled_list(value: Value, count: Dim) -> AnySequence:
    if isinstance(value, WireSequence):
        return replace(value, items=tuple(settled(item, count) if count != 0 else item for item in value.items))
    if isinstance(value, SplitSequence) and not value.back:
        return value
    raise Irregular


def _last_item(value: Value) -> Wire:
    if isinstance(value, SplitSequence):
        return value.back[-1] if value.back else value.part(-1)
    if isinstance(value, WireSequence) and value.items:
        return value.items[-1]
    raise Irregular


def _as_split(sequence: AnySequence, item: Wire, whole: Callable[[Dim], Dim]) -> SplitSequence:
    """The list, ready to have such items appended. `whole` gives a size in the trips that are not cut short."""
    if isinstance(sequence, SplitSequence):
        return sequence
    shape = tuple(map(whole, item.shape))
    match [axis for axis, size in enumerate(shape) if size != item.shape[axis]]:
        case [] if sequence.items and {x.fact for x in sequence.items} == {item.fact}:
            return SplitSequence(stack(sequence.items, 0))
        case []:
            return SplitSequence(_no_rows(item.fact), front=sequence.items)
        case [axis] if isinstance(size := shape[axis], int):
            return SplitSequence(full(with_dim(shape, axis, 0), 0, item.dtype), axis, size, sequence.items)
    raise Irregular
