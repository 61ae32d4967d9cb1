"""Recipes that give a model state: pulsing, and feeding outputs back."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from rillet.driver.recipes.recipe import Recipe, Signature, Specialised, digest_of, symbols_in
from rillet.graph import Array, Error, Fact, Graph, StreamError, dims, solve_sizes
from rillet.graph.graph import kept_sizes


class _Stateful(Recipe):
    _base: Recipe

    def forget_graphs(self) -> None:
        super().forget_graphs()
        self._base.forget_graphs()


class Pulsed(_Stateful):
    def __init__(
        self, base: Recipe, symbol: str, size: int | None, max_length: int | None = None, up_to: int | None = None
    ) -> None:
        self._base, self._how = base, (symbol, size, max_length, up_to)
        self._inherit(base)
        self._set_key(base.key, "pulse", *self._how)
        assert self.signature.pulsing
        limits = [max_length] if max_length else []
        self.fingerprint = digest_of(base.fingerprint, "pulse", symbol, self.signature.pulsing.size, *limits)

    @cached_property
    def graph(self) -> Graph:
        from rillet.driver import pipeline  # a warm start does without these
        from rillet.driver.recipes.refusals import streamed

        return streamed(self._base, pipeline.streaming(*self._how))

    def graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        return self.graph, frozenset()


class FedBack(_Stateful):
    def __init__(self, base: Recipe, pairs: Mapping[str, str]) -> None:
        pairs = _checked_pairs(base.signature, pairs)
        self._base, self._pairs = base, dict(pairs)
        self._fed = {name: fact for name, fact in base.inputs.items() if name not in pairs.values()}
        self._caches = {name: fact for name in pairs.values() if isinstance(fact := base.inputs[name], Fact)}
        self._unknown = sorted(symbols_in(self._caches) - symbols_in(self._fed))
        """The sizes of caches that no other input tells."""
        self._inherit(base)
        self._set_key(base.key, "feedback", list(pairs.items()))
        self.fingerprint = digest_of(base.fingerprint, "feedback", sorted(pairs.items()))

    def _derive_signature(self) -> Signature:
        names = [name for name in self._base.signature.outputs if name not in self._pairs]
        return Signature.of(self.graph, self._fed, names)

    @cached_property
    def graph(self) -> Graph | None:
        from rillet.transforms.feedback import growing_sizes  # a warm start does without it

        whole = self._base.graph
        return self._fed_back(whole) if whole and (not self._unknown or growing_sizes(whole, self._pairs)) else None

    @property
    def fed_back(self) -> Mapping[str, Fact]:
        return {**self._base.fed_back, **self._caches}

    def _fed_back(self, graph: Graph) -> Graph:
        from rillet.transforms.feedback import feed_back  # a warm start does without it

        return feed_back(graph, self._pairs)

    def graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        """A size that no input names, such as an unlabelled batch, is found by trial: only one may fit."""
        if self.graph and kept_sizes(self.graph):
            return self.graph, frozenset()
        shapes = ((name, f.shape, feeds[name].shape) for name, f in self.inputs.items() if f.shape is not None)
        known = solve_sizes(shapes) if symbols_in(self._caches) & symbols_in(self.inputs) else {}
        if not self._unknown:
            return self._with_caches(feeds, known)
        sizes = {1, *(size for x in feeds.values() for size in x.shape)}
        found = []
        for size in sorted({*sizes, max(sizes) + 1}):
            try:
                found.append(self._with_caches(feeds, known | dict.fromkeys(self._unknown, size)))
            except Error:
                continue
        if len(found) != 1:
            caches = ", ".join(f'"{name}" [{fact}]' for name, fact in self._caches.items())
            raise StreamError(f"cannot tell the sizes of {caches} from these feeds. Give them with inputs={{...}}.")
        return found[0]

    def _with_caches(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> Specialised:
        zeros = {n: np.zeros([dims.value_of(dim, sizes) for dim in f.shape], f.dtype) for n, f in self._caches.items()}
        arrays = {**feeds, **zeros}
        graph, values = self._base.graph_for({name: arrays[name] for name in self._base.inputs})
        for name in values & zeros.keys():
            raise StreamError(f'cannot keep "{name}" as state: its value decides shapes. Pass it to run() yourself.')
        return self._fed_back(graph), values


def _checked_pairs(base: Signature, pairs: Mapping[str, str]) -> dict[str, str]:
    """With each pattern replaced by the pairs that it stands for."""
    if not isinstance(pairs, Mapping):
        raise StreamError(f'feedback takes a dict from outputs to inputs, as in {{"h_out": "h"}}, not {pairs!r}.')
    if base.pulsing:
        raise StreamError("a pulsed model keeps its own state. Use feedback on a model that was streamed by hand.")
    pairs = {a: b for output, kept in pairs.items() for a, b in _matching(base, output, kept).items()}
    for output, kept in pairs.items():
        if output not in base.outputs or kept not in base.inputs:
            raise StreamError(
                f'cannot feed "{output}" back to "{kept}": each key must be one of the outputs '
                f"{list(base.outputs)}, and each value one of the inputs {list(base.inputs)}."
            )
        if list(pairs.values()).count(kept) > 1:
            raise StreamError(f'cannot feed two outputs back to "{kept}". Choose one.')
        if not isinstance(base.inputs[kept], Fact):
            raise StreamError(f'cannot keep "{kept}" as state without its shape. Give that with inputs={{...}}.')
    return pairs


def _matching(base: Signature, output: str, kept: str) -> dict[str, str]:
    """Each `*` stands for any text, which is the same in both names. A name of the model's is never a pattern."""
    if not (isinstance(output, str) and isinstance(kept, str)) or output in base.outputs or "*" not in output:
        return {output: kept}
    if output.count("*") != kept.count("*"):
        raise StreamError(f'cannot feed "{output}" back to "{kept}": both must have the same number of *.')
    pattern, (first, *rest) = re.compile("(.*)".join(map(re.escape, output.split("*"))), re.DOTALL), kept.split("*")
    matches = filter(None, map(pattern.fullmatch, base.outputs))
    found = {match.string: first + "".join(map(str.__add__, match.groups(), rest)) for match in matches}
    return found or {output: kept}
