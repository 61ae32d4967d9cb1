"""The operators of object detectors: pooling over regions, and suppressing boxes that overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import choose, malformed, require_rank
from rillet.formats.onnx.registry import importer
from rillet.graph import dims, scope
from rillet.graph.facts import BOOL, I64
from rillet.ops import Wire, constant, from_sizes
from rillet.ops.bodies import branch, scan, while_loop
from rillet.ops.functions import arange, ceil, floor, full, maximum, measure, minimum, pad, put_along_axis, stack, where
from rillet.ops.layers.indexing import flat_nonzero
from rillet.ops.layers.pointwise import clip, widened, with_sign_of

_BLOCK = 32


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


def _sparse_nonzero(x: Wire) -> Wire:
    """Finding positions goes one element at a time, so this first skips the blocks that hold none."""
    blocks = dims.ceil_divide(x.size, _BLOCK)
    grid = pad(x, 0, 0, blocks * _BLOCK - x.size).reshape((blocks, _BLOCK))
    occupied = flat_nonzero(grid.max(1))
    found = flat_nonzero(grid.take(occupied, 0))
    return occupied.take(found / _BLOCK, 0) * _BLOCK + found % _BLOCK


def _greedy_choice(low: Wire, high: Wire, scores: Wire, most: Wire, overlap: Wire) -> Wire:
    """For boxes with corners `[2, boxes]`, the turn in which each is chosen, or -1."""
    positions, count = arange(scores.size), scores.size
    areas = (high[0] - low[0]) * (high[1] - low[1])

    def choose_best(state: list[Wire]) -> list[Wire]:
        _, turn, turns, alive = state
        best = where(alive & scores.equal(where(alive, scores, -math.inf).max()), positions, count).min()
        sides = maximum(minimum(high, high.take(best[None], 1)) - maximum(low, low.take(best[None], 1)), 0)
        shared, is_best = sides[0] * sides[1], positions.equal(best)
        alive = alive & ~is_best & ~(shared / (areas + areas.take(best, 0) - shared) > overlap)
        return [alive.max() & (turn + 1 < most), turn + 1, where(is_best, turn, turns), alive]

    start = [most > 0, constant(0, I64), full([count], -1, I64), full([count], True, BOOL)]
    return while_loop(choose_best, start)[2]


@importer("NonMaxSuppression")
def suppress_overlaps(
    boxes: Wire, scores: Wire, most: Wire | None, overlap: Wire | None, least: Wire | None, *, center_point_box: int = 0
) -> Wire:
    """A score must be above its threshold, as in onnxruntime."""
    require_rank(boxes, 3, "the boxes")
    require_rank(scores, 3, "the scores")
    batch, classes, count = scores.shape
    boxes = boxes.broadcast_to((batch, count, 4)).moveaxis(2, 1)
    a, b = boxes[:, :2], boxes[:, 2:]
    lows, highs = (a - b * 0.5, a + b * 0.5) if center_point_box else (minimum(a, b), maximum(a, b))
    limit, threshold = (scalar(x) if x else constant(0, dtype) for x, dtype in ((most, I64), (overlap, boxes.dtype)))
    room = scope.smaller(measure(limit, signed=False), count) if limit.value is not None else count

    def one_class(low: Wire, high: Wire, score: Wire) -> list[Wire]:
        """The chosen boxes in order, then -1s."""
        passes = score > scalar(least) if least else score.equal(score)

        def chosen() -> list[Wire]:
            found = _sparse_nonzero(passes)
            turns = _greedy_choice(low.take(found, 1), high.take(found, 1), score.take(found, 0), limit, threshold)
            return [put_along_axis(full([room + 1], -1, I64), turns, found, 0).narrow(0, 0, room)]

        return branch(passes.max(), chosen, lambda: [full([room], -1, I64)])

    def one_image(_: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        return scan(lambda _, score: ([], one_class(items[0], items[1], score[0])), [], items[2:])

    table = scan(one_image, [], [lows, highs, scores])[1][0].reshape([batch * classes * room])
    found = _sparse_nonzero(table >= 0)
    return stack([found / (classes * room), found / room % classes, table.take(found, 0)], 1)
