"""An Einsum as a Conv where it is one, and otherwise as a MatMul."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rillet.formats.onnx.writer.movement import arranged
from rillet.formats.onnx.writer.sliding import unwindowed, with_attributes
from rillet.formats.onnx.writer.table import kernel_dtype, standard, with_kernels, writer
from rillet.graph import F32, Dim, Fact, Node, dims
from rillet.ops import Einsum, Wire

Labels = Sequence[int]


@dataclass(frozen=True)
class _Product:
    a: Wire
    a_labels: Labels
    b: Wire
    b_labels: Labels
    result: Labels
    sizes: Mapping[int, Dim]

    @property
    def swapped(self) -> _Product:
        return _Product(self.b, self.b_labels, self.a, self.a_labels, self.result, self.sizes)

    @property
    def shared(self) -> list[int]:
        return [label for label in self.result if label in self.a_labels and label in self.b_labels]

    @property
    def summed(self) -> list[int]:
        return [label for label in self.a_labels if label not in self.result]

    @property
    def rows(self) -> list[int]:
        return [label for label in self.a_labels if label not in self.b_labels]

    @property
    def columns(self) -> list[int]:
        return [label for label in self.result if label not in self.a_labels]

    def size(self, labels: Labels) -> Dim:
        return dims.product(self.sizes[label] for label in labels)

    def finished(self, y: Wire, groups: Sequence[Labels]) -> Wire:
        """From one axis for each group of labels to the result's axes."""
        labels = [label for group in groups for label in group]
        return arranged(y.reshape(self.sizes[label] for label in labels), labels, [[label] for label in self.result])


@writer(Einsum)
def einsum(node: Node[Einsum]) -> Wire:
    (a, b), op = node.inputs, node.op
    product = _Product(a, op.left, b, op.right, op.result, op.label_sizes(node.input_facts))
    if a.value is not None or (b.value is None and op.result and op.result[-1] not in op.right and product.columns):
        product = product.swapped
    y = _convolution(product) or _convolution(product.swapped) or _matrix_product(product)
    return y.astype(node.output.dtype)


def _convolution(p: _Product) -> Wire | None:
    """With `a` as the signal. Its axes that are neither batch nor channels are space, with a kernel of 1 if need be."""
    groups = p.size(p.shared)
    if kernel_dtype(p.a.dtype) != F32 or not isinstance(groups, int) or dims.symbols_of(*p.b.shape) or 0 in p.b.shape:
        return None
    x, found = unwindowed(p.a)
    slidings = {p.a_labels[sliding.axis]: sliding for sliding in found}
    taps = {label: p.a_labels[sliding.taps] for label, sliding in slidings.items()}
    if not set(taps) <= set(p.rows) or not set(taps.values()) <= set(p.summed):
        return None
    channels = [label for label in p.summed if label not in taps.values()]
    if not slidings and not _is_pointwise_convolution(p):
        return None
    batch = [label for label in p.rows if label not in slidings][:1]
    if batch and slidings and p.rows[0] != batch[0] and p.sizes[batch[0]] != 1:
        batch = []
    space = [label for label in p.rows if label not in batch]
    if len(space) > 2:
        space = [label for label in space if label in slidings or p.sizes[label] != 1] or space[-1:]

    x = arranged(x, p.a_labels, [batch, p.shared + channels, *([label] for label in space)])
    x, attributes = with_attributes(x, [slidings.get(label) for label in space], 0)
    kernel = [[taps[label]] if label in taps else [] for label in space]
    weights = arranged(p.b, p.b_labels, [p.shared + p.columns, channels, *kernel])
    made = [batch, p.shared + p.columns, *([label] for label in space)]
    fact = Fact(F32, tuple(map(p.size, made)))
    return p.finished(standard("Conv", fact, x.astype(F32), weights.astype(F32), group=groups, **attributes), made)


def _is_pointwise_convolution(p: _Product) -> bool:
    """Fixed weights that mix the channels of `[batch, channels, *space]`."""
    has_space = len(p.rows) > 1 and p.a_labels[0] == p.rows[0] and p.a_labels[-1] == p.rows[-1] == p.result[-1]
    return p.b.value is not None and has_space and p.size(p.rows[1:]) != 1


def _matrix_product(p: _Product) -> Wire:
    """MatMul broadcasts its leading axes, so symbolic axes need never be merged, which could stop them streaming."""
    a, b = with_kernels(p.a), with_kernels(p.b)
    if p.size(p.rows) == p.size(p.columns) == 1 or not p.summed:  # many tiny products are slow
        order = [[label] for label in p.a_labels] + [[label] for label in p.columns]
        terms = arranged(a, p.a_labels, order) * arranged(b, p.b_labels, order)
        sums = terms.sum(order.index([label]) for label in p.summed)
        return p.finished(sums, [group for group in order if group[0] in p.result])

    def innermost(labels: list[int]) -> list[int]:
        return labels if isinstance(p.size(labels), int) else labels[-1:]

    columns = innermost(p.columns)
    is_one_matrix = not p.shared and columns == p.columns
    rows = p.rows[-1:] if is_one_matrix else innermost(p.rows)
    outer = p.rows[:-1] if is_one_matrix else [label for label in p.result if label not in rows + columns]
    leading = [[label] for label in outer]
    a = arranged(a, p.a_labels, [*leading, rows, p.summed])
    b = arranged(b, p.b_labels, [*([] if is_one_matrix else leading), p.summed, columns])
    made = [*leading, rows, columns]
    return p.finished(standard("MatMul", Fact(a.dtype, tuple(map(p.size, made))), a, b), made)
