"""Operators, mini-ops and rewrites from outside the package, with every hook that they have."""

from dataclasses import dataclass, replace

import numpy as np
import onnx.parser
from numpy.lib.stride_tricks import sliding_window_view

import rillet
from rillet import extend
from rillet.extend import Cost, Elementwise, MiniOp, Op, Reads, Rules, Validation

SOFTSIGN = MiniOp(
    "softsign",
    numpy=lambda x: x / (1 + np.abs(x)),
    cost=Cost(adds=1, compares=1, divides=1),
    kinds="f",
    formula=lambda x: x / (abs(x) + 1),
    derivative=lambda y, x: [(1 - abs(y)) * (1 - abs(y))],
    exact=False,
)


def halve_twice_at_once(node):
    inner = node.inputs[0].producer
    return inner.inputs[0].astype(node.output.dtype) / 4 if inner.op == node.op else None


HALVE = MiniOp(
    "halve",
    numpy=lambda x: np.ldexp(x, -1),
    cost=Cost(muls=1),
    kinds="fiub",
    formula=lambda x: np.multiply(x, 0.5),  # NumPy's ufuncs take wires
    operating_dtype=lambda dtype: np.result_type(dtype, np.float32),
    result_dtype=np.float32,
    prefix="acme.",
    declutter=halve_twice_at_once,
    integer_form=lambda x: replace(x, scale=x.scale / 2),  # when quantized, the integers stay as they are
)


@dataclass(frozen=True)
class RmsNorm(Op):
    """Scales the last axis to a root mean square of `gain`."""

    gain: float = 1.0
    eps: float = 1e-6

    families = ("norm",)
    is_canonic = True

    @property
    def name(self):
        return "acme::RmsNorm"

    @property
    def info(self):
        return f"gain={self.gain}"

    @property
    def validation(self):
        return Validation.ROUNDING

    def facts(self, inputs):
        (x,) = inputs
        if x.dtype.kind != "f" or not x.shape:
            raise extend.refuse(f"RmsNorm takes floats with at least one axis, not [{x}]")
        extend.require(x.shape[-1], at_least=1, reason="an empty axis has no mean")
        return [x]

    def eval(self, inputs):
        (x,) = inputs
        return [x * self.gain / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.eps)]

    def axes(self, inputs):
        """Each position of a leading axis reads only itself. The last axis reads everything."""
        return [[*([Reads(0, axis)] for axis in range(len(inputs[0].shape) - 1)), []]]

    def cost(self, inputs):
        return Cost(adds=1, muls=2) * inputs[0].size + Cost.moving(*inputs) * 2

    def declutter(self, node):
        """A gain of zero leaves nothing to normalise."""
        (x,) = node.inputs
        return x * 0 if self.gain == 0 else None

    def expand(self, node):
        """In core operators, which fuse, stream, compile and save. Without this, `eval` runs on the host."""
        (x,) = node.inputs
        return x * (self.gain * self._scale(x))

    def backward(self, node, grads):
        (x,), (grad,) = node.inputs, grads
        unit = x * self._scale(x)
        return [(grad - unit * (grad * unit).mean(-1, keepdims=True)) * (self.gain * self._scale(x))]

    def _scale(self, x):
        return 1 / extend.sqrt((x * x).mean(-1, keepdims=True) + self.eps)


@dataclass(frozen=True)
class Residual(Op):
    """x + body(x): an operator with a graph inside, into which rewrites descend."""

    body: extend.Graph

    @property
    def nested_graphs(self):
        return {"body": self.body}

    def facts(self, inputs):
        return inputs

    def eval(self, inputs):
        return [inputs[0] + self.body.evaluate(inputs)[0]]

    def expand(self, node):
        return node.inputs[0] + self.body.replay(node.inputs)[0]

    def backward(self, node, grads):
        return extend.pull_back([self.expand(node)], grads, node.inputs)


@dataclass(frozen=True)
class Dense(Op):
    """Its cost, gradient, estimate and quantization all follow from `expand`."""

    is_sensitive: bool = False

    def facts(self, inputs):
        x, weights = inputs
        return [rillet.Fact(x.dtype, (x.shape[0], weights.shape[1]))]

    def eval(self, inputs):
        return [inputs[0] @ inputs[1]]

    def expand(self, node):
        return extend.matmul(*node.inputs)

    def quantize(self, node):
        """A sensitive layer stays whole, and so in float."""
        return None if self.is_sensitive else self.expand(node)


@dataclass(frozen=True)
class SwapBytes(Op):
    """Big-endian 16-bit samples as this machine's, by the C library's `swab(from, to, bytes)`."""

    def facts(self, inputs):
        if inputs[0].dtype != np.int16:
            raise extend.refuse(f"SwapBytes takes int16, not [{inputs[0]}]")
        return inputs

    def eval(self, inputs):
        return [inputs[0].byteswap()]

    def axes(self, inputs):
        return [[[Reads(0, axis)] for axis in range(inputs[0].rank)]]

    def native(self, inputs):
        return extend.CFunction("swab", [2 * inputs[0].size])


@dataclass(frozen=True)
class PeakHold(Op):
    """The largest sample so far. It reads the whole past, which a state of one number sums up."""

    def facts(self, inputs):
        return inputs

    def eval(self, inputs):
        return [np.maximum.accumulate(inputs[0])]

    def axes(self, inputs):
        return [[[Reads(0, 0, prefix=True)]]]

    def initial_state(self, inputs):
        return [np.array(-np.inf, inputs[0].dtype)]

    def step(self, state, inputs):
        peaks = np.maximum(state[0], self.eval(inputs)[0])
        return [peaks[-1]], [peaks]


@rillet.op("acme::Despike", facts=lambda x: x, axes=lambda x, *, reach: [[Reads(0, 0, 2 * reach + 1, offset=-reach)]])
def despike(x, *, reach=2):
    """Opaque, and so it runs in Python. It streams over the window that it declares."""
    return np.nanmedian(sliding_window_view(np.pad(x, reach, constant_values=np.nan), 2 * reach + 1), -1)


@rillet.op("acme::Levels", facts=lambda x: rillet.Fact(x.dtype, (None,)))
def levels(x):
    """The data decide the size of its result."""
    return np.unique(x)


rules = Rules()


@rules(Elementwise)
def fold_factor_into_gain(node):
    """RmsNorm(x) * number is one RmsNorm."""
    if node.op.name != "mul":
        return None
    for y, factor in (node.inputs, node.inputs[::-1]):
        norm = y.producer
        if isinstance(norm.op, RmsNorm) and factor.value is not None and factor.size == 1 and extend.has_one_reader(y):
            return extend.emit(RmsNorm(norm.op.gain * factor.value.item(), norm.op.eps), *norm.inputs)
    return None


@rules(Elementwise)
def recognise_residual(node):
    """x + softsign(x) becomes a `Residual`."""
    x, y = node.inputs if node.op.name == "add" else (None, None)
    if y and y.producer.op == Elementwise(SOFTSIGN) and y.producer.inputs == (x,):
        body, _ = extend.closure(lambda inputs: [SOFTSIGN(*inputs)], [x.fact])
        return extend.emit(Residual(body), x)
    return None


@rillet.op("acme::RmsNorm", shape_rules=lambda solver, inputs, outputs: solver.same_shape(inputs[0], outputs[0]))
def rms_norm(x, *, gain=1.0):
    return extend.apply(RmsNorm(gain), x)


def network(x):
    y = extend.apply(RmsNorm(), x) * 3
    return {"y": y + extend.apply(SOFTSIGN, y)}


def in_parts(op, x, pieces):
    """Run an operator as parallel parts, which is how `estimate` spreads one that has no `expand` over a chip."""
    operation = extend.Operation(op, [rillet.Fact(x.dtype, x.shape)])
    y, core = np.empty(operation.shape, x.dtype), rillet.Platform.load("raspberry-pi-5").elements["core"]
    for part in operation.partition(pieces):
        print(f"{part.inputs[0].shape} at {part.inputs[0].offsets}: {part.flops} FLOPs, {part.ticks(core)} ticks")
        (y[part.outputs[0].slices],) = part.eval([x])
    return y


def rewrite_and_stream(x):
    rillet.check_op(rms_norm, x, gain=2.0)
    print("largest error in parts:", np.abs(in_parts(RmsNorm(), x, 3) - rms_norm(x)).max())
    journal = extend.Journal()
    model = extend.rewrite(rillet.trace(network, {"x": "T,16,f32"}), rules, journal)
    print(*journal.entries, sep="\n")
    stream = model.pulse("T", 4).compile().stream()
    print("largest error when streamed:", np.abs(stream.push({"x": x})["y"] - network(x)["y"]).max())
    print("operators:", *(node.op.name for node in model.graph.walk()))


def load_a_file():
    text = """<ir_version: 8, opset_import: ["": 18, "acme": 1]>
        norm (float[] x) => (float[20, 16] y) { y = acme.RmsNorm<gain = 2.0>(x) }"""
    model = rillet.load(onnx.parser.parse_model(text), ops=[rms_norm])
    print("the input that follows from the output:", model.inputs["x"])


def follow_an_expansion(x):
    weights = np.random.default_rng(1).standard_normal((16, 16), np.float32)
    rillet.check_op(Dense(), x, weights)

    def layers(x):
        hidden = extend.apply(HALVE, extend.apply(Dense(), x, weights))
        return {"y": extend.apply(Dense(is_sensitive=True), hidden, weights.T)}

    model = rillet.trace(layers, {"x": "T,16"})
    print("flops:", model.cost().flops)
    print(model.quantize([{"x": x}]).quantization)


def meter(samples):
    return {"peak": extend.apply(PeakHold(), despike(extend.apply(HALVE, extend.apply(SwapBytes(), samples))))}


def stream_on_the_host():
    samples = np.random.default_rng(2).integers(-1000, 1000, 100).astype(">i2").view(np.int16)
    program = rillet.trace(meter, {"samples": "T,i16"}).pulse("T", 8).compile()
    stream = program.stream()
    peaks = np.concatenate([stream.push({"samples": samples})["peak"], stream.flush()["peak"]])
    np.testing.assert_array_equal(peaks, meter(samples)["peak"])
    print("in Python:", *program.host_ops)
    print("levels of the meter:", rillet.trace(levels, {"x": "T"})(peaks)["output"])


def main():
    x = np.random.default_rng(0).standard_normal((20, 16), np.float32)
    rewrite_and_stream(x)
    load_a_file()
    follow_an_expansion(x)
    stream_on_the_host()


if __name__ == "__main__":
    main()
