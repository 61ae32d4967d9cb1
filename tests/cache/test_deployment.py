"""`rillet compile` fills a cache for other processors, and a host takes the best entry that it can run."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from cache_harness import X, assert_right

import rillet
from rillet import ort
from rillet.cli import main
from rillet.driver import programs
from rillet.target import host

RUNNABLE = host.runnable_targets()
LOWEST = list(RUNNABLE)[-1]


def fill(*arguments, status="0"):
    with pytest.raises(SystemExit, match=status):
        main(["compile", *arguments])


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv("RILLET_CACHE_MISS", "error")


@pytest.fixture
def loaded(monkeypatch):
    """The options of each piece of code that has been loaded."""
    found, load = [], rillet.driver.compiler.Compiled.load
    monkeypatch.setattr(
        rillet.driver.compiler.Compiled, "load", lambda x, options: found.append(options) or load(x, options)
    )
    return found


def test_each_host_takes_the_best_that_it_can_run(strict, loaded, monkeypatch):
    fill("m.onnx")
    assert not loaded
    for index, (name, target) in enumerate(RUNNABLE.items()):
        for features in (target.features, ""):
            lesser = {**dict(list(RUNNABLE.items())[index:]), name: replace(target, features=features)}
            monkeypatch.setattr(host, "runnable_targets", lambda lesser=lesser: lesser)
            assert_right(rillet.load("m.onnx").compile())
            assert (loaded[-1].target.name, loaded[-1].target.extensions) == (name, lesser[name].extensions)


def test_a_miss_is_an_error_on_request(strict, loaded, monkeypatch):
    with pytest.raises(rillet.CompileError, match="rillet compile"):
        rillet.load("m.onnx").compile()
    fill("m.onnx", "--cpu", LOWEST, LOWEST)
    monkeypatch.setattr(programs, "usable_cores", lambda: 8)
    assert_right(rillet.load("m.onnx").compile(threads=3))
    assert (loaded[-1].target.name, loaded[-1].threads) == (LOWEST, 1)
    assert ort.InferenceSession("m.onnx").run(None, {"x": X})[0].shape == X.shape
    with pytest.raises(rillet.CompileError, match="rillet compile"):
        rillet.load("m.onnx").compile(weights="f16")
    monkeypatch.setenv("RILLET_CACHE_MISS", "fail")
    with pytest.raises(rillet.CompileError, match="compile or error"):
        rillet.load("m.onnx").compile()


def test_code_that_a_setting_held_back_is_not_taken_for_deployed(loaded, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RILLET_CPU", LOWEST)
        rillet.load("m.onnx").compile()
    rillet.load("m.onnx").compile()
    assert loaded[-1].target == next(iter(RUNNABLE.values()))


def test_a_stream(strict):
    fill("m.onnx", "--cpu", LOWEST, "--along", "T", "--pulse", "3")
    assert rillet.load("m.onnx").pulse("T", 3).compile().stream().step({"x": X})["y"].shape == X.shape


def test_code_for_particular_feeds(strict, capsys):
    text = '<ir_version: 10, opset_import: ["" : 18]> g (float[A, B] x) => (float[?] y) { y = Squeeze(x) }'
    onnx.save(onnx.parser.parse_model(text), "squeeze.onnx")
    np.savez("feeds.npz", x=X[:1])
    fill("squeeze.onnx", "--cpu", LOWEST, status="1")
    assert "--feeds" in capsys.readouterr().err
    fill("squeeze.onnx", "--cpu", LOWEST, "--feeds", "feeds.npz")
    program = rillet.load("squeeze.onnx").compile()
    np.testing.assert_array_equal(program.run({"x": X[1:2]})["y"], X[1])
    with pytest.raises(rillet.CompileError, match=r"\[3, 8\]"):
        program.run({"x": X})


def test_what_cannot_be_filled_is_told(monkeypatch, capsys):
    fill("m.onnx", "--cpu", "avx3", status="1")
    assert LOWEST in capsys.readouterr().err
    monkeypatch.setattr(rillet.driver.cache, "MOST_BYTES", 10)
    fill("m.onnx", "--cpu", LOWEST, status="1")
    assert "did not keep" in capsys.readouterr().err
    monkeypatch.setenv("RILLET_CACHE", "off")
    fill("m.onnx", status="1")
    assert "no cache" in capsys.readouterr().err
