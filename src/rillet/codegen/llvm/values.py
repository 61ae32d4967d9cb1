"""Typed scalars and vectors of generated code, with overloaded arithmetic."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from rillet.graph import DType
from rillet.graph.facts import BOOL

if TYPE_CHECKING:
    from rillet.codegen.llvm.builder import Builder

POINTER: DType = np.dtype(object)
Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

_FLOATS = {2: "half", 4: "float", 8: "double"}


def type_text(dtype: DType, lanes: int = 1) -> str:
    kind = dtype.kind
    scalar = _FLOATS[dtype.itemsize] if kind == "f" else {"O": "ptr", "b": "i1"}.get(kind) or f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix_text(dtype: DType, lanes: int = 1) -> str:
    """A type as the names of intrinsics spell it."""
    scalar = f"f{dtype.itemsize * 8}" if dtype.kind == "f" else type_text(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal_text(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype.kind == "b":
        return "true" if number else "false"
    half = 1 << dtype.itemsize * 8 - 1
    return "null" if dtype.kind == "O" else str((int(number) + half) % (2 * half) - half)


class Value:
    """A scalar, or a vector of `lanes` elements. A scalar or a Python number spreads over a vector's lanes.

    Float arithmetic is exactly IEEE's. `//` and `%` are for integers that are not negative.
    """

    __slots__ = ("depth", "dtype", "k", "lanes", "literal", "ref")

    def __init__(
        self, k: Builder, ref: str, dtype: DType, lanes: int, depth: int, literal: float | None = None
    ) -> None:
        self.k, self.ref, self.dtype, self.lanes, self.literal = k, ref, dtype, lanes, literal
        self.depth = depth
        """How many loops and branches enclose its definition."""

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth while generating: use `when` or `select`")

    def _by_kind(self, floating: str, signed: str, unsigned: str | None = None) -> str:
        return floating if self.dtype.kind == "f" else signed if self.dtype.kind == "i" else unsigned or signed

    def _binary(self, instruction: str, left: Number, right: Number, dtype: DType | None = None) -> Value:
        a, b = self.k.alike(left, right)
        return self.k.pure(f"{instruction} {a}, {b.ref}", a.dtype if dtype is None else dtype, a.lanes, a, b)

    def _is_integer(self, other: Number, value: int) -> bool:
        return isinstance(other, int) and other == value and self.dtype.kind != "f"

    def __add__(self, other: Number) -> Value:
        return self if self._is_integer(other, 0) else self._binary(self._by_kind("fadd", "add"), self, other)

    def __sub__(self, other: Number) -> Value:
        return self if self._is_integer(other, 0) else self._binary(self._by_kind("fsub", "sub"), self, other)

    def __rsub__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fsub", "sub"), other, self)

    def __mul__(self, other: Number) -> Value:
        return self if self._is_integer(other, 1) else self._binary(self._by_kind("fmul", "mul"), self, other)

    def __truediv__(self, other: Number) -> Value:
        return self._binary("fdiv", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self._binary("fdiv", other, self)

    def __floordiv__(self, other: Number) -> Value:
        return self if self._is_integer(other, 1) else self._binary("udiv", self, self._never_zero(other))

    def __rfloordiv__(self, other: Number) -> Value:
        return self._binary("udiv", other, self._never_zero(self))

    def __mod__(self, other: Number) -> Value:
        return self._binary("urem", self, self._never_zero(other))

    def __rmod__(self, other: Number) -> Value:
        return self._binary("urem", other, self._never_zero(self))

    def _never_zero(self, divisor: Number) -> Number:
        """A division may be hoisted above the test that protects it."""
        return self.k.intrinsic("umax", divisor, 1) if isinstance(divisor, Value) else divisor or 1

    def __neg__(self) -> Value:
        return self.k.pure(f"fneg {self}", self.dtype, self.lanes, self) if self.dtype.kind == "f" else 0 - self

    def __and__(self, other: Number) -> Value:
        return self._binary("and", self, other)

    def __or__(self, other: Number) -> Value:
        return self._binary("or", self, other)

    def __xor__(self, other: Number) -> Value:
        return self._binary("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Number) -> Value:
        return self._binary("shl", self, other)

    def __rshift__(self, other: Number) -> Value:
        return self._binary(self._by_kind("", "ashr", "lshr"), self, other)

    def __lt__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), self, other, BOOL)

    def __le__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), self, other, BOOL)

    def __gt__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp ogt", "icmp sgt", "icmp ugt"), self, other, BOOL)

    def __ge__(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp oge", "icmp sge", "icmp uge"), self, other, BOOL)

    __radd__, __rmul__ = __add__, __mul__

    def equal(self, other: Number) -> Value:
        return self._binary(self._by_kind("fcmp oeq", "icmp eq"), self, other, BOOL)

    def is_nan(self) -> Value:
        return self._binary("fcmp uno", self, self, BOOL)

    def signed_divide(self, divisor: Value) -> Value:
        """Rounds towards zero. It traps on a zero divisor and on overflow, so select those away first."""
        return self._binary("sdiv", self, divisor)

    def _cast(self, instruction: str, dtype: DType) -> Value:
        return self.k.pure(f"{instruction} {self} to {type_text(dtype, self.lanes)}", dtype, self.lanes, self)

    def bits_as(self, dtype: DType) -> Value:
        if type_text(dtype, self.lanes) == self.type:
            return Value(self.k, self.ref, dtype, self.lanes, self.depth)
        return self._cast("bitcast", dtype)

    def to(self, dtype: DType) -> Value:
        """The processor's own conversion: a float must fit the integer, and a bool is the lowest bit."""
        if type_text(dtype) == type_text(self.dtype):
            return self if dtype == self.dtype else self.bits_as(dtype)
        widens = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if dtype.kind == "f":
            return self._cast(self._by_kind("fpext" if widens else "fptrunc", "sitofp", "uitofp"), dtype)
        if self.dtype.kind == "f":
            return self._cast("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        return self._cast(self._by_kind("", "sext", "zext") if widens else "trunc", dtype)

    def lane(self, index: int) -> Value:
        return self if self.lanes == 1 else self.k.pure(f"extractelement {self}, i32 {index}", self.dtype, 1, self)

    def shuffle(self, picks: list[int], other: Value | None = None) -> Value:
        """The lanes numbered in `picks`, counting on into `other`."""
        if len(picks) == 1 and other is None:
            return self.lane(picks[0])
        other = self if other is None else other
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.k.pure(f"shufflevector {self}, {other}, {mask}", self.dtype, len(picks), self, other)
