"""rillet: a neural-network inference compiler for CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from rillet.graph import CompileError, Error, Fact, InputError, LoadError, ShapeError, StreamError
from rillet.model import Model, from_torch, load, trace
from rillet.runtime.pool import Pool, PooledStream
from rillet.runtime.program import Program
from rillet.runtime.stream import Stream

if TYPE_CHECKING:
    from rillet import audio as audio
    from rillet import extend as extend
    from rillet import onnx_backend as onnx_backend
    from rillet import ort as ort
    from rillet.estimate.platforms import Platform
    from rillet.inspection.checking import check_op
    from rillet.tracing.decorator import op
    from rillet.tracing.loops import scan
    from rillet.tracing.signals import conv, istft, stft

__all__ = [
    "CompileError",
    "Error",
    "Fact",
    "InputError",
    "LoadError",
    "Model",
    "Platform",
    "Pool",
    "PooledStream",
    "Program",
    "ShapeError",
    "Stream",
    "StreamError",
    "check_op",
    "conv",
    "from_torch",
    "istft",
    "load",
    "op",
    "scan",
    "stft",
    "trace",
]

_LAZY = {
    "Platform": "estimate.platforms",
    "check_op": "inspection.checking",
    "conv": "tracing.signals",
    "istft": "tracing.signals",
    "op": "tracing.decorator",
    "scan": "tracing.loops",
    "stft": "tracing.signals",
}
"""Imported on first use, so that running a cached model does without them."""
_MODULES = ("audio", "extend", "onnx_backend", "ort")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"rillet.{name}")
    if name == "__version__":
        from importlib.metadata import version

        return version("rillet")
    if name not in _LAZY:
        raise AttributeError(f"module 'rillet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rillet.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
