"""What each core operator means, and `Wire`, the NumPy-like way to add nodes."""

from rillet.ops.assembly import Concat, Delay, Gather, Pad, Scatter
from rillet.ops.bodies import branch, scan, while_loop
from rillet.ops.control import If, Loop, Scan
from rillet.ops.elementwise import Elementwise, MiniOp
from rillet.ops.functions import (
    arange,
    ceil,
    concatenate,
    contract,
    convolve,
    cos,
    erf,
    exp,
    floor,
    fmod,
    full,
    log,
    matmul,
    maximum,
    measure,
    minimum,
    pad,
    put_along_axis,
    rint,
    shape_of,
    sigmoid,
    sin,
    softmax,
    sqrt,
    stack,
    tanh,
    where,
)
from rillet.ops.ordering import Argsort
from rillet.ops.reductions import (
    Combiner,
    Contraction,
    Einsum,
    Fourier,
    MixedEinsum,
    Reduce,
    Reduction,
    Softmax,
    identity_of,
    working_dtype,
)
from rillet.ops.sources import Constant, Entropy, Iota, Measure, Sizes
from rillet.ops.views import (
    Broadcast,
    Reshape,
    Slice,
    Transpose,
    ViewOp,
    Window,
    broadcast_shape,
    known,
    reshape_groups,
    with_dim,
)
from rillet.ops.wire import Wire, constant, emit, emit_all, from_sizes, placeholder, pointwise

__all__ = [
    "Argsort", "Broadcast", "Combiner", "Concat", "Constant", "Contraction", "Delay", "Einsum", "Elementwise",
    "Entropy", "Fourier", "Gather", "If", "Iota", "Loop", "Measure", "MiniOp", "MixedEinsum", "Pad", "Reduce",
    "Reduction", "Reshape", "Scan", "Scatter", "Sizes", "Slice", "Softmax", "Transpose", "ViewOp", "Window", "Wire",
    "arange", "branch", "broadcast_shape", "ceil", "concatenate", "constant", "contract", "convolve", "cos", "emit",
    "emit_all", "erf", "exp", "floor", "fmod", "from_sizes", "full", "identity_of", "known", "log", "matmul", "maximum",
    "measure", "minimum", "pad", "placeholder", "pointwise", "put_along_axis", "reshape_groups", "rint", "scan",
    "shape_of", "sigmoid", "sin", "softmax", "sqrt", "stack", "tanh", "where", "while_loop", "with_dim",
    "working_dtype",
]  # fmt: skip
