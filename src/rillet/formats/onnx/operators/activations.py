"""Activation functions. The others that the standard spells well come from its function bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from rillet.formats.common.operators.pointwise import rounded_once
from rillet.formats.common.refusals import choose
from rillet.formats.onnx.operators.arithmetic import unary
from rillet.formats.onnx.registry import importer
from rillet.graph import Op, dims, is_float
from rillet.ops import Elementwise, Reduce, Wire, log, softmax, tanh, where
from rillet.ops import elementwise as mini
from rillet.ops.layers import activations
from rillet.ops.layers.indexing import arg_extreme, positions_along
from rillet.ops.layers.pointwise import softplus, widened

unary("Softplus", rounded_once(softplus))
unary("Mish", rounded_once(lambda x: x * tanh(softplus(x))))

importer("Relu")(activations.relu)
importer("LeakyRelu")(activations.leaky_relu)
importer("ThresholdedRelu")(activations.thresholded_relu)
importer("Elu")(activations.elu)
importer("Selu")(activations.selu)
importer("Celu")(activations.celu)
importer("HardSigmoid")(activations.hard_sigmoid)
importer("HardSwish")(activations.hard_swish)
importer("Softsign")(activations.softsign)


@importer("Gelu")
def gelu(x: Wire, *, approximate: str = "none") -> Wire:
    return activations.gelu(x, approximate=choose("approximate", approximate, {"none": False, "tanh": True}))


@importer("PRelu")
def parametric_relu(x: Wire, slope: Wire, *, opset: int) -> Wire:
    if opset < 7 and slope.rank == 1 and x.rank > 2:  # one slope for each channel
        slope = slope.unsqueeze(range(1, x.rank - 1))
    return where(x < 0, x * slope, x)


def _operands(x: Wire, op: Op) -> Sequence[Wire]:
    """Those of `op`, if it makes `x`."""
    node = _uncast(x).producer
    return node.inputs if node.op == op else ()


def _uncast(x: Wire) -> Wire:
    """From before a change of precision."""
    is_cast = x.producer.op == Elementwise(mini.CAST, x.dtype) and is_float(x.dtype)
    return x.producer.inputs[0] if is_cast and is_float(x.producer.inputs[0].dtype) else x


@importer("Log")
def logarithm(x: Wire) -> Wire:
    """A log-softmax that is spelled out is as accurate as the operator."""
    total = _uncast(x).producer
    if isinstance(total.op, Reduce) and total.op.combiner == "add":
        for shifted in _operands(total.inputs[0], Elementwise(mini.EXP)):
            match _operands(shifted, Elementwise(mini.SUB)):
                case [values, peak] if [*map(_uncast, _operands(peak, Reduce("max", total.op.over)))] == [
                    _uncast(values)
                ]:
                    return activations.log_of_total(widened(shifted), total.op.over).astype(x.dtype)
    return log(x)


def hardmax(x: Wire, axis: int) -> Wire:
    return arg_extreme(x, "max", axis).equal(positions_along(x.axis(axis), x.shape)).astype(x.dtype)


def along_axis(function: Callable[[Wire, int], Wire], x: Wire, *, axis: int = -1) -> Wire:
    return function(x, axis)


def from_axis_on(function: Callable[[Wire, int], Wire], x: Wire, *, axis: int = 1) -> Wire:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = x.axis(axis)
    return function(x.reshape((*x.shape[:axis], dims.product(x.shape[axis:]))), axis).reshape(x.shape)


for name, normalise in {"Softmax": softmax, "LogSoftmax": activations.log_softmax, "Hardmax": hardmax}.items():
    importer(name)(partial(from_axis_on, normalise))
    importer(name, since=13)(partial(along_axis, normalise))
