"""Cuts a subgraph down to what some tensors need, and finds what in that cannot be imported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from rillet.formats.common.refusals import with_places
from rillet.formats.tflite.contents import Operation, Subgraph, Tensor
from rillet.formats.tflite.supplied import importer_of
from rillet.formats.tflite.variables import handle_of
from rillet.graph import LoadError

_BEFORE_THE_RUN = "CALL_ONCE"
_TAKE_BLOCKS = {"DEQUANTIZE": 0, "EMBEDDING_LOOKUP": 1, "FULLY_CONNECTED": 1, "GATHER": 0}
"""Which input of each may be quantized in blocks."""


def everything_in(operations: Iterable[Operation]) -> Iterator[Operation]:
    """Those of their subgraphs too, each once."""
    pending, seen = list(operations)[::-1], set()
    while pending:
        yield (operation := pending.pop())
        for subgraph in operation.subgraphs:
            if subgraph not in seen:
                seen.add(subgraph)
                pending += reversed(subgraph.operations)


def cut(subgraph: Subgraph, given: Collection[Tensor], outputs: Sequence[Tensor]) -> Subgraph:
    """Assignments stay if what stays uses their variable. The inputs are those of either kind that are read."""
    makers = {tensor: operation for operation in subgraph.operations for tensor in operation.outputs}
    writers = {x: _variables_of(x, makers) for x in subgraph.operations if _assigns(x)}
    kept, used = set[Operation](), set[str]()
    while more := _needed(makers, given, outputs, [x for x, names in writers.items() if names & used]) - kept:
        kept |= more
        used.update(*(_variables_of(operation, makers) for operation in more))
    read = {*outputs, *(tensor for operation in kept for tensor in operation.operands)}
    inputs = tuple(tensor for tensor in dict.fromkeys([*subgraph.inputs, *given]) if tensor in read)
    return Subgraph(inputs, tuple(outputs), [x for x in subgraph.operations if x in kept], subgraph.tensors)


def initialisers(subgraph: Subgraph) -> list[Subgraph]:
    """What runs before the first call, without whatever assigns no variable, such as the filling of hash tables."""
    found = []
    for first in (inner for x in subgraph.operations if x.operator == _BEFORE_THE_RUN for inner in x.subgraphs):
        makers = {tensor: operation for operation in first.operations for tensor in operation.outputs}
        kept = _needed(makers, (), (), filter(_assigns, first.operations))
        found.append(replace(first, outputs=(), operations=[x for x in first.operations if x in kept]))
    return found


def _needed(
    makers: dict[Tensor, Operation], given: Collection[Tensor], outputs: Iterable[Tensor], effects: Iterable[Operation]
) -> set[Operation]:
    kept = set(effects)
    pending = [*outputs, *(tensor for operation in kept for tensor in operation.operands)]
    while pending:
        tensor = pending.pop()
        if tensor not in given and (maker := makers.get(tensor)) and maker not in kept:
            kept.add(maker)
            pending += maker.operands
    return kept


def _assigns(operation: Operation) -> bool:
    inside = () if operation.operator == _BEFORE_THE_RUN else everything_in([operation])
    return any(other.operator == "ASSIGN_VARIABLE" for other in inside)


def _variables_of(operation: Operation, makers: dict[Tensor, Operation]) -> set[str]:
    """The resource variables that it may reach: in its own subgraphs, or by a handle that it is given."""
    handles = [tensor for tensor in operation.operands if tensor.dtype.hasobject]
    sources, pending = {operation}, handles
    while pending:
        if (maker := makers.get(pending.pop())) and maker not in sources:
            sources.add(maker)
            pending += [tensor for tensor in maker.operands if tensor.dtype.hasobject]
    return {handle_of(other).name for other in everything_in(sources) if other.operator == "VAR_HANDLE"}


def refuse_unsupported(subgraphs: Sequence[Subgraph]) -> None:
    """One message names everything, so that nobody has to find it out piece by piece."""
    places: dict[str, dict[str, None]] = defaultdict(dict)
    operations = list(everything_in(operation for subgraph in subgraphs for operation in subgraph.operations))
    for operation in operations:
        for obstacle in _obstacles(operation):
            places[obstacle][operation.name] = None
    inner = [subgraph for operation in operations for subgraph in operation.subgraphs]
    tensors = [tensor for subgraph in (*subgraphs, *inner) for tensor in (*subgraph.inputs, *subgraph.outputs)]
    for tensor in [*tensors, *(tensor for x in operations for tensor in (*x.operands, *x.outputs))]:
        if tensor.obstacle:
            places[tensor.obstacle][tensor.name] = None
    if places:
        listed = with_places(places)
        raise LoadError(f"not supported: {listed}. Cut the model around them with inputs= or outputs=.")


def _obstacles(operation: Operation) -> list[str]:
    if (importer := importer_of(operation)) is None:
        return [operation.operator]
    unread = [f"the option {name} of {operation.operator}" for name in importer.unread(operation.options)]
    for position, tensor in enumerate(operation.inputs):
        if tensor and tensor.blocks and _TAKE_BLOCKS.get(operation.operator) != position:
            unread.append(f"{operation.operator} of a tensor with blockwise quantization")
    return [operation.obstacle, *unread] if operation.obstacle else unread
