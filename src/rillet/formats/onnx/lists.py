"""Sequences as a fixed number of tensors, so that they can pass through a `Loop` or an `If` of the core.

Appending an item is then a `Concat` onto those tensors, which a loop does in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rillet.formats.common.loops.induction import Irregular
from rillet.formats.onnx.registry import AnySequence, RaggedSequence, SplitSequence, Value, WireSequence
from rillet.graph import I64, Dim, dims, scope
from rillet.ops import Wire, arange, concatenate, from_sizes, full, measure, minimum, stack
from rillet.ops.bodies import cumulative_sum

T = TypeVar("T")

FEW_ITEMS = 32
"""Up to so many items, or trips that make them, each is better off with nodes and a shape of its own."""


def _of_rows(rows: Wire) -> RaggedSequence:
    return RaggedSequence(rows, arange(rows.shape[0])[:, None])


def cut(x: Wire, axis: int, lengths: Wire) -> RaggedSequence:
    """Into items of these lengths along `axis`."""
    return RaggedSequence(x.moveaxis(axis, 0), stack([cumulative_sum(lengths, 0) - lengths, lengths], 1), (axis,))


def _runs(sequence: AnySequence) -> list[RaggedSequence]:
    """Its items, in stretches that each have one form."""
    if isinstance(sequence, RaggedSequence):
        return [sequence]
    if isinstance(sequence, WireSequence):
        return [_of_rows(item[None]) for item in sequence.items]
    x, axis, size, parts = sequence.whole, sequence.axis, sequence.size, sequence.parts
    if size is None:
        middle = _of_rows(x.moveaxis(axis, 0))
    elif x.shape[axis] % size == 0:
        middle = _of_rows(x.reshape((*x.shape[:axis], parts, size, *x.shape[axis + 1 :])).moveaxis(axis, 0))
    else:
        middle = cut(x, axis, minimum(arange(parts) * -size + x.shape[axis], size))
    front, back = ([_of_rows(item[None]) for item in items] for items in (sequence.front, sequence.back))
    return [*front, middle, *back]


def _with_axes(run: RaggedSequence, axes: Sequence[int]) -> RaggedSequence:
    """The same items, ready to be joined to others that differ from them along `axes`."""
    if tuple(axes[: len(run.axes)]) != run.axes:
        raise Irregular
    for axis in axes[len(run.axes) :]:
        x, size = run.rows.moveaxis(1 + list(run.sizes).index(axis), 1), run.sizes[axis]
        columns = run.index[:, :1] * size, run.index[:, 1:], from_sizes(size).broadcast_to((run.parts, 1))
        index = concatenate([column for column in columns if column.shape[1] != 0], 1)
        run = RaggedSequence(x.reshape((x.shape[0] * size, *x.shape[2:])), index, (*run.axes, axis))
    return run


def _ragged_axes(runs: Sequence[RaggedSequence], changes: Callable[[Dim], bool]) -> tuple[int, ...]:
    """Those along which the items differ, or have a size that `changes`."""
    if len({(run.dtype, run.rank) for run in runs}) != 1:
        raise Irregular
    axes = dict.fromkeys(axis for run in sorted(runs, key=lambda run: -len(run.axes)) for axis in run.axes)
    others = (axis for axis in range(runs[0].rank) if axis not in axes)
    sizes = {axis: {run.sizes[axis] for run in runs} for axis in others}
    return *axes, *(axis for axis, seen in sizes.items() if len(seen) > 1 or any(map(changes, seen)))


def _shifted(index: Wire, rows: Dim) -> Wire:
    return index if rows == 0 else index + from_sizes([rows, *[0] * (dims.value_of(index.shape[1], {}) - 1)])


def _joined(runs: Sequence[RaggedSequence], axes: Sequence[int]) -> RaggedSequence:
    runs = [_with_axes(run, axes) for run in runs]
    runs = [run for run in runs if run.parts != 0] or runs[:1]
    starts = (dims.total(earlier.rows.shape[0] for earlier in runs[:i]) for i in range(len(runs)))
    rows, index = [run.rows for run in runs], list(map(_shifted, (run.index for run in runs), starts))
    return RaggedSequence(concatenate(rows, 0), concatenate(index, 0), tuple(axes))


def _plainest(run: RaggedSequence) -> SplitSequence | RaggedSequence:
    return run if run.axes else SplitSequence(run.rows)


def chained(*sequences: AnySequence) -> SplitSequence | RaggedSequence:
    """All their items in one sequence. Raises `Irregular` if there are none, or they differ in rank or dtype."""
    runs = [run for sequence in sequences for run in _runs(sequence)]
    return _plainest(_joined(runs, _ragged_axes(runs, lambda _: False)))


def between(sequence: SplitSequence | RaggedSequence, start: Dim, stop: Dim) -> SplitSequence | RaggedSequence:
    """Some of the items of a sequence that `chained` gave."""
    (run,) = _runs(sequence)
    if not run.axes:
        return SplitSequence(run.rows.narrow(0, start, stop - start))
    bounds = concatenate([run.index[:, 0], from_sizes([run.rows.shape[0]])], 0)
    first, end = (measure(bounds.take(from_sizes(position), 0), signed=False) for position in (start, stop))
    index = _shifted(run.index.narrow(0, start, stop - start), -first)
    return RaggedSequence(run.rows.narrow(0, first, end - first), index, run.axes)


class TryAgain(Exception):
    """A guess about a body has proved wrong, and has been corrected."""


class Packing:
    """How some values travel as tensors. Sizes that are bound after it is made count as differing among items.

    The form of each list is found by trial: `attempt` starts again whenever `pack` meets items that widen one.
    """

    def __init__(self) -> None:
        self._newest = int(scope.current_scope().fresh_name()[1:])
        self._forms: dict[int, RaggedSequence] = {}
        """For the position of each list that may have items, such a list with none."""
        self._lists: dict[int, WireSequence] = {}
        self._tensors: set[int] = set()

    def changes(self, dim: Dim) -> bool:
        numbers = (name[1:] for name in dims.symbols_of(dim) if name.startswith("#"))
        return any(not number.isdigit() or int(number) > self._newest for number in numbers)

    def attempt(self, build: Callable[[], T]) -> T:
        while True:  # each guess changes only a few times
            try:
                return build()
            except TryAgain:
                continue

    def _widen(self, position: int, sequence: AnySequence) -> None:
        """Make the form at this position hold the sequence too."""
        form = self._forms.get(position)
        self._lists[position] = WireSequence((), sequence.dtype)
        if runs := [*filter(None, [form]), *_runs(sequence)]:
            axes = _ragged_axes(runs, self.changes)
            if form is None or form.axes != axes:
                sizes = [size for axis, size in runs[0].sizes.items() if axis not in axes]
                rows, index = full((0, *sizes), 0, runs[0].dtype), full((0, 1 + len(axes)), 0, I64)
                self._forms[position] = RaggedSequence(rows, index, axes)

    def pack(self, values: Sequence[Value]) -> list[Wire]:
        forms = dict(self._forms)
        for i, value in enumerate(values):
            if isinstance(value, AnySequence):
                self._widen(i, value)
            elif isinstance(value, Wire):
                self._tensors.add(i)
        if self._tensors ^ self._lists.keys() != set(range(len(values))):  # an optional, or a value of both kinds
            raise Irregular
        if forms != self._forms:
            raise TryAgain
        wires = []
        for i, value in enumerate(values):
            if isinstance(value, Wire):
                wires.append(value)
            elif isinstance(value, AnySequence) and (form := self._forms.get(i)):
                whole = _joined([*_runs(value), form], form.axes)
                wires += [whole.rows, whole.index] if form.axes else [whole.rows]
        return wires

    def unpack(self, wires: Iterable[Wire]) -> list[Value]:
        source = iter(wires)

        def value(i: int) -> Value:
            if not (form := self._forms.get(i)):
                return self._lists.get(i) or next(source)
            return RaggedSequence(next(source), next(source), form.axes) if form.axes else SplitSequence(next(source))

        return [*map(value, range(len(self._tensors) + len(self._lists)))]
