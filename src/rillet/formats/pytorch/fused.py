"""The fused attention that `torch.nn` calls when no gradient is wanted, spelled out, since the exporter lacks it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

_PADDING_MASK = 1
"""The type of a mask that has a row for each sequence. The others broadcast against the scores as they are."""


def attention(
    query: Any, key: Any, value: Any, width: int, heads: int, weight: Any, bias: Any, out_weight: Any, out_bias: Any,
    mask: Any = None, needs_weights: bool = True, averages_weights: bool = True, mask_type: int | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in parts)
    scores = (q * (width // heads) ** -0.5) @ k.transpose(2, 3)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    mixed = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return mixed, (weights.mean(1) if averages_weights else weights) if needs_weights else None


def encoder_layer(
    x: Any, width: int, heads: int, weight: Any, bias: Any, out_weight: Any, out_bias: Any,
    uses_gelu: bool, norms_first: bool, epsilon: float, gain_1: Any, shift_1: Any, gain_2: Any, shift_2: Any,
    up_weight: Any, up_bias: Any, down_weight: Any, down_bias: Any, mask: Any = None, mask_type: int | None = None,
) -> Any:  # fmt: skip
    def attend(x: Any) -> Any:
        return attention(x, x, x, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), down_weight, down_bias)

    for block, gain, shift in ((attend, gain_1, shift_1), (feed_forward, gain_2, shift_2)):
        if norms_first:
            x = x + block(functional.layer_norm(x, (width,), gain, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), gain, shift, epsilon)
    return x


SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: attention,
    torch._transformer_encoder_layer_fwd: encoder_layer,
}
