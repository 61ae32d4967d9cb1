"""Piecewise functions as selection trees, which are kept free of branches that their region rules out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from rillet.graph import Dim, Expr, Shape, dims, scope
from rillet.ops.positions.regions import Region

Leaf = TypeVar("Leaf")
Other = TypeVar("Other")
Leaf_co = TypeVar("Leaf_co", covariant=True)

_PAST_ANY_SIZE = 1 << 62


@dataclass(frozen=True)
class Select(Generic[Leaf_co]):
    """`then` where the condition is not negative, and `otherwise` elsewhere."""

    condition: Dim
    then: Leaf_co | Select[Leaf_co]
    otherwise: Leaf_co | Select[Leaf_co]


Tree: TypeAlias = Leaf | Select[Leaf]


def select(
    region: Region, condition: Dim, then: Callable[[Region], Tree[Leaf]], otherwise: Callable[[Region], Tree[Leaf]]
) -> Tree[Leaf]:
    """Each branch is made only if it may be taken, and knows the region in which it is."""
    if region.proves(condition):
        return then(region)
    if region.proves(-1 - condition):
        return otherwise(region)
    condition //= math.gcd(*(factor for monomial, factor in dims.terms_of(condition) if monomial))
    inside, outside = region.where(condition), region.where(-1 - condition)
    a, b = then(inside), otherwise(outside)
    if a == b or _is_throughout(a, b, outside):
        return a
    return b if _is_throughout(b, a, inside) else Select(condition, a, b)


def choose(region: Region, condition: Dim, then: Leaf, otherwise: Leaf) -> Tree[Leaf]:
    return select(region, condition, lambda _: then, lambda _: otherwise)


def _is_throughout(leaf: Tree[Leaf], tree: Tree[Leaf], region: Region) -> bool:
    """Whether one dim gives all of a tree's values."""
    return isinstance(leaf, int | Expr) and all(
        isinstance(other, int | Expr) and part.proves_equal(leaf, other) for part, other in pieces(tree, region)
    )


def bind(tree: Tree[Any], region: Region, grow: Callable[[Any, Region], Tree[Other]]) -> Tree[Other]:
    """The tree with `grow(leaf, its region)` in place of each leaf."""
    if not isinstance(tree, Select):
        return grow(tree, region)
    return select(region, tree.condition, lambda r: bind(tree.then, r, grow), lambda r: bind(tree.otherwise, r, grow))


def bind_all(
    trees: Sequence[Tree[Any]], region: Region, grow: Callable[[list[Any], Region], Tree[Other]]
) -> Tree[Other]:
    """`bind` for every combination of leaves that can occur together."""

    def onwards(taken: list[Any], part: Region) -> Tree[Other]:
        if len(taken) == len(trees):
            return grow(taken, part)
        return bind(trees[len(taken)], part, lambda leaf, smaller: onwards([*taken, leaf], smaller))

    return onwards([], region)


def mapped(tree: Tree[Any], change: Callable[[Any], Other]) -> Tree[Other]:
    if not isinstance(tree, Select):
        return change(tree)
    a, b = mapped(tree.then, change), mapped(tree.otherwise, change)
    return a if a == b else Select(tree.condition, a, b)


def pieces(tree: Tree[Any], region: Region) -> Iterator[tuple[Region, Any]]:
    if isinstance(tree, Select):
        yield from pieces(tree.then, region.where(tree.condition))
        yield from pieces(tree.otherwise, region.where(-1 - tree.condition))
    else:
        yield region, tree


def leaves(tree: Tree[Any]) -> list[Any]:
    return [*leaves(tree.then), *leaves(tree.otherwise)] if isinstance(tree, Select) else [tree]


def conditions(tree: Tree[Leaf]) -> list[Dim]:
    return [tree.condition, *conditions(tree.then), *conditions(tree.otherwise)] if isinstance(tree, Select) else []


def larger(region: Region, a: Dim, b: Dim) -> Tree[Dim]:
    """Sizes alone stay one dim, which is what a shape needs."""
    for limit, other in ((a, b), (b, a)):
        if isinstance(limit, int) and abs(limit) >= _PAST_ANY_SIZE and isinstance(other, Expr):
            return limit if limit > 0 else other
    if region.coordinates.isdisjoint(dims.symbols_of(a - b)):
        return region.simplified(scope.larger(a - b, 0)) + b
    return choose(region, a - b, a, b)


def smaller(region: Region, a: Dim, b: Dim) -> Tree[Dim]:
    return mapped(larger(region, -a, -b), lambda dim: -dim)


def quotient(region: Region, dividend: Dim, divisor: Dim) -> Tree[Dim]:
    """Rounded down, by a positive divisor. The division goes where the region shows what it comes to."""
    if divisor == 1:
        return dividend
    if isinstance(divisor, int):
        whole = dims.total(_term(m, factor // divisor) for m, factor in dims.terms_of(dividend) if not factor % divisor)
        low, high = region.bounds(dividend - whole * divisor)
        is_settled = isinstance(low, int) and isinstance(high, int) and low // divisor == high // divisor
        return whole + int(low) // divisor if is_settled else dividend // divisor
    whole = _leading_quotient(dividend, divisor)
    rest = dividend - whole * divisor
    if not (region.proves(rest + divisor) and region.proves(2 * divisor - 1 - rest)):
        return dividend // divisor
    return select(region, rest, lambda r: choose(r, rest - divisor, whole + 1, whole), lambda _: whole - 1)


def unflattened(region: Region, flat: Dim, shape: Shape) -> Tree[Shape]:
    """The position that has this row-major index."""
    if all(size == 1 for size in shape[:-1]):
        return (*[0] * (len(shape) - 1), flat)[: len(shape)]

    def with_last(rows: Dim, part: Region) -> Tree[Shape]:
        return mapped(unflattened(part, rows, shape[:-1]), lambda front: (*front, flat - rows * shape[-1]))

    return bind(quotient(region, flat, shape[-1]), region, with_last)


def _leading_quotient(dividend: Dim, divisor: Expr) -> Dim:
    """A guess at the quotient, by long division."""
    leading, leading_factor = divisor.terms[0]
    for monomial, factor in dims.terms_of(dividend):
        part = dims.divide_exactly(_term(monomial, factor // leading_factor), _term(leading, 1))
        if part:
            return part + _leading_quotient(dividend - part * divisor, divisor)
    return 0


def _term(monomial: dims.Monomial, factor: int) -> Dim:
    return dims.product(map(dims.from_atom, monomial)) * factor
