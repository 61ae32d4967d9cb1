"""`sizes=` says what to tune for, and is never a limit."""

import pickle

import numpy as np
import pytest

import rillet
from rillet.codegen.ir.printer import program_lines
from rillet.driver import compiler, pipeline
from rillet.driver.programs import host_options

RNG = np.random.default_rng(0)
FIRST, SECOND = (RNG.integers(-2, 3, shape).astype(np.float32) for shape in [(24, 64), (64, 40)])


def layers(x):
    hidden = np.maximum((x[:, 4:] + x[:, :-4]) @ FIRST, 0)
    return {"y": hidden @ SECOND, "pairs": hidden @ hidden.transpose(0, 2, 1)}


def traced():
    return rillet.trace(layers, {"x": "B,T,24,f32"})


def assert_runs(program, batch, length):
    x = RNG.integers(-2, 3, (batch, length, 24)).astype(np.float32)
    results = program.run({"x": x})
    for name, expected in layers(x).items():
        np.testing.assert_array_equal(results[name], expected)


@pytest.mark.parametrize("sizes", [{"B": 16}, {"B": 0, "T": 1}, {"T": np.int64(5)}, {"B": 2**31 - 1, "T": 2**31 - 1}])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_tuned_program_takes_other_sizes(sizes, threads):
    program = traced().compile(sizes=sizes, threads=threads)
    for batch, length in [(1, 5), (16, 9), (3, 700)]:
        assert_runs(program, batch, length)


def test_sizes_reach_the_schedule():
    def schedule(*sizes):
        return program_lines(pipeline.generate(traced().recipe.core_graph, host_options(sizes=sizes)).program)

    assert schedule() == schedule(("B", 1), ("T", 256)) != schedule(("B", 1), ("T", 5))


def test_the_cache_and_pickles_keep_the_sizes(monkeypatch, tmp_path):
    monkeypatch.setenv("RILLET_CACHE", str(tmp_path / "cache"))
    compiled, compile_graph = [], compiler.compile_graph
    monkeypatch.setattr(compiler, "compile_graph", lambda g, how: compiled.append(how.sizes) or compile_graph(g, how))
    traced().save(tmp_path / "layers.onnx")
    model = rillet.load(tmp_path / "layers.onnx")
    model.compile(sizes={"B": 16, "T": 9})
    model.compile(sizes={"T": 9, "B": 16})
    program = model.compile(sizes={"B": 4})
    assert compiled == [(("B", 16), ("T", 9)), (("B", 4),)]
    monkeypatch.setenv("RILLET_CACHE", str(tmp_path / "empty"))
    assert_runs(pickle.loads(pickle.dumps(program)), 2, 7)
    assert compiled[2:] == [(("B", 4),)]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"N": 4}, 'no size "N" to tune for. Their symbols are: B, T'),
        ([("B", 4)], "sizes must be a dict"),
        *(({"B": value}, '"B" must be a whole number') for value in (-1, 2.0, "4", True, None, 2**31)),
    ],
)
def test_bad_sizes_are_refused(sizes, message, tmp_path):
    with pytest.raises(rillet.CompileError, match=message):
        traced().compile(sizes=sizes)
    with pytest.raises(rillet.CompileError, match=message):
        traced().export(tmp_path, bounds={"B": 8, "T": 8}, sizes=sizes)


def test_a_pulsed_axis_is_not_tuned():
    pulsed = rillet.trace(lambda x: {"y": x @ FIRST}, {"x": "B,T,24,f32"}).pulse("T")
    with pytest.raises(rillet.CompileError, match="pulsed along it"):
        pulsed.compile(sizes={"T": 4})


def test_an_export_is_tuned(tmp_path):
    def code(folder, **options):
        return traced().export(tmp_path / folder, bounds={"B": 8, "T": 300}, **options)[0].read_bytes()

    assert code("plain") == code("same", sizes={"B": 1}) != code("short", sizes={"T": 5})
