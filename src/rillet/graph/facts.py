"""What is known of a tensor before running: its dtype and symbolic shape."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rillet.graph import dims
from rillet.graph.dims import Dim, Shape
from rillet.graph.errors import InputError, LoadError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(bool)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U64: DType = np.dtype(np.uint64)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

_SHORT_NAMES = {"bool": "bool", "bfloat16": "bf16"} | {
    f"{kind}{bits}": f"{kind[0]}{bits}"
    for kind, widths in (("float", (16, 32, 64)), ("int", (8, 16, 32, 64)), ("uint", (8, 16, 32, 64)))
    for bits in widths
}
_DTYPE_NAMES = {short: name for name, short in _SHORT_NAMES.items()} | {name: name for name in _SHORT_NAMES}


def is_float(dtype: DType) -> bool:
    """Unlike `dtype.kind`, this knows bfloat16 and the 8-bit floats."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


@cache
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy works out anew in Python each time."""
    return dtype.name


def _short_name(dtype: DType) -> str:
    return _SHORT_NAMES.get(name := name_of(dtype), name)


def dtype_named(name: str) -> DType:
    name = _DTYPE_NAMES.get(name, name)
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (teaches NumPy the names of the narrow types, which can take seconds)
    return np.dtype(name)


class Name(str):
    """An input's name, with the other spellings that feeds may use for it."""

    spellings: tuple[str, ...]

    def __new__(cls, name: str, spellings: Iterable[str] = ()) -> Name:
        made = super().__new__(cls, name)
        made.spellings = tuple(sorted(spellings))
        return made


@dataclass(frozen=True)
class Fact:
    """A tensor's dtype and shape. Each dim is an integer or an expression over named sizes."""

    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def __str__(self) -> str:
        return ",".join([*map(str, self.shape), _short_name(self.dtype)])


@dataclass(frozen=True)
class PartialFact:
    """A fact whose dtype or shape may be unknown."""

    dtype: DType | None = None
    shape: Shape | None = None

    def completed(self) -> Fact | None:
        return None if self.dtype is None or self.shape is None else Fact(self.dtype, self.shape)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else map(str, self.shape)
        return ",".join([*sizes, "?" if self.dtype is None else _short_name(self.dtype)])


def parse_fact(text: str, tensor: str) -> PartialFact:
    """Read dims, then optionally a dtype: `"B,2*T,80,f32"`. `?`, `_` and `-1` are sizes with no name."""
    try:
        items = ast.parse(f"[{text.replace('?', '_').strip()}]", mode="eval").body
        if not isinstance(items, ast.List):
            raise ValueError("it is not a list of sizes")
        parts, dtype = items.elts, None
        if parts and (last := ast.unparse(parts[-1])) in _DTYPE_NAMES:
            parts, dtype = parts[:-1], dtype_named(last)
        shape = tuple(
            unnamed_size(tensor, axis) if ast.unparse(part) in ("_", "-1") else _parse_dim(part)
            for axis, part in enumerate(parts)
        )
        if any(dims.upper_bound(dim) < 0 for dim in shape):
            raise ValueError("a size is negative")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise LoadError(
            f'cannot read the shape {text!r} of "{tensor}": {cause}. '
            'Write sizes, then optionally a dtype: "B,2*T,80,f32".'
        ) from None
    return PartialFact(dtype, shape)


def unnamed_size(tensor: str, axis: int) -> Dim:
    return dims.symbol(f"{tensor}[{axis}]")


_OPERATORS: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def _parse_dim(tree: ast.expr) -> Dim:
    match tree:
        case ast.Constant(int() as value) if not isinstance(value, bool):
            return value
        case ast.Name(name) if name != "_":
            return dims.symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_parse_dim(operand)
        case ast.BinOp(left, ast.FloorDiv(), ast.Constant(int() as divisor)) if divisor > 0:
            return _parse_dim(left) // divisor
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_parse_dim(left), _parse_dim(right))
        case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
            return (dims.minimum if name == "min" else dims.maximum)(_parse_dim(left), _parse_dim(right))
    raise ValueError(f"{ast.unparse(tree)} is not an integer expression")


def solve_sizes(
    tensors: Iterable[tuple[str, Shape, Sequence[int]]], known: Mapping[str, int] | None = None
) -> dict[str, int]:
    """The value of each symbol, from (name, symbolic shape, actual shape) of some tensors."""
    sizes = dict(known or {})
    pending = []
    for name, shape, actual in tensors:
        if len(shape) != len(actual):
            raise InputError(f'"{name}" has shape {list(actual)}, but the model expects {list(shape)}.')
        pending += [(name, shape, actual, axis) for axis in range(len(shape))]
    while pending:
        unsolved = []
        for name, shape, actual, axis in pending:
            dim = dims.substitute(shape[axis], sizes)
            match dims.terms_of(dim - actual[axis]):
                case ():
                    continue
                case (((dims.Symbol(unknown),), factor), *rest) if not any(monomial for monomial, _ in rest):
                    value, remainder = divmod(-sum(constant for _, constant in rest), factor)
                    if value >= 0 and not remainder:
                        sizes[unknown] = value
                        continue
                case _ if not isinstance(dim, int):
                    unsolved.append((name, shape, actual, axis))
                    continue
            given = ", ".join(f"{s}={sizes[s]}" for s in sorted(dims.symbols_of(shape[axis])) if s in sizes)
            raise InputError(
                f'"{name}" has shape {list(actual)}, but the model expects {list(shape)}'
                + (f" with {given}." if given else ".")
            )
        if len(unsolved) == len(pending):
            name, shape, _, axis = unsolved[0]
            raise InputError(f'cannot solve the size {shape[axis]} of "{name}". Give that axis a symbol of its own.')
        pending = unsolved
    return sizes
