"""Normalization layers, and dropout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rillet.formats.common.operands import scalar
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.registry import importer
from rillet.formats.onnx.tensors import element_type
from rillet.graph import BOOL, F32, F64
from rillet.ops import Wire, constant, full, pad, sqrt, where
from rillet.ops.layers.noise import uniform
from rillet.ops.layers.pointwise import widened


def _moments(x: Wire, axes: Iterable[int]) -> tuple[Wire, Wire, Wire]:
    """The mean, the deviations from it, and the variance."""
    axes = tuple(axes)
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, centred, (centred * centred).mean(axes, keepdims=True)


def _per_channel(parameter: Wire, x: Wire) -> Wire:
    return parameter.astype(x.dtype).unsqueeze(range(parameter.rank, x.rank - 1))


def _stashed(x: Wire, stash_type: int) -> Wire:
    """In at least the precision that `stash_type` asks for."""
    return x.astype(F64) if element_type(stash_type) == F64 else widened(x)


@importer("BatchNormalization")
def batch_normalization(
    x: Wire,
    scale: Wire,
    bias: Wire,
    mean: Wire,
    variance: Wire,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    training_mode: int = 0,
    opset: int,
    outputs: int,
) -> list[Wire]:
    """Before opset 14, a node trains if it has outputs for the statistics."""
    wide, running = widened(x), []
    if training_mode or (opset < 14 and outputs > 1 and not is_test):
        seen_mean, _, seen_variance = _moments(wide, [0, *range(2, x.rank if spatial else 0)])
        seen = [seen_mean.reshape(mean.shape), seen_variance.reshape(variance.shape)]
        pairs = zip((mean, variance), seen, strict=True)
        running = [old * momentum + new.astype(old.dtype) * (1 - momentum) for old, new in pairs]
        running += [new.astype(mean.dtype) for new in seen]
        mean, variance = seen
    if not spatial:
        scale, bias, mean, variance = (p.reshape(x.shape[1:]) for p in (scale, bias, mean, variance))
    gain = _per_channel(scale, wide) / sqrt(_per_channel(variance, wide) + epsilon)
    return [(wide * gain + (_per_channel(bias, wide) - _per_channel(mean, wide) * gain)).astype(x.dtype), *running]


@importer("InstanceNormalization")
def instance_normalization(x: Wire, scale: Wire, bias: Wire, *, epsilon: float = 1e-5) -> Wire:
    _, centred, variance = _moments(widened(x), range(2, x.rank))
    gain = _per_channel(scale, centred) / sqrt(variance + epsilon)
    return (centred * gain + _per_channel(bias, centred)).astype(x.dtype)


@importer("LayerNormalization")
def layer_normalization(
    x: Wire, scale: Wire, bias: Wire | None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Wire]:
    mean, centred, variance = _moments(_stashed(x, stash_type), range(x.axis(axis), x.rank))
    inverse_deviation = 1 / sqrt(variance + epsilon)
    y = (centred * inverse_deviation).astype(x.dtype) * scale
    return [y + bias if bias else y, *(part.astype(element_type(stash_type)) for part in (mean, inverse_deviation))]


@importer("RMSNormalization", "SimplifiedLayerNormalization")
def root_mean_square_normalization(
    x: Wire, scale: Wire, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Wire]:
    """The second name, which has a second output, is onnxruntime's."""
    wide = _stashed(x, stash_type)
    inverse = 1 / sqrt((wide * wide).mean(range(x.axis(axis), x.rank), keepdims=True) + epsilon)
    return [(wide * inverse).astype(scale.dtype) * scale, inverse.astype(element_type(stash_type))]


@importer("GroupNormalization")
def group_normalization(
    x: Wire, scale: Wire, bias: Wire, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Wire:
    """The scale and bias are for each group in opset 18, and for each channel later."""
    groups = _stashed(x, stash_type).reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    _, centred, variance = _moments(groups, range(2, groups.rank))
    scale, bias = (_per_channel(parameter.reshape((num_groups, -1)), groups) for parameter in (scale, bias))
    return (centred * (scale / sqrt(variance + epsilon)) + bias).reshape(x.shape).astype(x.dtype)


@importer("MeanVarianceNormalization")
def mean_variance_normalization(x: Wire, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Wire:
    """Before opset 29 the standard's body takes `E[x^2] - E[x]^2`, which has no digits left where the mean is large."""
    _, centred, variance = _moments(widened(x), x.axes(axes or None))
    return (centred / (sqrt(variance) + epsilon)).astype(x.dtype)


@importer("LpNormalization")
def unit_norm(x: Wire, *, axis: int = -1, p: int = 2) -> Wire:
    if p not in (1, 2):
        raise malformed(f"its p is {p}, not 1 or 2")
    wide = widened(x)
    norm = abs(wide).sum(axis, keepdims=True) if p == 1 else sqrt((wide * wide).sum(axis, keepdims=True))
    return (wide / where(norm.equal(0), 1, norm)).astype(x.dtype)


@importer("LRN")
def local_response(x: Wire, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Wire:
    wide = widened(x)
    energy = pad(wide * wide, 1, (size - 1) // 2, size // 2).windows(1, size).sum(-1)
    return (wide / (energy * (alpha / size) + bias) ** beta).astype(x.dtype)


@importer("Dropout")
def inference_dropout(x: Wire, *, ratio: float = 0.5, is_test: int = 1, opset: int) -> list[Wire]:
    """Before opset 12, the runtime and not the node decides whether to train."""
    return [x, full(x.shape, 1, x.dtype if opset < 10 else BOOL)]


@importer("Dropout", since=12)
def dropout(x: Wire, ratio: Wire | None, training: Wire | None, *, seed: int | None = None) -> list[Wire]:
    if training is None or (training.value is not None and not training.value.any()):
        return [x, full(x.shape, True, BOOL)]
    dropped = where(scalar(training), scalar(ratio or constant(0.5)).astype(F32), 0)
    kept, wide = uniform(x.shape, F32, seed) >= dropped, widened(x)
    return [where(kept, wide / (1 - dropped).astype(wide.dtype), 0).astype(x.dtype), kept]
