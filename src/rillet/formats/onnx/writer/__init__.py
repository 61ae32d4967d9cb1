"""Core operators to standard ONNX."""

from rillet.formats.onnx.writer import (  # noqa: F401
    control,
    forests,
    movement,
    pointwise,
    products,
    quantization,
    reductions,
    sources,
)
from rillet.formats.onnx.writer.model import save, to_model

__all__ = ["save", "to_model"]
