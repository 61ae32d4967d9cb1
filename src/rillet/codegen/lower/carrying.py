"""Where a loop keeps what it carries from trip to trip."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rillet.codegen.ir.buffers import Growing, Temporary, View
from rillet.codegen.ir.steps import Bind, Reserve, Step
from rillet.codegen.lower.overwriting import Overwriting
from rillet.graph import Fact, dims
from rillet.ops import Wire


class Home:
    """The memory of one carried value. `old` is that value as the body takes it, and `new` as the body gives it.

    An axis whose size changes lies outermost, so that appending along it moves nothing. A trip that only appends or
    replaces rows does so in place. Any other result is computed `aside`, and copied here when the trip ends.
    """

    def __init__(self, old: Wire, new: Wire, varying: Collection[str], overwriting: Overwriting) -> None:
        changes = [not dims.symbols_of(size).isdisjoint(varying) for size in old.shape]
        self._order = tuple(sorted(range(old.rank), key=lambda axis: not changes[axis]))
        self._changes = changes
        self._buffer = Growing() if any(changes) else Temporary(old.size * old.dtype.itemsize)
        self._fact = old.fact
        self.before, self.after = self.view(old.fact), self.view(new.fact)
        places = overwriting.places(old, new, self.before, self.after) if new.fact == self.after.fact else None
        self.places = places or {}
        self.aside = View.temporary(self.after.fact, self._order) if places is None else None

    def view(self, fact: Fact) -> View:
        """For the value at the sizes of `fact`."""
        sizes = zip(self._changes, fact.shape, self._fact.shape, strict=True)
        shape = tuple(given if changes else own for changes, given, own in sizes)
        return View.dense(self._buffer, Fact(fact.dtype, shape), self._order)

    def room_for(self, *views: View) -> list[Reserve]:
        if not isinstance(self._buffer, Growing):
            return []
        sizes = dict.fromkeys(view.fact.size * view.dtype.itemsize for view in views)
        return [Reserve(self._buffer, size) for size in sizes]


def with_room(body: Sequence[Step], wanted: Sequence[Reserve]) -> list[Step]:
    """Room is made as soon as its size is known and checked, since kernels write their pieces straight into it."""
    steps = list(body)
    is_checked = bool(steps) and isinstance(steps[0], Bind) and not steps[0].symbols
    for room in wanted:
        symbols = dims.symbols_of(room.bytes)
        binds = (i for i, step in enumerate(steps, 1) if isinstance(step, Bind) and symbols.intersection(step.symbols))
        steps.insert(max(binds, default=int(is_checked)), room)
    return steps
