"""The error of each math function, in units in the last place. Run this for docs/reference/numerics.md."""

import math
from dataclasses import dataclass

import numpy as np
from mpmath import mp
from pointwise import Compiled, Loop

from rillet.graph.facts import F32, F64
from rillet.ops import Elementwise
from rillet.ops import elementwise as mini
from rillet.target.host import runnable_targets

EXACTLY = {
    mini.EXP: mp.exp,
    mini.LOG: mp.log,
    mini.TANH: mp.tanh,
    mini.SIGMOID: lambda x: 1 / (1 + mp.exp(-x)),
    mini.ERF: mp.erf,
    mini.SIN: mp.sin,
    mini.COS: mp.cos,
    mini.POW: mp.power,
}


def any_magnitude(rng, count, dtype, largest=math.inf):
    """Normal numbers of either sign, spread evenly over their bit patterns."""
    info, bits = np.finfo(dtype), f"u{dtype.itemsize}"
    low, high = np.array([info.tiny, min(largest, float(info.max))], dtype).view(bits)
    return rng.integers(low, high, count, bits, endpoint=True).view(dtype) * rng.choice([-1, 1], count).astype(dtype)


def arguments(function, dtype, count):
    """A third of any magnitude, and the rest where the function bends or its method is weakest."""
    rng, third, overflow = np.random.default_rng(0), count // 3, math.log(np.finfo(dtype).max)
    if function is mini.POW:
        (base,) = arguments(mini.LOG, dtype, count)
        base = base[base != 1]
        return base, (rng.uniform(-overflow, overflow, base.size) / np.log(base.astype(F64))).astype(dtype)
    if function is mini.LOG:
        parts = abs(any_magnitude(rng, third, dtype)), rng.uniform(0.5, 2, third), 1 + rng.normal(0, 1e-3, third)
    elif function in (mini.SIN, mini.COS):
        near_zeros = np.round(2 ** rng.uniform(0, 44 if dtype == F64 else 20, third)) * (math.pi / 2)
        parts = any_magnitude(rng, third, dtype), rng.uniform(-20, 20, third), near_zeros
    else:
        reach = overflow if function in (mini.EXP, mini.SIGMOID) else 10
        parts = any_magnitude(rng, third, dtype, reach), rng.uniform(-reach, reach, third), rng.uniform(-4, 4, third)
    return (np.concatenate(parts).astype(dtype),)


@dataclass(frozen=True)
class Truth:
    """Exact results, each as the sum of a float64 and a remainder relative to it."""

    operands: tuple[np.ndarray, ...]
    rounded: np.ndarray
    remainder: np.ndarray

    @classmethod
    def of(cls, function, dtype, count):
        operands = arguments(function, dtype, count)
        if dtype == F32:
            return cls(operands, np.asarray(function.numpy(*(x.astype(F64) for x in operands)), F64), np.zeros(1))
        with mp.workprec(100):
            exact = [EXACTLY[function](*map(mp.mpf, point)) for point in zip(*operands, strict=True)]
            remainder = [float(y / float(y) - 1) if 0 < abs(float(y)) < math.inf else 0 for y in exact]
            return cls(operands, np.array(exact, F64), np.array(remainder))

    def worst_error(self, results):
        """Where the result is at least twice the smallest normal number. Below that it may be flushed to zero."""
        info = np.finfo(results.dtype)
        counted = (abs(self.rounded) >= 2 * info.tiny) & (abs(self.rounded) <= info.max)
        mantissa, exponent = np.frexp(self.rounded)
        error = np.ldexp(results.astype(F64), -exponent) - mantissa - mantissa * self.remainder
        return abs(np.ldexp(error[counted], info.nmant + 1)).max()


def loop_of(function, dtype, lanes):
    return Loop(Elementwise(function), (dtype,) * (1 + (function is mini.POW)), lanes)


def worst_errors(function, dtype, count):
    """By target."""
    truth, errors = Truth.of(function, dtype, count), {}
    for name, target in runnable_targets().items():
        loop = loop_of(function, dtype, target.lanes(dtype))
        errors[name] = truth.worst_error(Compiled([loop], target).run(loop, *truth.operands))
    return errors


if __name__ == "__main__":
    for function in EXACTLY:
        for dtype, count in ((F32, 6_000_000), (F64, 60_000)):
            errors = worst_errors(function, dtype, count)
            print(function, dtype, *(f"{name} {error:.2f}" for name, error in errors.items()), sep="\t")
