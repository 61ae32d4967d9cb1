"""Seeded random models of mixed operators: compiled results against NumPy on the graph as it was imported."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_harness import ints, noise, typed

import rillet
from rillet.graph import dims

LENGTHS = (6, 7, 19)


class Model:
    """Each `step_` method adds nodes that read `x`, or gives None if it does not suit.

    Every step is continuous, so that rounding cannot make a result jump.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.shape = self.pick([[2, 4, "T"], [1, "T", 8], [1, 4, "T", 6], [2, 6, 4, 5], ["T", 3, 4]])
        self.nodes, self.weights, self.shapes = [], [], {}
        self.learn("x")
        steps = self.random.sample([getattr(self, name) for name in dir(self) if name.startswith("step_")], 7)
        while len(self.shapes) < 10 and steps:
            x = list(self.shapes)[-1] if self.random.random() < 0.8 else self.pick(list(self.shapes))
            shape, step = self.shapes[x], self.pick(steps)
            made = step(x, shape, self.random.randrange(len(shape)))
            if not (made and self.learn(made)) and self.random.random() < 0.2:
                steps.remove(step)
        self.proto = self.with_outputs({list(self.shapes)[-1], self.pick(list(self.shapes))})

    def with_outputs(self, names):
        fed = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)
        outputs = [onnx.ValueInfoProto(name=name) for name in sorted(names)]
        graph = helper.make_graph(self.nodes, "random", [fed], outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)])

    def learn(self, name):
        """Keep a tensor if it is of a handy size, and exists at every length."""
        try:
            graph = typed(self.with_outputs([name]))
        except rillet.ShapeError:
            return False
        (wire,), sizes = graph.outputs, [{"T": length} for length in LENGTHS]
        fits = all(0 < dims.value_of(wire.size, s) < 6000 and all(g.holds(s) for g in graph.guards) for s in sizes)
        if fits := fits and 2 <= wire.rank <= 5:
            self.shapes[name] = wire.shape
        return fits

    def node(self, operator, *inputs, **attributes):
        names = []
        for x in inputs:
            if not isinstance(x, str):
                self.weights.append(numpy_helper.from_array(np.asarray(x), f"w{len(self.weights)}"))
            names.append(x if isinstance(x, str) else self.weights[-1].name)
        self.nodes.append(helper.make_node(operator, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def noise(self, *shape):
        return noise(*shape, seed=self.random.randrange(1000)) * np.float32(0.5)

    def step_activation(self, x, shape, axis):
        return self.node(self.pick(["Relu", "Tanh", "Sigmoid", "Gelu", "HardSwish", "Elu", "Abs", "Erf", "Swish"]), x)

    def step_constant_operand(self, x, shape, axis):
        operand = self.noise(*(d if isinstance(d, int) and self.random.random() < 0.4 else 1 for d in shape))
        return self.node(self.pick(["Add", "Sub", "Mul", "Max", "PRelu"]), x, operand)

    def step_join(self, x, shape, axis):
        other = self.pick([name for name, known in self.shapes.items() if known == shape])
        return self.pick([self.node("Add", x, other), self.node("Concat", x, other, axis=axis)])

    def step_transpose(self, x, shape, axis):
        return self.node("Transpose", x, perm=self.random.sample(range(len(shape)), len(shape)))

    def step_reshape(self, x, shape, axis):
        target = self.node("Concat", self.node("Shape", x, end=axis), ints(-1, self.pick([1, 2])), axis=0)
        return self.node("Reshape", x, target)

    def step_slice(self, x, shape, axis):
        start, end, step = self.pick([(1, 99, 1), (0, -1, 2), (-1, -99, -1), (-3, 99, 1)])
        return self.node("Slice", x, *map(ints, (start, end, axis, step)))

    def step_pad(self, x, shape, axis):
        mode = self.pick(["constant", "edge", "reflect", "wrap"])
        return self.node("Pad", x, ints(self.pick([0, 2]), 1), "", ints(axis), mode=mode)

    def step_gather(self, x, shape, axis):
        return (
            None if shape[axis] == 1 else self.node("Gather", x, self.pick([ints(0, -1, 0), np.int64(-1)]), axis=axis)
        )

    def step_scatter(self, x, shape, axis):
        first = self.node("Slice", x, ints(0), ints(1), ints(axis))
        indices = self.node("Expand", ints(-1), self.node("Shape", first))
        return self.node("ScatterElements", x, indices, first, axis=axis, reduction=self.pick(["none", "add", "max"]))

    def step_reduce(self, x, shape, axis):
        reduced = self.node(self.pick(["ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp"]), x, ints(axis))
        return self.pick([reduced, self.node("Sub", x, reduced)])

    def step_normalize(self, x, shape, axis):
        if self.random.random() < 0.5:
            return self.node(self.pick(["Softmax", "LogSoftmax"]), x, axis=axis)
        return self.node(
            self.pick(["LayerNormalization", "RMSNormalization"]), x, self.noise(1), axis=axis, epsilon=0.5
        )

    def step_cumulative(self, x, shape, axis):
        return self.node("CumSum", self.node("Tanh", x), np.int64(axis), reverse=self.pick([0, 1]))

    def step_top(self, x, shape, axis):
        return self.node("TopK", x, ints(self.pick([1, 2, 3])), axis=axis, largest=self.pick([0, 1]))

    def step_product(self, x, shape, axis):
        if isinstance(shape[-1], int):
            return self.node("MatMul", x, self.noise(shape[-1], self.pick([1, 4, 17])))
        return None

    def step_convolve(self, x, shape, axis):
        if len(shape) < 3 or not isinstance(channels := shape[1], int):
            return None
        rank, group = len(shape) - 2, self.pick([1, channels])
        weights = self.noise(channels, channels // group, *(self.pick([1, 2, 3]) for _ in range(rank)))
        options = {"strides": [self.pick([1, 2])] * rank, "pads": [self.pick([0, 1])] * 2 * rank, "group": group}
        return self.node(self.pick(["Conv", "Conv", "ConvTranspose"]), x, weights, self.noise(channels), **options)

    def step_pool(self, x, shape, axis):
        if (rank := len(shape) - 2) < 1:
            return None
        options = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank, "strides": [self.pick([1, 2])] * rank}
        return self.node(self.pick(["MaxPool", "AveragePool"]), x, ceil_mode=self.pick([0, 1]), **options)

    def step_resize(self, x, shape, axis):
        scale = np.array([self.pick([2, 1.5, 0.5])], np.float32)
        return self.node("Resize", x, "", scale, axes=[axis], mode=self.pick(["nearest", "linear", "cubic"]))

    def step_attend(self, x, shape, axis):
        x = self.node("Tanh", x)
        return self.node("Attention", x, x, x, is_causal=self.pick([0, 1])) if len(shape) == 4 else None

    def step_recur(self, x, shape, axis):
        if len(shape) != 3 or not isinstance(shape[2], int):
            return None
        operator, gates = self.pick([("GRU", 3), ("LSTM", 4)])
        weights = self.noise(1, gates * 4, shape[2]), self.noise(1, gates * 4, 4)
        return self.node(operator, x, *weights, hidden_size=4, direction=self.pick(["forward", "reverse"]))


@pytest.mark.parametrize("seed", range(30))
def test_compiled_models_agree_with_their_graphs_before_declutter(seed):
    model = Model(seed)
    imported, program = typed(model.proto), rillet.load(model.proto).compile()
    for length in LENGTHS:
        x = noise(*(length if dim == "T" else dim for dim in model.shape), seed=seed)
        for result, expected in zip(program.run({"x": x}).values(), imported.evaluate([x]), strict=True):
            np.testing.assert_allclose(result, expected, 0, 1e-4 * np.abs(expected).max(initial=1), strict=True)
    assert not program.host_ops
