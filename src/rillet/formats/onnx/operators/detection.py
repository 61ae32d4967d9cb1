"""The operators of object detectors: pooling over regions, and suppressing boxes that overlap."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rillet.formats.common.operators.suppression import suppress_overlaps
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.graph import I64, scope
from rillet.ops import Wire, arange, ceil, floor, from_sizes, maximum, measure, minimum, scan, stack, where
from rillet.ops.layers.pointwise import clip, widened, with_sign_of


def _for_each_region(x: Wire, images: Wire, boxes: Wire, pool: Callable[[Callable[..., Wire], Wire], Wire]) -> Wire:
    """`pool(read, box)` gives `[rows, columns, channels]`.

    `read` takes `[rows, taps]` and `[columns, taps]` coordinates, and gives `[rows, columns, taps, taps, channels]`.
    """
    require_rank(x, 4, "the input")
    batch, channels, height, width = x.shape
    scope.require(height * width, at_least=1, reason="an empty image has no regions")
    pixels = widened(x).moveaxis(1, -1).reshape((batch * height * width, channels))

    def step(_: list[Wire], region: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        image = arange(batch).take(region[0], 0)  # checks it

        def read(rows: Wire, columns: Wire) -> Wire:
            rows, columns = _crossed(clip(rows, 0, height - 1), clip(columns, 0, width - 1))
            return pixels.take(((image * height + rows) * width + columns).squeeze(-1), 0)

        return [], [pool(read, region[1])]

    return scan(step, [], [images.astype(I64), widened(boxes)])[1][0].moveaxis(-1, 1).astype(x.dtype)


def _crossed(rows: Wire, columns: Wire) -> tuple[Wire, Wire]:
    return rows[:, None, :, None, None], columns[None, :, None, :, None]


def _require_columns(rois: Wire, count: int) -> None:
    require_rank(rois, 2, "the regions")
    scope.require_equal(rois.shape[1], count, f"each region needs {count} numbers")


@importer("RoiAlign")
def align_regions(
    x: Wire,
    rois: Wire,
    images: Wire,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Wire:
    """The "max" is that of the weighted pixels, before they are summed, as the standard's tests have it."""
    transformation = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    shift = choose("coordinate_transformation_mode", transformation, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    averages = choose("mode", mode, {"avg": True, "max": False})
    _require_columns(rois, 4)

    def taps(start: Wire, end: Wire, bins: int, axis: int) -> tuple[Wire, Wire]:
        length, extent = x.shape[axis], end - start if shift else maximum(end - start, 1)
        count = sampling_ratio if sampling_ratio > 0 else measure(ceil(extent / bins), signed=False)
        corners, within = (arange(n).astype(start.dtype) for n in (bins, count))
        at = start + corners[:, None] * (extent / bins) + (within + 0.5) * (extent / bins) / count
        inside = clip(at, 0, length - 1)
        low = floor(inside)
        weights = where(((at >= -1) & (at <= length))[..., None], stack([1 - (inside - low), inside - low], -1), 0)
        shape = (bins, count * 2)
        return (low.astype(I64)[..., None] + arange(2)).reshape(shape), weights.reshape(shape)

    def pool(read: Callable[..., Wire], box: Wire) -> Wire:
        box = box * spatial_scale - shift
        (rows, down), (columns, across) = taps(box[1], box[3], output_height, 2), taps(box[0], box[2], output_width, 3)
        samples = from_sizes(down.shape[1] * across.shape[1] // 4).astype(box.dtype)
        down, across = _crossed(down, across)
        weighted = read(rows, columns) * (down * across)
        return where(samples > 0, weighted.sum((2, 3)) / samples if averages else weighted.max((2, 3)), 0)

    return _for_each_region(x, images, rois, pool)


@importer("MaxRoiPool")
def pool_regions(x: Wire, rois: Wire, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Wire:
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise malformed(f"its pooled_shape is {list(pooled_shape)}")
    _require_columns(rois, 5)

    def taps(first: Wire, last: Wire, axis: int) -> tuple[Wire, Wire]:
        """A short bin repeats its last pixel."""
        bins = pooled_shape[axis - 2]
        edges = arange(bins + 1).astype(first.dtype) * (maximum(last - first + 1, 1) / bins)
        starts, ends = (clip(e + first, 0, x.shape[axis]).astype(I64) for e in (floor(edges[:-1]), ceil(edges[1:])))
        longest = measure((ends - starts).max(), signed=False)
        return minimum(starts[:, None] + arange(longest), ends[:, None] - 1), ends > starts

    def pool(read: Callable[..., Wire], box: Wire) -> Wire:
        box = with_sign_of(floor(abs(box * spatial_scale) + 0.5), box)
        (rows, is_tall), (columns, is_wide) = taps(box[1], box[3], 2), taps(box[0], box[2], 3)
        return where((is_tall[:, None] & is_wide)[..., None], read(rows, columns).max((2, 3)), 0)

    return _for_each_region(x, rois[:, 0], rois[:, 1:], pool)


importer("NonMaxSuppression")(suppress_overlaps)
