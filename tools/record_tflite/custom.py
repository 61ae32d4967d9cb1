"""Files with custom operators that LiteRT runs."""

import struct

import numpy as np
from flatbuffers import flexbuffers

from tools.record_tflite.builder import File

rng = np.random.default_rng(0)
SAME, VALID = 1, 2
BOXES = 60


def floats(*shape):
    return rng.normal(0, 0.6, shape).astype(np.float32)


def _detector(g, name, inputs, **options):
    scales = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "_output_quantized": False}
    limits = {"max_detections": 6, "max_classes_per_detection": 1, "nms_score_threshold": 0.5, "nms_iou_threshold": 0.3}
    outputs = [g.output(f"{name}_{part}") for part in ("boxes", "classes", "scores", "count")]
    g.add("TFLite_Detection_PostProcess", inputs, outputs, custom_options=flexbuffers.Dumps(scales | limits | options))


def _anchors():
    return np.concatenate([rng.random((BOXES, 2)), rng.uniform(0.2, 0.5, (BOXES, 2))], 1).astype(np.float32)


def detection(g):
    """The fast way leaves its unused places as they were, so there it finds enough boxes."""
    inputs = [g.input("offsets", (1, BOXES, 6)), g.input("scores", (1, BOXES, 4)), g.constant(_anchors())]
    _detector(g, "fast", inputs, num_classes=3)
    _detector(g, "several", inputs, num_classes=4, max_classes_per_detection=2)
    _detector(g, "regular", inputs, num_classes=3, use_regular_nms=True, detections_per_class=3)
    _detector(g, "few", inputs, num_classes=4, use_regular_nms=True, max_detections=30, nms_score_threshold=1.2)
    return lambda: [floats(1, BOXES, 6), floats(1, BOXES, 4)]


def detection_uint8(g):
    """Many scores are equal."""
    anchors = g.constant((_anchors() * 255).astype(np.uint8), scale=1 / 255)
    offsets = g.input("offsets", (1, BOXES, 4), "uint8", scale=0.02, zero=128)
    inputs = [offsets, g.input("scores", (1, BOXES, 4), "uint8", scale=1 / 8), anchors]
    _detector(g, "fast", inputs, num_classes=3)
    _detector(g, "regular", inputs, num_classes=3, use_regular_nms=True)
    return lambda: [rng.integers(0, most, (1, BOXES, 4), np.uint8) for most in (256, 9)]


def mediapipe_layers(g):
    x = g.input("x", (1, 4, 6, 3))
    for name, padding, taps, shape in (
        ("same", SAME, 2, (8, 12)),
        ("wide", SAME, 4, (8, 12)),
        ("valid", VALID, 3, (9, 13)),
    ):
        inputs, y = [x, g.constant(floats(2, taps, taps, 3)), g.constant(floats(2))], g.output(name, (1, *shape, 2))
        g.add("Convolution2DTransposeBias", inputs, [y], custom_options=struct.pack("<3i", padding, 2, 2))
    window = struct.pack("<10i", VALID, 2, 2, 2, 2, *[0] * 5)
    pooled = [g.tensor(name, (1, 2, 3, 3)) for name in ("largest", "places")]
    g.add("MaxPoolingWithArgmax2D", [x], pooled, custom_options=window)
    g.add("MaxUnpooling2D", pooled, [g.output("unpooled", (1, 4, 6, 3))], custom_options=window)
    return lambda: [floats(1, 4, 6, 3)]


def cases():
    for build in (detection, detection_uint8, mediapipe_layers):
        file = File()
        sample = build(file.subgraph())
        yield build.__name__, file.content(), [sample() for _ in range(3)]
