"""A loop nest: one kernel call as lowering describes it, before anything is decided about its loops."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rillet.codegen.ir.buffers import Buffer, Order, View, Weights
from rillet.codegen.ir.kernel import Apply, Carried, Immediate, Load, Rank, Scalar, Store, Subscript, Term
from rillet.graph import I64, Array, Dim, DType, Fact, Shape, dims, is_float
from rillet.ops import Combiner, with_dim, working_dtype

_LARGEST_IMMEDIATE = 8  # other floats stay out of the code, so that layers which differ only in them share it
_RANKING_COST = 24  # instructions for a vector of elements, if few of them are wanted


@dataclass(frozen=True, eq=False)
class LoopNest:
    """Its views all have the rank of the loop space, and broadcast over it. Terms and stores name them by position."""

    shape: Shape
    reduced: tuple[int, ...]
    order: Order
    """The wanted nesting of the loops."""
    views: tuple[View, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    scalars: View | None
    """The table that `Scalar` terms read."""
    origins: tuple[str, ...]
    """The nodes that it computes."""
    indexing_origins: dict[int, str]
    """For each view that is read or written at a computed index, the node to blame if that is out of range."""
    trip: Dim
    """The counter of the scan that it runs in, or 0."""

    @property
    def written(self) -> list[View]:
        return [self.views[store.access] for store in self.stores]

    @property
    def read(self) -> list[View]:
        """A scatter counts too, since it keeps what it does not overwrite."""
        only_written = {store.access for store in self.stores if not store.subscript}
        return [view for access, view in enumerate(self.views) if access not in only_written]

    def can_cut(self, axis: int) -> bool:
        """Whether parts of the axis can run on their own. Weights are packed whole, and a scatter keeps its order."""
        cuts_weights = any(view.is_known and view.strides[axis] != 0 for view in self.views)
        return axis not in self.reduced and not cuts_weights and not any(store.subscript for store in self.stores)

    def narrow(self, axis: int, start: Dim, count: Dim, from_first: Container[Buffer] = ()) -> LoopNest:
        """A part of its loop space. In the buffers `from_first`, that part is at the start of the axis."""
        views = (
            view if view.strides[axis] == 0 else view.narrow(axis, 0 if view.buffer in from_first else start, count)
            for view in self.views
        )
        return replace(self, views=tuple(views), shape=with_dim(self.shape, axis, count))

    def with_copy(self, source: View, target: View) -> LoopNest | None:
        """Storing one of its results in a second place. None unless `source` is one, and that store is a plain one.

        It is if `target` runs along the same axis, or along the innermost loop. So a result that is transposed into an
        output is not transposed back for its next reader.
        """
        if any(view.buffer is target.buffer for view in self.read):
            return None
        for store, view in zip(self.stores, self.written, strict=True):
            if not store.subscript and _elements_of(view) == _elements_of(source):
                moved = dict(zip(_axes_of(source), target.strides, strict=True))
                strides = tuple(0 if size == 1 else moved[size, stride] for size, stride in _axes_of(view))
                axes = [axis for axis in self.order if view.shape[axis] != 1]
                runs_alike = all((strides[axis] == 1) == (view.strides[axis] == 1) for axis in axes)
                if runs_alike or strides[axes[-1]] == 1:
                    views = (*self.views, replace(view, buffer=target.buffer, offset=target.offset, strides=strides))
                    return replace(self, views=views, stores=(*self.stores, Store(len(self.views), store.term)))
        return None

    def views_on(self, buffer: Buffer) -> list[View]:
        return [view for view in self.views if view.buffer is buffer]


def _axes_of(view: View) -> Iterator[tuple[Dim, Dim]]:
    return zip(view.shape, view.strides, strict=True)


def _elements_of(view: View) -> Hashable:
    """Equal for views that differ only in the order of their axes, and in axes of size 1."""
    axes = Counter((size, stride) for size, stride in _axes_of(view) if size != 1)
    return view.buffer, view.dtype, view.offset, frozenset(axes.items())


class KernelBuilder:
    """Describes a `LoopNest`. A method that makes a term returns its number, for use in later terms."""

    def __init__(self, shape: Shape, reduced: Sequence[int], origins: Sequence[str]) -> None:
        self.shape, self.reduced, self._origins = shape, tuple(reduced), tuple(dict.fromkeys(origins))
        self._views: list[View] = []
        self._terms: list[Term] = []
        self._stores: list[Store] = []
        self._scalars: list[Array] = []
        self._indexing_origins: dict[int, str] = {}

    def add(self, term: Term) -> int:
        self._terms.append(term)
        return len(self._terms) - 1

    def _access(self, view: View) -> int:
        self._views.append(view)
        return len(self._views) - 1

    def load(self, view: View) -> int:
        return self.add(Load(self._access(view)))

    def cast(self, term: int, dtype: DType) -> int:
        return self.add(Apply("cast", (term,), dtype, 1))

    def read(self, view: View) -> int:
        """Like `load`, but a constant that is the same everywhere becomes a scalar."""
        if not isinstance(view.buffer, Weights) or view.buffer.is_setting:
            return self.load(view)
        if any(view.strides) or not isinstance(view.offset, int):
            return self.load(view)
        if 0 in view.shape or not view.buffer.bytes:
            return self.add(Immediate(0, view.dtype))
        value = view.buffer.content().flat[view.offset]
        number = float(value) if is_float(view.dtype) else int(value)
        is_round = abs(number) <= _LARGEST_IMMEDIATE and number * 2 % 1 == 0 and str(number) != "-0.0"
        if is_round or math.isinf(number) or not is_float(view.dtype):
            return self.add(Immediate(number, view.dtype))
        self._scalars.append(np.resize(np.array(value, working_dtype(view.dtype)).reshape(1).view(np.uint8), 8))
        return self.add(Scalar(len(self._scalars) - 1, view.dtype))

    def _subscripted(self, view: View, axis: int, index: int, origin: str) -> tuple[int, Subscript]:
        self._indexing_origins[len(self._views)] = origin
        return self._access(view.narrow(axis, 0, 1)), Subscript(index, view.strides[axis], view.shape[axis])

    def look_up(self, view: View, axis: int, index: int, origin: str) -> int:
        return self.add(Load(*self._subscripted(view, axis, index, origin)))

    def store(self, view: View, term: int) -> None:
        self._stores.append(Store(self._access(view), term))

    def scatter(self, view: View, axis: int, index: int, term: int, combiner: Combiner | None) -> None:
        access, subscript = self._subscripted(view, axis, index, self._origins[0])
        self._stores.append(Store(access, term, subscript, combiner))

    def carry(self, first: int, dtype: DType) -> int:
        """A value that the steps of the reduced axis keep as it is, until `hand_on` says what follows it."""
        return self.add(Carried(first, len(self._terms), dtype))

    def hand_on(self, carried: int, following: int) -> None:
        term = self._terms[carried]
        assert isinstance(term, Carried)
        self._terms[carried] = replace(term, following=following)

    def rank(self, view: View, *, descending: bool) -> int:
        """Along the last axis."""
        *rows, length = view.shape
        size = 4 * length * dims.minimum(dims.product(rows), Rank.MOST_ROOMS)
        room = View.temporary(Fact(np.dtype(f"i{view.dtype.itemsize}"), (size,))).rearranged([None] * len(view.shape))
        return self.add(Rank("rank", (self.load(view),), I64, _RANKING_COST, descending, self._access(room)))

    def finish(self, order: Order, trip: Dim = 0) -> LoopNest:
        scalars = View.constant(np.concatenate(self._scalars)) if self._scalars else None
        parts = tuple(self._views), tuple(self._terms), tuple(self._stores)
        return LoopNest(self.shape, self.reduced, order, *parts, scalars, self._origins, self._indexing_origins, trip)
