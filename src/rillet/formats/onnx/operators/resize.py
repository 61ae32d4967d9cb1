"""Resize and Upsample."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.formats.common.operators.resize import Interpolation, known_floats, resize, scaled_axis
from rillet.formats.onnx.registry import importer
from rillet.graph import scope
from rillet.ops import Wire

importer("Resize", since=11)(resize)


@importer("Resize", "Upsample")
def early_resize(
    x: Wire,
    factors: Wire | None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Wire:
    scales = known_floats(factors, "its scales") if factors else scales or (1, 1, height_scale, width_scale)
    scope.require_equal(len(scales), x.rank, "each axis needs one scale")
    for axis, scale in enumerate(scales):
        rounding = "ceil" if scale < 1 else "floor"
        method = Interpolation(mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)
        x = method.apply(x, {axis: scaled_axis(method, x.shape[axis], scale)})
    return x
