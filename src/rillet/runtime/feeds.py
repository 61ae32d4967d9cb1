"""Checking and converting the arrays that a user feeds, and checking those that a user gives for the outputs."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeGuard

import numpy as np

from rillet.graph import Array, DType, Fact, InputError, Name, PartialFact, is_float
from rillet.runtime.bridge import ArraySpecs


def conform(feeds: Mapping[str, Any], inputs: Mapping[str, Fact | PartialFact]) -> list[Array]:
    """The feeds in the model's order, contiguous and of the model's dtypes."""
    if type(feeds) is dict and len(feeds) == len(inputs):
        ready = [x for name, fact in inputs.items() if _is_ready(x := feeds.get(name), fact.dtype)]
        if len(ready) == len(inputs):
            return ready
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must be a dict of arrays with the keys {list(inputs)}, not {type(feeds).__name__}.")
    feeds = _respelled(feeds, inputs)
    missing = [name for name in inputs if name not in feeds]
    for name in feeds:
        if name not in inputs:
            near = difflib.get_close_matches(str(name), missing, 1)
            hint = f'Did you mean "{near[0]}"? ' if near else ""
            raise InputError(f'the model has no input "{name}". {hint}Its inputs are {_listed(inputs)}.')
    if missing:
        raise InputError(f"no array was fed for {_listed({name: inputs[name] for name in missing})}.")
    return [_convert(name, feeds[name], fact.dtype) for name, fact in inputs.items()]


def _is_ready(x: object, dtype: DType | None) -> TypeGuard[Array]:
    return type(x) is np.ndarray and x.dtype is dtype and x.flags.c_contiguous


def specs_of(arrays: Iterable[tuple[str, Array]]) -> ArraySpecs:
    return tuple([(name, x.dtype, x.shape) for name, x in arrays])


def destinations(out: Mapping[str, Any], outputs: Mapping[str, Fact]) -> dict[str, Array]:
    """The arrays of `out` in the model's order, checked for all but their shapes."""
    if not isinstance(out, Mapping):
        raise InputError(f"out must be a dict of arrays with the keys {list(outputs)}, not {type(out).__name__}.")
    out = _respelled(out, outputs)
    for name in out:
        if name not in outputs:
            raise InputError(f'out has "{name}", which is no output. The outputs are {_listed(outputs)}.')
    for name, fact in outputs.items():
        if name not in out:
            raise InputError(f'out has no array for "{name}" [{fact}]. Give one for every output.')
        if not isinstance(x := out[name], np.ndarray):
            raise InputError(f'out["{name}"] must be a NumPy array, not {type(x).__name__}.')
        if x.dtype != fact.dtype:
            raise InputError(f'out["{name}"] holds {x.dtype}, but the output is {fact.dtype}.')
        if not (x.flags.writeable and x.flags.c_contiguous):
            flaw = "not C-contiguous" if x.flags.writeable else "read-only"
            raise InputError(f'out["{name}"] is {flaw}. Give an array from np.empty, or leave out `out`.')
    for first, second in itertools.combinations(outputs, 2):
        if np.may_share_memory(out[first], out[second]):  # by address, which is exact for contiguous arrays
            raise InputError(f'out["{first}"] and out["{second}"] share memory. Give each output its own.')
    return {name: out[name] for name in outputs}


def deliver(results: Mapping[str, Array], out: Mapping[str, Array]) -> None:
    """Copy every result to its array, or none."""
    for name, y in results.items():
        if out[name].shape != y.shape:
            raise InputError(f'out["{name}"] has shape {list(out[name].shape)}, but the output has {list(y.shape)}.')
    for name, y in results.items():
        out[name][...] = y


def _respelled(feeds: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    own = {spelling: name for name in names if isinstance(name, Name) for spelling in name.spellings}
    respelled = {}
    for spelling, feed in feeds.items():
        if (name := spelling if spelling in names else own.get(spelling, spelling)) in respelled:
            raise InputError(f'"{name}" is fed twice, under two of its names. Keep one.')
        respelled[name] = feed
    return respelled


def _listed(inputs: Mapping[str, Fact | PartialFact]) -> str:
    return ", ".join(f'"{name}" [{fact}]' for name, fact in inputs.items()) or "none"


def _kind(dtype: DType) -> str:
    return "f" if is_float(dtype) else "i" if dtype.kind in "iu" else dtype.kind


def _convert(name: str, feed: Any, dtype: DType | None) -> Array:
    try:
        x = np.asarray(feed)
    except (ValueError, TypeError) as error:
        raise InputError(f'"{name}" is not an array: {error}') from None
    if dtype is None:
        dtype = x.dtype.newbyteorder("=") if not x.dtype.isnative else x.dtype
    if _kind(x.dtype) != _kind(dtype) or x.dtype.hasobject:
        raise InputError(
            f'"{name}" holds {x.dtype}, but the model expects {dtype}. Convert it with astype if that is meant.'
        )
    if dtype.kind in "iu" and x.size and not np.can_cast(x.dtype, dtype):
        limits = np.iinfo(dtype)
        for extreme in (int(x.min()), int(x.max())):
            if not limits.min <= extreme <= limits.max:
                raise InputError(f'"{name}" holds {extreme}, which does not fit the {dtype} that the model expects.')
    return np.asarray(x, dtype, order="C")
