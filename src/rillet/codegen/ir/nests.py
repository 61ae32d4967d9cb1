"""From views and expressions to a kernel call: order and merge the axes, schedule, and pack the constants."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rillet.codegen.ir.buffers import Argument, Order, Positions, View, Weights
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.kernel import Access, Apply, Immediate, Kernel, Load, Role, Scalar, Store, Subscript, Term
from rillet.codegen.schedule.choice import CACHE_BUDGET, Schedule, choose_schedule
from rillet.graph import Array, Dim, DType, Shape, dims
from rillet.graph.facts import is_float
from rillet.ops import Constant
from rillet.ops.reductions import Combiner, working_dtype
from rillet.ops.views import known, with_dim
from rillet.target.processors import Target


@dataclass(frozen=True)
class Call:
    """One use of a kernel."""

    kernel: Kernel
    schedule: Schedule
    views: tuple[View, ...]
    """Where each of the kernel's accesses starts."""
    sizes: Shape
    """The values of the kernel's parameters."""
    scalars: View | None
    work: Dim
    """Points in the loop space."""
    origins: tuple[str, ...]
    """The nodes that it computes."""
    indexing_origins: tuple[str, ...]
    """The node behind each of the kernel's subscripts."""


class Drafting:
    """What all the drafts of one program share."""

    def __init__(self, target: Target, guess: SizeHints, *, uses_bands: bool = False) -> None:
        self.target, self.guess, self.uses_bands = target, guess, uses_bands
        self.packed: dict[Hashable, Weights] = {}
        self._constants: dict[Constant, View] = {}

    def constant(self, op: Constant) -> View:
        if op not in self._constants:
            self._constants[op] = View.constant(op.value)
        return self._constants[op]


class KernelBuilder:
    """A kernel being described. Its views all have the rank of the loop space, and broadcast over it."""

    def __init__(self, shape: Shape, reduced: Sequence[int], origins: Sequence[str]) -> None:
        self.shape, self.reduced, self.origins = shape, tuple(reduced), tuple(dict.fromkeys(origins))
        self.views: list[View] = []
        self.terms: list[Term] = []
        self.stores: list[Store] = []
        self._scalars: list[Array] = []
        self._indexed: set[int] = set()
        self._indexing_origins: list[str] = []

    def add(self, term: Term) -> int:
        self.terms.append(term)
        return len(self.terms) - 1

    def _access(self, view: View) -> int:
        self.views.append(view)
        return len(self.views) - 1

    def load(self, view: View) -> int:
        return self.add(Load(self._access(view)))

    def cast(self, term: int, dtype: DType) -> int:
        return self.add(Apply("cast", (term,), dtype, 1))

    def read(self, view: View) -> int:
        """Like `load`, but a constant that is the same everywhere becomes a scalar."""
        if not isinstance(view.buffer, Weights) or any(view.strides) or not isinstance(view.offset, int):
            return self.load(view)
        if 0 in view.shape or not view.buffer.bytes:
            return self.add(Immediate(0, view.dtype))
        value = view.buffer.content().flat[view.offset]
        number = float(value) if is_float(view.dtype) else int(value)
        is_round = abs(number) <= 8 and number * 2 % 1 == 0 and str(number) != "-0.0"
        if is_round or math.isinf(number) or not is_float(view.dtype):
            return self.add(Immediate(number, view.dtype))
        self._scalars.append(np.resize(np.array(value, working_dtype(view.dtype)).reshape(1).view(np.uint8), 8))
        return self.add(Scalar(len(self._scalars) - 1, view.dtype))

    def _subscripted(self, view: View, axis: int, index: int, origin: str) -> tuple[int, Subscript]:
        self._indexed.add(len(self.views))
        self._indexing_origins.append(origin)
        return self._access(view.narrow(axis, 0, 1)), Subscript(index, view.strides[axis], view.shape[axis])

    def look_up(self, view: View, axis: int, index: int, origin: str) -> int:
        return self.add(Load(*self._subscripted(view, axis, index, origin)))

    def store(self, view: View, term: int) -> None:
        self.stores.append(Store(self._access(view), term))

    def scatter(self, view: View, axis: int, index: int, term: int, combiner: Combiner | None) -> None:
        access, subscript = self._subscripted(view, axis, index, self.origins[0])
        self.stores.append(Store(access, term, subscript, combiner))

    def over(self, views: list[View], axis: int, count: Dim) -> KernelBuilder:
        """The same work on other views, which have `count` positions along an axis."""
        part = copy.copy(self)
        part.shape, part.views = with_dim(self.shape, axis, count), views
        return part

    def finish(self, order: Order, shared: Drafting, trip: Dim = 0) -> Call:
        """`order` is the wanted nesting of the loops, and `trip` counts the steps of the scan that this is in."""
        runs, parallel = self._merged_axes(order)
        sizes = tuple(dims.product(self.shape[axis] for axis in run) for run in runs)
        parameters: dict[Dim, str] = {}

        def abstract(dim: Dim) -> Dim:
            return dim if isinstance(dim, int) else dims.symbol(parameters.setdefault(dim, f"p{len(parameters)}"))

        def abstract_subscript(subscript: Subscript | None) -> Subscript | None:
            return subscript and Subscript(subscript.index, abstract(subscript.stride), abstract(subscript.length))

        accesses = []
        for i, view in enumerate(self.views):
            role, strides = self._role(i), (view.strides[run[-1]] if run else 0 for run in runs)
            # Until it is packed, all that matters of a constant is where it varies.
            laid = (int(stride != 0) if role == "constant" else abstract(stride) for stride in strides)
            accesses.append(Access(view.dtype, tuple(laid), role))
        # Weights that every step reads are read back and forth, so that a step starts with what is still cached.
        weights = (view.buffer.bytes for view in self.views if isinstance(view.buffer, Weights))
        backwards = abstract(trip % 2) if self.reduced and max(weights, default=0) > CACHE_BUDGET else 0
        kernel = Kernel(
            tuple(map(abstract, sizes)),
            tuple(max(1, shared.guess(size)) for size in sizes),
            parallel,
            tuple(accesses),
            tuple(
                replace(t, subscript=abstract_subscript(t.subscript)) if isinstance(t, Load) else t for t in self.terms
            ),
            tuple(replace(store, subscript=abstract_subscript(store.subscript)) for store in self.stores),
            tuple(parameters.values()),
            backwards,
        )
        schedule, views = choose_schedule(kernel, shared.target), list(self.views)
        for i, access in enumerate(accesses):
            if access.role == "constant":
                accesses[i], views[i] = _pack(views[i], access, runs, parallel, schedule, shared)
        scalars = View.constant(np.concatenate(self._scalars)) if self._scalars else None
        return Call(
            replace(kernel, accesses=tuple(accesses)),
            schedule,
            tuple(views),
            tuple(parameters),
            scalars,
            dims.product(sizes),
            self.origins,
            tuple(self._indexing_origins),
        )

    def _role(self, access: int) -> Role:
        view = self.views[access]
        if view.is_known and access not in self._indexed and 0 not in view.shape and _is_worth_packing(view):
            return "constant"
        if isinstance(view.buffer, Positions):
            return "position"
        return "argument" if isinstance(view.buffer, Argument) else "temporary"

    def _merged_axes(self, order: Order) -> tuple[list[list[int]], int]:
        """Runs of axes that every operand steps through as one, and how many of the runs are parallel."""
        roles = [self._role(i) for i in range(len(self.views))]

        def joins(outer: int, inner: int) -> bool:
            return all(
                (view.strides[outer] == 0) == (view.strides[inner] == 0)
                if role == "constant"
                else view.strides[outer] == view.strides[inner] * self.shape[inner]
                for view, role in zip(self.views, roles, strict=True)
            )

        def runs_of(axes: list[int]) -> list[list[int]]:
            runs: list[list[int]] = []
            for axis in (axis for axis in axes if self.shape[axis] != 1):
                if runs and joins(runs[-1][-1], axis):
                    runs[-1].append(axis)
                else:
                    runs.append([axis])
            return runs

        parallel = runs_of([axis for axis in order if axis not in self.reduced]) or [[]]
        reduced = runs_of([axis for axis in order if axis in self.reduced]) or ([[]] if self.reduced else [])
        return parallel + reduced, len(parallel)


def _is_worth_packing(view: View) -> bool:
    """Not if that would write out the overlaps of windows over a constant."""
    assert isinstance(view.buffer, Weights)
    varying = math.prod(size for size, stride in zip(known(view.shape), view.strides, strict=True) if stride != 0)
    return varying * view.dtype.itemsize <= view.buffer.bytes


def _pack(
    view: View, access: Access, runs: list[list[int]], parallel: int, schedule: Schedule, shared: Drafting
) -> tuple[Access, View]:
    """Lay a constant out in the order in which the kernel reads it."""
    view = replace(
        view, shape=tuple(size if step != 0 else 1 for size, step in zip(view.shape, view.strides, strict=True))
    )
    sizes = [math.prod(known([view.shape[axis] for axis in run])) for run in runs]
    vector, reduced = schedule.vector_axis, list(range(parallel, len(runs)))
    outer = [axis for axis in range(parallel) if axis != vector]
    depth = math.prod(sizes[axis] for axis in reduced)
    across = [vector] if vector < parallel else []
    length = sizes[vector] if across else 1
    panel = schedule.width if depth > 1 and length > schedule.width else length
    panels = -(-length // panel)

    strides: Shape = (0,) * len(runs)
    step = panel
    for axis in reversed(outer + across + reduced):
        if axis in across:
            strides, step = with_dim(strides, axis, depth if panels > 1 else 1), step * panels
        else:
            strides, step = with_dim(strides, axis, step), step * sizes[axis]
    strides = tuple(stride if size > 1 else 0 for stride, size in zip(strides, sizes, strict=True))
    source_axes = tuple(axis for i in outer + reduced + across for axis in runs[i])

    def content() -> Array:
        elements = view.elements()
        unit = [axis for axis in range(elements.ndim) if axis not in source_axes]
        table = elements.transpose([*unit, *source_axes]).reshape(-1, depth, length)
        if panels * panel > length:
            table = np.concatenate([table, np.zeros((len(table), depth, panels * panel - length), table.dtype)], 2)
        return table.reshape(-1, depth, panels, panel).transpose(0, 2, 1, 3)

    key = view, source_axes, depth, length, panel
    buffer = shared.packed.setdefault(key, Weights(step * view.dtype.itemsize, content))
    return replace(access, strides=strides, panel=panel if panels > 1 else 0), View(buffer, view.dtype, (), ())
