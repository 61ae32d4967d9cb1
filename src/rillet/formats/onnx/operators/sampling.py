"""Operators that read or write an image at computed positions."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.formats.common.operands import integers, sizes
from rillet.formats.common.operators.resize import Interpolation, known_floats, resize, scaled_axis
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.onnx.operators.convolution import Convolution, explicit_slidings
from rillet.formats.onnx.registry import importer
from rillet.graph import F64, Dim, dims, is_float, scope
from rillet.ops import Wire, contract, full, put_along_axis
from rillet.ops.layers.indexing import positions_along
from rillet.ops.layers.pointwise import widened
from rillet.ops.layers.resampling import LINEAR, cubic
from rillet.ops.layers.sampling import Outside, interpolate
from rillet.ops.layers.windowed import overlap_add

_FILTERS = {"nearest": None, "linear": LINEAR, "bilinear": LINEAR, "cubic": cubic(-0.75), "bicubic": cubic(-0.75)}


@importer("GridSample")
def sample_grid(
    x: Wire, grid: Wire, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Wire:
    require_rank(grid, max(x.rank, 3), "the grid")
    batch, channels, *space = x.shape
    scope.require_equal(grid.shape[0], batch, "the input and the grid differ in batch size")
    scope.require_equal(grid.shape[-1], len(space), "the grid needs one coordinate for each axis")
    mirror: Outside = "reflect" if align_corners else "symmetric"
    margins: dict[str, Outside] = {"zeros": "zeros", "border": "edge", "reflection": mirror}
    kernel, outside = choose("mode", mode, _FILTERS), choose("padding_mode", padding_mode, margins)
    points = widened(grid).reshape((batch, dims.product(grid.shape[1:-1]), len(space))) + 1
    positions = [
        points[..., -i] * 0.5 * (length - 1) if align_corners else (points[..., -i] * length - 1) * 0.5
        for i, length in enumerate(space, 1)
    ]
    y = interpolate(widened(x) if is_float(x.dtype) or not kernel else x.astype(F64), positions, kernel, outside)
    return y.astype(x.dtype).reshape((batch, channels, *grid.shape[1:-1]))


@importer("DeformConv")
def deformable_convolution(
    x: Wire,
    weights: Wire,
    offsets: Wire,
    bias: Wire | None,
    mask: Wire | None,
    *,
    offset_group: int = 1,
    shared: Convolution,
) -> Wire:
    if shared.auto_pad != "NOTSET" or offset_group < 1:
        raise malformed("it has an auto_pad, or no offset groups")
    slidings, (batch, channels, *space) = shared.slidings(x, weights), x.shape
    kernel, counts = [s.size for s in slidings], [s.count(n) for s, n in zip(slidings, space, strict=True)]
    rank, images, layout = len(space), batch * offset_group, (*kernel, *counts)
    points = dims.product(layout)
    offsets = offsets.broadcast_to((batch, offset_group * dims.product(kernel) * rank, *counts))
    offsets = widened(offsets).reshape((images, *kernel, rank, *counts))
    positions = []
    for i, s in enumerate(slidings):
        regular = positions_along(i, layout) * s.dilation + positions_along(rank + i, layout) * s.stride - s.before
        positions.append((offsets.pick(1 + rank, i) + regular.astype(offsets.dtype)).reshape((images, points)))
    taps = interpolate(widened(x).reshape((images, channels // offset_group, *space)), positions, LINEAR, "zeros")
    if mask:
        taps = taps * widened(mask).reshape((images, 1, points))
    groups, (filters, depth) = shared.group, weights.shape[:2]
    taps = taps.reshape((batch, groups, depth, dims.product(kernel), dims.product(counts)))
    factors = widened(weights).reshape((groups, filters // groups, depth, dims.product(kernel)))
    y = contract(taps, "bgckp", factors, "gfck", "bgfp").reshape((batch, filters, *counts))
    return (y + widened(bias).reshape((filters, *[1] * rank)) if bias else y).astype(x.dtype)


@importer("Col2Im")
def fold_blocks(
    x: Wire,
    image_shape: Wire,
    block_shape: Wire,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Wire:
    require_rank(x, 3, "the input")
    space, block = sizes(image_shape, "its image_shape"), integers(block_shape, "its block_shape")
    slidings = explicit_slidings(2 + len(space), block, strides, dilations, pads)
    batch, depth, blocks = x.shape
    counts = [sliding.count(length) for sliding, length in zip(slidings, space, strict=True)]
    scope.require_equal(blocks, dims.product(counts), "the number of blocks does not suit the image")
    split = widened(x).reshape((batch, depth // dims.product(block), *block, *counts))
    image = split.transpose([0, 1, *range(2 + len(block), split.rank), *range(2, 2 + len(block))])
    for axis in reversed(range(len(block))):
        image = overlap_add(image, 2 + axis, slidings[axis], space[axis])
    return image.astype(x.dtype)


@importer("MaxUnpool")
def unpool(
    x: Wire,
    indices: Wire,
    output_shape: Wire | None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Wire:
    pairs = zip(explicit_slidings(x.rank, kernel_shape, strides, (), pads), x.shape[2:], strict=True)
    shape: list[Dim] = [*x.shape[:2], *((n - 1) * s.stride + s.size - s.before - s.after for s, n in pairs)]
    shape = sizes(output_shape, "its output_shape") if output_shape else shape
    scope.require_equal(len(shape), x.rank, "its output_shape needs one size for each axis")
    blank = full([dims.product(shape)], 0, x.dtype)
    return put_along_axis(blank, indices.reshape([x.size]), x.reshape([x.size]), 0).reshape(shape)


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


importer("Resize", since=11)(resize)
