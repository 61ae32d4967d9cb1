"""ONNX's element types, stored tensors and declared shapes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, helper, numpy_helper

from rillet.formats.common.held import Locate
from rillet.formats.common.refusals import unsupported
from rillet.graph import Array, Dim, DType, Fact, LoadError, PartialFact, dims, limits, unnamed_size
from rillet.ops import Wire, constant

_LABEL = re.compile(r"(?!unk__\d+$|None$)[^\W\d]\w*(\.\w+)*")


def element_type(code: int) -> DType:
    try:
        return _numeric(np.dtype(helper.tensor_dtype_to_np_dtype(code)))
    except KeyError:
        raise unsupported(f"{code} is not an element type") from None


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
    dtype = element_type(tensor.elem_type) if tensor.elem_type else None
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
    return sorted(name for name in names if isinstance(name, str))  # it is bytes unless it is UTF-8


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
        if tensor.data_location == TensorProto.EXTERNAL:
            content = self._external({entry.key: entry.value for entry in tensor.external_data}, name)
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
