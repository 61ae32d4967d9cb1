"""The steps around translation that every reader's `build` takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rillet.formats.common.operands import Unsettled
from rillet.graph import Array, ShapeError, scope
from rillet.ops import Wire, constant


def bound_inputs(inputs: Mapping[str, Wire], values: Mapping[str, Array]) -> dict[str, Wire]:
    """What the nodes read for each input: a constant if its value is given, and else the input itself."""
    bound = dict(inputs)
    for name, value in values.items():
        with scope.origin(name):
            bound[name] = constant(value.copy(), inputs[name].dtype)
    return bound


@contextmanager
def explaining_failures(inputs: Mapping[str, Wire]) -> Iterator[None]:
    """Turn a failed translation into a request to know more of `inputs`, or an error with a way out."""
    try:
        yield
    except Unsettled as doubt:
        raise doubt.demand(inputs) from None
    except ShapeError as error:
        raise ShapeError(f"{error} Check the inputs' shapes, or cut the model there with outputs=.") from None
