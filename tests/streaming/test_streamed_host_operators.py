"""The user's code sees the frames of the clip in a stream, and nothing else."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from stream_harness import assert_close, joined, noise

import rillet
from rillet import extend


@dataclass(frozen=True)
class Recorded(extend.Op):
    seen: list = field(repr=False)

    def facts(self, inputs):
        return [inputs[0]]

    def eval(self, inputs):
        assert inputs[0].size
        self.seen.extend(inputs[0].ravel().tolist())
        return [np.log(inputs[0])]

    def axes(self, inputs):
        return [[[extend.Reads(0, axis)] for axis in range(len(inputs[0].shape))]]


def banded(host, x):
    age = np.arange(x.shape[0], like=x)[:, None] - np.arange(x.shape[0], like=x)
    return np.where(abs(age) < 2, host(x[:, :1] * x[:, 1]), 0) @ x


def recurrent(host, x):
    def step(state, frame):
        state = state / 2 + host(frame + state * state)
        return state, state

    return rillet.scan(step, np.zeros(2, np.float32), x[2:] * x[:-2])[1]


NETWORKS = {
    "plain": lambda host, x: host(x),
    "after a delay": lambda host, x: host(x[3:] * x[:-3]),
    "before a delay": lambda host, x: (y := np.pad(host(x), [(0, 3), (0, 0)]))[3:] + y[:-3],
    "after padding": lambda host, x: host(np.pad(x, [(3, 2), (0, 0)], constant_values=2)),
    "after reflection": lambda host, x: host(np.pad(x, [(3, 2), (0, 0)], "reflect")),
    "after a cut": lambda host, x: host(x[2:]),
    "merged": lambda host, x: host((x[1:] * x[:-1]).T.reshape(-1)).reshape(2, -1).T,
    "on one frame": lambda host, x: x * host(x[3]),
    "on pairs": banded,
    "in a scan": recurrent,
}


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", NETWORKS)
def test_only_the_clip_is_seen(name, size):
    seen = []

    @rillet.op("acme::Log", facts=lambda x: x)
    def opaque(x):
        return Recorded(seen).eval([x])[0]

    is_framewise = name not in ("on one frame", "in a scan")
    host = (lambda x: extend.apply(Recorded(seen), x)) if is_framewise else opaque
    model = rillet.trace(lambda x: {"y": NETWORKS[name](host, x)}, {"x": "T,2"})
    whole, stream = model.compile(), model.pulse("T", size).compile().stream()
    for length in (5, 11):
        clip = 1 + abs(noise(length, 2))
        seen.clear()
        wanted, real = whole.run({"x": clip}), np.array(seen)
        seen.clear()
        stream.reset()
        pieces = [stream.push({"x": part}) for part in np.split(clip, [1, 3])]
        assert_close(joined([*pieces, stream.flush()], 0), wanted)
        assert np.isclose(np.array(seen)[:, None], real).any(1).all()
        if name in ("plain", "after a delay", "before a delay", "in a scan"):
            np.testing.assert_allclose(seen, real, rtol=1e-5)
