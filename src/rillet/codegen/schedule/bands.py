"""Chains of kernels, run a band of rows at a time so that what passes between them never leaves the cache.

Attention then never holds its whole matrix of scores, nor a convolution before a pool its whole result.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rillet.codegen.ir.buffers import Buffer, Order, Temporary, View
from rillet.codegen.ir.nests import Drafting, KernelBuilder
from rillet.codegen.ir.steps import Repeat, Step, views_of, walk
from rillet.codegen.schedule.choice import CACHE_BUDGET
from rillet.graph import Dim, dims

_LONGEST_CHAIN = 6
_MOST_POOLED = 8
_FEWEST_ROWS = 48  # to pay for reading once more what all rows share


@dataclass(frozen=True, eq=False)
class Pending:
    """A kernel that is yet to be scheduled."""

    draft: KernelBuilder
    order: Order

    @property
    def written(self) -> list[View]:
        return [self.draft.views[store.access] for store in self.draft.stores]

    def views_on(self, buffer: Buffer) -> list[View]:
        return [view for view in self.draft.views if view.buffer is buffer]


class _Cut(NamedTuple):
    """Where bands cut one kernel of a chain."""

    axis: int
    rows: int = 1
    """For each row of the chain's last kernel."""


class Banding:
    def __init__(self, shared: Drafting, counters: Iterator[int], trip: Dim) -> None:
        self._shared, self._guess, self._counters, self._trip = shared, shared.guess, counters, trip

    def finish(self, items: Sequence[Step | Pending], kept: Sequence[View]) -> list[Step]:
        """A chain runs in the turn of its last kernel. `kept` is what something outside these steps also uses."""
        users: dict[Buffer, list[Step | Pending]] = defaultdict(list)
        for item in items:
            views = item.draft.views if isinstance(item, Pending) else [v for s in walk([item]) for v in views_of(s)]
            for buffer in dict.fromkeys(view.buffer for view in views):
                users[buffer].append(item)
        for view in kept:
            users.pop(view.buffer, None)
        chains = {item: [item] for item in items if isinstance(item, Pending)}
        for item in list(chains) if self._shared.uses_bands else ():
            if (reader := self._only_reader(item, users)) and len(chains[reader]) == 1:
                longer = [*chains[item], reader]
                if len(longer) <= _LONGEST_CHAIN and self._has_few_weights(longer) and self._cuts(longer):
                    chains[reader], chains[item] = longer, []
        steps = (self._steps_of(chains[item]) if isinstance(item, Pending) else [item] for item in items)
        return [step for some in steps for step in some]

    def _only_reader(self, writer: Pending, users: dict[Buffer, list[Step | Pending]]) -> Pending | None:
        """Of a result that is too large to stay cached."""
        buffer, *others = (view.buffer for view in writer.written)
        if others or not isinstance(buffer, Temporary) or self._guess(buffer.bytes) <= 2 * CACHE_BUDGET:
            return None
        match users[buffer]:
            case [first, Pending() as reader] if first is writer and len(writer.views_on(buffer)) == 1:
                return reader if all(view.buffer is not buffer for view in reader.written) else None
        return None

    def _cuts(self, chain: Sequence[Pending]) -> list[_Cut] | None:
        """Along the outermost axis of the buffers between the kernels."""
        strides = chain[0].written[0].strides
        cuts = [_Cut(max(range(len(strides)), key=lambda axis: self._guess(strides[axis])))]
        for writer, reader in itertools.pairwise(chain):
            link, own = writer.written[0], cuts[-1].axis
            if not _keeps_apart(link, own) or not (read := _reading(reader, link, own)):
                return None
            cuts = [*(_Cut(axis, rows * read.rows) for axis, rows in cuts), _Cut(read.axis)]
        return cuts if all(_can_cut(kernel.draft, cut.axis) for kernel, cut in zip(chain, cuts, strict=True)) else None

    def _has_few_weights(self, chain: Sequence[Pending]) -> bool:
        """Every band reads all the weights, so they must stay cached too."""
        views = (view for kernel in chain for view in kernel.draft.views if view.is_known)
        return sum(self._guess(_bytes_in(view)) for view in views) <= CACHE_BUDGET

    def _steps_of(self, chain: Sequence[Pending]) -> list[Step]:
        """The longest stretch that has an axis in common runs in bands."""
        for size in range(len(chain), 1, -1):
            for start in range(len(chain) - size + 1):
                if cuts := self._cuts(stretch := chain[start : start + size]):
                    before, after = self._steps_of(chain[:start]), self._steps_of(chain[start + size :])
                    return [*before, self._in_bands(stretch, cuts), *after]
        return [kernel.draft.finish(kernel.order, self._shared, self._trip) for kernel in chain]

    def _in_bands(self, chain: Sequence[Pending], cuts: Sequence[_Cut]) -> Repeat:
        counter, length = f"#band{next(self._counters)}", chain[-1].draft.shape[cuts[-1].axis]
        links = [k.written[0].narrow(cut.axis, 0, cut.rows) for k, cut in zip(chain[:-1], cuts, strict=False)]
        row = max(map(_bytes_in, links), key=self._guess)
        if self._guess(row) > CACHE_BUDGET // (1 if isinstance(row, int) else 4):
            return Repeat(counter, length, self._steps_of(_band(chain, cuts, dims.symbol(counter), 1)))
        lanes = max(self._guess(_run_of(kernel.written[0])) for kernel in chain[:-1])
        fewest = -(-_FEWEST_ROWS * lanes // self._guess(row))
        bands = dims.ceil_divide(length, dims.maximum(dims.floor_divide(CACHE_BUDGET, dims.maximum(row, 1)), fewest))
        count = dims.ceil_divide(length, dims.maximum(bands, 1))
        # The last band steps back to fit, and computes a few rows again.
        band = _band(chain, cuts, dims.minimum(dims.symbol(counter) * count, length - count), count)
        return Repeat(counter, bands, [kernel.draft.finish(kernel.order, self._shared) for kernel in band])


def _reading(reader: Pending, link: View, own: int) -> _Cut | None:
    """The reader's axis that steps along the link's `own`, and how many rows each step has to itself."""
    views = reader.views_on(link.buffer)
    for (axis, size), rows in itertools.product(enumerate(reader.draft.shape), range(1, _MOST_POOLED + 1)):
        steps_so = all(view.strides[axis] == rows * link.strides[own] for view in views)
        if steps_so and size == link.shape[own] // rows and all(_keeps_apart(view, axis) for view in views):
            return _Cut(axis, rows)
    return None


def _keeps_apart(view: View, axis: int) -> bool:
    """Whether each position along the axis has a stretch of the buffer to itself."""
    is_forwards = all(dims.lower_bound(stride) >= 0 for stride in view.strides)
    return is_forwards and dims.lower_bound(view.strides[axis] - _end_of(view.narrow(axis, 0, 1))) >= 0


def _can_cut(draft: KernelBuilder, axis: int) -> bool:
    """Weights are packed whole, and a scatter must not be repeated."""
    cuts_weights = any(view.is_known and view.strides[axis] != 0 for view in draft.views)
    return axis not in draft.reduced and not cuts_weights and not any(store.subscript for store in draft.stores)


def _end_of(view: View) -> Dim:
    return view.offset + 1 + dims.total((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))


def _bytes_in(view: View) -> Dim:
    sizes = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
    return dims.product(sizes) * view.dtype.itemsize


def _run_of(view: View) -> Dim:
    """The bytes along its innermost axis."""
    sizes = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride == 1)
    return next(sizes, 1) * view.dtype.itemsize


def _band(chain: Sequence[Pending], cuts: Sequence[_Cut], start: Dim, count: Dim) -> Sequence[Pending]:
    """Every band uses the first rows of the buffers between the kernels."""
    links = {kernel.written[0].buffer for kernel in chain[:-1]}

    def part(kernel: Pending, cut: _Cut) -> Pending:
        axis, first, rows = cut.axis, start * cut.rows, count * cut.rows
        views = [
            view if view.strides[axis] == 0 else view.narrow(axis, 0 if view.buffer in links else first, rows)
            for view in kernel.draft.views
        ]
        return replace(kernel, draft=kernel.draft.over(views, axis, rows))

    return _shrunk(list(map(part, chain, cuts)))


def _shrunk(chain: Sequence[Pending]) -> Sequence[Pending]:
    """With buffers between the kernels that are no larger than what is written."""
    links = (kernel.written[0] for kernel in chain[:-1])
    smaller = {link.buffer: Temporary(dims.ramp(_end_of(link)) * link.dtype.itemsize) for link in links}
    for draft in (kernel.draft for kernel in chain):
        draft.views = [replace(view, buffer=smaller.get(view.buffer, view.buffer)) for view in draft.views]
    return chain
