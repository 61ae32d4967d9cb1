"""Gathers and scatters along time, and lengths in floats. With `net.misses` set, one of them cannot stream."""

from fractions import Fraction

import numpy as np
from onnx import TensorProto


def _cast(net, name, to=TensorProto.FLOAT):
    return net.op("Cast", name, to=to)


def _length(net, x):
    return net.op("Squeeze", net.size(x.name))


def _taken(net, x, indices):
    """`x[:, :, indices]`, for a vector of them."""
    match net.pick("Gather", "GatherND", "flat"):
        case "Gather":
            return net.op("Gather", x.name, indices, axis=2)
        case "GatherND":
            rows = net.op("GatherND", net.transpose(x.name, 2, 0, 1), net.op("Unsqueeze", indices, [1]))
            return net.transpose(rows, 1, 2, 0)
    starts = net.op("Mul", np.arange(x.channels)[:, None], _length(net, x))
    return net.op("Gather", net.op("Flatten", x.name), net.op("Add", starts, indices), axis=1)


def clamped_index(net, x):
    offset, length = net.pick(-3, -2, -1, 1, 2, 3), _length(net, x)
    indices = net.op("Add", net.positions(x.name), offset)
    if net.missing():
        last = net.op("Sub", length, 1)
        indices = net.pick(
            lambda: net.op("Mod", indices, length),
            lambda: net.op("Sub", net.positions(x.name), 1),
            lambda: net.op("Sub", last, net.positions(x.name)),
            lambda: net.op("Min", net.positions(x.name), net.op("Div", last, 2)),
            lambda: net.op("Div", net.positions(x.name), 2),
        )()
    else:
        indices = net.op("Min", net.op("Max", indices, 0), net.op("Sub", length, 1))
    return net.after(x, _taken(net, x, indices), frames=abs(offset))


def held_frames(net, x):
    """`x[arange(T * k) // k]`"""
    factor = net.factor(x)
    positions = net.op("Range", 0, net.op("Mul", _length(net, x), factor), 1)
    if net.chance():
        indices = net.op("Div", positions, factor)
    else:
        indices = _cast(net, net.op("Floor", net.op("Div", _cast(net, positions), float(factor))), TensorProto.INT64)
    return net.after(x, _taken(net, x, indices), scale=factor)


def framing(net, x):
    """By a grid of indices, which are clamped to the clip."""
    hop, offsets = net.stride(x), np.sort(net.rng.choice(np.arange(-4, 5), net.between(2, 4), replace=False))
    starts = net.op("Unsqueeze", net.op("Range", 0, _length(net, x), hop), [1])
    grid = net.op("Clip", net.op("Add", starts, offsets), 0, net.op("Sub", _length(net, x), 1))
    frames = net.op("Gather", x.name, grid, axis=2)
    name = net.op("MatMul", frames, net.weight(len(offsets), fan_in=len(offsets)))
    return net.after(x, name, frames=4 + hop, scale=Fraction(1, hop))


def _scattered(net, base, indices, updates, reduction):
    """`indices` is a vector."""
    if net.chance():
        spread = net.op("Expand", indices, net.op("Shape", updates))
        return net.op("ScatterElements", base, spread, updates, axis=2, reduction=reduction)
    base, updates = (net.transpose(name, 2, 0, 1) for name in (base, updates))
    rows = net.op("ScatterND", base, net.op("Unsqueeze", indices, [1]), updates, reduction=reduction)
    return net.transpose(rows, 1, 2, 0)


def overlap_add(net, x):
    """With the window's envelope, as an inverse STFT has it."""
    hop = net.factor(x)
    size = hop + net.between(0, 4)
    window = np.abs(net.weight(size))
    starts = net.op("Unsqueeze", net.op("Mul", net.positions(x.name), hop), [1])
    indices = net.op("Reshape", net.op("Add", starts, np.arange(size)), [-1])
    length = net.op("Add", net.op("Mul", net.size(x.name), hop), size - hop)
    if net.missing():
        indices = net.op("Mod", net.op("Add", indices, 1), length)

    def added(frames):
        zeros = net.op("Expand", 0.0, net.op("Concat", net.size(x.name, 0), [x.channels], length, axis=0))
        return _scattered(net, zeros, indices, net.op("Reshape", frames, [0, 0, -1]), "add")

    frames = net.op("Mul", net.op("Unsqueeze", x.name, [3]), window)
    name = added(frames)
    if net.chance():
        name = net.op("Div", name, added(net.op("Expand", window**2, net.op("Shape", frames))))
    return net.after(x, name, frames=size, scale=hop)


def strided_assignment(net, x):
    factor = net.factor(x)
    length = net.op("Mul", net.size(x.name), factor)
    indices = net.op("Range", net.between(0, factor - 1), net.op("Squeeze", length), factor)
    if net.missing():
        indices = net.positions(x.name) if factor > 1 else net.op("Sub", net.op("Sub", length, 1), indices)
    base = net.op("Sin", net.at_rate(x, x.rate * factor).name)
    return net.after(x, _scattered(net, base, indices, x.name, "none"), scale=factor)


def float_length(net, x):
    """Padded to `ceil(T / size)` whole groups, which are then averaged."""
    size = net.stride(x)
    ratio = net.op("Div", _cast(net, net.size(x.name)), float(size))
    groups = _cast(net, net.op("Ceil", ratio), TensorProto.INT64)
    missing = net.op("Sub", net.op("Mul", groups, size), net.size(x.name))
    padded = net.op("Pad", x.name, net.op("Concat", [0] * 5, missing, axis=0))
    name = net.op("Conv", padded, net.weight(x.channels, x.channels, size, fan_in=x.channels * size), strides=[size])
    return net.after(x, name, frames=size, scale=Fraction(1, size))


INDEXING = clamped_index, held_frames, framing, overlap_add, strided_assignment, float_length
