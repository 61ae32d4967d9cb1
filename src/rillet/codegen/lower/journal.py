"""An undo log for the states that a call updates in place.

Before each such Scatter, the call saves the indices and the elements at them. If it fails, or its caller changes its
mind, a call of no pulses writes them back.
"""

from __future__ import annotations

from rillet.codegen.ir.buffers import Order, View
from rillet.codegen.ir.nests import KernelBuilder, LoopNest
from rillet.codegen.ir.steps import Assign, Bind, Repeat, Return, Step
from rillet.graph import Fact, Shape, dims
from rillet.target.abi import PULSES, WRITTEN


class Journal:
    def __init__(self) -> None:
        self.views: list[View] = []
        self._restorers: list[LoopNest] = []

    def record(self, place: View, axis: int, indices: View, shape: Shape, order: Order, origin: str) -> list[Step]:
        """Steps that save the elements of `place` which updates of this shape are about to replace."""
        saved_indices, saved = View.temporary(indices.fact), View.temporary(Fact(place.dtype, shape), order)
        noting, saving = KernelBuilder(indices.shape, (), [origin]), KernelBuilder(shape, (), [origin])
        noting.store(saved_indices, noting.read(indices))
        saving.store(saved, saving.look_up(place, axis, saving.read(saved_indices), origin))
        restoring = KernelBuilder(shape, [axis], [origin])
        restoring.scatter(place, axis, restoring.read(saved_indices), restoring.read(saved), None)
        self.views += saved_indices, saved
        self._restorers.append(restoring.finish(order))
        return [noting.finish(order), saving.finish(order), Assign(WRITTEN, len(self._restorers))]

    def opening(self, given: frozenset[str]) -> list[Step]:
        """The first steps of a call. Sizes that are not `given` are in the frame, where the last call left them."""
        if not self._restorers:
            return []
        views = (view for nest in self._restorers for view in nest.views)
        used = dims.symbols_of(*(dim for view in views for dim in (*view.strides, *view.shape)))
        used |= dims.symbols_of(*(s.subscript.length for nest in self._restorers for s in nest.stores if s.subscript))
        undoing: list[Step] = [Bind(tuple(sorted(used - given)), None, ())]
        for i, nest in reversed(list(enumerate(self._restorers))):
            undoing.append(Repeat(f"#undo{i}", dims.minimum(dims.ramp(dims.symbol(WRITTEN) - i), 1), [nest]))
        return [Repeat("#undo", dims.ramp(1 - dims.symbol(PULSES)), [*undoing, Return()]), Assign(WRITTEN, 0)]
