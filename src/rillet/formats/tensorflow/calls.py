"""A TensorFlow graph as plain calls. Loops and branches hold functions, as they do in TensorFlow 2."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from rillet.graph import LoadError

ASSIGNMENTS = frozenset(
    [f"Assign{how}{kind}" for how in ("", "Add", "Sub") for kind in ("", "VariableOp")]
    + [f"{kind}Scatter{how}" for kind in ("", "Resource") for how in ("Update", "Add", "NdUpdate", "NdAdd")]
    + ["StridedSliceAssign", "ResourceStridedSliceAssign"]
)


class Tensor(NamedTuple):
    node: str
    slot: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.slot}" if self.slot else self.node


class Reading(NamedTuple):
    """How the outputs of an operator from `ops=` are read. Its call holds this as the attribute `READ`."""

    outputs: int
    is_by_name: bool
    """As in a function. Only TensorFlow's registry of operators knows the order of the names."""


READ = "rillet.read"


@dataclass(frozen=True)
class Call:
    name: str
    operator: str
    inputs: tuple[Tensor, ...] = ()
    controls: tuple[str, ...] = ()
    """The calls that must run first. If one of them lies in a branch that is not taken, so does this."""
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def needs(self) -> list[str]:
        return [*(tensor.node for tensor in self.inputs), *self.controls]


Calls: TypeAlias = Mapping[str, Call]


@dataclass(frozen=True)
class Function:
    parameters: tuple[Tensor, ...]
    calls: Sequence[Call]
    """In an order that can run."""
    results: tuple[Tensor | None, ...]
    """None for those that no caller reads."""

    def passes_on(self, position: int) -> bool:
        """Whether a result is the parameter at the same position, as a loop's invariants are."""
        result, calls = self.results[position], {call.name: call for call in self.calls}
        return result is not None and source_of(result, calls) == self.parameters[position]


def malformed_at(name: str, reason: str) -> LoadError:
    return LoadError(f'"{name}" is malformed: {reason}. Export the model again, or mend that node.')


def source_of(tensor: Tensor, calls: Calls) -> Tensor:
    """The tensor that this one is a copy of."""
    seen = set()
    while (call := calls.get(tensor.node)) and call.operator == "Identity" and call.inputs and tensor not in seen:
        seen.add(tensor)
        tensor = call.inputs[0]
    return tensor


def needed(calls: Calls, roots: Iterable[str], given: Collection[Tensor] = ()) -> dict[str, Call]:
    """The calls that `roots` need, in the order of `calls`, as far back as the tensors that are `given`."""
    found, pending, fed = set(), list(roots), {tensor.node for tensor in given}
    while pending:
        name = pending.pop()
        if name not in found and name in calls:
            found.add(name)
            pending += [tensor.node for tensor in calls[name].inputs if tensor not in given]
            pending += [control for control in calls[name].controls if control not in fed]
    return {name: call for name, call in calls.items() if name in found}


def in_running_order(calls: Calls) -> list[Call]:
    """The file's order, but for back edges. An assignment waits as long as it can, so a read that races it wins."""
    listed, waiting, followers = list(calls.values()), {}, defaultdict(list)
    for index, call in enumerate(listed):
        needs = {name for name in call.needs if name in calls}
        if call.operator == "Merge":
            needs = {name for name in needs if calls[name].operator != "NextIteration"}
        waiting[index] = len(needs)
        for name in needs:
            followers[name].append(index)
    ready = sorted((listed[index].operator in ASSIGNMENTS, index) for index, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(listed[heapq.heappop(ready)[1]])
        for index in followers[order[-1].name]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, (listed[index].operator in ASSIGNMENTS, index))
    if stuck := {listed[index].name: listed[index] for index, count in waiting.items() if count}:
        name, seen = next(iter(stuck)), set()
        while name not in seen:
            seen.add(name)
            name = next(need for need in stuck[name].needs if need in stuck)
        raise malformed_at(name, "it depends on its own output, and not by way of a NextIteration and a Merge")
    return order
