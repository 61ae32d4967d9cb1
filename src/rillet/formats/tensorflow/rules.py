"""What TensorFlow's operators imply of their inputs, for placeholders with no shape.

Rules are stated only where they reach backwards. Forwards, an operator's outputs follow from its translation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from rillet.formats.common.solver import Facts, Solver
from rillet.formats.common.supplied import SUPPLIED, lacks_rules, state_supplied_rules
from rillet.formats.common.tf_dialect.building import Declaration
from rillet.formats.tensorflow.calls import READ, Function, Tensor
from rillet.formats.tensorflow.translation import translate_call
from rillet.graph import PartialFact, scope

Rule: TypeAlias = Callable[[Solver, Sequence[Facts], Facts, Mapping[str, Any]], object]
"""Takes the inputs, the first output and the attributes."""

_RULES: dict[str, Rule] = {}


def implied_inputs(
    function: Function, inputs: Mapping[str, PartialFact], variables: Iterable[Declaration]
) -> dict[str, PartialFact]:
    solver, stated = Solver(), {**inputs, **{x.name: PartialFact(x.initial.dtype, x.initial.shape) for x in variables}}
    _state_function(solver, function, solver.declare(stated), ())
    return solver.completed(inputs)


def _state_function(
    solver: Solver, function: Function, arguments: Sequence[Facts], within: tuple[str, ...]
) -> list[Facts]:
    """Branches are left out: what one of them needs binds only the runs that take it."""
    given = dict(zip(function.parameters, arguments, strict=False))

    def facts(tensor: Tensor | None) -> Facts:
        return given[tensor] if tensor in given else Facts(str(tensor), within)

    for call in function.calls:
        inputs, inner = list(map(facts, call.inputs)), (*within, call.name)
        outputs = partial(_output, call.name, within)
        with scope.origin(call.name), suppress(LookupError, ValueError, TypeError):  # translation says what is wrong
            if isinstance(called := call.attributes.get("f"), Function):
                for slot, result in enumerate(_state_function(solver, called, inputs, inner)):
                    _same(solver, result, outputs(slot))
            elif isinstance(body := call.attributes.get("body"), Function):
                _state_loop(solver, body, inputs, list(map(outputs, range(len(inputs)))), inner)
            elif not (lacks_rules(call.attributes) or any(isinstance(x, Function) for x in call.attributes.values())):
                solver.follow(inputs, outputs, partial(translate_call, call))
                if call.operator == SUPPLIED:
                    results = list(map(outputs, range(call.attributes[READ].outputs)))
                    state_supplied_rules(
                        solver, inputs, results, {n: x for n, x in call.attributes.items() if n != READ}
                    )
                elif rule := _RULES.get(call.operator):
                    rule(solver, inputs, outputs(0), call.attributes)
    return list(map(facts, function.results))


def _output(name: str, within: tuple[str, ...], slot: int) -> Facts:
    return Facts(str(Tensor(name, slot)), within)


def _same(solver: Solver, a: Facts, b: Facts) -> None:
    solver.equal(a.dtype, b.dtype)
    solver.equal(a.value, b.value)
    solver.same_shape(a, b)


def _state_loop(
    solver: Solver, body: Function, inputs: Sequence[Facts], outputs: Sequence[Facts], within: tuple[str, ...]
) -> None:
    """The first trip sees the inputs' shapes. Only their ranks hold all round the cycle."""
    first = [Facts(x.name, (within, position)) for position, x in enumerate(inputs)]
    for position, result in enumerate(_state_function(solver, body, first, within)):
        if body.passes_on(position):
            _same(solver, inputs[position], first[position])
            _same(solver, inputs[position], outputs[position])
        else:
            solver.same_shape(inputs[position], first[position])
            solver.equal(result.rank, inputs[position].rank, outputs[position].rank)
            solver.equal(result.dtype, first[position].dtype, inputs[position].dtype, outputs[position].dtype)


def rule(operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators.split(), function))
        return function

    return register


rule("Identity ReadVariableOp StopGradient")(lambda s, xs, y, a: _same(s, xs[0], y))
rule(
    "Abs Cast Ceil CheckNumerics Cos Elu Erf Exp Floor LeakyRelu Log Log1p LogSoftmax LogicalNot LRN Neg Reciprocal "
    "Relu Relu6 ReverseV2 Round Rsqrt Selu Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Square Tanh ZerosLike "
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars"
)(lambda s, xs, y, a: s.same_shape(xs[0], y))
rule("Add AddV2 Sub Mul RealDiv Div Pow Maximum Minimum SquaredDifference")(
    lambda s, xs, y, a: s.broadcast(xs[0], xs[1], y)
)
rule("ExpandDims")(lambda s, xs, y, a: s.given([xs[1].value], lambda axis: s.inserted(xs[0], y, axis.ravel().tolist())))
rule("Squeeze")(lambda s, xs, y, a: s.inserted(y, xs[0], a["squeeze_dims"]) if a.get("squeeze_dims") else None)
rule("Unpack")(lambda s, xs, y, a: s.inserted(y, xs[0], [a.get("axis", 0)]))
rule("Transpose")(
    lambda s, xs, y, a: s.given([xs[1].value], lambda order: s.permuted(xs[0], y, order.ravel().tolist()))
)
rule("ConcatV2")(lambda s, xs, y, a: s.given([xs[-1].value], lambda axis: s.joined(xs[:-1], y, int(axis.flat[0]))))
rule("Pad PadV2 MirrorPad Slice Tile")(lambda s, xs, y, a: s.equal(xs[0].rank, y.rank, xs[1][0]))
rule("SpaceToBatchND BatchToSpaceND")(lambda s, xs, y, a: s.equal(xs[0].rank, y.rank))
rule("MaxPool AvgPool MaxPool3D AvgPool3D")(
    lambda s, xs, y, a: s.same_channels(xs[0], y, _channels(a), len(a["ksize"]))
)
rule("ResizeBilinear ResizeBicubic ResizeNearestNeighbor")(lambda s, xs, y, a: s.same_channels(xs[0], y, -1, 4))
rule("AudioSpectrogram")(lambda s, xs, y, a: s.equal(xs[0].rank, 2))
rule("Mfcc")(lambda s, xs, y, a: s.equal(xs[0].rank, 3))


def _channels(attributes: Mapping[str, Any]) -> int:
    return 1 if attributes.get("data_format") in ("NCHW", "NCDHW") else -1


@rule("BiasAdd FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _per_channel(solver: Solver, inputs: Sequence[Facts], y: Facts, attributes: Mapping[str, Any]) -> None:
    solver.same_shape(inputs[0], y)
    solver.equal(inputs[1].rank, 1)
    solver.same_dim(inputs[0], _channels(attributes), inputs[1], 0)


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def _convolution(solver: Solver, inputs: Sequence[Facts], y: Facts, attributes: Mapping[str, Any]) -> None:
    """An input may be deeper than its filters, which makes groups. So this is only a last resort."""
    x, weights = inputs
    solver.equal(x.rank, weights.rank, y.rank, len(attributes["strides"]))
    solver.dim(x, _channels(attributes), lambda own: solver.dim(weights, -2, lambda depth: solver.guess(own, depth)))


@rule("Pack")
def _pack(solver: Solver, inputs: Sequence[Facts], y: Facts, attributes: Mapping[str, Any]) -> None:
    for x in inputs:
        solver.inserted(x, y, [attributes.get("axis", 0)])


@rule("MatMul")
def _matrix_product(solver: Solver, inputs: Sequence[Facts], y: Facts, attributes: Mapping[str, Any]) -> None:
    solver.multiplied(
        inputs[0], inputs[1], y, attributes.get("transpose_a", False), attributes.get("transpose_b", False)
    )
