"""Loops, branches and variables, in graphs that are built by hand."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from graph_builder import BOOL, FLOAT, INT, Builder, normal

import rillet
from rillet.ops import Concat, Einsum, Gather, Scan

WEIGHTS = normal(7, 4) * 0.5


def recurrent_graph():
    """As `dynamic_rnn` writes it: arrays to read from and write to, and one matrix for the input and the state."""
    g = Builder()
    x = g.input("x", (-1, 2, 3))
    length = g.StridedSlice(g.Shape(x), [0], [1], [1], shrink_axis_mask=1)
    steps = g.Range(0, length, 1)
    source, sink = (g.TensorArrayV3(length, dtype=FLOAT) for _ in range(2))
    filled = g.TensorArrayScatterV3(source, steps, x, f"{source}:1")

    def body(t, state, written, _, source, filled, sink):
        state = g.Tanh(g.MatMul(g.ConcatV2(g.TensorArrayReadV3(source, t, filled), state, 1), WEIGHTS))
        return g.AddV2(t, 1), state, g.TensorArrayWriteV3(sink, t, state, written)

    initial = [0, np.zeros((2, 4)), f"{sink}:1"]
    ends = g.loop("rnn", lambda t, _, __, n, *___: g.Less(t, n), body, initial, [length, source, filled, sink])
    g.TensorArrayGatherV3(sink, steps, ends[2], name="y")
    return g


def recurrence(x):
    states = [np.zeros((2, 4), np.float32)]
    for frame in x:
        states.append(np.tanh(np.hstack([frame, states[-1]]) @ WEIGHTS))
    return np.array(states)[1:]


def test_a_counted_loop_is_a_scan_with_only_the_states_product_inside():
    model = recurrent_graph().load("y")
    (scan,) = (node.op for node in model.recipe.core_graph.nodes if isinstance(node.op, Scan))
    inside = [node for node in scan.body.nodes if isinstance(node.op, Einsum | Gather | Concat)]
    assert [node.inputs[1].shape for node in inside] == [(4, 4)]
    program = model.compile()
    for length in (0, 1, 6):
        np.testing.assert_allclose(
            program.run({"x": normal(length, 2, 3)})["y"], recurrence(normal(length, 2, 3)), atol=1e-5
        )
    assert not program.host_ops


def test_a_counted_loop_streams():
    stream, x = recurrent_graph().load("y", x="T,2,3").pulse("T", 2).compile().stream(), normal(9, 2, 3)
    pieces = [stream.push({"x:0": part}) for part in np.split(x, [1, 6])] + [stream.flush()]
    np.testing.assert_allclose(np.concatenate([piece["y"] for piece in pieces]), recurrence(x), atol=1e-5)


def test_a_loop_saves_as_onnx(tmp_path):
    import onnxruntime

    recurrent_graph().load("y").save(tmp_path / "m.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": normal(5, 2, 3)})
    np.testing.assert_allclose(y, recurrence(normal(5, 2, 3)), atol=1e-5)


def collatz_graph():
    g = Builder()

    def body(n, count):
        is_even = g.Equal(g.FloorMod(n, 2), 0)
        return g.cond(is_even, lambda n: g.FloorDiv(n, 2), lambda n: g.AddV2(g.Mul(n, 3), 1), n), g.AddV2(count, 1)

    g.Identity(g.loop("w", lambda n, _: g.NotEqual(n, 1), body, [g.input("n", (), INT), 0])[1], name="count")
    return g


def test_a_branch_in_a_loop():
    program = collatz_graph().load().compile()
    assert [program.run({"n": n})["count"] for n in (1, 6, 27)] == [0, 8, 111]
    assert not program.host_ops


def test_a_variable_that_grows_steadily_is_native():
    g = Builder()

    def body(i, rows, _):
        last = g.StridedSlice(rows, [-1], [0], [1], end_mask=1)
        return g.AddV2(i, 1), g.ConcatV2(rows, g.AddV2(last, g.Sum(rows, 0)), 0)

    def condition(i, rows, limit):
        return g.LogicalAnd(g.Less(i, 6), g.Less(g.Max(rows, 0), limit))

    g.Identity(g.loop("w", condition, body, [0, [1.0]], [g.input("limit", ())])[1], name="y")
    program = g.load("y").compile()
    for limit, count in {0.0: 1, 10.0: 4, 1e9: 7}.items():
        assert program.run({"limit": limit})["y"].tolist() == [1, 2, 5, 13, 34, 89, 233][:count]
    assert not program.host_ops


def test_a_merge_tells_which_side_it_took():
    g = Builder()
    g.cond(g.input("p", (), BOOL), g.Neg, g.Exp, g.input("x", (2,)), name="m")
    model = g.load("m", "m:1")
    assert [model.recipe.evaluate({"p": p, "x": normal(2)})["m:1"] for p in (False, True)] == [0, 1]


def test_a_dead_branch_need_not_fit_the_shapes():
    g = Builder()
    training = g.PlaceholderWithDefault(False, dtype=BOOL, shape=())
    g.cond(training, lambda x: g.MatMul(x, normal(5, 5)), g.Neg, g.input("x", (2, 3)), name="y")
    np.testing.assert_array_equal(g.load("y").recipe.evaluate({"x": normal(2, 3)})["y"], -normal(2, 3))


def test_assigned_variables_are_state_and_the_others_are_weights():
    g = Builder()
    for name, value in {"total": [1.0, 2.0], "gain": 3.0}.items():
        g.Assign(g.VariableV2(name=name, dtype=FLOAT), value, name=f"{name}/Assign")
    g.Identity(g.AssignAdd("total", g.Mul(g.input("x", (2,)), "gain")), name="y")
    model = g.load("y")
    program, feeds = model.compile(), {"x": np.ones(2, np.float32)}
    stream = program.stream()
    assert [stream.step(feeds)["y"].tolist() for _ in range(2)] == [[4, 5], [7, 8]]
    assert [program.run(feeds)["y"].tolist() for _ in range(2)] == [[4, 5], [4, 5]]
    assert [state.name for state in model.recipe.core_graph.states] == ["total"]


def test_a_variable_with_no_value_is_refused():
    g = Builder()
    g.Assign(g.VariableV2(name="w", dtype=FLOAT), g.RandomUniform([2], dtype=FLOAT), name="w/Assign")
    g.Mul(g.input("x", (2,)), "w", name="y")
    with pytest.raises(rillet.LoadError, match=r'"w" has no stored value.*Freeze'):
        g.load("y")


def rewire(name, position, source):
    return lambda g: g.node(name).input.__setitem__(position, source)


def retype(name, operator):
    return lambda g: setattr(g.node(name), "op", operator)


@pytest.mark.parametrize(
    ("damage", "culprit"),
    [
        (rewire("w/merge1", 1, "gone"), "w/merge1"),
        (rewire("w/merge0", 0, "n"), "w/"),
        (rewire("w/exit1", 0, "w/switch1:1"), "w/exit1"),
        (rewire("w/next1", 0, "w/switch1"), "w/"),
        (rewire("w/switch1", 1, "w/merge0"), "w/"),
        (rewire("count", 0, "w/merge1"), "count"),
        (retype("w/next0", "Identity"), "w/|_"),
        (retype("w/cond", "Identity"), "w/"),
        (retype("w/exit1", "Identity"), "count"),
        (lambda g: g.node("w/enter0").attr.pop("frame_name"), "w/enter0"),
        (lambda g: setattr(g.node("w/enter1").attr["frame_name"], "s", b"other"), "w/"),
        (lambda g: setattr(g.node("w/enter1").attr["is_constant"], "b", True), "w/merge1"),
        (lambda g: g.node("w/switch0").input.pop(), "w/switch0"),
    ],
)
def test_a_malformed_frame_names_a_node(damage, culprit):
    g = collatz_graph()
    damage(g)
    with pytest.raises(rillet.LoadError, match=f'^"[^"]*({culprit})[^"]*" is malformed'):
        g.load("count")


def test_a_tensor_inside_a_branch_is_no_output():
    g = Builder()
    g.Neg(g.Switch(g.input("x", (2,)), g.input("p", (), BOOL)), name="y")
    with pytest.raises(rillet.LoadError, match='"y" lies in a branch'):
        g.load("y")


RUNS_FOR_EVER = """
import signal, sys, rillet
signal.signal(signal.SIGINT, signal.default_int_handler)
program = rillet.load(sys.argv[1]).compile()
program.run({"n": 2})
try:
    print("looping", flush=True)
    program.run({"n": 0})
except KeyboardInterrupt:
    print(program.host_ops, program.run({"n": 6})["count"])
"""


def test_ctrl_c_stops_an_endless_loop_and_leaves_the_program_usable(tmp_path):
    (tmp_path / "m.pb").write_bytes(collatz_graph().graph.SerializeToString())
    command = [sys.executable, "-c", RUNS_FOR_EVER, tmp_path / "m.pb"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "looping\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "[] 8\n"
        finally:
            child.kill()
