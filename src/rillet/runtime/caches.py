"""States that hold a row for each position so far: giving them at the start, and dropping their last rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from rillet.graph import POSITION, Array, Fact, InputError, PartialFact, StreamError, dims, solve_sizes
from rillet.graph.streaming import PAST, PEAKS
from rillet.runtime.executable import Sizing
from rillet.runtime.feeds import conform
from rillet.runtime.instance import Instance
from rillet.target.abi import Interface, StateBlock


def initial_states(initial: Mapping[str, Any], states: Mapping[str, Fact | PartialFact]) -> dict[str, Array]:
    """The user's `initial`, in arrays of its own."""
    if not isinstance(initial, Mapping):
        raise InputError(f"initial must be a dict of arrays by input name, not {type(initial).__name__}.")
    for name in initial:
        if name not in states:
            listed = ", ".join(f'"{state}"' for state in states)
            way_out = f"Those are {listed}." if states else "Choose some with model.feedback({...})."
            raise InputError(f'cannot start "{name}" from a value: it is no input that is fed back. {way_out}')
    facts = {name: states[name] for name in initial}
    arrays = dict(zip(facts, map(np.array, conform(initial, facts)), strict=True))
    solve_sizes((name, fact.shape, arrays[name].shape) for name, fact in facts.items() if fact.shape is not None)
    return arrays


def sizes_in(states: Mapping[str, Array], block: StateBlock) -> dict[str, int]:
    """The sizes that a stream keeps, when it starts from these states."""
    known = [(name, layout.shape, states[name].shape) for name, layout in block.layouts.items() if name in states]
    found = solve_sizes(known)
    for name in (name for name in block.layouts if name not in states):
        for size in dims.symbols_of(*block.layouts[name].shape).intersection(block.kept):
            if found.get(size):
                raise InputError(f'"{name}" has no value, but must be as long as the others: {size}={found[size]}.')
    return {name: found.get(name, 0) for name in block.own_symbols}


def with_room(sizing: Sizing, block: StateBlock) -> Sizing:
    """For the caches as they are."""
    return sizing.with_room_for(max(sizing.symbols[name] for name in block.growing)) if block.growing else sizing


def require_rewindable(interface: Interface | None) -> Interface:
    if interface is None or not (interface.state.growing or any(n.startswith(PAST) for n in interface.state.layouts)):
        raise StreamError(
            "cannot rewind: this stream has no cache that grows. Use snapshot() and restore() to go back."
        )
    clocks = (POSITION, PEAKS) if interface.pulsing else ()
    for name in interface.state.replaced:
        if name not in clocks:
            raise StreamError(
                f'cannot rewind: each step replaces the state "{name}", and its earlier values are gone. '
                "Use snapshot() and restore() to go back."
            )
    return interface


def shortened(sizes: Mapping[str, int], block: StateBlock, positions: int) -> dict[str, int]:
    """The lengths of the growing caches, without their last positions."""
    length, *others = sorted({sizes[name] for name in block.growing})
    if others:
        raise StreamError(
            f"cannot rewind: its caches have {length} and {others[0]} rows, so a position is not one row of each. "
            "Use snapshot() and restore() to go back."
        )
    _require_held(positions, length)
    return dict.fromkeys(block.growing, length - positions)


def cut_to(states: Mapping[str, Array], block: StateBlock, lengths: Mapping[str, int]) -> dict[str, Array]:
    def cut(name: str, x: Array) -> Array:
        return x[(*(slice(lengths.get(str(dim))) for dim in block.layouts[name].shape), ...)]

    return {name: cut(name, x) for name, x in states.items()}


def rewind_pulses(instance: Instance | None, interface: Interface, positions: int) -> None:
    """Later pulses write over the frames that are dropped."""
    assert interface.pulsing
    size = interface.pulsing.size
    _require_held(positions, int(instance.state(POSITION)) * size if instance else 0)
    if positions % size:
        raise StreamError(f"cannot rewind by {positions}: it goes back by whole pulses of {size}.")
    if instance:
        instance.back_up(position := instance.state(POSITION))
        position -= positions // size


def _require_held(positions: int, held: int) -> None:
    if positions > held:
        raise StreamError(f"cannot rewind by {positions}: the stream has had only {held} positions.")
