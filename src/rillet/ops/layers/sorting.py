"""Sorting and selecting, by passes that each vectorise. Equal elements keep their order, and NaN is the largest."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from rillet.graph import I32, I64, Dim, dims, is_float, scope
from rillet.ops import arange, concatenate, full, identity_of, measure, pad, put_along_axis, scan, where
from rillet.ops.layers.indexing import flat_nonzero
from rillet.ops.layers.pointwise import clip, is_nan, widened
from rillet.ops.wire import Wire, constant, from_sizes

TOO_LONG_TO_SORT = "the axis is too long to sort"
_LONGEST = 1 << 29  # so that a tiebreak fits 32 bits
_MOST_COUNTED = 192  # up to here, comparing all pairs in one kernel beats the network's many passes
_USUAL = 20_000, 50  # guesses at a length and a count that only running tells
_LAST = np.iinfo(np.int32).max


@dataclass(frozen=True)
class _Entries:
    """Along the last axis. The larger key goes first, then the smaller tiebreak, whose low bits are the position."""

    keys: Wire
    ties: Wire

    @classmethod
    def of(cls, x: Wire, positions: Wire, largest: bool) -> _Entries:
        keys = widened(x) if is_float(x.dtype) or x.dtype.itemsize >= 4 else x.astype(I32)
        ties = positions.astype(I32).broadcast_to(x.shape)
        if not is_float(keys.dtype):
            return cls(keys if largest else ~keys, ties)
        sign, missing = 1 if largest else -1, is_nan(keys)
        return cls(where(missing, sign * math.inf, keys * sign), where(missing, ties - sign * _LONGEST, ties))

    @property
    def length(self) -> Dim:
        return self.keys.shape[-1]

    @property
    def positions(self) -> Wire:
        return (self.ties & _LONGEST - 1).astype(I64)

    def precedes(self, other: _Entries) -> Wire:
        return (self.keys > other.keys) | (self.keys.equal(other.keys) & (self.ties < other.ties))

    def best(self) -> _Entries:
        keys = self.keys.max(-1, keepdims=True)
        return _Entries(keys, where(self.keys.equal(keys), self.ties, _LAST).min(-1, keepdims=True))


def top_positions(x: Wire, count: Dim, axis: int, *, largest: bool = True) -> Wire:
    """Where along `axis` the `count` largest or smallest elements are, the most extreme first."""
    x = x.moveaxis(axis, -1)
    scope.require(x.shape[-1], at_least=count, reason="the axis has fewer elements than are asked for")
    scope.require(_LONGEST, at_least=x.shape[-1], reason=TOO_LONG_TO_SORT)
    if count == 0:
        return full((*x.shape[:-1], 0), 0, I64).moveaxis(-1, axis)
    block = _block_length(x.shape[-1], count)
    entries = _shortlist(x, count, block, largest) if block > 2 else _Entries.of(x, arange(x.shape[-1]), largest)
    return (entries.best().positions if count == 1 else _sorted_positions(entries, count)).moveaxis(-1, axis)


def argsort(x: Wire, axis: int) -> Wire:
    return top_positions(x, x.shape[axis], axis, largest=False)


def _block_length(length: Dim, count: Dim) -> int:
    """One that leaves about as many blocks as candidates."""
    if count in (1, length) or dims.upper_bound(length) <= _MOST_COUNTED:
        return 1
    length, count = (dim if isinstance(dim, int) else guess for dim, guess in zip((length, count), _USUAL, strict=True))
    return 1 << (length // count).bit_length() // 2


def _shortlist(x: Wire, count: Dim, block: int, largest: bool) -> _Entries:
    """The best `count` elements lie in the `count` blocks whose own best are best."""
    batch, blocks = x.shape[:-1], dims.ceil_divide(x.shape[-1], block)
    chosen = scope.smaller(count, blocks)
    worst = math.nan if is_float(x.dtype) and not largest else identity_of("max" if largest else "min", x.dtype)
    x = pad(x, -1, 0, blocks * block - x.shape[-1], value=worst).reshape((*batch, blocks, block))
    leaders = _Entries.of(x, arange(blocks * block).reshape((blocks, block)), largest).best()
    winners = _sorted_positions(_Entries(leaders.keys.squeeze(-1), leaders.ties.squeeze(-1)), chosen)[..., None] / block
    candidates = x.take_along_axis(winners, -2), winners * block + arange(block)
    values, positions = (part.reshape((*batch, chosen * block)) for part in candidates)
    return _Entries.of(values, positions, largest)


def _sorted_positions(entries: _Entries, count: Dim) -> Wire:
    if dims.upper_bound(entries.length) > _MOST_COUNTED:
        return _by_network(entries).positions.narrow(-1, 0, count)
    rivals, each = (_Entries(entries.keys.unsqueeze(axis), entries.ties.unsqueeze(axis)) for axis in (-1, -2))
    ranks = rivals.precedes(each).astype(I32).sum(-2)
    return put_along_axis(full(ranks.shape, 0, I64), ranks, entries.positions, -1).narrow(-1, 0, count)


def _passes(length: Dim) -> Wire:
    """Batcher's merge exchange. A row says to order `i` and `i + distance` wherever `i & bit` is `value`."""
    rows = []
    powers = [1 << exponent for exponent in reversed(range(_LONGEST.bit_length() - 1))]
    for i, bit in enumerate(powers):
        rows += [(bit, bit, bit, 0), *((reach, reach - bit, bit, bit) for reach in powers[:i])]
    table = constant(rows, I64)
    return table[:, 1:].take(flat_nonzero(table[:, 0] < from_sizes(length)), 0)


def _by_network(entries: _Entries) -> _Entries:
    length = entries.length

    def exchange(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        distance = measure(clip(items[0][0], 0, from_sizes(length)), signed=False)
        bit, value, i = items[0][1].astype(I32), items[0][2].astype(I32), arange(length).astype(I32)
        here, doubled = _Entries(*carried), [concatenate([x, x], -1) for x in carried]
        ahead, behind = (_Entries(*(x.narrow(-1, at, length) for x in doubled)) for at in (distance, length - distance))
        pulls = (i & bit).equal(value) & (i < length - distance) & ahead.precedes(here)
        pushes = (i - distance & bit).equal(value) & (i >= distance) & here.precedes(behind)
        keys = where(pulls, ahead.keys, where(pushes, behind.keys, here.keys))
        return [keys, where(pulls, ahead.ties, where(pushes, behind.ties, here.ties))], []

    return _Entries(*scan(exchange, [entries.keys, entries.ties], [_passes(length)])[0])
