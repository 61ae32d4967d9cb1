"""If and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from rillet.formats.common.loops.induction import Irregular
from rillet.formats.common.operands import Unsettled, known
from rillet.formats.common.operators.shapes import RankInDoubt
from rillet.formats.common.predication import without_branch
from rillet.formats.common.refusals import malformed
from rillet.formats.onnx.lists import Packing
from rillet.formats.onnx.operators.sequences import tensors
from rillet.formats.onnx.registry import Subgraph, Value, importer
from rillet.graph import dims, is_float, scope
from rillet.ops import Wire
from rillet.ops.bodies import BranchesDiffer, branch, scan
from rillet.ops.functions import measure, pad


@importer("If")
def conditional(condition: Wire, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    if condition.value is not None:
        return (then_branch if condition.value.item() else else_branch)([])

    def arm(body: Subgraph) -> list[Wire]:
        results = body([])
        if not all(isinstance(result, Wire) for result in results):
            raise BranchesDiffer("a branch gives a sequence or an empty optional")
        return tensors(results)

    try:
        return without_branch(branch(condition, lambda: arm(then_branch), lambda: arm(else_branch)))
    except BranchesDiffer:
        what = "its condition, which decides the rank or type of its results,"
    try:
        return (then_branch if known(condition, what).item() else else_branch)([])
    except Unsettled as doubt:
        if not _is_decided_by_data(doubt):
            doubt.shapes_first = True
            raise
    with suppress(Irregular, BranchesDiffer):
        return _with_lists(condition, then_branch, else_branch)
    fork = RankInDoubt(what, condition, lambda: then_branch([]), lambda: else_branch([]))
    fork.shapes_first = True
    raise fork


def _is_decided_by_data(doubt: Unsettled) -> bool:
    """If not, each shape or each value of a small input gets a graph of its own, in which lists keep their lengths."""
    sources = (wire for node in doubt.sources for wire in node.outputs)
    return any(scope.current_scope().depth or is_float(x.dtype) or dims.upper_bound(x.size) > 1 for x in sources)


def _with_lists(condition: Wire, then: Subgraph, otherwise: Subgraph) -> list[Value]:
    packing = Packing()
    arms = lambda: packing.pack(then([])), lambda: packing.pack(otherwise([]))
    return packing.unpack(packing.attempt(lambda: branch(condition, *arms)))


@importer("Scan", since=9)
def scan_axes(
    *inputs: Wire,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Wire]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise malformed(f"it cannot scan {num_scan_inputs} of its {len(inputs)} inputs")
    count = len(inputs) - num_scan_inputs
    reverse = bool(scan_input_directions) and all(scan_input_directions)

    def advance(carried: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        results = tensors(body(carried + items))
        return results[:count], results[count:]

    def oriented(wires: Sequence[Wire], directions: Sequence[int]) -> list[Wire]:
        pairs = zip(wires, directions or [0] * len(wires), strict=True)
        return [x if bool(backwards) == reverse else x[::-1] for x, backwards in pairs]

    axes = scan_input_axes or [0] * num_scan_inputs
    sequences = [x.moveaxis(axis, 0) for x, axis in zip(inputs[count:], axes, strict=True)]
    last, stacks = scan(advance, inputs[:count], oriented(sequences, scan_input_directions), reverse=reverse)
    pairs = zip(oriented(stacks, scan_output_directions), scan_output_axes or [0] * len(stacks), strict=True)
    return last + [x.moveaxis(0, axis) for x, axis in pairs]


@importer("Scan")
def scan_batch(
    lengths: Wire | None, *inputs: Wire, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> list[Wire]:
    """In opset 8, every input and output has a batch axis first."""
    count = len(inputs) - num_scan_inputs

    def one_sequence(_: list[Wire], items: list[Wire]) -> tuple[list[Wire], list[Wire]]:
        whole = items[count].shape[0]
        length = measure(items.pop(), signed=False) if lengths else whole
        scope.require(whole, at_least=length, reason="a sequence is longer than its axis")
        items[count:] = [x.narrow(0, 0, length) for x in items[count:]]
        results = scan_axes(*items, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        return [], results[:count] + [pad(x, 0, 0, whole - length) for x in results[count:]]

    return scan(one_sequence, [], [*inputs, lengths] if lengths else inputs)[1]
