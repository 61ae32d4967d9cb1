"""Every node test that comes with the onnx package, through the backend, judged by the standard's own runner."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import rillet
from rillet import onnx_backend

SHARDS = 16  # so that generating the cases is not a part of collecting the tests

UNSUPPORTED = {
    r"regex_full_match|string_(concat|split)|strnormalizer": "tensors of strings",
    r"image_decoder": "decoding pictures is left to an image library",
    r"adagrad|adam|momentum|nesterov_momentum": "the domain of optimisers",
}
"""Each of these must raise a `rillet.Error`."""

MISSED = {
    r"dft_inverse(_opset19)?$": (2e-7, "it expects 1.9e-7, the rounding noise of one FFT, where the answer is 0"),
}
"""Each of these must miss the standard's tolerance, by no more than this absolute error."""

RANDOM = r"bernoulli|training_dropout(?!_zero)"
"""Only the shapes and dtypes of these can be compared."""


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(), key=lambda case: case.name)


def is_named(case, pattern):
    return re.match(f"test_({pattern})", case.name)


def decoded(value):
    if isinstance(value, list | tuple):
        return [decoded(item) for item in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def leaves(values):
    """The runner cannot compare scalars in a sequence, so sequences go to it as their length and their items."""
    for value in values:
        yield from [np.array(len(value)), *value] if isinstance(value, list) else [value]


def run(case):
    prepared = onnx_backend.prepare(case.model)
    pairs = [(decoded(expected), prepared.run(decoded(inputs))) for inputs, expected in case.data_sets]
    assert not prepared.host_ops
    return [(list(leaves(expected)), list(leaves(outputs))) for expected, outputs in pairs]


def judge(case):
    if any(is_named(case, pattern) for pattern in UNSUPPORTED):
        with pytest.raises(rillet.Error):
            run(case)
        return
    for expected, outputs in run(case):
        if is_named(case, RANDOM):
            assert [(x.dtype, x.shape) for x in outputs] == [(x.dtype, x.shape) for x in expected]
        elif error := next((error for pattern, (error, _) in MISSED.items() if is_named(case, pattern)), None):
            Runner.assert_similar_outputs(expected, outputs, case.rtol, error)
            with pytest.raises(AssertionError):
                Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)
        else:
            Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests(shard, subtests):
    size = -(-len(all_cases()) // SHARDS)  # neighbours often compile to the same code
    for case in all_cases()[shard * size : (shard + 1) * size]:
        with subtests.test(case.name):
            judge(case)


def test_every_exception_names_some_case():
    for pattern in [*UNSUPPORTED, *MISSED, RANDOM]:
        assert any(is_named(case, pattern) for case in all_cases()), pattern
