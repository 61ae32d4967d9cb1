"""`torch.compile(module, backend="rillet")`, for inference. PyTorch finds `backend` through an entry point."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from rillet.driver.recipes.pytorch import FromModule
from rillet.formats.pytorch import exporting
from rillet.formats.pytorch.fused import SPELLED_OUT
from rillet.graph import Array, CompileError, InputError
from rillet.model import Model
from rillet.runtime.program import Program

_OPTIONS = "freeze", "precision", "threads", "weights"
_MOST_PROGRAMS = 32


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `Model.compile`, and `freeze`, which takes the parameters as constants.

    The graph is exported at its first call, since PyTorch cannot trace it again while it is still tracing.
    """
    for name in (name for name in options or () if name not in _OPTIONS):
        raise CompileError(f'rillet\'s backend has no option "{name}". It has {", ".join(_OPTIONS)}.')
    return _Compiled(graph, examples, dict(options or {})).run


class _Variant(NamedTuple):
    program: Program
    fed: dict[str, int]
    """The position among the arguments of each input."""
    frozen: list[Any]
    """Held so that no other tensor takes their identities."""


class _Compiled:
    """One of PyTorch's graphs. Its arguments are tensors, parameters among them, and the sizes that vary."""

    def __init__(self, graph: Any, examples: Sequence[Any], options: dict[str, Any]) -> None:
        self._graph, self._options = graph, options
        for node in (node for node in graph.graph.nodes if node.op == "call_function"):
            node.target = SPELLED_OUT.get(node.target, node.target)
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value", x) for node, x in zip(nodes, examples, strict=True)]
        is_frozen = options.pop("freeze", False)
        # PyTorch passes a float that may vary as a tensor, which the graph unwraps.
        floats = [i for i, node in enumerate(nodes) if node.users and all(x.target == "item" for x in node.users)]
        tensors = [i for i, x in enumerate(traced) if isinstance(x, torch.Tensor) and i not in floats]
        self._frozen = [i for i in tensors if is_frozen and getattr(examples[i], "_dynamo_static_input_type", None)]
        self._frozen += [i for i in tensors if is_frozen and isinstance(examples[i], torch.nn.Parameter)]
        self._shapes = {i: list(map(_label, traced[i].shape)) for i in tensors if i not in self._frozen}
        axes = {label: (i, axis) for i, shape in self._shapes.items() for axis, label in enumerate(shape) if label}
        self._sizes = {i: axes[_label(x)] for i, x in enumerate(traced) if _label(x) in axes}
        """The tensor and the axis that each of these arguments is the length of."""
        self._numbers = [i for i in range(len(traced)) if i not in tensors and i not in self._sizes]
        self._variants: dict[Hashable, _Variant] = {}
        self._compiling = threading.Lock()

    def run(self, *arguments: Any) -> list[Any]:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
            raise InputError("rillet's backend gives no gradients. Call the module under torch.no_grad().")
        frozen = [arguments[i] for i in self._frozen]
        versions = [(id(x), x.data_ptr(), 0 if x.is_inference() else x._version) for x in frozen]
        numbers = {i: _array(x).copy() if isinstance(x := arguments[i], torch.Tensor) else x for i in self._numbers}
        key = *versions, *(np.asarray(x).tobytes() for x in numbers.values())
        if (variant := self._variants.get(key)) is None:
            with self._compiling:
                variant = self._variants.get(key) or self._compile([numbers.get(i, x) for i, x in enumerate(arguments)])
                for oldest in list(self._variants)[:-_MOST_PROGRAMS]:
                    del self._variants[oldest]
                self._variants[key] = variant
        results = variant.program.run({name: _array(arguments[i]) for name, i in variant.fed.items()})
        return self._shaped(list(map(_tensor, results.values())))

    def _shaped(self, tensors: list[Any]) -> list[Any]:
        """As the graph gives them: PyTorch's code after it counts on their strides, and on numbers being numbers."""
        (results,) = self._graph.graph.output_node().args
        traced = [node.meta.get("example_value") for node in results]
        return [_like(x, example) for x, example in zip(tensors, traced, strict=True)]

    def _compile(self, arguments: Sequence[Any]) -> _Variant:
        examples = {
            f"x{i}": exporting.Example(arguments[i], [axis for axis, label in enumerate(labels) if label])
            for i, labels in self._shapes.items()
        }
        exported = exporting.from_examples(
            _OfTensors(self._graph, arguments, list(self._shapes), self._sizes), examples
        )
        if exported.changes_inputs:
            raise CompileError(
                "the module changes an argument or a buffer in place, which rillet's backend cannot do. "
                "Call eval() on it, and assign to a new tensor."
            )
        model = Model(FromModule(exported.content, None, None))
        program = model.compile(**{"threads": torch.get_num_threads(), **self._options})
        return _Variant(program, {name: int(name[1:]) for name in model.inputs}, [arguments[i] for i in self._frozen])


class _OfTensors(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """The graph as a function of the tensors at `positions`. Its other arguments are their sizes, or constants."""

    def __init__(
        self, graph: Any, arguments: Sequence[Any], positions: list[int], sizes: Mapping[int, tuple[int, int]]
    ) -> None:
        super().__init__()
        self.graph, self.positions, self.sizes = graph, positions, sizes
        self.numbers = [None if isinstance(x, torch.Tensor) else x for x in arguments]
        for i, x in enumerate(arguments):
            if isinstance(x, torch.Tensor) and i not in positions:
                self.register_buffer(f"frozen{i}", x.detach())

    def forward(self, *tensors: Any) -> Any:
        fed = dict(zip(self.positions, tensors, strict=True))
        fed |= {i: fed[tensor].shape[axis] for i, (tensor, axis) in self.sizes.items()}
        arguments = [fed[i] if i in fed else getattr(self, f"frozen{i}", x) for i, x in enumerate(self.numbers)]
        with torch.fx.traceback.preserve_node_meta():  # so that refusals show the module's lines
            results = torch.fx.Interpreter(self.graph).run(*arguments)
        return [x if isinstance(x, torch.Tensor) else _as_tensor(x) for x in results]


def _label(size: Any) -> str:
    """The formula of a size that varies, or else nothing."""
    return str(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else ""


def _as_tensor(number: Any) -> Any:
    kind = {bool: torch.bool, torch.SymBool: torch.bool, float: torch.float64, torch.SymFloat: torch.float64}
    return torch.scalar_tensor(number, dtype=kind.get(type(number), torch.int64))


def _like(x: Any, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return x.item()
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in example.stride()]
    order = sorted(range(x.ndim), key=lambda axis: -(strides[axis] or 0))
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def _array(x: Any) -> Array:
    if x.device.type != "cpu":
        raise InputError(f"rillet's backend runs on the CPU, but a tensor is on {x.device}. Call .cpu() on it.")
    array: Array = (x.detach().view(torch.int16) if x.dtype is torch.bfloat16 else x).numpy(force=True)
    return array.view(ml_dtypes.bfloat16) if x.dtype is torch.bfloat16 else array


def _tensor(x: Array) -> Any:
    return (
        torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        if x.dtype == ml_dtypes.bfloat16
        else torch.from_numpy(x)
    )
