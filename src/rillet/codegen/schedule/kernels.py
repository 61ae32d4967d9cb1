"""From loop nests to kernel calls: merge their axes, make their sizes parameters, and choose their schedules."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from rillet.codegen.ir.buffers import Argument, Positions, View, Weights
from rillet.codegen.ir.kernel import Access, Kernel, Load, Role, Subscript
from rillet.codegen.ir.nests import LoopNest
from rillet.codegen.ir.steps import Call, LoweredProgram
from rillet.codegen.schedule.blocks import block_schedule
from rillet.codegen.schedule.choice import choose_schedule
from rillet.graph import Dim, dims
from rillet.ops import known


def schedule_kernels(program: LoweredProgram) -> LoweredProgram:
    return program.with_blocks(lambda steps: [_call(s, program) if isinstance(s, LoopNest) else s for s in steps])


def _call(nest: LoopNest, program: LoweredProgram) -> Call:
    roles = [_role(view, is_indexed=i in nest.indexing_origins) for i, view in enumerate(nest.views)]
    runs, parallel = _merged_axes(nest, roles)
    sizes = tuple(dims.product(nest.shape[axis] for axis in run) for run in runs)
    parameters: dict[Dim, str] = {}

    def abstract(dim: Dim) -> Dim:
        """Calls that differ only in symbolic sizes share one kernel."""
        return dim if isinstance(dim, int) else dims.symbol(parameters.setdefault(dim, f"p{len(parameters)}"))

    def abstract_subscript(subscript: Subscript | None) -> Subscript | None:
        return subscript and Subscript(subscript.index, abstract(subscript.stride), abstract(subscript.length))

    accesses = []
    for view, role in zip(nest.views, roles, strict=True):
        strides = (view.strides[run[-1]] if run else 0 for run in runs)
        # Until it is packed, all that matters of a constant is where it varies.
        laid = (int(stride != 0) if role == "constant" else abstract(stride) for stride in strides)
        accesses.append(Access(view.dtype, tuple(laid), role))
    # Weights that every step of a scan reads are read back and forth, so that a step starts with what is still cached.
    weights = max((view.buffer.bytes for view in nest.views if isinstance(view.buffer, Weights)), default=0)
    backwards = abstract(nest.trip % 2) if nest.reduced and weights > program.target.caches.budget else 0
    kernel = Kernel(
        tuple(map(abstract, sizes)),
        tuple(max(1, program.hint(size)) for size in sizes),
        parallel,
        tuple(accesses),
        tuple(replace(t, subscript=abstract_subscript(t.subscript)) if isinstance(t, Load) else t for t in nest.terms),
        tuple(replace(store, subscript=abstract_subscript(store.subscript)) for store in nest.stores),
        tuple(parameters.values()),
        backwards,
    )
    choose = block_schedule if kernel.block_sum else partial(choose_schedule, is_heavy=program.hint.is_heavy)
    schedule, blamed = choose(kernel, program.target), tuple(nest.indexing_origins.values())
    return Call(kernel, schedule, nest.views, tuple(parameters), nest.scalars, runs, nest.origins, blamed)


def _role(view: View, *, is_indexed: bool) -> Role:
    if view.is_known and not is_indexed and 0 not in view.shape and _is_worth_packing(view):
        return "constant"
    if isinstance(view.buffer, Positions):
        return "position"
    return "argument" if isinstance(view.buffer, Argument) else "temporary"


def _is_worth_packing(view: View) -> bool:
    """Not if that would write out the overlaps of windows over a constant."""
    assert isinstance(view.buffer, Weights)
    varying = math.prod(size for size, stride in zip(known(view.shape), view.strides, strict=True) if stride != 0)
    return varying * view.dtype.itemsize <= view.buffer.bytes


def _merged_axes(nest: LoopNest, roles: list[Role]) -> tuple[tuple[tuple[int, ...], ...], int]:
    """Runs of axes that every operand steps through as one, and how many of the runs are parallel."""

    def joins(outer: int, inner: int) -> bool:
        return all(
            (view.strides[outer] == 0) == (view.strides[inner] == 0)
            if role == "constant"
            else view.strides[outer] == view.strides[inner] * nest.shape[inner]
            for view, role in zip(nest.views, roles, strict=True)
        )

    def runs_of(axes: list[int]) -> list[tuple[int, ...]]:
        runs: list[tuple[int, ...]] = []
        for axis in (axis for axis in axes if nest.shape[axis] != 1):
            runs.append((*runs.pop(), axis) if runs and joins(runs[-1][-1], axis) else (axis,))
        return runs

    parallel = runs_of([axis for axis in nest.order if axis not in nest.reduced]) or [()]
    reduced = runs_of([axis for axis in nest.order if axis in nest.reduced]) or ([()] if nest.reduced else [])
    return (*parallel, *reduced), len(parallel)
