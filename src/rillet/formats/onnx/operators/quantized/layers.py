"""The recurrent and transformer layers that onnxruntime's quantizer writes whole."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from rillet.formats.common.refusals import require_rank
from rillet.formats.onnx.operators.microsoft import embed_and_normalize
from rillet.formats.onnx.operators.microsoft_attention import Attending, projected_attention
from rillet.formats.onnx.operators.quantized.microsoft import dynamic_product
from rillet.formats.onnx.operators.quantized.standard import quantize_to_own_range, real
from rillet.formats.onnx.operators.recurrent import Recurrence
from rillet.formats.onnx.registry import importer
from rillet.ops import Wire


@importer("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Wire,
    w: Wire,
    r: Wire,
    b: Wire | None,
    lengths: Wire | None,
    h: Wire | None,
    c: Wire | None,
    p: Wire | None,
    w_scale: Wire,
    w_zero: Wire,
    r_scale: Wire,
    r_zero: Wire,
    *,
    input_forget: int = 0,
    shared: Recurrence,
) -> list[Wire]:
    """The weights are transposed. The whole input is rounded to bytes on one scale, and so is each step's state."""
    require_rank(w, 3, "W")
    require_rank(r, 3, "R")
    turned = r.transpose((0, 2, 1))
    cells = []
    for i, weights in enumerate(shared.weights(w.transpose((0, 2, 1)), turned, b, 4)):
        project = partial(dynamic_product, b=r[i], b_scale=r_scale[i], b_zero=r_zero[i], bias=None)
        cells.append(
            shared.lstm(i, replace(weights, input=real(w[i], w_scale[i], w_zero[i])), p, input_forget, project)
        )
    steps, scale, zero = quantize_to_own_range(x)
    return shared.run(cells, real(steps, scale, zero), turned, lengths, h, c)


@importer("com.microsoft.QAttention")
def quantized_attention(
    x: Wire,
    weights: Wire,
    bias: Wire,
    x_scale: Wire,
    weight_scale: Wire,
    mask: Wire | None,
    x_zero: Wire | None,
    weight_zero: Wire | None,
    past: Wire | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int,
    shared: Attending,
) -> list[Wire]:
    x, weights = (
        real(*each).astype(bias.dtype) for each in ((x, x_scale, x_zero), (weights, weight_scale, weight_zero))
    )
    attend = partial(projected_attention, do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    return attend(x, weights, bias, mask, past, None, None, outputs=outputs, shared=shared)


@importer("com.microsoft.QEmbedLayerNormalization")
def quantized_embedding(
    tokens: Wire,
    segments: Wire | None,
    words: Wire,
    positions: Wire,
    kinds: Wire | None,
    gamma: Wire,
    beta: Wire,
    mask: Wire | None,
    word_scale: Wire,
    position_scale: Wire,
    kind_scale: Wire | None,
    gamma_scale: Wire,
    beta_scale: Wire,
    word_zero: Wire,
    position_zero: Wire,
    kind_zero: Wire | None,
    gamma_zero: Wire,
    beta_zero: Wire,
    *,
    epsilon: float = 1e-12,
) -> list[Wire]:
    tables = real(words, word_scale, word_zero), real(positions, position_scale, position_zero)
    kinds = real(kinds, kind_scale, kind_zero) if kinds and kind_scale else None
    affine = real(gamma, gamma_scale, gamma_zero), real(beta, beta_scale, beta_zero)
    return embed_and_normalize(tokens, segments, *tables, kinds, *affine, mask, None, epsilon=epsilon)[:2]
