"""Recipes that read a model file."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from rillet.driver import cache
from rillet.driver.recipes.readers import Exposing, Fixing, Redeclaring, as_value
from rillet.driver.recipes.recipe import Recipe, Signature, Specialised, decluttered, digest_of, symbols_in
from rillet.formats.common.locations import Source
from rillet.formats.common.reader import NeedsInputs, Place, Reader
from rillet.formats.common.supplied import NONE_SUPPLIED, Supplied
from rillet.formats.sources import ModelFile
from rillet.graph import (
    Array,
    Dim,
    Error,
    Fact,
    Graph,
    LoadError,
    PartialFact,
    ShapeError,
    dims,
    is_float,
    scope,
    solve_sizes,
    unnamed_size,
)
from rillet.graph.edges import NO_EDGES, Edges, squeezed_among
from rillet.graph.scope import Spelling
from rillet.runtime.building import building

_LONGEST_PRODUCT = 1024  # in factors


def general_graph(reader: Reader, *, verbatim: bool = False) -> Graph | None:
    """The graph for the declared inputs, before any rewrite. None if the reader must know more of them."""
    found = _try_reading(reader, verbatim=verbatim)
    return found if isinstance(found, Graph) else None


def _try_reading(reader: Reader, *, verbatim: bool = False) -> Graph | NeedsInputs | None:
    """None if an input's dtype or shape is not declared."""
    facts = {name: fact for name, partial in reader.inputs.items() if (fact := partial.completed())}
    try:
        return _built(reader, facts, verbatim) if len(facts) == len(reader.inputs) else None
    except NeedsInputs as need:
        return need


def _built(reader: Reader, facts: Mapping[str, Fact], verbatim: bool) -> Graph:
    """Sizes stay formulas if they can, since only those stream and bound memory. Strides multiply them later on."""
    with suppress(dims.FormulaTooLong), scope.spelled(Spelling.LITERAL if verbatim else Spelling.PLAIN):
        graph = reader.build(facts, {})
        sizes = map(dims.product, {wire.shape for node in graph.nodes for wire in node.outputs})
        if verbatim or all(isinstance(size, int) or size.length <= _LONGEST_PRODUCT for size in sizes):
            return graph
    with scope.spelled(Spelling.ABBREVIATED):
        return reader.build(facts, {})


class FromFile(Recipe):
    def __init__(
        self, source: Source | ModelFile, inputs: Mapping[str, Any] | None, outputs: Sequence[str] | None
    ) -> None:
        self._file = source if isinstance(source, ModelFile) else model_file(source)
        # The caller may change these before they are read. The reader refuses whatever is of another type.
        self._fixed: dict[str, Array] = {}
        if isinstance(inputs, Mapping):
            self._fixed = {name: as_value(name, x) for name, x in inputs.items() if not isinstance(x, str)}
            inputs = {name: text for name, text in inputs.items() if isinstance(text, str)} or None
        outputs = list(outputs) if isinstance(outputs, Collection) and not isinstance(outputs, str) else outputs
        self._cut = inputs, outputs
        self._reader: Reader | None = None
        with self._citing_lines():
            self._external, self._locations, self.metadata, self._defaults = self._survey()
            more_key, more_fingerprint = self._other_sources()
            self._set_key(self._file.digest, repr(self._cut), self._external, *self._fixed_digests, *more_key)
        self.defaults = [name for name in self._defaults if name not in self._fixed]
        self._stated = frozenset(inputs or ())
        """The inputs whose facts the user gave. Their symbols are enforced, while a file's are only labels."""
        stated = sorted((name, "".join(text.split())) for name, text in (inputs or {}).items())
        files = [self._file.digest, *sorted(self._external.values())]
        self.fingerprint = digest_of(files, stated, outputs, *self._fixed_digests, *more_fingerprint)

    @contextmanager
    def _citing_lines(self) -> Iterator[None]:
        """After each node that a refusal names goes its line in the code that was exported, if the file has that."""
        try:
            yield
        except Error as error:
            with suppress(Error, RecursionError):
                if lines := {f'"{name}"': place.line for name, place in self.places().items() if place.line}:
                    cited = (f"{x} ({lines[x]})" if x in lines else x for x in re.split(r'("[^"]*")', str(error)))
                    error.args = ("".join(cited),)
            raise

    @property
    def _fixed_digests(self) -> list[str]:
        fixed = self._fixed.items()
        return sorted(digest_of(n, x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).hexdigest()) for n, x in fixed)

    @property
    def weights(self) -> dict[str, Array]:
        stored = self._opened().weights
        return {name: read_only(value.view()) for name, value in stored.items() if is_float(value.dtype)}

    @property
    def paths(self) -> list[Path]:
        """The model's files, whether or not this cut reads them."""
        return self._file.paths([*self._external, *self._locations])

    def exposing(self, names: Sequence[str]) -> Recipe:
        return Exposed(self, names) if names else self

    def overriding(self, names: Sequence[str]) -> Recipe:
        return Redeclared(self, {name: self._defaults[name] for name in names})

    def loosened(self, shapes: Mapping[str, tuple[int, ...]]) -> Recipe | None:
        # Where sizes decide ranks, it is nearly always by being 1. A size after strides needs a higher floor.
        floors = (lambda size: 2, lambda size: max(2, 4 ** ((size.bit_length() - 1) // 2)))
        for floor in [None] if self.signature.has_graph else floors:
            if facts := self._facts_like(shapes, floor):
                if (key := repr(facts)) not in self._variants:
                    self._variants[key] = self._general_for(facts)
                if variant := self._variants[key]:
                    return variant
        return None

    @cached_property
    def _variants(self) -> dict[str, Recipe | None]:
        return {}

    def _general_for(self, facts: Mapping[str, PartialFact]) -> Recipe | None:
        with suppress(LoadError, ShapeError):  # the model may rest on a label
            signature = (variant := Redeclared(self, facts)).signature
            if signature.has_graph and signature.edges == self.signature.edges:
                return variant
        return None

    def _facts_like(
        self, shapes: Mapping[str, tuple[int, ...]], floor: Callable[[int], int] | None
    ) -> dict[str, PartialFact]:
        """New facts for the inputs that need them, with no label that these shapes give two sizes.

        With a `floor`, sizes of 0 and 1 are fixed, and any other is a symbol plus its floor. Nothing, if no facts fit.
        """
        axes, sizes = {}, defaultdict(set)
        for name, fact in self.inputs.items():
            unnamed = tuple(unnamed_size(name, axis) for axis in range(len(shapes[name])))
            declared = unnamed if fact.shape is None else fact.shape
            if fact.dtype is None or len(declared) != len(unnamed):
                return {}
            axes[name] = list(zip(declared, unnamed, shapes[name], strict=True))
            for dim, _, size in axes[name]:
                sizes[dim].add(size)
        clashing = {dim for dim, found in sizes.items() if len(found) > 1}
        if any(found != {dim} for dim, found in sizes.items() if isinstance(dim, int)):
            return {}
        if any(dim in clashing for name in self._stated & axes.keys() for dim, _, _ in axes[name]):
            return {}
        if floor and any(dim != dims.symbol(str(dim)) for dim in sizes if not isinstance(dim, int)):
            return {}  # such as 2*T, which the floors would no longer tie to T

        def general(dim: Dim, unnamed: Dim, size: int) -> Dim:
            dim = unnamed if dim in clashing else dim
            return dim if floor is None or isinstance(dim, int) else size if size < 2 else dim + floor(size)

        new = {name: tuple(general(*axis) for axis in each) for name, each in axes.items()}
        return {name: PartialFact(x.dtype, new[name]) for name, x in self.inputs.items() if new[name] != x.shape}

    def places(self) -> Mapping[str, Place]:
        return self._file.places()

    def cut_at(self, outputs: Sequence[str]) -> Graph | None:
        return general_graph(Fixing.of(self._parsed(outputs)[0], self._fixed))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reader": None}

    def _other_sources(self) -> tuple[list[str], list[str]]:
        """Digests of whatever else decides the graph: for the key, and for the fingerprint."""
        return [], []

    def _parsed(
        self, outputs: Sequence[str] | None = None, supplied: Supplied = NONE_SUPPLIED
    ) -> tuple[Reader, dict[str, str]]:
        """The file's reader, with other `outputs` if those are given, and the digests of its external data."""
        facts, outputs = self._cut[0], self._cut[1] if outputs is None else outputs
        reader, digests = self._file.open(facts, outputs, supplied)
        if inner := {name: ",".join(map(str, x.shape)) for name, x in self._fixed.items() if name not in reader.inputs}:
            reader, digests = self._file.open({**(facts or {}), **inner}, outputs, supplied)
        return reader, digests

    def _survey(self) -> tuple[dict[str, str], list[str], dict[str, str], dict[str, PartialFact]]:
        """The digests of the external data that the cut reads, the names of all of it, the metadata and the defaults.

        Only parsing tells these, so the cache keeps them. One file can name others, as a checkpoint's index does, so
        the names are good only for contents that have been parsed.
        """
        key = "external data", self._file.digest, self._cut, list(self._fixed)
        if (needed := cache.fetch(key)) is not None:
            with suppress(LoadError):  # the reader says it better
                digests = self._file.external_digests(needed)
                if (known := cache.fetch((*key, digests))) is not None:
                    locations, metadata, defaults = known
                    return digests, locations, metadata, defaults
        reader, digests = building(LoadError, self._parsed)
        self._reader = reader
        locations, metadata = getattr(reader, "locations", []), getattr(reader, "metadata", {})
        defaults = getattr(reader, "defaults", {})
        cache.store(key, list(digests))
        cache.store((*key, digests), [locations, metadata, defaults])
        return digests, locations, metadata, defaults

    def _opened(self) -> Reader:
        reader = self._reader = self._reader or self._parsed()[0]
        return Fixing.of(reader, self._fixed)

    def _derive_signature(self) -> Signature:
        return self._signature_of(self._opened())

    def _edges(self) -> Edges:
        reader = self._reader = self._reader or self._parsed()[0]
        return getattr(reader, "edges", NO_EDGES)

    def _signature_of(self, reader: Reader) -> Signature:
        inputs, names = {name: fact.completed() or fact for name, fact in reader.inputs.items()}, reader.output_names
        return Signature.of(self.graph, inputs, names)

    @cached_property
    def graph(self) -> Graph | None:
        graph = self.imported_graph()
        graph = graph and decluttered(graph)
        if graph and not self._external:
            self._reader = None  # its weights may be a second copy, and it is seldom needed again
        return graph

    def imported_graph(self) -> Graph | None:
        """`graph` before any rewrite."""
        return general_graph(self._opened(), verbatim=self.is_verbatim)

    def why_no_graph(self) -> str:
        found = _try_reading(self._opened())
        return str(found) if isinstance(found, NeedsInputs) else super().why_no_graph()

    def graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        self._check_shapes(feeds)
        return self._specialised({name: Fact(x.dtype, x.shape) for name, x in feeds.items()}, feeds)

    def graph_at(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        if self.graph or any(name.startswith("#") for name in symbols_in(facts)):  # the reader makes such names too
            return super().graph_at(facts, values)
        return self._specialised(facts, values)[0]

    def _specialised(self, facts: Mapping[str, Fact], feeds: Mapping[str, Array]) -> Specialised:
        reader, values = self._opened(), frozenset[str]()
        while True:
            try:
                graph = reader.build(facts, {name: feeds[name].copy() for name in values})
                for name in squeezed_among(graph.output_names).keys() - self.signature.edges.squeezed.keys():
                    raise LoadError(f'the data decide the rank of "{name}". Give all shapes with inputs={{...}}.')
                return decluttered(graph), values
            except NeedsInputs as need:
                if need.values <= values or not need.values <= feeds.keys():
                    raise LoadError(str(need)) from None
                values |= need.values

    def _check_shapes(self, feeds: Mapping[str, Array]) -> None:
        declared = [(name, f.shape, feeds[name].shape) for name, f in self.inputs.items() if f.shape is not None]
        solve_sizes(tensor for tensor in declared if tensor[0] in self._stated)
        for name, shape, actual in declared:
            pairs = zip(shape, actual, strict=False)
            if len(shape) != len(actual) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
                solve_sizes([(name, shape, actual)])


def model_file(source: Source) -> ModelFile:
    return ModelFile(source, _file_digest)


def _file_digest(stamp: tuple[int, ...], compute: Callable[[], str]) -> str:
    digest: str | None = cache.fetch(("digest", stamp))
    if digest is None:
        cache.store(("digest", stamp), digest := compute())
    return digest


class Exposed(FromFile):
    """The same file, read with some weights as inputs."""

    def __init__(self, base: FromFile, names: Sequence[str]) -> None:
        self._base, self._names = base, list(names)
        self._external, self._stated = base._external, base._stated
        self._inherit(base)
        self._defaults, self.defaults = base._defaults, [name for name in base.defaults if name not in names]
        self._set_key(base.key, "weights as inputs", self._names)
        self.fingerprint = digest_of(base.fingerprint, "weights as inputs", sorted(names))

    def places(self) -> Mapping[str, Place]:
        return self._base.places()

    def cut_at(self, outputs: Sequence[str]) -> Graph | None:
        return None

    def _edges(self) -> Edges:
        return self._base.signature.edges

    def _opened(self) -> Reader:
        return Exposing(self._base._opened(), self._names)

    def _derive_signature(self) -> Signature:
        has_lost_graph = self._base.signature.has_graph and not self.graph
        if has_lost_graph and isinstance(need := _try_reading(self._opened()), NeedsInputs):
            names = " and ".join(f'"{name}"' for name in sorted(need.values) or self._names)
            raise Error(f"the value of {names} decides shapes, so it must stay as it is. Leave it out.")
        return super()._derive_signature()


class Redeclared(Exposed):
    """The same file, with other facts for some inputs, or for defaults that are to be fed."""

    def __init__(self, base: FromFile, facts: Mapping[str, PartialFact]) -> None:
        self._base, self._facts = base, facts
        self._external, self._stated = base._external, base._stated
        declared = [(name, str(fact)) for name, fact in facts.items()]
        self._set_key(base.key, "redeclared", declared)
        self.fingerprint = digest_of(base.fingerprint, "redeclared", sorted(declared))

    def _opened(self) -> Reader:
        return Redeclaring(self._base._opened(), self._facts)

    def _derive_signature(self) -> Signature:
        return self._signature_of(self._opened())


def read_only(value: Array) -> Array:
    value.flags.writeable = False
    return value
