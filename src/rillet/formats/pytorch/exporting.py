"""Calls PyTorch's ONNX exporter, and tells its failures in the terms of the module."""

from __future__ import annotations

import copy
import inspect
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.utils import _pytree as pytree

from rillet.formats.onnx.metadata import MAIN_GRAPH, Metadata
from rillet.formats.onnx.places import users_line
from rillet.formats.pytorch import assumptions
from rillet.graph import Fact, LoadError, Shape, dims

_LARGEST_MESSAGE = (1 << 31) - (1 << 24)
_LIBRARIES = "torch", "onnxscript", "onnx_ir", "sympy", "rillet"


class Example(NamedTuple):
    tensor: Any
    """Only its dtype, shape and layout count."""
    free_axes: Sequence[int]


class Exported(NamedTuple):
    content: bytes
    """An ONNX model, whose metadata hold what the trace assumed."""
    shapes: dict[str, Shape]
    """Of its inputs, in PyTorch's symbols."""
    program: Any
    changes_inputs: bool


def from_program(program: Any) -> Exported:
    return _converted(program, None, None, with_ranges=True)


def from_module(
    module: Any, facts: Mapping[str, Fact], sizes: Mapping[str, int], outputs: Sequence[str] | None
) -> Exported:
    """Traced at these values of the symbols. `outputs` are names for the results."""
    parameters = inspect.signature(module.forward).parameters
    by_name = facts.keys() <= parameters.keys() or any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    examples = {}
    with _explaining_failures():
        for name in sorted(facts, key=[*parameters, *facts].index) if by_name else facts:
            shape, dtype = facts[name].shape, getattr(torch, facts[name].dtype.name)
            free = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
            examples[name] = Example(torch.empty([dims.value_of(dim, sizes) for dim in shape], dtype=dtype), free)
    return from_examples(module, examples, outputs, by_name=by_name)


def from_examples(
    module: Any, examples: Mapping[str, Example], outputs: Sequence[str] | None = None, *, by_name: bool = False
) -> Exported:
    """It traces as the exporter would, since that does not hand out the conditions of its own trace."""
    with _exporting(), _evaluating(module), torch.inference_mode(False), torch.enable_grad():
        tensors, free = (
            {name: torch.empty_like(x.tensor) for name, x in examples.items()},
            torch.export.ShapesCollection(),
        )
        for name, example in examples.items():
            free[tensors[name]] = dict.fromkeys(example.free_axes, torch.export.Dim.AUTO)
        args, kwargs = ((), tensors) if by_name else (tuple(tensors.values()), {})
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):
            shapes = free.dynamic_shapes(module, args, kwargs)
            program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    return _converted(program, list(examples), outputs, with_ranges=False)


def _converted(
    program: Any, inputs: Sequence[str] | None, outputs: Sequence[str] | None, *, with_ranges: bool
) -> Exported:
    """Unoptimised, so that the weights keep their names."""
    unchecked = copy.copy(program)
    unchecked._guards_code = []  # the exporter would trace these checks too, and each `min` in them would add a guard
    with _exporting():
        made = torch.onnx.export(unchecked, input_names=inputs, verbose=False, optimize=False)
    graph, decomposed = made.model.graph, made.exported_program
    for name in decomposed.graph_signature.buffers_to_mutate.values():
        raise LoadError(
            f'the module changes "{name}" as it runs, and a Model never changes. '
            "Take that state as an argument and return its next value, then use feedback."
        )
    _name_outputs(made, _result_names(program, len(graph.outputs), outputs))
    if sum(x.const_value.nbytes for x in graph.initializers.values()) > _LARGEST_MESSAGE:
        raise LoadError("the weights pass 2 GB. Write a file with torch.onnx.export, and load that.")
    model, metadata, shapes = made.model_proto, Metadata(), {}
    tensors = [info for info in model.graph.input if info.type.tensor_type.shape.dim]
    traced = [shape for shape in assumptions.shapes_of(program).values() if shape]
    ranges = decomposed.range_constraints.items()
    fixed = {str(symbol): int(limits.lower) for symbol, limits in ranges if limits.lower == limits.upper}
    for info, shape in zip(tensors, traced, strict=True):
        shapes[info.name] = tuple(dims.substitute(assumptions.size_of(size), fixed) for size in shape)
        for written, dim in zip(info.type.tensor_type.shape.dim, shapes[info.name], strict=False):
            if isinstance(dim, int):
                written.dim_value = dim
            else:
                written.dim_param, metadata.dims[str(dim)] = str(dim), dim
    assumed = [*assumptions.assumptions_of(program, with_ranges=with_ranges), *assumptions.assumptions_of(decomposed)]
    guards = map(assumptions.guard_for, assumed)
    metadata.guards[MAIN_GRAPH] = list(dict.fromkeys(filter(None, guards)))
    del model.metadata_props[:]
    for key, value in metadata.encoded().items():
        model.metadata_props.add(key=key, value=value)
    return Exported(model.SerializeToString(), shapes, program, bool(decomposed.graph_signature.user_inputs_to_mutate))


def _result_names(program: Any, count: int, chosen: Sequence[str] | None) -> list[str]:
    """The keys of a dict and the fields of a named tuple. What has no name is `output`, or `output_0` and so on."""
    if chosen is not None:
        if isinstance(chosen, str) or len(set(chosen)) != count or not all(isinstance(x, str) and x for x in chosen):
            raise LoadError(f"the module gives {count} tensors, so outputs= must list {count} names, not {chosen!r}.")
        return list(chosen)
    tree = program.call_spec.out_spec
    leaves = pytree.tree_leaves_with_path(pytree.tree_unflatten(range(tree.num_leaves), tree))
    results = [x for x in program.graph_signature.output_specs if x.kind.name == "USER_OUTPUT"]
    paths = [path for (path, _), x in zip(leaves, results, strict=True) if getattr(x.arg, "value", 0) is not None]
    names = ["_".join(str(key).strip(".[]'") for key in path) for path in paths]
    names = [name if name[:1].isalpha() else f"output_{name}".rstrip("_") for name in names]
    return names if len(set(names)) == count else [f"output_{i}" for i in range(count)]


def _name_outputs(made: Any, names: Sequence[str]) -> None:
    """Each through an Identity of its own, since a result may be an input, or come twice."""
    from onnxscript import ir  # an extra, which the exporter has asked for by now

    graph = made.model.graph
    for value in (value for value in graph.inputs if value.name in names):
        raise LoadError(f'"{value.name}" names both an input and a result. Give other names with outputs=[...].')
    inner = [*graph.initializers.values(), *(x for node in graph.all_nodes() for x in node.outputs)]
    for value in (value for value in inner if value.name in names):
        value.name = f"{value.name}.inner"
    for index, name in enumerate(names):
        result = graph.outputs[index]
        graph.append(node := ir.node("Identity", [result], name=name))
        (output,) = node.outputs
        output.name, output.type = name, result.type
        graph.outputs[index] = output


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def _exporting() -> Iterator[None]:
    """Recurrent layers keep their lengths free. The exporter's warnings, which are of its internals, are held back."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            register_lstm_while_loop_decomposition(),
            register_gru_while_loop_decomposition(),
            _explaining_failures(),
        ):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the module's own code may raise anything
        chain: list[BaseException] = [error]
        while chain[-1].__cause__:
            chain.append(chain[-1].__cause__)
        line = next(filter(None, map(_modules_line, reversed(chain))), "")
        cause = str(chain[-1]).strip().partition("\n")[0].rstrip(". ") or type(chain[-1]).__name__
        raise LoadError(
            f"PyTorch cannot export the module{f' at {line}' * bool(line)}: {cause}. "
            "Check the inputs' facts, or write that step in a way that torch.onnx.export takes."
        ) from error


def _modules_line(error: BaseException) -> str:
    """The innermost line of the module's code: in the traceback, or where the node being translated was traced."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(node := frame.f_locals.get("node"), torch.fx.Node) and node.stack_trace:
            return users_line(node.stack_trace)
        file, package = Path(frame.f_code.co_filename), frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and file.suffix == ".py" and str(file.parent) != sysconfig.get_path("stdlib"):
            return f"{file.name}:{number}"
    return ""
