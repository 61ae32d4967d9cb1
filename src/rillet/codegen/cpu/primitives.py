"""The primitive mini-ops in generated code, each equal to its NumPy evaluation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from rillet.codegen.cpu import mathlib
from rillet.codegen.cpu.mathlib import floats, halves, minifloats
from rillet.codegen.ir.kernel import NARROW_INTEGERS, storage_dtype
from rillet.codegen.llvm.builder import Value
from rillet.graph import BOOL, I32, DType, dtype_named
from rillet.graph.facts import name_of

_NARROW_FLOATS: dict[str, tuple[Callable[[Value], Value], Callable[[Value], Value]]] = {
    "float16": (halves.widen_float16, halves.narrow_float16),
    "bfloat16": (halves.widen_bfloat16, halves.narrow_bfloat16),
    "float8_e8m0fnu": (minifloats.widen_exponent, minifloats.narrow_exponent),
    **{name: (form.widen, form.narrow) for name, form in minifloats.FORMATS.items()},
}


def from_storage(bits: Value, dtype: DType) -> Value:
    """A loaded element of `dtype` as a value of `working_dtype(dtype)`."""
    if name_of(dtype) in NARROW_INTEGERS:
        return bits.bits_as(dtype)
    return _NARROW_FLOATS[name_of(dtype)][0](bits) if name_of(dtype) in _NARROW_FLOATS else bits


def to_storage(value: Value, dtype: DType) -> Value:
    """A value of `working_dtype(dtype)` as the element of `dtype` to store."""
    if name_of(dtype) in NARROW_INTEGERS:
        return value.bits_as(minifloats.STORED) & (1 << NARROW_INTEGERS[name_of(dtype)]) - 1
    return _NARROW_FLOATS[name_of(dtype)][1](value) if name_of(dtype) in _NARROW_FLOATS else value


def cast(value: Value, dtype: DType) -> Value:
    """The `cast` mini-op. The result is of `working_dtype(dtype)`, and exactly representable in `dtype`."""
    if width := NARROW_INTEGERS.get(value.dtype.name):
        byte = np.dtype(np.uint8 if value.dtype.name.startswith("u") else np.int8)
        value = value.bits_as(byte) << 8 - width >> 8 - width
    if dtype.name in NARROW_INTEGERS:
        return cast(value, I32).to(minifloats.STORED).bits_as(dtype)
    if dtype == BOOL:
        return value if value.dtype == BOOL else ~value.equal(0)
    if dtype.name in _NARROW_FLOATS:
        return from_storage(to_storage(halves.round_to_odd(value), dtype), dtype)
    return _saturate(value, dtype) if value.dtype.kind == "f" and dtype.kind in "iu" else value.to(dtype)


def apply(name: str, operands: Sequence[Value]) -> Value:
    """Any other primitive, on values of working dtypes. Scalars and vectors may mix."""
    if name.startswith("bitcast."):
        return _reinterpret(operands[0], *map(dtype_named, name.split(".")[1:]))
    k, lanes = operands[0].k, max(operand.lanes for operand in operands)
    table = {"f": _ON_FLOATS, "b": _ON_BOOLS}.get(operands[-1].dtype.kind, _ON_INTEGERS)
    return table[name](*(k.spread(operand, lanes) for operand in operands))


def _reinterpret(x: Value, source: DType, target: DType) -> Value:
    return from_storage(to_storage(x, source).bits_as(storage_dtype(target) or target), target)


def _saturate(x: Value, dtype: DType) -> Value:
    k, limits = x.k, np.iinfo(dtype)
    x = floats.maximum(k.select(x.is_nan(), 0, x), limits.min)
    if dtype.itemsize < I32.itemsize:
        return floats.minimum(x, limits.max).to(I32).to(dtype)
    return k.select(x < float(limits.max + 1), x.to(dtype), limits.max)


def _is_signed(x: Value) -> bool:
    return x.dtype.kind == "i"


def _divide(a: Value, b: Value) -> Value:
    k = a.k
    if not _is_signed(a):
        return k.select(b.equal(0), 0, a // b)
    # The two divisors that can trap, 0 and -1, both give the product.
    traps = b.equal(0) | b.equal(-1)
    return k.select(traps, a * b, a.signed_divide(k.select(traps, 1, b)))


def _truncated_remainder(a: Value, b: Value) -> Value:
    return a.k.select(b.equal(0), 0, a - _divide(a, b) * b)


def _floored_remainder(a: Value, b: Value) -> Value:
    rest = _truncated_remainder(a, b)
    return a.k.select(~rest.equal(0) & ((rest ^ b) < 0), rest + b, rest) if _is_signed(a) else rest


def _unsigned(x: Value) -> Value:
    return x.bits_as(np.dtype(f"u{x.dtype.itemsize}"))


def _shift_left(x: Value, count: Value) -> Value:
    return x.k.select(_unsigned(count) < x.dtype.itemsize * 8, x << count, 0)


def _shift_right(x: Value, count: Value) -> Value:
    width = x.dtype.itemsize * 8
    return x.k.select(_unsigned(count) < width, x >> count, x >> width - 1 if _is_signed(x) else 0)


def _integer_power(base: Value, exponent: Value) -> Value:
    k, negative = base.k, exponent < 0
    result, square = k.variable(1, base.dtype, base.lanes), k.variable(base)
    remaining = k.variable(k.select(negative, exponent & 1, exponent))
    with k.repeat() as leave_if:
        bits, factor, product = remaining.get(), square.get(), result.get()
        leave_if(~floats.any_lane(bits > 0))
        result.set(k.select((bits & 1).equal(0), product, product * factor))
        square.set(factor * factor)
        remaining.set(bits >> 1)
    return k.select(negative & ~(base.equal(1) | base.equal(-1)), 0, result.get())


_Table = dict[str, Callable[..., Value]]

_ON_ALL: _Table = {"equal": Value.equal, "where": lambda condition, a, b: a.k.select(condition, a, b)}
_BITWISE: _Table = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_ARITHMETIC: _Table = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
}
_ON_BOOLS: _Table = {
    **_ON_ALL,
    **_BITWISE,
    **dict.fromkeys(("max", "add"), operator.or_),
    **dict.fromkeys(("min", "mul"), operator.and_),
}
_ON_INTEGERS: _Table = {
    **_ON_ALL,
    **_BITWISE,
    **_ARITHMETIC,
    "div": _divide,
    "mod": _floored_remainder,
    "fmod": _truncated_remainder,
    "abs": lambda x: x.k.select(x < 0, -x, x),
    "max": lambda a, b: a.k.intrinsic("smax" if _is_signed(a) else "umax", a, b),
    "min": lambda a, b: a.k.intrinsic("smin" if _is_signed(a) else "umin", a, b),
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "pow": _integer_power,
}
_ON_FLOATS: _Table = {
    **_ON_ALL,
    **_ARITHMETIC,
    "div": operator.truediv,
    "fmod": floats.remainder,
    "abs": floats.magnitude,
    "max": floats.maximum,
    "min": floats.minimum,
    "floor": floats.floor,
    "ceil": floats.ceil,
    "round": floats.nearest,
    "sqrt": floats.square_root,
    "exp": mathlib.exp,
    "log": mathlib.log,
    "tanh": mathlib.tanh,
    "sigmoid": mathlib.sigmoid,
    "erf": mathlib.erf,
    "sin": mathlib.sin,
    "cos": mathlib.cos,
    "pow": mathlib.power,
}
