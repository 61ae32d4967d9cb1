"""`rillet.scan`, on tracers and plain arrays alike."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rillet.graph import DType, Fact, scope
from rillet.ops import Wire, bodies, broadcast_shape
from rillet.tracing.calling import lifted_result, listed
from rillet.tracing.conversions import cast, holds_tracer, lift
from rillet.tracing.locations import at_users_line
from rillet.tracing.tracer import Operand, Tracer

_Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: _Step, initial: Any, xs: Any, *, axis: int = 0, reverse: bool = False) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` for each `x` along an axis of `xs`. Gives the last state, and the stacked `y`.

    Each of `initial`, `xs` and `y` is an array or a tuple of them. The `y` are stacked along `axis`, counted from
    the front of the first of `xs`. The state starts with the dtype and shape that a step gives it, so 0 will do.
    `step` is called a few more times to learn those.
    """
    sequences: list[Any] = [x if isinstance(x, Tracer) else np.asarray(x) for x in _items(xs)]
    steps = [np.moveaxis(x, axis, 0) for x in sequences]

    def advance(states: Sequence[Any], items: Sequence[Any]) -> tuple[list[Any], Any]:
        result = step(_like(initial, states), _like(xs, items))
        if not isinstance(result, tuple) or len(result) != 2 or len(_items(result[0])) != len(states):
            raise scope.refuse("the step of a scan must return (state, y), with a state like the initial one")
        return _items(result[0]), result[1]

    with at_users_line():
        loop = _traced if holds_tracer([initial, sequences]) else _plain
        states, sample, stacks = loop(advance, _items(initial), steps, reverse)
    place = axis % sequences[0].ndim
    return _like(initial, states), _like(sample, [np.moveaxis(y, 0, min(place, y.ndim - 1)) for y in stacks])


def _items(value: Any) -> list[Any]:
    return [] if value is None else listed(value) if isinstance(value, tuple) else [value]


def _like(model: Any, items: Iterable[Any]) -> Any:
    return None if model is None else tuple(items) if isinstance(model, tuple) else next(iter(items))


def _plain(advance: _Step, states: list[Any], steps: list[Any], reverse: bool) -> tuple[list[Any], Any, list[Any]]:
    order = -1 if reverse else 1
    if len({len(x) for x in steps}) > 1:
        raise scope.refuse("the arrays of a scan must have one length")
    first = [x[::order][0] if len(x) else np.zeros(x.shape[1:], x.dtype) for x in steps]
    for _ in range(len(states) + 1):  # trial steps, which settle the states as `_settled` does
        following, y = advance(copy.deepcopy(states), copy.deepcopy(first))
        if holds_tracer([following, y]):
            return _traced(advance, states, steps, reverse)
        models = list(map(np.asarray, following))
        pairs = list(zip(states, models, strict=True))
        for state, model in pairs:
            _require_convertible(state, model.dtype)
        states = [np.broadcast_to(np.asarray(x, model.dtype), model.shape).copy()[()] for x, model in pairs]
    if not len(steps[0]):
        return states, y, [np.stack([item])[:0] for item in _items(y)]
    rows = []
    for items in zip(*(x[::order] for x in steps), strict=True):
        states, y = advance(states, items)
        rows.append([np.copy(item) for item in _items(y)])  # the next step may change it in place
    return states, y, [np.stack(column[::order]) for column in zip(*rows, strict=True)]


def _traced(advance: _Step, initial: list[Any], steps: list[Any], reverse: bool) -> tuple[list[Any], Any, list[Any]]:
    sequences = list(map(lift, steps))
    seen: list[Any] = []
    states = _settled(advance, initial, sequences)

    def step(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        following, y = advance(_grouped(carried, states), _grouped(items, sequences))
        seen[:] = [y, [lifted_result(item, "the step of a scan") for item in _items(y)]]
        return _wires(map(_conformed, following, states)), _wires(seen[1])

    last, stacks = bodies.scan(step, _wires(states), _wires(sequences), reverse=reverse)
    return _grouped(last, states), seen[0], _grouped(stacks, seen[1])


def _settled(advance: _Step, states: list[Any], sequences: list[Tracer]) -> list[Tracer]:
    """The initial states, in the dtypes and shapes that steps keep. One state may pass its own on to another."""
    for _ in range(len(states) + 2):
        following: list[Tracer] = []

        def probe(wires: list[Wire], states: list[Any] = states, following: list[Tracer] = following) -> list[Wire]:
            fresh = [Tracer(*lift(x).parts) if isinstance(x, Tracer | np.ndarray) else x for x in states]
            following += map(lift, advance(fresh, _grouped(wires, sequences))[0])
            return []

        bodies.closure(probe, [Fact(wire.dtype, wire.shape[1:]) for wire in _wires(sequences)])
        if all(
            isinstance(x, Tracer) and (x.dtype, x.dims) == (y.dtype, y.dims)
            for x, y in zip(states, following, strict=True)
        ):
            return states
        states = list(map(_conformed, states, following))
    raise scope.refuse("the state of a scan must keep its dtype and shape from step to step")


def _conformed(x: Operand, model: Tracer) -> Tracer:
    own = lift(x).dims
    if len(own) > model.ndim or broadcast_shape([(1,) * (model.ndim - len(own)) + own, model.dims]) != model.dims:
        raise scope.refuse(f"the state of a scan cannot go from {list(own)} to {list(model.dims)}")
    _require_convertible(x, model.dtype)
    return cast(x, model.dtype).map(lambda part: part.broadcast_to(model.dims))


def _require_convertible(state: Operand, dtype: DType) -> None:
    """Only a float's precision may be lost."""
    both = np.result_type(state, dtype)
    if both != dtype and (both.kind != dtype.kind or dtype.kind in "iu"):
        raise scope.refuse(f"the state of a scan starts as {np.result_type(state)}, but a step gives {dtype}")


def _wires(tracers: Iterable[Tracer]) -> list[Wire]:
    return [part for x in tracers for part in x.parts]


def _grouped(wires: Iterable[Wire], models: Iterable[Tracer]) -> list[Tracer]:
    remaining = iter(wires)
    return [Tracer(*(next(remaining) for _ in model.parts)) for model in models]
