"""Loops over time, in the many spellings that exporters use, and near misses of them."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from onnx import TensorProto, helper
from stream_harness import END

COUNTINGS = ("trip", "counter", "while")
READINGS = ("gather", "slice", "sequence")
COLLECTINGS = ("scan_output", "stack", "cat", "grow", "scatter_nd", "scatter_elements")
MISSES = ("backwards", "row_from_data", "unwritten_row", "exit_on_data", "whole_past", "wrapping", "length")


@dataclass(frozen=True)
class Spelling:
    counting: str = "trip"
    reading: str = "gather"
    collecting: str = "stack"
    axis: int = 0
    """Where time is, in the loop."""
    start: int = 0
    """From 1, the first frame is copied, and each trip also reads the input's and the output's frame before its own."""
    chunk: int = 1
    """The frames of a trip. The last may have fewer."""
    miss: str = ""


def loop_over_time(net, x):
    if net.missing():
        return near_miss(net, x)
    chunk = net.stride(x) if net.chance(0.4) else 1
    return loop(net, x, _drawn(net, chunk))


def near_miss(net, x):
    """Right on whole clips, but no stream can compute it."""
    miss = net.pick(*MISSES)
    collecting = net.pick(*COLLECTINGS[4:]) if miss == "unwritten_row" else net.pick(*COLLECTINGS)
    counting = "while" if miss == "exit_on_data" else net.pick(*COUNTINGS)
    return loop(net, x, Spelling(counting, net.pick(*READINGS[:2]), collecting, net.between(0, 2), miss=miss))


def _drawn(net, chunk):
    counting, axis = net.pick(*COUNTINGS), net.between(0, 2)
    if chunk > 1:
        return Spelling(counting, net.pick(*READINGS[1:]), net.pick(*COLLECTINGS[2:]), axis, chunk=chunk)
    return Spelling(counting, net.pick(*READINGS), net.pick(*COLLECTINGS), axis, net.between(0, 1))


def loop(net, x, spelling):
    order = [0, 1]
    order.insert(spelling.axis, 2)
    y = _Loop(net, net.transpose(x.name, *order), spelling).result()
    return net.after(x, net.transpose(y, *np.argsort(order).tolist()), frames=Fraction(spelling.chunk + 2))


class _Loop:
    """`h = tanh(a * h + x[t])`. Rows keep their time axis, except in a list that is stacked."""

    def __init__(self, net, x, spelling):
        self.net, self.x, self.how, self.axis = net, x, spelling, spelling.axis
        self.length = net.op("Squeeze", net.size(x, self.axis))
        self.parts = spelling.reading == "sequence" and net.op("SplitToSequence", x, spelling.chunk, axis=self.axis)

    def result(self):
        net, how = self.net, self.how
        head = net.slice(self.x, 0, 1, axis=self.axis)
        first = net.op("Unsqueeze", net.op("Gather", self.x, 0, axis=self.axis), [self.axis])
        state = first if how.start else net.op("Expand", 0.5, self._shape_of_row())
        initial = [state, net.constant(how.start), *self._empty(head if how.start else None, first)]
        if how.counting == "while":
            trips, starts = net.pick("", END), net.op("Less", how.start, self.length)
        elif net.chance():  # as PyTorch counts a range
            span = net.op("Cast", net.op("Sub", self.length, how.start), to=TensorProto.FLOAT)
            trips, starts = (
                net.op("Cast", net.op("Ceil", net.op("Div", span, float(how.chunk))), to=TensorProto.INT64),
                True,
            )
        else:
            trips, starts = net.op("Div", net.op("Add", self.length, how.chunk - 1 - how.start), how.chunk), True
        net.op("Loop", trips, starts, *initial, body=self._body(len(initial)))
        node = net.nodes[-1]
        node.output.extend([f"{node.name}_t", y := f"{node.name}_y"])
        if how.collecting == "scan_output":
            order = [1, 2]
            order.insert(self.axis, 0)
            y = net.transpose(y, *order)
            return net.op("Concat", head, y, axis=self.axis) if how.start else y
        if how.collecting in ("stack", "cat"):
            return net.op("ConcatFromSequence", y, axis=self.axis, new_axis=int(how.collecting == "stack"))
        return y

    def _shape_of_row(self):
        return self.net.op("Concat", *([1] if i == self.axis else self.net.size(self.x, i) for i in range(3)), axis=0)

    def _empty(self, head, first):
        """What collects the rows, with the first frame if the loop starts after it."""
        net, how = self.net, self.how
        match how.collecting:
            case "scan_output":
                return []
            case "stack" | "cat":
                return [net.op("SequenceConstruct", self._item(first)) if head else net.op("SequenceEmpty")]
            case "grow":
                return [head or net.slice(self.x, 0, 0, axis=self.axis)]
        blank = net.op("ConstantOfShape", net.op("Shape", self.x))
        return [net.op("Identity", self.x) if head or (net.chance(0.3) and not how.miss) else blank]

    def _body(self, carried):
        net, how, first_node = self.net, self.how, len(self.net.nodes)
        trip, going, h, counter, out = (f"{name}_{first_node}" for name in ("trip", "going", "h", "t", "out"))
        t = net.op("Add", net.op("Mul", trip, how.chunk), how.start) if how.counting == "trip" else counter
        drive = self._drive(t, h, out)
        y = net.op("Tanh", net.op("Add", net.op("Mul", self._previous(t, h, out), net.weight() / 2), drive))
        following = net.op("Add", counter, how.chunk)
        goes_on = net.op("Less", following, self.length) if how.counting == "while" else net.op("Identity", going)
        if how.miss == "exit_on_data":
            is_calm = net.op("Less", net.op("ReduceMax", y, keepdims=0), 0.9)
            goes_on = net.op("And", goes_on, net.op("Or", is_calm, net.op("Less", following, 3)))
        outputs = [goes_on, net.op("ReduceMean", y, [self.axis]), following, self._collected(out, t, y)]

        # The network names a node by its place, so those that move into the body need other names.
        nodes, net.nodes[first_node:] = net.nodes[first_node:], []
        names = {node.name: f"body{first_node}_{node.name}" for node in nodes}
        for node in nodes:
            node.name = node.output[0] = names[node.name]
            node.input[:] = [names.get(name, name) for name in node.input]
        info = helper.make_tensor_value_info
        is_list = how.collecting in ("stack", "cat")
        kinds = [(TensorProto.BOOL, []), (TensorProto.FLOAT, None), (TensorProto.INT64, []), (TensorProto.FLOAT, None)]

        def declared(*given):
            infos = [info(name, *kind) for name, kind in zip(given, kinds, strict=True)]
            return [*infos[:3], helper.make_tensor_sequence_value_info(given[3], *kinds[3]) if is_list else infos[3]]

        inputs = [info(trip, TensorProto.INT64, []), *declared(going, h, counter, out)[: 1 + carried]]
        return helper.make_graph(nodes, "body", inputs, declared(*(names[name] for name in outputs)))

    def _drive(self, t, h, out):
        """What a trip takes from the input."""
        net, how = self.net, self.how
        match how.miss:
            case "backwards":
                return self._rows(net.op("Sub", net.op("Sub", self.length, 1), t))
            case "wrapping":
                return self._rows(net.op("Mod", net.op("Add", t, 1), self.length))
            case "row_from_data":
                is_high = net.op("Greater", net.op("ReduceSum", h, keepdims=0), 0.0)
                return self._rows(net.op("Where", is_high, t, net.op("Div", t, 2)))
            case "unwritten_row":
                return net.op("Add", self._rows(t), self._row(out, net.op("Sub", net.op("Sub", self.length, 1), t)))
            case "whole_past":
                past = net.slice(self.x, 0, self._vector(net.op("Add", t, 1)), axis=self.axis)
                return net.op("ReduceMax", past, [self.axis])
            case "length":
                return net.op("Div", self._rows(t), net.op("Cast", self.length, to=TensorProto.FLOAT))
        rows = self._rows(t)
        if how.chunk > 1:  # each frame then needs all of its chunk
            return net.op("Add", rows, net.op("ReduceMean", rows, [self.axis]))
        return net.op("Sub", rows, net.op("Mul", self._rows(net.op("Sub", t, 1)), 0.5)) if how.start else rows

    def _previous(self, t, h, out):
        """The last result: carried, or read back from where it was put."""
        net, how = self.net, self.how
        if not how.start or how.collecting == "scan_output":
            return h
        before = net.op("Sub", t, 1)
        if how.collecting in ("stack", "cat"):
            item = net.op("SequenceAt", out, net.pick(-1, before))
            return net.op("Unsqueeze", item, [self.axis]) if how.collecting == "stack" else item
        return self._row(out, net.pick(-1, before) if how.collecting == "grow" else before)

    def _vector(self, scalar):
        return self.net.op("Unsqueeze", scalar, [0])

    def _row(self, x, t):
        if self.net.chance():
            return self.net.op("Gather", x, self._vector(t), axis=self.axis)
        return self.net.op("Unsqueeze", self.net.op("Gather", x, t, axis=self.axis), [self.axis])

    def _span(self, x, t, axis):
        return self.net.slice(x, self._vector(t), self._vector(self.net.op("Add", t, self.how.chunk)), axis=axis)

    def _rows(self, t):
        match self.how.reading:
            case "gather":
                return self._row(self.x, t)
            case "slice":
                return self._span(self.x, t, self.axis)
        return self.net.op("SequenceAt", self.parts, self.net.op("Div", t, self.how.chunk))

    def _item(self, y):
        return y if self.how.collecting == "cat" else self.net.op("Squeeze", y, [self.axis])

    def _collected(self, out, t, y):
        net, axis = self.net, self.axis
        match self.how.collecting:
            case "scan_output":
                return self._item(y)
            case "stack" | "cat":
                return net.op("SequenceInsert", out, self._item(y))
            case "grow":
                return net.op("Concat", out, y, axis=axis)
        times = self._span(net.positions(out, axis), t, 0)
        if self.how.collecting == "scatter_elements":
            places = net.op("Reshape", times, [-1 if i == axis else 1 for i in range(3)])
            return net.op("ScatterElements", out, net.op("Expand", places, net.op("Shape", y)), y, axis=axis)
        lines = [*(net.positions(out, i) for i in range(axis)), times]  # as PyTorch writes `out[:, t] = y`
        shape = net.slice(net.op("Shape", y), 0, axis + 1, axis=0)
        grids = [net.op("Expand", net.op("Reshape", x, [-1] + [1] * (axis - i)), shape) for i, x in enumerate(lines)]
        return net.op("ScatterND", out, net.op("Concat", *(net.op("Unsqueeze", x, [-1]) for x in grids), axis=-1), y)
