"""Convolutions and pools. Filters are `[*taps, inputs, outputs]`, and channels come last unless the layout says not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.operands import fixed, integer, integers, sizes
from rillet.formats.common.refusals import choose, malformed, require_rank, unsupported
from rillet.formats.common.tf_dialect.operators.shapes import (
    batch_to_space,
    mirror_pad,
    pairs_of,
    space_to_batch,
    squeeze,
)
from rillet.formats.common.tf_dialect.registry import importer
from rillet.graph import Dim, dims, scope
from rillet.ops import Wire, convolve
from rillet.ops.layers.windowed import Sliding, average_pool, convolve_transposed, patches, pool


def is_channels_first(data_format: str) -> bool:
    layouts = {"NHWC": False, "NDHWC": False, "NCHW": True, "NCDHW": True}
    return choose("data_format", data_format, layouts)


def channels_first(x: Wire, data_format: str, layer: Callable[[Wire], Wire]) -> Wire:
    """Apply a layer that expects `[batch, channels, *space]`."""
    return layer(x) if is_channels_first(data_format) else layer(x.moveaxis(-1, 1)).moveaxis(1, -1)


@dataclass(frozen=True, kw_only=True)
class Geometry(AttributeGroup):
    """How a window moves. The lists have an entry for the batch and for the channels too."""

    padding: str
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    explicit_paddings: Sequence[int] = ()
    data_format: str = "NHWC"

    def spatial(self, values: Sequence[int], rank: int, neutral: int = 1) -> list[int]:
        batch, *space = values or [neutral] * (rank + 2)
        if len(space) != rank + 1:
            raise malformed(f"it needs {rank + 2} strides, sizes or paddings, not {list(values)}")
        if (batch, space.pop(0 if is_channels_first(self.data_format) else -1)) != (neutral, neutral):
            raise unsupported("its window moves along the batch or the channels")
        return space

    def slidings(self, taps: Sequence[Dim], lengths: Sequence[Dim]) -> list[Sliding]:
        rank, margins = len(taps), self.explicit_paddings
        scope.require_equal(len(lengths), rank, "the input and the window differ in rank")
        steps = (self.spatial(values, rank) for values in (self.strides, self.dilations))
        plain = list(map(Sliding, fixed(taps, "the size of its window"), *steps))
        if any(min(sliding.size, sliding.stride, sliding.dilation) < 1 for sliding in plain):
            raise malformed("its sizes, strides and dilations must be positive")
        if choose("padding", self.padding, {"SAME": True, "VALID": False, "EXPLICIT": False}):
            return [sliding.padded_to_same(length) for sliding, length in zip(plain, lengths, strict=True)]
        ends = zip(plain, self.spatial(margins[::2], rank, 0), self.spatial(margins[1::2], rank, 0), strict=True)
        return [replace(sliding, before=before, after=after) for sliding, before, after in ends]


def _filters_first(weights: Wire) -> Wire:
    return weights.transpose([-1, -2, *range(weights.rank - 2)])


def _depthwise(weights: Wire) -> Wire:
    return weights.reshape((*weights.shape[:-2], 1, weights.shape[-2] * weights.shape[-1]))


def _convolved(x: Wire, weights: Wire, slidings: Sequence[Sliding], groups: int) -> Wire:
    pads, strides, dilations = zip(*(((s.before, s.after), s.stride, s.dilation) for s in slidings), strict=True)
    return convolve(x, _filters_first(weights), pads=pads, strides=strides, dilations=dilations, groups=groups)


def _groups(channels: Dim, weights: Wire) -> int:
    (depth,) = fixed(weights.shape[-2:-1], "the depth of its filters")
    return max(channels // depth, 1) if isinstance(channels, int) else 1


@importer("Conv2D", "Conv3D")
def convolution(x: Wire, weights: Wire, *, geometry: Geometry) -> Wire:
    def layer(x: Wire) -> Wire:
        return _convolved(x, weights, geometry.slidings(weights.shape[:-2], x.shape[2:]), _groups(x.shape[1], weights))

    return channels_first(x, geometry.data_format, layer)


@importer("FusedPadConv2D")
def mirrored_convolution(x: Wire, amounts: Wire, weights: Wire, *, mode: str, geometry: Geometry) -> Wire:
    return convolution(mirror_pad(x, amounts, mode=mode), weights, geometry=geometry)


@importer("DepthwiseConv2dNative")
def depthwise_convolution(x: Wire, weights: Wire, *, geometry: Geometry) -> Wire:
    def layer(x: Wire) -> Wire:
        (groups,) = fixed(weights.shape[-2:-1], "its number of channels")
        return _convolved(x, _depthwise(weights), geometry.slidings(weights.shape[:-2], x.shape[2:]), groups)

    return channels_first(x, geometry.data_format, layer)


@importer("_DilatedConvolution")
def dilated_convolution(
    x: Wire,
    blocks: Wire,
    paddings: Wire,
    weights: Wire,
    later_blocks: Wire,
    crops: Wire,
    new_axis: Wire | None = None,
    *,
    depthwise: bool,
    squeeze_dims: Sequence[int] | None,
) -> Wire:
    """SpaceToBatchND, a convolution and BatchToSpaceND. What is padded only to be cropped again is left out."""
    rates, axis = integers(blocks, "its blocks"), integer(new_axis, "its axis") % weights.rank if new_axis else None
    squeezed = None if squeeze_dims is None else [other % weights.rank for other in squeeze_dims]
    is_regular = axis is None or (squeezed == [axis] and 0 < axis < weights.rank - 1)
    if not is_regular or rates != integers(later_blocks, "its blocks") or len(rates) != x.rank - 2:
        batched = space_to_batch(x, blocks, paddings)
        plain = depthwise_convolution if depthwise else convolution
        y = plain(batched if axis is None else batched.unsqueeze(axis), weights, geometry=Geometry(padding="VALID"))
        return batch_to_space(y if squeezed is None else squeeze(y, squeeze_dims=squeezed), later_blocks, crops)
    weights = weights if axis is None else weights.squeeze(axis - 1)
    taps = fixed(weights.shape[:-1], "the size of its filters")
    margins = zip(pairs_of(paddings, "its paddings"), pairs_of(crops, "its crops"), strict=True)
    slidings = [
        Sliding(count, 1, rate, added[0] - cut[0], added[1] - cut[1])
        for count, rate, (added, cut) in zip(taps[:-1], rates, margins, strict=True)
    ]
    filters, groups = (_depthwise(weights), taps[-1]) if depthwise else (weights, _groups(x.shape[-1], weights))
    return channels_first(x, "NHWC", lambda x: _convolved(x, filters, slidings, groups))


@importer("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(shape: Wire, weights: Wire, x: Wire, *, geometry: Geometry) -> Wire:
    """`shape` is the result's, or only its spatial part."""
    wanted, rank = sizes(shape, "its shape"), weights.rank - 2
    channels = weights.shape[-2]
    if len(wanted) == rank + 2:
        channels = wanted.pop(1 if is_channels_first(geometry.data_format) else -1)
        wanted = wanted[1:]

    def layer(x: Wire) -> Wire:
        slidings = []
        for s, length, count in zip(geometry.slidings(weights.shape[:-2], wanted), wanted, x.shape[2:], strict=True):
            scope.require_equal(s.count(length), count, f"its input does not suit a result of size {wanted}")
            slidings.append(replace(s, after=(count - 1) * s.stride + s.span - s.before - length))
        return convolve_transposed(x, _filters_first(weights), None, slidings, groups=_groups(channels, weights))

    return channels_first(x, geometry.data_format, layer)


def _pool_slidings(x: Wire, ksize: Sequence[int], geometry: Geometry) -> list[Sliding]:
    return geometry.slidings(geometry.spatial(ksize, x.rank - 2), x.shape[2:])


@importer("MaxPool", "MaxPool3D")
def max_pool(x: Wire, *, ksize: Sequence[int], geometry: Geometry) -> Wire:
    return channels_first(x, geometry.data_format, lambda x: pool(x, "max", _pool_slidings(x, ksize, geometry)))


@importer("MaxPoolV2")
def max_pool_by_inputs(x: Wire, ksize: Wire, strides: Wire, *, geometry: Geometry) -> Wire:
    geometry = replace(geometry, strides=integers(strides, "its strides"))
    return max_pool(x, ksize=integers(ksize, "the size of its window"), geometry=geometry)


@importer("AvgPool", "AvgPool3D")
def mean_pool(x: Wire, *, ksize: Sequence[int], geometry: Geometry) -> Wire:
    """Padding is not counted."""

    def layer(x: Wire) -> Wire:
        return average_pool(x, _pool_slidings(x, ksize, geometry), [(0, 0)] * (x.rank - 2))

    return channels_first(x, geometry.data_format, layer)


@importer("ExtractImagePatches")
def image_patches(x: Wire, *, ksizes: Sequence[int], rates: Sequence[int], geometry: Geometry) -> Wire:
    require_rank(x, 4, "the images")
    planes = x.moveaxis(-1, 1)
    found = patches(planes, _pool_slidings(planes, ksizes, replace(geometry, dilations=rates)), 0).moveaxis(1, -1)
    return found.reshape((*found.shape[:3], dims.product(found.shape[3:])))
