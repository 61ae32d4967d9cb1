"""The last operator of SSD and EfficientDet-Lite: from offsets and scores for each anchor to the best boxes."""

from __future__ import annotations

import math

from rillet.formats.common.operands import fixed
from rillet.formats.common.operators.suppression import best_boxes
from rillet.formats.common.refusals import malformed, require_rank
from rillet.formats.tflite.custom import custom
from rillet.formats.tflite.registry import importer
from rillet.graph import F32, I64, DType, scope
from rillet.ops import Wire, concatenate, constant, exp, maximum, pad, scan, where
from rillet.ops.layers.sorting import top_positions


@importer(custom("TFLite_Detection_PostProcess"))
def detections(
    offsets: Wire,
    scores: Wire,
    anchors: Wire,
    *,
    dtype: DType,
    num_classes: int,
    max_detections: int,
    max_classes_per_detection: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Wire]:
    """Boxes, classes, scores and their number. The places past that number hold zeros."""
    if dtype != F32:
        raise malformed(f"it gives float32, but its outputs are declared as {dtype}")
    require_rank(offsets, 3, "the boxes")
    require_rank(scores, 3, "the scores")
    scope.require_equal(offsets.shape[1], scores.shape[1], "each box needs its scores")
    (columns,) = fixed(scores.shape[2:], "its number of classes")
    if columns - num_classes not in (0, 1) or min(max_detections, max_classes_per_detection, detections_per_class) < 1:
        raise malformed(f"it has {columns} scores for {num_classes} classes, or asks for no detections")
    scores = scores.squeeze(0)[:, columns - num_classes :]  # without the background
    offsets = offsets.squeeze(0)[:, :4] / constant([y_scale, x_scale, h_scale, w_scale], F32)
    centres, halves = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2], exp(offsets[:, 2:]) * 0.5 * anchors[:, 2:]
    boxes = concatenate([centres - halves, centres + halves], 1)

    def chosen(score: Wire, most: int) -> Wire:
        low, high = boxes[:, :2].transpose((1, 0)), boxes[:, 2:].transpose((1, 0))
        overlap = constant(nms_iou_threshold, F32)
        return best_boxes(low, high, score, score >= nms_score_threshold, constant(most, I64), overlap, most)

    if use_regular_nms:  # each class by itself, and then the best of all
        most, by_class = min(detections_per_class, max_detections), scores.transpose((1, 0))
        _, (kept,) = scan(lambda _, row: ([], [chosen(row[0], most)]), [], [by_class])
        merits = where(kept < 0, -math.inf, by_class.take_along_axis(maximum(kept, 0), 1)).reshape([-1])
        places = top_positions(merits, min(max_detections, num_classes * most), 0)
        found, classes = kept.reshape([-1]).take(places, 0), (places / most)[:, None]
    else:  # each box by its best class
        found = chosen(scores.max(1), max_detections)
        classes = top_positions(scores.take(maximum(found, 0), 0), min(max_classes_per_detection, num_classes), 1)
    is_found, rows = (found >= 0)[:, None], maximum(found, 0)

    def listed(x: Wire) -> Wire:
        """From `[boxes, classes, ...]`. The fast way leaves room for as many classes as were asked for."""
        x = where(is_found.unsqueeze(range(2, x.rank)), x.astype(F32), 0)
        x = x if use_regular_nms else pad(x, 1, 0, max_classes_per_detection - x.shape[1])
        x = x.reshape((-1, *x.shape[2:]))
        return pad(x, 0, 0, max_detections * max_classes_per_detection - x.shape[0])[None]

    corners = boxes.take(rows, 0)[:, None].broadcast_to((*classes.shape, 4))
    merits = scores.take(rows, 0).take_along_axis(classes, 1)
    return [listed(corners), listed(classes), listed(merits), is_found.astype(F32).sum(0)]
