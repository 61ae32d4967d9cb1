"""`load`, `trace` and `Model`. Imports inside functions are for start-up time: a warm start needs none of them."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from rillet.driver import display
from rillet.driver.programs import checked_sizes, compile_recipe
from rillet.driver.recipes import FedBack, FromFile, Pulsed, Recipe
from rillet.driver.recipes.gradients import Differentiated
from rillet.driver.recipes.quantized import Quantized
from rillet.driver.recipes.weights import weights_as_inputs, with_weights
from rillet.formats.common.locations import Source
from rillet.graph import Array, CompileError, Error, Fact, Graph, InputError, LoadError, PartialFact, StreamError
from rillet.graph.streaming import MOST_STEPS
from rillet.runtime.program import Program

if TYPE_CHECKING:
    from rillet.estimate.cost import ModelCost
    from rillet.estimate.platforms import Platform, PlatformSource
    from rillet.estimate.simulator.results import Estimate
    from rillet.tracing.operators import Operator
    from rillet.transforms.quantize.calibration import Report


def load(
    source: Source,
    *,
    inputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    ops: Collection[Operator] | None = None,
) -> Model:
    """Read a model from a path, `hf://owner/repo/file`, bytes, an `onnx.ModelProto` or a `torch.export` program.

    `inputs` maps tensor names to facts such as `"B,2*T,80,f32"`, which override the file's. A value in place of a
    fact fixes that input.
    `inputs` and `outputs` may name inner tensors, which cuts the graph there.
    `ops` are operators made with `rillet.op`, for the nodes of those names.
    """
    if type(source).__module__.partition(".")[0] not in ("builtins", "pathlib"):
        from rillet.driver.recipes import pytorch

        source = pytorch.program_bytes(source, inputs) if pytorch.is_exported_program(source) else source
    if ops is None or (isinstance(ops, list | tuple) and not ops):
        return Model(FromFile(source, inputs, outputs))
    from rillet.driver.recipes.traced import WithOperators
    from rillet.tracing.operators import by_name

    return Model(WithOperators(source, inputs, outputs, by_name(ops)))


def from_torch(
    module: Any,
    inputs: Mapping[str, str | Fact],
    *,
    outputs: Sequence[str] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Model:
    """A model of a `torch.nn.Module` in evaluation mode, with a copy of its weights.

    `inputs` maps the arguments of `forward` to facts such as `"1,T,80"`, and `outputs` names its results.
    `sizes` are the values of symbols to trace at. They matter only if the module's Python branches on a size.
    """
    from rillet.driver.recipes.pytorch import from_module

    return Model(from_module(module, inputs, outputs, sizes))


def trace(function: Callable[..., Any], inputs: Mapping[str, str | Fact]) -> Model:
    """A model of a NumPy function, which is called once, with a stand-in for each of `inputs`.

    `inputs` maps names to facts such as `"B,T,80,f32"`. The function returns a dict of the outputs.
    """
    from rillet.driver.recipes.traced import FromGraph
    from rillet.tracing.functions import trace_graph

    return Model(FromGraph(trace_graph(function, inputs)))


class Model:
    """A network, ready to compile. It never changes. Make one with `rillet.load` or `rillet.trace`."""

    def __init__(self, recipe: Recipe) -> None:
        if not isinstance(recipe, Recipe):
            raise LoadError("a Model is made by rillet.load or rillet.trace, not by calling its class.")
        self.recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.recipe,)

    @property
    def inputs(self) -> Mapping[str, Fact | PartialFact]:
        """Each input's dtype and symbolic shape. Either is None where the file does not say."""
        return MappingProxyType(self.recipe.inputs)

    @property
    def outputs(self) -> Mapping[str, Fact | PartialFact]:
        """Each output's dtype and symbolic shape. Both are None if only the feeds settle them."""
        return MappingProxyType(self.recipe.signature.outputs)

    @property
    def weights(self) -> Mapping[str, Array]:
        """The float tensors that the file names, as read-only arrays."""
        return MappingProxyType(self.recipe.weights)

    @property
    def metadata(self) -> Mapping[str, str]:
        """An ONNX file's own `metadata_props`. Transforms and `save` keep them."""
        return MappingProxyType(self.recipe.metadata)

    @property
    def graph(self) -> Graph:
        """The simplified graph, to read. Custom operators are still whole in it, unless the model is pulsed."""
        graph = replace(self.recipe.require_graph(Error, "walk"))  # with a list of nodes of its own
        for node in graph.walk():
            for wire in node.outputs:
                if wire.value is not None:
                    wire.value.flags.writeable = False
        return graph

    @property
    def pulse_size(self) -> int | None:
        """The steps of the streamed symbol in one pulse. None if the model is not pulsed."""
        pulsing = self.recipe.signature.pulsing
        return pulsing.size if pulsing else None

    @property
    def delays(self) -> Mapping[str, int]:
        """How many frames of warm-up `Stream.step` gives of each output, in that output's own frames."""
        pulsing = self.recipe.signature.pulsing
        return {name: line.delay for name, line in pulsing.outputs.items()} if pulsing else {}

    @property
    def latency(self) -> int | None:
        """How many frames late `Stream.process` gives each output. None if the model's frames have several rates."""
        pulsing = self.recipe.signature.pulsing
        return pulsing.latency if pulsing else None

    def __repr__(self) -> str:
        return display.as_text(self.recipe.signature)

    def _repr_html_(self) -> str:
        return display.as_html(self.recipe.signature)

    def __call__(self, /, *arrays: Any, **named: Any) -> dict[str, Any]:
        """The outputs by name, for inputs in order, by name or in a dict. Inside `trace`, the model is traced too."""
        from rillet.tracing.conversions import holds_tracer
        from rillet.tracing.embedding import call_model, gathered_feeds

        given = {*named, *(name for x in arrays if isinstance(x, Mapping) for name in x)}
        overridden = [name for name in self.recipe.defaults if name in given]
        feeds = gathered_feeds([*self.inputs, *overridden], arrays, named)
        if holds_tracer(list(feeds.values())):
            if edges := self.recipe.signature.edges:
                raise edges.refusal(LoadError, "trace")
            recipe = self.recipe.overriding(overridden) if overridden else self.recipe
            return call_model(recipe.graph_at, recipe.inputs, feeds)
        return self._program.run(feeds)

    @cached_property
    def _program(self) -> Program:
        return self.compile()

    def pulse(
        self, symbol: str, size: int | None = None, *, up_to: int | None = None, max_length: int | None = None
    ) -> Model:
        """A model with state that takes `size` steps of `symbol` at a time; by default, the fewest that it can.

        With `up_to`, one call takes any number of such pulses up to that many steps, and runs them together.
        `max_length` is the most steps in a clip. Attention to the whole past then streams, with a cache of that size.
        """
        if not isinstance(symbol, str) or not isinstance(size, numbers.Integral | None):
            raise StreamError(f'pulse takes a name and a whole number, as in pulse("T", 4), not {symbol!r}, {size!r}.')
        for name, most in (("up_to", up_to), ("max_length", max_length)):
            if most is not None and not (isinstance(most, numbers.Integral) and 0 < most <= MOST_STEPS):
                raise StreamError(f"{name} must be a whole number from 1 to 2^30, not {most!r}.")
        return Model(Pulsed(self.recipe, symbol, *(n and int(n) for n in (size, max_length, up_to))))

    def feedback(self, pairs: Mapping[str, str]) -> Model:
        """A model in which each output in `pairs` is kept, to be that input of the next step.

        A `*` in both names stands for any text. All start as zeros, and a cache that grows starts empty.
        """
        return Model(FedBack(self.recipe, pairs))

    def vjp(self, wrt: Sequence[str]) -> Model:
        """A model that also takes `grad.<output>` for each float output, and gives `grad.<name>` for each of `wrt`.

        Those are the gradients, by the named inputs and weights, of the sum of each output times its `grad.<output>`.
        """
        return Model(Differentiated(self.recipe, wrt))

    def weights_as_inputs(self, names: Sequence[str]) -> Model:
        """A model that is fed these weights, so that they can change from run to run without compiling again."""
        return Model(weights_as_inputs(self.recipe, names))

    def with_weights(self, values: Mapping[str, Any]) -> Model:
        """A model with these values for some weights. An input of fixed shape that is named becomes a weight."""
        return Model(with_weights(self.recipe, values))

    def quantize(
        self,
        samples: Iterable[Mapping[str, Any]],
        *,
        activations: str = "auto",
        tolerance: float | None = None,
        weights: str = "int8",
        block_size: int = 32,
    ) -> Model:
        """A model with integer weights, calibrated on `samples`, which are feeds like those of real use.

        `activations` have "static" scales, have "dynamic" ones found while running, or stay "float".
        With a `tolerance`, the most sensitive layers stay in float until no output's relative RMS error is larger.
        With `weights="int4"`, matrix products and tables take 4 bits a weight, and a scale for each `block_size`.
        """
        return Model(Quantized(self.recipe, samples, activations, tolerance, weights, block_size))

    @property
    def quantization(self) -> Report | None:
        """What `quantize` did to each layer, and the errors. None unless this is the model that it returned."""
        return self.recipe.report if isinstance(self.recipe, Quantized) else None

    def compile(
        self,
        *,
        threads: int = 1,
        weights: str = "f32",
        sizes: Mapping[str, int] | None = None,
        precision: str = "f32",
    ) -> Program:
        """Generate native code for this processor. One run uses up to `threads` cores.

        `weights` may be "f16" or "bf16", which stores them at half the size. The arithmetic stays in float32.
        `sizes` such as `{"B": 16}` are the values of symbols to tune for. The program still takes any other.
        `precision="fast"` multiplies by weights in 16 bits where that pays, at a relative error of about 1e-3.
        """
        if not isinstance(threads, int) or threads < 1:
            raise CompileError(f"threads must be a whole number from 1 up, not {threads!r}.")
        _check_arithmetic(weights, precision)
        return compile_recipe(self.recipe, threads, weights, checked_sizes(self.recipe, sizes), precision)

    def cost(self, /, **sizes: int) -> ModelCost:
        """Arithmetic, parameters and memory, by node and in total. Sizes that are not given stay symbolic."""
        from rillet.estimate import platforms

        return platforms.cost(self.recipe, sizes)

    def estimate(
        self,
        platform: Platform | PlatformSource,
        /,
        *,
        weights: str = "f32",
        precision: str = "f32",
        warm: bool | None = None,
        placement: Mapping[str, str | Sequence[str]] | None = None,
        sizes: Mapping[str, int] | None = None,
        **more_sizes: int,
    ) -> Estimate:
        """How long one run, or one step of a stream, would take on `platform`. The model is not run.

        Sizes are keywords, or a dict as `sizes`. `weights` and `precision` are as for `compile`. A `warm` run follows
        an earlier one, as by default on a CPU or with state. `placement` gives nodes the elements that they may use.
        """
        from rillet.estimate import platforms

        _check_arithmetic(weights, precision)
        if not isinstance(warm, bool | None):
            raise InputError(f"warm must be True, False or None, not {warm!r}.")
        if not isinstance(sizes, Mapping | None):
            raise InputError(f'sizes must be a dict such as {{"T": 100}}, not {sizes!r}.')
        choices = {"weights": weights, "precision": precision, "warm": warm, "placement": placement}
        return platforms.estimate(self.recipe, platform, {**(sizes or {}), **more_sizes}, **choices)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write standard ONNX. State becomes the inputs `state.<name>` and the outputs `next.state.<name>`."""
        from rillet.formats.onnx.writer import save

        save(self.recipe.require_graph(Error, "save"), path, self.metadata, self.recipe.signature.edges)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str = "model",
        target: str = "host",
        bounds: Mapping[str, int] | None = None,
        settings: Sequence[str] = (),
        weights: str = "f32",
        sizes: Mapping[str, int] | None = None,
        precision: str = "f32",
    ) -> list[Path]:
        """Write a C library that needs no runtime: `name.o`, `name.h` and an example. It returns the paths.

        `bounds` gives the most that each symbolic size may be. `settings` are inputs that `name_set` takes, in place
        of each run. The last three are as for `compile`.
        """
        from rillet.export import export

        _check_arithmetic(weights, precision)
        tuned = checked_sizes(self.recipe, sizes)
        graph = self.recipe.require_core_graph(CompileError, "export")
        limits, edges = {} if bounds is None else bounds, self.recipe.signature.edges
        return export(graph, folder, name, target, limits, weights, tuned, precision, settings, edges)


def _check_arithmetic(weights: str, precision: str) -> None:
    if not isinstance(precision, str) or precision not in ("f32", "fast"):
        raise CompileError(f'precision must be "f32" or "fast", not {precision!r}.')
    if not isinstance(weights, str) or weights not in ("f32", "f16", "bf16"):
        raise CompileError(f'weights must be "f32", "f16" or "bf16", not {weights!r}.')
