"""Tells a model's format from its first bytes, since a file's name may say anything and bytes have none."""

from __future__ import annotations

import codecs
import re
from enum import Enum, auto

_LOOKED_AT_IN_OTHERS = 1 << 12
_TEXT = rb"(?:\xef\xbb\xbf)?\s*+"
_ZIP = rb"PK\x03\x04"
_FROM_PYTORCH = "Export the network with torch.onnx.export"
_FROM_KERAS = "Write a SavedModel or ONNX with Keras's model.export"
# Files that are often given in place of a model, so that the refusal can say what they are.
_KINDS = {
    _TEXT + rb"version https://git-lfs": ("a Git LFS pointer", "Fetch the model itself with `git lfs pull`"),
    _TEXT + rb"(?i:<!doctype html|<html|<head|<\?xml|<!--)": (
        "a web page",
        "Download the raw file, not the page that shows it",
    ),
    _ZIP + rb".*(?:archive_format|serialized_exported_program|/data/(?:weights|constants|sample_inputs)/)": (
        "a PyTorch .pt2 archive, which holds pickles that rillet never opens",
        "If you trust it, call rillet.load(torch.export.load(path))",
    ),
    rb".{4}ORTM": ("in onnxruntime's own .ort format", "Give the .onnx file that it was converted from"),
    _ZIP + rb".*(?:data\.pkl|/\.data/)": ("a PyTorch checkpoint", _FROM_PYTORCH),
    rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46": ("a PyTorch checkpoint", _FROM_PYTORCH),
    _ZIP + rb".*(?:metadata\.json.*keras_version|model\.weights\.h5)": ("a Keras file", _FROM_KERAS),
    rb"\x89HDF\r\n": ("an HDF5 file, as Keras writes", _FROM_KERAS),
    rb'.{4}\x00{4}\{\s*"': ("a safetensors file, which holds weights but no graph", "Export the network to ONNX"),
    rb"GGUF": ("a GGUF file, which holds weights but no graph", "Export the network to ONNX"),
    rb"\x80[\x02-\x05]": ("a Python pickle, which rillet never opens", "Export the network to ONNX"),
    rb"\x93NUMPY|" + _ZIP + rb".{26}[^\x00]{1,255}\.npy": ("a NumPy file", "Give it as an input instead"),
    _ZIP + rb"|\x1f\x8b\x08|.{257}ustar[\x00 ]": ("an archive", "Unpack it, and give the model inside"),
    _TEXT + rb'\{\s*"': ("JSON", "Give the model's own file"),
}
LOOKED_AT = 1 << 16
"""The bytes that tell a format."""


class Format(Enum):
    ONNX = auto()
    TFLITE = auto()
    GRAPH = auto()
    GRAPH_TEXT = auto()
    SAVED_MODEL = auto()
    SAVED_MODEL_TEXT = auto()


_LENGTH = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_BLANK = rb"(?:\s|#[^\n]*\n)*+"
_OPENINGS = {
    Format.TFLITE: rb"(?s:.{4})TFL3",
    Format.GRAPH_TEXT: _BLANK + rb"(?:node|library|versions)\s*:?\s*[{<]",
    Format.SAVED_MODEL_TEXT: _BLANK + rb"(?:saved_model_schema_version|meta_graphs)\s*[:{<]",
    # A node, which opens with its name.
    Format.GRAPH: rb"\x0a" + _LENGTH + rb"\x0a",
    # Version 1 and a MetaGraphDef. The oldest ONNX files open alike, but with the text of their producer's name.
    Format.SAVED_MODEL: rb"(?:\x08\x01)?\x12" + _LENGTH + rb"[\x0a\x12]",
}


def format_of(content: bytes) -> Format:
    """Whatever is nothing else goes to the ONNX reader, which says what is wrong with it."""
    if content.startswith(b"\n") and lookalike(content):  # a page's blank lines read as the start of a graph
        return Format.ONNX
    opening = content[:LOOKED_AT].removeprefix(codecs.BOM_UTF8)
    if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        opening = opening.decode("utf-16", "replace").encode()
    return next((form for form, pattern in _OPENINGS.items() if re.match(pattern, opening)), Format.ONNX)


def lookalike(content: bytes) -> str | None:
    """What the file is and the way out, if it is one of these."""
    for pattern, (kind, advice) in _KINDS.items():
        if re.match(pattern, content[:_LOOKED_AT_IN_OTHERS], re.DOTALL):
            return f"{kind}, not an ONNX model nor a TensorFlow one. {advice}."
    return None
