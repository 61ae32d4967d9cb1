"""Local response normalization and simulated quantization."""

from __future__ import annotations

from rillet.formats.common.tf_dialect.registry import importer
from rillet.graph import F32
from rillet.ops import Wire, constant, floor, pad, where
from rillet.ops.layers.pointwise import clip, widened


@importer("LRN")
def local_response(x: Wire, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5) -> Wire:
    wide = widened(x)
    energy = pad(wide * wide, -1, depth_radius, depth_radius).windows(-1, 2 * depth_radius + 1).sum(-1)
    return (wide / (energy * alpha + bias) ** beta).astype(x.dtype)


@importer("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(x: Wire, low: Wire, high: Wire, *, num_bits: int = 8, narrow_range: bool = False) -> Wire:
    """The range is nudged so that zero is one of its levels."""
    first, last = int(narrow_range), (1 << num_bits) - 1
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = floor(clip(first - low * per_unit, first, last) + 0.5)
    start, end = (first - zero) * step, (last - zero) * step
    levels = floor((clip(x, start, end) - start) * per_unit + 0.5)
    return where(low.equal(0) & high.equal(0), 0, levels * step + start)


@importer("FakeQuantWithMinMaxArgs")
def fake_quantize_fixed(
    x: Wire, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Wire:
    return fake_quantize(x, constant(min, F32), constant(max, F32), num_bits=num_bits, narrow_range=narrow_range)
