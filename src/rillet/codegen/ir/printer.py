"""A lowered program as text, at any stage.

for T, for 64, sum 80:  # "fc"
    v0 = load arg0 strides (80, 0, 1)
    v1 = load w0 strides (0, 1, 64)
    v2 = reduce add v0 v1
    store t0 strides (64, 1, 0) = v2
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rillet.codegen.ir import steps as ir
from rillet.codegen.ir.buffers import Argument, Buffer, Persistent, Positions, View, Weights
from rillet.codegen.ir.kernel import Apply, Carried, Immediate, Load, Reduction, Scalar, Store, Subscript, Term
from rillet.codegen.ir.nests import LoopNest
from rillet.codegen.ir.tiling import Schedule
from rillet.graph import I64, Shape, dims


def program_lines(program: ir.LoweredProgram) -> list[str]:
    return list(_Printer().block(program.steps))


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[str, dict[Buffer, int]] = defaultdict(dict)

    def block(self, steps: Sequence[ir.Step]) -> Iterator[str]:
        for step in steps:
            yield from self._step(step)

    def _step(self, step: ir.Step) -> Iterator[str]:
        match step:
            case LoopNest(shape, reduced):
                loops = [f"{'sum' if axis in reduced else 'for'} {size}" for axis, size in enumerate(shape)]
                operands = [self._operand(view, view.strides) for view in step.views]
                yield from _kernel(", ".join(loops) or "once", step.origins, operands, step.terms, step.stores)
            case ir.Call(kernel, schedule):
                values = dict(zip(kernel.parameters, step.sizes, strict=True))
                sizes = [dims.substitute(size, values) for size in kernel.sizes]
                loops = [f"{'for' if axis < kernel.parallel else 'sum'} {size}" for axis, size in enumerate(sizes)]
                operands = [
                    self._operand(view, tuple(dims.substitute(stride, values) for stride in access.strides))
                    + (f" in panels of {access.panel}" if access.panel else "")
                    for view, access in zip(step.views, kernel.accesses, strict=True)
                ]
                heading = f"{', '.join(loops)}; {_schedule(schedule)}"
                yield from _kernel(heading, step.origins, operands, kernel.terms, kernel.stores)
            case ir.Bind(symbols, source, guards):
                if symbols:
                    yield f"bind {', '.join(symbols)} from {self._place(source) if source else 'the frame'}"
                yield from (f"require {guard.left} {'==' if guard.exact else '>='} {guard.right}" for guard in guards)
            case ir.Assign(symbol, value):
                yield f"set {symbol} = {value}"
            case ir.Reserve(storage, size):
                yield f"reserve {size} bytes in {self._place(View(storage, I64, (), ()))}"
            case ir.NextSeed(target):
                yield f"seed {self._place(target)}"
            case ir.HostRun(node, views):
                yield f'host {node.op.name}({", ".join(map(self._place, views))})  # "{node.origin}"'
            case ir.NativeCall(node, body, inputs, outputs):
                given = ", ".join([*map(self._place, inputs + outputs), *map(str, body.arguments)])
                yield f'call {body.symbol or node.op.name}({given})  # "{node.origin}"'
            case ir.HostFetch(views):
                yield f"fetch {', '.join(map(self._place, views))}"
            case ir.Repeat(counter, count, body, indices, private):
                lines = itertools.chain((f"{name} = {value}" for name, value in indices.items()), self.block(body))
                yield from _nested(f"repeat {counter} < {count}{' among threads' * bool(private)}:", lines)
            case ir.While(condition, body):
                yield from _nested(f"while {self._place(condition)}:", self.block(body))
            case ir.Branch(condition, then, otherwise):
                yield from _nested(f"if {self._place(condition)}:", self.block(then))
                yield from _nested("else:", self.block(otherwise))
            case ir.Fence() | ir.Return():
                yield type(step).__name__.lower()

    def _operand(self, view: View, strides: Shape) -> str:
        return f"{self._place(view)} strides ({', '.join(map(str, strides))})"

    def _place(self, view: View) -> str:
        match view.buffer:
            case Argument(index):
                name = f"arg{index}"
            case Persistent(start, is_setting):
                name = f"{'settings' if is_setting else 'state'}@{start}"
            case Positions():
                name = "positions"
            case buffer:
                kind = "w" if isinstance(buffer, Weights) else "t"
                name = f"{kind}{self._numbers[kind].setdefault(buffer, len(self._numbers[kind]))}"
        return name if view.offset == 0 else f"{name}[{view.offset}]"


def _nested(heading: str, lines: Iterator[str]) -> Iterator[str]:
    yield heading
    yield from (f"    {line}" for line in lines)


def _kernel(
    heading: str, origins: Sequence[str], operands: Sequence[str], terms: Sequence[Term], stores: Sequence[Store]
) -> Iterator[str]:
    def indexed(access: int, subscript: Subscript | None) -> str:
        return operands[access] + (f" at v{subscript.index}" if subscript else "")

    def text(term: Term) -> str:
        match term:
            case Immediate(value):
                return str(value)
            case Scalar(slot):
                return f"scalar {slot}"
            case Load(access, subscript):
                return f"load {indexed(access, subscript)}"
            case Carried(first, following):
                return f"v{first}, then the last step's v{following}"
            case Apply(function, arguments, dtype):
                name = f"cast to {dtype}" if function == "cast" else function
            case Reduction(combiner, arguments, _, dot, scale):
                name = f"reduce {dot.name if dot else combiner}" + ("" if scale is None else f" scaled by v{scale}")
        return " ".join([name, *(f"v{argument}" for argument in arguments)])

    lines = [f"v{number} = {text(term)}" for number, term in enumerate(terms)]
    lines += (f"store {indexed(s.access, s.subscript)} {s.combiner or ''}= v{s.term}" for s in stores)
    names = ", ".join(f'"{origin}"' for origin in origins)
    return _nested(f"{heading}:  # {names}", iter(lines))


def _schedule(schedule: Schedule) -> str:
    parts = [f"{schedule.vectors} x {schedule.lanes} lanes along axis {schedule.vector_axis}"]
    if schedule.row_axis is not None:
        parts.append(f"{schedule.rows} rows along axis {schedule.row_axis}")
    if schedule.unroll > 1:
        parts.append(f"unrolled {schedule.unroll} times")
    return ", ".join([*parts, *["in cache blocks"] * (schedule.streamed is not None)])
