"""Loops that fill lists, or whose tensors change size: one native program serves all lengths."""

import numpy as np
import onnx
import pytest
from onnx_harness import by_onnxruntime, compare, ints, noise, parse

import rillet
from rillet.codegen.ir.nests import LoopNest
from rillet.codegen.ir.steps import Repeat, While, walk
from rillet.codegen.options import Options
from rillet.driver import pipeline
from rillet.graph import dims
from rillet.target.host import host_target

CONSTANTS = {
    "yes": np.array(True), "zero": np.array(0), "one": np.array(1), "two": np.array(2), "minus": np.array(-1),
    "first": ints(0), "second": ints(1), "last": ints(-1), "far": ints(1 << 40), "four": ints(4),
    "nought": np.float32(0), "huge": np.float32(1e9),
}  # fmt: skip

# What a trip can use: its row, that row as a slice, a flag, and a length from 0 to 4 that the row decides.
TRIP = """row = Gather(x, i)  from = Unsqueeze(i, first)  to = Add(from, second)  slice = Slice(x, from, to)
    head = Gather(row, zero)  flag = Greater(head, nought)  positive = Greater(row, nought)
    ones = Cast<to=7>(positive)  n = ReduceSum(ones)"""
COUNTED, UNTIL_HUGE = "on = Identity(c)", "on = Less(head, huge)"
LIST, TENSOR = "seq(float)", "float[?, ?]"
EMPTY, ONE_ROW = "start = SequenceEmpty()", "start = Slice(x, first, second)"
ONE_ITEM = "top = Gather(x, zero)  start = SequenceConstruct(top)"
JOINED, STACKED = "y = ConcatFromSequence<axis=0>(end)", "y = ConcatFromSequence<axis=0, new_axis=1>(end)"
AS_IT_IS = "y = Identity(end)"


def looping(kind, before, step, after, condition=COUNTED):
    """`step` makes `new` from `old`, which is `start` at first and `end` at last."""
    return parse(
        f"""g (float[T, 4] x) => (y) {{ shape = Shape(x)  trips = Gather(shape, zero)  {before}
            [loop] end = Loop(trips, yes, start) <body = b (int64 i, bool c, {kind} old) => (bool on, {kind} new) {{
                {TRIP}  {step}  {condition} }}>
            {after} }}""",
        **CONSTANTS,
    )


def either(kind, then, otherwise="kept = Identity(old)"):
    arms = f"then_branch = t () => ({kind} more) {{ {then} }}, else_branch = e () => ({kind} kept) {{ {otherwise} }}"
    return f"new = If(flag) <{arms}>"


REPEATED = "size = Concat<axis=0>(n, four)  item = Expand(slice, size)"
CROPPED = "corner = Concat<axis=0>(to, n)  origin = Concat<axis=0>(first, first)  item = Slice(x, origin, corner)"
APPEND = " new = SequenceInsert(old, item)"
ATTEND = """new0 = Concat<axis=0>(old, slice)  keys = Transpose(new0)  scores = MatMul(slice, keys)
    weights = Softmax(scores)  mixed = MatMul(weights, new0)  new = Concat<axis=0>(new0, mixed)"""
LOOK_UP = "half = Div(i, two)  seen = Gather(old, half)  item = Add(seen, slice)  new = Concat<axis=0>(old, item)"

APPENDING = {
    "rows until the data end it": (LIST, EMPTY, "item = Neg(row)" + APPEND, STACKED, UNTIL_HUGE),
    "repeated by durations": (LIST, EMPTY, REPEATED + APPEND, JOINED),
    "pieces along the last axis": (
        LIST, EMPTY, "item = Slice(slice, first, n, last)" + APPEND, "y = ConcatFromSequence<axis=-1>(end)",
    ),
    "some rows only": (LIST, ONE_ITEM, either(LIST, "more = SequenceInsert(old, row)"), STACKED),
    "some pieces only": (
        LIST, ONE_ITEM, "p = Slice(row, first, n)" + either(LIST, "more = SequenceInsert(old, p)"), JOINED,
    ),
    "reading the last item": (
        LIST, ONE_ITEM, "seen = SequenceAt(old, minus)  s = ReduceMax(seen)  p = Slice(row, first, to)"
        "  item = Max(p, s)" + APPEND, JOINED, UNTIL_HUGE,
    ),
    "pieces onto a tensor": (TENSOR, ONE_ROW, REPEATED + " new = Concat<axis=0>(old, item)", AS_IT_IS),
    "some rows onto a tensor": (TENSOR, ONE_ROW, either(TENSOR, "more = Concat<axis=0>(old, slice)"), AS_IT_IS),
    "a counted loop that looks back": (TENSOR, ONE_ROW, LOOK_UP, AS_IT_IS),
    "a loop in a loop": (
        TENSOR, ONE_ROW, f"""k = Squeeze(n)  new = Loop(k, yes, old) <body = inner (int64 j, bool d, {TENSOR} before)
        => (bool e, {TENSOR} after) {{ e = Less(head, huge)  after = Concat<axis=0>(before, slice) }}>""", AS_IT_IS,
    ),
    "rows written until the data end it": (
        TENSOR, "start = Neg(x)", "at = Unsqueeze(from, first)  new = ScatterND(old, at, slice)", AS_IT_IS, UNTIL_HUGE,
    ),
}  # fmt: skip
OTHERS = {
    "a cache that attention reads": (TENSOR, ONE_ROW, ATTEND, AS_IT_IS, UNTIL_HUGE),
    "a tensor that shrinks and grows": (
        TENSOR, ONE_ROW, "rest = Slice(old, n, far)  new = Concat<axis=0>(slice, rest, slice)", AS_IT_IS,
    ),
    "crops": (
        LIST, EMPTY, CROPPED + APPEND,
        "half = Div(trips, two)  a = SequenceAt(end, half)  b = SequenceAt(end, minus)  y = Concat<axis=1>(a, a)",
    ),
    "a stack with pushes and pops": (
        LIST, ONE_ITEM, "p = Slice(row, first, n)  pushed = SequenceInsert(old, p)"
        + either(LIST, "more = SequenceErase(pushed, zero)", "kept = SequenceInsert(pushed, row, one)"), JOINED,
    ),
    "sizes from data that agree": (
        LIST, EMPTY, "k = Add(n, four)  item = Slice(row, second, k)" + APPEND,
        "y = ConcatFromSequence<axis=1, new_axis=1>(end)",
    ),
    "masks pasted onto an empty tensor": (
        TENSOR, "start = Slice(x, first, first)",
        "rest = Sub(four, n)  blank = ConstantOfShape(rest)  p = Slice(row, first, n)  line = Concat<axis=0>(blank, p)"
        "  item = Unsqueeze(line, first)  new = Concat<axis=0>(old, item)", AS_IT_IS,
    ),
    "a first trip that stretches": (
        TENSOR, "top = Slice(x, first, second)  start = Slice(top, first, second, last)",
        "wide = Add(old, row)  " + REPEATED + "  new = Concat<axis=0>(wide, item)", AS_IT_IS,
    ),
    "parts of lengths from data": (
        LIST, """signs = Greater(x, nought)  counts = Cast<to=7>(signs)  lengths = ReduceSum<keepdims=0>(counts, last)
        flat = Reshape(signs, last)  values = Reshape(x, last)  chosen = Compress(values, flat)
        parts = SplitToSequence(chosen, lengths)  start = SequenceEmpty()""",
        "part = SequenceAt(parts, i)  item = CumSum(part, zero)" + APPEND, JOINED,
    ),
}  # fmt: skip


def check_lengths(file, lengths, model=None):
    model = model or rillet.load(file)
    assert model.outputs["y"].shape is not None, "it would be compiled anew for each length"
    program = model.compile()
    for length in lengths:
        feeds = {"x": noise(length, 4)}
        feeds["x"][length * 3 // 4, 0] = 2e9
        wanted = by_onnxruntime(file, feeds)
        compare(program.run(feeds).values(), wanted, 1e-4, 1e-4)
    assert not program.host_ops


@pytest.mark.parametrize("name", [*APPENDING, *OTHERS])
def test_one_native_program_serves_all_lengths(name):
    check_lengths(looping(*(APPENDING | OTHERS)[name]), [1, 7, 300, 2])


def test_there_is_no_limit_on_the_trips():
    program, x = rillet.load(looping(*APPENDING["repeated by durations"])).compile(), noise(100_000, 4)
    np.testing.assert_array_equal(program.run({"x": x})["y"], x.repeat((x > 0).sum(1), 0))


@pytest.mark.parametrize("name", APPENDING)
def test_no_trip_copies_what_earlier_ones_wrote(name):
    """No kernel in the loop spans the clip, or a size that passes from trip to trip of it."""
    graph, options = rillet.load(looping(*APPENDING[name])).recipe.core_graph, Options(host_target())
    prepared = pipeline.run(pipeline.preparing(options), graph)
    (node,) = (node for node in prepared.nodes if node.origin == "loop" and node.op.nested_graphs)
    (loop,) = (step for step in pipeline.lowered(prepared, options).steps if isinstance(step, While | Repeat))
    long = {"T", *node.op.binds}
    for nest in (step for step in walk(loop.body) if isinstance(step, LoopNest)):
        few = dict.fromkeys(dims.symbols_of(*nest.shape) - long, 4)
        assert dims.value_of(dims.product(nest.shape), few | dict.fromkeys(long, 10**6)) <= 4**3


@pytest.mark.parametrize("name", ["some pieces only", "a cache that attention reads", "a counted loop that looks back"])
def test_they_save_as_onnx(name, tmp_path):
    file = looping(*(APPENDING | OTHERS)[name])
    rillet.load(file).save(path := tmp_path / "saved.onnx")
    feeds = {"x": noise(40, 4)}
    compare(by_onnxruntime(onnx.load(path), feeds), by_onnxruntime(file, feeds), 1e-5, 1e-5)
    check_lengths(file, [40], rillet.load(path))


def test_items_that_cannot_be_stacked_are_an_error():
    program = rillet.load(looping(LIST, EMPTY, "item = Slice(row, first, n)" + APPEND, STACKED)).compile()
    with pytest.raises(rillet.InputError, match="differ in shape"):
        program.run({"x": noise(9, 4)})


@pytest.mark.parametrize("lengths", [[1, 1], [4, -1], [2**63 - 1, 2**63 - 1, 5]])
def test_lengths_must_add_up(lengths):
    text = "g (float[T] x, int64[N] n) => (y) { parts = SplitToSequence(x, n)  y = SequenceAt(parts, zero) }"
    program = rillet.load(parse(text, **CONSTANTS)).compile()
    assert program.run({"x": np.float32([1, 2, 3]), "n": ints(2, 1)})["y"].tolist() == [1, 2]
    with pytest.raises(rillet.InputError, match="do not add up"):
        program.run({"x": np.float32([1, 2, 3]), "n": ints(*lengths)})


def test_a_use_that_needs_each_item_gets_a_graph_for_its_length():
    each = "mapped = SequenceMap(end) <body = m (float[?, ?] a) => (float[?, ?] b) { b = Neg(a) }>"
    file = looping(LIST, EMPTY, REPEATED + APPEND, each + "  y = ConcatFromSequence<axis=0>(mapped)")
    feeds = {"x": noise(3, 4)}
    compare(rillet.load(file).compile().run(feeds).values(), by_onnxruntime(file, feeds), 0, 0)
