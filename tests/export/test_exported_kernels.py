"""The random graphs of tests/codegen, exported and run as code for other processors.

RILLET_EXAMPLES multiplies the number of graphs.
"""

import itertools
import math
import os
import random
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from toolchains import TOOLCHAINS, Output, sizes_of

import rillet
from rillet.export import export
from rillet.export.signature import Outcome
from rillet.graph import CompileError, Fact, Graph, InputError, Scope, dims
from rillet.graph.facts import F32, F64
from rillet.ops import Elementwise, emit, placeholder

sys.path.append(str(Path(__file__).parents[1] / "codegen"))

import accuracy
import sketches
import test_compositions
import test_kernels
import test_movement
import test_specialized_contractions
from test_primitives import MOST_ULPS

from rillet.target.processors import Caches
from rillet.target.systems import target_named

MODULES = test_kernels, test_movement, test_compositions, test_specialized_contractions
BUILDS = [test.build for module in MODULES for test in vars(module).values() if hasattr(test, "build")]
_MOST_FROM_DATA = 4096
_BOARD_HEAP = 16 << 20  # bytes, as in drivers/board.ld


def check(build, seed, toolchain, folder, monkeypatch):
    """False if the graph has a host operator, and so cannot be exported, or is too large for the board."""
    sketch = sketches.Sketch(seed)
    graph = sketch.graph(build)
    print("\n".join([*sketches._describe(graph), f"{build.__name__} {seed} at {sketch.runs}"]))
    bounds = {node.origin: _MOST_FROM_DATA for node in graph.walk() if node.op.binds}
    bounds |= {name: max(run[name] for run in sketch.runs) for name in sketch.runs[0]}
    with monkeypatch.context() as patches:
        if sketch.chance(0.7):  # small kernels then take the paths of large ones
            small = replace(target_named(toolchain.target), caches=Caches(budget=256))
            patches.setattr("rillet.export.target_named", lambda name: small)
            patches.setattr(sketches.contractions, "_DEEPEST_BYTES", 200)
        try:
            export(graph, folder, "sketch", toolchain.target, bounds, "f32")
        except CompileError as error:
            assert "runs in NumPy" in str(error)
            return False
    memory = int(re.search(r"_MEMORY_SIZE (\d+)", (folder / "sketch.h").read_text())[1])
    if toolchain.system == "board.c" and memory > _BOARD_HEAP:
        return False
    cases = [_case(graph, sketch.feeds(sizes)) for sizes in sketch.runs]
    _, *results = toolchain.play(folder, "sketch", [("init",), *(call for call, _ in cases)])
    for (status, arrays), (_, wanted) in zip(results, cases, strict=True):
        assert status in ([Outcome.BAD_INDEX, Outcome.BAD_SIZES] if wanted is None else [Outcome.OK])
        for got, want in zip(arrays, wanted or (), strict=False):
            sketches.assert_agree(got, want, sketches._tolerance(graph))
    return True


def _case(graph, feeds):
    """A call, and what it must give: None if it must fail."""
    sizes = sizes_of(graph.fed, dict(zip(graph.fed, feeds, strict=True)))
    late = [wire for wire in graph.outputs if dims.symbols_of(*wire.shape) - sizes.keys()]
    try:
        wanted = graph.evaluate(feeds)
        shapes = [y.shape for y in wanted]
    except InputError:
        wanted = None
        shapes = [[0 if w in late else max(dims.value_of(dim, sizes), 0) for dim in w.shape] for w in graph.outputs]
    outputs = [Output(shape, wire.dtype) for shape, wire in zip(shapes, graph.outputs, strict=True)]
    return ("run", *sizes.values(), *feeds, *outputs, *(Output((wire.rank,)) for wire in late)), wanted


@pytest.mark.parametrize(
    ("name", "examples"),
    [("neon", 20), ("dotprod", 5), ("wasm", 8), ("cortex-m7", 8), ("cortex-m4", 3), ("armv7", 3)],
)
def test_random_graphs_agree_with_numpy(name, examples, tmp_path, monkeypatch):
    toolchain, count = TOOLCHAINS[name].require(), math.ceil(examples * float(os.environ.get("RILLET_EXAMPLES", "1")))
    kinds = [test_specialized_contractions.test_sums_of_byte_products.build] if name == "dotprod" else BUILDS
    builds = itertools.islice(itertools.cycle(random.Random(name).sample(kinds, len(kinds))), count)
    ran = [check(b, sketches._seed_of(f"{name} {i}"), toolchain, tmp_path, monkeypatch) for i, b in enumerate(builds)]
    assert sum(ran) >= 0.7 * count


@pytest.mark.parametrize("name", ["neon", "dotprod", "wasm", "cortex-m7"])
def test_four_bit_weights_agree_with_numpy(name, tmp_path, monkeypatch):
    toolchain, build = TOOLCHAINS[name].require(), test_specialized_contractions.test_products_with_four_bit_weights
    for seed in range(math.ceil(2 * float(os.environ.get("RILLET_EXAMPLES", "1")))):
        assert check(build.build, seed, toolchain, tmp_path, monkeypatch)


def worst_errors(toolchain, folder, dtype, count):
    """In units in the last place, by function."""
    truths = {function: accuracy.Truth.of(function, dtype, count) for function in accuracy.EXACTLY}
    feeds = [x for truth in truths.values() for x in truth.operands]
    with Scope():
        inputs = [placeholder(f"x{i}", Fact(dtype, x.shape)) for i, x in enumerate(feeds)]
        unread = iter(inputs)
        results = {f.name: emit(Elementwise(f), *(next(unread) for _ in t.operands)) for f, t in truths.items()}
        export(Graph.close(inputs, results), folder, "math", toolchain.target, {}, "f32")
    outputs = [Output(truth.rounded.shape, dtype) for truth in truths.values()]
    _, (_, arrays) = toolchain.play(folder, "math", [("init",), ("run", *feeds, *outputs)])
    return {function: truth.worst_error(y) for (function, truth), y in zip(truths.items(), arrays, strict=True)}


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", ["neon", "wasm", "cortex-m7", "cortex-m4"])
def test_math_functions_are_within_the_documented_bounds(name, dtype, tmp_path):
    errors = worst_errors(TOOLCHAINS[name].require(), tmp_path, dtype, 9000 if dtype == F32 else 300)
    assert all(error <= MOST_ULPS[function][dtype == F64] for function, error in errors.items()), errors


@pytest.mark.parametrize("name", ["neon", "wasm", "cortex-m7", "armv7"])
@pytest.mark.parametrize("function", [np.sqrt, np.log])
def test_denormals_are_flushed_only_where_that_is_harmless(name, function, tmp_path):
    toolchain, x = TOOLCHAINS[name].require(), np.float32([1e-40, 1e-45, 1e-30])
    model = rillet.trace(lambda x: {"sum": x + x, "y": function(x)}, {"x": "3,f32"})
    model.export(tmp_path, target=toolchain.target)
    _, (_, results) = toolchain.play(tmp_path, "model", [("init",), ("run", x, *[Output((3,), F32)] * 2)])
    seen = x if name == "wasm" or function is np.log else x * np.float32([0, 0, 1])
    np.testing.assert_allclose(results, [seen + seen, function(seen)], rtol=1e-6)
