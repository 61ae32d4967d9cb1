"""Files that are often given in place of a model, so that the refusal can say what they are."""

from __future__ import annotations

import re

_LOOKED_AT = 1 << 12
_TEXT = rb"(?:\xef\xbb\xbf)?\s*+"
_ZIP = rb"PK\x03\x04"
_FROM_PYTORCH = "Export the network with torch.onnx.export"
_FROM_KERAS = "Write a SavedModel or ONNX with Keras's model.export"
_KINDS = {
    _TEXT + rb"version https://git-lfs": ("a Git LFS pointer", "Fetch the model itself with `git lfs pull`"),
    _TEXT + rb"(?i:<!doctype html|<html|<head|<\?xml|<!--)": (
        "a web page",
        "Download the raw file, not the page that shows it",
    ),
    _ZIP + rb".*(?:data\.pkl|/\.data/|archive_format)": ("a PyTorch checkpoint", _FROM_PYTORCH),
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


def lookalike(content: bytes) -> str | None:
    """What the file is and the way out, if it is one of these."""
    for pattern, (kind, advice) in _KINDS.items():
        if re.match(pattern, content[:_LOOKED_AT], re.DOTALL):
            return f"{kind}, not an ONNX model nor a TensorFlow one. {advice}."
    return None
