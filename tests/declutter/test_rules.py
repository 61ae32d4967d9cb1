"""Each rule has examples in which it fires, keeps the results, and leaves the operators listed."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from rillet.graph import Op, dims
from rillet.graph.facts import F32, F64, I32, I64
from rillet.graph.streaming import Pulsing, State
from rillet.ops import Broadcast, Delay, Elementwise, If, constant, emit, emit_all
from rillet.ops import elementwise as mini
from rillet.ops import functions as fn
from rillet.ops.bodies import branch, scan, while_loop
from rillet.ops.layers.quantization import dequantize
from rillet.transforms.declutter import declutter, rewrite


def w(*shape):
    return constant(np.random.default_rng(shape).uniform(0.5, 1.5, shape), F32)


@dataclass(frozen=True)
class Doubled(Op):
    def facts(self, inputs):
        return inputs

    def eval(self, inputs):
        return [inputs[0] * 2]

    def declutter(self, node):
        return node.inputs[0] * 2


def in_blocks():
    steps = constant(np.random.default_rng(0).integers(-8, 8, (2, 16, 5)), np.int8)
    return dequantize(steps, w(2, 1, 5)).reshape((32, 5))


def indexed_by_step(x):
    def step(carried, items):
        return [fn.tanh(carried[0] + x.take(items[0], 1))], []

    return scan(step, [w(3)], [fn.arange(x.shape[1])])[0]


def joined_cell(x):
    def step(carried, items):
        return [fn.tanh(fn.matmul(fn.concatenate([items[0], carried[0]], 1), w(5, 2)))], []

    return scan(step, [w(1, 2)], [x])[0]


def known_branch(x):
    node = branch(x.sum() > 0, lambda: [x[1:]], lambda: [-x])[0].producer
    assert isinstance(node.op, If)
    return emit_all(node.op, constant(True), *node.inputs[1:])


def running(step, x):
    """Every state of `state = step(state, item)`."""
    return scan(lambda states, items: ([new := step(states[0], items[0])], [new]), [w(*x.shape[1:])], [x])[1]


def two_states(x):
    def step(states, items):
        return [states[0] + items[0], states[1] * items[1]], [states[0]]

    return scan(step, [w(3), w(3)], [x, -x])[0][:1]


def counted_loop(x):
    def step(carried):
        return [carried[1] < 2, carried[1] + 1, carried[2] + fn.exp(x)]

    return while_loop(step, [constant(True), constant(0), x])[2:]


def tanh_gelu(x):
    return x * 0.5 * (fn.tanh((x + x**3 * 0.044715) * 0.7978846) + 1)


def one_hot(x):
    return x[:, None].equal(constant([1, 2, 3])).astype(F32)


def put(x, indices, updates, combine=None):
    return fn.put_along_axis(x, constant(indices), updates, 0, combine)


# The rule, the inputs, what is computed from them, and the operators left.
EXAMPLES = [
    ("fold_constants", "T", lambda x: x * fn.exp(fn.where(constant(True), w(1), x[:1].sum())), "mul"),
    ("ask_operator", "T", lambda x: emit(Doubled(), x), "mul"),
    ("fold_empty_results", "T,0", fn.exp, "Broadcast"),
    ("scale_gate", "T,3", tanh_gelu, "mul mul add mul sigmoid mul"),
    ("scale_gate", "T,3", lambda x: x * (fn.erf(x / 1.4142135) + 1) * 0.5, "mul erf mul add mul"),
    ("scale_gate", "T,3", lambda x: x * fn.minimum(fn.maximum(x + 1, 0), 2) / 2, "mul add max min mul"),
    ("multiply_in_blocks", "T,32", lambda x: fn.matmul(x, in_blocks()), "BlockProduct"),
    ("subtract_by_adding", "T,3", lambda x: x - w(3), "add"),
    ("merge_scales", "T,3", lambda x: -(x * w(3)) * 3, "mul"),
    ("merge_biases", "T,3", lambda x: (fn.matmul(x, w(3, 4)) + w(4)) * 3 + 1, "Einsum add"),
    ("fold_scale_after_einsum", "T,3", lambda x: fn.maximum(fn.matmul(x, w(3, 4)) + 1, 0) * w(4), "Einsum add max"),
    (
        "fold_scale_before_einsum",
        "1,3,T",
        lambda x: fn.convolve(x * w(3, 1), w(4, 3, 2), pads=[(1, 0)]),
        "Pad Window Einsum",
    ),
    ("drop_neutral_operand", "T", lambda x: fn.maximum(1 * x + 0, -np.inf) / 1, ""),
    ("drop_double_negation", "T,i32", lambda x: ~~x, ""),
    ("select_known_side", "T,3;1,3", lambda x, y: fn.where(constant(False), x, y), "Broadcast"),
    ("multiply_by_reciprocal", "T,3", lambda x: x / w(3), "mul"),
    ("expand_power", "T", lambda x: x**-5, "mul mul mul div"),
    ("expand_power", "T", lambda x: x**0.5, "equal where sqrt abs"),
    ("merge_casts", "T", lambda x: x.astype(F64).astype(I32), "cast"),
    ("drop_empty_pieces", "T;0", lambda x, y: fn.concatenate([y, x, y], 0), ""),
    ("merge_concats", "T;2", lambda x, y: fn.concatenate([y, fn.concatenate([x, y], 0)], 0), "Concat"),
    ("join_neighbours", "T,5", lambda x: fn.concatenate([x[:, 1:3], x[:, 3:]], 1), "Slice"),
    ("drop_idle_pad", "T,0", lambda x: fn.pad(x, 1, 1, 2, value=3), "Broadcast"),
    ("merge_pads", "T,2", lambda x: fn.pad(fn.pad(fn.pad(x, 0, 1, 2), 1, 1, 0), 0, 3, 0), "Pad Pad"),
    ("multiply_without_sum", "T,1;1,3", fn.matmul, "mul"),
    ("absorb_operand_views", "3,T;3,4", lambda x, y: fn.matmul(x.transpose([1, 0]), y), "Einsum"),
    ("absorb_result_views", "T,3", lambda x: fn.matmul(x, w(3, 4)).transpose([1, 0])[None], "Einsum"),
    (
        "split_weights_instead_of_merging",
        "2,T,3",
        lambda x: fn.matmul(x.transpose([1, 0, 2]).reshape((-1, 6)), w(6, 4)),
        "Einsum",
    ),
    ("trim_idle_taps", "1,2,2", lambda x: fn.convolve(x, w(3, 2, 7), pads=[(3, 3)]), "Pad Window Einsum"),
    ("inline_known_branch", "T", known_branch, "Slice Sizes Measure Reshape"),
    ("inline_short_scan", "1,3", lambda x: running(lambda state, item: state * item, x), "mul"),
    ("inline_short_scan", "0,3", lambda x: running(lambda state, item: state * item, x), ""),
    (
        "simplify_shared_inputs",
        "T,3;3",
        lambda x, y: (lambda same: running(lambda state, item: state * y + item * same, x))(y * 1),
        "Scan",
    ),
    ("drop_unread_results", "T,3", two_states, "Scan"),
    ("hoist_invariants", "T,3;3", lambda x, y: running(lambda state, item: state * fn.tanh(y) + item, x), "tanh Scan"),
    ("hoist_invariants", "T", counted_loop, "exp Loop"),
    ("compare_ranges", "T", lambda x: fn.arange(x.shape[0]) < x.shape[0], "Broadcast"),
    ("compare_ranges", "T", lambda x: fn.arange(x.shape[0]) >= x.shape[0], "Broadcast"),
    ("gather_as_view", "T,7", lambda x: x.take(constant([5, 3, 1]), 1), "Slice"),
    (
        "gather_as_view",
        "T,7",
        lambda x: x.take(constant([[0, 1, 2], [4, 5, 6]]), 1),
        "Reshape Window Transpose Reshape",
    ),
    ("gather_as_concat", "T,5", lambda x: x.take(constant([3, 4, 0, 1, 2]), 1), "Slice Slice Concat"),
    ("scatter_as_concat", "5;2", lambda x, y: put(x, [1, 2], y), "Slice Slice Concat"),
    ("scatter_as_concat", "5;2", lambda x, y: put(x, [3, 4], y, "max"), "Slice max Slice Concat"),
    (
        "one_hot_as_gather",
        "T,i64",
        lambda x: fn.matmul(one_hot(x), w(3, 4)),
        "Reshape less_equal less_equal and sub where Reshape Gather Reshape",
    ),
    ("fold_into_table", "9,i64", lambda x: fn.tanh(w(4, 2).take(x, 0) * w(2)), "Reshape Gather"),
    ("sink_broadcasts", "T,1", lambda x: fn.exp(x.broadcast_to((x.shape[0], 4))), "exp Broadcast"),
    ("scale_before_window", "T,3", lambda x: fn.pad(x, 0, 2, 0).windows(0, 3) * w(3, 1), "Pad mul Window"),
    ("sink_transposes", "T,3", lambda x: (x.transpose([1, 0]) * w(3, 1)).transpose([1, 0]), "mul"),
    ("sink_reshapes", "T,6", lambda x: (x.reshape((-1, 2, 3)) * w(2, 3)).reshape(x.shape), "mul"),
    ("reduce_before_arranging", "T,3", lambda x: x.transpose([1, 0]).sum(0), "Reduce Reshape"),
    ("absorb_slice", "T,3", lambda x: fn.pad(x, 0, 2, 2)[:-2], "Pad"),
    ("absorb_slice", "T,3;T,2", lambda x, y: fn.exp(fn.concatenate([x, y], 1))[:, 3:], "exp"),
    ("absorb_slice", "T,3", lambda x: fn.matmul(x, w(3, 4))[:, 1:], "Einsum"),
    ("absorb_slice", "4,3;4,1", lambda x, y: (x * fn.tanh(x + y))[3:], "Slice Slice add tanh mul"),
    ("absorb_slice", "T,4,3", lambda x: fn.tanh(fn.matmul(x, w(3, 2)))[:, 1:2], "Slice Einsum tanh"),
    ("window_at_one_position", "T,3", lambda x: x.windows(1, 3, 2), "Reshape"),
    ("window_at_one_position", "1,2,5", lambda x: fn.convolve(x, w(4, 2, 3), dilations=[2]), "Slice Einsum"),
    ("merge_reshapes", "T,6", lambda x: x.reshape((-1, 2, 3)).reshape([-1]), "Reshape"),
    ("shorten_arrangement", "T,2,3", lambda x: x.transpose([1, 2, 0])[None].transpose([0, 3, 1, 2])[0], ""),
    ("arrange_before_broadcast", "1,3", lambda x: x.broadcast_to((2, 3)).transpose([1, 0]), "Reshape Broadcast"),
    ("merge_broadcasts", "1,1", lambda x: emit(Broadcast((2, 3)), x.broadcast_to((2, 1))), "Broadcast"),
    ("window_of_one_tap", "T", lambda x: x.windows(0, 1, 2), "Slice Reshape"),
    ("scan_what_can_be_foreseen", "3,T", indexed_by_step, "Transpose Reshape Scan"),
    ("split_joined_products", "T,1,3", joined_cell, "Einsum Scan"),
]


def test_every_rule_has_an_example():
    assert {rule.__name__ for rule in rewrite} == {example[0] for example in EXAMPLES}


@pytest.mark.parametrize(("rule", "inputs", "build", "left"), EXAMPLES, ids=[example[0] for example in EXAMPLES])
def test_a_rule_fires_and_keeps_the_results(decluttered, rule, inputs, build, left):
    outcome = decluttered(build, *inputs.split(";"))
    assert rule in outcome.rules
    assert " ".join(outcome.ops) == left


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: x**-0.5,
        lambda x: x**0,
        lambda x: fn.floor(x / 49),
        lambda x: 1 - x + 1e-10,
        lambda x: x + 2.0**23 - 2.0**23,
        lambda x: x * 1e30 * 1e30,
        lambda x: x.astype(I64).astype(F32),
        lambda x: x.astype(np.float16).astype(F32),
        lambda x: emit(Elementwise(mini.MAX), x, constant([np.nan], F32)),
    ],
)
def test_delicate_values_survive(decluttered, build):
    values = np.array([0, -0.0, 1, 0.3, 49, 98, -2.5, 1e-35, 7e4, np.inf, -np.inf, np.nan], F32)
    decluttered(build, "T").agrees_on(values, elementwise=True)


def test_a_half_power_is_pow_not_sqrt(decluttered):
    """NumPy itself takes the square root here, so C's `pow` is the oracle."""
    values = [-math.inf, -0.0, 4, math.inf]
    (roots,) = decluttered(lambda x: x**0.5, "T").after.evaluate([np.array(values, F32)])
    assert roots.tobytes() == np.array([math.pow(value, 0.5) for value in values], F32).tobytes()


@pytest.mark.parametrize(
    ("inputs", "build"),
    [
        ("4", lambda x: [y := fn.exp(x), y[1:]]),
        ("T", lambda x: fn.exp(x).narrow(0, 0, x.shape[0] // 2)),
        ("3,2", lambda x: x.windows(0, 3)),
        ("5", lambda x: x.windows(0, 3, dilation=2)),
    ],
)
def test_what_would_not_get_simpler_stays(decluttered, inputs, build):
    assert not decluttered(build, inputs).rules


def test_delays_and_state_stay(decluttered):
    def step(x, history, unread):
        joined, kept = emit_all(Delay(1), history, x * 1)
        return [joined[:, :1], joined.windows(1, 2, dilation=4).sum(-1), kept, unread + 0]

    outcome = decluttered(step, "3,1", "3,4", "2")
    states, pulsing = (State("history"), State("unread")), Pulsing("T", 1, {}, {}, ())
    pulsed = replace(outcome.before, output_names=("a", "b", "c", "d"), states=states, pulsing=pulsing)
    after = declutter(pulsed)
    (delay,) = (node for node in after.nodes if isinstance(node.op, Delay))
    (_, history, kept), (_, unread, passed_on) = after.carried
    assert (after.inputs, after.output_names) == (pulsed.inputs, pulsed.output_names)
    assert (after.states, after.pulsing) == (states, pulsing)
    assert (delay.inputs, delay.outputs[1], passed_on) == ((history, after.inputs[0]), kept, unread)


def test_an_empty_range_may_start_past_the_end(decluttered):
    def fill_from_third(x):
        return fn.put_along_axis(x, fn.arange(dims.ramp(x.shape[0] - 3)) + 3, w(1), 0)

    decluttered(fill_from_third, "T", lengths=range(6))
