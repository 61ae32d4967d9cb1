"""onnxruntime's GroupQueryAttention, in which each sequence of a batch has a length of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.operands import size
from rillet.formats.common.operators.shapes import split_into
from rillet.formats.common.refusals import malformed, require_rank, unsupported
from rillet.formats.onnx.operators.attention import join_heads, lags, mix, rotated, scaled_scores, split_heads
from rillet.formats.onnx.registry import importer
from rillet.graph import I64, Dim, scope
from rillet.ops import (
    Wire,
    arange,
    emit,
    exp,
    from_sizes,
    full,
    maximum,
    measure,
    pad,
    put_along_axis,
    softmax,
    sqrt,
    tanh,
    where,
    with_dim,
)
from rillet.ops.bodies import scan
from rillet.ops.caches import ClearUnused
from rillet.ops.layers.pointwise import widened


@dataclass(frozen=True, kw_only=True)
class _Scoring(AttributeGroup):
    causal: int = 1
    local_window_size: int = -1
    scale: float = 0.0
    smooth_softmax: int = -1
    softcap: float = 0.0

    def attend(self, q: Wire, k: Wire, v: Wire, past: Dim, end: Dim, bias: Wire | None, sinks: Wire | None) -> Wire:
        """For one sequence, whose first query is at `past`. It reads only the rows of the caches that it can see.

        Queries from `end` on are padding. They see no padding, and give 0 if nothing else is in their window.
        """
        window = self.local_window_size
        first = scope.larger(past - window + 1, 0) if window > 0 else 0
        scope.require(k.shape[2], at_least=end, reason="seqlens_k reaches past the end of the cache")
        scores = scaled_scores(q, k.narrow(2, first, end - first), self.scale or None)
        if self.softcap > 0:
            scores = tanh(scores / self.softcap) * self.softcap
        if bias:
            scope.require(bias.shape[3], at_least=end, reason="attention_bias is shorter than the keys")
            scores = scores + bias.narrow(3, first, end - first).astype(scores.dtype)
        if self.causal:
            lag = lags(scores, past - first)
            scores = where((lag >= 0) & (lag < window) if window > 0 else lag >= 0, scores, -math.inf)
        if sinks or self.smooth_softmax == 1:
            sink = sinks.astype(scores.dtype).reshape((1, q.shape[1], 1, 1)) if sinks else 0
            top = maximum(scores.max(-1, keepdims=True), sink)
            weights = (terms := exp(scores - top)) / (terms.sum(-1, keepdims=True) + exp(sink - top))
        else:
            weights = softmax(scores, -1)
        y = mix(weights, v.narrow(2, first, end - first)).astype(q.dtype)
        return where(arange(q.shape[2])[:, None] < from_sizes(end - past + window - 1), y, 0) if window > 0 else y


@importer("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Wire,
    key: Wire | None,
    value: Wire | None,
    past_key: Wire | None,
    past_value: Wire | None,
    last_positions: Wire,
    total_length: Wire,
    cos: Wire | None,
    sin: Wire | None,
    position_ids: Wire | None,
    bias: Wire | None,
    sinks: Wire | None,
    key_scale: Wire | None,
    value_scale: Wire | None,
    query_norm: Wire | None,
    key_norm: Wire | None,
    query_lengths: Wire | None,
    *,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_num_heads: int,
    num_heads: int,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    sliding_window_cache: int = 0,
    v_quant_type: str = "NONE",
    scoring: _Scoring,
) -> list[Wire]:
    if key_scale or value_scale or {k_quant_type, v_quant_type} != {"NONE"} or qk_output:
        raise unsupported("a quantized cache and qk_output are not supported")
    if sliding_window_cache and (bias or not past_key or scoring.local_window_size < 1):
        raise unsupported("sliding_window_cache needs a past and a local window, and takes no attention_bias")
    if scoring.local_window_size == 0 or (scoring.local_window_size > 0 and not scoring.causal):
        raise malformed("a local window must be causal, and hold at least one position")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    if query_norm and key_norm:
        q = _normalized(q, query_norm, q_norm_epsilon or qk_norm_epsilon)
        k = _normalized(k, key_norm, k_norm_epsilon or qk_norm_epsilon)
    batch, _, queries, _ = q.shape
    total, ends = size(total_length, "total_sequence_length"), last_positions.reshape([batch]).astype(I64) + 1
    scope.require(total, at_least=queries, reason="total_sequence_length is less than the new positions")
    starts = maximum(ends - (query_lengths.reshape([batch]).astype(I64) if query_lengths else queries), 0)
    if do_rotary:
        if not (cos and sin):
            raise malformed("do_rotary needs cos_cache and sin_cache")
        turns = _stated_positions(position_ids, queries, total) if position_ids else starts[:, None] + arange(queries)
        q, k = (rotated(x, cos.take(turns, 0), sin.take(turns, 0), rotary_interleaved) for x in (q, k))
    if sliding_window_cache and past_key:  # from here on, positions count from the cache's first row
        window = _Window(scoring.local_window_size, scope.larger(past_key.shape[2], scoring.local_window_size))
        before, after = window.evicted(starts), window.evicted(ends)
        starts, ends, total = starts - before, ends - before, window.capacity + queries
    caches = [_extended(past, new, starts, total) for past, new in ((past_key, k), (past_value, v))]

    def one_sequence(_: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        start, end, own_q, own_k, own_v, *own_bias = items[0], items[1], *(x[None] for x in items[2:])
        past = measure(start, signed=False)
        scope.require(past_key.shape[2] if past_key else 0, at_least=past, reason="seqlens_k counts more than the past")
        stop = measure(end, signed=False)
        return [], [scoring.attend(own_q, own_k, own_v, past, stop, next(iter(own_bias), None), sinks)[0]]

    biases = [bias.broadcast_to(with_dim(bias.shape, 0, batch))] if bias else []
    _, (y,) = scan(one_sequence, [], [starts, ends, q, *caches, *biases])
    if sliding_window_cache:
        caches = [window.kept(cache, after - before, ends) for cache in caches]
    return [join_heads(y), *caches]


@dataclass(frozen=True)
class _Window:
    """A cache that holds only the latest positions, in order. When it is full, all that lie before the window go."""

    size: int
    capacity: Dim

    def evicted(self, lengths: Wire) -> Wire:
        """How many of so many positions have gone."""
        at_once = from_sizes(self.capacity - self.size + 1)
        return maximum(lengths - self.size, 0) / at_once * at_once

    def kept(self, cache: Wire, firsts: Wire, ends: Wire) -> Wire:
        rows = (firsts[:, None] + arange(self.capacity))[:, None, :, None]
        is_used = rows < ends[:, None, None, None]
        return where(is_used, cache.take_along_axis(where(is_used, rows, 0), 2), 0)


def _heads(query: Wire, key: Wire | None, value: Wire | None, heads: int, shared: int) -> list[Wire]:
    require_rank(query, 3, "the query")
    if bool(key) != bool(value) or shared < 1 or heads % shared:
        raise malformed("it needs both key and value or neither, and a whole number of heads for each of kv_num_heads")
    if not (key and value):
        return split_into(split_heads(query, heads + 2 * shared), 1, [heads, shared, shared])
    for x in (key, value):
        scope.require_equal(x.shape[1], query.shape[1], "queries and keys differ in number")
    return [split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)]


def _normalized(x: Wire, weights: Wire, epsilon: float) -> Wire:
    wide = widened(x)
    mean = (wide * wide).sum(-1, keepdims=True) / from_sizes(x.shape[-1]).astype(wide.dtype)
    return (wide / sqrt(mean + epsilon) * widened(weights)).astype(x.dtype)


def _stated_positions(position_ids: Wire, queries: Dim, total: Dim) -> Wire:
    """A first prompt counts on from the first of them."""
    require_rank(position_ids, 2, "position_ids")
    given = position_ids.astype(I64)
    return where(from_sizes(total - queries).equal(0), given[:1, :1] + arange(queries), given)


def _extended(past: Wire | None, new: Wire, starts: Wire, total: Dim) -> Wire:
    """A cache that is longer than `total` is a buffer with room to spare, and keeps its length."""
    if past is None:
        cache = full(with_dim(new.shape, 2, total), 0, new.dtype)
    else:
        require_rank(past, 4, "the past")
        scope.require_equal(past.shape[0], new.shape[0], "the past and the query differ in batch size")
        is_used = (arange(past.shape[2]) < starts[:, None])[:, None, :, None]
        cache = pad(emit(ClearUnused(), past, is_used), 2, 0, scope.larger(total - past.shape[2], 0))
    return put_along_axis(cache, (starts[:, None] + arange(new.shape[2]))[:, None, :, None], new, 2)
