"""Recipes as bytes for `pickle`. Users' functions go by value, through cloudpickle, and machine code never goes."""

from __future__ import annotations

import dataclasses
import io
import pickle
from typing import Any

import cloudpickle

from rillet.graph import Error, Graph, LoadError, Node, next_serial
from rillet.ops import Constant, MiniOp
from rillet.ops.elementwise import BUILT_IN

FORMAT = 4
"""Raise it when a recipe's or an operator's fields change."""


def packed(recipe: object, recipe_type: type) -> tuple[Any, ...]:
    """What `__reduce__` gives. The recipes inside `recipe`, which are of `recipe_type`, go in the same bytes."""
    content = io.BytesIO()
    try:
        _Pickler(content, recipe_type).dump(recipe)
    except (pickle.PicklingError, TypeError) as error:
        raise Error(
            f"cannot pickle this model: {error}. One of its operators holds that. Make it inside the function."
        ) from error
    return unpacked, (FORMAT, content.getvalue())


def unpacked(version: int, content: bytes) -> object:
    """Only `pickle.load` calls this, on what its caller has chosen to trust."""
    if version != FORMAT:
        raise LoadError("this model was pickled by another version of rillet. Use one version on both sides, or save.")
    return pickle.loads(content)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, recipe_type: type) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._recipe_type = recipe_type

    def reducer_override(self, value: Any) -> Any:
        match value:
            case _ if isinstance(value, self._recipe_type):
                return object.__new__, (type(value),), value.__getstate__()
            case Graph():  # the nodes go first and in order, so that none has to recurse into its inputs
                fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
                return _graph, (value.nodes, fields)
            case Node():
                return object.__new__, (Node,), vars(value), None, None, _fill
            case Constant():  # without its key, which may be an address
                return Constant, (value.value,)
            case MiniOp() if BUILT_IN.get(value.name) is value:  # rules know these by identity
                return _mini_op, (value.name,)
        return super().reducer_override(value)


def _graph(nodes: list[Node[Any]], fields: list[Any]) -> Graph:
    return Graph(*fields)


def _fill(node: Node[Any], state: dict[str, Any]) -> None:
    vars(node).update(state, serial=next_serial())


def _mini_op(name: str) -> MiniOp:
    return BUILT_IN[name]
