"""Quantized operators: the standard's, and onnxruntime's."""

from rillet.formats.onnx.operators.quantized import blocks, layers, microsoft, standard  # noqa: F401
