"""Weights made inputs, and set again."""

from __future__ import annotations

import difflib
import hashlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from rillet.driver.recipes.files import read_only
from rillet.driver.recipes.recipe import Recipe, Signature, Specialised, decluttered, digest_of
from rillet.formats.common.reader import Place
from rillet.graph import Array, Error, Fact, Graph, InputError, PartialFact, dims
from rillet.runtime.feeds import conform


def weights_as_inputs(recipe: Recipe, names: Sequence[str]) -> Recipe:
    names, weights = listed(names, "weights_as_inputs"), recipe.weights
    check_names(names, weights, "weight", recipe)
    return recipe.exposing(names)


def with_weights(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    if not isinstance(values, Mapping):
        raise Error(f'with_weights takes a dict, as in {{"fc.weight": array}}, not a {type(values).__name__}.')
    check_stateless(recipe, "set the weights of")
    if names := [name for name in values if name not in recipe.inputs]:
        check_names(names, [*recipe.weights, *recipe.inputs], "weight or input", recipe)
    return Bound(recipe.exposing(names), values) if values else recipe


class Bound(Recipe):
    """Some inputs have constant values."""

    def __init__(self, base: Recipe, values: Mapping[str, Any]) -> None:
        self.base = base
        self.values = {name: _checked_value(name, value, base.inputs[name]) for name, value in values.items()}
        contents = sorted((name, hashlib.sha256(x.tobytes()).hexdigest()) for name, x in self.values.items())
        self._inherit(base)
        self.defaults = base.defaults
        self._set_key(base.key, "weights", contents)
        self.fingerprint = digest_of(base.fingerprint, "weights", contents)

    @property
    def weights(self) -> dict[str, Array]:
        return self.base.weights | self.values

    def places(self) -> Mapping[str, Place]:
        return self.base.places()

    def exposing(self, names: Sequence[str]) -> Recipe:
        if not names:
            return self
        base = self.base.exposing([name for name in names if name not in self.values])
        kept = {name: value for name, value in self.values.items() if name not in names}
        return Bound(base, kept) if kept else base

    def overriding(self, names: Sequence[str]) -> Recipe:
        return Bound(self.base.overriding(names), self.values)

    def _derive_signature(self) -> Signature:
        inputs = {name: fact for name, fact in self.base.inputs.items() if name not in self.values}
        return Signature.of(self.graph, inputs, self.base.signature.outputs)

    @cached_property
    def graph(self) -> Graph | None:
        return self.base.graph and bound_graph(self.base.graph, self.values)

    def graph_for(self, feeds: Mapping[str, Array]) -> Specialised:
        arrays = {**feeds, **self.values}
        graph, settled = self.base.graph_for({name: arrays[name] for name in self.base.inputs})
        return bound_graph(graph, self.values), settled.difference(self.values)


def bound_graph(graph: Graph, values: Mapping[str, Array]) -> Graph:
    from rillet.transforms.binding import bind  # a warm start does without it

    return decluttered(bind(graph, values))


def _checked_value(name: str, value: Any, fact: Fact | PartialFact) -> Array:
    """A copy, since the caller may go on to change its own."""
    if not isinstance(fact, Fact) or dims.symbols_of(*fact.shape):
        raise InputError(f'"{name}" [{fact}] has no fixed shape, as a weight must. Give it one with inputs={{...}}.')
    (array,) = conform({name: value}, {name: fact})
    if array.shape != fact.shape:
        raise InputError(f'"{name}" has shape {list(array.shape)}, but the model expects {list(fact.shape)}.')
    return read_only(array.copy())


def listed(names: Sequence[str], method: str) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
        raise Error(f'{method} takes a list of names, as in ["fc.weight"], not {names!r}.')
    return list(dict.fromkeys(names))


def check_names(names: Sequence[str], known: Collection[str], role: str, recipe: Recipe) -> None:
    for name in names:
        if name not in known:
            near = " or ".join(f'"{other}"' for other in difflib.get_close_matches(str(name), list(known)))
            hint = "It is an input already." if name in recipe.inputs else f"Did you mean {near}?" if near else ""
            raise Error(
                f'the model has no {role} "{name}". {hint}{" " * bool(hint)}model.weights lists its weights, '
                "which pulse, feedback and trace fold away. Make an inner tensor an input with load(inputs={...})."
            )


def check_stateless(recipe: Recipe, action: str) -> None:
    if recipe.signature.pulsing:
        raise Error(f"cannot {action} a pulsed model. Do that to the whole-clip model, before pulse.")
