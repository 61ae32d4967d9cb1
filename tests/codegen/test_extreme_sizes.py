"""Sizes that data decide can be anything, and generated code computes with them in 64 bits."""

import numpy as np
import pytest
from fenced import run_fenced
from sketches import Sketch

from rillet.codegen.options import Options
from rillet.driver.compiler import executable_of
from rillet.graph import InputError
from rillet.graph.facts import F32, I64
from rillet.ops.functions import measure
from rillet.target.host import host_target

X = np.arange(4, dtype=F32)


def runner(build):
    """Of `build(x, n)`, where the size `n` is an input's value."""
    graph = Sketch(0).graph(lambda s: build(s.input(X.shape, F32), measure(s.input((), I64))))
    executable = executable_of(graph, Options(host_target()))
    return lambda n: run_fenced(executable, [X, np.array(n, I64)], at_end=True)[0]


def test_a_guard_does_not_hold_by_wrapping_around():
    run = runner(lambda x, n: x.reshape((4, n)).sum(1))
    np.testing.assert_array_equal(run(1), X)
    with pytest.raises(InputError):
        run(2**62 + 1)


@pytest.mark.parametrize("step", [1, -1])
def test_a_slice_that_no_guard_covers_is_still_checked(step):
    run = runner(lambda x, n: x.narrow(0, 1, n, step).sum())
    assert [run(n) for n in (0, 1, 2)] == [0, 1, 2 + step]
    for n in (-1, 4, 10**9):
        with pytest.raises(InputError, match="the slice reaches outside an axis of size 4"):
            run(n)
