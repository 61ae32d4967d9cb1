"""The loops of a kernel with `Carried` terms, which stay in registers from step to step."""

from __future__ import annotations

from collections.abc import Sequence

from rillet.codegen.cpu.cells import Cell, Known
from rillet.codegen.cpu.tiles import TiledLoops
from rillet.codegen.ir.kernel import Store


class RecurrentLoops(TiledLoops):
    def _pass(
        self, number: int, reductions: list[int], stores: list[Store], tile: Sequence[Cell], known: Known
    ) -> None:
        k, kernel, cells = self.k, self.kernel, self.cells
        self._hoist(kernel.needed_in([], stores), tile, known)
        states = [
            (cells.key(i, cell), term, cell, k.variable(cells.value(term.first, cell, known), lanes=cell.lanes))
            for i, term in kernel.carried.items()
            for cell in tile
        ]
        with k.loop(self._size(kernel.parallel)) as cells.counters[kernel.parallel]:
            inner = known | {key: state.get() for key, _, _, state in states}
            for cell in tile:
                for store in stores:
                    cells.store(store, cell, inner)
            for _, term, cell, state in states:
                state.set(cells.value(term.following, cell, inner))
        known.update({key: state.get() for key, _, _, state in states})
