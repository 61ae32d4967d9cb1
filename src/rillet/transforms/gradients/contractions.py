"""The gradient of a contraction is another. Where it reads windows, that is a transposed convolution."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rillet.graph import Dim, Node, dims
from rillet.ops import Einsum, Pad, Reshape, Slice, Transpose, Window, Wire, contract, reshape_groups
from rillet.ops.blocks import BlockProduct
from rillet.ops.layers.blocks import weights_of
from rillet.ops.layers.windowed import Sliding, convolve_transposed
from rillet.transforms.gradients.movement import spread
from rillet.transforms.gradients.table import Bypass, Flow, Gradients, gradient

_Labels: TypeAlias = tuple[Hashable, ...]
"""The labels that make up one axis, outermost first. An axis of size 1 has none."""


@gradient(Einsum)
def einsum(node: Node[Einsum], flow: Flow) -> Gradients:
    def for_side(side: int) -> Wire | Bypass:
        x, labels = node.inputs[side], node.op.operands[side]
        grad, other = _Factor(flow.grad, node.op.result), _Factor(node.inputs[1 - side], node.op.operands[1 - side])
        found = _Convolution.behind(x, labels, grad, other, flow.sources)
        return found.transposed() if found else contract(grad.wire, grad.labels, other.wire, other.labels, labels)

    return [for_side(side) if wanted else None for side, wanted in enumerate(flow.wanted)]


@gradient(BlockProduct)
def block_product(node: Node[BlockProduct], flow: Flow) -> Gradients:
    """As if its input were not rounded, which a file only allows."""
    x, packed, scales, zeros = node.inputs
    rows, weights = range(x.rank - 1), weights_of(packed, scales, zeros)
    grad = contract(flow.grad, [*rows, "n"], weights, ["n", "block", "k"], [*rows, "block", "k"])
    return [grad.reshape(x.shape), None, None, None]


@dataclass(frozen=True)
class _Factor:
    wire: Wire
    labels: _Labels

    def without(self, units: Set[Hashable]) -> _Factor:
        kept = {label: dim for label, dim in self.sizes.items() if label not in units}
        return _Factor(self.wire.reshape(kept.values()), tuple(kept))

    @property
    def sizes(self) -> dict[Hashable, Dim]:
        return dict(zip(self.labels, self.wire.shape, strict=True))

    def size_of(self, labels: Iterable[Hashable]) -> Dim:
        return dims.product(self.sizes[label] for label in labels)

    def grouped(self, axes: Sequence[_Labels]) -> Wire:
        order = [self.labels.index(label) for axis in axes for label in axis]
        return self.wire.transpose(order).reshape(map(self.size_of, axes))

    def unsliced(self, label: Hashable, cut: Slice, length: Dim) -> _Factor:
        if label not in self.labels:
            return self
        return _Factor(spread(self.wire, self.labels.index(label), cut.start, cut.step, length), self.labels)


@dataclass(frozen=True)
class _Slide:
    """A window that the gradient has been traced through. Its number is the label of the axis that it slides along."""

    positions: _Labels
    taps: _Labels
    sliding: Sliding


@dataclass(frozen=True)
class _Convolution:
    """The gradient of `wire`, as a product of `signal` and `kernel` whose windows are yet to be added up."""

    wire: Wire
    axes: tuple[_Labels, ...]
    signal: _Factor
    kernel: _Factor
    slides: tuple[_Slide, ...] = ()

    @classmethod
    def behind(cls, x: Wire, labels: _Labels, grad: _Factor, other: _Factor, ends: Set[Wire]) -> _Convolution | None:
        """Follow `x` back through its views, to the farthest window or padding that one convolution can undo."""
        sizes = [*grad.sizes.items(), *other.sizes.items(), *zip(labels, x.shape, strict=True)]
        units = {label for label, dim in sizes if dim == 1}
        axes = tuple(() if label in units else (label,) for label in labels)
        for signal, kernel in ((grad, other), (other, grad)):
            state: _Convolution | None = cls(x, axes, signal.without(units), kernel.without(units))
            found = None
            while state and state.wire not in ends:
                node = state.wire.producer
                state = state._through(node)
                if state and isinstance(node.op, Window | Pad):
                    found = state
            if found and isinstance(found.signal.size_of(found._shared(kept=True)), int):
                return found
        return None

    def _through(self, node: Node[Any]) -> _Convolution | None:
        op, axes = node.op, list(self.axes)
        if not isinstance(op, Transpose | Reshape | Slice | Window | Pad):
            return None
        (source,), state = node.inputs, self
        match op:
            case Transpose():
                axes = [axes[axis] for axis in op.inverse]
            case Reshape():
                axes = [()] * source.rank
                for old, new in reshape_groups(source.shape, op.shape):
                    if len(old) != 1:
                        return None
                    axes[old[0]] = tuple(label for axis in new for label in self.axes[axis])
            case Slice(axis) if len(axes[axis]) == 1 and self._slide_of(axes[axis]) is None:
                signal, kernel = (x.unsliced(axes[axis][0], op, source.shape[axis]) for x in (self.signal, self.kernel))
                state = replace(self, signal=signal, kernel=kernel)
            case Window(axis, int(size), stride, dilation) if self._convolves(axes[axis], axes[-1]):
                unread = source.shape[axis] - (node.output.shape[axis] - 1) * stride - op.span
                slide = _Slide(axes[axis], axes.pop(), Sliding(size, stride, dilation, 0, -unread))
                axes[axis] = (("slide", len(self.slides)),)
                state = replace(self, slides=(*self.slides, slide))
            case Pad(axis, int(before), after, "constant") if (index := self._slide_of(axes[axis])) is not None:
                slides, old_sliding = list(self.slides), self.slides[index].sliding
                cropped = replace(old_sliding, before=old_sliding.before + before, after=old_sliding.after + after)
                slides[index] = replace(slides[index], sliding=cropped)
                state = replace(self, slides=tuple(slides))
            case _:
                return None
        return replace(state, wire=source, axes=tuple(axes))

    def _slide_of(self, axis: _Labels) -> int | None:
        return next((index for index in range(len(self.slides)) if axis == (("slide", index),)), None)

    def _convolves(self, positions: _Labels, taps: _Labels) -> bool:
        signal, kernel = set(self.signal.labels), set(self.kernel.labels)
        return set(positions) <= signal - kernel and set(taps) <= kernel - signal

    def _shared(self, *, kept: bool) -> _Labels:
        """The labels of both factors that are groups, if `kept`, or else channels that are summed."""
        result = {label for axis in self.axes for label in axis}
        return tuple(x for x in self.signal.labels if x in self.kernel.labels and (x in result) == kept)

    def transposed(self) -> Bypass:
        signal, kernel, slides = self.signal, self.kernel, self.slides
        result = [label for axis in self.axes for label in axis]
        groups, channels = self._shared(kept=True), self._shared(kept=False)
        batch, filters = (tuple(x for x in result if x in f.labels and x not in groups) for f in (signal, kernel))
        count = signal.size_of(groups)
        assert isinstance(count, int)
        y = convolve_transposed(
            signal.grouped([batch, groups + channels, *(slide.positions for slide in slides)]),
            kernel.grouped([groups + channels, filters, *(slide.taps for slide in slides)]),
            None,
            [slide.sliding for slide in slides],
            groups=count,
        )
        sizes = {label: (kernel.sizes | signal.sizes)[label] for label in batch + groups + filters}
        sizes |= {("slide", index): dim for index, dim in enumerate(y.shape[2:])}
        return Bypass(self.wire, _Factor(y.reshape(sizes.values()), tuple(sizes)).grouped(self.axes))
