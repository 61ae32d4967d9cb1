"""Names that look like code, and numbers at the ends of their range."""

import signal

import numpy as np
import pytest
from onnx import helper, parser
from sturdy_harness import parsed

import rillet
from rillet.codegen.llvm import objects

LOW, HIGH = -(2**63), 2**63 - 1


@pytest.mark.parametrize("name", ['NAME"\n}\ndefine void @NAME() {', "%NAME = \\22 \0;", "NAME\u202e\x1b[2J é"])
def test_no_name_reaches_llvm(name, monkeypatch):
    monkeypatch.setenv("RILLET_CACHE", "off")
    sources, parse = [], objects.llvm.parse_assembly
    monkeypatch.setattr(objects.llvm, "parse_assembly", lambda text, *more: sources.append(text) or parse(text, *more))
    model = parsed("g () => () {}")
    model.graph.input.extend(helper.make_tensor_value_info(name + end, 7, [name]) for end in "xi")
    model.graph.node.append(helper.make_node("Gather", [name + "x", name + "i"], [name], name=name))
    model.graph.output.add(name=name)
    model = rillet.load(model)
    assert model([5, 6], [1, 1, 0])[name].tolist() == [6, 6, 5]
    assert any(sources)
    assert not any("NAME" in text for text in sources)


@pytest.mark.parametrize("kind", ["int8", "int32", "int64"])
@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod<fmod=1>"])
def test_integer_division_never_traps(operator, kind):
    model = rillet.load(parsed(f"g ({kind}[n] a, {kind}[n] b) => (y) {{ y = {operator}(a, b) }}"))
    least = np.iinfo(kind).min
    assert model(np.array([7, least], kind), np.array([0, -1], kind))["y"].tolist() == [0, least * (operator == "Div")]


def test_a_range_may_span_all_of_int64():
    model = rillet.load(parsed("g (int64 a, int64 b, int64 c) => (y) { y = Range(a, b, c) }"))
    for bounds in [
        (LOW, HIGH, 2**62),
        (HIGH, LOW, -(2**62)),
        (HIGH, LOW, 1),
        (-2, HIGH, HIGH),
        (5, LOW, LOW),
        (1, 8, 3),
    ]:
        assert model(*bounds)["y"].tolist() == list(range(*bounds))
    with pytest.raises(rillet.InputError, match="memory"):
        model(LOW, HIGH, 1)


@pytest.mark.parametrize("side", [2**32, 2**40, HIGH])
def test_a_sum_over_more_than_can_be_counted_is_refused(side):
    model = rillet.load(parsed("g (float[1,1] x, int64[2] n) => (y) { wide = Expand(x, n)  y = ReduceSum(wide) }"))
    with pytest.raises(rillet.InputError, match="too large"):
        model([[1.0]], [side, side])
    assert model([[1.0]], [2, 3])["y"] == 6


def test_a_slice_of_at_most_one_broadcasts():
    model = rillet.trace(lambda x: {"y": x - x[..., :1]}, {"x": "B,T,f32"})
    for length in (5, 1, 0):
        x = np.arange(2 * length, dtype=np.float32).reshape(2, length)
        np.testing.assert_array_equal(model(x)["y"], x - x[..., :1])


def test_an_empty_piece_of_one_element_writes_nothing():
    def latest(x, before):
        return {"y": np.concatenate([x[:, :1], before[:, x.shape[1] :]], 1) * 2}

    model, before = rillet.trace(latest, {"x": "B,T,f32", "before": "B,1,f32"}), np.float32([[8], [9]])
    for length in (3, 0):
        x = np.ones((2, length), np.float32)
        np.testing.assert_array_equal(model(x, before)["y"], latest(x, before)["y"])


def test_same_padding_with_a_vast_stride():
    text = 'g (float[1,1,3] x) => (y) { y = MaxPool<kernel_shape=[2], strides=[%d], auto_pad="SAME_UPPER">(x) }'
    assert rillet.load(parsed(text % 2**40))([[[1.0, 2.0, 3.0]]])["y"].tolist() == [[[2]]]


def test_a_complaint_of_the_onnx_library_is_a_load_error():
    model = parsed("g (uint8[2,8] x) => (y) { y = Pack<bits=9>(x) }")
    model.opset_import[0].version = 29
    with pytest.raises(rillet.LoadError):
        rillet.load(model)


def test_a_seed_that_is_no_number_is_a_load_error():
    model = parsed('g (float[2] x) => (y) { y = local.Noise<seed="one">(x) }')
    noise = "Noise<seed>(x) => (y) { y = RandomUniformLike<seed: float = @seed>(x) }"
    model.functions.append(parser.parse_function(f'<domain: "local", opset_import: ["" : 18]> {noise}'))
    with pytest.raises(rillet.LoadError, match='"y/y" is malformed'):
        rillet.load(model)


@pytest.mark.parametrize("name", ["frames", "signal", "hidden", "result"])
def test_only_the_names_of_inputs_and_outputs_must_be_utf8(name):
    text = "g (float[frames] signal) => (result) { hidden = Floor(signal)  result = Abs(hidden) }"
    content = parsed(text).SerializeToString().replace(name.encode(), name[:-1].encode() + b"\xe9")
    if name in ("frames", "hidden"):
        assert (model := rillet.load(content))([-1.0, 2.0])["result"].tolist() == [1, 2]
        assert all(isinstance(node.origin, str) for node in model.recipe.core_graph.nodes)
    else:
        with pytest.raises(rillet.LoadError, match="not UTF-8"):
            rillet.load(content)


def test_a_signal_stops_a_counted_loop_that_would_take_ages():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    step = "b (int64 i, bool c, float a) => (bool d, float b) { d = Identity(c)  b = Neg(a) }"
    program = rillet.load(parsed(f'g (int64 n, float x) => (y) {{ y = Loop<body={step}>(n, "", x) }}')).compile()
    assert program.run({"n": 3, "x": 1.0})["y"] == -1
    usual = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            program.run({"n": HIGH, "x": 1.0})
    finally:
        signal.signal(signal.SIGVTALRM, usual)
    assert program.run({"n": 1000, "x": 1.0})["y"] == 1
