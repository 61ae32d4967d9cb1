"""The scope of a loop's body, in which the trip's number is a symbol with a known range."""

from __future__ import annotations

from functools import lru_cache

from rillet.graph import I64, Dim, Guard, Scope, dims, scope
from rillet.ops import Wire, full, pad

_LONGEST_SEARCH = 1 << 10


class Trips(Scope):
    """Proves what holds in each of `count` trips. So in `for t in range(T)`, the slice `x[t:t+1]` has one row.

    A slice that only the last trip cuts short, as `x[3*i:3*i+3]` may be, has `3 - overshoot` rows. The overshoot is
    a symbol of its own, which keeps the clip's length out of the body.
    """

    def __init__(self, count: Dim) -> None:
        super().__init__(nested=True)
        self.count, self.name = count, self.fresh_name()
        self.number = dims.symbol(self.name)
        self.overshoots: dict[Dim, str] = {}
        """The symbol for the positive part of each of these dims."""
        self.limits: dict[str, int] = {}
        """The most that each of those symbols can be."""
        self._shift = {name: dims.symbol(name) + least for name, least in least_sizes(count).items()}
        self.note_non_negative(count - 1 - self.number)

    @property
    def own_symbols(self) -> set[str]:
        return {self.name, *self.overshoots.values()}

    def at(self, dim: Dim, trip: Dim) -> Dim:
        return dims.substitute(dim, {self.name: trip})

    def whole(self, dim: Dim) -> Dim:
        """`dim` in a trip that is not cut short."""
        return dims.substitute(dim, dict.fromkeys(self.overshoots.values(), 0))

    def in_last_trip(self, dim: Dim) -> Dim:
        overshoots = {name: self._last_overshoot(excess) for excess, name in self.overshoots.items()}
        return dims.substitute(dim, {self.name: self.count - 1, **overshoots})

    def stride(self, dim: Dim) -> int | None:
        """What each trip adds to `dim`, if that is one number."""
        first = self.at(self.whole(dim), 0)
        stride = self.at(dim, 1) - first
        return stride if isinstance(stride, int) and dim == first + stride * self.number else None

    def least(self, dim: Dim) -> Dim | None:
        """The smallest value that `dim` has in any trip, if it moves steadily."""
        stride = self.stride(dim)
        return None if stride is None else self.at(dim, 0 if stride >= 0 else self.count - 1)

    def proves_non_negative(self, dim: Dim) -> bool:
        if (least := self.least(dim)) is not None and least != dim:
            return scope.proves(least, at_least=0)
        return dims.lower_bound(dims.substitute(dim, self._shift)) >= 0 or super().proves_non_negative(dim)

    def ramp(self, dim: Dim) -> Dim:
        if not (stride := self.stride(dim)):
            return super().ramp(dim)
        excess = scope.plain(self.at(dim if stride > 0 else -dim, 0)) + abs(stride) * self.number
        most = dims.upper_bound(dims.substitute(self.at(excess, self.count - 1), self._shift))
        if not 0 < most < abs(stride):
            return dims.ramp(dim)
        if excess not in self.overshoots:
            self.overshoots[excess] = name = self.fresh_name()
            self.limits[name] = int(most)
        overshoot = dims.minimum(dims.symbol(self.overshoots[excess]), int(most))
        self.note_non_negative(overshoot - excess)
        return overshoot if stride > 0 else overshoot + dim

    def overshoot_of_each(self, excess: Dim) -> Wire:
        """For all trips, as a count of padding, which a stream can take without knowing the clip's length."""
        stride = self.stride(excess)
        assert stride
        missing = scope.smaller(self._last_overshoot(excess), stride * self.count)
        is_padding = pad(full([stride * self.count - missing], 0, I64), 0, 0, missing, value=1)
        return is_padding.reshape([self.count, stride]).sum(1)

    def _last_overshoot(self, excess: Dim) -> Dim:
        return scope.larger(self.at(excess, self.count - 1), 0)

    def require_in_each(self, guard: Guard) -> bool:
        """Check a guard of the body once, in the current scope. Says whether that could be done."""
        slack = guard.left - guard.right
        if (least := self.least(slack)) is None or (guard.exact and least != slack):
            return False
        ran = 1 if scope.may_assume(self.count) else scope.smaller(self.count, 1)  # a loop of no trips needs nothing
        trip = 0 if least == self.at(slack, 0) else self.count - 1
        left, right = (self.at(side, trip) * ran for side in (guard.left, guard.right))
        if guard.exact or not scope.proves(left, at_least=right):
            scope.current_scope().add_guard(Guard(left, right, guard.exact, guard.origin, guard.reason))
        return True


@lru_cache(maxsize=1 << 8)
def least_sizes(count: Dim) -> dict[str, int]:
    """If `count` has one symbol, a value that it must reach for `count` to be positive."""
    match list(dims.symbols_of(count)):
        case [name] if dims.substitute(count, {name: dims.symbol(name)}) == count:  # it is not signed
            enough = (size for size in range(_LONGEST_SEARCH) if dims.value_of(count, {name: size}) > 0)
            return {name: next(enough, _LONGEST_SEARCH)}
    return {}


def settled(x: Wire, count: Dim) -> Wire:
    """With a number for each size that is one whenever the loop runs, as that of `x[:1]` is."""
    for axis, size in enumerate(x.shape):
        if not isinstance(size, int) and scope.may_assume(size) and isinstance(most := dims.upper_bound(size), int):
            with Trips(count):
                is_reached = scope.proves(size, at_least=most)
            if is_reached:
                scope.require(size, at_least=most, reason="the axis is too short for the loop to start")
                x = x.narrow(axis, 0, most)
    return x
