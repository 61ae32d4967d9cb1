"""An operator, a mini-op and a rewrite from outside the package, with every hook that they have."""

from dataclasses import dataclass

import numpy as np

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


@rillet.op("acme::RmsNorm")  # so that `load(ops=)` and `check_op` can take it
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


def main():
    x = np.random.default_rng(0).standard_normal((20, 16), np.float32)
    rillet.check_op(rms_norm, x, gain=2.0)
    print("largest error in parts:", np.abs(in_parts(RmsNorm(), x, 3) - rms_norm(x)).max())
    journal = extend.Journal()
    model = extend.rewrite(rillet.trace(network, {"x": "T,16,f32"}), rules, journal)
    print(*journal.entries, sep="\n")
    stream = model.pulse("T", 4).compile().stream()
    print("largest error when streamed:", np.abs(stream.push({"x": x})["y"] - network(x)["y"]).max())


if __name__ == "__main__":
    main()
