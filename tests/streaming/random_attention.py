"""Local attention, in the many spellings that exporters use."""

import numpy as np
from onnx import TensorProto
from stream_harness import END


def attention(net, x):
    heads, width = net.pick(1, 1, 2), 2
    frames = net.transpose(x.name, 0, 2, 1)

    def projected(*order):
        flat = net.op("MatMul", frames, net.weight(x.channels, heads * width, fan_in=4 * x.channels))
        return net.transpose(net.op("Reshape", flat, [0, 0, heads, width]), *order)

    scores = net.op("MatMul", projected(0, 2, 1, 3), projected(0, 2, 3, 1))
    scores = net.op("Div", scores, 2.0) if net.chance() else scores
    positions = net.pick(_ranged, _ranged, _counted, _looked_up)(net, x)
    query, key = (net.op("Unsqueeze", positions, [axis]) for axis in (1, 0))
    allowed = (_by_length if net.missing() else net.pick(_band, _distance, _triangles, _chunks))(net, x, query, key)
    allowed = net.op("And", allowed, net.pick(_unpadded, _unpacked)(net, x, query, key)) if net.chance(0.3) else allowed
    if net.chance(0.3):
        allowed, shifted = _relative_shift(net, x, projected(0, 2, 1, 3), allowed, query, key)
        scores = net.op("Add", scores, shifted)
    scores = net.pick(_no_bias, _no_bias, _sloping_bias, _learnt_bias)(net, scores, heads, net.op("Sub", key, query))
    weights = net.op("Softmax", _masked(net, scores, allowed), axis=-1)
    if net.chance(0.3):
        weights = (
            net.op("Where", allowed, weights, 0.0) if net.chance() else net.op("Mul", weights, _real(net, allowed))
        )
    mixed = net.transpose(net.op("MatMul", weights, projected(0, 2, 1, 3)), 0, 2, 1, 3)
    name = net.transpose(net.op("Reshape", mixed, [0, 0, heads * width]), 0, 2, 1)
    return net.after(x, name, frames=6, channels=heads * width)


def _real(net, name):
    return net.op("Cast", name, to=TensorProto.FLOAT)


def _ones(net, x):
    return net.op("Expand", 1, net.size(x.name))


def _ranged(net, x):
    return net.positions(x.name)


def _counted(net, x):
    return net.op("Sub", net.op("CumSum", _ones(net, x), 0), 1)


def _looked_up(net, x):
    return net.op("GatherND", net.positions(x.name), net.op("Unsqueeze", net.positions(x.name), [1]))


def _unpadded(net, x, query, key):
    return net.op("Less", key, net.op("ReduceSum", _ones(net, x)))


def _unpacked(net, x, query, key):
    """Sequences that are packed into one clip start where the positions jump. These never do."""
    positions = net.positions(x.name)
    before = net.slice(net.op("Concat", [-1], positions, axis=0), 0, -1, axis=0)
    jumps = net.op("Not", net.op("Equal", net.op("Sub", positions, before), 1))
    sequence = net.op("CumSum", net.op("Cast", jumps, to=TensorProto.INT64), 0)
    return net.op("Equal", net.op("Gather", sequence, query), net.op("Gather", sequence, key))


def _by_length(net, x, query, key):
    """Near misses: a band as wide as a part of the clip, one that wraps round, and one with the last key in sight."""
    length, lag = net.size(x.name), net.op("Sub", query, key)
    match net.pick("part", "wrapping", "last"):
        case "part":
            return net.op("LessOrEqual", net.op("Abs", lag), net.op("Div", length, 4))
        case "wrapping":
            return net.op("Less", net.op("Mod", lag, length), 3)
    return net.op("Or", _distance(net, x, query, key), net.op("Equal", key, net.op("Sub", length, 1)))


def _relative_shift(net, x, queries, allowed, query, key):
    """The mask, and the products of `[batch, heads, T, 2]` queries with a code of the distance to each key."""
    length, spelling = net.size(x.name), net.pick("two-sided", "one-sided", "gathered")
    count = net.op("Squeeze", length)
    end = -1 if spelling == "one-sided" else net.op("Neg", count)
    distances = _real(net, net.op("Range", net.op("Sub", count, 1), end, -1))
    if net.missing():
        distances = net.op("Add", distances, _real(net, length))
    code = net.op("Sin", net.op("Mul", distances, net.weight(3, 1)))
    scores = net.op("MatMul", queries, net.op("MatMul", net.weight(2, 3, fan_in=3), code))
    if spelling == "gathered":
        indices = net.op("Add", net.op("Sub", key, query), net.op("Sub", length, 1))
        spread = net.op("Expand", indices, net.op("Concat", net.size(scores, 0), net.size(scores, 1), [1, 1], axis=0))
        return allowed, net.op("GatherElements", scores, spread, axis=3)
    padded = net.op("Pad", scores, [0, 0, 0, 1, 0, 0, 0, 0])
    rows = net.op("Reshape", padded, net.op("Concat", [0, 0], net.size(padded, 3), length, axis=0))
    shifted = net.op("Reshape", net.slice(rows, 1, END), net.op("Shape", scores))
    if spelling == "two-sided":
        return allowed, net.slice(shifted, 0, length, axis=3)
    return net.op("And", allowed, net.op("LessOrEqual", key, query)), shifted  # later keys get what wraps round


def _band(net, x, query, key):
    back, ahead = net.between(0, 5), net.between(0, 3)
    if net.chance():
        lag = net.op("Sub", query, key)
        return net.op("And", net.op("LessOrEqual", lag, back), net.op("GreaterOrEqual", lag, -ahead))
    too_old, too_new = (
        net.op("Less", key, net.op("Sub", query, back)),
        net.op("Greater", key, net.op("Add", query, ahead)),
    )
    return net.op("Not", net.op("Or", too_old, too_new))


def _distance(net, x, query, key):
    return net.op("Less", net.op("Abs", net.op("Sub", query, key)), net.between(1, 4))


def _triangles(net, x, query, key):
    one = net.pick(np.float32(1), np.int64(1))
    ones = net.op("Expand", one, net.op("Concat", net.size(x.name), net.size(x.name), axis=0))
    band = net.op("Trilu", net.op("Trilu", ones, net.between(0, 3), upper=0), -net.between(0, 5), upper=1)
    return net.op("Cast", band, to=TensorProto.BOOL) if net.chance() else net.op("Equal", band, one)


def _chunks(net, x, query, key):
    size, back = net.between(2, 4), net.between(0, 2)
    own, other = net.op("Div", query, size), net.op("Div", key, size)
    match net.pick("same", "chunks back", "frames back"):
        case "same":
            return net.op("Equal", own, other)
        case "chunks back":
            lag = net.op("Sub", own, other)
            return net.op("And", net.op("GreaterOrEqual", lag, 0), net.op("LessOrEqual", lag, back))
    end = net.op("Mul", net.op("Add", own, 1), size)
    return net.op("And", net.op("Less", key, end), net.op("GreaterOrEqual", key, net.op("Sub", end, size + back)))


def _no_bias(net, scores, heads, offset):
    return scores


def _sloping_bias(net, scores, heads, offset):
    slopes = np.abs(net.weight(heads, 1, 1)) / 4
    return net.op("Sub", scores, net.op("Mul", _real(net, net.op("Abs", offset)), slopes))


def _learnt_bias(net, scores, heads, offset):
    rows = net.op("Gather", net.weight(7, heads), net.op("Add", net.op("Clip", offset, -3, 3), 3))
    return net.op("Add", scores, net.transpose(rows, 2, 0, 1))


def _masked(net, scores, allowed):
    fill = net.pick(-np.inf, -np.inf, -1e4, -1e9, float(np.finfo(np.float32).min))
    match net.pick("kept", "filled", "added", "scaled"):
        case "kept":
            return net.op("Where", allowed, scores, fill)
        case "filled":
            return net.op("Where", net.op("Not", allowed), fill, scores)
        case "scaled" if fill > -np.inf:
            return net.op("Add", scores, net.op("Mul", net.op("Sub", 1.0, _real(net, allowed)), fill))
    return net.op("Add", scores, net.op("Where", allowed, 0.0, fill))
