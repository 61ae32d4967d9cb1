import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from onnx import TensorProto

import rillet

MARKUP = "</script><img src=x onerror=alert(1)><!--$title\x1b\u202e"


@pytest.fixture
def layer(save_model):
    nodes = [
        ("Identity", ["x"], "same"),
        ("Transpose", ["same"], "flipped", {"perm": [0, 2, 1]}),
        ("Transpose", ["flipped"], "back", {"perm": [0, 2, 1]}),
        ("Conv", ["back", "w"], "conv", {"pads": [1, 1]}),
        ("Tanh", ["conv"], "y"),
    ]
    save_model(nodes, {"x": ["B", 2, "T"]}, ["y"], {"w": np.arange(24, dtype=np.float32).reshape(4, 2, 3)})


@pytest.fixture
def recurrence(save_model):
    weights = {"w": np.ones((1, 4, 3), np.float32), "r": np.ones((1, 4, 4), np.float32)}
    node = "RNN", ["x", "w", "r"], MARKUP, {"hidden_size": 4, "direction": "reverse"}
    save_model([node], {"x": ["T", "B", 3]}, [MARKUP], weights)


def report(cli, *arguments):
    outcome = cli("info", "m.onnx", "--json", *arguments)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def operators(found):
    return [node["operator"] for node in found["graph"]["nodes"] if node["kind"] in ("operator", "view")]


def test_the_summary(cli, sum_and_difference):
    outcome = cli("info", "m.onnx", "--input", "a=2*N,3", "--input", "b=2*N,3", "--size", "N=5")
    for row in (
        ["a", "2*N,3,f32"],
        ["difference", "2*N,3,f32"],
        ["add", "1", "30", "elementwise"],
        ["sub", "1", "30", "elementwise"],
    ):
        assert row in outcome.rows
    assert "At N=5, one run takes 60 flops." in outcome.out
    assert "Every operator runs as native code." in outcome.out


def test_each_stage(cli, layer):
    assert operators(report(cli, "--stage", "imported")).count("Transpose") == 2
    assert operators(report(cli)) == ["Pad", "Window", "Einsum", "tanh"]
    assert "Delay" in operators(report(cli, "--stage", "pulsed", "--along", "T"))
    fused = report(cli, "--stage", "fused")["graph"]
    kernel = fused["nodes"][fused["outputs"]["y"][0]]
    assert (kernel["operator"], kernel["names"], kernel["facts"]) == ("Einsum+tanh", ["conv", "y"], ["B,4,T,f32"])


@pytest.fixture
def program(cli, save_model):
    """The text of `relu(x @ w)` at a stage."""
    weights = {"w": np.arange(24, dtype=np.float32).reshape(3, 8)}
    save_model([("MatMul", ["x", "w"], "product"), ("Relu", ["product"], "y")], {"x": ["N", 3]}, ["y"], weights)

    def at(stage):
        outcome = cli("info", "m.onnx", "--stage", stage)
        assert outcome.status == 0, outcome.err
        return outcome.out

    return at


def test_the_lowered_stage_is_one_loop_nest_with_no_tile(program):
    assert program("lowered").splitlines() == [
        'for N, for 8, sum 3:  # "product", "y"',
        "    v0 = load arg0 strides (3, 0, 1)",
        "    v1 = load w0 strides (0, 1, 8)",
        "    v2 = reduce add v0 v1",
        "    v3 = 0.0",
        "    v4 = max v2 v3",
        "    store arg1 strides (8, 1, 0) = v4",
    ]


def test_the_scheduled_stage_gives_the_nest_a_tile(program):
    head, *body = program("scheduled").splitlines()
    assert re.fullmatch(r'for N, for 8, sum 3; \d+ x \d+ lanes along axis \d.*:  # "product", "y"', head)
    assert body[2:] == program("lowered").splitlines()[3:]


def test_the_llvm_stage_is_a_valid_module_that_calls_the_kernel(program):
    module = llvm.parse_assembly(program("llvm"))
    module.verify()
    assert re.search(r"fmuladd\.v\d+f32", str(module.get_function("kernel0")))
    assert "call void @kernel0(" in str(module.get_function("run_body"))


@pytest.mark.parametrize("stage", ["lowered", "scheduled", "llvm"])
def test_a_program_has_no_json_form(cli, layer, stage):
    cli("info", "m.onnx", "--stage", stage, "--json").refused("use --stage fused")


def test_costs_are_at_the_sizes_given(cli, layer):
    found = report(cli, "--size", "T=10", "--size", "B=3")
    (product,) = (node for node in found["graph"]["nodes"] if node["operator"] == "Einsum")
    # Each of 4 channels takes 6 products and 5 sums.
    assert (product["flops"], product["flops_formula"]) == (44 * 3 * 10, "44*B*T")
    assert found["cost"]["flops"] == sum(node["flops"] for node in found["graph"]["nodes"])
    assert (found["cost"]["parameters"], found["sizes"]) == (24, {"B": 3, "T": 10})


def test_feeds_tell_the_sizes_that_the_data_decides(cli, save_model):
    nodes = [("NonZero", ["x"], "at"), ("Neg", ["at"], "y")]
    save_model(nodes, {"x": [9]}, ["y"])
    np.save("x.npy", np.arange(9.0) % 2)
    nodes = report(cli, "x.npy")["graph"]["nodes"]
    assert [node["flops"] for node in nodes if node["operator"] == "neg"] == [4]


def test_streaming_gives_the_delay_or_the_node(cli, layer, request):
    assert report(cli)["streaming"]["T"] == {"pulse": 1, "delays": {"y": 1}, "refusal": None}
    assert 'It streams along T, 1 at a time. Frames of delay: 1 of "y".' in cli("info", "m.onnx").out
    request.getfixturevalue("recurrence")
    assert f'"{ascii(MARKUP)[1:-1]}" along T: it runs backwards' in report(cli)["streaming"]["T"]["refusal"]


def test_state(cli, sum_and_difference):
    outcome = cli("info", "m.onnx", "--feedback", "sum=a", "--size", "T=2")
    assert outcome.rows[outcome.rows.index(["state", "fact"]) + 1] == ["a", "T,3,f32"]
    assert "24 bytes of state" in outcome.out


def test_nested_graphs_are_listed_and_counted_for_every_step(cli, recurrence):
    (scan,) = (node for node in report(cli)["graph"]["nodes"] if node["operator"] == "Scan")
    assert "28*B*T" in [node["flops_formula"] for node in scan["graphs"]["body"]["nodes"]]
    listed = cli("info", "m.onnx", "--stage", "decluttered").out
    assert re.search(r"Scan .*reverse=True\n  body:\n(  %.*\n)*  %\d+ +tanh", listed)
    assert listed.replace("\n", "").isprintable()


def test_times_go_to_the_nodes_that_compute(cli, layer):
    nodes = report(cli, "--profile", "--size", "B=1", "--size", "T=4000")["graph"]["nodes"]
    assert {node["operator"] for node in nodes if node["time_us"]} == {"Pad", "Einsum", "tanh"}


def test_host_operators_and_unknown_costs(cli, negation, monkeypatch):
    opaque = rillet.op("test::Slow", facts=lambda x: x)(lambda x: x * 2)
    monkeypatch.setattr("rillet.cli.options.load", lambda *_, **__: rillet.trace(opaque, {"x": "T"}))
    outcome = cli("info", "m.onnx")
    assert ["test::Slow", "1", "?", "opaque"] in outcome.rows
    assert "leaves out the unknown cost" in outcome.out
    assert outcome.rows[-2] == ["runs", "in", "NumPy"]


def test_a_model_that_only_feeds_settle(cli, save_model):
    nodes = [("Unsqueeze", ["x", "axes"], "wide"), ("Neg", ["wide"], "y")]
    save_model(nodes, {"x": None, "axes": (TensorProto.INT64, [1])}, ["y"])
    outcome = cli("info", "m.onnx")
    assert ["x", "...,f32"] in outcome.rows
    assert "settled only when it runs" in outcome.out
    assert '"wide" needs to know' in cli("info", "m.onnx", "--input", "x=3").out
    cli("convert", "m.onnx", "copy.onnx", "--input", "x=3").refused('"wide" needs to know')
    assert report(cli)["graph"] is None
    cli("info", "m.onnx", "--html", "m.html").refused("Give feeds")
    np.savez("feeds.npz", x=np.ones(3), axes=[1])
    for stage in ("imported", "decluttered", "fused"):
        assert report(cli, "feeds.npz", "--stage", stage)["outputs"] == {"y": "3,1,f32"}


def test_refusals(cli, layer):
    cli("info", "m.onnx", "--stage", "pulsed").refused("--along")
    cli("info", "m.onnx", "--stage", "imported", "--along", "T").refused("before it is streamed")
    cli("info", "m.onnx", "--size", "N=3").refused('no size "N"')
    cli("info", "m.onnx", "--html", "m.onnx").refused(".html")
    cli("info", "m.onnx", "--html", "nowhere/m.html").refused("no folder")


def test_the_page_holds_the_report_as_data(cli, recurrence):
    expected = report(cli, "--html", "m.html")
    page = Path("m.html").read_text("utf-8")
    assert json.loads(re.search(r'"application/json">(.*?)</script>', page)[1]) == expected
    assert not re.search(r"<img|<!--|https?:|@import", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_names_as_text(cli, recurrence, tmp_path):
    (scan,) = (node for node in report(cli, "--html", "m.html")["graph"]["nodes"] if node["operator"] == "Scan")
    inner = scan["graphs"]["body"]["outputs"]["output 0"][0]
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    address = f"{(tmp_path / 'm.html').as_uri()}#{inner}"
    shown = subprocess.run([*command, address], capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<h2>tanh</h2>" in shown
    assert "</button> / Scan body" in shown
    assert r"&lt;/script&gt;&lt;img src=x onerror=alert(1)&gt;&lt;!--$title\u{1b}\u{202e}" in shown
    assert "<img" not in shown
