"""Resizing, one axis at a time. The modes have the names of ONNX's Resize, which covers those of the other formats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.operands import fixed, known, sizes
from rillet.formats.common.refusals import choose, malformed
from rillet.graph import BOOL, F32, F64, I64, Dim, dims, is_float, scope
from rillet.ops import Wire, arange, ceil, constant, floor, from_sizes, full, maximum, measure, pad, rint, where
from rillet.ops.layers.pointwise import widened
from rillet.ops.layers.resampling import LINEAR, Filter, Phase, cubic, resample, sample

_LARGEST_TERM = 1 << 10  # of a scale that is taken to be a simple fraction
_SHORTEST_LIMIT = 10**6  # on the length of an axis, that is worth imposing so that it can stream


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `old` positions to `new`, at a scale of `up / down`."""

    old: Dim
    new: Dim
    up: Dim
    down: Dim
    region: tuple[float, float] = (0, 1)


def _real(dim: Dim) -> Wire:
    return from_sizes(dim).astype(F64)


def _half_pixel(i: Wire, a: _Axis, shift: Dim = 0) -> Wire:
    return (i * (a.down * 2) + (a.down - a.up + shift)) / (a.up * 2)


def _cropped(i: Wire, a: _Axis) -> Wire:
    (start, end), steps = a.region, _real(a.new - 1)
    return where(steps > 0, i * (end - start) / steps + start, (start + end) / 2) * (a.old - 1)


# Each divides last, so that a position which is a whole or a half comes out exactly.
_POSITIONS: dict[str, Callable[[Wire, _Axis], Wire]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda i, a: _half_pixel(i, a, a.old * a.up - a.new * a.down),
    "pytorch_half_pixel": lambda i, a: where(_real(a.new) > 1, _half_pixel(i, a), 0),
    "tf_half_pixel_for_nn": lambda i, a: _half_pixel(i, a, a.up),
    "asymmetric": lambda i, a: i * a.down / a.up,
    "align_corners": lambda i, a: i * (a.old - 1) / maximum(_real(a.new - 1), 1),
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Wire], Wire]] = {
    "round_prefer_floor": lambda position: ceil(position - 0.5),
    "round_prefer_ceil": lambda position: floor(position + 0.5),
    "floor": floor,
    "ceil": ceil,
}


@dataclass(frozen=True, kw_only=True)
class Interpolation(AttributeGroup):
    """The attributes of a Resize that say where it samples, and how it blends."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    @property
    def filter(self) -> Filter | None:
        filters = {"nearest": None, "linear": LINEAR, "bilinear": LINEAR, "cubic": cubic(self.cubic_coeff_a)}
        return choose("mode", self.mode, filters)

    def positions(self, a: _Axis) -> Wire:
        locate = choose("coordinate_transformation_mode", self.coordinate_transformation_mode, _POSITIONS)
        return locate(arange(a.new).astype(F64), a)

    def taps(self, a: _Axis) -> tuple[Wire, Wire | None]:
        if (kernel := self.filter) is None:
            return choose("nearest_mode", self.nearest_mode, _ROUNDINGS)(self.positions(a)).astype(I64)[:, None], None
        if self.antialias and not scope.proves(a.up, at_least=a.down):
            up, down = fixed((a.up, a.down), "its scale")
            kernel = kernel.stretched(max(down / max(up, 1), 1))
        return kernel.taps(self.positions(a), a.old if self.exclude_outside else None)

    @property
    def is_periodic(self) -> bool:
        """Whether an output's position follows from the scale alone, so that the weights repeat."""
        modes = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric")
        return self.coordinate_transformation_mode in modes

    def phases(self, scale: Fraction) -> Sequence[Phase]:
        """For the outputs of one period, on an axis without ends."""
        up, down = scale.as_integer_ratio()
        indices, weights = replace(self, exclude_outside=0).taps(_Axis(down * 2, up * 2, up, down))
        rows = zip(known(indices, "taps"), known(weights or constant(np.ones((up * 2, 1))), "weights"), strict=True)
        return [{int(j): float(w) for j, w in zip(*row, strict=True) if w} for row in rows][:up]

    def resized(self, x: Wire, axis: int, a: _Axis) -> Wire:
        """With windows wherever they are needed to stream, or cheaper than gathering."""
        mode, scale = self.coordinate_transformation_mode, _ratio(a.up, a.down)
        is_centred = mode == "half_pixel_symmetric" and a.old * a.up == a.new * a.down
        inside_only = bool(self.exclude_outside and self.filter)
        if not scale or not (self.is_periodic or is_centred) or a.new != a.old * scale.numerator // scale.denominator:
            return sample(x, axis, *self.taps(a))
        if isinstance(a.old, int) and (scale.denominator > 1 or inside_only):
            return sample(x, axis, *self.taps(a))
        phases = self.phases(scale)
        y = resample(x, axis, phases, scale.denominator, a.new, inside_only=inside_only)
        if mode == "pytorch_half_pixel" and scale < 1 and not scope.proves(a.new, at_least=2):
            at_start = replace(self, coordinate_transformation_mode="asymmetric").phases(scale)[0]
            if at_start != phases[0]:  # an only output lies at position 0
                only = resample(x, axis, [at_start] * len(phases), scale.denominator, a.new, inside_only=inside_only)
                return where(_has_neighbour(a.new).unsqueeze(range(1, x.rank - axis)), y, only)
        return y

    def apply(self, x: Wire, axes: dict[int, _Axis]) -> Wire:
        y = x if self.filter is None else widened(x) if is_float(x.dtype) else x.astype(F64)
        changed = {axis: a for axis, a in axes.items() if (a.up, a.new, a.region) != (a.down, a.old, (0, 1))}
        for axis, a in changed.items():
            y = self.resized(y, axis, a)
        for axis, a in changed.items() if self.crops else ():
            positions = self.positions(a).unsqueeze(range(1, x.rank - axis))
            y = where((positions < 0) | (positions > a.old - 1), self.extrapolation_value, y)
        return (y if is_float(x.dtype) or y.dtype == x.dtype else rint(y)).astype(x.dtype)


def _ratio(a: Dim, b: Dim) -> Fraction | None:
    """`a / b`, if that is the same whatever the sizes."""
    if a == 0 or b == 0:
        return None
    ratio = Fraction(dims.terms_of(a)[0][1], dims.terms_of(b)[0][1])
    return ratio if ratio > 0 and a * ratio.denominator == b * ratio.numerator else None


def _has_neighbour(length: Dim) -> Wire:
    """`length > 1` at each position, told from the next positions alone, so that it streams."""
    present = pad(full([length], True, BOOL), 0, 1, 1)
    return present.narrow(0, 0, length) | present.narrow(0, 2, length)


def scaled_axis(method: Interpolation, length: Dim, scale: float, region: tuple[float, float] = (0, 1)) -> _Axis:
    if not 0 < scale < math.inf:
        raise malformed(f"it has a scale of {scale}")
    exact = Fraction(scale)
    simple = exact.limit_denominator(_LARGEST_TERM)
    meant = simple if np.float32(simple.numerator / simple.denominator) == scale else exact  # 0.6 is meant as 3/5
    up, down = meant.as_integer_ratio()
    if exact == simple and region == (0, 1):
        new = length * up // down
    elif method.is_periodic and not isinstance(length, int) and (longest := _longest_exact_axis(exact, meant)):
        reason = f"on so long an axis, its float32 scale no longer acts as {meant}. Give it sizes in place of scales"
        scope.require(longest, at_least=length, reason=reason)
        new = length * up // down
    else:
        new = measure(floor(from_sizes(length).astype(F32) * (region[1] - region[0]) * scale), signed=False)
    return _Axis(length, new, up, down, region)


def _longest_exact_axis(scale: Fraction, meant: Fraction) -> int | None:
    """Up to this length, `floor(length * scale)` in float32 is `floor(length * meant)`. None if that is too short.

    A whole product must be rounded back up to itself, and any other, which is short of the next whole number by at
    least `1 / denominator`, must not reach it through two errors of `2**-24`.
    """
    longest = ((1 << 23) - meant.denominator) // meant.numerator
    return longest if longest >= _SHORTEST_LIMIT and scale / meant > 1 - Fraction(1, 1 << 25) else None


def _sized(
    lengths: Sequence[Dim], targets: Sequence[Dim], regions: Sequence[tuple[float, float]], policy: str
) -> list[_Axis]:
    pick = choose("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if pick is None:
        return [_Axis(old, new, new, old, region) for old, new, region in zip(lengths, targets, regions, strict=True)]
    olds = fixed(lengths, "the size of its input")
    scale = pick(map(Fraction, fixed(targets, "its sizes"), olds))
    return [
        _Axis(old, math.floor(old * scale + Fraction(1, 2)), scale.numerator, scale.denominator, region)
        for old, region in zip(olds, regions, strict=True)
    ]


def known_floats(operand: Wire, what: str) -> list[float]:
    return [float(number) for number in known(operand, what).flat]


def resize(
    x: Wire,
    roi: Wire | None,
    scales: Wire | None,
    targets: Wire | None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    shared: Interpolation,
) -> Wire:
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    lengths, count = [x.shape[axis] for axis in chosen], len(x.axes(chosen))
    scales, targets = (None if given is None or given.size == 0 else given for given in (scales, targets))
    corners = (
        known_floats(roi, "its region") if roi and roi.size != 0 and shared.crops else [0.0] * count + [1.0] * count
    )
    regions = list(zip(corners[:count], corners[count:], strict=True))
    if not (given := scales or targets) or (scales and targets):
        raise malformed("it needs either scales or sizes")
    scope.require_equal(given.size, count, "each axis needs one scale or size")
    if scales:
        plans = list(map(partial(scaled_axis, shared), lengths, known_floats(scales, "its scales"), regions))
    else:
        plans = _sized(lengths, sizes(given, "its sizes"), regions, keep_aspect_ratio_policy)
    return shared.apply(x, dict(zip(chosen, plans, strict=True)))
