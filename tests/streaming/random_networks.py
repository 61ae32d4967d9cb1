"""Random ONNX networks, made only of blocks that can stream. Between blocks, a signal is [batch, channels, time]."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from random_attention import attention
from random_indexing import INDEXING
from random_lengths import LENGTHS
from random_loops import loop_over_time
from stream_harness import END

VOCABULARY = 7


@dataclass(frozen=True)
class Signal:
    name: str
    channels: int
    rate: Fraction
    """Frames for each step of T."""


@dataclass(frozen=True)
class Feed:
    shape: tuple
    """Without the time axis, which comes last."""
    rate: int | None
    is_tokens: bool = False


class Network:
    def __init__(self, seed, *, has_miss=False):
        """With `has_miss`, one block is a near miss: much like one that streams, though it cannot."""
        self._owes_miss = has_miss
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.feeds, self.blocks = [], [], {}, []
        self.batch = self.pick(1, 1, 2, "B")
        self.reach = Fraction(0)
        """More steps than any output loses or waits for."""
        self.signals = []
        x = self.streamed_input(self.pick(1, 1, 1, 2, 3))
        count = self.between(1, 5)
        while len(self.signals) < count or self._owes_miss:
            x = self.grow(x, BLOCKS)
            self.signals.append(x)
        ends = dict.fromkeys([x, *([self.pick(*self.signals)] if self.chance(0.3) else [])])
        self.outputs = {self.op("Identity", end.name): end.rate for end in ends}

    def model(self):
        def declared(name, feed):
            dtype = TensorProto.INT64 if feed.is_tokens else TensorProto.FLOAT
            return helper.make_tensor_value_info(name, dtype, [*feed.shape, *[f"{name}_frames"] * bool(feed.rate)])

        inputs = [declared(*item) for item in self.feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])

    @property
    def facts(self):
        streamed = {name: feed for name, feed in self.feeds.items() if feed.rate}
        return {name: ",".join([*map(str, feed.shape), f"{feed.rate}*T"]) for name, feed in streamed.items()}

    def clip(self, steps, batch):
        def array(feed):
            shape = [batch if dim == "B" else dim for dim in feed.shape] + ([feed.rate * steps] if feed.rate else [])
            return self.rng.integers(VOCABULARY, size=shape) if feed.is_tokens else self.noise(*shape)

        return {name: array(feed) for name, feed in self.feeds.items()}

    def cut(self, clip, start, stop):
        rates = {name: feed.rate for name, feed in self.feeds.items()}
        return {n: x[..., start * rates[n] : stop * rates[n]] if rates[n] else x for n, x in clip.items()}

    # Chance

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def missing(self):
        """Whether the block that asks is to be the near miss."""
        is_miss, self._owes_miss = self._owes_miss, False
        return is_miss

    def noise(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def weight(self, *shape, fan_in=1):
        """None is near zero, so that whatever an output reads shows in it."""
        sizes = self.rng.uniform(0.5, 1.3, shape) * self.rng.choice([-1, 1], shape)
        return (sizes / np.sqrt(fan_in)).astype(np.float32)

    def stride(self, x):
        return self.pick(*(s for s in (1, 1, 2, 2, 3) if (x.rate / s).denominator <= 12))

    def factor(self, x):
        return self.pick(*(s for s in (1, 2, 2, 3, 4) if (x.rate * s).numerator <= 12))

    # Nodes

    def op(self, kind, *operands, **attributes):
        name = f"{kind}{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def size(self, name, axis=2):
        return self.op("Gather", self.op("Shape", name), [axis])

    def positions(self, name, axis=2):
        return self.op("Range", 0, self.op("Squeeze", self.size(name, axis)), 1)

    def slice(self, name, start, stop, step=1, axis=2):
        start, stop = (bound if isinstance(bound, str) else [bound] for bound in (start, stop))
        return self.op("Slice", name, start, stop, [axis], [step])

    def transpose(self, name, *order):
        return self.op("Transpose", name, perm=order)

    def for_each_clip(self, value, x, axis=0):
        """`value`, repeated along its batch axis."""
        sizes = [self.size(x.name, 0) if i == axis else [n] for i, n in enumerate(value.shape)]
        return self.op("Expand", value, self.op("Concat", *sizes, axis=0))

    def input(self, *shape, rate=None, is_tokens=False):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = Feed(shape, rate, is_tokens)
        return name

    # Signals

    def grow(self, x, blocks):
        block = self.pick(*blocks)
        self.blocks.append(block.__name__)
        return block(self, x)

    def streamed_input(self, rate):
        channels = self.between(1, 4)
        if self.chance(0.85):
            return Signal(self.input(self.batch, channels, rate=rate), channels, Fraction(rate))
        rows = self.op("Gather", self.noise(VOCABULARY, channels), self.input(self.batch, rate=rate, is_tokens=True))
        return Signal(self.transpose(rows, 0, 2, 1), channels, Fraction(rate))

    def after(self, x, name, *, frames=0, channels=None, scale=1):
        """The signal that a block makes of `x`, looking at most `frames` of it away."""
        self.reach += frames / x.rate
        return Signal(name, channels or x.channels, x.rate * scale)

    def whole_groups(self, x, size):
        """Cut or padded to a multiple of `size` frames."""
        length = self.size(x.name)
        if self.chance():
            name = self.slice(x.name, 0, self.op("Mul", self.op("Div", length, [size]), [size]))
        else:
            missing = self.op("Mod", self.op("Sub", [size], self.op("Mod", length, [size])), [size])
            name = self.op("Pad", x.name, self.op("Concat", [0] * 5, missing, axis=0))
        return self.after(x, name, frames=size)

    def at_rate(self, x, rate):
        up, down = (rate / x.rate).as_integer_ratio()
        if up > 1:
            x = self.after(x, self.op("Resize", x.name, "", [1.0, 1.0, up]), scale=up)
        if down > 1:
            name = self.op("AveragePool", x.name, kernel_shape=[down], strides=[down])
            x = self.after(x, name, frames=down, scale=Fraction(1, down))
        return x

    def join(self, a, b):
        """Both at the rate of `a`, and cut to the shorter."""
        b = self.at_rate(b, a.rate)
        length = self.op("Min", self.size(a.name), self.size(b.name))
        left, right = (self.slice(x.name, 0, length) for x in (a, b))
        if a.channels == b.channels or self.chance():
            mixed = self.op("Conv", right, self.weight(a.channels, b.channels, 1, fan_in=b.channels))
            return replace(a, name=self.op(self.pick("Add", "Sub"), left, mixed))
        return Signal(self.op("Concat", left, right, axis=1), a.channels + b.channels, a.rate)


def _sliding(net, x, *, is_pool=False):
    """The signal, and the attributes of a window over it. onnxruntime wants a pool's padding under its size."""
    size, stride, dilation = net.between(1 + is_pool, 5), net.stride(x), net.pick(1, 1, 2, 3, 7)
    net.reach += size * dilation / x.rate
    if net.chance(0.25) and size >= stride:
        # Otherwise the padding in front may depend on the clip's length.
        mode = net.pick("SAME_UPPER", "SAME_LOWER")
        is_fixed = len({(size - last + (mode == "SAME_LOWER")) // 2 for last in range(1, stride + 1)}) == 1
        x = x if is_fixed else net.whole_groups(x, stride)
        return x, {"kernel_shape": [size], "strides": [stride], "auto_pad": mode}
    most = size - 1 if is_pool else (size - 1) * dilation + 2
    dilation = dilation if not is_pool or dilation < 3 else 1
    pads = [net.pick(0, most, net.between(0, most)) for _ in range(2)]
    return x, {"kernel_shape": [size], "strides": [stride], "dilations": [dilation], "pads": pads}


def _with_height(net, x, attributes, apply, filters):
    """A 1-D window, or a 2-D one with time on either axis. `apply(name, channels, attributes)` adds the node."""
    if net.chance(0.7):
        return apply(x.name, x.channels, attributes), filters
    order = net.pick((0, 1, 2, 3), (0, 1, 3, 2))
    direction = 1 if order[2] == 2 else -1
    rows = net.op("Mul", net.op("Unsqueeze", x.name, [2]), net.weight(x.channels, 3, 1))
    across = {"kernel_shape": 3, "strides": 1, "dilations": 1, "output_padding": 0}
    both = {key: [across[key], *value][::direction] if key in across else value for key, value in attributes.items()}
    if "pads" in both:
        both["pads"] = [pad for side in both["pads"] for pad in [1, side][::direction]]
    y = net.transpose(apply(net.transpose(rows, *order), x.channels, both), *order)
    return net.op("ReduceSum", y, [2], keepdims=0), filters


def convolution(net, x):
    x, attributes = _sliding(net, x)
    groups = net.pick(1, 1, x.channels)
    filters = groups * net.between(1, 4 if groups == 1 else 1)

    def apply(name, channels, attributes):
        shape = (channels // groups, *attributes["kernel_shape"])
        weights = net.weight(filters, *shape, fan_in=np.prod(shape))
        return net.op("Conv", name, weights, net.noise(filters), group=groups, **attributes)

    name, channels = _with_height(net, x, attributes, apply, filters)
    return net.after(x, name, channels=channels, scale=Fraction(1, attributes["strides"][0]))


def pool(net, x):
    x, attributes = _sliding(net, x, is_pool=True)
    kind, extra = net.pick("MaxPool", "AveragePool"), {}
    if "pads" in attributes:
        extra["ceil_mode"] = net.between(0, 1)
    if kind == "AveragePool":
        extra["count_include_pad"] = net.between(0, 1)
    name, _ = _with_height(net, x, attributes, lambda name, _, given: net.op(kind, name, **given, **extra), None)
    return net.after(x, name, scale=Fraction(1, attributes["strides"][0]))


def transposed_convolution(net, x):
    stride, size, dilation = net.factor(x), net.between(1, 6), net.pick(1, 1, 1, 2, 3)
    groups = net.pick(1, 1, x.channels)
    filters, span = groups * net.between(1, 3 if groups == 1 else 1), (size - 1) * dilation + 1
    attributes = {"kernel_shape": [size], "strides": [stride]}
    if net.chance(0.15) and size >= stride:
        attributes["auto_pad"] = net.pick("SAME_UPPER", "SAME_LOWER")
    else:
        pads = [net.between(0, span - 1), net.between(0, span - 1)]
        attributes |= {"dilations": [dilation], "pads": pads, "output_padding": [net.between(0, stride - 1)]}

    def apply(name, channels, attributes):
        weights = net.weight(channels, filters // groups, *attributes["kernel_shape"], fan_in=channels * size)
        return net.op("ConvTranspose", name, weights, net.noise(filters), group=groups, **attributes)

    name, channels = _with_height(net, x, attributes, apply, filters)
    return net.after(x, name, frames=span, channels=channels, scale=stride)


def resize(net, x):
    scale = Fraction(net.factor(x), net.pick(1, 1, 2) if x.rate.denominator <= 6 else 1)
    attributes = {
        "mode": net.pick("nearest", "linear"),
        "coordinate_transformation_mode": net.pick("half_pixel", "asymmetric", "pytorch_half_pixel"),
    }
    if attributes["mode"] == "nearest" and scale.numerator != 3:  # where ties hang on float32 rounding
        attributes["nearest_mode"] = net.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    elif attributes["mode"] == "nearest":
        attributes |= {"nearest_mode": "round_prefer_floor", "coordinate_transformation_mode": "asymmetric"}
    if scale.denominator == 1 and net.chance(0.3):
        sizes = net.op("Mul", net.op("Shape", x.name), [1, 1, scale.numerator])
        return net.after(x, net.op("Resize", x.name, "", "", sizes, **attributes), frames=2, scale=scale)
    return net.after(x, net.op("Resize", x.name, "", [1.0, 1.0, float(scale)], **attributes), frames=4, scale=scale)


def _padded(net, x, before, after):
    mode = net.pick("constant", "edge", "reflect")
    value = [net.pick(0.0, 0.7)] if mode == "constant" else []
    name = net.op("Pad", x.name, [0, 0, before, 0, 0, after], *value, mode=mode)
    return net.after(x, name, frames=max(before, after) + 1)


def padding(net, x):
    return _padded(net, x, net.between(0, 5), net.between(0, 5))


def valid_convolutions(net, x):
    """One long pad serves them all."""
    windows = [(net.between(2, 3), net.pick(1, 1, 2, 5)) for _ in range(net.between(1, 3))]
    total = sum((size - 1) * dilation for size, dilation in windows)
    before = net.pick(total, total // 2)
    x = _padded(net, x, before, total - before)
    for size, dilation in windows:
        weights = net.weight(x.channels, x.channels, size, fan_in=x.channels * size)
        name = net.op(
            "LeakyRelu", net.op("Conv", x.name, weights, net.noise(x.channels), dilations=[dilation]), alpha=0.5
        )
        x = net.after(x, name, frames=size * dilation)
    return x


def slicing(net, x):
    start, dropped, step = net.between(0, 4), net.between(0, 3), net.stride(x)
    name = net.slice(x.name, start, -dropped or END, step)
    return net.after(x, name, frames=start + dropped + step, scale=Fraction(1, step))


def concatenation(net, x):
    def piece(is_in_front):
        count, kind = net.between(1, 4), net.pick("constant", "input", "run", "mirrored", "repeated")
        is_head = is_in_front or net.chance(0.2)
        match kind:
            case "constant":
                return net.for_each_clip(net.noise(1, x.channels, count), x)
            case "input":
                return net.input(net.batch, x.channels, count)
            case "run":
                return net.slice(x.name, 0, count) if is_head else net.slice(x.name, -count, END)
            case "mirrored":
                return net.slice(x.name, count, 0, -1) if is_head else net.slice(x.name, -2, -2 - count, -1)
        edge = net.slice(x.name, 0, 1) if is_head else net.slice(x.name, -1, END)
        return net.op("Concat", *[edge] * count, axis=2) if net.chance(0.3) else _repeated(net, edge, count)

    front, back = net.pick((1, 0), (0, 1), (1, 1), (2, 0))
    pieces = [*(piece(True) for _ in range(front)), x.name, *(piece(False) for _ in range(back))]
    return net.after(x, net.op("Concat", *pieces, axis=2), frames=6)


def _repeated(net, frame, count):
    return net.op(net.pick("Expand", "Tile"), frame, [1, 1, count])


def merging(net, x):
    """Channels become time, as in a pixel shuffle."""
    factor, channels = net.factor(x), net.between(1, 2)
    wide = net.op("MatMul", net.transpose(x.name, 0, 2, 1), net.weight(x.channels, channels * factor, fan_in=2))
    name = net.transpose(net.op("Reshape", wide, [0, -1, channels]), 0, 2, 1)
    return net.after(x, name, channels=channels, scale=factor)


def splitting(net, x):
    """Frames are stacked, or mixed within their groups."""
    size = net.stride(x)
    x = net.whole_groups(x, size)
    if net.chance() and x.channels <= 4:
        stacked = net.op("Reshape", net.transpose(x.name, 0, 2, 1), [0, -1, size * x.channels])
        return net.after(x, net.transpose(stacked, 0, 2, 1), channels=size * x.channels, scale=Fraction(1, size))
    mixed = net.op("MatMul", net.op("Reshape", x.name, [0, 0, -1, size]), net.weight(size, size, fan_in=size))
    return net.after(x, net.op("Reshape", mixed, [0, 0, -1]))


def folding(net, x):
    """Time joins the batch, for a layer that runs across the channels."""
    order = net.pick((0, 2, 1), (2, 0, 1))
    frames = net.transpose(x.name, *order)
    rows = net.op("Reshape", frames, [-1, 1, x.channels])
    if net.chance():
        rows = net.op("Conv", rows, net.weight(1, 1, 3), pads=[1, 1])
    else:
        rows = net.op("RNN", net.transpose(rows, 2, 0, 1), net.weight(1, 1, 1), net.weight(1, 1, 1), hidden_size=1)
        rows = net.transpose(rows, 2, 1, 3, 0)
    restored = net.op("Reshape", rows, net.op("Shape", frames))
    return net.after(x, net.transpose(restored, *np.argsort(order).tolist()))


def spectrogram(net, x):
    size, hop = net.pick(4, 6, 8), net.stride(x)
    mono = net.after(x, net.op("ReduceMean", x.name, [1]), channels=1)
    mono = _padded(net, mono, size // 2, size // 2) if net.chance() else mono
    bins = net.op("STFT", net.transpose(mono.name, 0, 2, 1), hop, np.abs(net.weight(size)), size)
    features = net.op("MatMul", net.op("Reshape", bins, [0, 0, size + 2]), net.weight(size + 2, 2, fan_in=size * 4))
    return net.after(x, net.transpose(features, 0, 2, 1), frames=size, channels=2, scale=Fraction(1, hop))


def recurrence(net, x):
    kind, gates, states = net.pick(("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2))
    width = net.between(1, 3)

    def initial():
        if net.chance(0.2):
            return net.input(1, net.batch, width)
        return net.for_each_clip(net.noise(1, 1, width), x, 1) if net.chance(0.8) else ""

    weights = [net.weight(1, gates * width, n, fan_in=4 * n) for n in (x.channels, width)]
    operands = [*weights, net.noise(1, 2 * gates * width) / 4, "", *(initial() for _ in range(states))]
    extra = {"linear_before_reset": net.between(0, 1)} if kind == "GRU" else {}
    y = net.op(kind, net.transpose(x.name, 2, 0, 1), *operands, hidden_size=width, **extra)
    return net.after(x, net.transpose(net.op("Squeeze", y, [1]), 1, 2, 0), channels=width)


def running_sum(net, x):
    sums = net.op("CumSum", x.name, 2, exclusive=int(net.chance(0.3)))
    counts = net.op("Cast", net.op("Add", net.positions(x.name), 1), to=TensorProto.FLOAT)
    return net.after(
        x, net.op("Add", net.op("Div", sums, counts), x.name) if net.chance() else net.op("Mul", sums, 0.1)
    )


def position_code(net, x):
    angles = net.op("Mul", net.op("Cast", net.positions(x.name), to=TensorProto.FLOAT), net.weight(x.channels, 1) / 4)
    return net.after(x, net.op("Add", x.name, net.op("Sin", angles)))


def activation(net, x):
    return net.after(x, net.op(net.pick("Softsign", "Elu", "Sin", "Neg"), x.name))


def conditioning(net, x):
    return net.after(x, net.op("Add", x.name, net.input(net.batch, x.channels, 1)))


def second_input(net, x):
    return net.join(x, net.streamed_input(net.between(1, 3)))


def skip_connection(net, x):
    branch = x
    for _ in range(net.between(1, 2)):
        branch = net.grow(branch, LAYERS)
    return net.join(*net.pick((x, branch), (branch, x)))


LAYERS = (
    convolution, convolution, pool, transposed_convolution, resize, padding, valid_convolutions, slicing, concatenation,
    merging, splitting, folding, spectrogram, recurrence, running_sum, position_code, attention, attention, activation,
    conditioning, *INDEXING, *LENGTHS, loop_over_time,
)  # fmt: skip
BLOCKS = (*LAYERS, second_input, skip_connection, skip_connection)
