"""The values that symbolic sizes are likely to have."""

from __future__ import annotations

from collections.abc import Iterable

from rillet.graph import Dim, Expr, Graph, dims

_LIKELY_LENGTH, _LONGEST_GUESS = 256, 1 << 18
_SHORTEST_CLIP, _SHORTEST_SIDE = 32, 8
HEAVY_BYTES = 16 << 20  # of weights


class SizeHints:
    """Call it on a dim to get a likely value. Hints steer tiling and layout, and never affect a result."""

    def __init__(self, graph: Graph, stated: Iterable[tuple[str, int]] = ()) -> None:
        """Symbols that are not `stated` are guessed."""
        inner = dims.symbols_of(*(dim for wire in graph.inputs for dim in wire.shape[1:]))
        batches = dims.symbols_of(*(wire.shape[0] for wire in graph.inputs if wire.rank > 1)) - inner
        sizes = {dim for node in graph.nodes for wire in node.outputs for dim in wire.shape if isinstance(dim, Expr)}
        shortest = _SHORTEST_CLIP if len(inner) == 1 else _SHORTEST_SIDE
        self._likely = {name: _length_for(name, sizes, shortest) for name in inner} | dict.fromkeys(batches, 1)
        self._likely |= {name: max(value, 1) for name, value in stated}
        self._hints: dict[Dim, int] = {}
        values = (wire.value for node in graph.walk() for wire in node.outputs)
        self.is_heavy = sum(value.nbytes for value in values if value is not None) > HEAVY_BYTES
        """Whether the weights are so many that their layout should not follow the sizes, and one copy serve for all."""

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self._hints:
            values = {name: self._likely.get(name, _LIKELY_LENGTH) for name in dim.symbols}
            self._hints[dim] = dims.value_of(dim, values) or 1
        return self._hints[dim]


def _length_for(name: str, sizes: Iterable[Expr], shortest: int) -> int:
    """A network that shrinks an axis a lot, as from samples to frames, is meant for long inputs."""
    length = _LIKELY_LENGTH
    for size in (size for size in sizes if size.symbols == {name}):
        half, whole = (dims.value_of(size, {name: at}) for at in (_LONGEST_GUESS // 2, _LONGEST_GUESS))
        if whole > max(half, shortest):
            while dims.value_of(size, {name: length}) < shortest - 1:
                length *= 2
    return length
