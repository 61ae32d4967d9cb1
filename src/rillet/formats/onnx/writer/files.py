"""Writes a model's files whole, or not at all."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from rillet.formats.onnx.writer.model import to_skeleton
from rillet.graph import Array, Error, Graph
from rillet.support.files import replacing

LARGEST_FILE = (1 << 31) - (1 << 20)  # what protobuf can parse, less a margin
_SMALLEST_EXTERNAL = 1 << 10  # shape inference must be able to read shapes and axes
_HEADER = 128  # bytes around each tensor, at most
_PAGE = 1 << 12  # so that a runtime can map the weights


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Weights too large for one file go beside it, in `<its name>.data`."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"cannot save to a {type(path).__name__}. Give the path of an .onnx file.")
    model, weights = to_skeleton(graph)
    is_large = model.ByteSize() + sum(value.nbytes + _HEADER for value in weights.values()) > LARGEST_FILE
    external = {name: value for name, value in weights.items() if is_large and value.nbytes >= _SMALLEST_EXTERNAL}
    model.graph.initializer.extend(
        numpy_helper.from_array(weights[name], name) for name in weights if name not in external
    )
    try:
        target = Path(os.path.realpath(path))
        with ExitStack() as files:
            file = files.enter_context(replacing(target))
            if external:
                beside = target.with_name(f"{target.name}.data")
                _store(external, model, beside.name, files.enter_context(replacing(beside)))
            file.write(model.SerializeToString())
            file.flush()  # a full disk must show before the weights take their place
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise Error(f'cannot write "{os.fspath(path)}": {cause}. Choose another path.') from None


def _store(weights: Mapping[str, Array], model: ModelProto, location: str, file: BinaryIO) -> None:
    for name, value in weights.items():
        file.write(bytes(-file.tell() % _PAGE))
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        tensor = model.graph.initializer.add(name=name, dims=value.shape, data_type=code)
        tensor.data_location = TensorProto.EXTERNAL
        for key, entry in {"location": location, "offset": file.tell(), "length": value.nbytes}.items():
            tensor.external_data.add(key=key, value=str(entry))
        file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
