"""Every ufunc and operator against NumPy itself, over dtypes, Python numbers and awkward values."""

import itertools
import operator

import numpy as np
import pytest
from numpy_oracle import check, on_plain_arrays, traced

import rillet
from rillet.tracing.numpy_api.formulas import REAL

UFUNCS = [getattr(np, name) for name in REAL if hasattr(np, name) and name != "matmul"]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.1, -0.3, 0.5, 2.5, -3.5, 7.0, 1e-5, -20.0, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -3, 5, 7, -8, 100, -128]
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "uint64", "float16", "float32", "float64"]
PAIRS = [
    *((dtype, dtype) for dtype in DTYPES),
    ("uint8", "int8"), ("int64", "uint64"), ("uint64", "int8"), ("int32", "float32"), ("bool", "float16"),
]  # fmt: skip


def samples(dtype):
    return np.array(FLOATS if "float" in dtype else INTEGERS).astype(dtype)


def operands(ufunc, first, second):
    if ufunc is np.reciprocal and "float" not in first:  # NumPy's 1 // 0 depends on the processor
        return {"a": samples(first)[1:]}
    if ufunc.nin == 1:
        return {"a": samples(first)}
    b = samples(second)
    return {"a": samples(first)[:, None], "b": b % 9 if ufunc is np.power and "int" in second else b}


def agrees_or_both_refuse(function, arrays, what):
    try:
        on_plain_arrays(function, arrays)
    except (TypeError, OverflowError, ValueError):
        with pytest.raises(rillet.Error):
            traced(function, arrays)
    else:
        check(function, arrays, what=what)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_in_every_dtype(ufunc):
    for pair in PAIRS if ufunc.nin == 2 else PAIRS[: len(DTYPES)]:
        if (ufunc, pair[0]) != (np.reciprocal, "bool"):
            agrees_or_both_refuse(lambda **x: ufunc(*x.values()), operands(ufunc, *pair), pair)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_ufuncs_compile(dtype):
    takes = "ff->" if dtype == "float32" else "ii->"
    chosen = [u for u in UFUNCS if any(t.startswith(takes[-2 - u.nin :]) for t in u.types) and u is not np.reciprocal]
    arrays = {"a": samples(dtype)[:, None], "b": samples(dtype)}
    power = {np.power: lambda a, b: a ** (b % 9 if dtype == "int32" else b)}
    check(lambda a, b: [power.get(u, u)(*(a, b)[: u.nin]) for u in chosen], arrays, compiled=True)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "ge", "eq", "and_"])
def test_python_numbers_are_weak_and_numpy_scalars_are_not(name):
    apply = getattr(operator, name)
    numbers = [True, 3, -3, 300, 2.5, np.float64(2.5), np.int16(-3)]
    for dtype, number in itertools.product(["bool", "uint8", "int32", "float16", "float32"], numbers):
        agrees_or_both_refuse(lambda a, n=number: (apply(a, n), apply(n, a)), {"a": samples(dtype)}, (dtype, number))


@pytest.mark.parametrize("name", ["iadd", "imul", "itruediv", "ifloordiv", "imod", "ior"])
def test_in_place_operators_keep_the_dtype_or_refuse(name):
    for first, second in itertools.product(["uint8", "int32", "float32"], ["int8", "int64", "float64"]):
        arrays = {"a": samples(first)[:10], "b": samples(second)[5:6]}
        agrees_or_both_refuse(lambda a, b: (getattr(operator, name)(a, b), a), arrays, (first, second))


def test_ufuncs_have_the_right_gradients():
    smooth = [u for u in UFUNCS if any(t in ("d->d", "dd->d") for t in u.types) and u is not np.arccosh]

    @rillet.op("acme::Everything")
    def everything(a, b):
        spectrum = np.fft.rfft(a * b)
        waves = np.abs(spectrum), np.angle(spectrum[1:]), np.fft.irfft(spectrum / (spectrum + 3j)), np.arccosh(a + 1)
        return *(u(*(a, b)[: u.nin]) for u in smooth), *waves, np.sinh(a - 0.3), np.arcsinh(a - 0.3)

    rillet.check_op(everything, np.array([0.3, 0.55, 0.8]), np.array([0.7, -0.25, 0.35]))
