"""Random graphs, each checked against its NumPy evaluation.

Tensors hold small whole numbers unless a test says otherwise. Sums and products of those are exact in any order,
so most graphs must match to the bit. RILLET_EXAMPLES multiplies the number of graphs.
"""

import math
import os
import random
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from fenced import run_fenced

from rillet.codegen.llvm.objects import compile_object
from rillet.codegen.options import Options
from rillet.codegen.passes import contractions
from rillet.codegen.schedule import bands, choice
from rillet.driver.compiler import executable_of
from rillet.driver.pipeline import generate
from rillet.graph import Fact, Graph, InputError, Scope, dims
from rillet.graph.facts import BOOL, F32, F64, I64, dtype_named, is_float
from rillet.ops import Constant, Elementwise, Fourier, Softmax, Wire, constant, placeholder
from rillet.ops import elementwise as mini
from rillet.ops.functions import arange, maximum
from rillet.ops.views import with_dim
from rillet.target.host import runnable_targets
from rillet.target.processors import LEVELS, Caches, Costs

F16, BF16 = dtype_named("f16"), dtype_named("bf16")
FLOATS = [F32, F64, F16, BF16]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NUMBERS = FLOATS + INTEGERS
DTYPES = [*NUMBERS, BOOL]
FOREIGN_TARGETS = [
    replace(level, triple=f"{level.architecture.name}-unknown-linux-gnu")
    for level in LEVELS
    if level.name not in runnable_targets()
]

_RUNS = 3
_SIZES = [0, 1, 1, 1, *[2, 3, 4, 5] * 3, 6, 7, 7, 8, 8, 9, 11, 13, 15, 16, 16, 17, 19, 24, 31, 32, 33, 47, 64, 67, 131]
_TOLERANCES = {F64: 1e-11, F32: 2e-5, F16: 2**-9, BF16: 2**-6}


def small_numbers(rng, shape, dtype):
    if dtype == BOOL:
        return rng.random(shape) < 0.5
    return rng.integers(0 if dtype.kind == "u" else -3, 4, shape)


def awkward_numbers(rng, shape, dtype):
    """Small numbers, with NaN and infinities among floats, and the whole range among integers."""
    x = np.asarray(small_numbers(rng, shape, dtype), dtype)
    if dtype == BOOL:
        return x
    if is_float(dtype):
        others = rng.choice([np.nan, np.inf, -np.inf], shape).astype(dtype)
        return np.where(rng.random(shape) < rng.choice([0.01, 0.2]), others, x)
    limits = np.iinfo(dtype)
    return np.where(rng.random(shape) < 0.3, rng.integers(limits.min, limits.max, shape, dtype, endpoint=True), x)


class Sketch(random.Random):
    """The choices that make one graph, its inputs, and the sizes that it will run at."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.inputs = {}
        self.runs = [{} for _ in range(_RUNS)]
        self._symbolic_share = self.choice([0, 0, 0.4, 0.8])

    def chance(self, probability):
        return self.random() < probability

    def dtype(self, among=DTYPES):
        return F32 if F32 in among and self.chance(0.5) else self.choice(among)

    def size(self, least=0, most=131):
        return self.choice([size for size in _SIZES if least <= size <= most] or [self.randint(least, most)])

    def dim(self, least=0, most=131):
        """A fixed size, or a symbol that differs from run to run."""
        if not self.chance(self._symbolic_share):
            return self.size(least, most)
        return self.symbol([self.size(least, most) for _ in self.runs])

    def respelled(self, dim):
        """Now and then a new symbol with the same values, so that only a guard says that the two are equal."""
        if dim == 1 or not self.chance(self._symbolic_share / 4):
            return dim
        return self.symbol([dims.value_of(dim, run) for run in self.runs])

    def symbol(self, values):
        name = f"n{len(self.runs[0])}"
        for run, value in zip(self.runs, values, strict=True):
            run[name] = value
        # An empty input tells the size. The compiler expects a leading axis to be short, and any other long.
        self.input(self.choice([(dims.symbol(name), 0), (0, dims.symbol(name))]), F32)
        return dims.symbol(name)

    def largest(self, dim):
        return max(dims.value_of(dim, run) for run in self.runs)

    def least(self, dim):
        return min(dims.value_of(dim, run) for run in self.runs)

    def shape(self, rank=None, least=0, room=6000):
        shape = []
        for _ in range(self.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4]) if rank is None else rank):
            shape.append(self.dim(least, max(least, room // max(1, self.largest(dims.product(shape))))))
        return tuple(self.shuffled(shape))

    def shuffled(self, items):
        return self.sample(list(items), len(items))

    def some(self, items):
        return sorted(self.sample(list(items), self.randint(1, len(items))))

    def broadcastable(self, shape):
        return tuple(1 if self.chance(0.3) else self.respelled(dim) for dim in shape)

    def input(self, shape, dtype, fill=small_numbers):
        wire = placeholder(f"x{len(self.inputs)}", Fact(dtype, tuple(shape)))
        self.inputs[wire] = fill
        return wire

    def weights(self, shape, dtype, fill=small_numbers):
        """A constant, or the first or last part of one along each symbolic axis."""
        whole = tuple(map(self.largest, shape))
        stored = tuple(1 if self.chance(0.05) else size for size in whole)
        x = constant(np.broadcast_to(np.asarray(fill(self.numbers, stored, dtype)).astype(dtype), whole))
        for axis, dim in enumerate(shape):
            x = x.narrow(axis, self.choice([0, whole[axis] - dim]), dim)
        return x

    def tensor(self, shape, dtype, fill=small_numbers):
        """An input or an intermediate result, often seen through a view."""
        shape, kind = tuple(shape), self.random()
        if kind < 0.45 or not shape:
            return self.input(shape, dtype, fill)
        axis = self.randrange(len(shape))
        if dtype == I64 and fill is small_numbers and self.chance(0.3):
            return arange(dims.product(shape)).reshape(shape)
        if kind < 0.65:
            order = self.shuffled(range(len(shape)))
            return self.tensor([shape[i] for i in order], dtype, fill).transpose(np.argsort(order).tolist())
        if kind < 0.8:
            step, margin = self.choice([1, 1, -1, -1, 2, 3, 4, 5, -2]), self.choice([0, 0, 3])
            length = shape[axis] * abs(step) + margin
            whole = self.input(with_dim(shape, axis, length), dtype, fill)
            if step > 0:  # it ends on the last element, next to the guard page
                return whole.narrow(axis, margin + step - 1, shape[axis], step)
            return whole.narrow(axis, length - 1 - margin, shape[axis], step)
        if kind < 0.85:
            return self.operand(with_dim(shape, axis, 1), dtype, fill).broadcast_to(shape)
        x = self.tensor(shape, dtype, fill)
        return maximum(x, x) if dtype in DTYPES else x

    def operand(self, shape, dtype, fill=small_numbers):
        return (self.weights if self.chance(0.4) else self.tensor)(shape, dtype, fill)

    def feeds(self, sizes):
        shapes = {wire: tuple(dims.value_of(dim, sizes) for dim in wire.shape) for wire in self.inputs}
        return [np.asarray(fill(self.numbers, shapes[w], w.dtype)).astype(w.dtype) for w, fill in self.inputs.items()]

    def graph(self, build):
        with Scope():
            outputs = build(self)
            outputs = [outputs] if isinstance(outputs, Wire) else outputs
            return Graph.close(list(self.inputs), {f"y{i}": wire for i, wire in enumerate(outputs)})


def rounds(node):
    """Whether generated code may differ from NumPy in the last places, even on whole numbers."""
    op = node.op
    if isinstance(op, Constant) and op.value.dtype in FLOATS:  # such a node may have been folded
        values = op.value.astype(F64)
        return bool((values[np.isfinite(values)] % 1).any())
    if isinstance(op, Elementwise):
        return is_float(node.output.dtype) and (not op.function.exact or op.function in (mini.DIV, mini.SQRT))
    return isinstance(op, Softmax | Fourier)


def _tolerance(graph):
    nodes = list(graph.walk())
    if not any(map(rounds, nodes)):
        return 0
    return max(_TOLERANCES.get(wire.dtype, 0) for node in nodes for wire in node.outputs)


def assert_agree(got, want, tolerance=0):
    """`tolerance` is relative to the largest result, or to 1 if all are smaller."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype not in FLOATS:
        np.testing.assert_array_equal(got.reshape(-1).view(np.uint8), want.flatten().view(np.uint8))
        return
    got, want = got.astype(F64), want.astype(F64)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want[np.isfinite(want)]).max(initial=1))


def assert_runs_as_evaluated(executable, graph, feeds):
    try:
        wanted = graph.evaluate(feeds)
    except InputError:
        with pytest.raises(InputError):
            run_fenced(executable, feeds, at_end=True)
        return
    for at_end in (True, False):
        for got, want in zip(run_fenced(executable, feeds, at_end=at_end), wanted, strict=True):
            assert_agree(got, want, _tolerance(graph))


def _describe(graph):
    names = {wire: f"v{i}" for i, wire in enumerate(wire for node in graph.nodes for wire in node.outputs)}
    for node in graph.nodes:
        results = ", ".join(f"{names[wire]} [{wire.fact}]" for wire in node.outputs)
        yield f"{results} = {node.op.name} {node.op.info} ({', '.join(names[wire] for wire in node.inputs)})"
    yield f"outputs: {', '.join(names[wire] for wire in graph.outputs)}"


def check(build, seed):
    sketch = Sketch(seed)
    graph = sketch.graph(build)
    options = Options(sketch.choice(list(runnable_targets().values())), sketch.choice([1, 2]))
    print(*_describe(graph), f"seed {seed}, {options.target.name}, threads={options.threads}, {sketch.runs}", sep="\n")
    with ExitStack() as patches:
        if sketch.chance(0.7):  # small kernels then take the paths of large ones
            costs, caches = Costs(cycles_per_part=sketch.choice([1, 50])), Caches(budget=256)
            options = replace(options, target=replace(options.target, costs=costs, caches=caches))
            patches.enter_context(mock.patch.object(contractions, "_DEEPEST_BYTES", 200))
            patches.enter_context(mock.patch.object(choice, "_DEEP", 8))
            patches.enter_context(mock.patch.object(bands, "_FEWEST_ROWS", sketch.choice([1, 5])))
        executable = executable_of(graph, options)
        if sketch.chance(0.15):
            assert compile_object(generate(graph, replace(options, target=sketch.choice(FOREIGN_TARGETS))).module)
    for sizes in sketch.runs if sketch.runs[0] else sketch.runs[:2]:
        assert_runs_as_evaluated(executable, graph, sketch.feeds(sizes))


def agrees_with_numpy(examples):
    """Turn `build(sketch) -> outputs` into a test."""

    def decorate(build):
        def test():
            for number in range(math.ceil(examples * float(os.environ.get("RILLET_EXAMPLES", "1")))):
                check(build, _seed_of(f"{build.__name__} {number}"))

        test.__name__, test.__qualname__, test.__doc__ = build.__name__, build.__qualname__, build.__doc__
        test.build = build
        return test

    return decorate


def _seed_of(text):
    return random.Random(text).getrandbits(32)


def indices_into(sketch, shape, length):
    """In range if the axis is not empty, and some of them negative."""
    least = sketch.least(length)
    if isinstance(length, int) or sketch.chance(0.3):
        return sketch.operand(shape, I64, lambda rng, shape, _: rng.integers(-least, max(least, 1), shape))
    raw = sketch.tensor(shape, I64, lambda rng, shape, _: rng.integers(0, 1000, shape))
    return raw % (2 * length) - length
