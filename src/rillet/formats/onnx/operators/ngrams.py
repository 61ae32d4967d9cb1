"""Counting n-grams of integer tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rillet.formats.common.refusals import choose, malformed, unsupported
from rillet.formats.onnx.registry import importer
from rillet.graph import F32, I64, limits, scope
from rillet.ops import Wire, concatenate, constant, full, minimum, put_along_axis, stack


def _occurrences(rows: Wire, grams: Wire, length: int, gaps: Sequence[int]) -> Wire:
    """How often each row holds each of `grams`, with their tokens one of these gaps apart."""
    total = full((rows.shape[0], grams.shape[0]), 0, F32)
    for gap in gaps:
        count = scope.larger(rows.shape[1] - (length - 1) * gap, 0)
        runs = stack([rows.slice(1, i * gap).narrow(1, 0, count) for i in range(length)], 1)
        total = total + runs[..., None].equal(grams.moveaxis(1, 0)[:, None]).min(1).astype(F32).sum(1)
    return total


@importer("TfIdfVectorizer")
def count_ngrams(
    x: Wire,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Wire:
    if pool_strings:
        raise unsupported("tensors of strings are not supported")
    if x.rank not in (1, 2):
        raise malformed(f"its input has {x.rank} axes, not 1 or 2")
    limits.check_unrolled(f'"{scope.current_origin()}"', max_skip_count)
    rows, parts = x.astype(I64).with_rank(2), []
    for length, pool in enumerate(np.split(np.array(pool_int64s, I64), ngram_counts[1:]), 1):
        gaps = (
            range(1, 2 if length == 1 else max_skip_count + 2) if min_gram_length <= length <= max_gram_length else ()
        )
        parts.append(_occurrences(rows, constant(pool.reshape(-1, length)), length, gaps))
    counts, gains = concatenate(parts, 1), constant(weights or 1, F32)
    scores = choose("mode", mode, {"TF": counts, "IDF": minimum(counts, 1) * gains, "TFIDF": counts * gains})
    blank = full((rows.shape[0], max(ngram_indexes) + 1), 0, F32)
    y = put_along_axis(blank, constant([ngram_indexes], I64), scores, 1, "add")
    return y if x.rank == 2 else y[0]
