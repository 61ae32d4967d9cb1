"""The kernel that takes rows down decision trees.

A row goes down a group of trees at once. Their steps do not depend on each other and take no jump, so the processor
overlaps them, where one tree alone would wait for each load and mispredict every other branch.
"""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from rillet.codegen.cpu import primitives
from rillet.codegen.cpu.cells import Cell, Cells
from rillet.codegen.cpu.tiles import Share
from rillet.codegen.ir.kernel import Descent, Load
from rillet.codegen.llvm.builder import Index, Value, Variable
from rillet.graph import I64
from rillet.ops import identity_of, known

_BLOCK_ROWS = 2048  # pass through a group while its nodes are cached
_SHALLOW = 8  # levels, up to which looking for an early end costs more than it saves


class ForestLoops:
    """Emits a kernel whose one store combines the values of the leaves that a `Descent` finds."""

    def __init__(self, cells: Cells, descent: Descent) -> None:
        self.k, self.cells, self.descent, kernel = cells.k, cells, descent, cells.kernel
        loads = [term for i in descent.operands if isinstance(term := kernel.terms[i], Load)]
        self.keys, self.nodes, self.groups, self.values = (load.access for load in loads)
        (self.store,), self.origin = kernel.stores, Cell((0,) * len(kernel.sizes))
        assert self.store.subscript
        (self.targets,) = known([self.store.subscript.length])
        self.word = kernel.accesses[self.nodes].dtype
        self.unsigned = np.dtype(f"u{self.word.itemsize}")

    def emit(self, share: Share | None) -> None:
        k, cells = self.k, self.cells
        rows, groups = map(cells.size, cells.kernel.sizes)
        start, stop = share.of(rows) if share else (0, rows)
        with k.loop(stop, start, _BLOCK_ROWS) as first:
            end = k.smaller(first + _BLOCK_ROWS, stop)
            with k.loop(end, first) as cells.counters[0]:
                self._clear()
            with k.loop(groups) as cells.counters[1], k.loop(end, first) as cells.counters[0]:
                self._vote(self._descend())

    def _at(self, access: int, position: Index) -> Value:
        return self.k.offset(
            self.cells.address(access, self.origin), position, self.cells.kernel.accesses[access].dtype
        )

    def _group(self, field: int) -> Value:
        return self.k.load(self._at(self.groups, field), self.word)

    def _field(self, node: Value, field: int) -> Value:
        return self.k.load(self.k.offset(self._at(self.nodes, self._index(node)), field, self.word), self.unsigned)

    def _index(self, word: Value) -> Value:
        return word.to(self.unsigned).to(I64)

    def _pieces(self, width: int) -> list[tuple[int, int]]:
        """The starts and lengths of the vectors that cover so many targets."""
        pieces, done = [], 0
        while done < width:
            lanes = min(self.k.target.lanes(self.descent.dtype), 1 << (width - done).bit_length() - 1)
            pieces.append((done, lanes))
            done += lanes
        return pieces

    def _clear(self) -> None:
        assert self.store.combiner
        k, dtype = self.k, self.descent.dtype
        with k.loop(self.targets) as target:
            k.store(self._at(self.store.access, target), k.value(identity_of(self.store.combiner, dtype), dtype))

    def _descend(self) -> list[Value]:
        """The row's leaf in each tree of the group. A leaf leads to itself."""
        k = self.k
        nodes = [k.variable(self._group(1 + 2 * tree).to(self.unsigned)) for tree in range(self.descent.trees)]
        levels = k.variable(self._group(0))
        with k.repeat() as leave_if:
            spans = reduce(operator.and_, map(self._step, nodes))
            levels.set(left := levels.get() - 1)
            leave_if(left <= 0)
            if self.descent.depth > _SHALLOW:
                leave_if(spans.equal(-1))
        return [self._index(self._field(node.get(), Descent.LOW)) for node in nodes]

    def _step(self, node: Variable) -> Value:
        """It gives the span of the node that it leaves."""
        at = node.get()
        key = self.k.load(self._at(self.keys, self._index(self._field(at, Descent.FEATURE))), self.unsigned)
        distance, span = key - self._field(at, Descent.LOW), self._field(at, Descent.SPAN)
        node.set(self._field(at, Descent.NEXT) + (span < distance).to(self.unsigned))
        return span

    def _vote(self, leaves: list[Value]) -> None:
        """In the order of the trees. Where all vote for the same targets, those stay in registers meanwhile."""
        width = self.descent.width
        if width == self.targets:
            self._combine(0, leaves)
        else:
            for tree, leaf in enumerate(leaves):
                self._combine(self._index(self._group(2 + 2 * tree)), [leaf])

    def _combine(self, start: Index, leaves: list[Value]) -> None:
        assert self.store.combiner
        k, dtype, width = self.k, self.descent.dtype, self.descent.width
        for offset, lanes in self._pieces(width):
            place = self._at(self.store.access, start + offset)
            total = k.load(place, dtype, lanes)
            for leaf in leaves:
                value = k.load(self._at(self.values, leaf * width + offset), dtype, lanes)
                total = primitives.apply(self.store.combiner, [total, value])
            k.store(place, total)
