"""Whether the user's operators read only what their `axes` say, and go step by step as they go at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from rillet.graph import Array, Fact, Graph, Node, Op, Reads, Rules, Scope, Wire, is_float, scope
from rillet.graph.graph import is_outside
from rillet.graph.traits import checked_axes
from rillet.ops import emit_all, known
from rillet.ops.outside import Stepping, Wrapper, for_inputs, initial_state_of

_MOST_POSITIONS = 16  # of an output axis: its two ends, and some at random


def check_reads(graph: Graph, arrays: Sequence[Array], tolerance: float) -> None:
    """Run the graph in NumPy, and try each of the user's operators on the inputs that it first gets."""
    rules = Rules()

    @rules(Op)
    def watch(node: Node[Any]) -> Sequence[Wire] | None:
        op = node.op
        if op.is_wrapper or op.binds or not (is_outside(op) or "opaque" in op.families):
            return None
        return emit_all(_Watched(op, node.origin, tolerance, []), *node.inputs)

    if (watched := rules.apply(graph)) is not graph:
        watched.evaluate(arrays)


@dataclass(frozen=True)
class _Watched(Wrapper):
    origin: str
    tolerance: float
    trials: list[_Trial]

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        return self.inner.facts(inputs)

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        results = list(map(np.asarray, self.inner.eval(inputs)))
        if not self.trials:
            self.trials.append(trial := _Trial(self.inner, inputs, results, self.tolerance))
            with Scope(), scope.origin(self.origin):
                trial.check()
        return results


class _Trial:
    def __init__(self, op: Op, inputs: Sequence[Array], results: Sequence[Array], tolerance: float) -> None:
        self._op, self._inputs, self._results, self._tolerance = op, inputs, results, tolerance
        self._random = np.random.default_rng(0)

    def check(self) -> None:
        axes = checked_axes(self._op.name, self._op.axes(_facts(self._inputs)), _facts(self._results))
        claims = [(slot, axis, reads) for slot, own in enumerate(axes) for axis, reads in enumerate(own) if reads]
        for read in (read for _, _, reads in claims for read in reads):
            if not (0 <= read.input < len(self._inputs) and 0 <= read.axis < self._inputs[read.input].ndim):
                raise AssertionError(f"{self._op.name}: its axes name axis {read.axis} of input {read.input}")
        again = self._run(self._inputs) if claims else None
        if again is None or not all(map(self._agree, again, self._results)):  # a random one shows nothing
            return
        for slot, axis, reads in claims:
            self._check_others_are_unread(slot, axis, reads)
            self._check_parts(slot, axis, reads)
            if slot == 0 and all(read == Reads(read.input, read.axis, prefix=True) for read in reads):
                self._check_steps(reads, axes)

    def _run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """None if the operator does not take these inputs, which nothing says that it must."""
        try:
            op = for_inputs(self._op, _facts(inputs))
            declared, results = op.facts(_facts(inputs)), list(map(np.asarray, op.eval([x.copy() for x in inputs])))
        except Exception:
            return None
        return results if list(declared) == _facts(results) else None

    def _agree(self, actual: Array, expected: Array) -> bool:
        if actual.shape != expected.shape or not is_float(expected.dtype):
            return np.array_equal(actual, expected)
        actual, expected = actual.astype(float), expected.astype(float)
        sizes = np.abs(expected[np.isfinite(expected)])
        typical = sizes.mean() if sizes.size else 0
        return np.allclose(actual, expected, self._tolerance, self._tolerance * typical, equal_nan=True)

    def _positions(self, count: int) -> list[int]:
        ends = {0, 1, count - 2, count - 1}
        return sorted({*self._random.permutation(count)[:_MOST_POSITIONS].tolist(), *ends}.intersection(range(count)))

    def _check_others_are_unread(self, slot: int, axis: int, reads: Sequence[Reads]) -> None:
        result = self._results[slot]
        for index, along in dict.fromkeys((read.input, read.axis) for read in reads):
            x, own = self._inputs[index], [read for read in reads if (read.input, read.axis) == (index, along)]
            for position in self._positions(result.shape[axis] if x.size else 0):
                is_read = np.isin(np.arange(x.shape[along]), [i for read in own for i in _read_at(read, position)])
                is_read = np.expand_dims(is_read, [other for other in range(x.ndim) if other != along])
                for other in self._others_than(x):
                    changed = [*self._inputs[:index], np.where(is_read, x, other), *self._inputs[index + 1 :]]
                    found = self._run(changed)
                    if found and not self._agree(found[slot].take(position, axis), result.take(position, axis)):
                        raise AssertionError(
                            f"{self._op.name}: position {position} on axis {axis} of output {slot} reads more of "
                            f"axis {along} of input {index} than its axes say"
                        )

    def _others_than(self, x: Array) -> Iterator[Array]:
        """Mostly from its own range, since the operator may need that. Extremes move a median or a maximum."""
        yield self._random.permutation(x.ravel()).reshape(x.shape)
        yield from (np.full_like(x, extreme) for extreme in (x.min(), x.max()))
        if is_float(x.dtype):
            yield (x * self._random.uniform(0.5, 1, x.shape)).astype(x.dtype)

    def _check_parts(self, slot: int, axis: int, reads: Sequence[Reads]) -> None:
        """A stream gives it only a part of the axis, so it must not mind where it is or how long the axis is."""
        result, period = self._results[slot], math.lcm(*(read.stride.denominator for read in reads))
        for front, back in [(0, period)] + [(period, 0)] * (not any(read.prefix for read in reads)):
            parts, kept = list(self._inputs), {}
            for index, along, stride in {(read.input, read.axis, read.stride) for read in reads}:
                start, end = kept[index, along] = int(front * stride), parts[index].shape[along] - int(back * stride)
                parts[index] = parts[index].take(np.arange(start, end), along)
            if (found := self._run(parts)) is None:
                continue
            for position in range(front, min(found[slot].shape[axis] + front, result.shape[axis])):
                spans = ((_read_at(read, position), *kept[read.input, read.axis]) for read in reads)
                is_inside = all((not front or min(at) >= a) and (not back or max(at) < b) for at, a, b in spans if at)
                if is_inside and not self._agree(found[slot].take(position - front, axis), result.take(position, axis)):
                    raise AssertionError(
                        f"{self._op.name}: position {position} on axis {axis} of output {slot} changes when that axis "
                        f"is cut at its {'front' if front else 'end'}, though its axes say that it reads nothing there"
                    )

    def _check_steps(self, reads: Sequence[Reads], axes: Any) -> None:
        if (initial := initial_state_of(self._op, _facts(self._inputs))) is None:
            return
        state = [np.zeros(known(x.shape), x.dtype) if isinstance(x, Fact) else x for x in initial]
        along = {read.input: read.axis for read in reads}
        length = self._inputs[reads[0].input].shape[reads[0].axis]
        for start, end in pairwise(sorted({min(cut, length) for cut in (0, 1, 3, length // 2, length)})):
            frames = np.arange(start, end)
            parts = [x.take(frames, along[i]) if i in along else x for i, x in enumerate(self._inputs)]
            found = Stepping(for_inputs(self._op, _facts(parts)), len(state)).eval([*state, *parts])
            found = list(map(np.asarray, found))
            if _facts(found[len(self._results) :]) != _facts(state):
                raise AssertionError(f"{self._op.name}: its step changes the dtypes or shapes of its state")
            state = found[len(self._results) :]
            for slot, (y, whole) in enumerate(zip(found, self._results, strict=False)):
                for axis in (axis for axis, own in enumerate(axes[slot]) if list(own) == list(reads)):
                    if not self._agree(y, whole.take(frames, axis)):
                        raise AssertionError(
                            f"{self._op.name}: its step over positions {start} to {end - 1} of output {slot} "
                            "gives other values than it does for the whole"
                        )


def _facts(arrays: Sequence[Array]) -> list[Fact]:
    return [Fact(x.dtype, x.shape) for x in arrays]


def _read_at(read: Reads, position: int) -> list[int]:
    size, offset = known([read.size, read.offset])
    taps = [math.floor(position * read.stride) + offset + j * read.dilation for j in range(size)]
    return [*range(max(taps, default=0)), *taps] if read.prefix else taps
