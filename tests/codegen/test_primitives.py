"""Each mini-op on each target: its accuracy, and its results at the edges of every dtype."""

import itertools
import re

import numpy as np
import pytest
from accuracy import EXACTLY, any_magnitude, worst_errors
from pointwise import Compiled, Loop, module_of
from sketches import BF16, DTYPES, F16, FLOATS, FOREIGN_TARGETS

from rillet.codegen.llvm.objects import compile_assembly
from rillet.graph.facts import BOOL, F32, F64, I32, I64, is_float
from rillet.ops import Elementwise, MiniOp
from rillet.ops import elementwise as mini
from rillet.target.host import runnable_targets

MOST_ULPS = {
    mini.EXP: (2.3, 1.2),
    mini.LOG: (0.9, 0.8),
    mini.TANH: (6.4, 2.5),
    mini.SIGMOID: (5.4, 2.3),
    mini.ERF: (6.0, 1.5),
    mini.SIN: (2.1, 2.2),
    mini.COS: (2.1, 2.0),
    mini.POW: (0.51, 13.1),
}
"""For float32 and float64, just above the figures of docs/reference/numerics.md."""
FUNCTIONS = [found for found in vars(mini).values() if isinstance(found, MiniOp) and found is not mini.CAST]
UNARY = {"neg", "abs", "floor", "ceil", "round", "sqrt", "not", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos"}

on_each_target = pytest.mark.parametrize("target", runnable_targets().values(), ids=runnable_targets())


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if not is_float(dtype):
        low, high, width = np.iinfo(dtype).min, np.iinfo(dtype).max, dtype.itemsize * 8
        values = [0, 1, 2, 3, 7, -1, -2, -7, width - 1, width, width + 1, low, low + 1, high - 1, high, high // 2 + 1]
        values += [2**bits + extra for bits in (8, 11, 24, 53) for extra in (1, 3)] + [2**62 + 2**38 + 1]
        return np.array([value for value in values if low <= value <= high], dtype)
    values = [0, 1e-30, 1e-5, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 4.5, 10, 50, 127, 127.5, 200, 255.5, 1000, 65504, 65520]
    values += [2.0**bits - less for bits in (7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64) for less in (0, 0.5)]
    values += [1e30, 3.4e38, 1e300, np.finfo(F64).max, np.inf, np.nan]
    with np.errstate(over="ignore"):
        return np.array(values + [-float(value) for value in values]).astype(dtype)


def loops_of(dtype, lanes):
    kind = "f" if is_float(dtype) else dtype.kind
    for function in FUNCTIONS:
        if function is mini.WHERE:
            yield Loop(Elementwise(function), (BOOL, dtype, dtype), lanes)
        elif kind in function.kinds:
            yield Loop(Elementwise(function), (dtype,) * (1 if function.name in UNARY else 2), lanes)
    yield from (Loop(Elementwise(mini.CAST, to), (dtype,), lanes) for to in DTYPES if to != dtype)


def evaluated(loop, operands):
    with np.errstate(all="ignore"):
        return np.asarray(loop.op.eval(operands)[0])


def assert_same(loop, operands, got, want):
    """Signs of zero included. Results too small to be normal may be flushed."""
    if is_float(want.dtype):
        tolerance = 0 if loop.op.function.exact else {F64: 1e-13, F32: 1e-6, F16: 2**-10, BF16: 2**-7}[want.dtype]
        smallest = 2 * float(np.finfo(F64 if want.dtype == F64 else F32).tiny)
        with np.errstate(all="ignore"):
            got, want = got.astype(F64), want.astype(F64)
            same = np.isclose(got, want, tolerance, 0, equal_nan=True) | (abs(want) < smallest) & (want != 0) & (
                got == 0
            )
        if loop.op.function not in (mini.MAX, mini.MIN):  # NumPy leaves the larger of two zeros open, too
            same &= np.isnan(want) | (np.signbit(got) == np.signbit(want))
    else:
        same = got == want
    wrong = [(*(x[i] for x in operands), "gives", got[i], "not", want[i]) for i in np.flatnonzero(~same)[:4]]
    assert not wrong, loop


@on_each_target
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_edge_values_give_what_numpy_gives(dtype, target):
    is_best = target is next(iter(runnable_targets().values()))
    loops = [loop for lanes in [target.lanes(dtype), *[1] * is_best] for loop in loops_of(dtype, lanes)]
    compiled = Compiled(loops, target)
    for loop in loops:
        operands = [grid.ravel() for grid in np.meshgrid(*map(edges, loop.dtypes))]
        assert_same(loop, operands, compiled.run(loop, *operands), evaluated(loop, operands))


@on_each_target
@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
def test_integer_division_never_traps(dtype, target):
    lowest = np.iinfo(dtype).min
    a, b = np.array([7, -7, 7, 5, lowest, lowest], dtype), np.array([2, 2, -2, 0, 0, -1], dtype)
    expected = {mini.DIV: [3, -3, -3, 0, 0, lowest], mini.MOD: [1, 1, -1, 0, 0, 0], mini.FMOD: [1, -1, 1, 0, 0, 0]}
    for (function, want), lanes in itertools.product(expected.items(), (1, target.lanes(dtype))):
        loop = Loop(Elementwise(function), (dtype, dtype), lanes)
        assert Compiled([loop], target).run(loop, a, b).tolist() == want


@on_each_target
@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_every_half_widens_exactly_and_every_tie_rounds_to_even(half, target):
    widen, *narrowings = loops = [
        Loop(Elementwise(mini.CAST, to), (source,), target.lanes(F32))
        for source, to in ((half, F32), (F32, half), (F64, half))
    ]
    compiled, every = Compiled(loops, target), np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = evaluated(widen, [every])
    assert_same(widen, [every], compiled.run(widen, every), wide)
    finite = np.unique(wide[np.isfinite(wide)]).astype(F64)
    finite = finite[abs(finite) >= np.finfo(F32).tiny]
    for below, above in (np.stack([side[:-1], side[1:]]) for side in (finite[finite < 0], finite[finite > 0])):
        even = np.where(below.astype(half).view(np.uint16) % 2, above, below)
        for loop in narrowings:
            ties = ((below + above) / 2).astype(loop.dtypes[0])
            for x, want in ((np.nextafter(ties, -np.inf), below), (ties, even), (np.nextafter(ties, np.inf), above)):
                assert_same(loop, [x], compiled.run(loop, x), want.astype(half))


@on_each_target
@pytest.mark.parametrize(("dtype", "bits"), [("i4", 30), ("u4", 31), ("i8", 40), ("i8", 62), ("u8", 63)])
def test_integers_round_to_bfloat16_once(dtype, bits, target):
    loop, step = Loop(Elementwise(mini.CAST, BF16), (np.dtype(dtype),), 4), 2 ** (bits - 7)
    for sign in (1, -1) if dtype[0] == "i" else (1,):
        x = np.array([sign * (2**bits + extra) for extra in (step // 2, step // 2 + 1, 3 * step // 2 - 1)], dtype)
        want = [sign * (2**bits + extra) for extra in (0, step, step)]
        assert Compiled([loop], target).run(loop, x).astype(F64).tolist() == want


@on_each_target
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_float_remainder_is_exact(dtype, target):
    rng, loop = np.random.default_rng(0), Loop(Elementwise(mini.FMOD), (dtype, dtype), target.lanes(dtype))
    x, y = any_magnitude(rng, 5000, dtype), any_magnitude(rng, 5000, dtype)
    assert_same(loop, [x, y], Compiled([loop], target).run(loop, x, y), np.fmod(x, y))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("function", EXACTLY, ids=str)
def test_errors_are_within_the_documented_bounds(function, dtype):
    errors = worst_errors(function, dtype, 90_000 if dtype == F32 else 1500)
    assert all(error <= MOST_ULPS[function][dtype == F64] for error in errors.values()), errors


@pytest.mark.parametrize("target", [*runnable_targets().values(), *FOREIGN_TARGETS], ids=lambda target: target.name)
def test_no_library_is_called(target):
    loops = [loop for dtype in (F32, F64, I64) for loop in loops_of(dtype, target.lanes(dtype))]
    loops += [loop for dtype in FLOATS[2:] for loop in loops_of(dtype, 1) if loop.op.function is mini.CAST]
    assembly = compile_assembly(module_of(loops, target))
    called = set(re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", assembly, re.MULTILINE))
    assert {name.lstrip("_") for name in called} == {"rillet.reduce_angle"}
