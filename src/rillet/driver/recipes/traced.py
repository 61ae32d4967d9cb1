"""Recipes whose graphs come from the user's code, which only the graph itself can stand for in the cache."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rillet.driver.recipes.files import FromFile, general_graph
from rillet.driver.recipes.readers import Fixing, Forwarding
from rillet.driver.recipes.recipe import Recipe, Signature, decluttered, digest_of
from rillet.formats.common.locations import Source
from rillet.formats.common.reader import Place, Reader
from rillet.formats.common.supplied import NONE_SUPPLIED, Supplied
from rillet.formats.common.widening import widen_halves
from rillet.graph import Array, Error, Fact, Graph, Journal, LoadError, Rules
from rillet.tracing.digests import Digest
from rillet.tracing.freezing import frozen
from rillet.tracing.locations import blaming_user
from rillet.tracing.operators import Operator


class FromGraph(Recipe):
    """The function is never called again for other shapes, since what it reads may have changed."""

    def __init__(self, graph: Graph) -> None:
        self._made, digest = graph, Digest(graph)
        self._set_key("graph", digest.key)
        self.fingerprint = digest_of("graph", digest.fingerprint)

    @cached_property
    def graph(self) -> Graph:
        return decluttered(self._made)


class Rewritten(FromGraph):
    """Another model's graph, patched by the user's rules."""

    def __init__(self, base: Recipe, rules: Rules, journal: Journal | None) -> None:
        graph, journal = base.require_graph(Error, "rewrite"), journal or Journal()
        earlier = len(journal.entries)
        self._base, self._table = base, frozen(dict(rules.table))
        self._limit = None if journal.limit is None else journal.limit - earlier
        with blaming_user(Error):
            graph = rules.apply(graph, journal)
        self._patches = {entry.partition(", ")[2] for entry in journal.entries[earlier:]}
        self._inherit(base)
        super().__init__(graph)

    @property
    def weights(self) -> dict[str, Array]:
        return self._base.weights

    def places(self) -> Mapping[str, Place]:
        return self._base.places()

    def exposing(self, names: Sequence[str]) -> Recipe:
        if not names:
            return self
        rules = Rules()
        rules.table.update(frozen(self._table) if self._patches else {})
        exposed = Rewritten(self._base.exposing(names), rules, Journal(self._limit))
        if differing := self._patches ^ exposed._patches:
            raise Error(
                f"cannot set or differentiate {list(names)}: whether the rewrite {min(differing)} applies depends on "
                "their being constant. Call with_weights or weights_as_inputs before extend.rewrite."
            )
        return exposed


@dataclass(frozen=True)
class _Reopening(Forwarding):
    """Each graph is built by a reader of its own, since tracing may change the operators that a reader holds."""

    reopen: Callable[[], Reader]

    def build(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        return self.reopen().build(facts, values)


class WithOperators(FromFile):
    """The operators are traced at once, even on a warm start, since that alone tells whether they have changed.

    Any later tracing, as for other shapes, is of copies that were frozen then.
    """

    def __init__(
        self,
        source: Source,
        inputs: Mapping[str, Any] | None,
        outputs: Sequence[str] | None,
        operators: Mapping[str, Operator],
    ) -> None:
        self._operators, self._live = frozen(dict(operators)), operators
        super().__init__(source, inputs, outputs)
        del self._live

    def _parsed(
        self, outputs: Sequence[str] | None = None, supplied: Supplied = NONE_SUPPLIED
    ) -> tuple[Reader, dict[str, str]]:
        """With new copies of the operators, unless others are given."""
        return super()._parsed(outputs, supplied or frozen(self._operators))

    def _reopening(self, supplied: Supplied = NONE_SUPPLIED) -> Reader:
        return _Reopening(super()._opened(), lambda: Fixing.of(self._parsed(None, supplied)[0], self._fixed))

    def _other_sources(self) -> tuple[list[str], list[str]]:
        self._made = general_graph(self._reopening(self._live), verbatim=True)
        if self._made is None:  # nothing is traced until it runs
            return [secrets.token_hex()], sorted(self._operators)
        digest = Digest(self._made)
        self._traced = digest.fingerprint
        return [digest.key], [digest.fingerprint]

    def _derive_signature(self) -> Signature:
        return self._signature_of(super()._opened())

    @cached_property
    def graph(self) -> Graph | None:
        return (graph := self.imported_graph()) and decluttered(graph)

    def imported_graph(self) -> Graph | None:
        """It was read literally, since it is part of the fingerprint."""
        return self._made if self.is_verbatim or not self._made else widen_halves(self._made)

    def _opened(self) -> Reader:
        """For whoever reads the model again. What no copy holds, such as a file on disk, must not have changed."""
        reader = self._reopening()
        if self._made and (again := general_graph(reader, verbatim=True)) and Digest(again).fingerprint != self._traced:
            names = ", ".join(self._operators)
            raise LoadError(f"an operator among {names} has changed since the model was loaded. Load it again.")
        return reader
