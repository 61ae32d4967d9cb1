"""Sets of positions, and what holds throughout one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rillet.graph import Dim, Shape, dims, inequalities, scope
from rillet.graph.dims import Atom, Floor, Ramp, Symbol


@dataclass(frozen=True)
class Region:
    """The values of some coordinates, and of the sizes, at which no condition is negative."""

    conditions: frozenset[Dim] = frozenset()
    extents: tuple[tuple[str, Dim], ...] = ()
    """Each coordinate's symbol, with a size that its magnitude stays under."""

    def with_axes(self, shape: Shape) -> tuple[Region, Shape]:
        """With all of a tensor, and the position in it: a coordinate for each axis but those of size 1."""
        region, position = self, []
        for size in shape:
            region, coordinate = region.with_axis(size)
            position.append(coordinate)
        return region, tuple(position)

    def with_axis(self, size: Dim) -> tuple[Region, Dim]:
        """With one more coordinate, from 0 up to `size`."""
        if size == 1:
            return self, 0
        coordinate = dims.symbol(name := f"#p{len(self.extents)}")
        return Region(self.conditions | {size - 1 - coordinate}, (*self.extents, (name, size))), coordinate

    def where(self, *conditions: Dim) -> Region:
        return replace(self, conditions=self.conditions.union(conditions))

    @property
    def coordinates(self) -> frozenset[str]:
        return frozenset(name for name, _ in self.extents)

    @property
    def is_empty(self) -> bool:
        return not inequalities.is_feasible(self.conditions)

    def proves(self, dim: Dim) -> bool:
        """Whether `dim` is never negative here, given the guards so far."""
        if isinstance(dim, int):
            return dim >= 0
        if scope.proves(least := self._at_lowest_corner(dim), at_least=0):
            return True
        if _has_products(dim) and any(map(self._is_plainly, (least, self._at_lowest_corner(dim, keeps_linear=True)))):
            return True
        return inequalities.holds(dim, self._bearing_on(dim))

    def proves_equal(self, a: Dim, b: Dim) -> bool:
        return a == b or (self.proves(a - b) and self.proves(b - a))

    def bounds(self, dim: Dim) -> tuple[float, float]:
        if isinstance(dim, int):
            return dim, dim
        conditions = self._bearing_on(dim)
        return inequalities.least(dim, conditions), inequalities.greatest(dim, conditions)

    def simplified(self, dim: Dim) -> Dim:
        """Without the clamps that are idle here: where an axis has a position, `max(size - 1, 0)` is `size - 1`."""

        def plain(atom: Atom) -> Dim:
            match atom:
                case Floor(dividend, divisor):
                    return self.simplified(dividend) // self.simplified(divisor)
                case Ramp(argument):
                    inner = self.simplified(argument)
                    return inner if self.proves(inner) else 0 if self.proves(-inner) else dims.ramp(inner)
            return dims.from_atom(atom)

        return dims.total(dims.product(map(plain, monomial)) * factor for monomial, factor in dims.terms_of(dim))

    def magnitude(self, dim: Dim) -> Dim | None:
        """A bound on `abs(dim)` that mentions no coordinate. None if a symbol of unknown sign is in the way."""
        extents = dict(self.extents)

        def of_atom(atom: Atom) -> Dim | None:
            match atom:
                case Symbol(name, signed):
                    return extents.get(name, None if signed else dims.from_atom(atom))
                case Floor(dividend, divisor):
                    inner = self.magnitude(dividend)
                    return inner // divisor + 1 if inner is not None and isinstance(divisor, int) else inner
                case Ramp(argument):
                    return self.magnitude(argument)

        bound: Dim = 0
        for monomial, factor in dims.terms_of(dim):
            parts = [part for atom in monomial if (part := of_atom(atom)) is not None]
            if len(parts) < len(monomial):
                return None
            bound += dims.product(parts) * abs(factor)
        return bound

    def _at_lowest_corner(self, dim: Dim, *, keeps_linear: bool = False) -> Dim:
        """With the last position for each coordinate that lowers `dim`, so that the guards on sizes can apply.

        `keeps_linear` spares those with a fixed step, which the conditions may bound more tightly than their axes do.
        """
        for name, size in self.extents:
            found = _affine_in(dim, name)
            if keeps_linear and found and isinstance(found[0], int):
                continue
            if found and size - 1 - dims.symbol(name) in self.conditions:
                step, rest = found
                dim = rest if self._is_plainly(step) else rest + (size - 1) * step if self._is_plainly(-step) else dim
        return dim

    def _is_plainly(self, dim: Dim) -> bool:
        """Whether it is not negative: by the conditions if it is linear, or else as no axis is empty."""
        if isinstance(dim, int):
            return dim >= 0
        if not _has_products(dim):
            return inequalities.holds(dim, self._bearing_on(dim))
        filled = {str(size): size + 1 for name, size in self.extents if size - 1 - dims.symbol(name) in self.conditions}
        return dims.lower_bound(dims.substitute(dim, filled)) >= 0

    def _bearing_on(self, dim: Dim) -> frozenset[Dim]:
        """The conditions that are linked to `dim` by symbols. The others would only slow the proof."""
        symbols, found = dims.symbols_of(dim), frozenset[Dim]()
        while more := [c for c in self.conditions - found if not symbols.isdisjoint(dims.symbols_of(c))]:
            symbols, found = symbols | dims.symbols_of(*more), found.union(more)
        return found


EVERYWHERE = Region()


def _has_products(dim: Dim) -> bool:
    return any(len(monomial) > 1 for monomial, _ in dims.terms_of(dim))


def linear_in(dim: Dim, name: str) -> tuple[int, Dim] | None:
    """`dim` as `step * symbol + rest`, if the symbol appears nowhere else and the step is a number."""
    match _affine_in(dim, name):
        case int(step), rest:
            return step, rest
    return None


def _affine_in(dim: Dim, name: str) -> tuple[Dim, Dim] | None:
    step: Dim = 0
    rest = dim
    for monomial, factor in dims.terms_of(dim):
        others = [atom for atom in monomial if not (isinstance(atom, Symbol) and atom.name == name)]
        if len(others) == len(monomial) - 1:
            step += dims.product(map(dims.from_atom, others)) * factor
            rest -= dims.product(map(dims.from_atom, monomial)) * factor
    return None if name in dims.symbols_of(step, rest) else (step, rest)


def flattened(position: Iterable[Dim], shape: Iterable[Dim]) -> Dim:
    """The row-major index of a position."""
    flat: Dim = 0
    for coordinate, size in zip(position, shape, strict=True):
        flat = flat * size + coordinate
    return flat
