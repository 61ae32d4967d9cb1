"""Ufuncs, with NumPy's own choice of dtypes, and the other functions that go element by element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillet.graph import BOOL, F64, I64, U64, DType, is_float, scope
from rillet.ops import Wire, full, where
from rillet.ops.layers.pointwise import widened
from rillet.tracing.conversions import across, cast, common_dtype, lift, promotion_type
from rillet.tracing.locations import untraceable
from rillet.tracing.numpy_api import formulas
from rillet.tracing.numpy_api.reductions import running
from rillet.tracing.numpy_api.table import implements
from rillet.tracing.tracer import OPAQUE, Operand, Size, Tracer

_COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
_METHODS: dict[tuple[str, str], Any] = {
    ("add", "reduce"): np.sum, ("multiply", "reduce"): np.prod, ("maximum", "reduce"): np.max,
    ("minimum", "reduce"): np.min, ("logical_and", "reduce"): np.all, ("logical_or", "reduce"): np.any,
    ("add", "accumulate"): np.cumsum, ("multiply", "accumulate"): np.cumprod,
    ("maximum", "accumulate"): lambda x, axis: Tracer(running(x.wire, axis, "max")),
    ("minimum", "accumulate"): lambda x, axis: Tracer(running(x.wire, axis, "min")),
}  # fmt: skip


@implements(np.ufunc)
def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Operand], keywords: dict[str, Any]) -> Any:
    name = ufunc.__name__
    if (name, method) in _METHODS:
        return _METHODS[name, method](*inputs, **{"axis": 0} | keywords)
    if method == "outer":
        a, b = map(lift, inputs)
        return ufunc(a[(..., *[None] * b.ndim)], b, **keywords)
    if method != "__call__":
        raise untraceable(f"np.{name}.{method}", f"Write it with rillet.scan, or {OPAQUE}.")
    if unknown := keywords.keys() - {"out", "dtype"}:
        instead = "Use np.where." if "where" in unknown else "Leave that out."
        raise untraceable(f"np.{name} with {', '.join(f'{key}=' for key in sorted(unknown))}", instead)
    results = _computed(ufunc, inputs, keywords.get("dtype"))
    for i, target in enumerate(keywords.get("out", ())):
        if target is not None:
            results[i] = _stored(results[i], target, name)
    return results[0] if ufunc.nout == 1 else tuple(results)


def _computed(ufunc: np.ufunc, inputs: Sequence[Operand], dtype: Any) -> list[Tracer]:
    name = ufunc.__name__
    wanted: Any = {} if dtype is None else {"signature": (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout}
    loop = ufunc.resolve_dtypes((*map(promotion_type, inputs), *[None] * ufunc.nout), **wanted)
    taken, given = loop[: ufunc.nin], loop[ufunc.nin :]
    is_complex = taken[0].kind == "c"
    formula = (formulas.COMPLEX if is_complex else formulas.REAL).get(name)
    if is_complex and name == "power" and type(inputs[1]) is int and inputs[1] == 2:
        return _computed(np.square, inputs[:1], dtype)
    if formula is None:
        raise untraceable(f"np.{name}{' of complex numbers' * is_complex}", f"Write it with other ufuncs, or {OPAQUE}.")
    if name in _COMPARISONS and taken[0].kind in "iuO":
        wires = _comparable(inputs, taken)
    else:
        wires = [widened(part) for x, own in zip(inputs, taken, strict=True) for part in cast(x, own).parts]
    if name == "power" and taken[1].kind == "i" and (known := wires[1].value) is not None and (known < 0).any():
        raise scope.refuse("integers cannot be raised to negative powers. Make the base a float")
    if is_complex and (scaled := _scaled(name, inputs, wires)) is not None:
        return [scaled]
    found = formula(*wires)
    found = found if isinstance(found, tuple) else (found,)
    if is_complex:
        return [Tracer(*found)]
    return [Tracer(wire.astype(own)) for wire, own in zip(found, given, strict=True)]


def _scaled(name: str, inputs: Sequence[Operand], wires: Sequence[Wire]) -> Tracer | None:
    """A real factor takes half the work."""
    is_real = [np.dtype(promotion_type(x)).kind != "c" for x in inputs]
    if name in ("multiply", "divide", "matmul") and is_real[1]:
        return Tracer(*(formulas.REAL[name](part, wires[2]) for part in wires[:2]))
    if name in ("multiply", "matmul") and is_real[0]:
        return Tracer(*(formulas.REAL[name](wires[0], part) for part in wires[2:]))
    return None


def _comparable(inputs: Sequence[Operand], loop: Sequence[DType]) -> list[Wire]:
    """NumPy compares integers exactly, even where neither's dtype holds the other."""
    if any(_is_beyond(x, dtype) for x, dtype in zip(inputs, loop, strict=True)):
        return [cast(math.copysign(math.inf, x) if type(x) is int else x, F64).wire for x in inputs]
    if any(isinstance(x, Tracer) and x.is_weak for x in inputs):
        loop = [I64 if isinstance(x, Size) or dtype != U64 else U64 for x, dtype in zip(inputs, loop, strict=True)]
    a, b = (cast(x, dtype).wire for x, dtype in zip(inputs, loop, strict=True))
    if a.dtype == b.dtype:
        return [a, b]
    is_negative = (a if a.dtype == I64 else b) < 0
    return [where(is_negative, int(x.dtype == U64), x.astype(U64)) for x in (a, b)]


def _is_beyond(x: Operand, dtype: DType) -> bool:
    return type(x) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


def _stored(result: Tracer, target: Any, name: str) -> Tracer:
    if not isinstance(target, Tracer):
        raise untraceable(
            "a change in place to a plain array",
            "Write a = a + x for a += x, or make it with np.zeros_like(x, shape=...).",
        )
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise scope.refuse(f"np.{name} gives {result.dtype}, which cannot be stored in place in {target.dtype}")
    if result.ndim > target.ndim:
        raise scope.refuse(f"cannot store {list(result.dims)} in place in {list(target.dims)}")
    target.overwrite(cast(result, target.dtype).map(lambda part: part.broadcast_to(target.dims)))
    return target


@implements(np.where)
def select(condition: Operand, x: Operand = None, y: Operand = None, /) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    return across(lambda a, b: where(cast(condition, BOOL).wire, a, b), x, y)


@implements(np.select)
def first_chosen(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Any:
    dtype = common_dtype(*choicelist, default)
    y = cast(default, dtype)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        y = select(condition, cast(choice, dtype), y)
    return y


@implements(np.clip)
def clip(a: Operand, a_min: Operand = None, a_max: Operand = None, *, min: Operand = None, max: Operand = None) -> Any:
    x = lift(a)
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    dtype = common_dtype(x, *(bound for bound in (low, high) if bound is not None))
    y: Any = cast(x, dtype)
    if low is not None and not (_is_beyond(low, dtype) and low < 0):
        y = np.maximum(y, low)
    if high is not None and not (_is_beyond(high, dtype) and high > 0):
        y = np.minimum(y, high)
    return y


@implements(np.round, np.around)
def rounded(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu":
        return a.copy() if decimals >= 0 else cast(rounded(cast(a, F64), decimals), a.dtype)
    scale = 10.0 ** abs(decimals)
    return np.rint(a) if not decimals else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


@implements(np.nan_to_num)
def finite(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    if len(x.parts) > 1:
        return x.map(lambda part: finite(Tracer(part), nan=nan, posinf=posinf, neginf=neginf).wire)
    if not is_float(x.dtype):
        return x.copy()
    limits, y = np.finfo(x.dtype), x.wire
    y = where(x.wire.equal(math.inf), limits.max if posinf is None else posinf, y)
    y = where(x.wire.equal(-math.inf), limits.min if neginf is None else neginf, y)
    return Tracer(where(x.wire.equal(x.wire), y, nan))


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * np.where(x == 0, 1.0, x)
    return np.where(x == 0, 1.0, np.sin(angle) / angle)


@implements(np.astype)
def astype(x: Tracer, dtype: Any, *, copy: bool = True) -> Tracer:
    return x if not copy and x.dtype == dtype and not x.is_weak else cast(x, np.dtype(dtype))


@implements(np.real)
def real(val: Tracer) -> Tracer:
    return Tracer(val.parts[0]).viewing(val) if val.parts[1:] else val


@implements(np.imag)
def imaginary(val: Tracer) -> Tracer:
    return Tracer(val.parts[1]).viewing(val) if val.parts[1:] else Tracer(full(val.dims, 0, val.dtype))


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(z.imag if z.parts[1:] else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    return np.result_type(*(_typical(x) if isinstance(x, Tracer) else x for x in arrays_and_dtypes))


def _typical(x: Tracer) -> Any:
    return x.dtype.type(0).item() if x.is_weak else x.dtype
