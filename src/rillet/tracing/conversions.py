"""Arrays and numbers as tracers, in the dtypes that NumPy would give them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rillet.graph import DType
from rillet.graph.facts import BOOL, F32, F64, is_float
from rillet.ops import Wire, constant
from rillet.ops.functions import full
from rillet.tracing.locations import untraceable
from rillet.tracing.tracer import FUNCTIONS, Operand, Tracer


def holds_tracer(value: object) -> bool:
    return any(map(holds_tracer, value)) if isinstance(value, list | tuple) else isinstance(value, Tracer)


def lift(x: Operand) -> Tracer:
    """An array is copied, since its owner may change it."""
    if isinstance(x, Tracer):
        return x
    if holds_tracer(x):
        stacked: Tracer = FUNCTIONS[np.stack](x)
        return stacked
    array = np.array(x, subok=True)
    if type(array) not in (np.ndarray, np.memmap) or not (array.dtype.kind in "biuc" or is_float(array.dtype)):
        raise untraceable(f"arithmetic on a {type(x).__name__} of {array.dtype}", "Use plain arrays of numbers.")
    array = np.asarray(array, array.dtype.newbyteorder("="))
    return Tracer(*map(constant, [array.real.copy(), array.imag.copy()] if array.dtype.kind == "c" else [array]))


def promotion_type(x: Operand) -> DType | type:
    """A dtype, or for a Python number its class (NEP 50)."""
    if isinstance(x, Tracer):
        return {"i": int, "f": float, "c": complex}[x.dtype.kind] if x.is_weak else x.dtype
    return type(x) if type(x) in (int, float, complex) else lift(x).dtype


def common_dtype(*operands: Operand) -> DType:
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in map(promotion_type, operands)))


def cast(x: Operand, dtype: DType) -> Tracer:
    if type(x) in (int, float, complex):
        with np.errstate(over="ignore"):
            return lift(np.array(x, dtype))
    parts = lift(x).parts
    if dtype.kind == "c":
        real = F32 if dtype == np.complex64 else F64
        return Tracer(parts[0].astype(real), parts[1].astype(real) if parts[1:] else full(parts[0].shape, 0, real))
    if dtype == BOOL and parts[1:]:
        return Tracer(parts[0].astype(BOOL) | parts[1].astype(BOOL))
    if dtype.kind not in "biu" and not is_float(dtype):
        raise untraceable(f"the dtype {dtype}", "Use a dtype of numbers.")
    return Tracer(parts[0].astype(dtype))


def across(function: Callable[..., Wire], *operands: Operand) -> Tracer:
    """A function that is linear in all of its operands together, or only moves them, in their common dtype."""
    dtype = common_dtype(*operands)
    return Tracer(*(function(*parts) for parts in zip(*(cast(x, dtype).parts for x in operands), strict=True)))
