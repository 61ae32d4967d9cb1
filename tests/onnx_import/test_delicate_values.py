"""Random networks on the inputs that upset an engine: silence, masks, large means and a NaN.

Each element is compared with the graph as it was imported, evaluated in float64. Its tolerance is its own: how far
that element moves when every inexact step is off by a few float32 ulps. So an exact result, such as silence or a count,
must come out exact, however loud its neighbours are.
"""

import os
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_harness import typed

import rillet
from rillet.graph.facts import F32
from rillet.graph.graph import evaluate_node
from rillet.ops import Einsum, Elementwise, Reduce
from rillet.ops import elementwise as mini

CHANNELS = 32
ULP = 2.0**-23
GRAPHS = 45 * int(os.environ.get("RILLET_EXAMPLES", "1"))


class Network:
    """Layers on `[1, CHANNELS, T]`. Each `layer_` keeps that shape, and each `ending_` magnifies small errors."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        x = "x"
        for kind in [*["layer_"] * self.random.randint(1, 4), "ending_"]:
            x = getattr(self, self.random.choice([name for name in dir(self) if name.startswith(kind)]))(x)
        declared = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, CHANNELS, "T"])
        graph = helper.make_graph(self.nodes, "random", [declared], [onnx.ValueInfoProto(name=x)], self.constants)
        self.model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])

    def node(self, operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value, F32), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def one_of(self, *numbers):
        """The same for all channels, or for each its own."""
        return self.numbers.choice(numbers, self.random.choice([(), (CHANNELS, 1)]))

    def layer_trained(self, x):
        taps = self.random.choice([1, 3, 5])
        weights = self.numbers.normal(size=(CHANNELS, CHANNELS, taps)) / 8
        return self.node("Conv", x, abs(weights) if self.random.random() < 0.5 else weights, pads=[taps - 1, 0])

    def layer_designed(self, x):
        taps = self.random.choice([[1, 1, 1], [1, 0, -1], [1, -2, 1], [-1, 0, 0]])
        return self.node("Conv", x, np.tile(taps, (CHANNELS, 1, 1)), pads=[2, 0], group=CHANNELS)

    def layer_scale(self, x):
        return self.node(self.random.choice(["Mul", "Div"]), x, self.one_of(3, 0.1, 49, 255, -7))

    def layer_bias(self, x):
        return self.node(self.random.choice(["Add", "Sub"]), x, self.one_of(1, 3, 0, 1000))

    def layer_centre(self, x):
        """It takes 1 to exactly 0."""
        scale = np.float32(self.one_of(0.1, 0.3, 1.7, 49))
        return self.node("Mul", self.node("Sub", self.node("Mul", x, scale), scale), self.one_of(0.7, 3, 11))

    def layer_rectify(self, x):
        return self.node(self.random.choice(["Relu", "Abs", "LeakyRelu"]), x)

    def ending_none(self, x):
        return x

    def ending_logarithm(self, x):
        shifted = self.node("Add", x, self.one_of(1, 0, 3))
        return self.node("Log", self.node("Add", shifted, self.one_of(1e-8, 1e-12, 1e-38, 1e-45)))

    def ending_root(self, x):
        return self.node("Sqrt", x)

    def ending_comparison(self, x):
        test = self.node(self.random.choice(["Equal", "Greater", "Less"]), x, self.one_of(0, 1, 3))
        return self.node("Cast", test, to=onnx.TensorProto.FLOAT)

    def ending_unit_norm(self, x):
        return self.node("Div", x, self.node("Max", self.node("ReduceL2", x, axes=[1]), self.one_of(1e-12, 1e-38)))

    def ending_instance_norm(self, x):
        return self.node("InstanceNormalization", x, np.ones(CHANNELS), np.zeros(CHANNELS))


def delicate_feeds(numbers):
    def noise(length=96):
        return numbers.normal(size=(1, CHANNELS, length))

    burst, lone_nan = np.zeros((1, CHANNELS, 96)), noise()
    burst[..., 41:50] = 1000 * noise(9)
    lone_nan[0, 3, 50] = np.nan
    mask = np.repeat(noise(12) > 0, 8, axis=2)
    flat = np.where(np.arange(20_000) < 100, noise(20_000), 0.9)
    feeds = {"zeros": 0 * burst, "burst": burst, "mask": mask, "pixels": 255 * mask, "nan": lone_nan, "flat": flat}
    return {name: x.astype(F32) for name, x in (feeds | {"large mean": 1000 + noise()}).items()}


def in_float64(graph, x, jitter=None):
    """With `jitter`, each result that float32 cannot hold is off by as much as the terms behind it allow."""
    values, sizes = {graph.inputs[0]: x.astype(float)}, {"T": x.shape[2]}
    for node in graph.nodes:
        if node.outputs[0] in values:
            continue
        inputs = [values[wire] for wire in node.inputs]
        (y,) = evaluate_node(node, inputs, sizes)
        y = y.astype(float) if y.dtype == F32 else y
        if jitter and y.dtype == float and isinstance(node.op, Einsum | Reduce | Elementwise):
            is_sum = not isinstance(node.op, Elementwise)
            terms = evaluate_node(node, [*map(abs, inputs)], sizes)[0] if is_sum else abs(y)
            is_exact = terms.astype(F32) == terms
            if is_sum or node.op.function not in (mini.ADD, mini.SUB, mini.MAX, mini.WHERE, mini.ABS, mini.CAST):
                is_exact &= np.frexp(terms)[0] * 2**16 % 1 == 0
            y = np.where(is_exact, y, y + terms * ULP * (4 if is_sum else 1) * jitter(y.shape))
        values[node.output] = y
    return values[graph.outputs[0]]


def agrees(got, want, tolerance):
    return (got == want) | (np.isnan(got) & np.isnan(want)) | (abs(got - want) <= tolerance)


@pytest.mark.parametrize("seed", range(GRAPHS))
@np.errstate(all="ignore")
def test_each_element_is_as_accurate_as_its_own_terms_allow(seed):
    network = Network(seed)
    graph, program, numbers = typed(network.model), rillet.load(network.model).compile(), network.numbers
    for name, x in delicate_feeds(numbers).items():
        if name == "flat" and network.nodes[-1].op_type != "InstanceNormalization":
            continue
        want = in_float64(graph, x)
        (got,) = program.run({"x": x}).values()
        # Where float32 decides a step otherwise than float64, the file's own arithmetic has the last word.
        (plain,) = graph.evaluate([x])
        is_right = agrees(got, plain, 8 * ULP * abs(plain))
        for jitter in np.ones, lambda shape: -np.ones(shape), *[lambda shape: numbers.choice([-1, 1], shape)] * 4:
            if not is_right.all():
                other = in_float64(graph, x, jitter)
                gap = np.nan_to_num(abs(other - want), nan=np.inf, posinf=np.inf)
                spread = np.where(agrees(other, want, 0), 0, gap)
                is_right |= agrees(got, want, 8 * spread + 8 * ULP * abs(want)) | np.isinf(spread)
        assert is_right.all(), f"{name}: {got[~is_right][:3]} for {want[~is_right][:3]}, {(~is_right).sum()} in all"
