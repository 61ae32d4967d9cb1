"""Integer dot products in generated code."""

from __future__ import annotations

from rillet.codegen.llvm.builder import Value, type_text
from rillet.graph import I32, DType, dtype_named
from rillet.target.dots import PMADDWD, DotInstruction

_I8, _I16 = dtype_named("i8"), dtype_named("i16")


def add_dots(dot: DotInstruction, total: Value, words: Value, weights: Value) -> Value:
    """`words` hold bytes or int16, and `weights` as many of the instruction's."""
    padded, words, weights = _padded(total, words, weights)
    return _first(_instruction(dot, padded, words, _split(weights, dot.weights)), total.lanes)


def add_small_dots(dot: DotInstruction, pairs: Value | None, words: Value, weights: Value) -> Value:
    """For an instruction that gives int16 pairs, and products so small that sums of those fit int16 too."""
    words, weights = (_split(x, _I8) for x in _padded(words, weights))
    products = words.k.pure_call(dot.intrinsic(words.lanes // 4), [words, weights], _I16, words.lanes // 2)
    return products if pairs is None else pairs + products


def add_pairs(total: Value, pairs: Value) -> Value:
    """Adds each two neighbours among int16 `pairs` to one lane."""
    k, lanes = total.k, pairs.lanes // 2
    ones = k.spread(k.value(1, _I16), pairs.lanes)
    return total + _first(k.pure_call(PMADDWD.intrinsic(lanes), [pairs, ones], I32, lanes), total.lanes)


def _padded(*operands: Value) -> list[Value]:
    """As wide as an instruction."""
    lanes = max(x.lanes for x in operands)
    width = max(4, 1 << (lanes - 1).bit_length())
    picks = [min(i, lanes - 1) for i in range(width)]
    return [x.k.spread(x, width) if x.lanes in (1, width) else x.shuffle(picks) for x in operands]


def _first(x: Value, lanes: int) -> Value:
    return x if x.lanes == lanes else x.shuffle(list(range(lanes)))


def _instruction(dot: DotInstruction, total: Value, words: Value, weights: Value) -> Value:
    k, lanes, name = total.k, total.lanes, dot.intrinsic(total.lanes)
    match dot.gives:
        case "total":
            return k.pure_call(name, [total, _split(words, dot.activations), weights], I32, lanes)
        case "int32 pairs":
            return total + k.pure_call(name, [_split(words, _I16), weights.to(_I16)], I32, lanes)
        case "int16 pairs":
            return add_pairs(total, k.pure_call(name, [_split(words, _I8), weights], _I16, 2 * lanes))


def _split(x: Value, dtype: DType) -> Value:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.k.pure(f"bitcast {x} to {type_text(dtype, lanes)}", dtype, lanes, x)
