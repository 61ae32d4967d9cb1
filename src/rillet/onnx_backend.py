"""The ONNX standard's backend interface. The module itself will do as a backend: `onnx_backend.prepare(model)`.

Unlike a `Program`, it also takes and gives sequences, as lists, and optionals, with None for an empty one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

from rillet.formats.onnx.containers import Boundary, Layouts
from rillet.graph import CompileError, Error, InputError
from rillet.model import load
from rillet.runtime.program import Program

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_MOST_PROGRAMS = 32


class BackendRep(base.BackendRep):
    """A compiled model. One that takes sequences or optionals is compiled anew for each number of tensors they hold."""

    def __init__(self, model: ModelProto, threads: int) -> None:
        self._boundary = boundary = Boundary(model)
        self._outputs = base.namedtupledict("Outputs", boundary.output_names)
        self._threads, self._program = threads, lru_cache(_MOST_PROGRAMS)(self._compile)
        self._host_ops: dict[str, None] = {}
        self._plain = None if boundary.has_containers else load(model).compile(threads=threads)

    @property
    def host_ops(self) -> list[str]:
        """The nodes that have run in NumPy instead of native code."""
        return self._plain.host_ops if self._plain else list(self._host_ops)

    def _compile(self, inputs: Layouts, outputs: Layouts | None) -> Program:
        return load(self._boundary.flattened(inputs, outputs)).compile(threads=self._threads)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are in the model's order, or by name. The outputs can be read in either way."""
        boundary, feeds = self._boundary, _by_name(inputs, self._boundary.input_names)
        if self._plain:
            results = self._plain.run(feeds)
            return self._outputs(*(results[name] for name in boundary.output_names))
        fed, tensors = boundary.split(feeds)
        made = boundary.output_layouts(lambda: self._run(fed, None, tensors))
        return self._outputs(*boundary.join(made, self._run(fed, made, tensors)))

    def _run(self, inputs: Layouts, outputs: Layouts | None, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        program = self._program(inputs, outputs)
        results = program.run(tensors)
        self._host_ops.update(dict.fromkeys(program.host_ops))
        return results


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the model takes the {len(names)} inputs {list(names)}, but was given {len(values)}.")
    return dict(zip(names, values, strict=True))


class Backend(base.Backend):
    """Keyword arguments that are meant for other backends are ignored, as the interface expects."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load(Boundary(model).example())
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", *, threads: int = 1, **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise CompileError(f'rillet cannot run on the device "{device}". Ask for "CPU".')
        return BackendRep(model, threads)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: object = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Run one node on tensors, in the newest opset or in `opset_version`."""
        feeds = {name: np.asarray(x) for name, x in _by_name(inputs, [name for name in node.input if name]).items()}
        # With no type declared, an input takes that of its feed.
        fed, made = ([ValueInfoProto(name=name) for name in names if name] for names in (feeds, node.output))
        version = kwargs.pop("opset_version", defs.onnx_opset_version())
        opsets = [helper.make_opsetid(node.domain, version)]
        model = helper.make_model(helper.make_graph([node], "node", fed, made), opset_imports=opsets)
        return cls.run_model(model, feeds, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
