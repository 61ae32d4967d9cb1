"""Each kind of kernel that computes, against NumPy."""

import numpy as np
from sketches import DTYPES, FLOATS, NUMBERS, agrees_with_numpy, awkward_numbers, small_numbers

from rillet.graph import dims
from rillet.graph.facts import BOOL, F32, F64, I32, I64, is_float
from rillet.ops import Argsort, Fourier, emit, pointwise
from rillet.ops import elementwise as mini
from rillet.ops import functions as f
from rillet.ops.layers.indexing import arg_extreme
from rillet.ops.layers.windowed import Sliding, average_pool, convolve_transposed, pool

UNARY = [mini.NEG, mini.ABS, mini.FLOOR, mini.CEIL, mini.ROUND, mini.NOT]
BINARY = [
    mini.ADD, mini.SUB, mini.MUL, mini.DIV, mini.MOD, mini.FMOD, mini.MAX, mini.MIN, mini.AND, mini.OR, mini.XOR,
    mini.SHIFT_LEFT, mini.SHIFT_RIGHT, mini.EQUAL, mini.LESS, mini.LESS_EQUAL,
]  # fmt: skip
SUMMABLE = [F32, F32, F64, I32, I64, *NUMBERS]


def accepting(functions, dtype):
    kind = "f" if is_float(dtype) else dtype.kind
    # Dividing by a zero shows its sign, and which zero is the larger of two is not defined.
    return [function for function in functions if kind in function.kinds and (function, kind) != (mini.DIV, "f")]


@agrees_with_numpy(33)
def test_pointwise_chains(s):
    shape = s.shape()
    chain = [s.tensor(shape, s.dtype(), awkward_numbers)]

    def other(dtype):
        earlier = [wire for wire in chain if wire.dtype == dtype]
        if earlier and s.chance(0.3):
            return s.choice(earlier)
        return s.operand(s.choice([(), shape, s.broadcastable(shape)]), dtype, awkward_numbers)

    for _ in range(s.randint(1, 6)):
        x, kind = chain[-1], s.random()
        if kind < 0.2:
            chain.append(x.astype(s.dtype()))
        elif kind < 0.3:
            chain.append(f.where(other(BOOL), x, other(x.dtype)))
        elif kind < 0.45:
            chain.append(pointwise(s.choice(accepting(UNARY, x.dtype)), x))
        else:
            chain.append(pointwise(s.choice(accepting(BINARY, x.dtype)), *s.shuffled([x, other(x.dtype)])))
    return [chain[-1], *s.sample(chain, s.randint(0, 2))]


@agrees_with_numpy(12)
def test_math_functions_in_kernels(s):
    shape, dtype = s.shape(), s.dtype(FLOATS)
    x = s.tensor(shape, dtype, lambda rng, shape, _: rng.normal(0, 2, shape))
    functions = [f.exp, f.log, f.tanh, f.sigmoid, f.erf, f.sin, f.cos, f.sqrt, lambda x: abs(x) ** x, lambda x: 1 / x]
    return [function(x) for function in s.sample(functions, 2)]


def with_tail(s, y):
    """What commonly follows a contraction, and is fused into it."""
    outputs = [y] if s.chance(0.15) else []
    for _ in range(s.choice([0, 0, 1, 2, 3])):
        y = s.choice([f.maximum, f.minimum, lambda a, b: a + b])(y, s.operand(s.broadcastable(y.shape), y.dtype))
    if y.dtype in (F32, F64) and s.chance(0.15):
        y = f.tanh(y * 0.125)
    elif s.chance(0.1):
        y = y.astype(s.dtype(NUMBERS))
    return [*outputs, y.transpose(s.shuffled(range(y.rank))) if s.chance(0.25) else y]


@agrees_with_numpy(30)
def test_matrix_products(s):
    dtype, batch = s.dtype(SUMMABLE), s.shape(s.choice([0, 0, 1, 2]), room=6)
    rows, depth, columns = 1 if s.chance(0.2) else s.dim(), s.dim(), s.dim()
    a = (s.tensor if s.chance(0.8) else s.weights)((*batch, rows, depth), dtype)
    b = s.operand((*s.choice([(), batch, s.broadcastable(batch)]), s.respelled(depth), columns), dtype)
    return with_tail(s, f.matmul(a, b))


@agrees_with_numpy(6)
def test_matrix_products_larger_than_the_cache(s):
    dtype, rows, depth, columns = s.dtype([F32, F64]), s.dim(140, 300), s.randint(300, 500), s.dim(200, 400)
    return with_tail(s, f.matmul(s.input((rows, depth), dtype), s.operand((depth, columns), dtype)))


@agrees_with_numpy(27)
def test_einsums(s):
    dtype, sizes = s.dtype(SUMMABLE), s.shape(s.randint(1, 5), room=30_000)
    places = [s.choice(["ab", "ab", "ar", "br", "ar", "br", "abr"]) for _ in sizes]
    a, b, result = (s.shuffled([i for i, place in enumerate(places) if side in place]) for side in "abr")
    x, y = s.shuffled([s.tensor, s.operand])
    return with_tail(s, f.contract(x([sizes[i] for i in a], dtype), a, y([sizes[i] for i in b], dtype), b, result))


def slidings_and_lengths(s):
    rank = s.choice([1, 1, 2, 2, 3])
    slidings = []
    for _ in range(rank):
        size, dilation = s.choice([1, 2, 3, 3, 3, 5, 7, 11][: 10 - 2 * rank]), s.choice([1, 1, 1, 2, 3])
        before, after = (s.randrange(size) if s.chance(0.6) else 0 for _ in range(2))
        slidings.append(Sliding(size, s.choice([1, 1, 1, 2, 2, 3, 5]), dilation, before, after))
    return slidings, [s.dim(sliding.span, sliding.span + [70, 20, 6][rank - 1]) for sliding in slidings]


def channels_and_filters(s):
    """The groups, and the channels and filters of each."""
    return s.choice(
        [
            (1, s.size(1, 17), s.size(1, 67)),
            (s.size(2, 33), 1, s.choice([1, 1, 2])),
            (s.size(2, 4), s.size(1, 5), s.size(1, 19)),
        ]
    )


def image(s, channels, lengths, dtype, fill=small_numbers):
    if s.chance(0.4):  # channels last, as a convolution leaves them
        return s.tensor((s.dim(0, 3), *lengths, channels), dtype, fill).moveaxis(-1, 1)
    return s.tensor((s.dim(0, 3), channels, *lengths), dtype, fill)


@agrees_with_numpy(30)
def test_convolutions(s):
    dtype, (slidings, lengths) = s.dtype([F32, F32, *FLOATS, I32]), slidings_and_lengths(s)
    groups, channels, filters = channels_and_filters(s)
    make = s.weights if s.chance(0.75) else s.tensor
    y = f.convolve(
        image(s, groups * channels, lengths, dtype),
        make((groups * filters, channels, *(sliding.size for sliding in slidings)), dtype),
        pads=[(sliding.before, sliding.after) for sliding in slidings],
        strides=[sliding.stride for sliding in slidings],
        dilations=[sliding.dilation for sliding in slidings],
        groups=groups,
    )
    return with_tail(s, y)


@agrees_with_numpy(5)
def test_tiles_that_run_along_long_lines_and_across_short_ones(s):
    height, width = s.symbol([3, 5, 2]), s.symbol([s.randint(40, 70), s.randint(1, 7), s.randint(14, 26)])
    weights = s.weights((s.choice([16, 40]), 3, 3, 3), F32)
    y = f.convolve(image(s, 3, [height, width], F32), weights, pads=[(1, 1)] * 2, strides=[1, s.randint(1, 2)])
    return with_tail(s, y)


@agrees_with_numpy(5)
def test_pixel_shuffles(s):
    factor, channels = s.randint(2, 4), s.size(16, 47)
    return s.input((s.dim(1, 3), s.dim(1, 33), factor, factor, channels), F32).transpose([4, 0, 2, 1, 3])


@agrees_with_numpy(10)
def test_transposed_convolutions(s):
    slidings = [
        Sliding(s.randint(1, 4), s.randint(1, 3), s.choice([1, 1, 2]), s.randint(0, 1), s.randint(-1, 1))
        for _ in range(s.choice([1, 1, 2]))
    ]
    groups, channels, filters = channels_and_filters(s)
    x = image(s, groups * channels, [s.dim(3, 19) for _ in slidings], F32)
    weights = s.operand((groups * channels, filters, *(sliding.size for sliding in slidings)), F32)
    bias = s.weights((groups * filters,), F32) if s.chance(0.5) else None
    return convolve_transposed(x, weights, bias, slidings, groups=groups)


@agrees_with_numpy(13)
def test_pools(s):
    slidings, lengths = slidings_and_lengths(s)
    if s.chance(0.5):
        return pool(image(s, s.dim(1, 33), lengths, s.dtype(NUMBERS), awkward_numbers), "max", slidings)
    counted = [s.choice([(0, 0), (sliding.before, sliding.after)]) for sliding in slidings]
    return average_pool(image(s, s.dim(1, 33), lengths, s.dtype([F32, F64])), slidings, counted)


def signs(rng, shape, dtype):
    """Factors whose product is exact and finite."""
    return rng.choice([1, 1, 3] if dtype.kind in "ub" else [1, 1, -1], shape)


@agrees_with_numpy(33)
def test_reductions(s):
    combiner, shape = s.choice(["add", "add", "max", "min", "mul"]), s.shape(s.randint(1, 4))
    x = s.tensor(shape, s.dtype(DTYPES), signs if combiner == "mul" else s.choice([small_numbers, awkward_numbers]))
    if combiner != "mul" and s.chance(0.3):
        x = f.maximum(x, s.operand(s.broadcastable(shape), x.dtype))
    y = x.reduce(combiner, s.some(range(x.rank)), keepdims=s.chance(0.5))
    return f.minimum(y, s.operand(s.broadcastable(y.shape), y.dtype)) if s.chance(0.3) else y


@agrees_with_numpy(13)
def test_arg_reductions(s):
    x = s.tensor(s.shape(s.randint(1, 3), least=1), s.dtype(NUMBERS), awkward_numbers)
    return arg_extreme(x, s.choice(["max", "min"]), s.randrange(x.rank), last=s.chance(0.5))


@agrees_with_numpy(13)
def test_softmax(s):
    def logits(rng, shape, _):
        return np.where(rng.random(shape) < 0.1, -np.inf, rng.normal(0, 5, shape) + rng.choice([0, 200]))

    x = s.tensor(s.shape(s.randint(1, 4)), s.dtype(FLOATS), logits)
    x = x + s.operand(s.broadcastable(x.shape), x.dtype) if s.chance(0.4) else x
    return f.softmax(x, s.randrange(x.rank))


@agrees_with_numpy(13)
def test_norms(s):
    x = s.tensor(s.shape(s.randint(1, 4)), s.dtype([F32, F64]))
    axes = s.some(range(x.rank))
    mean = x.mean(axes, keepdims=True)
    centred = x - mean if s.chance(0.7) else x
    spread = f.sqrt((centred * centred).mean(axes, keepdims=True) + 0.01)
    y = centred / spread * s.operand(s.broadcastable(x.shape), x.dtype) + s.operand(s.broadcastable(x.shape), x.dtype)
    return [y, *s.sample([mean, spread, centred], s.choice([0, 0, 1, 2]))]


@agrees_with_numpy(10)
def test_fourier_transforms(s):
    length = s.choice([1, 2, 7, 16, 33, 37, 64, 74, 100, 257, 320, 400, 512, 514, 2048, 37 * 41])
    x = s.tensor((*s.shape(s.randint(0, 2), room=12), length, s.randint(1, 2)), s.dtype(FLOATS))
    return emit(Fourier(s.choice([length, length // 2 + 1, s.randint(1, length)]), s.chance(0.3)), x)


def with_many_ties(numbers, shape, dtype):
    x = numbers.integers(-(spread := numbers.choice([2, 50, 5000])), spread, shape).astype(dtype)
    odd = [np.nan, -np.nan, np.inf, -np.inf, -0.0] if dtype in FLOATS else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = np.where(numbers.random(shape) < numbers.choice([0, 0.02, 0.9]), numbers.choice(np.array(odd, dtype), shape), x)
    return np.sort(x) if numbers.random() < 0.2 else x


@agrees_with_numpy(13)
def test_sorts(s):
    lengths = [s.choice([1, 3, 16, 33, 97, 200, 700, 2500]) for _ in s.runs]
    length = s.symbol(lengths) if s.chance(0.5) else lengths[0]
    count = s.choice([length, length // 2, length // 9, dims.minimum(length, s.choice([1, 3, 20]))])
    x = s.tensor((*s.shape(s.randint(0, 2), room=20), length), s.choice([F32, F32, F64, I32, I64]), with_many_ties)
    return emit(Argsort(count, s.chance(0.5)), x)


@agrees_with_numpy(17)
def test_chains_that_run_in_bands(s):
    """Attention without its softmax, so that it is exact, or a depthwise and a pointwise convolution."""
    batch, length, width = s.shape(s.randint(0, 2), room=8), s.dim(0, 67), s.size(1, 33)
    x = s.tensor((*batch, length, width), F32)
    if s.chance(0.5):
        keys = s.dim(1, 67)
        scores = f.matmul(x, s.tensor((*batch, width, keys), F32))
        x = f.matmul(scores - scores.max(-1, keepdims=True), s.tensor((*batch, keys, width), F32))
    else:
        taps = f.pad(x, -2, 2, s.randint(0, 1)).windows(-2, 3, s.choice([1, 2]))
        x = f.maximum((taps * s.weights((width, 3), F32)).sum(-1), 0)
    return with_tail(s, f.matmul(x, s.weights((width, s.size(1, 33)), F32)))


@agrees_with_numpy(12)
def test_pools_that_run_in_bands_with_their_layers(s):
    """Rows may be left over, and windows may overlap or leave gaps."""
    x = s.tensor((*s.shape(s.randint(0, 1), room=3), s.dim(9, 67), s.size(1, 9), s.size(1, 17)), F32)
    for _ in range(s.randint(1, 2)):
        x = f.maximum(f.matmul(x, s.weights((x.shape[-1], s.size(1, 17)), F32)), 0)
        size = s.randint(2, 3)
        x = x.windows(-3, size, size if s.chance(0.7) else s.randint(1, 3)).max(-1)
    return with_tail(s, x)


@agrees_with_numpy(12)
def test_rows_that_run_across_short_lines(s):
    """The stride makes the compiler expect the lines to be short."""
    lengths = [s.symbol([s.randint(1, 90) for _ in s.runs]) for _ in range(2)]
    x = s.input((s.dim(1, 3), *lengths, depth := s.randint(64, 80)), F32)[:, ::8, ::8]
    return with_tail(s, f.matmul(x, s.weights((depth, s.size(1)), F32)))


@agrees_with_numpy(12)
def test_fewer_rows_than_a_tile_holds(s):
    """The weights are too large to read once for each row."""
    lengths = [s.symbol([s.randint(0, 7) for _ in s.runs]) for _ in range(s.randint(1, 2))]
    x = s.input((2, *lengths, depth := s.randint(380, 390)), F32)[:1, ..., ::3]
    return with_tail(s, f.matmul(x, s.weights((x.shape[-1], depth + 10), F32)))
