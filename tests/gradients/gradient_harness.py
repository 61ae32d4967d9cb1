"""Gradients against central differences of the float64 forward pass."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

import rillet
from rillet.driver.recipes.traced import FromGraph
from rillet.graph import Fact, Graph, Scope, dims
from rillet.model import Model
from rillet.ops import Wire, placeholder

STEP = 1e-6
MOST_PROBES = 2


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def parse(text, opset=20, **weights):
    """A model in ONNX's text form, without its header."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def node(call, *arrays, free=(), outputs=1, **constants):
    """A model of one ONNX call, and its feeds, which are named a, b, c... The axes of `a` in `free` are symbolic."""
    feeds = dict(zip("abcdefgh", arrays, strict=False))

    def declared(name, x):
        shape = ",".join(f"n{i}" if name == "a" and i in free else str(n) for i, n in enumerate(x.shape))
        kind = {"float64": "double", "float32": "float"}.get(x.dtype.name, x.dtype.name)
        return f"{kind}[{shape}] {name}" if shape else f"{kind} {name}"

    results = ", ".join(f"y{i}" for i in range(outputs))
    inputs = ", ".join(declared(name, x) for name, x in feeds.items())
    return rillet.load(parse(f"g ({inputs}) => ({results}) {{ {results} = {call} }}", **constants)), feeds


def built(function, *arrays, symbols=None):
    """A model of a function on wires, and its feeds. `symbols` names sizes, which are then symbolic everywhere."""
    feeds, named = dict(zip("abcdefgh", arrays, strict=False)), symbols or {}
    with Scope():
        shapes = {name: tuple(dims.symbol(named[n]) if n in named else n for n in x.shape) for name, x in feeds.items()}
        inputs = [placeholder(name, Fact(x.dtype, shapes[name])) for name, x in feeds.items()]
        results = function(*inputs)
        outputs = {f"y{i}": y for i, y in enumerate([results] if isinstance(results, Wire) else results)}
        return Model(FromGraph(Graph.close(inputs, outputs))), feeds


def gradients(model, feeds, wrt=None, seeds=None):
    """By compiled code, for incoming gradients that are ones unless given."""
    wrt = wrt or [name for name, x in feeds.items() if x.dtype.kind == "f"]
    seeds = seeds or {name: np.ones_like(y) for name, y in model.recipe.evaluate(feeds).items() if y.dtype.kind == "f"}
    results = model.vjp(wrt).compile().run(feeds | {f"grad.{name}": seed for name, seed in seeds.items()})
    return [results[f"grad.{name}"] for name in wrt]


def check(model, feeds, wrt=None, *, compiled=True, prefix="grad."):
    """Each gradient is probed at single elements, and along a direction that moves them all. Gives the vjp's run."""
    wrt = wrt or [name for name, x in feeds.items() if x.dtype.kind == "f"]
    random, forward = np.random.default_rng(0), model.recipe.evaluate(feeds)
    seeds = {name: random.standard_normal(y.shape) for name, y in forward.items() if y.dtype.kind == "f"}
    differentiated, fed = model.vjp(wrt), feeds | {prefix + name: seed for name, seed in seeds.items()}
    runs = [differentiated.recipe.evaluate(fed)]
    if compiled:
        program = differentiated.compile()
        runs.append(program.run(fed))
        assert not program.host_ops or model.compile().host_ops

    def loss(name, x):
        outputs = model.recipe.evaluate(feeds | {name: x})
        return sum(np.vdot(outputs[output], seed) for output, seed in seeds.items())

    for name in wrt:
        x = feeds[name]
        probed = random.permutation(x.size)[:MOST_PROBES]
        directions = [random.standard_normal(x.shape), *((np.arange(x.size) == i).reshape(x.shape) for i in probed)]
        slopes = [(loss(name, x + STEP * d) - loss(name, x - STEP * d)) / (2 * STEP) for d in directions]
        for results in runs:
            grad = results[prefix + name]
            assert (grad.dtype, grad.shape) == (x.dtype, x.shape)
            found = [np.vdot(grad, d) for d in directions]
            np.testing.assert_allclose(found, slopes, rtol=1e-6, atol=1e-6, equal_nan=False, err_msg=name)
    for results in runs:
        for name, y in forward.items():
            np.testing.assert_allclose(results[name], y, rtol=1e-9, atol=1e-9)
    return differentiated, fed
