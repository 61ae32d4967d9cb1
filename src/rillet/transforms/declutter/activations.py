"""Gated activations, however they are spelled: GELU with erf or tanh, hard swish and hard sigmoid."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from rillet.graph import Node, has_one_reader
from rillet.ops import Elementwise, MiniOp, Wire, pointwise
from rillet.ops import elementwise as mini
from rillet.ops.functions import sigmoid
from rillet.transforms.declutter.patterns import function_of, is_wide_float, scalar, with_constant
from rillet.transforms.declutter.sensitivity import rounding_matters
from rillet.transforms.declutter.table import rewrite

_DEEPEST_PRODUCT = 3
_MODERATE = 256.0  # larger or smaller scales stay where they are: moving them could overflow, or cancel badly


@dataclass(frozen=True)
class _Product:
    scale: float
    factors: tuple[Wire, ...]

    @classmethod
    def of(cls, wire: Wire, depth: int = _DEEPEST_PRODUCT) -> _Product:
        """`wire` is taken apart whoever reads it, and its operands only if nothing else does."""
        if (value := scalar(wire)) is not None and _is_moderate(abs(value)):
            return cls(value, ())
        if not depth or function_of(wire) is not mini.MUL:
            return cls(1, (wire,))
        a, b = (cls.of(x, depth - 1 if has_one_reader(x) else 0) for x in wire.producer.inputs)
        return cls(a.scale * b.scale, a.factors + b.factors)


@rewrite(Elementwise)
def scale_gate(node: Node[Elementwise]) -> Wire | None:
    """In `x * gate * c`, the gate takes `c` on for free, or as half of a fused multiply-add."""
    if node.op.function is not mini.MUL or not is_wide_float(node.output.dtype):
        return None
    product = _Product.of(node.output)
    if product.scale == 1 or not _is_moderate(product.scale) or len(product.factors) > 2:
        return None
    for i, gate in enumerate(product.factors):
        others = product.factors[:i] + product.factors[i + 1 :]
        scaled = _scaled_bell_gate(gate, product.scale) or _scaled_clip(gate, product.scale)
        if scaled and gate not in others and not rounding_matters(node.output):
            return functools.reduce(operator.mul, others, scaled)
    return None


def _scaled_bell_gate(gate: Wire, scale: float) -> Wire | None:
    """`(1 + erf(u)) * scale`, or `(1 + tanh(u)) / 2`, which is `sigmoid(2 * u)`."""
    match _with_scalar(gate, mini.ADD):
        case (curve, 1) if function_of(curve) is mini.ERF:
            return curve * scale + scale
        case (curve, 1) if function_of(curve) is mini.TANH and scale == 0.5 and has_one_reader(curve):
            return sigmoid(_doubled(curve.producer.inputs[0]))
    return None


def _doubled(u: Wire) -> Wire:
    """`2 * u`, in Horner's form if `u` is `a*x + b*x**3`."""
    match _odd_cubic(u) if has_one_reader(u) else None:
        case (x, a, b) if a * b > 0:
            return x * (x * x * (2 * b) + 2 * a)
    return u * 2


def _odd_cubic(u: Wire) -> tuple[Wire, float, float] | None:
    outer = _Product.of(u)
    for i, total in enumerate(outer.factors):
        if function_of(total) is not mini.ADD:
            continue
        rest = outer.factors[:i] + outer.factors[i + 1 :]
        terms = (_Product.of(term, _DEEPEST_PRODUCT * has_one_reader(term)) for term in total.producer.inputs)
        linear, cubic = sorted(terms, key=lambda term: len(term.factors))
        if len(x := rest + linear.factors) == 1 and rest + cubic.factors == x * 3:
            return x[0], outer.scale * linear.scale, outer.scale * cubic.scale
    return None


def _scaled_clip(gate: Wire, scale: float) -> Wire | None:
    """`clip(x + a, low, high) * scale`."""
    bounds: list[tuple[MiniOp, float]] = []
    while len(bounds) < 2 and (function := function_of(gate)) and (found := _with_scalar(gate, mini.MAX, mini.MIN)):
        gate = found[0]
        bounds.insert(0, (function, found[1]))
    shifted = _with_scalar(gate, mini.ADD)
    if len(bounds) < 2 or not shifted or not _is_moderate(abs(shifted[1])):
        return None
    result = shifted[0] * scale + shifted[1] * scale
    for function, bound in bounds:
        result = pointwise(function, result, bound * scale)
    return result


def _with_scalar(wire: Wire, *functions: MiniOp) -> tuple[Wire, float] | None:
    found = with_constant(wire, *functions)
    return (found[0], found[1].item()) if found and found[1].size == 1 and has_one_reader(wire) else None


def _is_moderate(scale: float) -> bool:
    return 1 / _MODERATE <= scale <= _MODERATE
