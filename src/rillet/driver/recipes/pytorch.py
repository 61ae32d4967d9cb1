"""Recipes of PyTorch modules and exported programs. Each holds the ONNX bytes, and nothing of PyTorch's."""

from __future__ import annotations

import importlib.util
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rillet.driver.recipes.files import FromFile
from rillet.formats.common.reader import given_facts
from rillet.graph import F32, Fact, Graph, LoadError, dims, missing_extra

if TYPE_CHECKING:
    from rillet.formats.pytorch.exporting import Exported

_LENGTHS = 96, 19200, 8
"""Tried in turn for a size that the user gives no example of: frames, samples, and what a short table allows."""
_BATCH = 3


class FromModule(FromFile):
    def cut_at(self, outputs: Sequence[str]) -> Graph | None:
        """`from_torch` takes names for the results, and so no cut can be suggested."""
        return None


def is_exported_program(source: object) -> bool:
    if any(kind.__module__ == "torch.nn.modules.module" for kind in type(source).__mro__):
        raise LoadError('a PyTorch module needs facts for its inputs: rillet.from_torch(module, {"x": "1,T,80"}).')
    return type(source).__module__ == "torch.export.exported_program"


def program_bytes(program: Any, inputs: Mapping[str, Any] | None) -> bytes:
    _require_extra()
    from rillet.formats.pytorch import exporting

    exported = exporting.from_program(program)
    if isinstance(inputs, Mapping):
        stated = given_facts({name: text for name, text in inputs.items() if isinstance(text, str)})
        way_out = "Export it with dynamic_shapes for that axis"
        _check_free(exported, {name: fact.shape or () for name, fact in stated.items()}, way_out)
    return exported.content


def from_module(
    module: Any, inputs: Mapping[str, str | Fact], outputs: Sequence[str] | None, sizes: Mapping[str, int] | None
) -> FromModule:
    _require_extra()
    import torch

    from rillet.formats.pytorch import exporting

    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise LoadError(f"from_torch takes a torch.nn.Module that is not scripted, not a {type(module).__name__}.")
    if isinstance(inputs, Mapping):
        inputs = {name: str(fact) if isinstance(fact, Fact) else fact for name, fact in inputs.items()}
    facts = {name: Fact(x.dtype or F32, x.shape or ()) for name, x in given_facts(inputs).items()}
    failures = []
    for example in _examples(facts, {} if sizes is None else sizes):
        try:
            exported = exporting.from_module(module, facts, example, outputs)
            break
        except LoadError as error:
            if not error.__cause__:  # it is not the exporter's, so other sizes would not help
                raise
            failures.append((error, example))
    else:
        first, example = failures[0]
        hint = f" It was traced at {example}, and sizes= sets other values." * bool(example)
        raise LoadError(f"{first}{hint}") from first.__cause__
    _check_free(exported, {name: fact.shape for name, fact in facts.items()}, "Give that size as a number")
    return FromModule(exported.content, inputs, None)


def _examples(facts: Mapping[str, Fact], given: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Symbols get unlike values, since PyTorch takes equal ones for one size. Only a last symbolic axis gets long."""
    symbols = sorted(dims.symbols_of(*(dim for fact in facts.values() for dim in fact.shape)))
    if not isinstance(given, Mapping) or not all(
        name in symbols and isinstance(size, numbers.Integral) and int(size) > 1 for name, size in given.items()
    ):
        raise LoadError(f"sizes= must give some of the symbols {symbols} values from 2 up, but is {given!r}.")
    free = [[dim for dim in fact.shape if not isinstance(dim, int)] for fact in facts.values()]
    last = dims.symbols_of(*(axes[-1] for axes in free if axes))
    batches = dims.symbols_of(*(fact.shape[0] for fact in facts.values() if fact.shape)) - last
    examples = []
    for length in _LENGTHS:
        example = {}
        for i, name in enumerate(symbols):
            usual = length if name in last else min(length, _LENGTHS[0])
            example[name] = int(given.get(name, _BATCH + 2 * i if name in batches else usual + i * (usual // 3)))
        if example not in examples:
            examples.append(example)
            yield example


def _check_free(exported: Exported, shapes: Mapping[str, Sequence[dims.Dim]], way_out: str) -> None:
    """A size that the trace fixed may be anywhere in it as a number, so no fact can change it."""
    from rillet.formats.pytorch.assumptions import line_that_fixed

    for name, traced in exported.shapes.items():
        for axis, (size, dim) in enumerate(zip(traced, shapes.get(name, ()), strict=False)):
            if isinstance(size, int) and size != dim:
                line = line_that_fixed(exported.program, size)
                raise LoadError(
                    f'axis {axis} of "{name}" cannot be {dim}: PyTorch fixed it at {size}{f" in {line}" * bool(line)}. '
                    f"{way_out}, or keep the size out of Python's loops and of int()."
                )


def _require_extra() -> None:
    if not all(map(importlib.util.find_spec, ["torch", "onnxscript"])):
        raise LoadError(f"reading PyTorch needs {missing_extra('torch')}")
