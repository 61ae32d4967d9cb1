"""Each kind of fault is planted in turn, and must be named."""

import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx
import pytest

from rillet.cli import options
from rillet.codegen.cpu import primitives
from rillet.codegen.passes import prepare
from rillet.inspection.tolerances import measure_gap
from rillet.ops import Elementwise
from rillet.ops.functions import where
from rillet.transforms.declutter import rewrite
from rillet.transforms.pulse import pulser

COMPARE = "compare", "m.onnx", "--size", "T=9"


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    """Its key knows nothing of planted faults."""
    monkeypatch.setenv("RILLET_CACHE", "off")


@pytest.fixture
def layers(save_model):
    def save(*last):
        nodes = [
            ("Conv", ["x", "w"], "conv", {"pads": [1, 1]}),
            ("Mul", ["conv", "half"], "scaled"),
            ("Tanh", ["scaled"], "squashed"),
            ("Conv", ["squashed", "w"], "again", {"pads": [2, 0]}),
            ("Abs", ["again"], "size"),
            ("Conv", ["size", "w"], "third", {"pads": [2, 0]}),
            *(last or [("Mul", ["third", "half"], "y")]),
        ]
        weights = np.random.default_rng(1).standard_normal((2, 2, 3), np.float32)
        save_model(nodes, {"x": [1, 2, "T"]}, ["y"], {"w": weights, "half": np.float32(0.5)})

    save()
    return save


@pytest.fixture
def noisy(layers):
    layers(("RandomNormalLike", ["third"], "noise"), ("Add", ["third", "noise"], "y"))


@pytest.fixture
def plant(monkeypatch):
    """Has `rules` replace one pointwise function, on any operand."""

    def add(name, wrong, rules=rewrite):
        def planted_rule(node):
            return wrong(*node.inputs) if node.op.name == name else None

        monkeypatch.setattr(rules, "table", defaultdict(list, {k: [*v] for k, v in rules.table.items()}))
        rules(Elementwise)(planted_rule)

    return add


@pytest.fixture
def wrong_abs_kernel(monkeypatch):
    apply = primitives.apply
    monkeypatch.setattr(primitives, "apply", lambda name, *rest: apply("neg" if name == "abs" else name, *rest))


def blames(outcome, node, *phrases):
    assert outcome.status == 1
    assert f'First node that differs: "{node}"' in outcome.out, outcome.out + outcome.err
    for phrase in phrases:
        assert phrase in outcome.out


@pytest.mark.parametrize(
    "more",
    [
        "",
        "--along T --pulse 2",
        "--along T --against numpy",
        "--against onnxruntime",
        "--against onnxruntime --input squashed=1,2,T --output size",
    ],
)
def test_a_sound_model_agrees(cli, layers, more):
    outcome = cli(*COMPARE, *more.split())
    assert (outcome.status, outcome.rows[1][-1]) == (0, "agrees"), outcome.err


@pytest.mark.parametrize("more", ["", "--against onnxruntime", "--along T --against numpy"])
def test_a_wrong_rewrite_is_named(cli, layers, plant, more):
    plant("abs", lambda x: -x)
    blames(cli(*COMPARE, *more.split()), "size", "The rewrite planted_rule, patch", "in decluttering")


def test_a_wrong_rewrite_in_code_generation(cli, layers, plant):
    plant("tanh", lambda x: x, prepare.rewrite)
    blames(cli(*COMPARE), "squashed", "planted_rule", "in preparing for the processor")


def test_a_wrong_rewrite_in_a_loop(cli, save_model, plant):
    weights = {"w": np.ones((1, 4, 3), np.float32), "r": np.ones((1, 4, 4), np.float32)}
    save_model([("RNN", ["x", "w", "r"], "rnn", {"hidden_size": 4})], {"x": ["T", 1, 3]}, ["rnn"], weights)
    plant("tanh", lambda x: x)
    blames(cli(*COMPARE), "rnn", "The rewrite planted_rule")


def test_a_rewrite_that_only_rounds_is_not_called_wrong(cli, save_model, plant):
    nodes = [("Abs", ["x"], "size"), ("Mul", ["size", "big"], "phase"), ("Sin", ["phase"], "y")]
    save_model(nodes, {"x": ["T"]}, ["y"], {"big": np.float32(1e6)})
    plant("abs", lambda x: where(x < 0, x * -1.000001, x * 1.000001))
    blames(cli(*COMPARE), "size", "Rounding, which the model amplifies")


@pytest.mark.parametrize("more", ["", "--along T --against numpy"])
def test_a_wrong_kernel_is_named(cli, layers, wrong_abs_kernel, more):
    outcome = cli(*COMPARE, *more.split())
    blames(outcome, "size", "Cause: The generated code")
    assert '"again"' in outcome.out, "watching the kernels must leave them fused"


def test_a_wrong_streaming_rule_is_named(cli, layers, monkeypatch):
    def skip_tanh(streamer, node):
        if node.op.name != "tanh":
            return None
        track = streamer.track(node.inputs[0])
        return streamer.keep(replace(track, wire=node.output))

    monkeypatch.setitem(pulser.RULES, Elementwise, skip_tanh)
    blames(cli(*COMPARE, "--along", "T"), "squashed", "The pulsing of tanh")


def test_a_model_that_is_read_differently(cli, layers, monkeypatch):
    misread = onnx.load("m.onnx")
    misread.graph.node[4].op_type = "Relu"
    load = options.load
    monkeypatch.setattr(options, "load", lambda source, **cut: load(misread, **cut))
    blames(cli(*COMPARE, "--against", "onnxruntime"), "size", "read the model differently")


def test_saved_answers_with_inner_tensors(cli, save_model):
    save_model([("Neg", ["x"], "a"), ("Abs", ["a"], "b"), ("Exp", ["b"], "y")], {"x": [3]}, ["y"])
    x = np.array([-1.0, 2, 3])
    np.savez("x.npz", x=x)
    np.save("right.npy", np.exp(abs(x)))
    assert cli("compare", "m.onnx", "x.npz", "--against", "right.npy").status == 0
    np.savez("theirs.npz", x=x, a=-x, b=-x, y=np.exp(-x))
    blames(cli("compare", "m.onnx", "x.npz", "--against", "theirs.npz"), "b", "-3.0 instead of 3.0 at [2]")


def test_errors_that_only_add_up_blame_no_node(cli, save_model):
    names = [f"t{i}" for i in range(6)]
    nodes = [("Mul", [a, "one"], b) for a, b in zip(["x", *names], names, strict=False)]
    save_model(nodes, {"x": []}, ["t5"], {"one": np.float32(1.5)})
    np.save("x.npy", 1.0)
    np.savez("theirs.npz", **{name: (1.5 * 1.00008) ** i for i, name in enumerate(names, 1)})
    arguments = "compare", "m.onnx", "x.npy", "--against", "theirs.npz"
    blames(cli(*arguments), "t2", "no node differs by more than rounding")
    assert cli(*arguments, "--tolerance", "1e-3").status == 0


def test_a_folded_constant_may_round(cli, save_model):
    save_model([("Exp", ["one"], "e"), ("Add", ["x", "e"], "y")], {"x": []}, ["y"], {"one": np.float32(1)})
    np.save("x.npy", 0.0)
    np.savez("theirs.npz", e=2.71828, y=5.0)
    blames(cli("compare", "m.onnx", "x.npy", "--against", "theirs.npz"), "y")


def test_a_few_values_may_tip_over_a_threshold(cli, save_model):
    save_model([("Tanh", ["x"], "t"), ("Floor", ["t"], "y")], {"x": [200]}, ["y"])
    np.save("x.npy", np.ones(200))
    for flipped, cause in ((2, "tips a value over a threshold"), (3, "read the model differently")):
        np.save("theirs.npy", np.arange(200) < flipped)
        blames(cli("compare", "m.onnx", "x.npy", "--against", "theirs.npy"), "y", cause)


def test_random_operators_get_the_same_bits(cli, noisy, plant):
    assert cli(*COMPARE).rows[1][-1] == "agrees"
    plant("abs", lambda x: -x)
    blames(cli(*COMPARE), "size", "planted_rule")


def test_behind_another_engines_noise_the_kernels_are_checked(cli, noisy, request):
    outcome = cli(*COMPARE, "--against", "onnxruntime")
    assert (outcome.status, outcome.rows[1][1]) == (0, "random:")
    request.getfixturevalue("wrong_abs_kernel")
    blames(cli(*COMPARE, "--against", "onnxruntime"), "size", "The generated code")


def test_a_model_that_only_feeds_settle(cli, save_model, plant):
    save_model([("Abs", ["x"], "y")], {"x": None}, ["y"])
    np.save("x.npy", np.ones((2, 2)))
    plant("abs", lambda x: -x)
    blames(cli("compare", "m.onnx", "x.npy"), "y", "planted_rule")


@pytest.mark.parametrize(
    ("actual", "expected", "beyond"),
    [
        ([np.nan, np.inf, -0.0], [np.nan, np.inf, 0.0], 0),
        ([np.nan, 1.0], [1.0, np.nan], 2),
        ([np.inf, 1.0], [-np.inf, 1.0], 1),
        ([1e-3, 0.0], [0.0, 0.0], 1),
        ([2**62 + 1], [2**62], 1),
        ([True, False], [True, True], 1),
        ([1.0], [[1.0]], 1),
        ([], [], 0),
    ],
)
def test_gaps(actual, expected, beyond):
    assert measure_gap(np.array(actual), np.array(expected), 0).beyond == beyond


def test_refusals(cli, layers, monkeypatch):
    np.savez("other.npz", z=[1.0])
    cli(*COMPARE, "--against", "other.npz").refused('none of the outputs "y"')
    cli(*COMPARE, "--against", "onnx").refused("onnxruntime or a file")
    cli(*COMPARE, "--against", "whole").refused("--along")
    cli(*COMPARE, "--tolerance", "inf").refused("finite")
    cli("compare", "m.onnx").refused("--size T=")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    cli(*COMPARE, "--against", "onnxruntime").refused("pip install onnxruntime")
