"""A schedule: how a kernel walks its loop space."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The results are computed a tile at a time, and a tile's accumulators stay in registers.

    For `c[m, n] = sum(a[m, k] * b[k, n])`, `Schedule(vector_axis=1, lanes=16, vectors=4, row_axis=0, rows=6)` is a
    tile of 6 rows by 64 columns. Each step of `k` loads 4 vectors of `b` and 6 scalars of `a`, for 24 multiply-adds.
    """

    vector_axis: int
    """Parallel, so that lanes are separate results; or the last reduced axis, so that lanes are summed in the end."""
    lanes: int
    vectors: int = 1
    row_axis: int | None = None
    rows: int = 1
    unroll: int = 1
    """Steps of the last reduced axis in one trip of its loop."""
    partials: int = 1
    """Accumulators for each result, which those steps take in turn."""
    lines: tuple[int, ...] = ()
    """Outer axes that are flattened into the row axis, where that alone may be too short to fill its tiles."""
    streamed: int | None = None
    """The access of a contraction that every row reads whole, if it is too big to stay cached between rows."""
    repeats_last_row: bool = False
    """Whether a tile is padded with copies of its last row. That beats reading the streamed operand once a row."""
    cycles: float = 0
    """The estimate at the likely sizes."""

    @property
    def width(self) -> int:
        return self.lanes * self.vectors
