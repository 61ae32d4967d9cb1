"""`Tracer`: what a traced function gets in place of an array. What NumPy's functions do with it is in `numpy_api`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any, NoReturn, TypeAlias

import numpy as np

from rillet.graph import BOOL, Dim, DType, Expr, Scope, dims, scope
from rillet.ops import Wire, from_sizes
from rillet.tracing.locations import at_users_line, untraceable

Operand: TypeAlias = Any
"""A tracer, or whatever NumPy can make an array of."""

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""What stands for each of NumPy's functions, and for indexing. `numpy_api` fills it in."""


@dataclass
class _Memory:
    """What an array shares with its views."""

    owner: Scope = field(default_factory=scope.current_scope)
    version: int = 0


class Tracer:
    """It has one wire, or two if it is complex. Like an array it can be changed in place, and its views follow.

    Only a slice can be computed again from the array that it views. So a change through any other view, such as a
    transpose, leaves the rest stale, and to read those is refused.
    """

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, *parts: Wire, weak: bool = False) -> None:
        self._parts = parts
        self.is_weak = weak
        """Whether it stands for a Python number, which takes on the precision of the array that it meets."""
        self._memory, self._version = _Memory(), 0
        self._sliced: tuple[Tracer, Any] | None = None

    @property
    def parts(self) -> tuple[Wire, ...]:
        if self._version != self._memory.version:
            if self._sliced is None:
                raise untraceable(
                    "an array that was changed in place through another view, or by an operator",
                    "Change a copy of it, or write x = x + y for x += y.",
                )
            self._parts, self._version = operator.getitem(*self._sliced).parts, self._memory.version
        return self._parts

    @property
    def wire(self) -> Wire:
        if len(self.parts) > 1:
            raise untraceable("this with complex numbers", "Take .real and .imag apart, or np.abs.")
        return self.parts[0]

    def map(self, function: Callable[[Wire], Wire]) -> Tracer:
        """Apply a function of wires to the real part, and to the imaginary part if there is one."""
        return Tracer(*map(function, self.parts))

    def viewing(self, base: Tracer, key: Any = None) -> Tracer:
        """Note that NumPy may give this as a view of `base`, and that it is `base[key]` if there is a key."""
        self._memory, self._version = base._memory, base._memory.version
        self._sliced = None if key is None else (base, key)
        return self

    def overwrite(self, value: Tracer) -> None:
        if self._memory.owner is not scope.current_scope():
            raise untraceable("a change to an array from outside this operator or loop", "Return the new value.")
        if self._sliced:
            base, key = self._sliced
            base[key] = value
        else:
            self._parts = value.parts
            self.spoil()
            self._version = self._memory.version

    def spoil(self) -> None:
        """Mark the memory as changed in a way that tracing cannot follow, so that a later read is refused."""
        self._memory.version += 1

    @property
    def was_changed(self) -> bool:
        return self._memory.version > 0

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self._parts[0].shape

    @property
    def dtype(self) -> DType:
        return np.result_type(self._parts[0].dtype, np.complex64) if len(self._parts) > 1 else self._parts[0].dtype

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(map(size_of, self.dims))

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int | Size:
        return size_of(dims.product(self.dims))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} {list(self.dims)}>"

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
            raise untraceable(name, f"Write it with the functions in docs/reference/tracing.md, or {OPAQUE}.")
        return _call(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Operand, **kwargs: Any) -> Any:
        return _call(np.ufunc, ufunc, method, inputs, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Operand) -> None:
        _call(operator.setitem, self, key, value)

    def __len__(self) -> int:
        if not self.dims:
            raise TypeError("len() of unsized object")
        if not isinstance(self.dims[0], int):
            raise untraceable(
                f"len() or a loop along an axis of size {self.dims[0]}, which is known only when the model runs",
                "Use x.shape[0] for the size, and rillet.scan for the loop.",
            )
        return self.dims[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        raise untraceable(
            "a branch on a value that is known only when the model runs",
            "Use np.where(condition, a, b) for `if`, & and | for `and` and `or`, and np.maximum for max().",
        )

    def _refuse_conversion(self, *args: object, **kwargs: object) -> NoReturn:
        raise untraceable(
            "the conversion of a traced value to a plain array or number",
            "Write x for np.asarray(x), x.astype(dtype) for np.float32(x), np.sin(x) for math.sin(x), np.stack for "
            "np.array([...]), np.asarray(table, like=x)[x] for table[x], and np.zeros_like for an array to assign to.",
        )

    __array__ = __float__ = __int__ = __complex__ = __index__ = item = tolist = _refuse_conversion

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise untraceable(f"the method .{name}", f"Use those in docs/reference/tracing.md, or {OPAQUE}.")

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return _call(np.reshape, self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return _call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, *args: Any, **kwargs: Any) -> Any:
        return _call(np.ravel, self, *args, **kwargs).copy()

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = _call(np.sort, self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = _call(np.partition, self, *args, **kwargs)

    def __copy__(self) -> Tracer:
        return Tracer(*self.parts, weak=self.is_weak)

    def __deepcopy__(self, memo: object) -> Tracer:
        return self.__copy__()

    def _apply(self, ufunc: np.ufunc, *others: Operand, reflected: bool = False) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        result = _call(np.ufunc, ufunc, "__call__", operands, {})
        if isinstance(result, Tracer) and result.dtype != BOOL:
            result.is_weak = all(map(is_weak, operands))
        return result

    def _apply_in_place(self, ufunc: np.ufunc, other: Operand) -> Any:
        """NumPy's scalars never change, so `+=` only names a new one."""
        return ufunc(self, other, out=self) if self.ndim else self._apply(ufunc, other)


OPAQUE = "move it into an opaque operator: rillet.op(name, facts=...)"


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not scope.is_open():
        raise untraceable("a tensor whose trace has ended", "Return it from there, and run the model.")
    with at_users_line():
        return FUNCTIONS[function](*args, **kwargs)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call(function, *args, **kwargs)


_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "divmod": "divmod", "pow": "power", "matmul": "matmul", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
_ONE_SIDED = {
    "__lt__": "less", "__le__": "less_equal", "__gt__": "greater", "__ge__": "greater_equal", "__eq__": "equal",
    "__ne__": "not_equal", "__neg__": "negative", "__pos__": "positive", "__abs__": "absolute", "__invert__": "invert",
    "conj": "conjugate", "conjugate": "conjugate",
}  # fmt: skip
_METHODS = (
    "all", "any", "argmax", "argmin", "astype", "clip", "copy", "cumprod", "cumsum", "diagonal", "dot", "max", "mean",
    "min", "nonzero", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var",
    "argpartition", "argsort", "searchsorted",
)  # fmt: skip
_PROPERTIES = {"T": "transpose", "mT": "matrix_transpose", "real": "real", "imag": "imag"}

for _name, _ufunc in _ARITHMETIC.items():
    setattr(Tracer, f"__{_name}__", partialmethod(lambda x, u, y: x._apply(u, y), getattr(np, _ufunc)))
    setattr(Tracer, f"__r{_name}__", partialmethod(lambda x, u, y: x._apply(u, y, reflected=True), getattr(np, _ufunc)))
    setattr(Tracer, f"__i{_name}__", partialmethod(Tracer._apply_in_place, getattr(np, _ufunc)))
for _name, _ufunc in _ONE_SIDED.items():
    setattr(Tracer, _name, partialmethod(lambda x, u, *y: x._apply(u, *y), getattr(np, _ufunc)))
for _name in _METHODS:
    setattr(Tracer, _name, _method(getattr(np, _name)))
for _name, _function in _PROPERTIES.items():
    setattr(Tracer, _name, property(_method(getattr(np, _function))))


class Size(Tracer):
    """A symbolic size in a tracer's shape. It behaves as a Python int whose value is not known yet."""

    def __init__(self, dim: Expr) -> None:
        super().__init__(from_sizes(dim), weak=True)
        self.dim = dim

    def __repr__(self) -> str:
        return repr(self.dim)

    def __bool__(self) -> bool:
        return bool(self._apply(np.not_equal, 0))

    def _refuse_conversion(self, *args: object, **kwargs: object) -> NoReturn:
        raise untraceable(
            f"this use of the size {self.dim}, which is known only when the model runs",
            "Write np.zeros_like(x, shape=...) for np.zeros, np.arange(n, like=x) for np.arange, math.prod for np.prod "
            "and rillet.scan for a loop, or give the input a fixed size.",
        )

    __array__ = __float__ = __int__ = __complex__ = __index__ = _refuse_conversion

    def _apply(self, ufunc: np.ufunc, *others: Operand, reflected: bool = False) -> Any:
        if all(isinstance(x, int | Size) for x in others):
            operands = [self.dim, *map(dim_of, others)][:: -1 if reflected else 1]
            if (result := _on_dims(ufunc.__name__, *operands)) is not None:
                return size_of(result)
        return super()._apply(ufunc, *others, reflected=reflected)


def _on_dims(name: str, a: Dim, b: Dim = 0) -> Dim | None:
    """The result as a size, or as a comparison that holds whatever the symbols are. None if it is neither."""
    match name:
        case "add" | "subtract" | "multiply" | "negative":
            return {"add": a + b, "subtract": a - b, "multiply": a * b, "negative": -a}[name]
        case "floor_divide" | "remainder" if scope.proves(b, at_least=int(isinstance(b, int))):
            return a // b if name == "floor_divide" else a % b
        case "less" | "less_equal" | "greater" | "greater_equal":
            slack = (b - a if name.startswith("less") else a - b) - (not name.endswith("equal"))
            return True if scope.proves(slack, at_least=0) else False if scope.proves(-slack, at_least=1) else None
        case "equal" | "not_equal" if a == b or scope.proves(a, at_least=b + 1) or scope.proves(b, at_least=a + 1):
            return (a == b) == (name == "equal")
    return None


def size_of(dim: Dim) -> int | Size:
    return dim if isinstance(dim, int) else Size(dim)


def dim_of(size: Any) -> Dim:
    if isinstance(size, Tracer) and not isinstance(size, Size):
        known = size.wire.symbolic_value
        if known is None or size.ndim:
            raise untraceable("a size or a slice that depends on data", "Index with an array, or mask with np.where.")
        dim: Dim = known.item()
        return dim
    return size.dim if isinstance(size, Size) else size if isinstance(size, Expr) else operator.index(size)


def dims_of(sizes: Any) -> tuple[Dim, ...]:
    """From a shape, or from one size."""
    return tuple(map(dim_of, sizes if isinstance(sizes, list | tuple) or np.ndim(sizes) else [sizes]))


def is_weak(x: Operand) -> bool:
    """Whether it is a Python number, or stands for one (NEP 50)."""
    return x.is_weak if isinstance(x, Tracer) else type(x) in (int, float, complex)
