"""Resizing `[batch, height, width, channels]`, and trading space for depth."""

from __future__ import annotations

import itertools
from functools import partial, reduce

from rillet.formats.common.operands import fixed, sizes
from rillet.formats.common.operators import shapes
from rillet.formats.common.operators.resize import Interpolation, resize
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.common.tf_dialect.operators.convolution import channels_first
from rillet.formats.common.tf_dialect.registry import importer
from rillet.formats.common.tf_dialect.values import as_index
from rillet.graph import F32, F64, I64, Dim, dims
from rillet.ops import Wire, arange, floor, from_sizes, full, rint, where
from rillet.ops.layers.pointwise import clip
from rillet.ops.layers.resampling import cubic, repeat, sample

_CUBIC_STEPS = 1024  # TensorFlow looks its cubic's weights up in a table


def _targets(x: Wire, shape: Wire, align_corners: bool, half_pixel_centers: bool) -> list[tuple[int, Dim]]:
    require_rank(x, 4, "the images")
    if align_corners and half_pixel_centers:
        raise malformed("it cannot both align corners and centre pixels")
    return list(zip((1, 2), sizes(shape, "its size"), strict=True))


def _positions(old: Dim, new: Dim, align_corners: bool, half_pixel_centers: bool) -> Wire:
    """In float32 and in TensorFlow's order, since their rounding decides which pixel is nearest."""
    before, after = (from_sizes(length).astype(F32) for length in (old, new))
    scale = where(after > 1, (before - 1) / (after - 1), before / after) if align_corners else before / after
    return (arange(new).astype(F32) + 0.5 * half_pixel_centers) * scale


@importer("ResizeNearestNeighbor")
def resize_nearest(x: Wire, shape: Wire, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Wire:
    for axis, new in _targets(x, shape, align_corners, half_pixel_centers):
        times = dims.divide_exactly(new, x.shape[axis])
        if isinstance(times, int) and (half_pixel_centers or times.bit_count() == 1) and not align_corners:
            x = repeat(x, axis, times)
        else:
            positions = _positions(x.shape[axis], new, align_corners, half_pixel_centers).astype(F64)
            x = sample(x, axis, floor(positions + 0.5 * align_corners).astype(I64)[:, None], None)
    return x


@importer("ResizeBilinear")
def resize_bilinear(x: Wire, shape: Wire, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Wire:
    axes, _ = zip(*_targets(x, shape, align_corners, half_pixel_centers), strict=True)
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    method = Interpolation(mode="linear", coordinate_transformation_mode=mode)
    return resize(x.astype(F32), None, None, shape, axes=axes, shared=method)


@importer("ResizeBicubic")
def resize_bicubic(x: Wire, shape: Wire, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Wire:
    """With centred pixels the cubic is another, and leaves out what lies beyond the edges."""
    y, kernel = x.astype(F32), cubic(-0.5 if half_pixel_centers else -0.75)
    for axis, new in _targets(x, shape, align_corners, half_pixel_centers):
        positions = _positions(x.shape[axis], new, align_corners, half_pixel_centers) - 0.5 * half_pixel_centers
        stepped = rint(positions.astype(F64) * _CUBIC_STEPS) / _CUBIC_STEPS
        y = sample(y, axis, *kernel.taps(stepped, x.shape[axis] if half_pixel_centers else None))
    return y


@importer("CropAndResize")
def crop_and_resize(
    x: Wire, boxes: Wire, owners: Wire, shape: Wire, *, method: str = "bilinear", extrapolation_value: float = 0
) -> Wire:
    """A box is its top, left, bottom and right, as fractions of the image that `owners` picks for it."""
    require_rank(x, 4, "the images")
    blends = choose("method", method, {"bilinear": True, "nearest": False})
    (batch, height, width, depth), pixels = x.shape, x.astype(F32)
    taps, inside = [], []
    for axis, (length, count) in enumerate(
        zip((height, width), fixed(sizes(shape, "its size"), "its size"), strict=True)
    ):
        low, high = boxes[:, axis, None], boxes[:, axis + 2, None]
        step = (high - low) * (length - 1) / max(count - 1, 1)
        positions = (low if count > 1 else (low + high) * 0.5) * (length - 1) + arange(count).astype(F32) * step
        positions = positions.unsqueeze(2 - axis)
        inside.append((positions >= 0) & (positions <= length - 1))
        first = floor(positions if blends else positions + 0.5)
        shares = [1 - (positions - first), positions - first] if blends else [full(first.shape, 1, F32)]
        taps.append([(clip(first.astype(I64) + i, 0, length - 1), share) for i, share in enumerate(shares)])
    pixels, images = pixels.reshape((batch * height * width, depth)), as_index(owners)[:, None, None]
    terms = (
        pixels.take((images * height + row) * width + column, 0) * (a * b)[..., None]
        for (row, a), (column, b) in itertools.product(*taps)
    )
    return where((inside[0] & inside[1])[..., None], reduce(Wire.__add__, terms), extrapolation_value)


@importer("DepthToSpace")
def depth_to_space(x: Wire, *, block_size: int, data_format: str = "NHWC") -> Wire:
    return channels_first(x, data_format, partial(shapes.depth_to_space, blocksize=block_size))


@importer("SpaceToDepth")
def space_to_depth(x: Wire, *, block_size: int, data_format: str = "NHWC") -> Wire:
    return channels_first(x, data_format, partial(shapes.space_to_depth, blocksize=block_size))
