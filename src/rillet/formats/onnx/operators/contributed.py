"""Other operators that onnxruntime runs: experiments that the standard dropped, and additions for converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rillet.formats.common.refusals import choose, require_rank
from rillet.formats.onnx.operators.indexing import gather_nd, triangle
from rillet.formats.onnx.operators.sampling import sample_grid
from rillet.formats.onnx.operators.shapes import slice_by_inputs
from rillet.formats.onnx.registry import importer
from rillet.graph import scope
from rillet.ops import Wire, constant, sqrt, tanh
from rillet.ops.layers.inversion import inverse
from rillet.ops.layers.pointwise import softplus, widened

importer("DynamicSlice")(slice_by_inputs)
importer("com.microsoft.GatherND")(gather_nd)
importer("com.microsoft.GridSample")(sample_grid)
importer("com.microsoft.Trilu")(triangle)


@importer("ImageScaler")
def image_scaler(x: Wire, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Wire:
    require_rank(x, 4, "the images")
    scope.require_equal(x.shape[1], len(bias) or x.shape[1], "each channel needs one bias")
    return x * scale + constant(bias or [0], x.dtype)[:, None, None]


@importer("Affine")
def affine(x: Wire, *, alpha: float = 1.0, beta: float = 0.0) -> Wire:
    return x * alpha + beta


@importer("Scale")
def scaled(x: Wire, *, scale: float = 1.0) -> Wire:
    return x * scale


@importer("ScaledTanh")
def scaled_tanh(x: Wire, *, alpha: float, beta: float) -> Wire:
    return tanh(x * beta) * alpha


@importer("ParametricSoftplus")
def parametric_softplus(x: Wire, *, alpha: float, beta: float) -> Wire:
    return softplus(x * beta) * alpha


@importer("Crop")
def crop(x: Wire, *, border: Sequence[int], scale: Sequence[int] = ()) -> Wire:
    """`scale` is the result's size, and wins over the right and bottom borders."""
    require_rank(x, 4, "the images")
    left, top, right, bottom = border
    sizes = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, size in zip((2, 3), (top, left), sizes, strict=True):
        for margin in start, size, x.shape[axis] - start - size:
            scope.require(margin, at_least=0, reason="the crop reaches outside the image")
        x = x.narrow(axis, start, size)
    return x


@importer("com.microsoft.Inverse")
def matrix_inverse(x: Wire) -> Wire:
    return inverse(widened(x)).astype(x.dtype)


@importer("com.microsoft.CDist")
def distances(a: Wire, b: Wire, *, metric: str = "sqeuclidean") -> Wire:
    require_rank(a, 2, "the points")
    require_rank(b, 2, "the points")
    metrics: dict[str, Callable[[Wire], Wire]] = {"sqeuclidean": lambda x: x, "euclidean": sqrt}
    gaps = a[..., None] - b.transpose((1, 0))
    return choose("metric", metric, metrics)((gaps * gaps).sum(1))
