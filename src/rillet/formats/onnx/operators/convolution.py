"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rillet.formats.common.importers import AttributeGroup
from rillet.formats.common.operands import fixed
from rillet.formats.common.refusals import choose, malformed
from rillet.formats.onnx.registry import importer
from rillet.graph import I64, Dim, scope
from rillet.ops import Wire, arange, convolve, identity_of, sqrt, where
from rillet.ops.layers.indexing import holds_extreme
from rillet.ops.layers.pointwise import widened
from rillet.ops.layers.windowed import Sliding, average_pool, convolve_transposed, patches, pool

_PADS_TO_SAME = {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def _per_axis(name: str, values: Sequence[int], count: int, least: int) -> Sequence[int]:
    """An absent attribute has its least value on every axis."""
    if values and len(values) != count:
        raise scope.refuse(f"its {name} has {len(values)} values where the input's rank needs {count}")
    if any(value < least for value in values):
        raise malformed(f"its {name} is {list(values)}")
    return values or [least] * count


def explicit_slidings(
    input_rank: int, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> list[Sliding]:
    rank = len(kernel)
    if input_rank != 2 + rank:
        raise scope.refuse(f"the input must have {2 + rank} axes, but has {input_rank}")
    kernel, pads = _per_axis("kernel_shape", kernel, rank, 1), _per_axis("pads", pads, 2 * rank, 0)
    strides, dilations = _per_axis("strides", strides, rank, 1), _per_axis("dilations", dilations, rank, 1)
    return [Sliding(kernel[i], strides[i], dilations[i], pads[i], pads[rank + i]) for i in range(rank)]


def _automatic(x: Wire, slidings: list[Sliding], auto_pad: str) -> list[Sliding]:
    if choose("auto_pad", auto_pad, _PADS_TO_SAME):
        pairs = zip(slidings, x.shape[2:], strict=True)
        return [sliding.padded_to_same(length, more_before=auto_pad == "SAME_LOWER") for sliding, length in pairs]
    if auto_pad == "VALID" and any(sliding.before or sliding.after for sliding in slidings):
        raise malformed("it has pads, though its auto_pad is VALID")
    return slidings


@dataclass(frozen=True, kw_only=True)
class Convolution(AttributeGroup):
    """The attributes that every kind of convolution has."""

    auto_pad: str = "NOTSET"
    dilations: Sequence[int] = ()
    group: int = 1
    kernel_shape: Sequence[int] = ()
    pads: Sequence[int] = ()
    strides: Sequence[int] = ()

    def slidings(self, x: Wire, weights: Wire) -> list[Sliding]:
        """Before any automatic padding."""
        kernel, stated = fixed(weights.shape[2:], "the size of its kernel"), list(self.kernel_shape)
        if stated and stated != kernel:
            raise malformed(f"its kernel_shape is {stated}, but its weights have shape {list(weights.shape)}")
        if self.group < 1:
            raise malformed(f"it has {self.group} groups")
        return explicit_slidings(x.rank, kernel, self.strides, self.dilations, self.pads)


@importer("Conv")
def convolution(x: Wire, weights: Wire, bias: Wire | None, *, shared: Convolution) -> Wire:
    margins = [(s.before, s.after) for s in _automatic(x, shared.slidings(x, weights), shared.auto_pad)]
    y = convolve(x, weights, pads=margins, strides=shared.strides, dilations=shared.dilations, groups=shared.group)
    return y + bias.reshape((y.shape[1], *[1] * len(margins))) if bias else y


@importer("ConvTranspose")
def transposed_convolution(
    x: Wire,
    weights: Wire,
    bias: Wire | None,
    *,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    shared: Convolution,
) -> Wire:
    slidings, auto_pad = shared.slidings(x, weights), shared.auto_pad
    extras, space = _per_axis("output_padding", output_padding, len(slidings), 0), x.shape[2:]
    lengths: Sequence[Dim] = ()
    if output_shape:
        space = tuple(fixed(space, "the size of its input"))
        lengths = _per_axis("output_shape", output_shape[2 * (len(output_shape) == x.rank) :], len(space), 0)
    elif choose("auto_pad", auto_pad, _PADS_TO_SAME):
        lengths = [length * sliding.stride for length, sliding in zip(space, slidings, strict=True)]
    for i, (sliding, extra) in enumerate(zip(slidings, extras, strict=True)):
        before, after = sliding.before, sliding.after
        if lengths:
            excess = (space[i] - 1) * sliding.stride + sliding.span + extra - lengths[i]
            before = (scope.larger(excess, 0) + (auto_pad != "SAME_UPPER")) // 2
            after = excess - before
        slidings[i] = replace(sliding, before=before, after=after - extra)
    return convolve_transposed(x, weights, bias, slidings, groups=shared.group)


@dataclass(frozen=True, kw_only=True)
class Pooling(AttributeGroup):
    """The attributes that every kind of pool has."""

    kernel_shape: Sequence[int]
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()
    strides: Sequence[int] = ()

    def stated_slidings(self, x: Wire) -> list[Sliding]:
        """Without the overhang that `ceil_mode` adds."""
        explicit = explicit_slidings(x.rank, self.kernel_shape, self.strides, self.dilations, self.pads)
        return _automatic(x, explicit, self.auto_pad)

    def slidings(self, x: Wire) -> list[Sliding]:
        stated = self.stated_slidings(x)
        if not self.ceil_mode or self.auto_pad not in ("NOTSET", ""):
            return stated
        return [sliding.rounded_up(length) for sliding, length in zip(stated, x.shape[2:], strict=True)]


@importer("MaxPool")
def max_pool(x: Wire, *, shared: Pooling, storage_order: int = 0, outputs: int) -> list[Wire]:
    slidings = shared.slidings(x)
    largest = pool(x, "max", slidings)
    return [largest] if outputs == 1 else [largest, _indices_of(largest, x, slidings, storage_order)]


def _indices_of(largest: Wire, x: Wire, slidings: Sequence[Sliding], column_major: int) -> Wire:
    """Where in the flattened input each window first has its largest element."""
    nowhere = identity_of("min", I64)
    values = patches(x, slidings, identity_of("max", x.dtype))
    positions, taps = patches(arange(x.size).reshape(x.shape), slidings, nowhere), range(x.rank, values.rank)
    found = where(holds_extreme(values, largest.unsqueeze(taps)), positions, nowhere).min(taps)
    if not column_major:
        return found
    flipped = [0, 1, *range(x.rank - 1, 1, -1)]
    return arange(x.size).reshape(x.shape[axis] for axis in flipped).transpose(flipped).reshape([x.size]).take(found, 0)


@importer("AveragePool")
def mean_pool(x: Wire, *, shared: Pooling, count_include_pad: int = 0) -> Wire:
    slidings = shared.slidings(x)
    counted = [(s.before, s.after) if count_include_pad else (0, 0) for s in shared.stated_slidings(x)]
    # The standard's text leaves open whether ceil_mode's overhang is padding. Its tests count it where windows are
    # dilated. PyTorch, which has no such windows, does not count it, and its exports rely on that.
    if count_include_pad and any(sliding.dilation > 1 for sliding in slidings):
        counted = [(sliding.before, sliding.after) for sliding in slidings]
    return average_pool(widened(x), slidings, counted).astype(x.dtype)


@importer("LpPool")
def norm_pool(x: Wire, *, shared: Pooling, p: float = 2) -> Wire:
    return _root(pool(abs(widened(x)) ** p, "add", shared.slidings(x)), p).astype(x.dtype)


def _root(x: Wire, degree: float) -> Wire:
    return sqrt(x) if degree == 2 else x ** (1 / degree)


@importer("GlobalAveragePool")
def global_mean_pool(x: Wire) -> Wire:
    return widened(x).mean(range(2, x.rank), keepdims=True).astype(x.dtype)


@importer("GlobalMaxPool")
def global_max_pool(x: Wire) -> Wire:
    return x.max(range(2, x.rank), keepdims=True)


@importer("GlobalLpPool")
def global_norm_pool(x: Wire, *, p: float = 2) -> Wire:
    return _root((abs(widened(x)) ** p).sum(range(2, x.rank), keepdims=True), p).astype(x.dtype)
