"""Models with state: stepped in onnxruntime, and loaded back."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from export_harness import assert_same, loaded, noise, operators, session, traced
from onnx import helper, numpy_helper

import rillet
from rillet.formats.onnx.stateful import recognise_delays
from rillet.formats.onnx.writer import to_model
from rillet.graph.streaming import State
from rillet.ops import Delay, emit_all
from rillet.ops.functions import concatenate
from tests.manual.manual_pages import PAGES

STORED = Path(__file__).with_name("pulsed_v1.onnx")
"""`whole_clip("1,2,T").pulse("T", 4)` as version 1 saved it. Never write it again: it stands for users' files."""


def whole_clip(shape="B,2,T"):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        network (float[B, 2, T] x) => (float[B, 2, U] y) <int64 time = {2}> {
            a = Conv<pads = [2, 2], dilations = [2]>(x, w)
            b = Tanh(a)
            c = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(b)
            y = CumSum(c, time)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(np.sin(np.arange(12, dtype="f4")).reshape(2, 2, 3), "w"))
    return model, rillet.load(model, inputs={"x": shape})


def streamed(model, clip):
    stream = model.compile().stream()
    return np.concatenate([stream.push({"x": clip})["y"], stream.flush()["y"]], 2)


def with_state(function, *states, **facts):
    graph = traced(function, **facts)
    names = (*graph.output_names[: -len(states)], *(state.output_name for state in states))
    return dataclasses.replace(graph, states=states, output_names=names)


def echo(initial=None):
    def run(x, history, total):
        joined, following = emit_all(Delay(1), history, x)
        return [joined[:, :2] + total, -x, following, total + x]

    facts = {"x": "B,2,f32", "state.history": "B,3,f32", "state.started": "B,2,f32"}
    return with_state(run, State("history", initial), State("started"), **facts)


def edited(model, **entries):
    properties = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, properties | {f"rillet.{key}": text for key, text in entries.items()})
    return model


@pytest.mark.parametrize("initial", [None, noise(1, 3)])
def test_states_start_at_zero_in_onnxruntime(initial):
    graph = echo(initial)
    model = to_model(graph)
    onnx.checker.check_model(model, full_check=True)
    runtime, stream = session(model), rillet.load(model).compile().stream()
    state = {
        info.name: np.zeros([4, *info.shape[1:]], "f4") if info.shape else np.array(0)
        for info in runtime.get_inputs()[1:]
    }
    carried = [np.zeros((4, 3), "f4") + (0 if initial is None else initial), np.zeros((4, 2), "f4")]
    for step in range(4):
        x = noise(4, 2, seed=step)
        expected = graph.evaluate([x, *carried])
        results = runtime.run(["y0", "y1", *(f"next.{name}" for name in state)], {"x": x, **state})
        assert_same(results[:2], expected[:2])
        assert_same(stream.step({"x": x}).values(), expected[:2])
        carried, state = expected[2:], dict(zip(state, results[2:], strict=True))


@pytest.mark.parametrize("initial", [None, noise(1, 3)])
def test_states_and_delays_come_back(initial):
    graph = echo(initial)
    model = to_model(graph)
    again = loaded(model)
    assert {"Concat", "Slice"} <= set(operators(model))
    assert (again.input_names, again.output_names) == (graph.input_names, graph.output_names)
    assert [state.name for state in again.states] == ["history", "started"]
    np.testing.assert_equal(again.states[0].initial, initial)
    assert [wire.fact for wire in again.inputs + again.outputs] == [wire.fact for wire in graph.inputs + graph.outputs]
    _, history, following = again.carried[0]
    assert (following.producer.op, following.producer.inputs[0]) == (Delay(1), history)


@pytest.mark.parametrize(
    ("following", "is_delay"),
    [
        (lambda x, history: concatenate([history, x, -x], 0)[4:], True),
        (lambda x, history: concatenate([history, x], 0)[1:4], False),
        (lambda x, history: concatenate([x, history], 0)[2:], False),
        (lambda x, history: concatenate([-history, x], 0)[2:], False),
    ],
)
def test_only_the_end_of_a_state_and_a_chunk_is_a_delay(following, is_delay):
    facts = {"x": "2,f32", "state.history": "3,f32"}
    graph = with_state(lambda x, history: [history, following(x, history)], State("history"), **facts)
    found, feeds = recognise_delays(graph), [noise(2), noise(3)]
    assert any(isinstance(node.op, Delay) for node in found.nodes) == is_delay
    assert_same(found.evaluate(feeds), graph.evaluate(feeds), 0)


def test_a_pulsed_model_loads_as_one(tmp_path):
    original, model = whole_clip()
    pulsed, clip = model.pulse("T", 4), noise(3, 2, 21)
    pulsed.save(tmp_path / "pulsed.onnx")
    onnx.checker.check_model(tmp_path / "pulsed.onnx", full_check=True)
    for inputs in (None, {"x": "3,2,4"}):
        again = rillet.load(tmp_path / "pulsed.onnx", inputs=inputs)
        assert (again.pulse_size, again.delays) == (4, pulsed.delays)
        assert (list(again.inputs), list(again.outputs)) == (["x"], ["y"])
        assert_same([streamed(again, clip)], session(original).run(None, {"x": clip}))


def test_a_whole_clip_model_can_be_pulsed_after_saving(tmp_path):
    (original, model), clip = whole_clip(), noise(1, 2, 13)
    model.save(tmp_path / "whole.onnx")
    pulsed = rillet.load(tmp_path / "whole.onnx").pulse("T")
    assert pulsed.delays == model.pulse("T").delays
    assert_same([streamed(pulsed, clip)], session(original).run(None, {"x": clip}))


def test_the_loop_in_the_manual_gives_the_whole_clip(tmp_path):
    page = PAGES["docs/reference/saved-models.md"]
    exec(next(block.text for block in page.blocks if "def stream" in block.text), example := {})
    original, model = whole_clip("1,2,T")
    model.pulse("T", 4).save(tmp_path / "pulsed.onnx")
    for length in (1, 3, 4, 8, 13):
        clip = noise(1, 2, length)
        for path in (tmp_path / "pulsed.onnx", STORED):
            assert_same([example["stream"](str(path), clip)], session(original).run(None, {"x": clip}))


def test_a_stored_file_of_version_1_opens():
    model, clip = rillet.load(STORED), noise(1, 2, 19)
    assert (model.pulse_size, model.delays) == (4, {"y": 1})
    assert_same([streamed(model, clip)], session(whole_clip()[0]).run(None, {"x": clip}))


def test_some_outputs_can_be_chosen():
    again = loaded(to_model(echo()), outputs=["y1"])
    assert again.output_names == ("y1", "next.state.history", "next.state.started")


def test_cuts_that_would_break_a_stream_are_refused():
    inner = next(node.output[0] for node in onnx.load(STORED).graph.node if node.op_type == "Tanh")
    for cut, cause in [
        ({"outputs": [inner]}, "inner tensor"),
        ({"inputs": {inner: "1,2,4,f32"}}, "inner tensor"),
        ({"outputs": ["next.state.position"]}, "is a state"),
        ({"inputs": {"state.length": "i64"}}, "is a state"),
        ({"inputs": {"x": "1,2,8"}}, "pulsed with 4 frames"),
        ({"inputs": {"x": "1,2,T"}}, "pulsed with 4 frames"),
    ]:
        with pytest.raises(rillet.LoadError, match=cause):
            rillet.load(STORED, **cut)


def test_a_newer_format_is_refused():
    with pytest.raises(rillet.LoadError, match=r"version 2 of rillet's format.*Upgrade"):
        rillet.load(edited(onnx.load(STORED), version="2"))


@pytest.mark.parametrize(
    "entries",
    [
        *({key: text} for key in ("version", "states", "pulsing", "dims", "guards", "bindings") for text in ("{", "0")),
        {"states": json.dumps([{"name": "absent"}])},
        {"states": json.dumps([{"name": "length"}] * 2)},
        {"states": json.dumps([{"name": "length", "initial": "absent", "current": "x"}])},
        {"slices": "[1]"},
    ],
)
def test_damaged_metadata_are_named(entries):
    with pytest.raises(rillet.LoadError, match="metadata"):
        rillet.load(edited(onnx.load(STORED), **entries))


def test_without_metadata_the_states_are_inputs():
    model = onnx.load(STORED)
    del model.metadata_props[:]
    plain = rillet.load(model)
    assert plain.pulse_size is None
    assert {"x", "state.position", "state.length"} < set(plain.inputs)
