"""ONNX's element types, stored tensors and declared shapes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np

from rillet.formats.common.held import OWN_FILE, Locate
from rillet.formats.common.refusals import unsupported
from rillet.formats.onnx.messages import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
)
from rillet.graph import I64, Array, Dim, DType, Fact, LoadError, PartialFact, dims, limits, unnamed_size
from rillet.ops import Wire, constant

_LABEL = re.compile(r"(?!unk__\d+$|None$)[^\W\d]\w*(\.\w+)*")

_NUMPY_TYPES: dict[int, tuple[DType, str]] = {
    TensorProto.FLOAT: (np.dtype("f4"), "float_data"),
    TensorProto.DOUBLE: (np.dtype("f8"), "double_data"),
    TensorProto.INT32: (np.dtype("i4"), "int32_data"),
    TensorProto.INT64: (np.dtype("i8"), "int64_data"),
    TensorProto.UINT64: (np.dtype("u8"), "uint64_data"),
    TensorProto.FLOAT16: (np.dtype("f2"), "int32_data"),
    TensorProto.INT8: (np.dtype("i1"), "int32_data"),
    TensorProto.INT16: (np.dtype("i2"), "int32_data"),
    TensorProto.UINT8: (np.dtype("u1"), "int32_data"),
    TensorProto.UINT16: (np.dtype("u2"), "int32_data"),
    TensorProto.UINT32: (np.dtype("u4"), "uint64_data"),
    TensorProto.BOOL: (np.dtype("?"), "int32_data"),
}
"""The element types that NumPy has itself, each with the field that lists its elements where there is no raw data."""
_LISTED_TYPES = {"float_data": "f4", "double_data": "f8", "int32_data": "i4", "int64_data": "i8", "uint64_data": "u8"}


def element_type(code: int) -> DType:
    if code in _NUMPY_TYPES:
        return _NUMPY_TYPES[code][0]
    from onnx import helper  # for start-up time

    try:
        return _numeric(np.dtype(helper.tensor_dtype_to_np_dtype(code)))
    except KeyError:
        raise unsupported(f"{code} is not an element type") from None


def input_type(code: int) -> DType:
    """Strings enter the graph as their codes. See `edges.py`."""
    return I64 if code == TensorProto.STRING else element_type(code)


def stored(array: Array) -> Wire:
    return constant(array, _numeric(array.dtype))


def _numeric(dtype: DType) -> DType:
    if dtype.kind in "OUSc":
        raise unsupported(f"tensors of {'complex numbers' if dtype.kind == 'c' else 'strings'} are not supported")
    return dtype


def declared_fact(info: ValueInfoProto) -> PartialFact:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise LoadError(
            f'the input "{info.name}" is not a tensor but of {kind.replace("_", " ")}. '
            "Run it with rillet.onnx_backend, or cut the model after it with inputs={...}."
        )
    shape = tuple(_declared_dim(info, axis) for axis in range(len(tensor.shape.dim)))
    dtype = input_type(tensor.elem_type) if tensor.elem_type else None
    return PartialFact(dtype, shape if tensor.HasField("shape") else None)


def _declared_dim(info: ValueInfoProto, axis: int) -> Dim:
    """A dim's name is a label, never a formula: exporters write those with fractions, and often wrongly."""
    dim = info.type.tensor_type.shape.dim[axis]
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    is_label = isinstance(dim.dim_param, str) and _LABEL.fullmatch(dim.dim_param)  # it is bytes unless it is UTF-8
    return dims.symbol(dim.dim_param) if is_label else unnamed_size(info.name, axis)


def external_locations(model: ModelProto) -> list[str]:
    """The name of every file of external data."""
    tensors = [*_tensors_in(model.graph), *(x for function in model.functions for x in _held_by(function.node))]
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return sorted(name for name in names - {OWN_FILE} if isinstance(name, str))  # it is bytes unless it is UTF-8


def _tensors_in(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    yield from _held_by(graph.node)


def _held_by(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.type == attribute.TENSOR:
            yield attribute.t
        elif attribute.type == attribute.SPARSE_TENSOR:
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        elif attribute.type == attribute.GRAPH:
            yield from _tensors_in(attribute.g)


def _elements(tensor: TensorProto, external: bytes | None) -> Array:
    """Of a type that NumPy has. One that is narrower than its field has its bits in the low end."""
    dtype, field = _NUMPY_TYPES[tensor.data_type]
    if external is not None or tensor.HasField("raw_data"):
        raw = tensor.raw_data if external is None else external
        return np.frombuffer(raw, dtype.newbyteorder("<")).astype(dtype, copy=False).view(dtype)
    listed = np.array(getattr(tensor, field), _LISTED_TYPES[field])
    return listed if listed.dtype == dtype else listed.astype(f"u{dtype.itemsize}").view(dtype)


class TensorStore:
    """Reads stored tensors. `locate` finds the files of external data; a model in memory has none."""

    def __init__(self, locate: Locate | None) -> None:
        self._locate = locate

    def read(self, tensor: TensorProto | SparseTensorProto, name: str) -> Array:
        try:
            return self._dense(tensor, name) if isinstance(tensor, TensorProto) else self._sparse(tensor, name)
        except (ValueError, TypeError, KeyError, IndexError, OverflowError, MemoryError) as error:
            raise LoadError(f'the tensor "{name}" is damaged: {error}. Download or export the model again.') from None

    def _dense(self, tensor: TensorProto, name: str) -> Array:
        if any(size < 0 for size in tensor.dims):
            raise ValueError(f"its shape is {list(tensor.dims)}")
        is_external = tensor.data_location == TensorProto.EXTERNAL
        content = self._external({x.key: x.value for x in tensor.external_data}, name) if is_external else None
        if tensor.data_type in _NUMPY_TYPES and not tensor.HasField("segment"):
            return _elements(tensor, content).reshape(tuple(tensor.dims))
        from onnx import numpy_helper  # for start-up time

        if is_external:
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
        return numpy_helper.to_array(tensor)

    def _sparse(self, tensor: SparseTensorProto, name: str) -> Array:
        values, indices = self._dense(tensor.values, name), self._dense(tensor.indices, name)
        limits.check_stored(f'"{name}"', Fact(values.dtype, tuple(tensor.dims)))
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def _external(self, entries: dict[str, str], name: str) -> bytes:
        location = entries["location"]
        where = f'the tensor "{name}" is stored in "{location}"'
        if self._locate is None:
            raise LoadError(f"{where}, which a model in memory cannot reach. Load the model by its path.")
        if (file := self._locate(location)) is None:
            raise LoadError(f"{where}, which is missing. Put that file beside the model.")
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", file.size - offset))
        if not 0 <= offset <= offset + length <= file.size:
            raise LoadError(f"{where}, which is cut short at {file.size} bytes. Download that file again.")
        return file.read(offset, length)
