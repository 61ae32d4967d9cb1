"""`rillet.check_op`: an operator against its own NumPy function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from rillet.graph import Array, Error, Fact, Op, is_float
from rillet.graph.errors import NoBackward
from rillet.inspection.reads import check_reads
from rillet.model import Model, trace
from rillet.ops import MiniOp
from rillet.tracing.calling import listed
from rillet.tracing.operators import Operator
from rillet.tracing.outside import apply
from rillet.tracing.traced import TracedOperator

_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}
"""By the bytes of the narrowest float, relative to each element plus the mean magnitude."""
_GRADIENT_TOLERANCES = {2: 5e-2, 4: 2e-3, 8: 1e-5}
_STEPS = 1e-6, 1e-4, 1e-2
"""Of finite differences. The longer ones are for a function that rounds to float32 whatever it is given."""
_MOST_PROBED = 64  # elements of an input, each on its own. Random directions cover the rest.
_DIRECTIONS = 4


def check_op(op: Operator | Op | MiniOp, /, *samples: Any, **attributes: Any) -> None:
    """Raise `AssertionError` unless `op(*samples, **attributes)` compiles to what NumPy gives. NaN is a mismatch.

    It compares the outputs' facts, their values, and any gradients with finite differences. It tries what `axes` and
    `step` say on parts of the samples.
    """
    if isinstance(op, Op | MiniOp):
        op = TracedOperator(op.name, partial(apply, op))
    if not isinstance(op, Operator):
        raise Error(f'check_op takes an operator, not {op!r}. Put @rillet.op("domain::Type") on it.')
    arrays = {f"input {i}": np.array(x) for i, x in enumerate(samples) if not (x is None or type(x) in (int, float))}

    def call(tensors: dict[str, Any]) -> list[Any]:
        return listed(op(*(tensors.get(f"input {i}", x) for i, x in enumerate(samples)), **attributes))

    def run(tensors: dict[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.array(y) for y in call({name: x.copy() for name, x in tensors.items()})]

    expected = run(arrays)
    width = min((x.itemsize for x in [*arrays.values(), *expected] if is_float(x.dtype)), default=8)
    with _failing(op):
        model = trace(
            lambda **tensors: {f"output {i}": y for i, y in enumerate(call(tensors))},
            {name: Fact(x.dtype, x.shape) for name, x in arrays.items()},
        )
        facts, given = list(model.outputs.values()), [Fact(y.dtype, y.shape) for y in expected]
        if len(facts) != len(given) or not all(map(_admits, facts, given)):
            raise AssertionError(
                f"{op.name}: its facts say {list(map(str, facts))}, but it gives {list(map(str, given))}"
            )
        for (name, y), wanted in zip(model(arrays).items(), expected, strict=True):
            _compare(f"{op.name}: {name}", y, wanted, _TOLERANCES[max(width, 2)])
        check_reads(model.graph, list(arrays.values()), _TOLERANCES[max(width, 2)])
        with suppress(NoBackward):
            _check_gradients(op.name, model, run, arrays, _GRADIENT_TOLERANCES[max(width, 2)])


def _admits(fact: Any, given: Fact) -> bool:
    """A size that the data decide is a symbol."""
    sizes = zip(fact.shape, given.shape, strict=False)
    return (fact.dtype, fact.rank) == (given.dtype, given.rank) and all(a == b for a, b in sizes if isinstance(a, int))


@contextmanager
def _failing(op: Operator) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise AssertionError(f"{op.name}: {error}") from error


def _compare(what: str, actual: Array, expected: Array, tolerance: float) -> None:
    if is_float(expected.dtype):
        actual, expected = actual.astype(float), expected.astype(float)
        sizes = np.abs(expected[np.isfinite(expected)])
        agrees = np.isclose(actual, expected, tolerance, tolerance * (sizes.mean() if sizes.size else 0))
    else:
        agrees = actual == expected
    if not agrees.all():
        at = tuple(map(int, np.argwhere(~np.atleast_1d(agrees))[0][: agrees.ndim]))
        raise AssertionError(f"{what} is {actual[at]} at {list(at)} when compiled, and {expected[at]} in NumPy")


def _check_gradients(
    title: str, model: Model, run: Callable[[dict[str, Array]], list[Array]], arrays: dict[str, Array], tolerance: float
) -> None:
    random = np.random.default_rng(0)
    wrt = [name for name, x in arrays.items() if is_float(x.dtype)]
    outputs = dict(zip(model.outputs, run(arrays), strict=True))
    grads = {name: random.standard_normal(y.shape).astype(y.dtype) for name, y in outputs.items() if is_float(y.dtype)}
    if not wrt or not grads:
        return
    found = model.vjp(wrt)(arrays | {f"grad.{name}": grad for name, grad in grads.items()})
    wide = {name: x.astype(float) if name in wrt else x for name, x in arrays.items()}
    try:
        run(wide)
    except Exception:  # it takes only the samples' own dtypes
        wide = arrays

    def slope(name: str, direction: Array, step: float) -> tuple[float, float]:
        """By central differences, and how much of that may be rounding."""
        x = wide[name]
        ends = [run(wide | {name: np.asarray(x + sign * step * direction, x.dtype)}) for sign in (1, -1)]
        total = noise = 0.0
        for output, ahead, behind in zip(outputs, *ends, strict=True):
            if output in grads:
                moved, weight = ahead != behind, grads[output].astype(float)
                total += float(np.sum((ahead[moved].astype(float) - behind[moved]) * weight[moved]))
                noise += float(np.linalg.norm(ahead[moved] * weight[moved])) * float(np.finfo(float).eps)
        return total / (2 * step), noise / step

    for name in wrt:
        grad = found[f"grad.{name}"].astype(float)
        typical = float(np.sqrt(np.mean(grad**2))) if grad.size else 0.0
        for where, direction in _directions(grad.shape, random):
            claimed = float(np.sum(grad * direction))
            allowed = tolerance * (abs(claimed) + typical * float(np.linalg.norm(direction)))
            estimates = (slope(name, direction, step) for step in _STEPS)
            if not np.isfinite(claimed) or not any(
                abs(value - claimed) <= allowed + noise for value, noise in estimates
            ):
                raise AssertionError(
                    f"{title}: the gradient of {name} {where} is {claimed:.6g}, "
                    f"but finite differences give {slope(name, direction, _STEPS[1])[0]:.6g}"
                )


def _directions(shape: Sequence[int], random: np.random.Generator) -> Iterator[tuple[str, Array]]:
    size = int(np.prod(shape))
    for position in sorted(random.permutation(size)[:_MOST_PROBED]):
        direction = np.zeros(shape)
        direction.flat[position] = 1
        yield f"at {list(map(int, np.unravel_index(position, shape)))}", direction
    for _ in range(_DIRECTIONS * (size > _MOST_PROBED)):
        yield "along a random direction", np.asarray(random.standard_normal(shape))
