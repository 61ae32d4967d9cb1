"""Gives a saved model back the symbols, guards and exact slices that ONNX has no way to state.

The metadata are never trusted: a claim either leaves every value as it is, or becomes a guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from rillet.formats.common.operands import integer, size, sizes
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.blocks import Block, Call
from rillet.formats.onnx.metadata import MAIN_GRAPH, Binding, Metadata
from rillet.formats.onnx.registry import importer
from rillet.graph import Dim, Guard, Shape, dims, scope
from rillet.ops import Wire, from_sizes, measure

_ACTION = "rillet.Action"


@dataclass(frozen=True)
class Solution:
    """An axis of one of some tensors has the length `factor * symbol + rest`."""

    symbol: str
    tensor: int
    axis: int
    factor: int
    rest: Dim
    """In terms of the symbols solved before."""


def solve(shapes: Sequence[Shape], wanted: Iterable[str]) -> Iterator[Solution]:
    """Where to read each of the `wanted` symbols, as far as the shapes tell."""
    unsolved = set(wanted)
    places = [(tensor, axis, dim) for tensor, shape in enumerate(shapes) for axis, dim in enumerate(shape)]
    places.sort(key=lambda place: dims.atom_of(place[2]) is None)
    while True:
        found = (
            Solution(atom.name, tensor, axis, factor, rest)
            for tensor, axis, dim in places
            for monomial, factor in dims.terms_of(dim)
            if len(monomial) == 1 and isinstance(atom := monomial[0], dims.Symbol) and atom.name in unsolved
            if unsolved.isdisjoint(dims.symbols_of(rest := dim - dims.symbol(atom.name, signed=atom.signed) * factor))
        )
        if (solution := next(found, None)) is None:
            return
        unsolved.remove(solution.symbol)
        yield solution


class SavedSizes:
    """For one build of a graph: what each of the file's symbols stands for in it."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._slices = frozenset(metadata.slices)
        self.values: dict[str, Dim] = {}

    def bind_inputs(self, inputs: Sequence[tuple[str, Shape, Shape]]) -> None:
        """From each input's name, its shape in the file and its shape now."""
        alike = [(name, saved, given) for name, saved, given in inputs if len(saved) == len(given)]
        shapes = [saved for _, saved, _ in alike]
        for found in solve(shapes, dims.symbols_of(*(dim for shape in shapes for dim in shape))):
            length = alike[found.tensor][2][found.axis]
            self.values[found.symbol] = (length - dims.substitute(found.rest, self.values)) // found.factor
        for name, saved, given in alike:
            for axis, (dim, length) in enumerate(zip(saved, given, strict=True)):
                if not isinstance(dim, int):
                    reason = f"the model was saved for a size of {dim} on axis {axis}"
                    _add_guard(Guard(dims.substitute(dim, self.values), length, True, name, reason))

    def restored(self, block: Block) -> Block:
        """The main graph. One that is cut keeps the guards on its sizes, since any node may rest on any guard."""
        return self._restored(block, self._metadata.guards.get(MAIN_GRAPH, []), self.values.keys())

    def substituted(self, guard: Guard) -> Guard:
        left, right = (dims.substitute(side, self.values) for side in (guard.left, guard.right))
        return replace(guard, left=left, right=right)

    def _restored(self, block: Block, guards: Sequence[Guard], outer: Set[str]) -> Block:
        """Each guard comes as early as its symbols allow, since later sizes are simplified by it."""
        bound, calls = set(outer), []

        def add_ready_guards() -> None:
            nonlocal guards
            if ready := [guard for guard in guards if guard.symbols <= bound]:
                action = {"action": partial(self._guard, ready)}
                calls.append(Call(ready[0].origin, "", _ACTION, 0, (), (), action, None))
                guards = [guard for guard in guards if not guard.symbols <= bound]

        add_ready_guards()
        for call in block.calls:
            made = "" if call.domain or call.function or len(call.outputs) != 1 else call.outputs[0]
            if call.operator == "Identity" and (bindings := self._metadata.bindings.get(made)):
                calls.append(replace(call, operator=_ACTION, attributes={"action": partial(self._bind, bindings)}))
                bound.update(binding.symbol for binding in bindings)
                add_ready_guards()
            elif call.operator == "Slice" and made in self._slices:
                calls.append(replace(call, operator=_ACTION, attributes={"action": _unclamped_slice}))
            elif (
                call.operator == "Reshape" and made and call.attributes == {"allowzero": 1} and self._metadata.bindings
            ):
                calls.append(replace(call, operator=_ACTION, attributes={"action": _stated_reshape}))
            else:
                bodies = {
                    label: self._restored(body, self._metadata.guards.get(body.outputs[0], []), bound)
                    for label, body in call.attributes.items()
                    if isinstance(body, Block) and body.outputs
                }
                calls.append(replace(call, attributes={**call.attributes, **bodies}) if bodies else call)
        return replace(block, calls=calls)

    def _guard(self, guards: Sequence[Guard]) -> list[Wire]:
        for guard in guards:
            _add_guard(self.substituted(guard))
        return []

    def _bind(self, bindings: Sequence[Binding], x: Wire) -> list[Wire]:
        for binding in bindings:
            if binding.axis is not None:
                self.values[binding.symbol] = x.shape[binding.axis]
            else:
                self.values[binding.symbol] = measure(x, signed=binding.signed)
                x = from_sizes(self.values[binding.symbol], x.dtype).reshape(x.shape)
        return [x]


@importer(_ACTION)
def _act(*inputs: Wire, action: Callable[..., list[Wire]]) -> list[Wire]:
    return action(*inputs)


def _add_guard(guard: Guard) -> None:
    slack = guard.left - guard.right
    if (slack != 0) if guard.exact else (dims.lower_bound(slack) < 0):
        scope.current_scope().add_guard(guard)


def _unclamped_slice(x: Wire, starts: Wire, ends: Wire, axes: Wire, steps: Wire) -> list[Wire]:
    axis, start, step = x.axis(integer(axes, "its axis")), size(starts, "its start"), integer(steps, "its step")
    if step < 1:
        raise malformed("its step is not positive, as it was when it was saved")
    count, reason = dims.ceil_divide(size(ends, "its end") - start, step), "the slice is outside its axis"
    scope.require(count, at_least=0, reason=reason)
    for room in (start, x.shape[axis] - 1 - start - (count - 1) * step):
        if not scope.proves(room, at_least=0):  # an empty slice may be anywhere
            scope.require(room * scope.smaller(count, 1), at_least=0, reason=reason)
    return [x.narrow(axis, start, count, step)]


def _stated_reshape(x: Wire, shape: Wire) -> list[Wire]:
    """A shape that small inputs decide stays symbolic, where the importer would ask for their values."""
    return [x.reshape(sizes(shape, "its shape"))]
