"""From a graph to steps: each wire gets a view, and each group of nodes a kernel call."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cache, partial, singledispatchmethod
from typing import Any

from rillet import ops
from rillet.codegen.ir.buffers import Buffer, Either, Order, Positions, View, Weights
from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.ir.kernel import Apply, Reduction, storage_dtype
from rillet.codegen.ir.nests import KernelBuilder, LoopNest
from rillet.codegen.ir.steps import (
    Assign,
    Bind,
    Branch,
    Fence,
    HostFetch,
    HostRun,
    NativeCall,
    NextSeed,
    Repeat,
    Step,
    While,
)
from rillet.codegen.lower import layout
from rillet.codegen.lower.blocks import block_factors, block_sum, lies_in_words
from rillet.codegen.lower.carrying import Home, with_room
from rillet.codegen.lower.forests import descent
from rillet.codegen.lower.fusion import Group, fuse
from rillet.codegen.lower.layout import as_words, weights_as_words
from rillet.codegen.lower.overwriting import Overwriting, Places
from rillet.codegen.lower.recurrence import is_recurrence, recurrence
from rillet.codegen.lower.settings import SettingsLayout
from rillet.codegen.lower.state import StateAccess
from rillet.codegen.passes.blocks import SumInBlocks
from rillet.codegen.passes.forests import Descend
from rillet.codegen.passes.layers import SumByWords, SumInFloats
from rillet.codegen.passes.settings import Setting
from rillet.graph import F32, I32, I64, CompileError, Dim, DType, Fact, Graph, Guard, Node, Op, Shape, dims
from rillet.graph.graph import native_body
from rillet.graph.native import CFunction
from rillet.ops import Contraction, Wire, working_dtype
from rillet.ops.assembly import DistinctScatter
from rillet.target.processors import Target

_NEAR_STEPS = 4  # a copy that moves further up would keep its target alive for long


def computes_natively(node: Node[Any]) -> bool:
    return all(storage_dtype(wire.dtype) is not None for wire in node.inputs + node.outputs)


def _sum_of_products(builder: KernelBuilder, op: Contraction, factors: Sequence[View], dtype: DType) -> int:
    if isinstance(op, SumInBlocks):
        return block_sum(builder, op, factors)
    if isinstance(op, SumByWords):
        a, b, *scale = map(builder.load, factors)
        return builder.add(Reduction("add", (a, b), dtype, op.dot, *scale))
    inner = F32 if isinstance(op, SumInFloats) else dtype
    operands = tuple(
        builder.load(x) if working_dtype(x.dtype) == working_dtype(inner) else builder.cast(builder.load(x), inner)
        for x in factors
    )
    total = builder.add(Reduction("add", operands, inner) if builder.reduced else Apply("mul", operands, inner, 1))
    return total if inner == dtype else builder.add(Apply("whole", (total,), dtype, 1))


class LoweringContext:
    """What a graph and the bodies inside it share."""

    def __init__(self, target: Target, hint: SizeHints) -> None:
        self.target, self.hint = target, hint
        self.pinned: set[Buffer] = set()
        self.scans = itertools.count()
        self._constants: dict[ops.Constant, View] = {}
        self.settings = SettingsLayout()
        self.groups = cache(partial(fuse, is_native=computes_natively))

    def overwriting(self, graph: Graph) -> Overwriting:
        return Overwriting(graph, self.groups(graph))

    def constant(self, op: ops.Constant) -> View:
        if op not in self._constants:
            self._constants[op] = View.constant(op.value)
        return self._constants[op]


class Lowering:
    """Lowers one graph, given where its inputs are and, for some outputs, where they must go."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[View],
        outputs: Sequence[View | None],
        context: LoweringContext,
        state: StateAccess | None = None,
        trip: Dim = 0,
        places: Places | None = None,
    ) -> None:
        """`places` are for the wires that update an input where it lies."""
        self.graph, self.context, self.hint, self._trip = graph, context, context.hint, trip
        self.steps: list[Step] = []
        self._views = dict(zip(graph.inputs, inputs, strict=True))
        self._groups, self._state = context.groups(graph), state
        self._unbound = {name for node in graph.binders for name in node.op.binds}
        self._unchecked = graph.guards + state.guards if state else graph.guards
        wanted = list(zip(graph.outputs, outputs, strict=True))
        destinations = {wire: view for wire, view in reversed(wanted) if view} | dict(places or {})
        overwriting = context.overwriting(graph)
        self._placement = layout.Placement(graph, destinations, self._unbound, self.hint, state, overwriting)

        self._bind((), None)
        for node in graph.nodes:
            if group := self._groups.get(node):
                if group.root is node:
                    self._lower_group(group)
            elif node.outputs[0] not in self._views:
                self._views.update(zip(node.outputs, self._lower(node.op, node), strict=True))
        self.outputs = [self._copy(self._view(w), view, w) if view else self._in_memory(w) for w, view in wanted]
        context.pinned.update(view.buffer for view in (*inputs, *self.outputs))

    def _view(self, wire: Wire) -> View:
        if wire not in self._views:  # a fused node may read a constant before its turn
            (self._views[wire],) = self._lower(wire.producer.op, wire.producer)
        return self._views[wire]

    def _in_memory(self, wire: Wire) -> View:
        view = self._view(wire)
        return self._copy(view, View.temporary(wire.fact), wire) if isinstance(view.buffer, Positions) else view

    def _call(self, builder: KernelBuilder, order: Order) -> None:
        if any(size == 0 for axis, size in enumerate(builder.shape) if axis not in builder.reduced):
            return
        self.steps.append(builder.finish(order, self._trip))

    def _copy(self, source: View, target: View, wire: Wire, *, overwrites: bool = False) -> View:
        """One that `overwrites` what earlier kernels read keeps its turn, since bands interleave those kernels."""
        if not source.is_same_place(target) and (overwrites or not self._store_twice(source, target)):
            # Types that generated code cannot compute with still move as bits.
            is_plain = storage_dtype(source.dtype) is not None and storage_dtype(source.dtype) == source.dtype
            place = target if is_plain else target.as_words()
            builder = KernelBuilder(place.shape, (), [wire.producer.origin])
            builder.store(place, builder.read(source) if is_plain else builder.load(source.as_words()))
            self._call(builder, layout.order_of(place, self.hint))
        return target

    def _store_twice(self, source: View, target: View) -> bool:
        """Spare a copy, if a kernel that has just computed `source` can store to `target` as well."""
        for back, step in enumerate(self.steps[: -_NEAR_STEPS - 1 : -1], 1):
            if not isinstance(step, LoopNest):
                break
            if both := step.with_copy(source, target):
                self.steps[-back] = both
                return True
            if step.views_on(target.buffer) or any(view.buffer is source.buffer for view in step.written):
                break
        return False

    def _bind(self, symbols: tuple[str, ...], source: View | None) -> None:
        self._unbound.difference_update(symbols)
        ready: list[Guard] = [guard for guard in self._unchecked if self._unbound.isdisjoint(guard.symbols)]
        self._unchecked = tuple(guard for guard in self._unchecked if self._unbound & guard.symbols)
        if symbols or ready:
            self.steps.append(Bind(symbols, source, tuple(ready)))

    # Nodes that compute

    def _lower_group(self, group: Group) -> None:
        shape, rank = group.shape, len(group.shape)
        reduced = group.rows[1] if group.rows else ()
        tables = {node.inputs[0] for node in group.nodes if isinstance(node.op, ops.Gather)}
        factors: list[View] = []
        if group.contraction:
            shape, factors = self._factors(group.contraction)
            reduced = tuple(range(rank, len(shape)))
            order = layout.contraction_order(factors[0], factors[1], rank, self.hint, self.context.target.lanes(F32))
        else:
            order = layout.pointwise_order(shape, [self._view(w) for w in group.inputs if w not in tables], self.hint)

        def spanning(view: View) -> View:
            return view.rearranged([*range(rank), *[None] * (len(shape) - rank)])

        builder = KernelBuilder(shape, reduced, [node.origin for node in group.nodes])
        terms: dict[Wire, int] = {}

        def term_of(wire: Wire) -> int:
            if wire not in terms:
                terms[wire] = builder.read(spanning(self._view(wire)))
            return terms[wire]

        for node in group.nodes:
            dtype = node.output.dtype
            match node.op:
                case Contraction():
                    term = _sum_of_products(builder, node.op, factors, dtype)
                case ops.Reduce(combiner):
                    term = builder.add(Reduction(combiner, (term_of(node.inputs[0]),), dtype))
                case ops.Gather(axis):
                    table = spanning(self._table(node))
                    term = builder.look_up(table, axis, term_of(node.inputs[1]), node.origin)
                case ops.Elementwise(function):
                    cost = self.hint(function.cost.operations + 4 * function.cost.divides)
                    operands = tuple(map(term_of, node.inputs))
                    term = builder.add(Apply(function.name, operands, dtype, cost, counts=function.cost))
            terms[node.output] = term
        for wire in group.outputs:
            self._views[wire] = self._placement.allocate(wire, tuple(axis for axis in order if axis < rank))
            builder.store(spanning(self._views[wire]), terms[wire])
        self._call(builder, order)

    def _table(self, node: Node[ops.Gather]) -> View:
        """What a gather reads from. If that is a copy, the later gathers get the same one."""
        table = node.inputs[0]
        view, gathers = self._in_memory(table), sum(reader.op == node.op for reader in self.graph.readers[table])
        if order := layout.order_for_table(view, node, gathers, self.hint):
            view = self._views[table] = self._copy(view, View.temporary(view.fact, order), node.output)
        return view

    def _factors(self, node: Node[Contraction]) -> tuple[Shape, list[View]]:
        """The loop space of a contraction, and its operands laid over that. A scale has the first one's labels."""
        op = node.op
        labels, results = op.result + op.summed, len(op.result)
        if isinstance(op, SumInBlocks):
            x, *others = map(self._view, node.inputs)
            x = x if lies_in_words(x) else self._copy(x, View.temporary(x.fact), node.output)
            factors = block_factors([x, *others])
            return node.output.shape + factors[0].shape[results:], factors
        a, b, *scale = (
            self._view(wire).rearranged([own.index(label) if label in own else None for label in labels])
            for wire, own in zip(node.inputs, itertools.cycle(op.operands), strict=False)
        )
        if isinstance(op, SumByWords):
            axis, count = labels.index(op.along), I32.itemsize // a.dtype.itemsize
            order = (*(other for other in layout.order_of(a, self.hint) if other != axis), axis)
            words = as_words(a, axis, count)
            words = words or as_words(self._copy(a, View.temporary(a.fact, order), node.output), axis, count)
            assert words
            a, b = words, weights_as_words(b, axis, count)
        elif better := layout.order_for_copy(a, b, results, self.hint):
            b = self._copy(
                b, layout.with_odd_pitch(b.fact, better, self.hint, self.context.target.caches.line), node.output
            )
        return node.output.shape + a.shape[results:], [a, b, *scale]

    # Other nodes, each giving the views of its outputs

    @singledispatchmethod
    def _lower(self, op: Op, node: Node[Any]) -> list[View]:
        body = native_body(node)
        return self._in_c(node, body) if body else self._on_host(node)

    def _in_c(self, node: Node[Any], body: CFunction) -> list[View]:
        def dense(view: View) -> View:
            is_dense = view.strides == View.dense(view.buffer, view.fact).strides
            return view if is_dense and not isinstance(view.buffer, Positions) else View.temporary(view.fact)

        inputs = [self._copy(x, dense(x), node.outputs[0]) for x in map(self._view, node.inputs)]
        places = self._allocate_plainly(node.outputs)
        outputs = list(map(dense, places))
        self.steps.append(NativeCall(node, body, tuple(inputs), tuple(outputs)))
        return [self._copy(*move) for move in zip(outputs, places, node.outputs, strict=True)]

    def _on_host(self, node: Node[Any]) -> list[View]:
        """An operator with no native form runs in NumPy."""
        if any(wire.dtype.hasobject for wire in node.inputs + node.outputs):
            raise CompileError(f'"{node.origin}" works on strings or objects. Cut it off with inputs= or outputs=.')
        self.steps.append(HostRun(node, tuple(map(self._in_memory, node.inputs))))
        self._bind(node.op.binds, None)
        views = self._allocate_plainly(node.outputs)
        self.steps.append(HostFetch(tuple(views)))
        return views

    @_lower.register
    def _constant(self, op: ops.Constant, node: Node[Any]) -> list[View]:
        return [self.context.constant(op)]

    @_lower.register
    def _setting(self, op: Setting, node: Node[Any]) -> list[View]:
        return [self.context.settings.view(op)]

    @_lower.register
    def _iota(self, op: ops.Iota, node: Node[Any]) -> list[View]:
        return [View.counting((op.count,))]

    @_lower.register
    def _sizes(self, op: ops.Sizes, node: Node[Any]) -> list[View]:
        assert op.dtype == I64, "`prepare` leaves only single int64 sizes"
        (size,) = op.values
        return [View.counting(op.shape, size)]

    @_lower.register
    def _entropy(self, op: ops.Entropy, node: Node[Any]) -> list[View]:
        view = View.temporary(node.output.fact)
        self.steps.append(NextSeed(view))
        return [view]

    @_lower.register
    def _measure(self, op: ops.Measure, node: Node[Any]) -> list[View]:
        view = self._in_memory(node.inputs[0])
        self._bind(op.binds, view)
        return [view]

    @_lower.register
    def _reindex(self, op: ops.ViewOp, node: Node[Any]) -> list[View]:
        source, shape = self._view(node.inputs[0]), node.output.shape
        view = source.through(op, shape)
        if view is None:
            room = self._placement.allocate_reshaped(node, layout.order_of(source, self.hint))
            view = self._copy(source, room, node.output).reshape(shape)
        assert view is not None
        return [view]

    @_lower.register
    def _concat(self, op: ops.Concat, node: Node[Any]) -> list[View]:
        pieces = list(map(self._view, node.inputs))
        order = layout.join_order(self.graph, node.output, pieces, self.hint, self.context.target.lanes(F32))
        whole = self._placement.allocate(node.output, order)
        # Padding comes last, so that the kernel that has just computed a piece can store it too.
        placed = zip(pieces, op.starts(node.input_facts), strict=True)
        for piece, start in sorted(placed, key=lambda pair: isinstance(pair[0].buffer, Weights)):
            self._copy(piece, whole.narrow(op.axis, start, piece.shape[op.axis]), node.output)
        return [whole]

    @_lower.register
    def _delay(self, op: ops.Delay, node: Node[Any]) -> list[View]:
        (history, chunk), joined = map(self._view, node.inputs), node.outputs[0]
        order, past, frames = layout.order_of(chunk, self.hint), history.shape[op.axis], chunk.shape[op.axis]
        if ring := self._placement.ring(node, order):
            whole = ring.joined
            self._copy(chunk, ring.chunk, joined)
            self._copy(*ring.upkeep, joined)
        else:
            whole = self._placement.allocate(joined, order)
            self._copy(history, whole.narrow(op.axis, 0, past), joined)
            self._copy(chunk, whole.narrow(op.axis, past, frames), joined)
        return [whole, whole.narrow(op.axis, frames, past)]

    @_lower.register
    def _scatter(self, op: ops.Scatter, node: Node[Any]) -> list[View]:
        if not computes_natively(node):
            return self._on_host(node)
        data, indices, updates = map(self._view, node.inputs)
        order = layout.pointwise_order(data.shape, [data], self.hint)
        result = self._copy(data, self._placement.allocate(node.output, order), node.output)
        if self._state and node in self._state.journalled:
            self.steps += self._state.journal.record(result, op.axis, indices, updates.shape, order, node.origin)
        if result.is_same_place(data):
            self.steps.append(Fence())
        # Only updates along the axis can collide, so that axis alone must be walked in order.
        builder = KernelBuilder(updates.shape, [] if isinstance(op, DistinctScatter) else [op.axis], [node.origin])
        builder.scatter(result, op.axis, builder.read(indices), builder.read(updates), op.combine)
        self._call(builder, order)
        return [result]

    @_lower.register
    def _argsort(self, op: ops.Argsort, node: Node[Any]) -> list[View]:
        x, (result,) = self._in_memory(node.inputs[0]), self._allocate_plainly(node.outputs)
        if x.strides[-1] not in (0, 1):  # each row is read twice
            x = self._copy(x, View.temporary(x.fact), node.output)
        axis = len(x.shape) - 1
        builder = KernelBuilder(x.shape, [axis], [node.origin])
        positions = builder.load(View.counting(x.shape[-1:]).rearranged([*[None] * axis, 0]))
        builder.scatter(result, axis, builder.rank(x, descending=op.descending), positions, None)
        self._call(builder, tuple(range(axis + 1)))
        return [result]

    @_lower.register
    def _descend(self, op: Descend, node: Node[Any]) -> list[View]:
        keys, nodes, groups, values = map(self._in_memory, node.inputs)
        if keys.shape[1] != 1 and keys.strides[1] != 1:
            keys = self._copy(keys, View.temporary(keys.fact), node.output)
        result = View.temporary(node.output.fact)
        self._call(descent(op, [keys, nodes, groups, values], result, node.origin), (0, 1))
        return [result]

    def _nested(
        self,
        body: Graph,
        inputs: Sequence[View],
        outputs: Sequence[View],
        trip: Dim = 0,
        homes: Iterable[Home] = (),
    ) -> list[Step]:
        places = {wire: view for home in homes for wire, view in home.places.items()}
        return Lowering(body, inputs, outputs, self.context, trip=trip, places=places).steps

    def _homes(self, body: Graph, count: int, varying: Sequence[str] = ()) -> list[Home]:
        overwriting, pairs = self.context.overwriting(body), zip(body.inputs[:count], body.outputs, strict=False)
        return [Home(old, new, varying, overwriting) for old, new in pairs]

    def _allocate_plainly(self, wires: Sequence[Wire]) -> list[View]:
        return [self._placement.allocate(wire, tuple(range(wire.rank))) for wire in wires]

    @_lower.register
    def _scan(self, op: ops.Scan, node: Node[Any]) -> list[View]:
        inputs = list(map(self._view, node.inputs))
        if not is_recurrence(op, inputs, self.hint):
            return self._step_by_step(op, node)
        scanned = (view for i, view in enumerate(inputs) if op.is_scanned(i))
        order = layout.pointwise_order(node.outputs[-1].shape, scanned, self.hint)
        outputs = [self._placement.allocate(w, tuple(a - 1 for a in order if a)) for w in node.outputs[: op.carried]]
        outputs += [self._placement.allocate(wire, order) for wire in node.outputs[op.carried :]]
        self._call(recurrence(node, inputs, outputs, self.hint), order)
        return outputs

    def _step_by_step(self, op: ops.Scan, node: Node[Any]) -> list[View]:
        """A carried value that is not updated in place has two slots, which the steps read and write in turn."""
        counter = f"#step{next(self.context.scans)}"
        step = dims.symbol(counter)
        position = op.length - 1 - step if op.reverse else step
        homes, pairs = self._homes(op.body, op.carried), []
        for wire, home in zip(node.inputs, homes, strict=False):
            twice = Fact(wire.dtype, (2, *wire.shape))
            pairs.append(View.temporary(twice) if home.aside else home.before.rearranged([None, *range(wire.rank)]))
            self._copy(self._view(wire), pairs[-1].pick(0), node.outputs[0])
        others = [(i, self._view(wire)) for i, wire in enumerate(node.inputs) if i >= op.carried]
        stacked = self._allocate_plainly(node.outputs[op.carried :])
        inputs = [pair.pick(step % 2) for pair in pairs] + [
            v.pick(position) if op.is_scanned(i) else v for i, v in others
        ]
        outputs = [pair.pick(1 - step % 2) for pair in pairs] + [stack.pick(position) for stack in stacked]
        self.steps.append(Repeat(counter, op.length, self._nested(op.body, inputs, outputs, step, homes)))
        return [pair.pick(op.length % 2) for pair in pairs] + stacked

    @_lower.register
    def _loop(self, op: ops.Loop, node: Node[Any]) -> list[View]:
        """The sizes that change pass from trip to trip through the frame."""
        inputs, blame = list(map(self._view, node.inputs)), node.outputs[0]
        homes = self._homes(op.body, len(node.outputs), op.varying)
        carried = [home.before for home in homes]

        def hand_on(values: Sequence[View]) -> None:
            for home, value in zip(homes, values, strict=False):
                if not value.is_same_place(place := home.view(value.fact)):
                    self.steps += home.room_for(place)
                    self._copy(value, place, blame, overwrites=True)
            shapes = (zip(old.shape, new.shape, strict=True) for old, new in zip(carried, values, strict=False))
            sizes = {str(dim): size for pairs in shapes for dim, size in pairs}
            self.steps += (Assign(name, sizes[name]) for name in op.varying)

        hand_on(inputs)
        outer, results = self.steps, [home.aside or home.after for home in homes]
        body = self._nested(op.body, carried + inputs[len(homes) :], results, homes=homes)
        self.steps = [Bind(op.varying, None, ())] if op.varying else []
        self.steps += with_room(body, [room for home in homes for room in home.room_for(*home.places.values())])
        hand_on(results)
        self.steps = [*outer, While(carried[0], self.steps)]
        self._bind(op.varying, None)
        return carried

    @_lower.register
    def _if(self, op: ops.If, node: Node[Any]) -> list[View]:
        """An output whose size depends on the branch stays where its arm computes it, and the arm tells its size."""
        condition, *inputs = map(self._view, node.inputs)
        varying = [i for i, fact in enumerate(op.results) if not dims.symbols_of(*fact.shape).isdisjoint(op.varying)]
        outputs = {i: self._allocate_plainly([wire])[0] for i, wire in enumerate(node.outputs) if i not in varying}
        arms, own = [], []
        for body in (op.then, op.otherwise):
            own.append({i: View.temporary(body.outputs[i].fact) for i in varying})
            pairs = (pair for i in varying for pair in zip(op.results[i].shape, body.outputs[i].shape, strict=True))
            told = {str(dim): size for dim, size in pairs if str(dim) in op.varying}
            steps = self._nested(body, inputs, [view for _, view in sorted((outputs | own[-1]).items())])
            arms.append([*steps, *itertools.starmap(Assign, told.items())])
        results = {i: Either(own[0][i].buffer, own[1][i].buffer) for i in varying}
        self.steps.append(Branch(condition, arms[0], arms[1], tuple(results.values()), node))
        self._bind(op.varying, None)
        outputs |= {i: View.dense(buffer, op.results[i]) for i, buffer in results.items()}
        return [view for _, view in sorted(outputs.items())]
