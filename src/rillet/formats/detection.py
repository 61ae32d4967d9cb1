"""Tells a model's format from its first bytes, since a file's name may say anything and bytes have none."""

from __future__ import annotations

import codecs
import re
from enum import Enum, auto

from rillet.formats.common.lookalikes import lookalike

_LOOKED_AT = 1 << 16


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
    opening = content[:_LOOKED_AT].removeprefix(codecs.BOM_UTF8)
    if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        opening = opening.decode("utf-16", "replace").encode()
    return next((form for form, pattern in _OPENINGS.items() if re.match(pattern, opening)), Format.ONNX)
