"""Writes LLVM functions as structured code: `with k.loop(n) as i`, on typed values.

Pure instructions are shared and placed in the outermost loop where their operands exist, so generators
need not think about hoisting, and LLVM needs almost no passes.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

import numpy as np

from rillet.codegen.llvm.assembly import STACK_PROBE, stack_probe
from rillet.graph import BOOL, I32, I64, DType
from rillet.target.processors import Target

BYTE: DType = np.dtype(np.uint8)
POINTER: DType = np.dtype(object)
Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

_FLOATS = {2: "half", 4: "float", 8: "double"}


@cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    kind = dtype.kind
    scalar = _FLOATS[dtype.itemsize] if kind == "f" else {"O": "ptr", "b": "i1"}.get(kind) or f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def suffix_text(dtype: DType, lanes: int = 1) -> str:
    """A type as the names of intrinsics spell it."""
    scalar = f"f{dtype.itemsize * 8}" if dtype.kind == "f" else type_text(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal_text(number: float, dtype: DType) -> str:
    if dtype is I64 and type(number) is int and abs(number) < 1 << 63:  # most are sizes and offsets
        return str(number)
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
        return f"{type_text(self.dtype, self.lanes)} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth while generating: use `when` or `select`")

    def _by_kind(self, floating: str, signed: str, unsigned: str | None = None) -> str:
        return floating if self.dtype.kind == "f" else signed if self.dtype.kind == "i" else unsigned or signed

    def _binary(self, instruction: str, left: Number, right: Number, dtype: DType | None = None) -> Value:
        a, b = self.k.value(left, self.dtype), self.k.value(right, self.dtype)
        if a.lanes != b.lanes:
            a, b = self.k.alike(a, b)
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


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.definitions: dict[str, str] = {}
        self.kernels: list[str] = []
        """The functions that may be compiled apart from their callers."""
        self.public: dict[str, tuple[Sequence[DType], DType | None]] = {}
        """The parameters and the result of each function that is a symbol of the object."""

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[DType], result: DType | None = None, *, public: bool = False
    ) -> Iterator[Builder]:
        k = Builder(self, parameters)
        yield k
        head = f"{'' if public else 'internal '}{'void' if result is None else type_text(result)}"
        exported = f' "wasm-export-name"="{name}"' if public and self.target.architecture.name == "wasm32" else ""
        lines = [
            f"define {head} @{name}({', '.join(map(str, k.arguments))}) #0{exported} {{",
            *k.lines(),
            "ret void" if result is None else "unreachable",
            "}",
        ]
        self.definitions[name] = "\n".join(lines)
        if public:
            self.public[name] = parameters, result

    @property
    def attributes(self) -> str:
        """Of every function. "no-builtins" keeps LLVM from turning code into calls to a C library."""
        target, conventions, width = self.target, self.target.conventions, self.target.vector_bytes * 8
        return " ".join(
            [
                f'nounwind noinline "no-builtins" "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"',
                *["uwtable"] * conventions.has_unwind_tables,
                *[f'"frame-pointer"="{conventions.frame_pointer}"'] * (conventions.frame_pointer != "none"),
                *[f'"probe-stack"="{STACK_PROBE}"'] * conventions.probes_stack,
                *[f'"tune-cpu"="{target.tuning}"'] * bool(target.tuning),
            ]
        )

    def __str__(self) -> str:
        probe = [stack_probe()] if self.target.conventions.probes_stack else []
        parts = [*self.definitions.values(), *probe, *self.declarations.values()]
        return "\n".join([*parts, f"attributes #0 = {{ {self.attributes} }}"])


@dataclass
class _Region:
    lines: list[str] = field(default_factory=list)
    shared: dict[str, Value] = field(default_factory=dict)


class Variable:
    """A mutable value. It lives in a register."""

    def __init__(self, k: Builder, initial: Value) -> None:
        self._k, self._dtype, self._lanes = k, initial.dtype, initial.lanes
        self._slot = k.on_stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._k.effect(f"load {type_text(self._dtype, self._lanes)}, {self._slot}", self._dtype, self._lanes)

    def set(self, value: Number) -> None:
        self._k.statement(f"store {self._k.spread(self._k.value(value, self._dtype), self._lanes)}, {self._slot}")


class Builder:
    def __init__(self, module: Module, parameters: Sequence[DType]) -> None:
        self.module, self.target = module, module.target
        self.arguments = [Value(self, f"%a{i}", dtype, 1, 0) for i, dtype in enumerate(parameters)]
        self.formulas: dict[Hashable, Index] = {}
        """Results of several pure instructions, under keys that hold their operands. They live as long as those."""
        self._numbers = itertools.count()
        self._allocations: list[str] = []
        self._regions = [_Region()]
        self._spilled: dict[str, Value] = {}

    def lines(self) -> list[str]:
        return self._allocations + self._regions[0].lines

    # Instructions

    def statement(self, text: str) -> None:
        self._regions[-1].lines.append(text)

    def effect(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        """An instruction that must stay where it is."""
        value = Value(self, f"%v{next(self._numbers)}", dtype, lanes, len(self._regions) - 1)
        self.statement(f"{value.ref} = {text}")
        return value

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        depth = 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        region = self._regions[depth]
        value = region.shared.get(text)
        if value is None:
            value = region.shared[text] = Value(self, f"%v{next(self._numbers)}", dtype, lanes, depth)
            region.lines.append(f"{value.ref} = {text}")
        return value if value.dtype is dtype else Value(self, value.ref, dtype, lanes, depth)

    def opaque(self, value: Value) -> Value:
        """Hides how a value came about, or LLVM's strength reduction may compute it again in an inner loop."""
        return self.pure(f"freeze {value}", value.dtype, value.lanes, value)

    def spill(self, value: Value) -> None:
        """Put a value on the stack. Keeping many alive across many calls takes LLVM quadratic time."""
        if value.ref not in self._spilled:
            self._spilled[value.ref] = self.on_stack(value.type)
            self._regions[value.depth].lines.append(f"store volatile {value}, {self._spilled[value.ref]}")

    def spilled(self, value: Value) -> Value:
        """The same value, by way of the stack."""
        self.spill(value)
        return self.effect(f"load volatile {value.type}, {self._spilled[value.ref]}", value.dtype, value.lanes)

    # Values

    def value(self, number: Number, dtype: DType = I64) -> Value:
        """A Python number as a constant of `dtype`. A value stays as it is."""
        return number if isinstance(number, Value) else Value(self, literal_text(number, dtype), dtype, 1, 0, number)

    def vector(self, lanes: Sequence[Number], dtype: DType) -> Value:
        """A vector from scalars."""
        values = [self.value(lane, dtype) for lane in lanes]
        if len(values) == 1:
            return values[0]
        if all(value.literal is not None for value in values):
            return Value(self, f"<{', '.join(map(str, values))}>", dtype, len(values), 0)
        result = Value(self, "poison", dtype, len(values), 0)
        for i, value in enumerate(values):
            result = self.pure(f"insertelement {result}, {value}, i32 {i}", dtype, len(values), result, value)
        return result

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1, f"{value} does not have {lanes} lanes"
        if value.literal is not None:
            return Value(self, f"splat ({value})", value.dtype, lanes, 0, value.literal)
        kind = type_text(value.dtype, lanes)
        first = self.pure(f"insertelement {kind} poison, {value}, i32 0", value.dtype, lanes, value)
        return self.pure(
            f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer", value.dtype, lanes, first
        )

    def widen(self, value: Value, lanes: int, filler: float = 0) -> Value:
        """With further lanes that hold `filler`."""
        if value.lanes == lanes:
            return value
        if value.lanes == 1:
            return self.vector([value, *[filler] * (lanes - 1)], value.dtype)
        fill = self.spread(self.value(filler, value.dtype), value.lanes)
        return value.shuffle([min(lane, value.lanes) for lane in range(lanes)], fill)

    def alike(self, *numbers: Number, lanes: int = 1) -> list[Value]:
        """The operands of one instruction, with one dtype and one lane count."""
        dtype = next((number.dtype for number in numbers if isinstance(number, Value)), I64)
        values = [self.value(number, dtype) for number in numbers]
        lanes = max(lanes, *[value.lanes for value in values])
        return [value if value.lanes == lanes else self.spread(value, lanes) for value in values]

    def select(self, condition: Value, then: Number, otherwise: Number) -> Value:
        a, b = self.alike(then, otherwise, lanes=condition.lanes)
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes, condition, a, b)

    def intrinsic(self, name: str, *operands: Number) -> Value:
        """A pure `llvm.<name>` whose operands and result have one type, such as `sqrt` or `smax`."""
        values = self.alike(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        return self.pure_call(f"llvm.{name}.{suffix_text(dtype, lanes)}", values, dtype, lanes)

    def pure_call(self, name: str, arguments: Sequence[Value], dtype: DType, lanes: int = 1) -> Value:
        return self.pure(self._external(name, arguments, type_text(dtype, lanes)), dtype, lanes, *arguments)

    def multiply_add(self, a: Number, b: Number, c: Number) -> Value:
        """`a * b + c`, rounded once where the target can do that."""
        x, y, z = self.alike(a, b, c)
        return self.intrinsic("fmuladd", x, y, z) if x.dtype.kind == "f" else x * y + z

    def smaller(self, a: Index, b: Index) -> Index:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smin", a, b)

    def larger(self, a: Index, b: Index) -> Index:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smax", a, b)

    def variable(self, initial: Number, dtype: DType = I64, lanes: int = 1) -> Variable:
        value = self.value(initial, dtype)
        return Variable(self, self.spread(value, max(lanes, value.lanes)))

    # Memory

    def on_stack(self, kind: str) -> Value:
        slot = Value(self, f"%s{next(self._numbers)}", POINTER, 1, 0)
        self._allocations.append(f"{slot.ref} = alloca {kind}")
        return slot

    def scratch(self, count: int, dtype: DType) -> Value:
        """Stack space for `count` elements."""
        alignment = self.target.vector_bytes if count * dtype.itemsize >= self.target.vector_bytes else 8
        return self.on_stack(f"[{count * dtype.itemsize} x i8], align {max(alignment, 8)}")

    def table(self, values: Sequence[Index]) -> Value:
        """Integers or addresses on the stack, 8 bytes apart."""
        table = self.scratch(max(1, len(values)), I64)
        for i, value in enumerate(values):
            self.store(self.offset(table, i, I64), self.value(value))
        return table

    def constant_bytes(self, name: str, data: bytes) -> Value:
        """The address of read-only data that is part of the module."""
        text = "".join(f"\\{byte:02x}" for byte in data)
        self.module.declarations[name] = f'@{name} = private constant [{len(data)} x i8] c"{text}"'
        return self.address_of(name)

    def offset(self, pointer: Value, count: Index, dtype: DType = BYTE) -> Value:
        """The address `count` elements further on."""
        if isinstance(count, int) and count == 0:
            return pointer
        index = self.value(count)
        pointer = self.opaque(pointer) if 0 < pointer.depth < index.depth else pointer
        return self.pure(f"getelementptr [{dtype.itemsize} x i8], {pointer}, {index}", POINTER, 1, pointer, index)

    def load(self, pointer: Value, dtype: DType, lanes: int = 1, mask: Value | None = None) -> Value:
        """Consecutive elements, at any alignment. Lanes outside the mask are zero, and their memory is not touched."""
        if dtype == BOOL:
            return ~self.load(pointer, BYTE, lanes, mask).equal(0)
        if mask is None:
            alignment = self.target.alignment(dtype)
            return self.effect(f"load {type_text(dtype, lanes)}, {pointer}, align {alignment}", dtype, lanes)
        zeros = self.spread(self.value(0, dtype), lanes)
        name = f"llvm.masked.load.{suffix_text(dtype, lanes)}.p0"
        return self.effect(self._external(name, [pointer, mask, zeros], zeros.type), dtype, lanes)

    def load_constant(self, pointer: Value, dtype: DType) -> Value:
        """From memory that is always there and never changes, so that the load can be hoisted."""
        return self.pure(f"load {type_text(dtype)}, {pointer}, align {self.target.alignment(dtype)}", dtype, 1, pointer)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        value = value.to(BYTE) if value.dtype == BOOL else value
        if mask is None:
            self.statement(f"store {value}, {pointer}, align {self.target.alignment(value.dtype)}")
        else:
            self.call(f"llvm.masked.store.{suffix_text(value.dtype, value.lanes)}.p0", value, pointer, mask)

    def prefetch(self, pointer: Value, locality: int = 3) -> None:
        """It never faults, wherever it points."""
        self.call("llvm.prefetch.p0", pointer, *(self.value(n, I32) for n in (0, locality, 1)))

    def load_shared(self, pointer: Value) -> Value:
        """An int64 that other threads write."""
        return self.effect(f"load atomic i64, {pointer} acquire, align 8", I64)

    def store_shared(self, pointer: Value, value: Index) -> None:
        self.statement(f"store atomic {self.value(value)}, {pointer} release, align 8")

    def add_shared(self, pointer: Value, amount: Index) -> Value:
        return self.effect(f"atomicrmw add {pointer}, {self.value(amount)} acq_rel", I64)

    def exchange_shared(self, pointer: Value, expected: Index, value: Index) -> Value:
        """Store `value` if `expected` is there, and say whether it was."""
        pair = self.effect(f"cmpxchg {pointer}, {self.value(expected)}, {self.value(value)} acq_rel acquire", I64)
        return self.effect(f"extractvalue {{ i64, i1 }} {pair.ref}, 1", BOOL)

    # Calls

    def _external(self, name: str, arguments: Sequence[Value], result: str) -> str:
        if name not in self.module.declarations:
            self.module.declarations[name] = f"declare {result} @{name}({', '.join(a.type for a in arguments)})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def _call_text(self, callee: str | Value, arguments: Sequence[Index], result: str) -> str:
        values = [self.value(argument) for argument in arguments]
        if isinstance(callee, str):
            return self._external(callee, values, result)
        return f"call {result} {callee.ref}({', '.join(map(str, values))})"

    def call(self, callee: str | Value, *arguments: Index) -> None:
        """Call a function pointer, or by name a function from outside the module."""
        self.statement(self._call_text(callee, arguments, "void"))

    def call_for(self, result: DType, callee: str | Value, *arguments: Index) -> Value:
        return self.effect(self._call_text(callee, arguments, type_text(result)), result)

    def address_of(self, function: str) -> Value:
        """A function of this module."""
        return Value(self, f"@{function}", POINTER, 1, 0)

    # Control flow

    @contextmanager
    def _region(self) -> Iterator[int]:
        self._regions.append(_Region())
        yield next(self._numbers)
        lines = self._regions.pop().lines
        self._regions[-1].lines += lines

    @contextmanager
    def loop(self, stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Index]:
        """`for i in range(start, stop, step)`, with a positive step."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and 0 < stop - start <= step:
            yield start
            return
        known = isinstance(start, int) and isinstance(stop, int)
        enters = self.value(start < stop, BOOL) if known else self.value(start) < stop
        with self._region() as n:
            self.statement(f"br label %before{n}\nbefore{n}:\nbr {enters}, label %loop{n}, label %after{n}\nloop{n}:")
            i = self.effect(f"phi i64 [{self.value(start).ref}, %before{n}], [%next{n}, %latch{n}]", I64)
            yield i
            self.statement(f"br label %latch{n}\nlatch{n}:\n%next{n} = add nsw {i}, {self.value(step).ref}")
            again = self.effect(f"icmp slt i64 %next{n}, {self.value(stop).ref}", BOOL)
            self.statement(f"br {again}, label %loop{n}, label %after{n}\nafter{n}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._region() as n:
            self.statement(f"br {condition}, label %then{n}, label %after{n}\nthen{n}:")
            yield
            self.statement(f"br label %after{n}\nafter{n}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It gives a function that leaves the loop if a condition holds."""
        with self._region() as n:

            def leave_if(condition: Value) -> None:
                stay = next(self._numbers)
                self.statement(f"br {condition}, label %after{n}, label %stay{stay}\nstay{stay}:")

            self.statement(f"br label %loop{n}\nloop{n}:")
            yield leave_if
            self.statement(f"br label %loop{n}\nafter{n}:")

    def finish(self, result: Value | None = None) -> None:
        """Return from the function."""
        self.statement(f"ret {'void' if result is None else result}\nunreached{next(self._numbers)}:")
