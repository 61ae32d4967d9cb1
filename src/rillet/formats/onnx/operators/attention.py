"""Attention and rotary embeddings. The standard's bodies for these would copy shared heads and whole masks."""

from __future__ import annotations

import math
from functools import reduce

from rillet.formats.common.refusals import malformed, require_rank
from rillet.formats.onnx.operators.sequences import tensors
from rillet.formats.onnx.registry import Subgraph, importer
from rillet.formats.onnx.tensors import element_type
from rillet.graph import BOOL, F64, Dim, scope
from rillet.ops import Wire, arange, concatenate, contract, from_sizes, pad, softmax, sqrt, stack, tanh, where
from rillet.ops.layers.pointwise import widened


def split_heads(x: Wire, heads: Dim | None) -> Wire:
    """`[batch, heads, length, size]`, from that or from `[batch, length, heads * size]`."""
    if x.rank == 4:
        scope.require_equal(x.shape[1], heads or x.shape[1], "the number of heads is not as stated")
        return x
    require_rank(x, 3, "a tensor with its heads joined")
    if not heads:
        raise malformed("it has inputs of 3 axes, but no number of heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).moveaxis(2, 1)


def join_heads(x: Wire) -> Wire:
    batch, heads, length, size = x.shape
    return x.moveaxis(1, 2).reshape((batch, length, heads * size))


def _by_head(x: Wire, shared: Wire, labels: str, result: str) -> Wire:
    """Contract `[batch, heads, queries, n]` with a tensor each of whose heads serves a group of those."""
    batch, heads, queries, width = x.shape
    if heads == shared.shape[1]:
        return contract(x, "bhqn", shared, f"bh{labels}", f"bhq{result}")
    groups = x.reshape((batch, shared.shape[1], heads // shared.shape[1], queries, width))
    y = contract(groups, "bhgqn", shared, f"bh{labels}", f"bhgq{result}")
    return y.reshape((batch, heads, queries, y.shape[-1]))


def scaled_scores(q: Wire, k: Wire, scale: float | None) -> Wire:
    size = scope.require_equal(q.shape[3], k.shape[3], "queries and keys differ in size")
    scores = _by_head(widened(q), widened(k), "kn", "k")
    return scores * (1 / sqrt(from_sizes(size).astype(scores.dtype)) if scale is None else scale)


def mix(weights: Wire, v: Wire) -> Wire:
    scope.require_equal(weights.shape[3], v.shape[2], "keys and values differ in number")
    return _by_head(weights.astype(widened(v).dtype), widened(v), "nd", "d")


def lags(scores: Wire, offset: Dim | Wire) -> Wire:
    """How far each key is behind each query, given the position of the first query."""
    return arange(scores.shape[2])[:, None] + offset - arange(scores.shape[3])


def _probabilities(scores: Wire, precision: int) -> Wire:
    return softmax(scores.astype(F64) if precision and element_type(precision) == F64 else scores, -1)


def _padded_mask(mask: Wire, keys: Dim, may_be_short: bool) -> Wire:
    mask = mask.with_rank(4)
    if not may_be_short and not isinstance(keys - mask.shape[3], int):
        return mask  # broadcasting guards that it is as long, and other shapes are specialised
    scope.require(keys, at_least=mask.shape[3], reason="the mask is longer than the keys")
    return pad(mask, 3, 0, keys - mask.shape[3], value=False if mask.dtype == BOOL else -math.inf)


@importer("Attention")
def attention(
    q: Wire,
    k: Wire,
    v: Wire,
    mask: Wire | None,
    past_key: Wire | None,
    past_value: Wire | None,
    lengths: Wire | None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Wire]:
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise malformed("it needs both past_key and past_value or neither, and with them no nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1 or not 0 <= qk_matmul_output_mode <= 3:
        raise malformed("a window size or its qk_matmul_output_mode is out of range")
    k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_key and past_value:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    raw = scaled_scores(split_heads(q, q_num_heads), k, scale)
    capped = tanh(raw / softcap) * softcap if softcap > 0 else raw
    (queries, keys), past = raw.shape[2:], past_key.shape[2] if past_key else 0

    lengths = lengths and lengths.reshape((lengths.size, 1, 1, 1))
    lag, ahead = lags(raw, lengths - queries if lengths else past), 0 if is_causal else right_window_size
    rules = [lag >= -ahead] * (ahead >= 0) + [lag <= left_window_size] * (left_window_size >= 0)
    rules += [arange(keys) < lengths] if lengths else []
    biased = capped
    if mask:
        mask = _padded_mask(mask if mask.dtype == BOOL else mask.astype(raw.dtype), keys, bool(lengths))
        rules += [mask] if mask.dtype == BOOL else []
        biased = capped if mask.dtype == BOOL else capped + mask
    if rules:
        biased = where(reduce(Wire.__and__, rules), biased, -math.inf)
    weights = _probabilities(biased.reshape(raw.shape), softmax_precision)
    y = mix(weights, v)

    if mask or lengths or (left_window_size >= 0 and not scope.proves(keys, at_least=past + queries)):
        rules += [~mask.equal(-math.inf)] if mask and mask.dtype != BOOL else []
        sees_any = reduce(Wire.__and__, rules).max(-1, keepdims=True)
        weights, y = where(sees_any, weights, 0), where(sees_any, y, 0)
    stage = (raw, capped, biased, weights)[qk_matmul_output_mode]
    return [(y if q.rank == 4 else join_heads(y)).astype(q.dtype), k, v, stage.astype(q.dtype)]


@importer("ai.onnx.preview.FlexAttention")
def flexible_attention(
    q: Wire,
    k: Wire,
    v: Wire,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int = 0,
) -> Wire:
    def modified(x: Wire, body: Subgraph | None) -> Wire:
        return tensors(body([x]))[0].reshape(x.shape) if body else x

    scores = scaled_scores(q, k, scale)
    scores = scores.astype(element_type(softmax_precision)) if softmax_precision else scores
    return mix(modified(softmax(modified(scores, score_mod), -1), prob_mod), v).astype(q.dtype)


def rotated(x: Wire, cos: Wire, sin: Wire, interleaved: int) -> Wire:
    """Turn the first pairs of each head by `[batch, length, pairs]` angles."""
    width, wide = cos.shape[-1] * 2, widened(x)
    scope.require(x.shape[3], at_least=width, reason="more is to be rotated than a head holds")
    cos, sin = (part.astype(wide.dtype)[:, None] for part in (cos, sin))
    axis, layout = (4, (width // 2, 2)) if interleaved else (3, (2, width // 2))
    pairs = wide.narrow(3, 0, width).reshape((*x.shape[:3], *layout))
    a, b = pairs.pick(axis, 0), pairs.pick(axis, 1)
    turned = stack([a * cos - b * sin, a * sin + b * cos], axis).reshape((*x.shape[:3], width)).astype(x.dtype)
    return turned if width == x.shape[3] else concatenate([turned, x.narrow(3, width, x.shape[3] - width)], 3)


@importer("RotaryEmbedding")
def rotary_embedding(
    x: Wire,
    cos: Wire,
    sin: Wire,
    positions: Wire | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Wire:
    heads = split_heads(x, num_heads if x.rank == 3 else None)
    if positions:
        cos, sin = cos.take(positions, 0), sin.take(positions, 0)
    require_rank(cos, 3, "the cosines of the positions")
    width = rotary_embedding_dim or heads.shape[3]
    scope.require_equal(cos.shape[2] * 2, width, "each rotated pair needs one cosine")
    y = rotated(heads, cos, sin, interleaved)
    return y if x.rank == 4 else join_heads(y)
