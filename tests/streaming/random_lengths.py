"""Blocks that pad up to a multiple and crop back, or that read a table of fixed size, and near misses of them."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto
from stream_harness import END

ROWS = 20_000
"""Of a table: more than any trial's clip has frames."""


def missing_frames(net, length, size, spelling):
    """How many frames take `length` up to a multiple of `size`."""
    op, size = net.op, [size]
    match spelling:
        case "negated":
            return op("Mod", op("Neg", length), size)
        case "at least one":
            return op("Sub", size, op("Mod", length, size))
        case "twice":
            return op("Mod", op("Sub", size, op("Mod", length, size, fmod=1)), size, fmod=1)
        case "rounded up":
            groups = op("Div", op("Add", length, [size[0] - 1]), size)
        case "one more":
            groups = op("Add", op("Div", op("Sub", length, [1]), size), [1])
        case "sign fix":
            minus = op("Neg", length)
            is_cut = op("And", op("Less", minus, [0]), op("Cast", op("Mod", minus, size), to=TensorProto.BOOL))
            groups = op("Neg", op("Sub", op("Div", minus, size), op("Cast", is_cut, to=TensorProto.INT64)))
    return op("Sub", op("Mul", groups, size), length)


def filled(net, x, count, size, filler):
    """`x` with `count` more frames, which are at most `size`."""
    op, one_frame = net.op, net.noise(1, x.channels, 1)
    match filler:
        case "constant" | "edge" | "reflect":
            return op("Pad", x.name, op("Concat", [0] * 5, count, axis=0), mode=filler)
        case "Expand" | "Tile":
            end = op(filler, net.slice(x.name, -1, END), op("Concat", [1, 1], count, axis=0))
        case "token":
            end = op("Expand", one_frame, op("Concat", net.size(x.name, 0), [1], count, axis=0))
        case "rows":
            end = net.slice(net.for_each_clip(net.noise(1, x.channels, size), x), 0, count)
    return op("Concat", x.name, end, axis=2)


SPELLINGS = "negated", "at least one", "twice", "rounded up", "one more", "sign fix"
FILLERS = "constant", "edge", "reflect", "Expand", "Tile", "token", "rows"


def rounding_up(net, x):
    """Frames are mixed within groups, of which the last is filled up."""
    size, length, spelling, filler = net.stride(x), net.size(x.name), net.pick(*SPELLINGS), net.pick(*FILLERS)
    miss = net.pick("in front", "from the front", "minus zero") if net.missing() else None
    size = max(size, 2) if miss else size
    count = missing_frames(net, length, size, "negated" if miss else spelling)
    if miss == "in front":
        whole = net.op("Pad", x.name, net.op("Concat", [0, 0], count, [0, 0, 0], axis=0))
    else:
        whole = filled(net, x, count, size, filler)
    mixed = net.op("MatMul", net.op("Reshape", whole, [0, 0, -1, size]), net.weight(size, size, fan_in=size))
    y = net.op("Reshape", mixed, [0, 0, -1])
    if miss == "from the front":
        y = net.slice(y, count, END)
    elif miss == "minus zero" or (spelling == "at least one" and not miss):
        y = net.slice(y, 0, net.op("Neg", count))
    elif net.chance(0.8):
        y = net.slice(y, 0, net.pick(length, net.op("Sub", net.size(y), count)))
    return net.after(x, y, frames=2 * size + 1)


def fixed_table(net, x):
    table, length, offset = net.noise(x.channels, ROWS), net.size(x.name), net.pick(0, 0, 5)
    if net.missing():
        rows = net.slice(table, net.op("Neg", length), END, axis=1)
    elif net.chance(0.3):
        rows = net.op("Gather", table, net.op("Add", net.positions(x.name), offset), axis=1)
    else:
        step = net.pick(1, 1, 2)
        rows = net.slice(table, offset, net.op("Add", net.op("Mul", length, [step]), [offset]), step, axis=1)
    return replace(x, name=net.op("Add", x.name, rows))


def truncation(net, x):
    if net.missing():
        return replace(x, name=net.op("Add", x.name, net.slice(x.name, -ROWS, END)))
    return replace(x, name=net.slice(x.name, 0, net.pick(65535, np.iinfo(np.int32).max)))


LENGTHS = rounding_up, rounding_up, fixed_table, truncation
