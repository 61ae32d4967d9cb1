"""Sums, maxima and minima over a range of one coordinate, in closed form."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rillet.graph import Dim, DType, Expr, dims
from rillet.graph.dims import Floor, Symbol
from rillet.graph.facts import I64, is_float
from rillet.ops import elementwise as mini
from rillet.ops.elementwise import Elementwise
from rillet.ops.positions.arithmetic import Trust, Value, applied
from rillet.ops.positions.reals import Real
from rillet.ops.positions.regions import Region, linear_in
from rillet.ops.positions.trees import Select, Tree, bind, bind_all, larger, leaves, select, smaller
from rillet.ops.reductions import Combiner, identity_of


@dataclass(frozen=True)
class Fold:
    combiner: Combiner
    dtype: DType
    trust: Trust

    def of_all(self, terms: Iterable[Tree[Value]], region: Region) -> Tree[Value]:
        """A sum of floats is known only if it does not round, since its order is not."""
        result: Tree[Value] = None
        for number, term in enumerate(terms):
            rounds = self.combiner == "add" and any(isinstance(x, float) and not Real.of(x) for x in leaves(term))
            result = self._applied(self.combiner, [result, term], region) if number else term
            if result is None or rounds:
                return None
        return result

    def over(self, tree: Tree[Value], name: str, start: Dim, end: Dim, region: Region) -> Tree[Value]:
        """The elements at which the coordinate `name` is from `start` up to `end`, which is not before it."""
        if not isinstance(tree, Select):
            nothing = identity_of(self.combiner, self.dtype)
            return select(
                region,
                end - start - (self.combiner != "add"),
                lambda r: self._of_one_piece(tree, name, start, end, r),
                lambda _: float(nothing) if is_float(self.dtype) else int(nothing),
            )

        def branch(taken: Tree[Value], low: Dim, high: Dim) -> Callable[[Region], Tree[Value]]:
            return lambda part: self.over(taken, name, low, high, part)

        if name not in dims.symbols_of(tree.condition):
            return select(region, tree.condition, branch(tree.then, start, end), branch(tree.otherwise, start, end))
        if (found := _threshold(tree.condition, name)) is None:
            return None
        cut, holds_from_cut = found
        before, after = (tree.otherwise, tree.then) if holds_from_cut else (tree.then, tree.otherwise)
        clamped = bind(larger(region, cut, start), region, lambda x, r: smaller(r, x, end))
        return bind(
            clamped, region, lambda x, r: self.of_all([branch(before, start, x)(r), branch(after, x, end)(r)], r)
        )

    def _of_one_piece(self, value: Value, name: str, start: Dim, end: Dim, region: Region) -> Tree[Value]:
        line = linear_in(value.numerator if isinstance(value, Real) else value if isinstance(value, Expr) else 0, name)
        if line is None or self.combiner == "mul":
            return None
        step, rest = line
        if self.combiner == "add":
            count = applied(Elementwise(mini.CAST, self.dtype), [end - start], I64, region, self.trust)
            is_countable = not step and (not isinstance(value, float) or Real.of(value))  # or else the sum rounds
            return self._applied("mul", [value, count], region) if is_countable else None
        if not step:
            return value
        extreme = end - 1 if (step > 0) == (self.combiner == "max") else start
        return rest + step * extreme if isinstance(value, Expr) else None

    def _applied(self, name: str, operands: list[Tree[Value]], region: Region) -> Tree[Value]:
        op = Elementwise(mini.BUILT_IN[name])
        return bind_all(operands, region, lambda x, r: None if None in x else applied(op, x, self.dtype, r, self.trust))


def _threshold(condition: Dim, name: str) -> tuple[Dim, bool] | None:
    """The value of a coordinate from which on the condition holds (True), or no longer holds (False)."""
    terms = [(monomial, factor) for monomial, factor in dims.terms_of(condition) if monomial]
    moving = [(m, factor) for m, factor in terms if name in dims.symbols_of(*map(dims.from_atom, m))]
    if len(moving) != 1 or len(moving[0][0]) != 1:
        return None
    (atom,), factor = moving[0]
    if factor < 0:
        opposite = _threshold(-1 - condition, name)
        return opposite and (opposite[0], not opposite[1])
    least = -((condition - dims.from_atom(atom) * factor) // factor)
    match atom:
        case Symbol():
            return least, True
        case Floor(dividend, int() as divisor):
            return _threshold(dividend - least * divisor, name)
    return None
