"""Element types, ranges, randomness, and sizes that data decide."""

from __future__ import annotations

from onnx import helper

from rillet.formats.onnx.metadata import Binding
from rillet.formats.onnx.writer.table import OPSET, Standard, standard, unwritable, writer
from rillet.graph import F32, I32, I64, U64, DType, Fact, Node
from rillet.ops import Entropy, Iota, Measure, Wire, constant, from_sizes


def element_code(dtype: DType) -> int:
    if dtype.isbuiltin == 2 and dtype.name != "bfloat16":
        raise unwritable(f"opset {OPSET} has no tensors of {dtype}")
    return helper.np_dtype_to_tensor_dtype(dtype)


@writer(Iota)
def iota(node: Node[Iota]) -> Wire:
    return standard("Range", node.output.fact, constant(0, I64), from_sizes(node.op.count), constant(1, I64))


@writer(Entropy)
def entropy(node: Node[Entropy]) -> Wire:
    """Sixteen bits from each of four random floats."""
    parts = standard("RandomUniform", Fact(F32, (4,)), shape=[4], high=float(1 << 16)).astype(I32).astype(U64)
    return parts[0] ^ (parts[1] << 16) ^ (parts[2] << 32) ^ (parts[3] << 48)


@writer(Measure)
def measure(node: Node[Measure]) -> Wire:
    binding = Binding(node.op.symbol, signed=True)  # until a use of the symbol shows otherwise
    return Standard("Identity", (node.output.fact,), bindings=(binding,)).on(*node.inputs)[0]
