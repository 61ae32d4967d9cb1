"""Random tensors: a hash of a key and each element's position, so that no generator state is carried."""

from __future__ import annotations

import math

import numpy as np

from rillet.graph import F32, F64, I32, I64, U64, DType, Shape, dims
from rillet.ops import arange, cos, log, sqrt
from rillet.ops.sources import Entropy
from rillet.ops.wire import Wire, constant, emit

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _mixed(bits: Wire) -> Wire:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _random_bits(shape: Shape, seed: float | None) -> Wire:
    key = emit(Entropy()) if seed is None else _mixed(constant(np.array(float(seed)).view(U64)))
    return _mixed((arange(dims.product(shape)).astype(U64) + 1) * _GOLDEN_RATIO + key).reshape(shape)


def _fraction(bits: Wire, dtype: DType) -> Wire:
    """The highest bits, as many as `dtype` holds exactly, as a number from 0 up to 1."""
    width = _SIGNIFICANT_BITS.get(dtype.name, 1)
    whole = (bits >> (64 - width)).astype(I64 if dtype == F64 else I32)
    return whole.astype(F64 if dtype == F64 else F32) * 2.0**-width


def uniform(shape: Shape, dtype: DType, seed: float | None = None) -> Wire:
    """From 0 up to 1. With a seed, every run gives the same numbers."""
    return _fraction(_random_bits(shape, seed), dtype).astype(dtype)


def normal(shape: Shape, dtype: DType, seed: float | None = None) -> Wire:
    """By the Box-Muller transform."""
    bits, working = _random_bits(shape, seed), F64 if dtype == F64 else F32
    radius = sqrt(log(1 - _fraction(bits, working)) * -2)
    turn = _fraction(_mixed(bits) if dtype == F64 else bits << 32, working)
    return (radius * cos(turn * math.tau)).astype(dtype)
