"""Random networks of every kind of node, and loops and branches around them, against NumPy.

These find what single kernels cannot: faults of fusion, layout, placement and the memory plan.
"""

import functools

import numpy as np
from sketches import F16, agrees_with_numpy
from test_movement import gathered, joined, padded, scattered, viewed

from rillet.graph import dims
from rillet.graph.facts import BOOL, F32, F64, I32, I64
from rillet.ops import constant
from rillet.ops import functions as f
from rillet.ops.bodies import branch, cumulative_sum, scan, while_loop
from rillet.ops.layers.pointwise import clip

DTYPES = [F32, F64, I32, I64]


def bounded(x):
    """Small enough that further sums and products stay exact."""
    return clip(x, -30, 30)


def partner(s, x, wires):
    """Something that broadcasts with `x`, by preference from earlier in the graph."""
    fitting = [
        wire
        for wire in wires
        if wire.rank == x.rank and all(a == b or a == 1 or b == 1 for a, b in zip(wire.shape, x.shape, strict=True))
    ]
    fitting = [wire for wire in fitting if s.largest(dims.product(map(dims.maximum, wire.shape, x.shape))) < 20_000]
    return s.choice(fitting) if fitting and s.chance(0.75) else s.operand(s.broadcastable(x.shape), x.dtype)


def combined(s, x, wires):
    y = partner(s, x, wires).astype(x.dtype)
    return s.choice([lambda: x + y, lambda: y - x, lambda: bounded(x * y), lambda: f.maximum(x, y), lambda: -x])()


def selected(s, x, wires):
    """It jumps, so it is only for graphs that are exact."""
    y = partner(s, x, wires).astype(x.dtype)
    return f.where(x < y, x, y + 1).astype(s.choice([*DTYPES, F16, np.int8])).astype(s.choice(DTYPES))


def smoothed(s, x, _):
    return s.choice([f.tanh, f.sin, lambda x: f.softmax(x, s.randrange(x.rank))])(x)


def reduced(s, x, _):
    y = x.reduce(s.choice(["add", "max", "min"]), s.some(range(x.rank)), keepdims=s.chance(0.8))
    return bounded(y)


def multiplied(s, x, wires):
    if x.rank > 1 and s.chance(0.25) and s.largest(x.size * x.shape[-2]) < 50_000:
        return bounded(f.matmul(x, x.moveaxis(-1, -2)))
    columns = x.shape[-1] if s.chance(0.5) and s.largest(x.shape[-1]) < 100 else s.size(1, 19)
    return bounded(f.matmul(x, s.operand((x.shape[-1], columns), x.dtype)))


def convolved(s, x, _):
    if x.rank not in (3, 4) or not isinstance(x.shape[1], int) or not 0 < x.shape[1] < 70:
        return x
    groups = s.choice([1, x.shape[1]])
    weights = s.weights((s.choice([x.shape[1], groups * 2]), x.shape[1] // groups, *[3] * (x.rank - 2)), x.dtype)
    return bounded(f.convolve(x, weights, pads=[(1, 1)] * (x.rank - 2), groups=groups))


def ignoring_others(step):
    return lambda s, x, _: step(s, x)


STEPS = [
    *[combined] * 6,
    *[reduced] * 3,
    *[multiplied, convolved] * 2,
    *map(ignoring_others, [viewed, viewed, viewed, joined, padded, gathered, scattered]),
    lambda s, x, wires: f.concatenate([x, s.choice([w for w in wires if w.fact == x.fact])], s.randrange(x.rank)),
    lambda s, x, _: bounded(cumulative_sum(x, s.randrange(x.rank), reverse=s.chance(0.3))),
]


def grow(s, wires, count, steps):
    wires = list(wires)
    for _ in range(count):
        x = wires[-1] if s.chance(0.6) else s.choice(wires)
        y = s.choice(steps)(s, x, wires) if x.rank else x[None]
        wires += [y] if s.largest(y.size) < 20_000 else []
    return wires


@agrees_with_numpy(27)
def test_networks(s):
    dtype, extra = (F64, smoothed) if s.chance(0.3) else (s.dtype(DTYPES), selected)
    x = bounded(s.tensor(s.shape(s.randint(1, 4), least=int(s.chance(0.9)), room=1000), dtype))
    wires = grow(s, [x], s.randint(4, 12), [*STEPS, extra, extra])
    return [wires[-1], *s.sample(wires, min(len(wires), s.randint(0, 3)))]


@agrees_with_numpy(27)
def test_fused_reductions(s):
    """Pointwise nodes and reductions in any mixture, which fusion turns into kernels of several passes."""
    dtype, extra = (F64, smoothed) if s.chance(0.5) else (s.dtype(DTYPES), selected)
    x = s.tensor(s.shape(s.randint(1, 3), room=1000), dtype)
    axes = s.some(range(x.rank))

    def reduced_alike(s, x, _):
        return bounded(x.reduce(s.choice(["add", "max"]), axes if s.chance(0.8) else s.randrange(x.rank), True))

    wires = grow(s, [x], s.randint(3, 9), [combined, combined, combined, reduced_alike, reduced_alike, extra])
    return [wires[-1], *s.sample(wires, s.randint(0, 2))]


class Inside:
    """A sketch for the body of a loop or a branch, whose tensors are constants or come from outside."""

    def __init__(self, s, shape, dtype):
        self._s, self._outer = s, [s.tensor(shape, dtype), s.operand(s.broadcastable(shape), dtype)]
        length = shape[-1]
        self._square = s.operand((length, length), dtype)

    def update(self, wires):
        """A tensor of the shape of each of `wires`: one of them, a view, or something computed."""
        s, x = self._s, self._s.choice(wires)
        axis, other = s.randrange(x.rank), s.choice([*wires, *self._outer])
        choices = [
            lambda: x,
            lambda: other.broadcast_to(x.shape),
            lambda: f.full(x.shape, 2, x.dtype),
            lambda: x.slice(axis, step=-1),
            lambda: bounded(x + other),
            lambda: bounded(self.update(wires) - self.update(wires)),
            lambda: bounded(f.matmul(self.update(wires), self._square) + other),
            lambda: bounded(x - x.max(axis, keepdims=True)),
            lambda: f.concatenate([x, self.update(wires)], axis).narrow(axis, x.shape[axis] // 2, x.shape[axis]),
            lambda: bounded(cumulative_sum(x, axis)),
            lambda: branch(x.sum() > 0, lambda: [self.update(wires)], lambda: [x])[0],
        ]
        return s.choice(choices)()


def state_of(s):
    shape, dtype = s.shape(s.randint(1, 2), least=int(s.chance(0.9)), room=200), s.dtype(DTYPES)
    return shape, dtype, Inside(s, shape, dtype)


def afterwards(s, outputs):
    return [
        s.choice([lambda x: x, lambda x: x + 1, lambda x: viewed(s, x), lambda x: joined(s, x)])(x) for x in outputs
    ]


@agrees_with_numpy(13)
def test_scans(s):
    (shape, dtype, inside), length = state_of(s), s.dim(0, 7)

    def step(carried, items):
        updated = [inside.update(carried + items) for _ in carried]
        return updated, [s.choice([*updated, inside.update(carried + items)]) for _ in range(s.randint(1, 2))]

    initial = [s.operand(shape, dtype) for _ in range(s.randint(0, 2))]
    sequences = [s.operand((length, *shape), dtype) for _ in range(s.randint(not initial, 2))]
    final, stacked = scan(step, initial, sequences, length=length, reverse=s.chance(0.3))
    return afterwards(s, s.sample(final + stacked, s.randint(1, len(final + stacked))))


@agrees_with_numpy(12)
def test_scans_with_pointwise_steps(s):
    shape, dtype, length = s.shape(s.randint(0, 2), room=150), s.dtype(DTYPES), s.dim(0, 20)
    outer = s.operand([s.choice([1, size]) for size in shape], dtype)

    def step(carried, items):
        wires = carried + items
        for _ in range(s.randint(1, 3)):
            a, b = s.choice(carried), s.choice([*wires, outer])
            wires.append(s.choice([bounded(a + b), f.maximum(a - 1, b), f.where(a < b, outer, wires[-1] + 0 * a)]))
        return [s.choice([wires[-1], *wires]) for _ in carried], [wires[-1], s.choice(wires)]

    initial = [s.operand(shape, dtype) for _ in range(s.randint(1, 3))]
    sequences = [s.operand((length, *shape), dtype) for _ in range(s.randint(0, 2))]
    final, stacked = scan(step, initial, sequences, length=length, reverse=s.chance(0.3))
    return [*s.sample(final, s.randint(0, len(final))), *afterwards(s, stacked)]


@agrees_with_numpy(12)
def test_scans_that_run_side_by_side(s):
    """Each reads the input or earlier scans, through layers that do or do not keep to one step."""
    length, batch = s.dim(0, 19) if s.chance(0.4) else s.dim(8, 19), s.dim(1, 2)
    layers, finals = [s.input((length, batch, s.size(1, 5)), F32)], []

    def layer(x):
        return bounded(f.matmul(x, s.weights((x.shape[-1], s.size(1, 5)), F32)))

    between = [
        *[lambda x: x, layer, layer, lambda x: layer(layer(x))] * 2,
        lambda x: f.concatenate([x, s.choice(layers)], 2),
        lambda x: x - x.max(s.choice([0, 2]), keepdims=True),
        lambda x: f.pad(x, 0, 0, 1).narrow(0, 1, length),
        lambda x: x.slice(0, step=-1),
        lambda x: x + finals[-1][:, :1] if finals else x,
    ]
    for _ in range(s.randint(2, 4)):
        x = s.choice(between)(layers[-1] if s.chance(0.7) else s.choice(layers))
        square = s.weights((x.shape[-1],) * 2, F32)

        def step(carried, items, square=square):
            return [[bounded(f.matmul(carried[0], square) + items[0])]] * 2

        (final,), stacked = scan(step, [s.operand(x.shape[1:], F32)], [x], reverse=s.chance(0.15))
        layers, finals = layers + stacked, [*finals, final]
    return [layers[-1], *s.sample(layers[1:-1] + finals, 2)]


@agrees_with_numpy(6)
def test_skip_connections(s):
    """They are combined as they come or all at the end, and some are outputs too."""
    width, is_eager = s.size(1, 20), s.chance(0.5)
    x, skips = s.input((s.dim(1, 9), width), F32), []

    def layer(x):
        return bounded(f.matmul(x, s.weights((width, width), F32)))

    def combined(a, b):
        return s.choice([a + b, b - a, a * b])

    for _ in range(s.randint(3, 5)):
        hidden = layer(x)
        x, skip = x + layer(hidden), s.choice([hidden, layer(hidden), hidden - hidden.max(1, keepdims=True)])
        skips.append(combined(skips[-1], skip) if is_eager and skips else skip)
    return [layer(skips[-1] if is_eager else functools.reduce(combined, skips)), s.choice(skips)]


@agrees_with_numpy(12)
def test_loops_whose_tensors_change_size(s):
    shape, dtype = s.shape(s.randint(1, 3), least=1, room=60), s.dtype(DTYPES)
    axis, trips = s.randrange(len(shape)), s.input((), I64, lambda rng, *_: rng.integers(0, 12))
    rows = s.operand(shape, dtype)

    def some(x, done):
        return x.narrow(axis, 0, f.measure(f.minimum(done % 3, f.shape_of(x)[axis]), signed=False))

    changes = [
        lambda x, other, done: f.concatenate([x, bounded(rows + x.sum(axis, keepdims=True))], axis),
        lambda x, other, done: f.concatenate([f.concatenate([x, rows], axis), some(other, done) + 1], axis),
        lambda x, other, done: f.concatenate([some(x, done), rows], axis),
        lambda x, other, done: f.concatenate([rows, x], axis).slice(axis, step=-1),
        lambda x, other, done: branch(done % 2 > 0, lambda: [f.concatenate([x, rows], axis)], lambda: [x])[0],
        lambda x, other, done: other,
    ]
    first, second = s.choice(changes), s.choice(changes)

    def step(carried):
        _, done, a, b = carried
        return [done + 1 < trips, done + 1, first(a, b, done), second(b, a, done)]

    initial = [rows.narrow(axis, 0, s.choice([0, 1, shape[axis]])) for _ in range(2)]
    return [s.choice([x, x + 1]) for x in while_loop(step, [trips > 0, constant(0, I64), *initial])[2:]]


@agrees_with_numpy(12)
def test_loops(s):
    (shape, dtype, inside), grows = state_of(s), s.chance(0.2)
    trips = s.input((), I64, lambda rng, *_: rng.integers(0, 5))

    def step(carried):
        _, done, log, *state = carried
        log = f.concatenate([log, done[None]], 0) if grows else log + done
        return [done + 1 < trips, done + 1, log, *(inside.update(state) for _ in state)]

    state = [s.operand(shape, dtype) for _ in range(s.randint(1, 3))]
    _, done, *results = while_loop(step, [trips > 0, constant(0, I64), constant([7], I64), *state])
    return [done, *afterwards(s, results)]


@agrees_with_numpy(6)
def test_loops_that_run_in_bands(s):
    """Every band reads all of the carried value, so none may write the next one over it."""
    x = s.input((s.size(40, 67), s.size(4, 9)), F32)
    weights = s.input(x.shape, F32)

    def step(carried):
        _, done, x = carried
        return [done < 1, done + 1, bounded(f.matmul(f.matmul(x, x.transpose((1, 0))), weights))]

    return while_loop(step, [constant(True, BOOL), constant(0, I64), x])[2:]


@agrees_with_numpy(12)
def test_branches(s):
    shape, dtype, inside = state_of(s)
    wires, differs = [s.tensor(shape, dtype) for _ in range(2)], s.chance(0.2)
    count = s.input((), I64, lambda rng, *_: rng.integers(0, 9))

    def then():
        x = inside.update(wires)
        sized_by_data = (x + 1).slice(0, 0, f.measure(count, signed=False)).sum(0, keepdims=True) + x
        return [s.choice([x, sized_by_data]), inside.update(wires)]

    def otherwise():
        return [inside.update(wires), f.pad(wires[0], 0, 1, 0) if differs else inside.update(wires)]

    return afterwards(s, branch(s.input((), BOOL), then, otherwise))
