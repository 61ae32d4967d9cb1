"""What every recipe has: a signature, digests for the cache and for snapshots, and a graph on request."""

from __future__ import annotations

import hashlib
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, TypeAlias

from rillet.driver import cache
from rillet.driver.compiler import MANY_BYTES
from rillet.formats.common.reader import Place
from rillet.graph import Array, CompileError, Error, Fact, Graph, LoadError, PartialFact, Pulsing, dims
from rillet.graph.edges import NO_EDGES, Edges
from rillet.graph.graph import initial_state
from rillet.runtime.building import building
from rillet.runtime.feeds import conform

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
    edges: Edges = NO_EDGES
    """Which inputs and outputs are strings or dicts to the caller. Their facts are those of their numbers."""

    @classmethod
    def of(cls, graph: Graph | None, inputs: Facts, output_names: Iterable[str]) -> Signature:
        """Without a graph, only the names of the outputs are known."""
        if graph is None:
            return cls(inputs, dict.fromkeys(output_names, PartialFact()), False, None)
        return cls(inputs, {name: wire.fact for name, wire in graph.results.items()}, True, graph.pulsing)


_STORED = Signature, Edges


class Recipe(ABC):
    """How a model's graph is made. The constructor raises whatever making the graph would.

    It makes the graph to find the signature, unless the cache holds that, which shows that the recipe has worked.
    """

    fingerprint: str
    """A digest of the file and of all that was done to it. Snapshots hold it, so its formula must never change."""
    key: str
    """A digest for the cache. It tells apart even what the fingerprint does not, such as the order of a cut."""
    signature: Signature
    metadata: Mapping[str, str] = MappingProxyType({})
    """The file's own, which every transform hands on."""
    defaults: Sequence[str] = ()
    """The inputs that are not among `inputs`, since the file has values for them. See `overriding`."""
    is_verbatim = False
    """Whether a file's sizes and float16 arithmetic are left as they are read. See `verbatim`."""

    @property
    def inputs(self) -> Facts:
        return self.signature.inputs

    @property
    def weights(self) -> dict[str, Array]:
        """The float tensors that a file names, or that were set. Other transforms keep no names."""
        return {}

    @property
    def fed_back(self) -> Mapping[str, Fact]:
        """The inputs that `feedback` has made state."""
        return {}

    def exposing(self, names: Sequence[str]) -> Recipe:
        """This recipe with these weights as inputs. Decluttering folds weights away, so the file is read again."""
        assert not names, "it has no weights"
        return self

    def overriding(self, names: Sequence[str]) -> Recipe:
        """This recipe with these of its `defaults` as inputs."""
        raise NotImplementedError

    def loosened(self, shapes: Mapping[str, tuple[int, ...]]) -> Recipe | None:
        """For feeds that `graph` does not take: a recipe whose graph may, and that also serves other sizes.

        It does without a label that they give two sizes. If there is no `graph`, it knows which sizes are 0 or 1.
        """
        return None

    def places(self) -> Mapping[str, Place]:
        """What the model's file tells of each origin."""
        return {}

    def cut_at(self, outputs: Sequence[str]) -> Graph | None:
        """The graph that loading with these `outputs` gives, before any rewrite. None if no file is read as it is."""
        return None

    def verbatim(self) -> Recipe:
        """A twin whose graph has the states that older snapshots hold. Plainer sizes can make histories shorter."""
        twin = object.__new__(type(self))
        for name, value in Recipe.__getstate__(self).items():
            setattr(twin, name, value.verbatim() if isinstance(value, Recipe) else value)
        twin.is_verbatim = True
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        from rillet.driver.recipes.pickling import packed  # for start-up time

        return packed(self, Recipe)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the recipe, and not what it has made."""
        made = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in made}

    def _set_key(self, *parts: object) -> None:
        """Set `key`, and then `signature`: from the cache if that has it."""
        self.key = digest_of(*parts)
        signature: Signature | None = cache.fetch(("signature", self.key), _STORED)
        if signature is None:
            cache.store(("signature", self.key), signature := building(LoadError, self._with_edges), _STORED)
        self.signature = signature

    def _inherit(self, base: Recipe) -> None:
        self.metadata = dict(base.metadata)

    def _with_edges(self) -> Signature:
        edges, signature = self._edges(), self._derive_signature()
        return replace(signature, edges=edges.among(signature.inputs, signature.outputs))

    def _edges(self) -> Edges:
        """By default, those of the recipe that this one transforms."""
        return next((base.signature.edges for base in vars(self).values() if isinstance(base, Recipe)), NO_EDGES)

    def _derive_signature(self) -> Signature:
        assert self.graph
        return Signature.of(self.graph, {name: wire.fact for name, wire in self.graph.fed.items()}, ())

    @property
    @abstractmethod
    def graph(self) -> Graph | None:
        """Decluttered, with custom operators still whole. None if it can be typed only once its feeds are known."""

    def graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        """A graph for just these feeds. By default there is only `graph`, which may refuse their shapes."""
        assert self.graph
        self.graph.check_feeds(feeds)
        return self.graph, frozenset()

    def why_no_graph(self) -> str:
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
        """Free the graphs. They are made again on request, as they are after a hit in the cache."""
        for name in ("graph", "core_graph"):
            vars(self).pop(name, None)

    def core_graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        graph, values = self.graph_for(feeds)
        return _expanded(graph), values

    def graph_at(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        """A graph that can take inputs of these symbolic shapes, of which those in `values` are constant."""
        return self.require_graph(LoadError, "trace")

    @property
    def has_state(self) -> bool:
        return bool(self.core_graph and self.core_graph.states)

    def evaluate(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by NumPy alone, from the initial state: the oracle for compiled code."""
        arrays = dict(zip(self.inputs, conform(feeds, self.inputs), strict=True))
        graph = self.core_graph or self.core_graph_for(arrays)[0]
        return dict(zip(graph.results, graph.evaluate([*arrays.values(), *initial_state(graph, arrays)]), strict=False))


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def decluttered(graph: Graph) -> Graph:
    from rillet.driver import pipeline  # a warm start does without it

    return pipeline.DECLUTTER.run(graph)


def _expanded(graph: Graph) -> Graph:
    from rillet.driver import pipeline  # a warm start does without it

    return pipeline.run([pipeline.EXPAND], graph)


def symbols_in(facts: Facts) -> frozenset[str]:
    return dims.symbols_of(*itertools.chain(*(fact.shape or () for fact in facts.values())))
