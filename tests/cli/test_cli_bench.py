import json
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto

import rillet
from rillet.cli import timing

QUICK = ("bench", "m.onnx", "--seconds", "0.01")


def test_json_report(cli, negation):
    report = json.loads(cli(*QUICK, "--size", "T=5", "--json").out)
    assert list(report) == [
        "format",
        "inputs",
        "threads",
        "weights",
        "precision",
        "call",
        "runs",
        "p50_us",
        "p99_us",
        "worst_us",
    ]
    assert (report["format"], report["inputs"], report["threads"]) == (1, {"x": "5,3,f32"}, 1)
    assert 0 < report["p50_us"] <= report["p99_us"] <= report["worst_us"]


def test_given_feeds_size_the_others_and_are_converted(cli, sum_and_difference):
    np.save("a.npy", np.ones((7, 3)))
    rows = cli(*QUICK, "a=a.npy").rows
    assert rows[1:3] == [["a", "7,3,f32", "given"], ["b", "7,3,f32", "made", "up"]]
    assert rows[4] == ["threads", "runs", "p50", "p99", "worst"]
    cli(*QUICK, "a=a.npy", "--size", "T=8").refused("T=8")


def test_made_up_indices_are_in_range(cli, save_model):
    inputs, table = {"ids": (TensorProto.INT64, [None])}, {"table": np.ones((1, 4), np.float32)}
    save_model([("Gather", ["table", "ids"], "y")], inputs, ["y"], table)
    cli(*QUICK).refused("--size 'ids[0]=1'")
    assert json.loads(cli(*QUICK, "--size", "ids[0]=50", "--json").out)["inputs"] == {"ids": "50,i64"}


def test_an_input_of_unknown_rank(cli, save_model):
    save_model([("Neg", ["x"], "y")], {"x": None}, ["y"])
    cli(*QUICK).refused('"x"', "--input")
    assert cli(*QUICK, "--input", "x=2,2").rows[1][:2] == ["x", "2,2,f32"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("", "--size T=1"),
        ("--size S=1", "symbols are: T"),
        ("--size T=-1", "whole number"),
        ("--size T=1.5", "whole number"),
        ("--size 5", "--size T=100"),
        (f"--size T={10**30}", 'cannot make "x"'),
        ("--size T=1 --seconds inf", "finite"),
    ],
)
def test_mistakes_are_named(cli, negation, arguments, phrase):
    cli(*QUICK, *arguments.split()).refused(phrase)


@pytest.fixture
def dense(save_model):
    nodes = [("MatMul", ["x", "w"], "product"), ("Relu", ["product"], "y")]
    save_model(nodes, {"x": ["T", 64]}, ["y"], {"w": np.random.default_rng(0).standard_normal((64, 128), np.float32)})


def test_a_profile_counts_each_kernels_work(cli, dense):
    report = json.loads(cli(*QUICK, "--size", "T=300", "--profile", "--json").out)
    kernel, peak = report["kernels"][0], report["peak"]
    assert (kernel["nodes"], kernel["calls"]) == (["product", "y"], 1)
    for rate, work in ("gflop_s", 300 * 128 * (2 * 64 + 1)), ("gb_s", 4 * (300 * 64 + 64 * 128 + 300 * 128)):
        assert kernel[rate] == pytest.approx(work / kernel["time_us"] / 1e3, rel=0.02, abs=1e-3)  # its last digit
    nearer = max(kernel[rate] / peak[rate] for rate in peak)
    assert kernel["peak_share"] == pytest.approx(nearer, abs=1e-3)


@pytest.mark.parametrize("shape", [["T", 3], None])
def test_a_profile_as_a_table(cli, save_model, shape):
    save_model([("Exp", ["x"], "y")], {"x": shape}, ["y"])
    np.save("x.npy", np.ones((999, 3)))
    rows = cli(*QUICK, "x.npy", "--profile").rows
    assert rows[3] == ["time", "share", "calls", "GFLOP/s", "GB/s", "peak", "loops", "nodes"]
    assert (rows[4][2:4], rows[4][-1]) == (["100.0%", "1"], "y")


def test_one_pulse_is_timed_by_step(cli, dense, monkeypatch):
    monkeypatch.delattr(rillet.Program, "run")
    report = json.loads(cli(*QUICK, "--along", "T", "--pulse", "4", "--profile", "--json").out)
    assert (report["call"], report["inputs"]) == ("step", {"x": "4,64,f32"})
    assert any("product" in kernel["nodes"] for kernel in report["kernels"])


def test_feedback_is_timed_by_step(cli, sum_and_difference):
    report = json.loads(cli(*QUICK, "--feedback", "sum=b", "--size", "T=2", "--profile", "--json").out)
    assert (report["call"], report["inputs"]) == ("step", {"a": "2,3,f32"})


def test_the_storage_of_weights_reaches_the_compiler(cli, dense, monkeypatch):
    asked, compile = [], rillet.Model.compile
    monkeypatch.setattr(rillet.Model, "compile", lambda self, **how: asked.append(how) or compile(self, **how))
    assert json.loads(cli(*QUICK, "--size", "T=1", "--weights", "bf16", "--json").out)["weights"] == "bf16"
    assert asked == [{"threads": 1, "weights": "bf16", "sizes": {"T": 1}, "precision": "f32"}]
    assert cli(*QUICK, "--weights", "int8").status == 2


def test_percentiles_leave_out_the_warm_up(monkeypatch):
    durations, clock = iter([9999, *range(200, 0, -1)]), SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def call():
        clock.now += next(durations)

    assert timing.measure(call, sum(range(201))) == timing.Latency(runs=200, p50=100, p99=198, worst=200)
