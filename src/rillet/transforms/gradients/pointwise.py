"""The chain rule on the slopes that mini-ops declare."""

from __future__ import annotations

import numpy as np

from rillet.graph import BOOL, Node
from rillet.ops import Elementwise, Wire, where
from rillet.ops.elementwise import Slope
from rillet.ops.layers.formulas import spelled_out
from rillet.ops.layers.pointwise import is_nan
from rillet.transforms.gradients.backward import pull_back
from rillet.transforms.gradients.table import Flow, Gradients, gradient, no_gradient


@gradient(Elementwise)
def elementwise(node: Node[Elementwise], flow: Flow) -> Gradients:
    function, derivative = node.op.function, node.op.function.derivative
    if derivative is None:
        if function.formula is None:
            raise no_gradient(node, f"{function.name} has no gradient", "Give the mini-op a derivative")
        return pull_back([spelled_out(node)], flow.grads, node.inputs)

    def for_operand(index: int) -> Wire | None:
        is_broadcast = node.inputs[index].shape != node.output.shape
        wires = [flow.recall(wire, for_sum=is_broadcast) for wire in (node.output, *node.inputs)]
        careful = function.has_poles or flow.is_selected
        if function.operating_dtype is None and function.result_dtype is None:
            return _chained(flow.grad, derivative(*wires)[index], careful=careful)
        dtype = function.operates_in(node.inputs[index].dtype)
        slopes = derivative(*(wire.astype(dtype) for wire in wires))
        return _chained(flow.grad.astype(dtype), slopes[index], careful=careful)

    return [for_operand(index) if wanted else None for index, wanted in enumerate(flow.wanted)]


def _chained(grad: Wire, slope: Slope, *, careful: bool) -> Wire | None:
    """If `careful`, a gradient of zero stays zero even where the slope is infinite or undefined."""
    if not isinstance(slope, Wire):
        return None if slope == 0 else grad if slope == 1 else -grad if slope == -1 else grad * slope
    if slope.dtype == BOOL:
        return where(slope, grad, 0)
    product = grad * slope
    if not careful or (slope.value is not None and np.isfinite(slope.value).all()):
        return product
    # Only a NaN is replaced, so the product keeps its own derivative where `grad` is zero.
    return where(grad.equal(0) & is_nan(product), 0, product)
