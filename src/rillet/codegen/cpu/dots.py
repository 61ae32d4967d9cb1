"""Integer dot products, in which each 32-bit lane sums a few narrow products. None of them saturates."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rillet.codegen.ir.buffers import View
from rillet.codegen.llvm.values import Value, type_text
from rillet.graph import Array, DType
from rillet.graph.facts import I32, dtype_named
from rillet.ops.quantization import LARGEST_PAIR, pair_sums
from rillet.ops.views import with_dim
from rillet.target.processors import Target

_I8, _I16 = dtype_named("i8"), dtype_named("i16")
_PAIRS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_BYTE_PAIRS = {
    4: "llvm.x86.ssse3.pmadd.ub.sw.128",
    8: "llvm.x86.avx2.pmadd.ub.sw",
    16: "llvm.x86.avx512.pmaddubs.w.512",
}


def multiplies_bytes_in_pairs(target: Target, weights: Array, axis: int) -> bool:
    """Without VNNI, x86 is a third faster on bytes than on int16, but saturates unless the weights rule that out."""
    return target.dot_operand == _I16 and target.name != "sse2" and pair_sums(weights, axis).max() <= LARGEST_PAIR


def as_words(view: View, axis: int, count: int) -> View | None:
    """Each `count` neighbours along `axis` as one integer. None unless they lie together, in whole words."""
    steps = [*view.strides[:axis], *view.strides[axis + 1 :], view.offset]
    if view.strides[axis] != 1 or any(step % count != 0 for step in steps):
        return None
    return replace(
        view,
        dtype=np.dtype(f"i{view.dtype.itemsize * count}"),
        shape=with_dim(view.shape, axis, view.shape[axis] // count),
        strides=with_dim(tuple(stride // count for stride in view.strides), axis, 1),
        offset=view.offset // count,
    )


def weights_as_words(view: View, axis: int, count: int) -> View:
    together = np.ascontiguousarray(np.moveaxis(view.elements(), axis, -1))
    return View.constant(np.moveaxis(together.view(f"i{count}"), -1, axis))


def add_dots(total: Value, words: Value, weights: Value) -> Value:
    """`words` hold bytes or int16, and `weights` as many int8."""
    k, lanes = total.k, total.lanes
    width = max(4, 1 << (lanes - 1).bit_length())

    def padded(x: Value) -> Value:
        return k.spread(x, width) if x.lanes in (1, width) else x.shuffle([min(i, lanes - 1) for i in range(width)])

    result = _instruction(padded(total), padded(words), _split(padded(weights), _I8))
    return result if width == lanes else result.shuffle(list(range(lanes)))


def _instruction(total: Value, words: Value, weights: Value) -> Value:
    k, lanes = total.k, total.lanes
    if weights.lanes == 2 * lanes:
        return total + k.pure_call(_PAIRS[lanes], [_split(words, _I16), weights.to(_I16)], I32, lanes)
    if k.target.dot_operand == _I16:
        pairs = k.pure_call(_BYTE_PAIRS[lanes], [_split(words, _I8), weights], _I16, 2 * lanes)
        return total + k.pure_call(_PAIRS[lanes], [pairs, k.spread(k.value(1, _I16), 2 * lanes)], I32, lanes)
    is_arm = k.target.architecture == "aarch64"
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8" if is_arm else f"llvm.x86.avx512.vpdpbusd.{lanes * 32}"
    return k.pure_call(name, [total, _split(words, _I8), weights], I32, lanes)


def _split(x: Value, dtype: DType) -> Value:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.k.pure(f"bitcast {x} to {type_text(dtype, lanes)}", dtype, lanes, x)
