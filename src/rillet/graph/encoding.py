"""Dims, guards and pulsing as plain data for JSON. Decoding raises `ValueError` for anything else.

Saved models hold this form, so whatever it has once meant must stay readable.
"""

from __future__ import annotations

import reprlib
from typing import Any

from rillet.graph import dims
from rillet.graph.dims import Atom, Dim, Floor, Ramp, Symbol
from rillet.graph.scope import Guard
from rillet.graph.streaming import MOST_STEPS, Pulsing, Timeline

_DEEPEST = 100  # of divisions and ramps within each other


def encode_dim(dim: Dim) -> Any:
    """An integer, or a sum of terms, each `[coefficient, *factors]`: `2*T+1` is `[[2, "T"], [1]]`."""
    if isinstance(dim, int):
        return int(dim)
    return [[int(coefficient), *map(_encode_atom, monomial)] for monomial, coefficient in dim.terms]


def _encode_atom(atom: Atom) -> Any:
    match atom:
        case Symbol(name, signed):
            return {"signed": name} if signed else name
        case Floor(dividend, divisor):
            return {"floor": [encode_dim(dividend), encode_dim(divisor)]}
        case Ramp(argument):
            return {"ramp": encode_dim(argument)}


def decode_dim(data: object) -> Dim:
    return _decode_sum(data, 0)


def _decode_sum(data: object, depth: int) -> Dim:
    if type(data) is int:
        return data
    if not isinstance(data, list) or not data or depth > _DEEPEST:
        raise _not_a("size", data)
    return dims.total(_decode_term(term, depth) for term in data)


def _decode_term(data: object, depth: int) -> Dim:
    match data:
        case [coefficient, *factors] if type(coefficient) is int:
            return dims.product(_decode_atom(factor, depth + 1) for factor in factors) * coefficient
    raise _not_a("term of a size", data)


def _decode_atom(data: object, depth: int) -> Dim:
    match data:
        case str(name):
            return dims.symbol(name)
        case {"signed": str(name)}:
            return dims.symbol(name, signed=True)
        case {"floor": [dividend, divisor]}:
            return dims.floor_divide(_decode_sum(dividend, depth), _decode_sum(divisor, depth))
        case {"ramp": argument}:
            return dims.ramp(_decode_sum(argument, depth))
    raise _not_a("factor of a size", data)


def encode_guard(guard: Guard) -> dict[str, Any]:
    sides = {"left": encode_dim(guard.left), "right": encode_dim(guard.right)}
    return sides | {"exact": guard.exact, "origin": guard.origin, "reason": guard.reason}


def decode_guard(data: object) -> Guard:
    match data:
        case {"left": left, "right": right, "exact": bool(exact), "origin": str(origin), "reason": str(reason)}:
            return Guard(decode_dim(left), decode_dim(right), exact, origin, reason)
    raise _not_a("condition on sizes", data)


def encode_pulsing(pulsing: Pulsing) -> dict[str, Any]:
    optional = {"checked": list(map(_encode_timeline, pulsing.checked)), "most": pulsing.most}
    return {
        "symbol": pulsing.symbol,
        "size": pulsing.size,
        "inputs": {name: _encode_timeline(line) for name, line in pulsing.inputs.items()},
        "outputs": {name: _encode_timeline(line) for name, line in pulsing.outputs.items()},
        "guards": [encode_guard(guard) for guard in pulsing.guards],
    } | {key: value for key, value in optional.items() if value}


def _encode_timeline(line: Timeline) -> dict[str, Any]:
    return {"axis": line.axis, "frames": line.frames, "delay": line.delay, "length": encode_dim(line.length)}


def decode_pulsing(data: object) -> Pulsing:
    match data:
        case {"symbol": str(symbol), "size": size, "inputs": inputs, "outputs": outputs, "guards": [*guards], **more}:
            timelines = _decode_timelines(inputs), _decode_timelines(outputs)
            if isinstance(checked := more.get("checked", []), list):
                inner = tuple(map(_decode_timeline, checked))
                most = _count(more["most"], 1, MOST_STEPS) if "most" in more else None
                return Pulsing(symbol, _count(size, 1), *timelines, tuple(map(decode_guard, guards)), inner, most)
    raise _not_a("description of pulsing", data)


def _decode_timelines(data: object) -> dict[str, Timeline]:
    if not isinstance(data, dict) or not all(isinstance(name, str) for name in data):
        raise _not_a("table of timelines", data)
    return {name: _decode_timeline(line) for name, line in data.items()}


def _decode_timeline(data: object) -> Timeline:
    match data:
        case {"axis": axis, "frames": frames, "delay": delay, "length": length}:
            return Timeline(_count(axis, 0), _count(frames, 1), _count(delay, 0), decode_dim(length))
    raise _not_a("timeline", data)


def _count(data: object, least: int, most: int | None = None) -> int:
    if type(data) is not int or not least <= data <= (most or data):
        raise _not_a(f"whole number from {least} {f'to {most}' if most else 'up'}", data)
    return data


def _not_a(what: str, data: object) -> ValueError:
    return ValueError(f"{reprlib.repr(data)} is not a {what}")
