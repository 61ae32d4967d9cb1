"""onnxruntime's attention operators. Their masks add a large negative number, so no row is ever empty."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.operands import Unsettled, size
from rillet.formats.common.operators.shapes import split_into
from rillet.formats.common.refusals import malformed, require_rank, unsupported
from rillet.formats.onnx.operators.attention import join_heads, lags, mix, rotated, scaled_scores, split_heads
from rillet.formats.onnx.registry import importer
from rillet.graph import I64, Dim, dims, scope
from rillet.ops import Wire, arange, concatenate, from_sizes, matmul, put_along_axis, softmax, stack, where


@dataclass(frozen=True, kw_only=True)
class Attending(AttributeGroup):
    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0

    def attend(self, q: Wire, k: Wire, v: Wire, past: Dim, mask: Wire | None, bias: Wire | None) -> tuple[Wire, Wire]:
        """The result, and the scores that its weights come from."""
        scores = scaled_scores(q, k, self.scale or None)
        queries, keys = scores.shape[2:]
        if bias:
            scores = scores + bias.astype(scores.dtype)
        if mask:
            scores = scores + (~_kept(mask, scores, past)).astype(scores.dtype) * self.mask_filter_value
        if self.unidirectional:
            is_seen = lags(scores, past) >= 0
            if keys != past + queries:  # a lone query is taken to be the last
                is_seen = is_seen | from_sizes(queries).equal(1)
            scores = where(is_seen, scores, -math.inf)
        return join_heads(mix(softmax(scores, -1), v)).astype(q.dtype), scores.astype(q.dtype)


def _kept(mask: Wire, scores: Wire, past: Dim) -> Wire:
    """Which keys each query may see, from any of the forms that a mask has."""
    batch, _, queries, keys = scores.shape
    match mask.rank:
        case 2:
            return (mask > 0)[:, None, None]
        case 3:
            return (mask > 0)[:, None]
        case 4:
            scope.require(scope.smaller(*mask.shape[2:]), at_least=keys, reason="the mask is shorter than the keys")
            return mask.narrow(2, past, queries).narrow(3, 0, keys) > 0
    require_rank(mask, 1, "a mask of lengths")
    limits, positions = mask.reshape((mask.size, 1, 1, 1)), arange(keys).astype(mask.dtype)
    if mask.size in (batch, batch * 3 + 2):
        return positions < limits[:batch]
    if mask.size == batch * 2:
        return (positions < limits[:batch]) & (positions >= limits[batch:])
    if dims.symbols_of(mask.size, batch):
        raise Unsettled("the form of its mask", from_sizes([mask.size, batch]))
    raise scope.refuse(f"a mask of {mask.size} lengths does not suit a batch of {batch}")


def _with_past(caches: list[Wire], new: list[Wire], length: Wire | None) -> tuple[Dim, list[Wire], list[Wire]]:
    """The past's length, the next caches, and the keys and values. With a `length`, a cache has room to spare."""
    if length is None:
        joined = [concatenate(pair, 2) for pair in zip(caches, new, strict=True)]
        return caches[0].shape[2], joined, joined
    past, count = size(length, "past_sequence_length"), new[0].shape[2]
    scope.require(past, at_least=0, reason="past_sequence_length is negative")
    scope.require(caches[0].shape[2], at_least=past + count, reason="the cache is full")
    rows = (arange(count) + length.reshape(()).astype(I64)).reshape((1, 1, count, 1))
    present = [put_along_axis(cache, rows, x, 2) for cache, x in zip(caches, new, strict=True)]
    return past, present, [x.narrow(2, 0, past + count) for x in present]


@importer("com.microsoft.Attention")
def projected_attention(
    x: Wire,
    weights: Wire,
    bias: Wire | None,
    mask: Wire | None,
    past: Wire | None,
    attention_bias: Wire | None,
    past_length: Wire | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    outputs: int,
    shared: Attending,
) -> list[Wire]:
    if do_rotary or past_present_share_buffer:
        raise unsupported("do_rotary and past_present_share_buffer are not supported")
    require_rank(weights, 2, "the weights")
    widths: Sequence[Dim] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    parts = [matmul(x, part) for part in split_into(weights, 1, widths)]
    if bias:
        parts = [part + offset for part, offset in zip(parts, split_into(bias, 0, widths), strict=True)]
    q, k, v = (split_heads(part, shared.num_heads) for part in parts)
    if past:
        k, v = concatenate([past[0], k], 2), concatenate([past[1], v], 2)
    y, _ = shared.attend(q, k, v, past.shape[3] if past else 0, mask, attention_bias)
    return [y] if outputs == 1 else [y, stack([k, v], 0)]


@importer("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Wire,
    key: Wire | None,
    value: Wire | None,
    bias: Wire | None,
    mask: Wire | None,
    attention_bias: Wire | None,
    past_key: Wire | None,
    past_value: Wire | None,
    past_length: Wire | None,
    beams: Wire | None,
    *,
    shared: Attending,
) -> list[Wire]:
    if beams:
        raise unsupported("cache_indirection is not supported")
    given = [x for x in (query, key, value) if x]
    parts = [
        p for x in given for p in ([x.pick(3, i).moveaxis(2, 1) for i in range(4 - len(given))] if x.rank == 5 else [x])
    ]
    if len(parts) != 3:
        raise malformed("it needs a query, a key and a value, apart or packed")
    parts = [split_heads(part, shared.num_heads) for part in parts]
    if bias:
        offsets = split_into(bias, 0, [part.shape[1] * part.shape[3] for part in parts])
        # Keys and values that come with their heads apart are an earlier step's, and have their bias already.
        for i, offset in enumerate(offsets[:1] if key and key.rank == 4 else offsets):
            parts[i] = parts[i] + offset.reshape((shared.num_heads, 1, parts[i].shape[3]))
    q, k, v = parts
    past: Dim = 0
    present = [k, v]
    if past_key and past_value:
        past, present, (k, v) = _with_past([past_key, past_value], [k, v], past_length)
    y, scores = shared.attend(q, k, v, past, mask, attention_bias)
    return [y, *present, scores]


@importer("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Wire,
    positions: Wire,
    cos: Wire,
    sin: Wire,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Wire:
    if is_packed_batching or scale != 1:
        raise unsupported("is_packed_batching and a scale are not supported")
    pairs = rotary_embedding_dim // 2 or cos.shape[1]
    heads = split_heads(x, None if x.rank == 4 else num_heads or x.shape[2] // (pairs * 2))
    if positions.rank < 2:  # that of the first token
        positions = positions.reshape((1, 1)) + arange(heads.shape[2])
    y = rotated(heads, cos[:, :pairs].take(positions, 0), sin[:, :pairs].take(positions, 0), interleaved)
    return y if x.rank == 4 else join_heads(y)
