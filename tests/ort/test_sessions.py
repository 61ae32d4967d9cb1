"""`rillet.ort` does what onnxruntime does: each scene is played on both."""

import enum
import inspect
import json
import queue
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import rillet
from rillet import ort
from rillet.driver import compiler

X = np.arange(-2, 4, dtype=np.float32).reshape(2, 3)
PLAIN = "(float[N, 3] x) => (float[N, 3] y, float[N, 3] z) { h = Neg(x) y = Relu(h) z = Abs(x) }"
DEFAULTS = """(float[N, 3] x, float[K] b, int64[2] to) => (float[?, ?] y)
    <float[3] b = {1, 2, 3}, int64[2] to = {-1, 3}> { s = Add(x, b) y = Reshape(s, to) }"""
WEIGHTED = "(float[N, 3] x, float[1] idle) => (float[N, 3] y) <float[3] w = {1, 2, 3}> { y = Mul(x, w) }"
CONTAINERS = """(seq(float[N]) xs, optional(float[3]) p, float[1] k) => (seq(float[N]) ys, optional(float[3]) q)
    <float[1] k = {5}> { ys = SequenceInsert(xs, k) q = Identity(p) }"""


def model_of(text, ir=10):
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["" : 18]> g {text}')


def session(rt, text, options=None, ir=10):
    return rt.InferenceSession(model_of(text, ir).SerializeToString(), options)


def plain(value):
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tolist()
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def assert_alike(scene):
    """The same result, or an exception that a handler for onnxruntime's would catch."""
    try:
        want = plain(scene(onnxruntime))
    except Exception as error:
        kind = getattr(ort.capi, type(error).__name__, type(error))
        assert kind not in (AttributeError, NameError), error
        with pytest.raises(kind):
            scene(ort)
    else:
        assert plain(scene(ort)) == want


def ports(made):
    return [
        list(map(str, args)) for args in (made.get_inputs(), made.get_outputs(), made.get_overridable_initializers())
    ]


@pytest.mark.parametrize(
    ("text", "ir"),
    [
        (DEFAULTS, 10),
        (DEFAULTS, 3),
        (CONTAINERS, 10),
        (
            """(float[N, 3] x, int64[?, -1, "a+b"] k, float[] u, bool s, float16[unk__3] h)
            => (float[?, M] y, float[] z, double[A, B, C] w, int64[?, ?] n, float16[?] i) {
                y = Neg(x) z = Relu(x) w = Cast<to = 11>(k) n = NonZero(x) i = Identity(h)
            }""",
            10,
        ),
    ],
)
def test_inputs_and_outputs_are_spelled_alike(text, ir):
    assert ports(session(ort, text, ir=ir)) == ports(session(onnxruntime, text, ir=ir))


@pytest.mark.parametrize("is_described", [False, True])
def test_the_models_description(is_described):
    model = model_of(PLAIN)
    if is_described:
        model.producer_name, model.domain, model.doc_string, model.model_version = "p", "d", "doc", 7
        model.graph.doc_string = "graph doc"
        onnx.helper.set_model_props(model, {"character": "a\nb\né"})

    def scene(rt):
        meta = rt.InferenceSession(model.SerializeToString()).get_modelmeta()
        return {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")}

    assert scene(ort) == scene(onnxruntime)


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        *((None, {"x": x}) for x in (X, X[::-1], X[:0], X.T, X[0], X.astype("d"), X.astype("i"), None, 1.0, "a")),
        *((None, {"x": x}) for x in ([[1, -2, 3]], [X[0]], [X], [], ((1.0, 2.0, 3.0),))),
        *((None, feeds) for feeds in ({}, {"x": X, "q": X}, {"x": X, "q": None})),
        *((names, {"x": X}) for names in ([], ["z"], ("z", "y", "z"), ["h"], "y")),
    ],
)
def test_feeds_and_names(names, feeds):
    def scene(rt):
        made = session(rt, PLAIN)
        made.run(None, {"x": X})  # so that the feeds meet the quick path too
        return [made.run(names, feeds) for _ in range(2)]

    assert_alike(scene)


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (DEFAULTS, [{"x": X}, {"x": X, "b": X[0]}, {"x": X, "b": X[0, :1], "to": np.array([3, 2])}, {"x": X}]),
        (CONTAINERS, [{"xs": [X[0], X[:, 0]]}, {"xs": [], "p": X[1], "k": X[0, :1]}, {"xs": [X[0]], "p": None}]),
        (CONTAINERS, [{"xs": X}]),
        (CONTAINERS, [{"xs": [np.ones(2)]}]),
        ("(int64 x) => (int64 y) { y = Neg(x) }", [{"x": np.array(3)}, {"x": [3.5]}, {"x": np.array(4)}]),
        ("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }", [{"a": X[0], "b": X[0, :1]}]),
        ("(float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }", [{"a": X[0], "b": X[:, 0]}]),
        ("(float[N] x, int64[M] i) => (float[M] y) { y = Gather(x, i) }", [{"x": X[0], "i": [7]}]),
        ("(float[N] x) => (float[N] y) { y = Unheard(x) }", []),
        ("(float[2] a, float[3] b) => (float[N] y) { y = Add(a, b) }", []),
    ],
)
def test_runs(text, feeds):
    assert_alike(lambda rt: [made.run(None, x) for made in [session(rt, text)] for x in feeds])


@pytest.mark.parametrize("source", ["nowhere.onnx", b"abcdefg", b"", 3])
def test_what_is_no_model(source):
    assert_alike(lambda rt: rt.InferenceSession(source))


def test_a_stream_that_rillet_saved_is_a_plain_model(tmp_path):
    rillet.trace(lambda x: {"y": np.cumsum(x, 0)}, {"x": "T,3"}).pulse("T", 2).save(tmp_path / "m.onnx")

    def scene(rt):
        made = rt.InferenceSession(tmp_path / "m.onnx")
        dtypes = {"tensor(float)": "f", "tensor(double)": "d", "tensor(int64)": "q"}
        return made.run(None, {arg.name: np.ones(arg.shape, dtypes[arg.type]) for arg in made.get_inputs()})

    assert len(scene(ort)) > 1
    assert_alike(scene)


def fixed_sizes(rt, rows):
    options = rt.SessionOptions()
    options.add_free_dimension_override_by_name("N", 2)
    made = session(rt, PLAIN, options)
    return ports(made), made.run(None, {"x": X[:rows]})


def other_weights(rt, text, name, feeds):
    options, value = rt.SessionOptions(), rt.OrtValue.ortvalue_from_numpy(X[1] * 3)
    options.add_initializer(name, value)
    return session(rt, text, options).run(None, feeds)


def terminated(rt):
    options = rt.RunOptions()
    options.terminate = True
    return session(rt, PLAIN).run(None, {"x": X}, options)


def bound(rt, shape):
    made, x, y = session(rt, PLAIN), X.copy(), np.zeros(shape, np.float32)
    binding = made.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x -= 1
    made.run_with_iobinding(binding)
    return y, binding.copy_outputs_to_cpu(), [value.shape() for value in binding.get_outputs()]


def bound_in_place(rt):
    made, value = (
        session(rt, "(float[2, 3] x) => (float[2, 3] y) { y = Add(x, x) }"),
        rt.OrtValue.ortvalue_from_numpy(X.copy()),
    )
    binding = made.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    made.run_with_iobinding(binding)
    made.run_with_iobinding(binding)
    return value.numpy().copy()


def values(rt):
    x = X.copy()
    value = rt.OrtValue.ortvalue_from_numpy(x)
    value.update_inplace(X.T * 2)
    (y,) = session(rt, PLAIN).run_with_ort_values(["y"], {"x": value})
    told = "shape data_type element_type device_name tensor_size_in_bytes is_tensor is_tensor_sequence has_value"
    return x, np.array(y), np.from_dlpack(y).copy(), [getattr(y, name)() for name in told.split()]


def later(rt):
    options, answers = rt.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    made = session(rt, PLAIN, options)
    made.run_async(["y"], {"x": X}, lambda *answer: answers.put(plain(answer)), "mine")
    return answers.get(timeout=60)


@pytest.mark.parametrize(
    "scene",
    [
        lambda rt: fixed_sizes(rt, 2),
        lambda rt: fixed_sizes(rt, 1),
        lambda rt: other_weights(rt, WEIGHTED, "w", {"x": X, "idle": X[0, :1]}),
        lambda rt: other_weights(rt, DEFAULTS, "b", {"x": X}),
        lambda rt: other_weights(rt, DEFAULTS, "b", {"x": X, "b": X[0]}),
        terminated,
        lambda rt: bound(rt, (2, 3)),
        lambda rt: bound(rt, (1, 3)),
        bound_in_place,
        values,
        lambda rt: (made := session(rt, PLAIN)).run_with_iobinding(made.io_binding()),
        lambda rt: session(rt, PLAIN).io_binding().bind_cpu_input("q", X),
        lambda rt: rt.OrtValue.ortvalue_from_numpy(X, "cuda"),
        lambda rt: rt.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[0]),
        lambda rt: rt.SessionOptions().get_session_config_entry("a"),
        lambda rt: [(made := session(rt, PLAIN)).get_providers(), made.get_provider_options(), made.end_profiling()],
    ],
)
def test_options_bindings_and_values(scene):
    assert_alike(scene)


def test_a_run_on_another_thread():
    assert later(ort) == [plain([np.maximum(-X, 0)]), "mine", ""]


def test_terminate_stops_a_loop_that_would_never_end():
    text = """(bool on, float x) => (float y) { y = Loop("", on, x) <body = b (int64 i, bool c, float old)
        => (bool d, float new) { new = Sin(old)  d = LessOrEqual(new, old) }> }"""

    class SetOnceRunning(ort.RunOptions):
        terminate = property(lambda _: next(answers), lambda *_: None)

    answers, made = iter([False, True]), session(ort, text)
    feeds = {"on": np.array(True), "x": np.array(0, np.float32)}
    with pytest.raises(ort.capi.Fail, match="terminate flag"):
        made.run(None, feeds, SetOnceRunning())
    assert made.run(None, feeds | {"on": np.array(False)}) == [0]


def test_a_provider_that_is_missing_gets_a_warning():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        made = ort.InferenceSession(model_of(PLAIN).SerializeToString(), providers=[("CUDAExecutionProvider", {})])
    assert made.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(("wanted", "threads"), [(0, 4), (1, 1), (3, 3)])
def test_threads_reach_the_compiler(wanted, threads, monkeypatch):
    asked, compile_recipe = [], ort.engine.compile_recipe
    monkeypatch.setattr(ort.environment, "usable_cores", lambda: 4)
    monkeypatch.setattr(ort.engine, "compile_recipe", lambda x, n, **more: asked.append(n) or compile_recipe(x))
    session(ort, PLAIN, ort.SessionOptions(intra_op_num_threads=wanted))
    assert asked == [threads]


def test_files_that_options_ask_for(tmp_path):
    options = ort.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    options.optimized_model_filepath = str(tmp_path / "kept.onnx")
    made = session(ort, PLAIN, options)
    assert plain(made.run(None, {"x": X})) == plain(
        onnxruntime.InferenceSession(tmp_path / "kept.onnx").run(None, {"x": X})
    )
    assert [event["name"] for event in json.loads((tmp_path / made.end_profiling()).read_text())] == ["model_run"]


def test_a_seed_makes_random_operators_repeat(monkeypatch):
    monkeypatch.setattr(rillet.runtime.entropy, "_source", None)

    def draw(seed):
        ort.set_seed(seed)
        return plain(session(ort, "(float[N, 3] x) => (float[N, 3] y) { y = RandomNormalLike(x) }").run(None, {"x": X}))

    assert draw(1) == draw(1) != draw(2)


@pytest.mark.parametrize("name", sorted(set(ort.__all__) - {"install"}))
def test_names_are_onnxruntimes(name):
    ours, theirs = getattr(ort, name), getattr(onnxruntime, name)
    if isinstance(ours, enum.EnumType):
        assert ours.__members__ == {key: int(value) for key, value in theirs.__members__.items()}
    elif inspect.isclass(ours):
        for member in (member for member in dir(ours) if not member.startswith("_")):
            if inspect.isfunction(getattr(getattr(theirs, member), "__func__", getattr(theirs, member))):
                assert [*inspect.signature(getattr(ours, member)).parameters] == [
                    *inspect.signature(getattr(theirs, member)).parameters
                ]


def test_defaults_and_exceptions_are_onnxruntimes():
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, kind)(), getattr(onnxruntime, kind)()
        for name in (name for name in dir(theirs) if not name.startswith("_") and not callable(getattr(theirs, name))):
            assert getattr(ours, name) == getattr(getattr(theirs, name), "value", getattr(theirs, name))
    state = vars(onnxruntime.capi.onnxruntime_pybind11_state)
    errors = [name for name, kind in state.items() if inspect.isclass(kind) and issubclass(kind, Exception)]
    assert errors and all(issubclass(getattr(ort.capi, name), rillet.Error) for name in errors)


SCRIPT = """
import importlib.metadata, importlib.util, multiprocessing, sys
import neighbour
import onnxruntime.capi.onnxruntime_pybind11_state as state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.transformers.io_binding_helper import TypeHelper
import onnxruntime

def engine():
    return onnxruntime.InferenceSession.__module__

if __name__ == "__main__":
    assert TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__ == "float32"
    assert state.Fail is Fail and InferenceSession is onnxruntime.InferenceSession
    assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.quantization")
    found = importlib.metadata.distribution("onnxruntime")
    assert found.version == onnxruntime.__version__ and "rillet" in found.metadata["Summary"]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(engine(), pool.apply(engine), *sys.argv[1:])
    sys.exit(3)
"""


def test_an_unchanged_program_and_its_workers_run_on_rillet(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    command = [sys.executable, "-m", "rillet.ort", tmp_path / "script.py", "-m", "a"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.stdout, done.stderr, done.returncode) == ("rillet.ort.session rillet.ort.session -m a\n", "", 3)


def test_installing_late_gets_a_warning(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(sys.modules), pytest.warns(RuntimeWarning, match="imported already"):
        ort.install()
        assert __import__("onnxruntime") is ort


def test_a_label_with_several_sizes_compiles_once(monkeypatch):
    """As in a merged decoder, whose first step is fed caches with a batch of 0 that only the other branch reads."""
    text = """(float[B, T] x, float[B, T] past, bool cached) => (float[B, T] y) {
        y = If<
            then_branch = a () => (float[?, ?] sum) { sum = Add(x, past) },
            else_branch = b () => (float[?, ?] minus) { minus = Neg(x) }
        >(cached)
    }"""
    monkeypatch.setattr(rillet.driver.compiler.Compiler, "specialised", lambda *a, **k: pytest.fail())
    feeds = [{"x": X[:, :n], "past": X[:0, :0], "cached": np.array(False)} for n in (2, 3)]
    feeds.append({"x": X, "past": X, "cached": np.array(True)})
    assert_alike(lambda rt: [made.run(None, x) for made in [session(rt, text)] for x in feeds])


def test_a_list_of_any_length_comes_from_one_program(monkeypatch):
    text = """(float[N, 3] x, int64[K] lengths) => (seq(float[?, 3]) parts, seq(float[3]) rows) {
        parts = SplitToSequence(x, lengths)  rows = SplitToSequence<keepdims = 0>(x) }"""
    ours, theirs, graphs = session(ort, text), session(onnxruntime, text), []
    compile_graph = compiler.compile_graph
    monkeypatch.setenv("RILLET_CACHE", "off")
    monkeypatch.setattr(compiler, "compile_graph", lambda *given: graphs.append(given) or compile_graph(*given))
    for lengths in [2], [1, 0, 3], [1] * 40:
        feeds = {"x": np.arange(sum(lengths) * 3, dtype=np.float32).reshape(-1, 3), "lengths": np.array(lengths)}
        assert plain(ours.run(None, feeds)) == plain(theirs.run(None, feeds))
    assert len(graphs) == 1


def test_strings_and_maps():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 2]>
        g (string[N] word, float[N, 3] x) => (string[N] label, seq(map(string, float)) scores) {
            code = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "é"], values_int64s = [1, 0]>(word)
            label = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1], values_strings = ["no", "yes"]>(code)
            scores = ai.onnx.ml.ZipMap<classlabels_strings = ["c", "b", "a"]>(x)
        }""")
    words = [["é", "z"], np.array(["a", "é"]), np.array(["a", "a"], object)]

    def scene(rt):
        made = rt.InferenceSession(model.SerializeToString())
        return ports(made), [made.run(None, {"word": word, "x": X}) for word in words]

    assert scene(ort)
    assert_alike(scene)


def test_large_outputs_that_nobody_wants_are_cut_off(monkeypatch):
    text = "(float[N, 3] x, float[1] k) => (float[N, 3] y, float[?, N, 3] z) <int64[3] to = {9, 1, 1}>"
    text += "{ y = Neg(x) z = Expand(x, to) }"
    given, run = [], rillet.Program.run
    monkeypatch.setattr(ort.engine, "_MANY_BYTES", 100)
    monkeypatch.setattr(rillet.Program, "run", lambda *both: given.append(run(*both)) or given[-1])
    asked = [["y"], ["y"], None, ["z"], ["z"]]
    assert_alike(lambda rt: [made.run(x, {"x": X, "k": X[0, :1]}) for made in [session(rt, text)] for x in asked])
    assert ["".join(results) for results in given] == ["yz", "y", "yz", "yz", "yz"]
