"""Every pointwise function is a mini-op of the one `Elementwise` operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike

from rillet.graph import Array, Axes, Cost, Dim, DType, Fact, Guard, Node, Op, Validation, Wire, dims, periodic, scope
from rillet.graph.facts import BOOL, F32, F64, is_float
from rillet.graph.graph import Replacement
from rillet.ops.reductions import working_dtype
from rillet.ops.views import broadcast_positions, broadcast_shape

Slope: TypeAlias = "Wire | float"
"""A partial derivative. A bool wire passes the gradient on where it is true."""
Derivative: TypeAlias = Callable[..., Sequence[Slope]]
DTypeRule: TypeAlias = DTypeLike | Callable[[DType], DTypeLike]
"""A dtype, or a function from the operands' dtype to one."""


@dataclass(frozen=True, eq=False)
class MiniOp:
    """A pointwise function. Code generation knows the primitives by name; any other brings a `formula`."""

    name: str
    numpy: Callable[..., Any]
    cost: Cost
    kinds: str = "fiu"
    """The operand kinds accepted: float, signed, unsigned, bool."""
    signature: Literal["same", "predicate", "select", "cast"] = "same"
    on_sizes: Callable[..., Dim | None] | None = None
    formula: Callable[..., Wire] | None = None
    exact: bool = True
    derivative: Derivative | None = None
    """From the result and the operands to a slope for each operand. Without it, `formula` is differentiated."""
    has_poles: bool = False
    """Whether finite operands can have a slope that is not finite."""
    operating_dtype: DTypeRule | None = None
    """What the operands are converted to, for `numpy` and `formula`."""
    result_dtype: DTypeRule | None = None
    """By default, the operating dtype."""
    prefix: str = ""
    """Stands before the name of its nodes."""
    declutter: Callable[[Node[Elementwise]], Replacement] | None = None
    integer_form: Callable[..., Any] | None = None
    """From the operands, one of them as integers on a scale, to the result in that form. See `transforms/integers`."""

    def operates_in(self, operand: DType) -> DType:
        return operand if self.operating_dtype is None else _chosen(self.operating_dtype, operand)

    def gives(self, operand: DType) -> DType:
        if self.result_dtype is not None:
            return _chosen(self.result_dtype, operand)
        return BOOL if self.signature == "predicate" else self.operates_in(operand)

    def __call__(self, *operands: Wire | float) -> Wire:
        """As with a NumPy ufunc, the operands decide: a wire among them adds a node, and numbers give a float32."""
        for operand in operands:
            if isinstance(operand, Wire):
                return operand._pointwise(self, *operands)
        return cast(Wire, Elementwise(self).eval([np.asarray(x, F32) for x in operands])[0])

    def __repr__(self) -> str:
        return self.name


def _chosen(rule: Any, operand: DType) -> DType:
    dtype: DType = np.dtype(rule(operand) if callable(rule) and not isinstance(rule, type) else rule)
    return dtype


@dataclass(frozen=True)
class Elementwise(Op):
    """Operands have one rank and broadcast. `to` is the result dtype of a cast."""

    function: MiniOp
    to: DType | None = field(default=None)

    families = ("elementwise",)

    @property
    def name(self) -> str:
        return self.function.prefix + self.function.name

    @property
    def info(self) -> str:
        return "" if self.to is None else f"to={self.to}"

    @property
    def validation(self) -> Validation:
        return Validation.EXACT if self.function.exact else Validation.ROUNDING

    def _result_dtype(self, operand: DType) -> DType:
        return self.function.gives(operand) if self.to is None else self.to

    def facts(self, inputs: Sequence[Fact]) -> Sequence[Fact]:
        function, dtype = self.function, inputs[-1].dtype
        conditions = int(function.signature == "select")
        expected = [BOOL] * conditions + [dtype] * (len(inputs) - conditions)
        accepted = (
            function.signature in ("select", "cast") or ("f" if is_float(dtype) else dtype.kind) in function.kinds
        )
        if not accepted or [fact.dtype for fact in inputs] != expected:
            raise scope.refuse(f"{function.name} cannot take {' and '.join(str(fact.dtype) for fact in inputs)}")
        return [Fact(self._result_dtype(dtype), broadcast_shape([fact.shape for fact in inputs]))]

    def eval(self, inputs: Sequence[Array]) -> Sequence[Array]:
        dtype = self._result_dtype(inputs[-1].dtype)
        if self.function.signature == "cast":
            return [self.function.numpy(inputs[0], dtype)]
        if self.function.operating_dtype is not None:
            inputs = [_convert(x, self.function.operates_in(x.dtype)) for x in inputs]
        return [np.asarray(self.function.numpy(*(np.asarray(x, working_dtype(x.dtype)) for x in inputs)), dtype)]

    def eval_sizes(self, inputs: Sequence[Array]) -> Sequence[Array] | None:
        on_sizes = _is_nonzero if self.to is not None and self.to == BOOL else self.function.on_sizes
        if on_sizes is None:
            return None
        return _on_each(on_sizes, inputs)

    def axes(self, inputs: Sequence[Fact]) -> Axes:
        return [broadcast_positions(inputs, self.facts(inputs)[0].shape)]

    def cost(self, inputs: Sequence[Fact]) -> Cost:
        (result,) = self.facts(inputs)
        return self.function.cost * result.size + Cost.moving(*inputs, result)

    def declutter(self, node: Node[Elementwise]) -> Replacement:
        return self.function.declutter(node) if self.function.declutter else None


def eval_flags(op: Elementwise, inputs: Sequence[Array]) -> Sequence[Array] | None:
    """`eval_sizes` for a bool result. Logic is then arithmetic on 0 and 1."""
    logic = _LOGIC.get(op.function) if scope.simplifies() else None
    return _on_each(logic, inputs) if logic else op.eval_sizes(inputs)


def _on_each(rule: Callable[..., Dim | None], inputs: Sequence[Array]) -> Sequence[Array] | None:
    result = np.asarray(np.frompyfunc(rule, len(inputs), 1)(*inputs), object)
    if any(dim is None for dim in result.flat):
        return None
    return [np.asarray(np.frompyfunc(scope.plain, 1, 1)(result), object)]


def _is_less(a: Dim, b: Dim) -> Dim:
    return 0 if scope.proves(a, at_least=b) else scope.smaller(scope.larger(b - a, 0), 1)


def _is_nonzero(a: Dim) -> Dim:
    return _is_less(a, 0) + _is_less(0, a)


def _divide_sizes(a: Dim, b: Dim) -> Dim | None:
    if not scope.proves(b, at_least=int(isinstance(b, int))):
        return None
    if (exact := dims.divide_exactly(a, b)) is not None:
        return exact
    quotient = scope.plain(scope.larger(a, 0) // b - scope.larger(-a, 0) // b)
    if scope.simplifies() and quotient != a // b:
        _prefer_floor(a, quotient, scope.plain(scope.larger(a, 0) // b))
    return quotient


def _prefer_floor(dividend: Dim, quotient: Dim, clamped: Dim) -> None:
    """Exporters write Div for `//` where they take the dividend not to be negative, and mend its sign elsewhere.

    So if rounding towards zero ever shows in a size, it is only for inputs that are too short, and a guard is better.
    """
    if not scope.may_assume(dividend) or periodic.long_run_extent(dividend)[0] < 0:
        return
    is_only_empty = scope.proves(dividend, at_least=-1)  # as in `(n - 1) // stride + 1`
    harmless = set(dims.atoms_in(dividend if is_only_empty else clamped))
    for atom in set(dims.atoms_in(quotient)) - harmless:
        if any(isinstance(inner, dims.Ramp) for inner in dims.atoms_in(dims.from_atom(atom))):
            guard = Guard(dividend, 0, False, scope.current_origin(), "the input is too short")
            scope.current_scope().preferences[atom] = guard


def _remainder_sizes(a: Dim, b: Dim) -> Dim | None:
    quotient = _divide_sizes(a, b) if scope.simplifies() and scope.proves(b, at_least=1) else None
    return None if quotient is None else a - quotient * b


def _modulo_sizes(a: Dim, b: Dim) -> Dim | None:
    return a % b if scope.proves(b, at_least=1) else None


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _convert(x: Array, dtype: DType) -> Array:
    """Floats saturate on the way to integers, and NaN becomes 0, so that every processor agrees."""
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    wide, limits = np.nan_to_num(x.astype(F64), posinf=np.inf, neginf=-np.inf), np.iinfo(dtype)
    over = wide >= float(limits.max)
    return np.where(over, dtype.type(limits.max), np.where(over, 0, np.maximum(wide, limits.min)).astype(dtype))


def _erf(x: Array) -> Any:
    return np.frompyfunc(math.erf, 1, 1)(x)


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _share(a: Wire, b: Wire) -> Wire:
    """How much of the larger of the two is `a`. A tie is split evenly, as central differences split it."""
    return WHERE(a.equal(b), 0.5, (a > b).astype(a.dtype))


def _power_slopes(y: Wire, base: Wire, exponent: Wire) -> Sequence[Slope]:
    """`x**0` is flat even at 0, and so is `0**x`."""
    return exponent * base ** WHERE(exponent.equal(0), 1, exponent - 1), y * LOG(WHERE(base.equal(0), 1, base))


def _flat(y: Wire, x: Wire) -> Sequence[Slope]:
    return [0]


def _transcendental(
    name: str, numpy: Callable[..., Any], terms: int, derivative: Derivative, divides: int = 0, **traits: Any
) -> MiniOp:
    cost = Cost(adds=terms, muls=terms, compares=2, divides=divides)
    return MiniOp(name, numpy, cost, exact=False, derivative=derivative, **{"kinds": "f", **traits})


_ADD, _MUL, _COMPARE, _DIVIDE = Cost(adds=1), Cost(muls=1), Cost(compares=1), Cost(divides=1)

ADD = MiniOp("add", np.add, _ADD, on_sizes=lambda a, b: a + b, derivative=lambda y, a, b: [1, 1])
SUB = MiniOp("sub", np.subtract, _ADD, on_sizes=lambda a, b: a - b, derivative=lambda y, a, b: [1, -1])
MUL = MiniOp("mul", np.multiply, _MUL, on_sizes=lambda a, b: a * b, derivative=lambda y, a, b: [b, a])
DIV = MiniOp(
    "div", _divide, _DIVIDE, on_sizes=_divide_sizes, derivative=lambda y, a, b: [1 / b, y * (-1 / b)], has_poles=True
)
"""Integers round towards zero. Like both remainders, an integer division by zero gives 0."""
MOD = MiniOp("mod", np.mod, _DIVIDE, "iu", on_sizes=_modulo_sizes)
"""Has the sign of the divisor."""
FMOD = MiniOp(
    "fmod",
    np.fmod,
    _DIVIDE,
    on_sizes=_remainder_sizes,
    derivative=lambda y, a, b: [1, ROUND((y - a) / b)],
    has_poles=True,
)
"""Has the sign of the dividend."""
NEG = MiniOp("neg", np.negative, _ADD, on_sizes=lambda a: -a, derivative=lambda y, x: [-1])
ABS = MiniOp(
    "abs", np.abs, _COMPARE, on_sizes=lambda a: scope.larger(a, -a), derivative=lambda y, x: [_share(x, -x) * 2 - 1]
)
MAX = MiniOp(
    "max", np.maximum, _COMPARE, "fiub", on_sizes=scope.larger, derivative=lambda y, a, b: [_share(a, b), _share(b, a)]
)
MIN = MiniOp(
    "min", np.minimum, _COMPARE, "fiub", on_sizes=scope.smaller, derivative=lambda y, a, b: [_share(b, a), _share(a, b)]
)
FLOOR = MiniOp("floor", np.floor, _ADD, "f", derivative=_flat)
CEIL = MiniOp("ceil", np.ceil, _ADD, "f", derivative=_flat)
ROUND: MiniOp = MiniOp("round", np.rint, _ADD, "f", derivative=_flat)
SQRT = MiniOp("sqrt", np.sqrt, _DIVIDE, "f", derivative=lambda y, x: [0.5 / y], has_poles=True)

EQUAL = MiniOp("equal", np.equal, _COMPARE, "fiub", "predicate", lambda a, b: 1 - _is_nonzero(a - b))
LESS = MiniOp("less", np.less, _COMPARE, "fiu", "predicate", _is_less)
LESS_EQUAL = MiniOp("less_equal", np.less_equal, _COMPARE, "fiu", "predicate", lambda a, b: 1 - _is_less(b, a))
WHERE = MiniOp(
    "where",
    np.where,
    _COMPARE,
    signature="select",
    on_sizes=lambda c, a, b: b + c * (a - b),
    derivative=lambda y, c, a, b: [0, c, ~c],
)
CAST = MiniOp("cast", _convert, _ADD, signature="cast", on_sizes=lambda a: a, derivative=lambda y, x: [1])

AND = MiniOp("and", np.bitwise_and, _ADD, "iub")
OR = MiniOp("or", np.bitwise_or, _ADD, "iub")
XOR = MiniOp("xor", np.bitwise_xor, _ADD, "iub")
NOT = MiniOp("not", np.invert, _ADD, "iub")
_LOGIC: dict[MiniOp, Callable[..., Dim]] = {
    AND: scope.smaller,
    OR: scope.larger,
    XOR: lambda a, b: scope.larger(a - b, b - a),
    NOT: lambda a: 1 - a,
}
SHIFT_LEFT = MiniOp("shift_left", np.left_shift, _ADD, "iu")
SHIFT_RIGHT = MiniOp("shift_right", np.right_shift, _ADD, "iu")

EXP = _transcendental("exp", np.exp, 7, lambda y, x: [y], has_poles=True)
LOG = _transcendental("log", np.log, 12, lambda y, x: [1 / x], has_poles=True)
TANH = _transcendental("tanh", np.tanh, 8, lambda y, x: [(1 - y) * (1 + y)], divides=1)
SIGMOID = _transcendental("sigmoid", _sigmoid, 7, lambda y, x: [y * (1 - y)], divides=1)
ERF = _transcendental("erf", _erf, 9, lambda y, x: [EXP(-(x * x)) * (2 / math.sqrt(math.pi))], divides=1)
SIN: MiniOp = _transcendental("sin", np.sin, 12, lambda y, x: [COS(x)])
COS: MiniOp = _transcendental("cos", np.cos, 12, lambda y, x: [-SIN(x)])
POW = _transcendental("pow", _power, 22, _power_slopes, kinds="fiu", has_poles=True)

BUILT_IN = {x.name: x for x in list(globals().values()) if isinstance(x, MiniOp)}
"""The mini-ops above, by name."""
