"""Taking float arithmetic on sizes to be exact, at the lengths where it is."""

from __future__ import annotations

from rillet.graph import Guard, dims, scope
from rillet.ops.positions.reals import Real
from rillet.ops.positions.regions import Region

_ROUNDS = (
    "at this length, its float32 arithmetic on sizes may round to another whole number than a stream assumes. "
    "Export it with that size in whole numbers, as (a * T + b - 1) // b for ceil(a * T / b)"
)


class Rounding:
    """Trusts floats to be the ratios that they stand for, and collects the guards under which they are."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.positional: list[Guard] = []
        """Those of the guards that are for floats made of positions. Frames past them may be wrong as they come."""

    def __call__(self, x: Real, region: Region) -> bool:
        for condition in sorted([*x.limits, *x.margins(region)], key=str):
            if dims.upper_bound(condition) < 0:
                return False
            if dims.lower_bound(condition) < 0:
                self.guards.append(Guard(condition, 0, False, scope.current_origin(), _ROUNDS))
                if not region.coordinates.isdisjoint(dims.symbols_of(x.numerator)):
                    self.positional.append(self.guards[-1])
        return True
