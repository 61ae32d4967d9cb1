"""Families of small ONNX graphs for the sweep. A seed draws their fixed sizes, and the rest stay symbolic."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rillet.graph import Array

Random = np.random.Generator
SYMBOLS = {"B": (1, 4), "T": (8, 500), "H": (7, 80), "W": (7, 80), "N": (300, 60_000), "F": (1400, 1500)}
"""The least and the most that each may be."""


@dataclass(frozen=True)
class Fed:
    """An input. Integers run from 0 up to `below`, and floats are normal."""

    shape: tuple[int | str, ...]
    dtype: str = "f4"
    below: int = 0

    def drawn(self, random: Random, sizes: Mapping[str, int]) -> Array:
        shape = [sizes[size] if isinstance(size, str) else size for size in self.shape]
        values = random.integers(self.below, size=shape) if self.below else random.standard_normal(shape)
        return values.astype(self.dtype)


class Block:
    """Nodes in ONNX's text syntax, with semicolons between them. Tensors whose names start with y are the outputs."""

    def __init__(self, title: str, nodes: str, **tensors: Fed | Array | list[int] | int) -> None:
        self.title, self._nodes = title, nodes
        self.inputs = {name: x for name, x in tensors.items() if isinstance(x, Fed)}
        self._constants = {name: np.asarray(x) for name, x in tensors.items() if not isinstance(x, Fed)}

    def model(self) -> onnx.ModelProto:
        nodes = [onnx.parser.parse_node(text) for text in self._nodes.split(";")]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name.startswith("y")]
        constants = [numpy_helper.from_array(x, name) for name, x in self._constants.items()]
        graph = helper.make_graph(nodes, "block", inputs, outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def feeds(self, random: Random) -> dict[str, Array]:
        """At sizes drawn evenly on a logarithmic scale."""
        sizes = {name: round(math.exp(random.uniform(*np.log(span)))) for name, span in SYMBOLS.items()}
        return {name: x.drawn(random, sizes) for name, x in self.inputs.items()}

    def in_float16(self) -> "Block":
        inputs = {name: Fed(x.shape, "f2") if x.dtype == "f4" else x for name, x in self.inputs.items()}
        constants = {name: x.astype("f2") if x.dtype == "f4" else x for name, x in self._constants.items()}
        return Block(self.title, self._nodes, **inputs, **constants)


Family = Callable[[Random], Iterator[Block]]
FAMILIES: dict[str, Family] = {}


def family(draw: Family) -> Family:
    FAMILIES[draw.__name__] = draw
    return draw


def floats(*shape: int | str) -> Fed:
    return Fed(shape)


def indices(below: int, *shape: int | str) -> Fed:
    return Fed(shape, "i8", below)


def weights(random: Random, *shape: int) -> Array:
    return (random.standard_normal(shape) / math.sqrt(max(shape))).astype("f4")


def one_of(random: Random, *options: Any) -> Any:
    return options[random.integers(len(options))]


def node(text: str, **tensors: Fed | Array | list[int] | int) -> Block:
    """A block that its own text describes well enough."""
    settings = [f"{name}={x}" for name, x in tensors.items() if isinstance(x, list | int)]
    return Block(" ".join([re.sub(r"\([^()]*\)|[\w, ]+= (?=[A-Z])", "", text), *settings]), text, **tensors)


@family
def norms(r: Random) -> Iterator[Block]:
    c, narrow = one_of(r, 24, 64, 96, 320), one_of(r, 3, 8, 20)
    affine = {"g": weights(r, c), "b": weights(r, c)}
    image, tokens = floats("B", c, "H", "W"), floats("B", "T", c)
    yield node("y = LayerNormalization(x, g, b)", x=tokens, **affine)
    yield node("y = LayerNormalization(x, g)", x=floats("N", narrow), g=weights(r, narrow))
    yield node("y = InstanceNormalization(x, g, b)", x=image, **affine)
    yield node("y = GroupNormalization<num_groups=8>(x, g, b)", x=image, **affine)
    yield node("y = BatchNormalization(x, g, b, b, v)", x=image, v=np.ones(c, "f4"), **affine)
    yield node("y = LpNormalization<axis=1>(x)", x=image)
    yield node("y = LRN<size=5>(x)", x=image)
    yield node("y = Softmax<axis=1>(x)", x=floats("B", narrow, "H", "W"))
    yield node("y = Softmax(x)", x=floats("N", narrow))
    rms = "s = Mul(x, x); m = ReduceMean(s, last); d = Sqrt(m); n = Div(x, d); y = Mul(n, g)"
    yield Block("RMS norm", rms, x=tokens, last=[-1], g=affine["g"])


@family
def gathers(r: Random) -> Iterator[Block]:
    rows, c, few = one_of(r, 256, 5000, 30_000), one_of(r, 16, 100, 384), one_of(r, 1, 2, 3, 4)
    table, ids = weights(r, rows, c), indices(rows, "B", "T")
    yield Block(f"embedding of {c}", "y = Gather(w, i)", w=table, i=ids)
    yield Block(f"embedding of {few}", "y = Gather(w, i)", w=weights(r, rows, few), i=indices(rows, "N"))
    yield Block(f"bag of {c}", "e = Gather(w, i); y = ReduceSum(e, axes)", w=table, i=ids, axes=[1])
    yield node("y = Gather<axis=2>(x, i)", x=floats("B", "T", c), i=r.permutation(c))
    yield node("y = Gather<axis=1>(x, i)", x=floats("B", c, "H", "W"), i=r.permutation(c))
    yield node("y = GatherElements<axis=1>(x, i)", x=floats("T", c), i=indices(c, "T", c))
    yield node("y = GatherElements<axis=0>(x, i)", x=floats(50, c), i=indices(50, "T", c))
    yield node("y = GatherND(x, i)", x=floats(40, 40, few), i=indices(40, "N", 2))
    yield node("y = OneHot(i, depth, v)", i=indices(c, "B", "T"), depth=c, v=np.array([0, 1], "f4"))
    yield node("m = Greater(x, z); y = NonZero(m)", x=floats("T", c), z=np.array(1, "f4"))
    yield node("y = Compress<axis=0>(x, m)", x=floats("N", few), m=Fed(("N",), "?", 2))


@family
def scatters(r: Random) -> Iterator[Block]:
    c = one_of(r, 8, 64, 200)
    adding = '<reduction="add">'
    yield node(f"y = ScatterND{adding}(x, i, u)", x=floats(300, c), i=indices(300, "T", 1), u=floats("T", c))
    yield node(f"y = ScatterND{adding}(x, i, u)", x=floats(64, 64), i=indices(64, "N", 2), u=floats("N"))
    yield node(f"y = ScatterElements{adding}(x, i, u)", x=floats(500), i=indices(500, "N"), u=floats("N"))
    yield node(f"y = ScatterElements{adding}(x, i, u)", x=floats(30, c), i=indices(30, "T", c), u=floats("T", c))
    yield node("y = ScatterElements<axis=1>(x, i, u)", x=floats("T", c), i=indices(c, "T", 1), u=floats("T", 1))


@family
def transposes(r: Random) -> Iterator[Block]:
    c, few = one_of(r, 16, 48, 130), one_of(r, 2, 3, 4)
    for order, x in [
        ([0, 2, 1], floats("B", "T", c)),
        ([0, 2, 1], floats("B", c, "T")),
        ([0, 2, 3, 1], floats("B", c, "H", "W")),
        ([0, 2, 3, 1], floats("B", few, "H", "W")),
        ([0, 3, 1, 2], floats("B", "H", "W", few)),
        ([0, 3, 1, 2], Fed(("B", "H", "W", c), "u1", 256)),
        ([0, 2, 1, 3], floats("B", "T", 6, c)),
        ([3, 2, 1, 0], floats(few, "H", 5, "W")),
    ]:
        yield node(f"y = Transpose<perm={order}>(x)", x=x)
    yield node("y = DepthToSpace<blocksize=2>(x)", x=floats("B", 4 * few, "H", "W"))
    yield node("y = SpaceToDepth<blocksize=2>(x)", x=floats("B", c, 56, 56))
    yield node("y = Slice(x, last, first, last, last)", x=floats("T", c), last=[-1], first=[-(1 << 30)])


@family
def reductions(r: Random) -> Iterator[Block]:
    c, few = one_of(r, 17, 64, 200), one_of(r, 2, 3, 5)
    for axes in [0], [1], [3], [0, 2], [1, 3], [0, 2, 3], [2, 3]:
        kind = one_of(r, "Sum", "Mean", "Max", "Min", "L1", "LogSumExp")
        yield node(f"y = Reduce{kind}(x, axes)", x=floats("B", c, "H", "W"), axes=axes)
    for axis in 0, 1:
        yield node(f"y = Reduce{one_of(r, 'Sum', 'Max')}(x, axes)", x=floats("N", few), axes=[axis])
        yield node(f"y = ArgMax<axis={axis}>(x)", x=floats("N", few))
        yield node("y = CumSum(x, axis)", x=floats("N", few), axis=axis)
    yield node("y = CumSum(x, axis)", x=floats("B", "N"), axis=1)
    yield node("y = ArgMax<axis=1>(x)", x=floats("B", c, "H", "W"))


@family
def sorts(r: Random) -> Iterator[Block]:
    yield node("y, y2 = TopK(x, k)", x=floats("B", "N"), k=[one_of(r, 1, 10, 100, 300)])
    yield node("y, y2 = TopK(x, k)", x=floats("T", one_of(r, 8, 16, 64)), k=[2])
    yield node("y, y2 = TopK<axis=1>(x, k)", x=floats("B", 21, "H", "W"), k=[one_of(r, 1, 3)])
    yield node("k = Shape(x); y, y2 = TopK(x, k)", x=floats("N"))
    yield node("y, y2, y3, y4 = Unique(x)", x=indices(one_of(r, 50, 5000), "N"))


@family
def joins(r: Random) -> Iterator[Block]:
    c, few = one_of(r, 16, 40, 128), one_of(r, 1, 2, 3)
    yield node("y = Concat<axis=1>(a, b)", a=floats("B", c, "H", "W"), b=floats("B", few, "H", "W"))
    yield node("y = Concat<axis=1>(a, b, a)", a=floats("N", few), b=floats("N", 1))
    yield node("y = Concat<axis=2>(a, b)", a=floats("B", 4, "T", c), b=floats("B", 4, 1, c))
    yield node("y, y2 = Split<axis=-1, num_outputs=2>(x)", x=floats("B", "T", 2 * c))
    yield node("y, y2 = Split<axis=-1, num_outputs=2>(x)", x=floats("N", 2 * few))
    yield node("y = Tile(x, times)", x=floats("T", c), times=[2, 3])
    yield node("y = Expand(x, shape)", x=floats("N", 1), shape=[1, few + 1])
    yield node("y = Pad(x, pads)", x=floats("B", c, "H", "W"), pads=[0, 0, 1, 1] * 2)
    yield node("y = Trilu(x)", x=floats("B", "T", "T"))


@family
def einsums(r: Random) -> Iterator[Block]:
    c, few = one_of(r, 24, 64, 100), one_of(r, 2, 3, 4)
    for equation, a, b in [
        ("bthd,bshd->bhts", floats("B", "T", few, c), floats("B", "T", few, c)),
        ("bchw,bkc->bkhw", floats("B", c, "H", "W"), floats("B", 10, c)),
        ("bchw,bdhw->bcd", floats("B", c, "H", "W"), floats("B", c, "H", "W")),
        ("nij,njk->nik", floats("N", few, few), floats("N", few, few)),
        ("nij,nj->ni", floats("N", few, few), floats("N", few)),
        ("ti,tj->tij", floats("T", c), floats("T", 8)),
        ("tc,tc->t", floats("T", c), floats("T", c)),
        ("nc,nd->cd", floats("N", few), floats("N", c)),
        ("tc,c->t", floats("T", c), floats(c)),
    ]:
        yield node(f'y = Einsum<equation="{equation}">(a, b)', a=a, b=b)


@family
def spectra(r: Random) -> Iterator[Block]:
    size = one_of(r, 64, 200, 256)
    window = np.hanning(size).astype("f4")
    yield node("y = STFT(x, hop, w)", x=floats("B", "N", 1), hop=size // one_of(r, 2, 4), w=window)
    yield node("y = DFT<onesided=1>(x)", x=floats("T", one_of(r, 128, 400, 512), 1))
    yield node("y = DFT<inverse=1>(x)", x=floats("T", one_of(r, 60, 256), 2))
    level = "s = Mul(x, x); p = ReduceSum<keepdims=0>(s, last); m = MatMul(p, w); y = Log(m)"
    yield Block("log-mel", level, x=floats("B", "T", 257, 2), last=[-1], w=abs(weights(r, 257, 80)))


@family
def integers(r: Random) -> Iterator[Block]:
    x, other = indices(100_000, "N"), indices(100_000, "N")
    yield node("a = Mul(x, k); y = Add(a, z)", x=x, z=other, k=31)
    yield node("y = Div(x, k)", x=x, k=one_of(r, 7, 80, 640))
    yield node("y = Mod(x, k)", x=x, k=one_of(r, 7, 80, 640))
    yield node("d = Add(z, k); y = Mod(x, d)", x=x, z=other, k=1)
    yield node("m = Less(x, z); y = Where(m, x, z)", x=x, z=other)
    yield node("y = Cast<to=1>(x)", x=x)
    yield node("y = Cast<to=7>(x)", x=floats("N"))
    yield node("y = CumSum(x, axis)", x=indices(2, "B", "T"), axis=1)
    yield node("y = ReduceMax(x, axes)", x=indices(1000, "T", 77), axes=[1])
    yield node("y = MatMul(a, b)", a=Fed(("T", 64), "i4", 100), b=Fed((64, 48), "i4", 100))


@family
def pointwise(r: Random) -> Iterator[Block]:
    for kind in "Exp", "Erf", "Sin", "Atan", "Softplus", "Mish", "HardSwish", "Round", "Sign", "Tan":
        yield node(f"y = {kind}(x)", x=floats("N"))
    yield node("a = Abs(x); y = Pow(a, e)", x=floats("N"), e=np.array(one_of(r, 0.3, 1.5, 3), "f4"))
    yield node("y = Mod<fmod=1>(x, m)", x=floats("N"), m=np.array(0.37, "f4"))
    few = one_of(r, 2, 3, 4)
    yield node("y = Mul(x, w)", x=floats("N", few), w=weights(r, few))
    yield node("y = Sub(x, z)", x=floats("N", few), z=floats("N", 1))
    yield node("y = PRelu(x, w)", x=floats("B", 32, "H", "W"), w=weights(r, 32, 1, 1))


@family
def images(r: Random) -> Iterator[Block]:
    image, side = floats("B", one_of(r, 1, 3, 32), "H", "W"), one_of(r, 30, 112)
    for mode in "nearest", "linear", "cubic":
        yield node(f'y = GridSample<mode="{mode}">(x, grid)', x=image, grid=floats("B", "H", "W", 2))
        yield node(f'y = Resize<mode="{mode}", axes=[2, 3]>(x, , , sizes)', x=image, sizes=[side, side + 1])


@family
def recurrences(r: Random) -> Iterator[Block]:
    for kind, gates in ("LSTM", 4), ("GRU", 3):
        for width in one_of(r, 16, 40, 96), one_of(r, 256, 384):
            layer = {"w": weights(r, 1, gates * width, 64), "u": weights(r, 1, gates * width, width)}
            yield node(f"y = {kind}<hidden_size={width}>(x, w, u)", x=floats("H", "B", 64), **layer)


def _attention(r: Random, heads: int, size: int, length: str, maps: str) -> Block:
    """An encoder's attention, whose probabilities have the name `maps`."""
    c = heads * size
    projections = "".join(
        f"{n} = MatMul(x, w{n}); {n}2 = Reshape({n}, split); {n}3 = Transpose<perm={order}>({n}2);"
        for n, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()
    )
    mixing = f"""s = MatMul(q3, k3); {maps} = Softmax(s); m = MatMul({maps}, v3); t = Transpose<perm=[0, 2, 1, 3]>(m);
        j = Reshape(t, joined); o = MatMul(j, wo); y = Add(o, x)"""
    matrices = {f"w{n}": weights(r, c, c) / 2 for n in "qkvo"}
    x = floats(1 if length == "F" else "B", length, c)
    title = f"attention, {heads} heads of {size}"
    return Block(title, projections + mixing, x=x, split=[0, 0, heads, size], joined=[0, 0, c], **matrices)


@family
def attention_maps(r: Random) -> Iterator[Block]:
    """The first is a layer of Whisper-tiny's encoder."""
    yield _attention(r, 6, 64, "F", "y2")
    yield _attention(r, one_of(r, 2, 8), one_of(r, 32, 64), "T", "y2")


@family
def float16(r: Random) -> Iterator[Block]:
    c, wide = one_of(r, 32, 96, 256), one_of(r, 256, 1024)
    dense = "n = LayerNormalization(x, g); h = MatMul(n, u); a = Gelu(h); o = MatMul(a, v); y = Add(o, x)"
    layers = {"g": weights(r, c), "u": weights(r, c, wide), "v": weights(r, wide, c)}
    convolutions = f"a = Conv<pads=[1, 1, 1, 1], group={c}>(x, u); b = Relu(a); o = Conv(b, v); y = Add(o, x)"
    image = floats("B", c, "H", "W")
    for block in [
        Block(f"feed-forward of {wide}", dense, x=floats("B", "T", c), **layers),
        Block(f"one token's feed-forward of {wide}", dense, x=floats(1, 1, c), **layers),
        Block("separable convolution", convolutions, x=image, u=weights(r, c, 1, 3, 3), v=weights(r, c, c, 1, 1)),
        node("y = Conv<pads=[1, 1, 1, 1]>(x, w)", x=image, w=weights(r, 32, c, 3, 3)),
        node("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)", x=image),
        node("y = MatMul(a, b)", a=floats("B", "T", c), b=floats("B", c, "T")),
        node("y = Softmax(x)", x=floats("T", wide)),
        node("y = Transpose<perm=[0, 2, 3, 1]>(x)", x=image),
        node("y = Gather(w, i)", w=weights(r, 1000, c), i=indices(1000, "B", "T")),
        _attention(r, 4, 32, "T", "p"),
    ]:
        yield block.in_float16()
