"""Non-maximum suppression: choosing the best boxes that do not overlap."""

from __future__ import annotations

import math

from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import require_rank
from rillet.graph import BOOL, I64, Dim, dims, scope
from rillet.ops import Wire, arange, constant, full, maximum, measure, minimum, pad, put_along_axis, stack, where
from rillet.ops.bodies import branch, scan, while_loop
from rillet.ops.layers.indexing import flat_nonzero

_BLOCK = 32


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


def best_boxes(low: Wire, high: Wire, score: Wire, passes: Wire, most: Wire, overlap: Wire, room: Dim) -> Wire:
    """`room` positions: those of the boxes that are chosen among the ones that pass, in order, and then -1s."""

    def chosen() -> list[Wire]:
        found = _sparse_nonzero(passes)
        turns = _greedy_choice(low.take(found, 1), high.take(found, 1), score.take(found, 0), most, overlap)
        return [put_along_axis(full([room + 1], -1, I64), turns, found, 0).narrow(0, 0, room)]

    return branch(passes.max(), chosen, lambda: [full([room], -1, I64)])[0]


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
        passes = score > scalar(least) if least else score.equal(score)
        return [best_boxes(low, high, score, passes, limit, threshold, room)]

    def one_image(_: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        return scan(lambda _, score: ([], one_class(items[0], items[1], score[0])), [], items[2:])

    table = scan(one_image, [], [lows, highs, scores])[1][0].reshape([batch * classes * room])
    found = _sparse_nonzero(table >= 0)
    return stack([found / (classes * room), found / room % classes, table.take(found, 0)], 1)
