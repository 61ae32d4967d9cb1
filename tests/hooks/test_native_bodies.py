"""Operators whose bodies are C functions."""

import ctypes
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import rillet
from rillet import extend

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

X = np.random.default_rng(0).standard_normal((12, 3), np.float32)
SOURCE = """#include <stdint.h>
void acme_emphasis(const float *x, float *y, int64_t rows, int32_t width, float past, double gain) {
    for (int64_t i = 0; i < rows * width; i++) y[i] = gain * (x[i] - (i < width ? 0 : past * x[i - width]));
}"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    (folder / "body.c").write_text(SOURCE)
    subprocess.run(["cc", "-shared", "-fPIC", "body.c", "-o", "body.so"], cwd=folder, check=True)
    return folder / "body.so"


def emphasis(x):
    return 2 * (x - 0.5 * np.pad(x, [(1, 0), (0, 0)])[:-1])


def body(x, function="acme_emphasis", library=None):
    return extend.CFunction(function, [x.shape[0], np.int32(x.shape[1]), np.float32(0.5), 2.0], library)


@dataclass(frozen=True)
class Emphasis(extend.Op):
    function: object = "acme_emphasis"
    library: object = None

    def facts(self, inputs):
        return inputs

    def eval(self, inputs):
        return [emphasis(inputs[0])]

    def axes(self, inputs):
        return [[[extend.Reads(0, 0, size=2, offset=-1)], [extend.Reads(0, 1)]]]

    def cost(self, inputs):
        return extend.Cost(adds=1, muls=2) * inputs[0].size

    def native(self, inputs):
        return body(inputs[0], self.function, self.library)


def traced(op):
    return rillet.trace(lambda x: {"y": extend.apply(op, x)}, {"x": "T,3"})


@pytest.mark.parametrize("given", ["symbol", "address", "ctypes"])
def test_generated_code_calls_it(library, given):
    function = ctypes.CDLL(library).acme_emphasis
    own = {"symbol": "acme_emphasis", "address": ctypes.cast(function, ctypes.c_void_p).value, "ctypes": function}
    op = Emphasis(own[given], library if given == "symbol" else None)

    def network(x, apply):
        """Neither what it reads nor where it writes is dense."""
        return np.concatenate([apply(x[::-1, :2]), apply(np.tanh(x))], 1)

    program = rillet.trace(lambda x: network(x, lambda y: extend.apply(op, y)), {"x": "T,3"}).compile()
    assert not program.host_ops
    for x in (X, X[:1]):
        np.testing.assert_allclose(program.run({"x": x})["output"], network(x, emphasis), atol=1e-6)


def test_an_opaque_operator_has_one_too(library):
    op = rillet.op("acme::Emphasis", facts=lambda x: x, native=lambda x: body(x, library=library))
    rillet.check_op(op(lambda x: emphasis(x)), X)
    with pytest.raises(AssertionError, match="when compiled"):
        rillet.check_op(op(lambda x: x), X)


def test_another_process_finds_the_symbol_anew(library):
    op = rillet.op("acme::Emphasis", facts=lambda x: x, native=lambda x: extend.CFunction(*given))(lambda x: x)
    given = "acme_emphasis", [12, np.int32(3), np.float32(0.5), 2.0], library
    model = rillet.trace(lambda x: op(x), {"x": "12,3"})
    script = "import pickle, sys; m, x = pickle.load(sys.stdin.buffer); print(m(x)['output'].sum())"
    wanted = model(X)["output"].sum()
    found = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((model, X)), capture_output=True, check=True
    )
    assert np.float32(found.stdout.decode()) == wanted


def test_an_expansion_serves_the_other_stages(library, tmp_path):
    class Both(Emphasis):
        def expand(self, node):
            (x,) = node.inputs
            return 2 * (x - 0.5 * np.pad(x, [(1, 0), (0, 0)])[:-1])

    rillet.check_op(Both(library=library), X)
    with pytest.raises(rillet.CompileError, match="acme_missing"):
        traced(Both("acme_missing")).compile()
    traced(Both("acme_missing")).save(tmp_path / "m.onnx")
    np.testing.assert_allclose(rillet.load(tmp_path / "m.onnx")(X)["y"], emphasis(X), atol=1e-6)


def test_it_is_estimated_by_its_cost():
    estimate = traced(Emphasis()).estimate("raspberry-pi-5", T=10)
    assert estimate.machine_ops == {"adds": 30, "muls": 60, "compares": 0}
    assert traced(Emphasis()).pulse("T", 4).estimate("raspberry-pi-5").machine_ops["muls"] >= 2 * 5 * 3  # with a halo


def test_a_stream_is_exported_and_linked(library, tmp_path):
    traced(Emphasis()).pulse("T", 4).export(tmp_path)
    assert "acme_emphasis" in (tmp_path / "model.h").read_text()
    subprocess.run(
        ["cc", "-shared", "-fPIC", "model.o", library.with_suffix(".c"), "-o", "m.so"], cwd=tmp_path, check=True
    )
    linked, y = ctypes.CDLL(tmp_path / "m.so"), np.empty_like(X)
    room = np.empty(linked.model_memory_size() + 64, np.uint8)
    memory = ctypes.c_void_p(room.ctypes.data + -room.ctypes.data % 64)
    linked.model_init(memory)
    for start in (0, 4, 8):
        assert linked.model_run(memory, X[start:].ctypes, y[start:].ctypes) == 0
    np.testing.assert_allclose(y, emphasis(X), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "act", "message"),
    [
        ("acme_missing", lambda model, folder: model.compile(), "cannot find the C function acme_missing.*library="),
        ("no name", lambda model, folder: model.compile(), "a C identifier"),
        (4096, lambda model, folder: model.export(folder, bounds={"T": 4}), "only by its address"),
        ("model_run", lambda model, folder: model.export(folder, bounds={"T": 4}), "Rename that C function"),
        ("f", lambda model, folder: model.export(folder, bounds={"T": 4}, target="wasm32"), "is not linked"),
    ],
)
def test_refusals(function, act, message, tmp_path):
    with pytest.raises(rillet.CompileError, match=message):
        act(traced(Emphasis(function)), tmp_path)
