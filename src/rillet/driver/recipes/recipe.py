"""What every recipe has: a signature, digests for the cache and for snapshots, and a graph on request."""

from __future__ import annotations

import hashlib
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from rillet.driver import cache
from rillet.driver.compiler import MANY_BYTES
from rillet.graph import Array, CompileError, Error, Fact, Graph, InputError, LoadError, PartialFact, dims
from rillet.graph.facts import solve_sizes
from rillet.graph.streaming import Pulsing
from rillet.runtime.building import building

Facts: TypeAlias = Mapping[str, Fact | PartialFact]
Specialised: TypeAlias = tuple[Graph, frozenset[str]]
"""A graph for just some shapes, and the inputs whose values it took as constants."""


@dataclass(frozen=True)
class Signature:
    """All that a model tells of itself without its graph."""

    inputs: Facts
    outputs: Facts
    has_graph: bool
    pulsing: Pulsing | None

    @classmethod
    def of(cls, graph: Graph, inputs: Facts) -> Signature:
        return cls(inputs, {name: wire.fact for name, wire in graph.results.items()}, True, graph.pulsing)

    @classmethod
    def untyped(cls, inputs: Facts, output_names: Sequence[str]) -> Signature:
        return cls(inputs, dict.fromkeys(output_names, PartialFact()), False, None)


class Recipe(ABC):
    """Making one raises whatever making its graph would, since only a recipe that has worked is in the cache."""

    fingerprint: str
    """A digest of the file and of all that was done to it. Snapshots hold it, so its making must never change."""
    key: str
    """A digest for the cache. It tells apart even what the fingerprint does not, such as the order of a cut."""
    signature: Signature

    @property
    def inputs(self) -> Facts:
        return self.signature.inputs

    @property
    def weights(self) -> dict[str, Array]:
        """The float tensors that a file names, or that were set. Other transforms keep no names."""
        return {}

    def exposing(self, names: Sequence[str]) -> Recipe:
        """With these weights as inputs. Decluttering folds weights away, so all since the reading is done again."""
        assert not names, "it has no weights"
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from rillet.driver.recipes.pickling import packed

        return packed(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the recipe, and not what it has made."""
        made = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in made}

    def _cached_signature(self, derive: Callable[[], Signature]) -> Signature:
        signature: Signature | None = cache.fetch(("signature", self.key), [Signature])
        if signature is None:
            cache.store(("signature", self.key), signature := building(LoadError, derive), [Signature])
        return signature

    @property
    @abstractmethod
    def graph(self) -> Graph | None:
        """Decluttered, with custom operators still whole. None if it can be typed only once its feeds are known."""

    @abstractmethod
    def graph_for(self, feeds: Mapping[str, Array]) -> Specialised: ...

    def why_no_graph(self) -> str:
        """Why there is no `graph`."""
        return "its shapes are settled only when it runs"

    def require_graph(self, error: type[Error], action: str) -> Graph:
        if self.graph is None:
            shapes = ", ".join(f'"{name}" [{fact}]' for name, fact in self.inputs.items())
            raise error(
                f"cannot {action} this model: {self.why_no_graph()}. "
                f"Load it with inputs={{...}} that say more than {shapes}, or cut it there."
            )
        return self.graph

    @cached_property
    def core_graph(self) -> Graph | None:
        """`graph` with its custom operators expanded: what is streamed and compiled."""
        return self.graph and _expanded(self.graph)

    def require_core_graph(self, error: type[Error], action: str) -> Graph:
        return self.core_graph or self.require_graph(error, action)

    def graph_to_compile(self) -> Graph:
        """Generated code has its own copy of the weights, so a heavy graph is not kept beside it."""
        graph = self.require_core_graph(CompileError, "compile")
        values = (wire.value for node in graph.walk() for wire in node.outputs)
        if sum(value.nbytes for value in values if value is not None) > MANY_BYTES:
            self.forget_graphs()
        return graph

    def forget_graphs(self) -> None:
        """They are made again on request, as they are after a hit in the cache."""
        for name in ("graph", "core_graph"):
            vars(self).pop(name, None)

    def core_graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        graph, values = self.graph_for(feeds)
        return _expanded(graph), values

    def graph_at(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        """One that can take inputs of these symbolic shapes, of which those in `values` are constant."""
        return self.require_graph(LoadError, "trace")


def if_suited(graph: Graph, feeds: Mapping[str, Array]) -> Specialised:
    """For a graph that cannot be made again for other shapes."""
    sizes = solve_sizes((name, wire.shape, feeds[name].shape) for name, wire in graph.fed.items())
    for guard in graph.guards:
        if guard.symbols <= sizes.keys() and not guard.holds(sizes):
            raise InputError(guard.complaint(sizes))
    return graph, frozenset()


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def decluttered(graph: Graph) -> Graph:
    from rillet.driver import pipeline  # a warm start does without it

    return pipeline.DECLUTTER.run(graph)


def _expanded(graph: Graph) -> Graph:
    from rillet.driver import pipeline  # a warm start does without it

    return pipeline.EXPAND.run(graph)


def symbols_in(facts: Facts) -> frozenset[str]:
    return dims.symbols_of(*itertools.chain(*(fact.shape or () for fact in facts.values())))
