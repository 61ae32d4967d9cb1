"""Streams a recipe's graph, or tells the user in the terms of the model's file why it does not stream."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rillet.driver import pipeline
from rillet.driver.recipes.recipe import Recipe
from rillet.formats.common.reader import Place
from rillet.graph import Error, Graph, StreamError
from rillet.support.text import printable
from rillet.transforms.pulse.obstacles import Obstacle, Obstructed

_MOST_OBSTACLES = 8
_MOST_TENSORS = 4
"""In a suggested cut, besides the model's own outputs."""
_LONGEST_NAME = 200
_LONGEST_CAUSE = 500
_NEXT_LINE = "\n    "


def streamed(recipe: Recipe, stages: Sequence[pipeline.Pass]) -> Graph:
    if edges := recipe.signature.edges:
        raise edges.refusal(StreamError, "stream")
    whole = recipe.require_core_graph(StreamError, "stream")
    try:
        return pipeline.run(stages, whole)
    except Obstructed as error:
        message = _report(recipe, error, stages)
    raise StreamError(message)


def _report(recipe: Recipe, error: Obstructed, stages: Sequence[pipeline.Pass]) -> str:
    places = recipe.places()
    groups = _grouped(error.obstacles, places)
    lines: list[str] = []
    told = set()
    for first, *others in groups[:_MOST_OBSTACLES]:
        where, cause = _located(first.origin, places), _shortened(first.cause, _LONGEST_CAUSE)
        line = f"Nor {where}: {cause}." if lines else f"cannot stream {where} along {printable(error.symbol)}: {cause}."
        if others:
            more = f" and {len(others) - 1} more" * (len(others) > 1)
            title = _title(other := others[0].origin, places)
            line += f" The same goes for {_quoted(other if title == _title(first.origin, places) else title)}{more}."
        lines.append(line if first.way_out in told else f"{line} {first.way_out}")
        told.add(first.way_out)
    if rest := sum(map(len, groups[_MOST_OBSTACLES:])):
        lines.append(f"And {rest} more.")
    if cut := _cut(recipe, error, stages, places):
        part = "the other outputs" if set(cut) <= set(error.outputs) else "what comes before"
        lines.append(f"Or stream {part}, with outputs=[{', '.join(map(_quoted, cut))}].")
    return (_NEXT_LINE if len(groups) > 1 else " ").join(lines)


def _grouped(obstacles: Sequence[Obstacle], places: Mapping[str, Place]) -> list[list[Obstacle]]:
    """Repeated layers have the same cause and source line, or without lines, names that differ only in numbers."""
    groups = defaultdict(list)
    for obstacle in obstacles:
        origin = obstacle.origin
        line = places.get(origin, Place()).line or (origin if re.search(r":\d+$", origin) else "")  # as when traced
        groups[_without_numbers(obstacle.cause), line or _without_numbers(origin)].append(obstacle)
    return list(groups.values())


def _without_numbers(text: str) -> str:
    return re.sub(r"[-_.]?\d+", "", text)


def _title(origin: str, places: Mapping[str, Place]) -> str:
    return places.get(origin, Place()).module or origin


def _located(origin: str, places: Mapping[str, Place]) -> str:
    place, title = places.get(origin, Place()), _title(origin, places)
    details = [
        *[_shortened(place.line, _LONGEST_NAME)] * bool(place.line),
        *[f"node {_quoted(origin)}"] * (origin != title),
        *[f"tensor {_quoted(place.tensor)}"] * (place.tensor not in ("", origin)),
    ]
    return f"{_quoted(title)} ({', '.join(details)})" if details else _quoted(title)


def _cut(recipe: Recipe, error: Obstructed, stages: Sequence[pipeline.Pass], places: Mapping[str, Place]) -> list[str]:
    """Outputs that are worth streaming, and that have been tried. Where a file has no places, nodes name tensors."""
    tensors = [places[origin].tensor if origin in places else origin for origin in error.origins]
    inner = [name for name in tensors if 0 < len(name) <= _LONGEST_NAME and name not in error.outputs]
    outputs = [name for name in error.outputs if len(name) <= _LONGEST_NAME]
    choices = (*outputs, *inner[-_MOST_TENSORS:]), tuple(outputs)
    for names in filter(None, dict.fromkeys(choices)):
        with suppress(Error):
            if graph := recipe.cut_at(list(names)):
                pipeline.run([pipeline.DECLUTTER, pipeline.EXPAND, *stages], graph)
                return list(names)
    return []


def _quoted(name: str) -> str:
    """As a Python string."""
    return '"' + printable(_clipped(name, _LONGEST_NAME).replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _shortened(text: str, longest: int) -> str:
    return printable(_clipped(text, longest))


def _clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 2 :]}"
