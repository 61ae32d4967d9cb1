"""`rillet demo`."""

import time

import numpy as np

from rillet.cli import options, terminal, timing
from rillet.graph import Array, CompileError
from rillet.model import load

_FRAMES = 200
_SECONDS = 0.3
_TOLERANCE = 1e-5
"""Of the largest output."""


def demo() -> None:
    """Compile a small audio network, check it against NumPy, stream it, and time each. Downloads nothing."""
    from rillet.cli.demo_network import BANDS, denoiser  # for start-up time: it imports onnx

    network = denoiser()
    started = time.perf_counter()
    model = load(network)
    program = options.compile_model(model)
    terminal.say(f"A causal denoiser with random weights (dilated convolutions, then a GRU): {model}")
    terminal.say(f"Compiled for any T in {terminal.duration(time.perf_counter() - started)}.")

    feeds = {"noisy": np.random.default_rng(0).standard_normal((1, _FRAMES, BANDS), np.float32)}
    expected = model.recipe.evaluate(feeds)["clean"]
    error = _checked_error(program.run(feeds)["clean"], expected)
    terminal.say(f"On {_FRAMES} frames it matches NumPy, to {error:.1e} of the largest output.")

    pulsed = model.pulse("T")
    stream = options.compile_model(pulsed).stream()
    frames = [{"noisy": frame} for frame in np.split(feeds["noisy"], _FRAMES, axis=1)]
    pieces = [*map(stream.push, frames), stream.flush()]
    error = _checked_error(np.concatenate([piece["clean"] for piece in pieces], axis=1), expected)
    stream.reset()
    out = stream.step(frames[0])
    step = terminal.duration(timing.measure(lambda: stream.step(frames[0], out), _SECONDS).p50)
    terminal.say(f"Streamed a frame at a time it matches too, to {error:.1e}.")
    terminal.say(f"A step takes {step}, and the delay is {pulsed.delays['clean']} frames.")
    terminal.say()

    in_numpy = timing.measure(lambda: model.recipe.evaluate(feeds), _SECONDS).p50
    native = timing.measure(lambda: program.run(feeds), _SECONDS).p50
    times = {"NumPy, node by node": in_numpy, "compiled": native}
    rows = ((name, terminal.duration(seconds), f"{in_numpy / seconds:.0f}x") for name, seconds in times.items())
    terminal.table(("whole clip", "median time", "speed"), rows)


def _checked_error(actual: Array, expected: Array) -> float:
    error = (
        float(np.abs(actual - expected).max() / np.abs(expected).max()) if actual.shape == expected.shape else np.inf
    )
    if not error <= _TOLERANCE:  # true of NaN too
        raise CompileError(
            f"the compiled code differs from NumPy by {error:.1e} of the largest output, where {_TOLERANCE:.0e} is "
            "allowed. This is a fault in rillet: report it with the name of your processor."
        )
    return error
