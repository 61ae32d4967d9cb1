"""The recipe of a model that gives gradients too."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

from rillet.driver.recipes.recipe import Recipe, Signature, Specialised, digest_of
from rillet.driver.recipes.weights import bound_graph, check_names, check_stateless, listed
from rillet.graph import Array, Error, Fact, Graph, PartialFact


class Differentiated(Recipe):
    def __init__(self, base: Recipe, wrt: Sequence[str]) -> None:
        self.base, self.wrt = base, listed(wrt, "vjp")
        check_stateless(base, "differentiate")
        if not self.wrt:
            raise Error(f"vjp needs the name of an input or a weight. The inputs are {list(base.inputs)}.")
        self._inherit(base)
        self._set_key(base.key, "vjp", self.wrt)
        self.fingerprint = digest_of(base.fingerprint, "vjp", sorted(self.wrt))

    @property
    def weights(self) -> dict[str, Array]:
        return self.base.weights

    def exposing(self, names: Sequence[str]) -> Recipe:
        return Differentiated(self.base.exposing(names), self.wrt) if names else self

    @cached_property
    def _prefix(self) -> str:
        """Where names that start with `grad.` are taken, as they are after one `vjp`, the next is `grad2.`."""
        taken, named = {*self.base.inputs, *self.base.signature.outputs}, [*self.base.signature.outputs, *self.wrt]
        prefixes = itertools.chain(["grad."], (f"grad{order}." for order in itertools.count(2)))
        return next(prefix for prefix in prefixes if taken.isdisjoint(prefix + name for name in named))

    def _derive_signature(self) -> Signature:
        if self.graph:
            return super()._derive_signature()
        outputs = list(self.base.signature.outputs)
        seeds = {self._prefix + name: PartialFact() for name in outputs}  # any of them may turn out to be floats
        return Signature.of(None, {**self.base.inputs, **seeds}, outputs + [self._prefix + name for name in self.wrt])

    @cached_property
    def graph(self) -> Graph | None:
        base, weights = self._with_wrt_fed()
        return base.graph and self._differentiated(base.graph, weights, {})

    def _with_wrt_fed(self) -> tuple[Recipe, dict[str, Array]]:
        """A base of which all of `wrt` are inputs, and the values of those that were weights."""
        names = [name for name in self.wrt if name not in self.base.inputs]
        weights = self.base.weights if names else {}
        check_names(names, [*weights, *self.base.inputs], "weight or input", self.base)
        return self.base.exposing(names), {name: weights[name] for name in names}

    def graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        base, weights = self._with_wrt_fed()
        arrays = {**feeds, **weights}
        graph, settled = base.graph_for({name: arrays[name] for name in base.inputs})
        for name in settled.intersection(self.wrt):
            raise Error(f'cannot differentiate by "{name}": its value decides shapes. Leave it out of wrt.')
        seeds = {name: Fact(x.dtype, x.shape) for name, x in feeds.items() if name not in self.base.inputs}
        return self._differentiated(graph, weights, seeds), settled

    def _differentiated(self, graph: Graph, weights: Mapping[str, Array], seeds: Mapping[str, Fact]) -> Graph:
        from rillet.transforms.gradients import vjp  # a warm start does without it

        return bound_graph(vjp(graph, self.wrt, self._prefix, seeds), weights)
