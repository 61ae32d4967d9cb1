"""The element of any wire at a symbolic position."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from rillet.graph import Dim, Expr, Input, LoadError, Node, Scope, Shape, dims, scope
from rillet.graph.facts import BOOL, I64, is_float
from rillet.ops import elementwise as mini
from rillet.ops.assembly import Gather, Scatter
from rillet.ops.control import Scan
from rillet.ops.elementwise import Elementwise
from rillet.ops.positions.arithmetic import Trust, Value, applied, is_zero, number
from rillet.ops.positions.constants import Pattern, of_sizes, pattern_of
from rillet.ops.positions.folds import Fold
from rillet.ops.positions.movement import MOVES, Element, broadcast_from, gathered, source_of
from rillet.ops.positions.reals import Real
from rillet.ops.positions.regions import EVERYWHERE, Region
from rillet.ops.positions.trees import Select, Tree, bind, bind_all, choose, conditions, leaves, pieces, select
from rillet.ops.reductions import Einsum, Reduce
from rillet.ops.sources import Constant, Iota, Measure, Sizes
from rillet.ops.views import known, with_dim
from rillet.ops.wire import Wire

_DEEPEST = 96  # nodes, each of which takes a few frames of Python's stack
_MOST_LEAVES = 24
_MOST_UNROLLED = 12
_UNKNOWN = "#u"

_of_scope: WeakKeyDictionary[Scope, dict[Trust, Positions]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Formula:
    """A wire's element at `position`, whose coordinates range over `region`."""

    tree: Tree[Value]
    position: Shape
    region: Region


def symbols_in(tree: Tree[Value]) -> frozenset[str]:
    values = (x.numerator if isinstance(x, Real) else x for x in leaves(tree))
    return dims.symbols_of(*conditions(tree), *(x for x in values if isinstance(x, Expr)))


def is_exact(tree: Tree[Value]) -> bool:
    """Whether positions and sizes decide it. If not, it may still be bounded, as an index that is clamped is."""
    return None not in leaves(tree) and not any(name.startswith(_UNKNOWN) for name in symbols_in(tree))


def as_size(tree: Tree[Value]) -> Dim | None:
    """One dim for an element of sizes alone, if it is a whole number, and its pieces differ by constants."""
    match tree:
        case Select(condition, then, otherwise):
            a, b = as_size(then), as_size(otherwise)
            if a is None or b is None or not isinstance(a - b, int) or not is_exact(condition):
                return None
            return b + (a - b) * dims.minimum(dims.ramp(condition + 1), 1)
        case float():
            return int(tree) if tree.is_integer() else None
        case Real():
            return as_size(tree.numerator) if tree.is_whole else None
    return tree if is_exact(tree) else None


def when_proved(x: Real, region: Region) -> bool:
    return all(map(region.proves, [*x.limits, *x.margins(region)]))


def positions_in_scope(trust: Trust = when_proved) -> Positions:
    """One analysis for all that is asked while a graph is built, since chains of index arithmetic overlap."""
    return _of_scope.setdefault(scope.current_scope(), {}).setdefault(trust, Positions(trust))


class Positions:
    """An integer that is not known, because data decide it or its formula is too large, is a symbol of its own."""

    def __init__(self, trust: Trust, assumed: Region = EVERYWHERE) -> None:
        """`assumed` is what the caller guarantees of the sizes."""
        self.trust, self.assumed = trust, assumed
        self._trees: dict[tuple[Element, Region], Tree[Value]] = {}
        self._unknowns: dict[Element, Dim] = {}
        self._patterns: dict[Wire, Pattern | None] = {}
        self._positional: dict[Node[Any], bool] = {}
        self._entries: dict[Wire, Pattern] = {}
        """In a loop's body, its inputs."""
        self._depth = 0

    def formula(self, wire: Wire) -> Formula:
        region, position = self.assumed.with_axes(wire.shape)
        return Formula(self.at(Element(wire, position), region), position, region)

    def is_positional(self, wire: Wire, depth: int = _DEEPEST) -> bool:
        """Whether only constants and sizes go into it. This is a quick way to turn data away."""
        node = wire.producer
        if node not in self._positional and depth:
            is_source = isinstance(node.op, Constant | Sizes | Iota) or wire in self._entries
            inputs = (self.is_positional(x, depth - 1) for x in node.inputs)
            self._positional[node] = is_source or (bool(node.inputs) and all(inputs))
        return self._positional.get(node, False)

    def at(self, element: Element, region: Region) -> Tree[Value]:
        if (element, region) not in self._trees:
            self._depth += 1
            try:
                tree = self._tree(element, region) if self._depth <= _DEEPEST else None
            except LoadError:  # a dim has grown too long
                tree = None
            finally:
                self._depth -= 1
            found = leaves(tree)
            if len(found) > _MOST_LEAVES:
                tree, found = None, [None]
            if None in found and not is_float(element.wire.dtype):
                tree = bind(tree, region, lambda x, part: self._unknown(element, part) if x is None else x)
            self._trees[element, region] = tree
        return self._trees[element, region]

    def source_of(self, element: Element, region: Region) -> Tree[Element | None]:
        """What an operator that only moves elements has put here. None where that is not known."""
        node, position = element.wire.producer, element.position
        if isinstance(node.op, MOVES):
            return source_of(node, position, region)
        if not isinstance(node.op, Gather):
            return None
        data, axis = node.inputs[0], node.op.axis
        return bind(
            self.at(broadcast_from(node.inputs[1], position), region),
            region,
            lambda index, part: gathered(data, axis, index, position, part) if isinstance(index, int | Expr) else None,
        )

    def _tree(self, element: Element, region: Region) -> Tree[Value]:
        wire, position = element
        node: Node[Any] = wire.producer
        if 0 in wire.shape or (is_float(wire.dtype) and region.extents and not self.is_positional(wire)):
            return None
        match node.op:
            case Constant(value):
                if not dims.symbols_of(*position):
                    return number(value[known(position)])
                if wire not in self._patterns:
                    self._patterns[wire] = pattern_of(value)
                return (pattern := self._patterns[wire]) and pattern(position, region)
            case Sizes(values, shape):
                found = of_sizes(np.array(values, object).reshape(shape), position, region)
                return bind(found, region, lambda x, r: choose(r, x - 1, 1, 0)) if wire.dtype == BOOL else found
            case Iota():
                return position[0]
            case Elementwise():
                return self._pointwise(node, position, region)
            case Reduce():
                return self._reduced(node, position, region)
            case Einsum():
                return self._contracted(node, position, region)
            case Scan(carried=0):
                return self._of_one_step(element, region) if self.is_positional(wire) else None
            case Scan():
                return self._running(element, region)
            case Scatter(combine=None) if self.is_positional(wire):
                return self._scattered(node, position, region)
            case Input() if wire in self._entries:
                return self._entries[wire](position, region)
        return bind(self.source_of(element, region), region, lambda source, r: source and self.at(source, r))

    def _pointwise(self, node: Node[Elementwise], position: Shape, region: Region) -> Tree[Value]:
        def operand(index: int) -> Tree[Value]:
            return self.at(broadcast_from(node.inputs[index], position), region)

        if node.op.function is mini.WHERE:
            return bind(operand(0), region, lambda is_true, r: bind(operand(1 if is_true else 2), r, lambda x, _: x))
        trees, dtype = [], node.inputs[0].dtype
        for index in range(len(node.inputs)):
            if (tree := operand(index)) is None:
                return None
            trees.append(tree)
        return bind_all(trees, region, lambda x, r: applied(node.op, x, dtype, r, self.trust))

    def _reduced(self, node: Node[Reduce], position: Shape, region: Region) -> Tree[Value]:
        (x,), over = node.inputs, node.op.over
        fold = Fold(node.op.combiner, x.dtype, self.trust)
        if places := _few_places({axis: x.shape[axis] for axis in over}):
            terms = (Element(x, tuple(at.get(axis, own) for axis, own in enumerate(position))) for at in places)
            return fold.of_all((self.at(term, region) for term in terms), region)
        return self._folded(fold, Element(x, position), {axis: (0, x.shape[axis]) for axis in over}, region)

    def _contracted(self, node: Node[Einsum], position: Shape, region: Region) -> Tree[Value]:
        """A short one, as when a mask goes through a convolution."""
        op, sizes = node.op, node.op.label_sizes(node.input_facts)
        adding = Fold("add", node.output.dtype, self.trust)
        multiplying = replace(adding, combiner="mul")

        def term(place: dict[int, int]) -> Tree[Value]:
            at = dict(zip(op.result, position, strict=True)) | place
            positions = (tuple(at[label] for label in labels) for labels in op.operands)
            return multiplying.of_all((self.at(x, region) for x in map(Element, node.inputs, positions)), region)

        places = _few_places({label: sizes[label] for label in op.summed})
        return adding.of_all(map(term, places), region) if places else None

    def _running(self, element: Element, region: Region) -> Tree[Value]:
        """A cumulative sum."""
        node, position = element.wire.producer, element.position
        op = node.op
        assert isinstance(op, Scan)
        if not (op.is_running_sum and element.wire.slot == 1):
            return None
        fold, (initial, x) = Fold("add", element.wire.dtype, self.trust), node.inputs
        steps = (position[0], op.length) if op.reverse else (0, position[0] + 1)
        total = self._folded(fold, broadcast_from(x, position), {0: steps}, region)
        return fold.of_all([self.at(broadcast_from(initial, position[1:]), region), total], region)

    def _of_one_step(self, element: Element, region: Region) -> Tree[Value]:
        """A row from a loop that carries nothing, as when a mask is filled row by row."""
        node, (step, *position) = element.wire.producer, element.position
        op, inner = node.op, Positions(self.trust)
        assert isinstance(op, Scan)

        def entry(index: int, at: Shape, part: Region) -> Tree[Value]:
            return self.at(Element(node.inputs[index], (step, *at) if op.is_scanned(index) else at), part)

        inner._entries = {wire: partial(entry, index) for index, wire in enumerate(op.body.inputs)}
        sizes: dict[str, Dim] = {}
        for binder in op.body.binders:
            size = as_size(inner.at(Element(binder.inputs[0], ()), region)) if isinstance(binder.op, Measure) else None
            if size is None or sizes:
                return None
            sizes[binder.op.symbol] = size
            region = region.where(gap := dims.symbol(binder.op.symbol) - size, -gap)
        tree = inner.at(Element(op.body.outputs[element.wire.slot], tuple(position)), region)
        return _substituted(tree, sizes) if is_exact(tree) and not op.body.guards else None

    def _scattered(self, node: Node[Scatter], position: Shape, region: Region) -> Tree[Value]:
        """If all that is written along the axis is one value."""
        (x, indices, updates), axis = node.inputs, node.op.axis
        wider, turn = region.with_axis(count := updates.shape[axis])
        index, update = (self.at(broadcast_from(w, with_dim(position, axis, turn)), wider) for w in (indices, updates))
        if not (is_exact(index) and is_exact(update)) or str(turn) in symbols_in(update):
            return None
        if not all(part.proves(at) and part.proves(x.shape[axis] - 1 - at) for part, at in pieces(index, wider)):
            return None
        hits: Tree[Value] = bind(index, wider, lambda at, r: is_zero(r, at - position[axis]))
        writes = Fold("add", I64, self.trust).over(hits, str(turn), 0, count, region)
        kept = self.at(Element(x, position), region)
        if not is_exact(writes):
            return None
        return bind(writes, region, lambda n, r: select(r, n - 1, lambda _: update, lambda _: kept))

    def _folded(self, fold: Fold, element: Element, ranges: dict[int, tuple[Dim, Dim]], region: Region) -> Tree[Value]:
        """Over a (start, end) of each of some axes."""
        wire, position = element
        if not ranges:
            tree = self.at(element, region) if self.is_positional(wire) else None
            return tree if is_exact(tree) else None
        (axis, (start, end)), *others = ranges.items()
        wider, coordinate = region.with_axis(wire.shape[axis])
        tree = self._folded(fold, Element(wire, with_dim(position, axis, coordinate)), dict(others), wider)
        return fold.over(tree, str(coordinate), start, end, region)

    def _unknown(self, element: Element, region: Region) -> Tree[Value]:
        wire = element.wire
        unknown = self._unknowns.setdefault(element, dims.symbol(f"{_UNKNOWN}{len(self._unknowns)}", signed=True))
        if wire.dtype == BOOL:
            return choose(region, unknown, 1, 0)
        table = wire.producer.inputs[0].value if isinstance(wire.producer.op, Gather) else wire.value
        if table is not None and table.size:
            low, high = int(table.min()), int(table.max())
        elif wire.dtype.kind in "iu" and wire.dtype.itemsize < 4:
            low, high = int(np.iinfo(wire.dtype).min), int(np.iinfo(wire.dtype).max)
        else:
            return unknown
        return low + unknown % (high - low + 1)


def _substituted(tree: Tree[Value], sizes: dict[str, Dim]) -> Tree[Value]:
    match tree:
        case Select(condition, then, otherwise):
            return Select(dims.substitute(condition, sizes), _substituted(then, sizes), _substituted(otherwise, sizes))
        case Real():
            return None if symbols_in(tree) & sizes.keys() else tree
    return dims.substitute(tree, sizes) if isinstance(tree, Expr) else tree


def _few_places(sizes: dict[int, Dim]) -> list[dict[int, int]]:
    """Every position on these axes, or none if there are too many to go through."""
    if dims.symbols_of(*sizes.values()) or math.prod(known(sizes.values())) > _MOST_UNROLLED:
        return []
    return [dict(zip(sizes, at, strict=True)) for at in np.ndindex(known(sizes.values()))]
