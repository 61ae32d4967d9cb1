"""What an export writes, and what it refuses."""

import itertools
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toolchains import STRICT, TOOLCHAINS, Output, require, run_call, shell

import rillet
from rillet.cli import main
from rillet.export.signature import Outcome
from rillet.graph import dims
from rillet.target.systems import NAMES

HOST = TOOLCHAINS["host"]
WEIGHTS = np.random.default_rng(0).standard_normal((24, 40), np.float32)


def layer(shape="2,24,f32", weights=WEIGHTS):
    return rillet.trace(lambda x: {"y": np.tanh(x @ weights)}, {"x": shape})


def parsed(text):
    return rillet.load(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'))


def build_and_run(folder, *arguments, compiler="cc"):
    shell(compiler, *STRICT, "-pedantic", *arguments, "-o", "program", folder=folder)
    return shell("./program", folder=folder)


@pytest.fixture(scope="module")
def awkward():
    """All that LLVM likes to hand to a C library."""

    def function(x, n):
        floats = [x, x.astype(np.float64), x.astype(np.float16)]
        unary = np.floor, np.ceil, np.rint, np.sqrt, np.exp, np.log, np.sin, np.tanh, lambda a: a.astype(np.int64)
        results = [f(a) for a in floats for f in unary]
        results += [f(a, a[::-1]) for a in [*floats, n] for f in (np.fmod, np.maximum, np.power)]
        results += [n // 7, *(n.astype(a.dtype) for a in floats), floats[1].astype(np.float16)]
        return {f"y{i}": y for i, y in enumerate(results)}

    return rillet.trace(function, {"x": "4,f32", "n": "4,i64"})


@pytest.mark.parametrize(
    "target", ["x86_64-linux-gnu+dispatch", "aarch64-linux-gnu", "armv7-linux-gnueabihf", "cortex-m4", "cortex-m7"]
)
def test_an_object_needs_nothing_and_changes_no_global(target, awkward, tmp_path):
    awkward.export(tmp_path, name="net", target=target)
    symbols = [line.split()[-2:] for line in shell("nm", tmp_path / "net.o").splitlines()]
    public = {"net_memory_size", "net_init", "net_run", *["net_is_supported"] * target.startswith("x86")}
    assert {name for kind, name in symbols if kind == "T"} == public
    others = [name for kind, name in symbols if kind not in "Ttr"]
    assert all(target.startswith(("armv7", "cortex")) and re.fullmatch("__aeabi_(?!mem).*", name) for name in others), (
        others
    )


def test_webassembly_imports_no_function_and_also_links(awkward, tmp_path):
    awkward.export(tmp_path, name="net", target="wasm32")
    script = "WebAssembly.compile(fs.readFileSync('net.wasm')).then(m => console.log(WebAssembly.Module.imports(m)))"
    assert "'function'" not in shell("node", "-e", script, folder=tmp_path)
    shell("wasm-ld", "--no-entry", "net.o", "-o", "linked.wasm", folder=tmp_path)


def test_two_models_link_into_one_cpp_program_and_a_shared_library(tmp_path):
    for name, sign in (("one", 1), ("two", -1)):
        layer(weights=sign * WEIGHTS).export(tmp_path, name=name)
    (tmp_path / "both.cpp").write_text("""
        #include <cstdio>
        #include "one.h"
        #include "two.h"
        alignas(64) static char a[ONE_MEMORY_SIZE], b[TWO_MEMORY_SIZE];
        int main() {
            float x[ONE_IN_X_SIZE] = {1}, y[ONE_OUT_Y_SIZE], z[TWO_OUT_Y_SIZE];
            int shape[ONE_OUT_Y_RANK] = ONE_OUT_Y_SHAPE;
            one_init(a), two_init(b);
            if (one_run(a, x, y) != ONE_OK || two_run(b, x, z) != TWO_OK) return 1;
            std::printf("%f %f %d", y[1], z[1], shape[1]);
        }""")
    printed = build_and_run(tmp_path, "both.cpp", "one.o", "two.o", compiler="c++")
    wanted = np.tanh(WEIGHTS[0, 1])
    assert [*map(float, printed.split())] == pytest.approx([wanted, -wanted, 40], abs=1e-5)
    shell("cc", "-shared", "-nostdlib", "-Wl,-z,text,-z,defs,--fatal-warnings", "one.o", "two.o", folder=tmp_path)


@pytest.mark.parametrize(("cpu", "status"), [("cortex-a53", 0), ("cortex-a76", 1)])
def test_a_program_can_ask_whether_the_processor_will_do(cpu, status, tmp_path):
    arm = TOOLCHAINS["dotprod"].require()
    layer().export(tmp_path, target=arm.target)
    (tmp_path / "ask.c").write_text(
        f'#include "model.h"\nint main(void) {{ return model_is_supported() != {status}; }}'
    )
    shell(*arm.compiler, *STRICT, "-static", "ask.c", "-o", "ask", folder=tmp_path)
    shell("qemu-aarch64", "-cpu", cpu, "./ask", folder=tmp_path)


def test_the_example_stops_on_a_processor_without_avx2(tmp_path):
    TOOLCHAINS["sse2"].require()
    layer().export(tmp_path, target="x86_64-linux-gnu+avx2")
    shell("cc", *STRICT, "model_example.c", "model.o", folder=tmp_path)
    with pytest.raises(AssertionError, match="This processor lacks instructions"):
        shell("qemu-x86_64", "-cpu", "Nehalem", "./a.out", folder=tmp_path)


def test_names_stay_out_of_the_code(tmp_path):
    names = ["*/ #error no /*", "int", "a.b", "A_b", "a/b", "??/\n#error no\\", "\u00e9\u2028", "7", "__proto__", "t"]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(
            [onnx.helper.make_node("Sum", names, ["y */"])],
            "sum",
            [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["t"]) for name in names],
            [onnx.helper.make_tensor_value_info("y */", onnx.TensorProto.FLOAT, ["t"])],
        ),
        opset_imports=[onnx.helper.make_opsetid("", 21)],
    )
    model, feeds = rillet.load(proto), {name: np.float32([2**i]) for i, name in enumerate(names)}
    for toolchain in (HOST, TOOLCHAINS["wasm"]):
        model.export(tmp_path, target=toolchain.target, bounds={"t": 1})
        results = toolchain.play(tmp_path, "model", [("init",), run_call(model, feeds, [np.float32([0])])])
        assert results[1][1] == [2 ** len(names) - 1]
        if toolchain is HOST:
            assert "= 0" in build_and_run(tmp_path, "-std=c11", "model_example.c", "model.o")


@pytest.mark.parametrize("name", ["host", "wasm"])
def test_sizes_are_arguments_up_to_their_bounds(name, tmp_path):
    """The padded tensor is largest when T is smallest."""

    def function(x):
        padded = np.exp(np.pad(x, [(0, 0), (0, 3 * (50 - x.shape[1]))]))
        return {"y": (padded[:, :, None] * padded[:, None, :]).max(axis=1).sum(axis=1)}

    model, toolchain = rillet.trace(function, {"x": "B,T,f32"}), TOOLCHAINS[name].require()
    model.export(tmp_path, target=toolchain.target, bounds={"B": 3, "T": 50})
    feeds = [{"x": WEIGHTS.reshape(-1)[: b * t].reshape(b, t)} for b, t in [(3, 50), (3, 1), (1, 17), (0, 4)]]
    wanted = [model.recipe.evaluate(fed)["y"] for fed in feeds]
    calls = [run_call(model, fed, [y]) for fed, y in zip(feeds, wanted, strict=True)]
    past = [("run", *sizes, *calls[0][3:]) for sizes in [(4, 1), (1, 51), (2**32, 1)]]
    results = toolchain.play(tmp_path, "model", [("init",), *past, *calls])
    assert [status for status, _ in results] == [0, *[Outcome.TOO_LARGE] * 3, 0, 0, 0, 0]
    for (_, (got,)), want in zip(results[4:], wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def _sizes(inner):
    pairs = st.tuples(inner, inner)
    operations = [dims.minimum, dims.maximum, lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b]
    operations += [lambda a, b: a // 3, lambda a, b: a % 4, lambda a, b: dims.floor_divide(a, dims.ramp(b) + 1)]
    return st.builds(lambda operation, pair: operation(*pair), st.sampled_from(operations), pairs)


@given(st.recursive(st.sampled_from([dims.symbol("a"), dims.symbol("b", signed=True), 1, 2, 5]), _sizes, max_leaves=7))
def test_no_size_is_over_its_upper_bound(dim):
    values = (dims.value_of(dim, {"a": a, "b": b}) for a, b in itertools.product(range(8), range(-4, 5)))
    assert max(values) <= dims.upper_bound(dim, frozenset({("a", 7), ("b", 4)}))


def test_an_upper_bound_sees_through_minima_and_remainders():
    a, free = dims.symbol("a"), dims.symbol("free")
    sizes = dims.minimum(free, a) * 4, dims.minimum(free, a) * a, free % 8, 200 - a
    assert [dims.upper_bound(dim, frozenset({("a", 100)})) for dim in sizes] == [400, 10_000, 7, 200]


@pytest.mark.parametrize("name", ["host", "wasm", "cortex-m7"])
def test_a_size_from_the_data_needs_a_bound(name, tmp_path):
    model = parsed("g (float[2, 3] x) => (int64[2, ?] y) { [find] y = NonZero(x) }")
    with pytest.raises(rillet.CompileError, match=r'bounds=\{"find": \.\.\.\}'):
        model.export(tmp_path)
    toolchain = TOOLCHAINS[name].require()
    model.export(tmp_path, target=toolchain.target, bounds={"find": 3})
    x = np.float32([[0, 1, 0], [2, 0, 3]])
    call = run_call(model, {"x": x}, [np.array(np.nonzero(x))])
    _, too_many, (status, (y, shape)) = toolchain.play(tmp_path, "model", [("init",), ("run", x + 1, *call[2:]), call])
    assert (too_many[0], status, y.tolist(), shape.tolist()) == (Outcome.TOO_LARGE, 0, [[0, 1, 1], [1, 0, 2]], [2, 3])
    if toolchain is HOST:
        build_and_run(tmp_path, "model_example.c", "model.o")


@pytest.mark.parametrize("name", ["host", "wasm"])
def test_a_loop_that_grows_takes_a_bound(name, tmp_path):
    model = parsed("""g (float[1] x) => (float[?] y) { go = Constant<value = bool {1}>()
        [grow] y = Loop(, go, x) <body = b (int64 i, bool c, float[?] old) => (bool on, float[?] new) {
            size = Size(old)  count = Cast<to=1>(size)  item = Add(x, count)  new = Concat<axis=0>(old, item)
            last = Squeeze(item)  zero = Constant<value = float {0}>()  on = Less(last, zero) }> }""")
    toolchain = TOOLCHAINS[name].require()
    model.export(tmp_path, target=toolchain.target, bounds={"grow": 500})
    call = run_call(model, {"x": np.float32([-499])}, [np.arange(-499, 1, dtype=np.float32)])
    longer = [("run", np.float32([start]), *call[2:]) for start in (-500, -1e6)]
    _, *failures, (status, (y, _)) = toolchain.play(tmp_path, "model", [("init",), *longer, call])
    assert [status for status, _ in failures] == [Outcome.TOO_LARGE] * 2
    assert (status, y.tolist()) == (0, list(range(-499, 1)))


def test_a_bad_index_is_a_status(tmp_path):
    parsed("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }").export(tmp_path)
    calls = [("run", np.float32([4, 5, 6]), np.int64([i]), Output((1,), np.float32)) for i in (3, -1)]
    assert HOST.play(tmp_path, "model", [("init",), *calls])[1:] == [(Outcome.BAD_INDEX, []), (Outcome.OK, [6])]


def test_a_host_operator_is_refused_by_name(tmp_path):
    @rillet.op("acme::mystery", facts=lambda x: x)
    def mystery(x):
        return np.asarray(x.tolist(), np.float32)

    with pytest.raises(rillet.CompileError, match=r"cannot export .*mystery.* runs in NumPy"):
        rillet.trace(lambda x: {"y": mystery(x)}, {"x": "3,f32"}).export(tmp_path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"bounds": None}, r'bounds=\{"B": \.\.\.\}'),
        ({"bounds": {"B": 2, "T": 1}}, '"T" is no size of this model. It takes bounds for "B"'),
        ({"bounds": {"B": -1}}, "whole number"),
        ({"bounds": {"B": 1.5}}, "whole number"),
        ({"bounds": [2]}, "must be a dict"),
        ({"bounds": {"B": 10**8}, "target": "wasm32"}, "more than a program there can address"),
        ({"name": "../up"}, "starts C identifiers"),
        ({"name": "net\n"}, "starts C identifiers"),
        ({"target": "z80"}, "The targets are host, x86_64-linux-gnu"),
        ({"weights": "f8"}, "weights must be"),
    ],
)
def test_a_refusal_writes_nothing(options, complaint, tmp_path):
    with pytest.raises(rillet.CompileError, match=complaint):
        layer("B,24,f32").export(tmp_path / "out", **{"bounds": {"B": 2}} | options)
    assert not any(tmp_path.iterdir())


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(rillet.Error, match=r'cannot export to ".*taken": File exists'):
        layer().export(tmp_path / "taken")


def test_the_command_exports_a_stream_whose_example_runs(tmp_path, capsys, monkeypatch):
    require("cc")
    monkeypatch.chdir(tmp_path)
    rillet.trace(lambda x: {"y": np.pad(x, [(0, 0), (0, 3)])[:, 3:] + x + 2}, {"x": "B,T,f32"}).save("net.onnx")
    with pytest.raises(SystemExit, match="0"):
        main(["export", "net.onnx", "a/b", "--name", "net", "--along", "T", "--pulse", "4", "--bound", "B=2"])
    assert "net_example.c" in capsys.readouterr().out
    assert "last_out_y has 3 frames" in build_and_run(tmp_path / "a/b", "-std=c11", "net_example.c", "net.o")
    with pytest.raises(SystemExit, match="1"):
        main(["export", "net.onnx", "out", "--bound", "B=many"])
    assert '"many" is not a whole number' in capsys.readouterr().err


def test_the_manual_lists_every_target():
    manual = (Path(__file__).parents[2] / "docs/reference/c-libraries.md").read_text()
    rows = [row for row in manual.splitlines() if row.startswith("| `")]
    for system, _, suffix in (name.partition("+") for name in NAMES):
        assert any(row.startswith(f"| `{system}` |") and (not suffix or f"`+{suffix}`" in row) for row in rows)


def test_a_copy_of_the_memory_is_a_snapshot(tmp_path):
    rillet.trace(lambda x: {"y": np.cumsum(x)}, {"x": "T,f32"}).pulse("T").export(tmp_path)
    (tmp_path / "copy.c").write_text("""
        #include <string.h>
        #include "model.h"
        static _Alignas(64) char first[MODEL_MEMORY_SIZE], second[MODEL_MEMORY_SIZE];
        int main(void) {
            float x = 2, y = 0;
            model_init(first);
            model_run(first, &x, &y);
            memcpy(second, first, sizeof first);
            model_init(first);
            return model_run(second, &x, &y) || y != 4;
        }""")
    build_and_run(tmp_path, "copy.c", "model.o")
