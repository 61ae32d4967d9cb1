"""Views, copies, joins, padding and indexing, against NumPy."""

import numpy as np
from sketches import DTYPES, NUMBERS, agrees_with_numpy, awkward_numbers, indices_into

from rillet.graph import dims
from rillet.graph.facts import F32, I64, dtype_named
from rillet.ops import Einsum, emit, from_sizes
from rillet.ops import functions as f
from rillet.ops.layers.indexing import nonzero
from rillet.ops.views import with_dim

UNCOMPUTED = [dtype_named(name) for name in ("float8_e4m3fn", "int4", "complex64", "complex128")]


def reshaped(s, x):
    """Merge some neighbouring axes, split one, or add one."""
    shape, axis = list(x.shape), s.randint(0, x.rank)
    length = dims.product(shape[axis : (end := axis + s.randint(0, 3))])
    factors = [n for n in range(2, 9) if isinstance(length, int) and length % n == 0]
    factor = s.choice(factors) if factors and s.chance(0.6) else None
    shape[axis:end] = s.shuffled([factor, length // factor]) if factor else [length]
    return x.reshape(shape) if len(shape) <= 5 else x


def sliced(s, x):
    start, stop = (s.choice([None, None, s.randint(-5, 5)]), s.choice([None, None, None, -1, 9]))
    return x.slice(s.randrange(x.rank), start, stop, s.choice([1, 1, 2, 3, -1, -1, -2]))


def viewed(s, x):
    if not x.rank or s.chance(0.3):
        return reshaped(s, x)
    kind, axis = s.random(), s.randrange(x.rank)
    if kind < 0.4:
        return x.transpose(s.shuffled(range(x.rank)))
    if kind < 0.8 or x.rank > 3:
        return sliced(s, x)
    if kind < 0.9:
        return x.unsqueeze(axis).broadcast_to((*x.shape[:axis], s.dim(0, 4), *x.shape[axis:]))
    return f.pad(x, axis, 2, 1).windows(axis, s.randint(1, 3), s.randint(1, 2))


def padded(s, x):
    axis, mode = s.randrange(x.rank), s.choice(["constant", "edge", "reflect", "wrap"])
    if mode != "constant" and x.shape[axis] == 0:
        return x
    limit = 5 if isinstance(x.shape[axis], int) else 2
    return f.pad(x, axis, s.randint(0, limit), s.randint(0, limit), mode, s.choice([0, 1]))


def joined(s, x):
    axis = s.randrange(x.rank)
    others = [
        x if s.chance(0.2) else s.operand(with_dim(x.shape, axis, s.dim(0, 17)), x.dtype)
        for _ in range(s.randint(1, 3))
    ]
    return f.concatenate(s.shuffled([x, *others]), axis)


@agrees_with_numpy(33)
def test_views(s):
    x = s.operand(s.shape(s.randint(1, 4)), s.dtype(), awkward_numbers)
    for _ in range(s.randint(1, 4)):
        x = viewed(s, x)
        x = f.maximum(x, s.operand(s.broadcastable(x.shape), x.dtype)) if s.chance(0.2) else x
    return x


@agrees_with_numpy(8)
def test_types_that_only_move(s):
    x = s.operand(s.shape(2, least=1), s.choice(UNCOMPUTED))
    return s.choice([joined, sliced, gathered])(s, x.transpose(s.shuffled(range(2))))


@agrees_with_numpy(20)
def test_joins(s):
    results = [s.tensor(s.shape(s.randint(1, 3), room=500), s.dtype())]
    for _ in range(s.randint(1, 3)):
        x = s.choice(results)
        x = viewed(s, x) if s.chance(0.3) else x
        results.append(joined(s, x if x.rank else x[None]))
    return [results[-1], *s.sample(results, s.randint(0, 2))]


@agrees_with_numpy(17)
def test_padding(s):
    x = s.tensor(s.shape(s.randint(1, 3)), s.dtype())
    for _ in range(s.randint(1, 3)):
        x = padded(s, x)
    return x


def gathered(s, x):
    axis = s.randrange(x.rank)
    if not s.least(x.shape[axis]):
        return x
    if s.chance(0.5) and x.rank < 4:
        return x.take(indices_into(s, s.shape(s.randint(1, 2), least=1, room=20), x.shape[axis]), axis)
    shape = with_dim(s.broadcastable(x.shape), axis, s.dim(0, 33))
    return x.take_along_axis(indices_into(s, shape, x.shape[axis]), axis)


def scattered(s, x):
    axis = s.randrange(x.rank)
    if not s.least(x.shape[axis]):
        return x
    shape = with_dim(x.shape, axis, s.dim(0, 19))
    indices = indices_into(s, with_dim(s.broadcastable(shape), axis, shape[axis]), x.shape[axis])
    return f.put_along_axis(x, indices, s.operand(shape, x.dtype), axis, s.choice([None, None, "add", "max", "min"]))


@agrees_with_numpy(23)
def test_gathers(s):
    y = gathered(s, s.operand(s.shape(s.randint(1, 3), least=1, room=2000), s.dtype(DTYPES)))
    y = f.maximum(y, s.operand(s.broadcastable(y.shape), y.dtype)) if s.chance(0.3) else y
    return y.max(s.some(range(y.rank))) if s.chance(0.3) else y


@agrees_with_numpy(12)
def test_weighted_sums_of_gathered_rows(s):
    table = s.operand((s.dim(1, 40), s.dim(2, 140)), F32)
    rows = table.take(indices_into(s, (s.dim(0, 9), s.dim(1, 21)), table.shape[0]), 0)
    order, own = s.shuffled(range(3)), s.shuffled({summed := s.randint(1, 2), *s.some(range(4))})
    weights = s.operand(tuple((*rows.shape, 1)[label] for label in own), F32)
    result = s.shuffled({0, 1, 2, *own} - {summed})
    return emit(Einsum(tuple(order), tuple(own), tuple(result)), rows.transpose(order), weights)


@agrees_with_numpy(17)
def test_scatters(s):
    x = s.operand(s.shape(s.randint(1, 3), least=1, room=2000), s.dtype(DTYPES))
    return [scattered(s, x), *[x] * s.chance(0.3)]


@agrees_with_numpy(13)
def test_an_index_out_of_range_is_refused(s):
    shape = s.shape(s.randint(1, 3), least=1, room=500)
    axis = s.randrange(len(shape))
    x = s.tensor(with_dim(shape, axis, 0) if s.chance(0.15) else shape, s.dtype(NUMBERS))
    length = s.largest(x.shape[axis])

    def one_bad(rng, shape, _):
        indices = np.zeros(shape, I64)
        indices.flat[rng.integers(indices.size)] = rng.choice([length, -length - 1, 2**32, 2**63 - 1, -(2**63)])
        return indices

    indices = s.input(with_dim(s.broadcastable(x.shape), axis, s.dim(1, 33)), I64, one_bad)
    if s.chance(0.5):
        return x.take_along_axis(indices, axis)
    return f.put_along_axis(x, indices, s.tensor((), x.dtype), axis, s.choice([None, "add"]))


@agrees_with_numpy(12)
def test_outputs_that_no_kernel_computes(s):
    shape, dtype = s.shape(), s.dtype()
    x = s.tensor(shape, dtype)
    y = f.maximum(x, s.weights(s.broadcastable(shape), dtype))
    candidates = [x, y, y, viewed(s, y), s.weights(shape, dtype), f.full(shape, 1, dtype), f.arange(s.dim())]
    return s.choices([*candidates, from_sizes([s.dim(), 3, s.dim() * 2]), viewed(s, f.arange(s.dim()))], k=4)


@agrees_with_numpy(12)
def test_sizes_that_data_decide(s):
    x = s.tensor(s.shape(s.randint(1, 3), room=200), s.dtype(NUMBERS))
    if s.chance(0.3):
        return nonzero(x)
    count = f.measure(s.input((), I64, lambda rng, *_: rng.integers(-3, 20)), signed=s.chance(0.5))
    axis = s.randrange(x.rank)
    y = s.choice([lambda: x.slice(axis, count), lambda: x.slice(axis, 0, count), lambda: f.pad(x, axis, 1, count)])()
    return s.sample([y, y + y, y.sum(axis), f.concatenate([y + 1, x, y], axis), f.arange(count * count), x + 1], 3)
