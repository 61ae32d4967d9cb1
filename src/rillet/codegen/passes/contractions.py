"""Contractions with weights, specialized for the processor: in stages, or on narrower numbers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from rillet.codegen.ir.hints import SizeHints
from rillet.codegen.options import Options
from rillet.codegen.passes.blocks import sum_in_blocks
from rillet.codegen.passes.decoding import version_attention
from rillet.codegen.passes.int16 import Narrowing
from rillet.codegen.passes.layers import Layer, SumByWords, SumInFloats
from rillet.codegen.passes.rounding import converted, round_quickly
from rillet.codegen.passes.winograd import convolve_by_tiles
from rillet.graph import Array, CompileError, Graph, Node, Rules, dims, has_one_reader, scope
from rillet.graph.facts import F32, I32, dtype_named
from rillet.ops import Einsum, Elementwise, MixedEinsum, Pad, ViewOp, Window, Wire, constant, emit, pad
from rillet.ops import elementwise as mini
from rillet.ops.blocks import BlockProduct
from rillet.ops.quantization import FEWEST_DOTTED, pair_sums
from rillet.ops.reductions import Contraction, working_dtype
from rillet.target.dots import LARGEST_PAIR
from rillet.target.processors import Target

_DEEPEST_BYTES = 8 << 10  # of the weights for one result, in one stage
_MANY_ROWS = 16  # with fewer, the time goes into reading the weights
_FEWEST_HALVED = 256  # weights
_EXACT_IN_FLOATS = 1 << 24
_I8, _U8 = dtype_named("i8"), dtype_named("u8")


def specialize_contractions(graph: Graph, options: Options) -> Graph:
    rules, hint, target = Rules(), SizeHints(graph, options.sizes), options.target
    is_fast, graph = options.precision == "fast", _widened_before_windows(version_attention(graph, hint), hint)
    # A tile would mix a stream's warm-up frames, which may not be finite, with real ones.
    tiled = (
        graph if graph.states or options.weights != "f32" else convolve_by_tiles(graph, hint, target, is_fast=is_fast)
    )

    @rules(Einsum, MixedEinsum)
    def specialize_contraction(node: Node[Contraction]) -> Wire | None:
        if isinstance(node.op, SumInFloats | SumByWords) or sum(w.value is not None for w in node.inputs) != 1:
            return None
        layer = Layer(node, hint)
        if isinstance(node.op, MixedEinsum):
            return _on_bytes(layer, target) or _in_stages(layer, layer.weights.itemsize)
        if is_fast and (narrowing := Narrowing.of(layer, target)):
            return _in_stages(layer, 2, narrowing.stages) or narrowing.wire()
        return _halved(layer, options.weights, target) or _in_stages(layer, layer.weights.itemsize)

    rules(BlockProduct)(lambda node: sum_in_blocks(node, target))
    rules(Elementwise)(_shorten_epilogue)
    return round_quickly(rules.apply(tiled))


def _widened_before_windows(graph: Graph, hint: SizeHints) -> Graph:
    """A convolution of float16 is then one of float32, and not a product with a copy of all its windows."""
    rules = Rules()

    @rules(Elementwise)
    def widen_before_windows(node: Node[Elementwise]) -> Wire | None:
        return _before_views(node.inputs[0], lambda x: x.astype(F32)) if is_widened_windows(node) else None

    def is_widened_windows(node: Node[Any]) -> bool:
        if node.op != Elementwise(mini.CAST, F32):
            return False
        source, slides = node.inputs[0], False
        while isinstance(source.producer.op, ViewOp | Pad):
            source, slides = source.producer.inputs[0], slides or isinstance(source.producer.op, Window)
        return slides and hint(source.size) <= hint(node.output.size)

    return rules.apply(graph) if any(map(is_widened_windows, graph.nodes)) else graph


def _shorten_epilogue(node: Node[Elementwise]) -> Wire | None:
    """Offsets of integer sums merge, and sums made in floats stay there. Neither changes a bit."""
    sums, offset = _without_offset(node.inputs[0])
    if node.op.function is mini.SUB and offset is not None and node.inputs[1].value is not None:
        return sums - (node.inputs[1] + offset) if isinstance(sums.producer.op, SumByWords) else None
    op = sums.producer.op
    if node.op != Elementwise(mini.CAST, F32) or not isinstance(op, SumInFloats) or not has_one_reader(sums):
        return None
    if offset is not None and (offset.astype(F32) != offset).any():
        return None
    floats = sums.producer.rebuilt(sums.producer.inputs, replace(op, dtype=F32)).output
    return floats if offset is None else floats - offset.astype(F32)


def _without_offset(x: Wire) -> tuple[Wire, Array | None]:
    if x.dtype != I32 or x.producer.op != Elementwise(mini.SUB) or not has_one_reader(x):
        return x, None
    sums, offset = x.producer.inputs
    return (x, None) if offset.value is None else (sums, offset.value)


def _in_stages(layer: Layer, itemsize: int, fewest: int = 1) -> Wire | None:
    """A panel of weights must stay cached while all rows read it, so a very deep sum adds up shallower ones."""
    is_reread = layer.rows >= _MANY_ROWS or layer.hint.is_heavy  # here, or by a program that shares the weights
    stages, label = -(-layer.depth * itemsize // _DEEPEST_BYTES) if is_reread else 1, layer.longest
    if (stages := max(stages, fewest)) < 2 or label is None or working_dtype(layer.dtype) != layer.dtype:
        return None

    def stage(start: int, stop: int) -> Wire:
        operands = zip(layer.inputs, layer.op.operands, strict=True)
        return emit(layer.op, *(wire.narrow(own.index(label), start, stop - start) for wire, own in operands))

    bounds = sorted({layer.sizes[label] * i // stages for i in range(stages + 1)})
    return reduce(Wire.__add__, itertools.starmap(stage, itertools.pairwise(bounds))) if len(bounds) > 2 else None


def _halved(layer: Layer, storage: str, target: Target) -> Wire | None:
    """With 16-bit weights: on request, or where reading them may be the cost and they lose nothing."""
    if layer.dtype != F32 or layer.weights.size < _FEWEST_HALVED:
        return None
    if storage == "f32":
        may_be_token = layer.hint.is_heavy and bool(dims.symbols_of(*layer.x.shape[1:]))
        kinds = ["f16"] * target.converts_float16 + ["bf16"] * layer.hint.is_heavy
        exact = (_exactly(layer.weights, kind) for kind in kinds if layer.rows < _MANY_ROWS or may_be_token)
        found = next((halves for halves in exact if halves is not None), None)
        return None if found is None else emit(MixedEinsum(*layer.labels, F32), layer.x, constant(found))
    with np.errstate(over="ignore"):
        halves = layer.weights.astype(dtype_named(storage))
    if (np.isinf(halves) != np.isinf(layer.weights)).any():
        raise CompileError(
            f'the weights of "{scope.current_origin()}" are too large for {storage}. '
            f'Compile with weights="{"bf16" if storage == "f16" else "f32"}".'
        )
    return emit(MixedEinsum(*layer.labels, F32), layer.x, constant(halves))


def _exactly(weights: Array, kind: str) -> Array | None:
    for part in (weights.flat[:_FEWEST_HALVED], weights):  # the first settles it for most layers, and all take long
        if kind == "bf16" and (part.view(np.uint32) & 0xFFFF).any():  # without the dtype, which is slow to import
            return None
        with np.errstate(over="ignore"):
            if not np.array_equal(halves := part.astype(dtype_named(kind)), part):
                return None
    return halves


def _on_bytes(layer: Layer, target: Target) -> Wire | None:
    """Sums of 8-bit products, by dot instructions where those fit and otherwise in floats."""
    if layer.dtype != I32 or layer.x.dtype not in (_I8, _U8) or layer.weights.dtype != _I8 or layer.longest is None:
        return None
    label = layer.longest
    is_exact = 255 * int(layer.for_results(np.abs(layer.weights.astype(I32))).max(initial=0)) < _EXACT_IN_FLOATS
    # With few filters the lanes run along the sum, unless they can take the channels of a depthwise layer.
    is_depthwise = layer.filters < 4 and layer.weights.size > layer.filters * layer.depth
    if not target.dots_for(_I8) or is_depthwise or (is_exact and layer.sizes[label] < FEWEST_DOTTED):
        x = _before_views(layer.x, lambda x: converted(x, F32))
        # With dot instructions only a few small layers come here. Without them all do, so their weights stay bytes.
        weights = constant(layer.weights, F32 if target.dots_for(_I8) else _I8)
        return emit(SumInFloats(*layer.labels, I32), x, weights) if is_exact else None

    axis = layer.labels[1].index(label)
    dots = target.dots_for(_I8)
    dot = next(d for d in dots if not d.may_saturate or pair_sums(layer.weights, axis).max() <= LARGEST_PAIR)
    wanted = dot.activations
    shift = 0 if np.can_cast(layer.x.dtype, wanted) else 128 if wanted == _U8 else -128
    x = _before_views(layer.x, lambda x: converted(x, wanted, shift))
    x = x.reshape(layer.sizes.get(own, dim) for own, dim in zip(layer.labels[0], x.shape, strict=True))  # not symbols
    missing = -layer.sizes[label] % (I32.itemsize // wanted.itemsize)
    operands = zip((x, constant(layer.weights)), layer.labels, strict=False)
    padded = (pad(wire, own.index(label), 0, missing) for wire, own in operands)
    sums = emit(SumByWords(*layer.labels, I32, label, dot), *padded)
    return sums - layer.for_results(layer.weights.astype(I32)) * shift if shift else sums


def _before_views(x: Wire, convert: Callable[[Wire], Wire]) -> Wire:
    """Convert each element once, in the kernel that makes it, however many windows show it."""
    steps: list[Any] = []
    while isinstance(x.producer.op, ViewOp | Pad):
        steps.append(x.producer.op)
        (x,) = x.producer.inputs
    result = convert(x)
    for op in reversed(steps):
        if isinstance(op, Pad):
            filler = convert(constant(op.value, x.dtype)).value
            assert filler is not None
            result = pad(result, op.axis, op.before, op.after, op.mode, filler.item())
        else:
            result = emit(op, result)
    return result
