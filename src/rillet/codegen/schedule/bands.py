"""Chains of kernels, run a band of rows at a time so that what passes between them never leaves the cache.

Attention then never holds its whole matrix of scores, nor a convolution before a pool its whole result.
Threads share out the bands, and each has its own buffers between the kernels.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rillet.codegen.ir.buffers import Buffer, Temporary, View
from rillet.codegen.ir.nests import LoopNest
from rillet.codegen.ir.steps import LoweredProgram, Repeat, Step, views_of, walk
from rillet.graph import Dim, dims
from rillet.support.memory import ALIGNMENT

BAND = "#band"
"""It starts the counter of every loop over bands."""

_LONGEST_CHAIN = 6
_MOST_POOLED = 8  # rows of one kernel that make a row of the next
_FEWEST_LINES = 32  # a shorter symbolic axis is taken for a batch
_FEWEST_ROWS = 48  # to pay for reading once more what all rows share
_PLENTY = 3  # trips for each thread


def run_in_bands(program: LoweredProgram, threads: int) -> LoweredProgram:
    return program.with_blocks(_Banding(program, threads).block)


class _Cut(NamedTuple):
    """Where bands cut one kernel of a chain."""

    axis: int
    rows: int = 1
    """For each row of the chain's last kernel."""


class _Banding:
    def __init__(self, program: LoweredProgram, threads: int) -> None:
        self._threads = threads
        self._even: set[str] = set()
        """The counters of the loops whose bands are cut to suit the threads."""
        self._hint, self._budget, self._counters = program.hint, program.target.caches.budget, itertools.count()
        self._users: dict[Buffer, list[Step]] = defaultdict(list)
        for step in walk(program.steps):
            for buffer in {view.buffer for view in views_of(step)} - program.pinned:
                self._users[buffer].append(step)

    def block(self, items: list[Step]) -> list[Step]:
        """A chain runs in the turn of its last kernel."""
        chains = {item: [item] for item in items if isinstance(item, LoopNest)}
        for item in list(chains):
            if (reader := self._only_reader(item)) and len(chains.get(reader, ())) == 1:
                longer = [*chains[item], reader]
                if len(longer) <= _LONGEST_CHAIN and self._has_few_weights(longer) and self._cuts(longer):
                    chains[reader], chains[item] = longer, []
        return [step for item in items for step in (self._run(chains[item]) if isinstance(item, LoopNest) else [item])]

    def _run(self, chain: Sequence[LoopNest]) -> list[Step]:
        try:
            return [part for step in self._steps_of(chain) for part in self._shared(step)]
        except dims.FormulaTooLong:  # the size of a band repeats that of its axis several times
            return list(chain)

    def _only_reader(self, writer: LoopNest) -> LoopNest | None:
        """The one kernel that reads this one's result, if that is too large to stay cached."""
        buffer, *others = (view.buffer for view in writer.written)
        if others or not isinstance(buffer, Temporary) or self._hint(buffer.bytes) <= 2 * self._budget:
            return None
        match self._users[buffer]:
            case [first, LoopNest() as reader] if first is writer and len(writer.views_on(buffer)) == 1:
                return reader if all(view.buffer is not buffer for view in reader.written) else None
        return None

    def _cuts(self, chain: Sequence[LoopNest]) -> list[_Cut] | None:
        """Along the outermost axis of the buffers between the kernels."""
        strides = chain[0].written[0].strides
        cuts = [_Cut(max(range(len(strides)), key=lambda axis: self._hint(strides[axis])))]
        for writer, reader in itertools.pairwise(chain):
            link, own = writer.written[0], cuts[-1].axis
            if not _keeps_apart(link, own) or not (read := _reading(reader, link, own)):
                return None
            cuts = [*(_Cut(axis, rows * read.rows) for axis, rows in cuts), _Cut(read.axis)]
        return cuts if all(kernel.can_cut(cut.axis) for kernel, cut in zip(chain, cuts, strict=True)) else None

    def _has_few_weights(self, chain: Sequence[LoopNest]) -> bool:
        """Every band reads all the weights, so they must stay cached too."""
        views = (view for kernel in chain for view in kernel.views if view.is_known)
        return sum(self._hint(_bytes_in(view)) for view in views) <= self._budget

    def _steps_of(self, chain: Sequence[LoopNest], trips: Dim = 1) -> list[Step]:
        """The longest stretch that has an axis in common runs in bands. `trips` are those of the loops around it."""
        for size in range(len(chain), 1, -1):
            for start in range(len(chain) - size + 1):
                if cuts := self._cuts(stretch := chain[start : start + size]):
                    before, after = self._steps_of(chain[:start], trips), self._steps_of(chain[start + size :], trips)
                    return [*before, self._in_bands(stretch, cuts, trips), *after]
        return list(chain)

    def _in_bands(self, chain: Sequence[LoopNest], cuts: Sequence[_Cut], trips: Dim) -> Repeat:
        counter, length = self._new_counter(), chain[-1].shape[cuts[-1].axis]
        links = [k.written[0].narrow(cut.axis, 0, cut.rows) for k, cut in zip(chain[:-1], cuts, strict=False)]
        row = max(map(_bytes_in, links), key=self._hint)
        if self._hint(row) > self._budget // (1 if isinstance(row, int) else 4) and not self._are_lines(length, row):
            return Repeat(counter, length, self._steps_of(_band(chain, cuts, dims.symbol(counter), 1), trips * length))
        lanes = max(self._hint(_run_of(kernel.written[0])) for kernel in chain[:-1])
        fewest = -(-_FEWEST_ROWS * lanes // self._hint(row))
        bands = dims.ceil_divide(length, dims.maximum(dims.floor_divide(self._budget, dims.maximum(row, 1)), fewest))
        count = dims.ceil_divide(length, dims.maximum(bands, 1))
        if self._threads > 1:  # unless the loops around have plenty of trips, the bands are a multiple of the threads
            factor = min(self._threads, -(-_PLENTY * self._threads // max(self._hint(trips), 1)))
            count = dims.ceil_divide(length, dims.maximum(dims.ceil_divide(bands, factor) * factor, 1))
            bands = dims.ceil_divide(length, dims.maximum(count, 1))
            self._even.add(counter)
        # The last band steps back to fit, and computes a few rows again.
        wanted, start, fresh = dims.symbol(counter) * count, f"{counter}_start", f"{counter}_fresh"
        indices = {start: dims.minimum(wanted, length - count)}
        *others, last = _band(chain, cuts, dims.symbol(start), count)
        stores_rows = any(view.strides[axis] != 0 for view in last.written for axis in last.reduced)
        if self._threads > 1 and stores_rows and bands * count != length:
            # It may keep a term in its output between passes, so two threads must not both have a row.
            indices[fresh] = dims.symbol(start) + count - wanted
            last = last.narrow(cuts[-1].axis, count - dims.symbol(fresh), dims.symbol(fresh))
        return Repeat(counter, bands, [replace(kernel, trip=0) for kernel in (*others, last)], indices)

    def _shared(self, step: Step) -> list[Step]:
        """Threads share out as many trips of a loop as divide among them. In the others they share what is inside."""
        if self._threads == 1 or not isinstance(step, Repeat):
            return [step]
        loop, is_even = self._flattened(step)
        rest = 0 if is_even else loop.count % self._threads
        *writers, _ = (inner for inner in walk(loop.body) if isinstance(inner, LoopNest))
        copies = {link: self._for_each_thread(link) for link in (writer.written[0].buffer for writer in writers)}
        together = replace(loop, count=loop.count - rest, body=_moved(loop.body, copies), private=(*copies.values(),))
        counter, body = self._new_counter(), [part for inner in loop.body for part in self._shared(inner)]
        in_turn = Repeat(counter, rest, body, {loop.counter: dims.symbol(counter) + together.count} | loop.indices)
        return [each for each in (together, in_turn) if each.count != 0]

    def _flattened(self, loop: Repeat) -> tuple[Repeat, bool]:
        """One loop in place of a perfect nest, and whether the bands of the innermost are cut to suit the threads."""
        match loop.body:
            case [Repeat() as only]:
                (inner, is_even), counter = self._flattened(only), self._new_counter()
                outer = dims.floor_divide(dims.symbol(counter), dims.maximum(inner.count, 1))
                within = dims.symbol(counter) - dims.symbol(loop.counter) * inner.count
                indices = {loop.counter: outer, **loop.indices, inner.counter: within, **inner.indices}
                return Repeat(counter, loop.count * inner.count, inner.body, indices), is_even
        return loop, loop.counter in self._even

    def _new_counter(self) -> str:
        return f"{BAND}{next(self._counters)}"

    def _for_each_thread(self, link: Buffer) -> Temporary:
        assert isinstance(link, Temporary)
        return Temporary(dims.ceil_divide(link.bytes, ALIGNMENT) * ALIGNMENT * self._threads)

    def _are_lines(self, length: Dim, row: Dim) -> bool:
        """Whether the rows are the lines of an image of any size. Those may be too short to fill tiles one by one."""
        is_linear = max((len(monomial) for monomial, _ in dims.terms_of(row)), default=0) == 1
        return is_linear and not isinstance(length, int) and self._hint(length) >= _FEWEST_LINES


def _reading(reader: LoopNest, link: View, own: int) -> _Cut | None:
    """The reader's axis that steps along the axis `own` of the buffer between them, and how many rows a step takes."""
    views = reader.views_on(link.buffer)
    for (axis, size), rows in itertools.product(enumerate(reader.shape), range(1, _MOST_POOLED + 1)):
        steps_so = all(view.strides[axis] == rows * link.strides[own] for view in views)
        if steps_so and size == link.shape[own] // rows and all(_keeps_apart(view, axis) for view in views):
            return _Cut(axis, rows)
    return None


def _keeps_apart(view: View, axis: int) -> bool:
    """Whether the positions along the axis lie in stretches of the buffer that do not overlap."""
    is_forwards = all(dims.lower_bound(stride) >= 0 for stride in view.strides)
    return is_forwards and dims.lower_bound(view.strides[axis] - view.narrow(axis, 0, 1).end) >= 0


def _bytes_in(view: View) -> Dim:
    sizes = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride != 0)
    return dims.product(sizes) * view.dtype.itemsize


def _run_of(view: View) -> Dim:
    """The bytes along its innermost axis."""
    sizes = (size for size, stride in zip(view.shape, view.strides, strict=True) if stride == 1)
    return next(sizes, 1) * view.dtype.itemsize


def _band(chain: Sequence[LoopNest], cuts: Sequence[_Cut], start: Dim, count: Dim) -> Sequence[LoopNest]:
    """Every band uses the first rows of the buffers between the kernels."""
    links = {kernel.written[0].buffer for kernel in chain[:-1]}

    def part(kernel: LoopNest, cut: _Cut) -> LoopNest:
        return kernel.narrow(cut.axis, start * cut.rows, count * cut.rows, from_first=links)

    return _shrunk(list(map(part, chain, cuts)))


def _shrunk(chain: Sequence[LoopNest]) -> Sequence[LoopNest]:
    """With buffers between the kernels that are no larger than what is written."""
    links = (kernel.written[0] for kernel in chain[:-1])
    smaller = {link.buffer: Temporary(dims.ramp(link.end) * link.dtype.itemsize) for link in links}
    return [_with_buffers(kernel, smaller) for kernel in chain]


def _with_buffers(kernel: LoopNest, places: Mapping[Buffer, Temporary]) -> LoopNest:
    return replace(kernel, views=tuple(replace(v, buffer=places.get(v.buffer, v.buffer)) for v in kernel.views))


def _moved(steps: Sequence[Step], places: Mapping[Buffer, Temporary]) -> list[Step]:
    def move(step: Step) -> Step:
        if isinstance(step, Repeat):
            return replace(step, body=_moved(step.body, places))
        return _with_buffers(step, places) if isinstance(step, LoopNest) else step

    return [*map(move, steps)]
