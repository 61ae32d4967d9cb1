"""Operators that sort, search or choose the best."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.formats.common.operators import indexing, suppression
from rillet.formats.common.refusals import require_rank, unsupported
from rillet.formats.common.tf_dialect.registry import importer
from rillet.graph import F32, I32, I64, DType
from rillet.ops import Wire, constant, from_sizes, measure, pad


@importer("TopKV2", outputs="values indices")
def top_k(x: Wire, count: Wire, *, sorted: bool = True, index_type: DType = I32, is_stable: bool = True) -> list[Wire]:
    values, positions = indexing.top_k(x, count)
    return [values, positions.astype(index_type)]


@importer("Unique", "UniqueWithCounts", outputs="y idx count")
def unique(x: Wire, *, out_idx: DType = I32) -> list[Wire]:
    require_rank(x, 1, "the input")
    values, _, groups, counts = indexing.unique(x, sorted=0)
    return [values, groups.astype(out_idx), counts.astype(out_idx)]


@importer("Bucketize")
def bucketize(x: Wire, *, boundaries: Sequence[float]) -> Wire:
    wide = x if x.dtype.itemsize == 8 and x.dtype.kind == "f" else x.astype(F32)
    return (~(wide.unsqueeze(-1) < constant(boundaries, wide.dtype))).astype(I32).sum(-1)


@importer("LowerBound")
def lower_bound(rows: Wire, values: Wire, *, out_type: DType = I32) -> Wire:
    return (rows.unsqueeze(1) < values.unsqueeze(2)).astype(out_type).sum(2)


@importer("UpperBound")
def upper_bound(rows: Wire, values: Wire, *, out_type: DType = I32) -> Wire:
    return (rows.unsqueeze(1) <= values.unsqueeze(2)).astype(out_type).sum(2)


@importer("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress_overlaps(boxes: Wire, scores: Wire, most: Wire, overlap: Wire, least: Wire | None = None) -> Wire:
    found = suppression.suppress_overlaps(boxes[None], scores[None, None], most.astype(I64), overlap, least)
    return found[:, 2].astype(I32)


@importer("NonMaxSuppressionV4", outputs="selected_indices valid_outputs")
def suppress_and_count(
    boxes: Wire, scores: Wire, most: Wire, overlap: Wire, least: Wire, *, pad_to_max_output_size: bool = False
) -> list[Wire]:
    chosen = suppress_overlaps(boxes, scores, most, overlap, least)
    count, room = chosen.shape[0], measure(most, signed=False)
    padded = pad(chosen, 0, 0, room).narrow(0, 0, room) if pad_to_max_output_size else chosen
    return [padded, from_sizes(count, I32)]


@importer("NonMaxSuppressionV5", outputs="selected_indices selected_scores valid_outputs")
def suppress_and_score(
    boxes: Wire,
    scores: Wire,
    most: Wire,
    overlap: Wire,
    least: Wire,
    softness: Wire,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Wire]:
    if softness.value != 0 or pad_to_max_output_size:
        raise unsupported("soft or padded suppression with scores is not supported")
    chosen, count = suppress_and_count(boxes, scores, most, overlap, least)
    return [chosen, scores.take(chosen, 0), count]
