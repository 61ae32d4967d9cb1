"""Whether much of a program's work runs in NumPy, though the user wrote no operator to run there."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.steps import Call, HostRun, LoweredProgram, Repeat, Step, While, steps_in
from rillet.graph import Node, dims
from rillet.graph.graph import Input, is_outside
from rillet.ops import Contraction, Gather, Loop, Scan, ViewOp
from rillet.ops.sources import Source
from rillet.target.abi import PULSES

_MUCH = 0.1  # of the operations. NumPy takes several times as long over each
_LIKELY_TRIPS = 32  # of a loop that data ends


def complaint_about_host(program: LoweredProgram) -> str | None:
    """Work is counted in operations, at the likely sizes."""
    work: Counter[Node[Any] | None] = Counter()
    for node, operations in _work_in(program.steps, program.hint):
        work[node] += operations
    slow = [node for node, _ in work.most_common() if node and _is_built_in(node)]
    share = sum(work[node] for node in slow) / max(work.total(), 1)
    if share < _MUCH:
        return None
    others = len({node.origin for node in slow}) - 1
    company = f" With {others} more in program.host_ops, it" if others else " It"
    return (
        f'"{slow[0].origin}" runs in NumPy, many times slower than native code, because {_cause(slow[0])}.'
        f"{company} holds about {share:.0%} of the model's work. "
        "Compute it in another dtype, or cut it off with outputs=."
    )


def _is_built_in(node: Node[Any]) -> bool:
    return not is_outside(node.op) and "opaque" not in node.op.families


def _cause(node: Node[Any]) -> str:
    return f"rillet has no kernel for {node.op.name} on {node.outputs[0].dtype}"


def _work_in(steps: Sequence[Step], hint: SizeHints, trips: int = 1) -> Iterator[tuple[Node[Any] | None, int]]:
    """Of each host operator, and under None of each kernel call."""
    for step in steps:
        match step:
            case Call():
                yield None, trips * hint(step.work) * (2 if step.kernel.factors else 1)
            case HostRun(node):
                yield node, trips * _operations(node, hint)
            case Repeat(count=count, body=body):
                yield from _work_in(body, hint, trips * (1 if count == dims.symbol(PULSES) else hint(count)))
            case _:
                yield from _work_in(steps_in(step), hint, trips * (_LIKELY_TRIPS if isinstance(step, While) else 1))


def _operations(node: Node[Any], hint: SizeHints) -> int:
    """As for a kernel, the points in its loop space. Both branches of an `If` count, here as in native code."""
    op = node.op
    if op.nested_graphs:
        trips = hint(op.length) if isinstance(op, Scan) else _LIKELY_TRIPS if isinstance(op, Loop) else 1
        return trips * sum(_operations(inner, hint) for body in op.nested_graphs.values() for inner in body.nodes)
    if isinstance(op, Source | Input | ViewOp):
        return 0
    if isinstance(op, Contraction):
        operands = zip(op.operands, node.inputs, strict=False)
        sizes = {label: hint(dim) for labels, x in operands for label, dim in zip(labels, x.shape, strict=True)}
        return 2 * math.prod(sizes.values())
    touched = node.outputs if isinstance(op, Gather) else node.inputs + node.outputs
    return max(math.prod(map(hint, wire.shape)) for wire in touched)
