"""MediaPipe's custom operators, as its segmenters and its face mesh use them. Images are channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from rillet.formats.common.refusals import require_rank, unsupported
from rillet.formats.tflite.custom import custom
from rillet.formats.tflite.operators.layers import Window
from rillet.formats.tflite.registry import importer
from rillet.formats.tflite.translation import activation
from rillet.graph import F32, I32, I64, Dim, scope
from rillet.ops import Wire, arange, concatenate, constant, cos, sin, stack, where
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.layers.resampling import LINEAR
from rillet.ops.layers.sampling import interpolate
from rillet.ops.layers.trigonometry import arctan2
from rillet.ops.layers.windowed import Sliding, convolve_transposed, patches


@importer(custom("Convolution2DTransposeBias"))
def transposed_convolution(x: Wire, weights: Wire, bias: Wire, *, window: Window) -> Wire:
    """SAME crops what a convolution of the input would have padded. For some sizes TensorFlow's crops otherwise."""

    def cropping(sliding: Sliding, length: Dim) -> Sliding:
        margin = scope.larger(sliding.size - 1 - (length - 1) % sliding.stride, 0) if window.padding == "SAME" else 0
        return replace(sliding, before=margin // 2, after=margin - margin // 2)

    require_rank(x, 4, "the images")
    slidings = list(map(cropping, window.geometry().slidings(weights.shape[1:3], x.shape[1:3]), x.shape[1:3]))
    return convolve_transposed(x.moveaxis(-1, 1), weights.transpose((3, 0, 1, 2)), bias, slidings).moveaxis(1, -1)


@importer(custom("MaxPoolingWithArgmax2D"))
def max_pool_with_places(
    x: Wire, *, window: Window, filter_height: int, filter_width: int, fused_activation_function: str = "NONE"
) -> list[Wire]:
    """A place is a float: the number of the tap in its window, plus 0.1."""
    require_rank(x, 4, "the images")
    taps = patches(
        x.moveaxis(-1, 1), window.geometry().slidings((filter_height, filter_width), x.shape[1:3]), -math.inf
    )
    taps = taps.reshape((*taps.shape[:4], filter_height * filter_width)).moveaxis(1, 3)
    places = arg_extreme(taps, "max", -1).squeeze(-1).astype(F32) + 0.1
    return [activation(fused_activation_function)(taps.max(-1)), places]


@importer(custom("MaxUnpooling2D"))
def max_unpool(
    x: Wire, places: Wire, *, window: Window, filter_height: int, filter_width: int, fused_activation_function: str = ""
) -> Wire:
    """MediaPipe applies no activation here."""
    if (window.stride_h, window.stride_w) != (filter_height, filter_width):
        raise unsupported("its windows overlap, or leave gaps")
    batch, height, width, channels = x.shape
    taps = arange(filter_height * filter_width).astype(I32).reshape((filter_height, 1, filter_width, 1))
    spread = where(places.astype(I32)[:, :, None, :, None].equal(taps), x[:, :, None, :, None], 0)
    return spread.reshape((batch, height * filter_height, width * filter_width, channels))


def _sampled(image: Wire, xs: Wire, ys: Wire) -> Wire:
    """At positions of `[batch, ...]`, with zeros around the image."""
    require_rank(image, 4, "the images")
    positions = [along.reshape((xs.shape[0], -1)) for along in (ys, xs)]
    pixels = interpolate(image.moveaxis(-1, 1), positions, LINEAR, "zeros")
    return pixels.moveaxis(1, -1).reshape((*xs.shape, image.shape[3]))


@importer(custom("Resampler"))
def resampler(image: Wire, warp: Wire) -> Wire:
    return _sampled(image, warp[..., 0], warp[..., 1])


def _transformed(matrix: Wire, xs: Wire, ys: Wire) -> list[Wire]:
    """By the first two rows of a 4 x 4 matrix."""
    rows = matrix.reshape((4, 4))
    return [rows[i, 0] * xs + rows[i, 1] * ys + rows[i, 3] for i in range(2)]


@importer(custom("TransformTensorBilinear"))
def crop(image: Wire, matrix: Wire, *, output_height: int, output_width: int, align_corners: bool = True) -> Wire:
    """The matrix takes the centres of the result's pixels into the image. MediaPipe does not read `align_corners`."""
    columns, rows = (arange(count).astype(F32) + 0.5 for count in (output_width, output_height))
    xs, ys = (along[None] - 0.5 for along in _transformed(matrix, columns, rows[:, None]))
    is_inside = (xs >= 0) & (xs <= image.shape[2] - 1) & (ys >= 0) & (ys <= image.shape[1] - 1)
    return where(is_inside[..., None], _sampled(image, xs, ys), 0)


@importer(custom("TransformLandmarks"))
def transform_landmarks(points: Wire, matrix: Wire) -> Wire:
    return concatenate([stack(_transformed(matrix, points[..., 0], points[..., 1]), -1), points[..., 2:]], -1)


@importer(custom("Landmarks2TransformMatrix"))
def matrix_of_landmarks(
    points: Wire,
    *,
    subset_idxs: Sequence[int],
    left_rotation_idx: int,
    right_rotation_idx: int,
    output_height: int,
    output_width: int,
    scale_x: float,
    scale_y: float,
    target_rotation_radians: float = 0.0,
) -> Wire:
    """From a crop's pixels to the box around some landmarks, turned so that two others lie at the target's angle."""
    points = points.reshape((-1, 3))
    line = points[right_rotation_idx] - points[left_rotation_idx]
    angle = target_rotation_radians - arctan2(line[1], line[0])
    turn = stack([cos(angle), -sin(angle), sin(angle), cos(angle)], 0).reshape((2, 2))
    turned = (points.take(constant(subset_idxs, I64), 0)[:, None, :2] * turn).sum(2)
    low, high, size = turned.min(0), turned.max(0), constant([output_width, output_height], F32)
    back, extent = turn.transpose((1, 0)), (high - low) * constant([scale_x, scale_y], F32)
    corner = (back * ((low + high - extent) * 0.5)).sum(1, keepdims=True)
    upper = concatenate([back * (extent / size), constant([[0], [0]], F32), corner], 1)
    return concatenate([upper, constant([[0, 0, 1, 0], [0, 0, 0, 1]], F32)], 0)[None]
