"""Integer dot products in generated code."""

from __future__ import annotations

from rillet.codegen.llvm.builder import Value, type_text
from rillet.graph import I32, DType, dtype_named
from rillet.target.dots import PMADDWD, DotInstruction

_I8, _I16 = dtype_named("i8"), dtype_named("i16")


def add_dots(dot: DotInstruction, total: Value, words: Value, weights: Value) -> Value:
    """`words` hold bytes or int16, and `weights` as many of the instruction's."""
    k, lanes = total.k, total.lanes
    width = max(4, 1 << (lanes - 1).bit_length())

    def padded(x: Value) -> Value:
        return k.spread(x, width) if x.lanes in (1, width) else x.shuffle([min(i, lanes - 1) for i in range(width)])

    result = _instruction(dot, padded(total), padded(words), _split(padded(weights), dot.weights))
    return result if width == lanes else result.shuffle(list(range(lanes)))


def _instruction(dot: DotInstruction, total: Value, words: Value, weights: Value) -> Value:
    k, lanes, name = total.k, total.lanes, dot.intrinsic(total.lanes)
    match dot.gives:
        case "total":
            return k.pure_call(name, [total, _split(words, dot.activations), weights], I32, lanes)
        case "int32 pairs":
            return total + k.pure_call(name, [_split(words, _I16), weights.to(_I16)], I32, lanes)
        case "int16 pairs":
            pairs = k.pure_call(name, [_split(words, _I8), weights], _I16, 2 * lanes)
            ones = k.spread(k.value(1, _I16), 2 * lanes)
            return total + k.pure_call(PMADDWD.intrinsic(lanes), [pairs, ones], I32, lanes)


def _split(x: Value, dtype: DType) -> Value:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.k.pure(f"bitcast {x} to {type_text(dtype, lanes)}", dtype, lanes, x)
