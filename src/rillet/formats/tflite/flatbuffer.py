"""Decodes a TFLite file with the `tflite` package's schema. Nothing in the file is trusted."""

from __future__ import annotations

import math
import re
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rillet.formats.common.supplied import Supplied
from rillet.formats.tflite import custom
from rillet.formats.tflite.contents import Blocks, Contents, Operation, Quantization, Signature, Subgraph, Tensor
from rillet.formats.tflite.sparsity import Compressed, flat_positions
from rillet.formats.tflite.supplied import claimed
from rillet.graph import F32, I64, Array, DType, Fact, LoadError, dtype_named, limits, missing_extra
from rillet.ops import known

try:
    import tflite
except ImportError:
    raise LoadError(f"reading a TFLite model needs {missing_extra('tflite')}") from None

T = TypeVar("T")
Table: TypeAlias = Any

_VERSION = 3
_MOST_AXES = 32
_MOST_STATE = 1 << 28  # elements of a variable, for which the file holds no bytes
_MOST_NESTING = 32
_BLOCKWISE = 2  # among the kinds of a quantization's details. The schema of 2.18 lacks it
_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4), 4
_NOT_A_FIELD = re.compile(r"Init|GetRootAs.*|.+(BufferHasIdentifier|AsNumpy|Length|IsNone)|[^A-Z].*")
_ENUMS = {
    "fused_activation_function": tflite.ActivationFunctionType,
    "padding": tflite.Padding,
    "mode": tflite.MirrorPadMode,
}
_ARRAYS = "ArraySegments", "ArrayIndices"
_LATER = "a field that is newer than the schema"


class _Damaged(Exception):
    pass


class _Bytes(bytes):
    """The schema's classes read a string as a slice, which would stop quietly at the end of a truncated file."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop >= len(self):
            raise IndexError(key)
        return super().__getitem__(key)


def parse(content: bytes, name: str, supplied: Supplied) -> Contents:
    try:
        return _Decoder(_Bytes(content), supplied).contents()
    except _Damaged as damage:
        cause = str(damage)
    except (struct.error, ValueError, TypeError, IndexError, OverflowError):
        cause = "it points past its own end"
    raise LoadError(f"{name} is a truncated or damaged TFLite file: {cause}. Copy or convert it again.")


class _Decoder:
    def __init__(self, content: bytes, supplied: Supplied) -> None:
        self._supplied = supplied
        self._content, self._model = content, tflite.Model.GetRootAs(content)
        self._codes = _tables(self._model, "OperatorCodes")
        self._operators = list(map(_operator_name, self._codes))
        self._buffers, self._tables = _tables(self._model, "Buffers"), _tables(self._model, "Subgraphs")
        self._subgraphs: dict[int, Subgraph] = {}
        self._depth = 0

    def contents(self) -> Contents:
        if self._model.Version() != _VERSION:
            raise _Damaged(f"its version is {self._model.Version()}, not {_VERSION}")
        signatures = {_text(x.SignatureKey()): self._signature(x) for x in _tables(self._model, "SignatureDefs")}
        return Contents(self._subgraph(0), signatures)

    def _signature(self, table: Table) -> Signature:
        subgraph = self._subgraph(table.SubgraphIndex())
        keys = {
            role: {_text(x.Name()): _item(subgraph.tensors, x.TensorIndex(), "tensor") for x in _tables(table, field)}
            for role, field in (("input", "Inputs"), ("output", "Outputs"))
        }
        return Signature(subgraph, keys)

    def _subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            table = _item(self._tables, index, "subgraph")
            if self._depth > _MOST_NESTING:
                raise _Damaged(f"its subgraphs call themselves, or nest over {_MOST_NESTING} deep")
            self._depth += 1
            self._subgraphs[index] = self._decoded(table)
            self._depth -= 1
        return self._subgraphs[index]

    def _decoded(self, table: Table) -> Subgraph:
        listed, ends = _tables(table, "Tensors"), [_vector(table, side).tolist() for side in ("Inputs", "Outputs")]
        names = _distinct([_text(tensor.Name()) for tensor in listed], [*ends[0], *ends[1]])
        tensors = [self._tensor(*pair) for pair in zip(listed, names, strict=True)]
        tensors = [_with_blocks(tensor, x, tensors) for tensor, x in zip(tensors, listed, strict=True)]
        inputs, outputs = (tuple(_item(tensors, index, "tensor") for index in side) for side in ends)
        operations = [self._operation(x, position, tensors) for position, x in enumerate(_tables(table, "Operators"))]
        return Subgraph(inputs, outputs, operations, tensors)

    def _operation(self, table: Table, position: int, tensors: Sequence[Tensor]) -> Operation:
        operator = _item(self._operators, table.OpcodeIndex(), "operator code")
        inputs = tuple(None if i == -1 else _item(tensors, i, "tensor") for i in _vector(table, "Inputs").tolist())
        outputs, inner = (
            tuple(_item(tensors, index, "tensor") for index in _vector(table, field).tolist())
            for field in ("Outputs", "Intermediates")
        )
        options, is_known = _options(table)
        obstacle = "" if is_known else f"{operator} with {_LATER}"
        code, raw = "", b""
        if operator == "CUSTOM":
            code, raw = _text(self._codes[table.OpcodeIndex()].CustomCode()), _vector(table, "CustomOptions").tobytes()
            operator, read = custom.decoded(code, raw)
            options, obstacle = read or {}, f"{operator} with options that cannot be read" if read is None else ""
        for option in [option for option in options if option.endswith("subgraph_index")]:
            options[option.removesuffix("_index")] = self._subgraph(options.pop(option))
        name = outputs[0].name if outputs else f"{operator} {position}"
        return claimed(Operation(name, operator, inputs, outputs, options, obstacle, inner), code, raw, self._supplied)

    def _tensor(self, table: Table, name: str) -> Tensor:
        kind = _name_in(tflite.TensorType, table.Type())
        shape = tuple(_vector(table, "Shape").tolist())
        signature = tuple(_vector(table, "ShapeSignature").tolist()) or shape
        if max(len(shape), len(signature)) > _MOST_AXES:
            raise _Damaged(f'"{name}" has over {_MOST_AXES} axes')
        if obstacle := _obstacle(table, kind):
            return Tensor(name, np.dtype(object), signature, obstacle=obstacle)
        dtype = (
            np.dtype(object)
            if kind in ("RESOURCE", "VARIANT")
            else dtype_named("i8" if kind == "INT4" else kind.lower())
        )
        quantization = _quantization(table.Quantization(), name, dtype, shape)
        stored = partial(_elements, self._buffer(table.Buffer()), name, dtype, is_packed=kind == "INT4")
        sparsity, most = table.Sparsity(), len(self._content)
        data = _densified(sparsity, stored, name, Fact(dtype, shape), most) if sparsity else stored(shape)
        if table.IsVariable():
            if dtype.kind in "Oc" or min(shape, default=0) < 0 or math.prod(shape) > _MOST_STATE:
                raise _Damaged(f'the variable "{name}" is {dtype} {list(shape)}')
            data = np.full(shape, quantization.zero if quantization and dtype == np.int8 else 0, dtype)
        return Tensor(name, dtype, signature, data, quantization, table.IsVariable())

    def _buffer(self, index: int) -> Array:
        """Past 2 GB, the data follow the flatbuffer. An offset of 1 only holds the field's place."""
        if not index and not self._buffers:
            return np.empty(0, np.uint8)
        table = _item(self._buffers, index, "buffer")
        if table.Offset() > 1:
            return np.frombuffer(self._content, np.uint8, table.Size(), table.Offset())
        return _vector(table, "Data")


def _obstacle(table: Table, kind: str) -> str:
    if kind == "STRING" or kind.isdigit() or kind.startswith("-"):
        return f"a tensor of type {kind}"
    if (quantization := table.Quantization()) and quantization.DetailsType() not in (0, _BLOCKWISE):
        return "a tensor with custom quantization"
    return f"a tensor with {_LATER}" if _has_later_fields(table) else ""


def _elements(raw: Array, name: str, dtype: DType, shape: Sequence[int], *, is_packed: bool) -> Array | None:
    count = math.prod(shape)
    if dtype.hasobject or (not raw.size and count):
        return None
    if min(shape, default=0) < 0 or raw.size < ((count + 1) // 2 if is_packed else count * dtype.itemsize):
        raise _Damaged(f'"{name}" has {raw.size} bytes for a shape of {list(shape)}')
    if is_packed:  # the low half of each byte comes first
        raw = np.stack([raw << 4, raw], -1).view(np.int8) >> 4
    elements = np.frombuffer(raw, np.uint8 if dtype.kind == "b" else dtype, count).reshape(shape)
    return np.require(elements, dtype, "A")


def _densified(
    table: Table, stored: Callable[[Sequence[int]], Array | None], name: str, fact: Fact, most: int
) -> Array:
    """What is not stored is 0, even where the zero point is not."""
    limits.check_stored(f'"{name}"', fact)
    shape, order, blocked = known(fact.shape), *(_vector(table, x).tolist() for x in ("TraversalOrder", "BlockMap"))
    levels = [
        x.DenseSize() if x.Format() == tflite.DimensionType.DENSE else Compressed(*map(partial(_indices, x), _ARRAYS))
        for x in _tables(table, "DimMetadata")
    ]
    try:
        dense, positions = np.zeros(shape, fact.dtype), flat_positions(shape, order, blocked, levels, most)
    except ValueError as error:
        raise _Damaged(f'"{name}" is sparse, but {error}') from None
    if (values := stored(positions.shape)) is None:
        raise _Damaged(f'"{name}" is sparse, but has no data')
    dense.flat[positions] = values
    return dense


def _indices(level: Table, field: str) -> Array:
    kind = getattr(tflite, _name_in(tflite.SparseIndexVector, getattr(level, f"{field}Type")()), None)
    place = getattr(level, field)()
    return _vector(_table(kind, place.Bytes, place.Pos), "Values") if kind and place else np.empty(0, I64)


def _quantization(table: Table, name: str, dtype: DType, shape: Sequence[int]) -> Quantization | None:
    """Converters also leave ranges on floats. A scale of 0 marks plain integers, or signed steps that are all 0."""
    if not table or dtype.kind not in "iu" or not (scale := _vector(table, "Scale").astype(F32)).size:
        return None
    if not scale.any() and dtype not in (np.int8, np.int16):
        return None
    zero, layout = _vector(table, "ZeroPoint").astype(I64), [1] * len(shape)
    if scale.size > 1:
        axis = table.QuantizedDimension() if len(shape) > 1 else 0  # a bias may name the axis of its filters
        if not 0 <= axis < len(shape) or shape[axis] != scale.size:
            raise _Damaged(f'"{name}" has {scale.size} scales along axis {axis} of {list(shape)}')
        layout[axis] = scale.size
    is_sound = zero.size in (0, 1, scale.size) and (zero.astype(dtype) == zero).all() and np.isfinite(scale).all()
    if not is_sound or (scale < 0).any():
        raise _Damaged(f'the scales or zero points of "{name}" do not suit it')
    zero = zero.reshape(layout) if np.unique(zero).size > 1 else np.asarray(zero[0] if zero.size else 0)
    return Quantization(scale.reshape(layout if scale.size > 1 else ()), zero.astype(dtype))


def _with_blocks(tensor: Tensor, table: Table, tensors: Sequence[Tensor]) -> Tensor:
    """The details are the numbers of the tensors of scales and of zero points, and the length of a block."""
    quantization = table.Quantization()
    if tensor.obstacle or not quantization or quantization.DetailsType() != _BLOCKWISE:
        return tensor
    if not (details := quantization.Details()):
        raise _Damaged(f'"{tensor.name}" has blocks, but no scales')
    places = [details.Offset(4 + 2 * slot) for slot in range(4)]
    scales, zeros, size = (
        struct.unpack_from("<i", details.Bytes, details.Pos + at)[0] if at else 0 for at in places[:3]
    )
    if places[3] or tensor.data is None or tensor.data.ndim != 2 or tensor.dtype != np.int8:
        return replace(tensor, obstacle="blockwise quantization of anything but the rows of a constant matrix")
    rows, depth = tensor.data.shape
    found = _item(tensors, scales, "tensor").data, np.zeros(1) if zeros < 0 else _item(tensors, zeros, "tensor").data
    count = rows * depth // size if size > 0 and depth % size == 0 else -1
    if found[0] is None or found[1] is None or found[0].size != count or found[1].size not in (1, count):
        raise _Damaged(f'the scales or zero points of "{tensor.name}" do not suit its blocks')
    shape = rows, depth // size
    blocks = Blocks(size, found[0].astype(F32).reshape(shape), np.resize(found[1].astype(np.int8), shape))
    return replace(tensor, quantization=None, blocks=blocks)


def _operator_name(code: Table) -> str:
    """Codes up to 127 were once a byte, and old files have only that."""
    name = _name_in(tflite.BuiltinOperator, max(code.BuiltinCode(), code.DeprecatedBuiltinCode()))
    return name if name[0].isalpha() else f"the built-in operator {name}"


def _options(operator: Table) -> tuple[dict[str, Any], bool]:
    """Those that are not defaults, and whether the schema knows them all."""
    for union in ("BuiltinOptions", "BuiltinOptions2"):
        if (code := getattr(operator, f"{union}Type")()) and (place := getattr(operator, union)()):
            if not (kind := getattr(tflite, _name_in(getattr(tflite, union), code), None)):
                return {}, False
            defaults, table = _defaults(kind), _table(kind, place.Bytes, place.Pos)
            options = {name: value for name, value in _fields(table).items() if value != defaults[name]}
            named = {name: _name_in(_ENUMS[name], value) for name, value in options.items() if name in _ENUMS}
            return options | named, not _has_later_fields(table)
    return {}, True


def _table(kind: type, content: bytes, position: int) -> Table:
    table = kind()
    table.Init(content, position)
    return table


@cache
def _defaults(kind: type) -> dict[str, Any]:
    return _fields(_table(kind, *_EMPTY_TABLE))


def _fields(table: Table) -> dict[str, Any]:
    fields = {}
    for field, name in _field_names(table.__class__).items():
        is_vector = hasattr(table, f"{field}AsNumpy")
        value = tuple(_vector(table, field).tolist()) if is_vector else getattr(table, field)()
        fields[name] = _text(value) if isinstance(value, bytes) else value
    return fields


@cache
def _field_names(kind: Any) -> dict[str, str]:
    """Each accessor, and the schema's name for its field."""
    fields = [field for field in vars(kind) if not _NOT_A_FIELD.fullmatch(field)]
    return {field: re.sub("(?<=.)(?=[A-Z])", "_", field).lower() for field in fields}


@cache
def _slot_count(kind: Any) -> int:
    """The schema tells it only to a builder."""
    counts: list[int] = []
    sys.modules[kind.__module__].Start(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def _has_later_fields(table: Table) -> bool:
    first = _slot_count(table.__class__)
    return any(table._tab.Offset(4 + 2 * slot) for slot in range(first, first + 8))


@cache
def _names_in(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if name[0] != "_"}


def _name_in(enum: Any, value: int) -> str:
    return _names_in(enum).get(value, str(value))


def _tables(table: Table, field: str) -> list[Table]:
    return [getattr(table, field)(index) for index in range(getattr(table, f"{field}Length")())]


def _vector(table: Table, field: str) -> Array:
    vector = getattr(table, f"{field}AsNumpy")()
    return vector if isinstance(vector, np.ndarray) else np.empty(0, np.uint8)


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise _Damaged(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _distinct(names: Sequence[str], favoured: Sequence[int]) -> list[str]:
    """A tensor whose name is empty, or taken by an input, an output or an earlier one, gets its index added."""
    owners: dict[str, int] = {}
    for index in [*favoured, *range(len(names))]:
        owners.setdefault(_item(names, index, "tensor"), index)
    return [name if name and owners[name] == index else f"{name}#{index}" for index, name in enumerate(names)]
