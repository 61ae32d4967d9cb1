"""What ONNX's operators imply of their inputs, for inputs with no shape.

Rules are stated only where they reach backwards. Forwards, an operator's outputs follow from its translation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from rillet.formats.common.solver import Facts, Solver
from rillet.formats.common.supplied import SUPPLIED, lacks_rules, state_supplied_rules
from rillet.formats.onnx.blocks import Block, Call
from rillet.formats.onnx.translation import Frame, translate
from rillet.graph import PartialFact, scope

_KEEP_SHAPE = (
    "Abs Cast Ceil Clip Cos Dropout Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LayerNormalization "
    "LeakyRelu Log LogSoftmax Neg Not Reciprocal Relu Selu Sigmoid Sin Softmax Softplus Sqrt Tanh"
)


def implied_inputs(
    block: Block, inputs: Mapping[str, PartialFact], outputs_declared: Mapping[str, PartialFact]
) -> dict[str, PartialFact]:
    solver = Solver()
    solver.declare({**inputs, **{name: PartialFact(x.dtype, x.shape) for name, x in block.constants.items()}})
    solver.declare(outputs_declared)
    for name, array in block.constants.items():
        solver.equal(Facts(name).value, array)
    for call in block.calls:
        has_bodies = any(isinstance(value, Block) for value in call.attributes.values())
        if has_bodies or _is_opaque(call) or not inputs.keys().isdisjoint(call.outputs):
            continue
        with scope.origin(call.name), suppress(LookupError, ValueError, TypeError):  # translation says what is wrong
            outputs = [Facts(name, None if name else (call.name, slot)) for slot, name in enumerate(call.outputs)]
            alone = Block(tuple(call.reads), call.outputs, [call], {}, frozenset())
            solver.follow(list(map(Facts, call.reads)), outputs.__getitem__, partial(translate, alone, Frame()))
            if call.operator == SUPPLIED:
                state_supplied_rules(
                    solver, [Facts(name) if name else None for name in call.inputs], outputs, call.attributes
                )
            elif not (call.domain or call.function):
                _state_rules(solver, call, [Facts(name) for name in call.inputs], outputs[0])
    return solver.completed(inputs)


def _is_opaque(call: Call) -> bool:
    return lacks_rules(call.attributes) or any(_is_opaque(inner) for block in call.blocks for inner in block.calls)


def _state_rules(solver: Solver, call: Call, inputs: Sequence[Facts], y: Facts) -> None:
    attributes = call.attributes

    def with_axes(then: Callable[[list[int]], None]) -> None:
        if "axes" in attributes:
            then(attributes["axes"])
        else:
            solver.given([inputs[1].value], lambda axes: then(axes.ravel().tolist()) if axes.size else None)

    match call.operator, inputs:
        case operator, [x, *_] if operator in _KEEP_SHAPE.split():
            solver.same_shape(x, y)
        case (("Add" | "Sub" | "Mul" | "Div" | "Pow"), [a, b]) if "axis" not in attributes:
            solver.broadcast(a, b, y)
        case "Transpose", [x]:
            solver.permuted(x, y, attributes["perm"])
        case "Unsqueeze", [x, *_]:
            with_axes(partial(solver.inserted, x, y))
        case "Squeeze", [x, *_]:
            with_axes(partial(solver.inserted, y, x))
        case (("Pad" | "Slice" | "Resize" | "Tile"), [x, *_]):
            solver.equal(x.rank, y.rank)
        case "Gemm", [a, b, *_]:
            solver.multiplied(a, b, y, bool(attributes.get("transA")), bool(attributes.get("transB")))
        case "MatMul", [a, b]:
            solver.given([b.rank], partial(_multiplied_by, solver, a, b, y))
        case "Conv", [x, weights, *_]:
            solver.equal(x.rank, y.rank, weights.rank)
            solver.given([weights[1]], lambda depth: solver.equal(x[1], depth * attributes.get("group", 1)))
        case "ConvTranspose", [x, weights, *_]:
            solver.equal(x.rank, y.rank, weights.rank)
            solver.equal(x[1], weights[0])
        case (("MaxPool" | "AveragePool" | "LpPool"), [x]):
            solver.same_channels(x, y, 1, len(attributes["kernel_shape"]) + 2)
        case (("BatchNormalization" | "InstanceNormalization"), [x, *_]):
            solver.same_shape(x, y)
        case (("RNN" | "GRU" | "LSTM"), [x, weights, *_]):
            solver.equal(x.rank, 3)
            solver.equal(x[2], weights[2])


def _multiplied_by(solver: Solver, a: Facts, b: Facts, product: Facts, rank: int) -> None:
    if rank == 2:
        solver.equal(a.rank, product.rank)
        solver.same_dim(a, -1, b, 0)
