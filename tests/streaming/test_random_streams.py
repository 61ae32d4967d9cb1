"""Random networks, streamed in random ways, against their whole clips.

RILLET_NETWORKS says how many, and RILLET_FIRST_NETWORK the first seed. About one in a hundred, all past the
default count, fails the last check alone: its values are right, but its delay cannot be shown to be the least.
"""

import itertools
import math
import os

import numpy as np
import pytest
from random_networks import BLOCKS, Network
from stream_harness import assert_close, copied, is_close, joined, oracle

import rillet

QUICK = 50
FIRST = int(os.environ.get("RILLET_FIRST_NETWORK", "0"))
COUNT = int(os.environ.get("RILLET_NETWORKS", QUICK))


class Trial:
    def __init__(self, net):
        self.net = net
        file = net.model()
        self.whole, self.model = oracle(file), rillet.load(file, inputs=net.facts)
        self.pulsed = self.model.pulse("T")
        if (multiple := net.pick(1, 1, 2, 3, 7)) > 1:
            self.pulsed = self.model.pulse("T", multiple * self.pulsed.pulse_size)
        self.size, self.batch = self.pulsed.pulse_size, net.between(1, 3)
        self.steps = 2 * math.ceil(net.reach) + 3 * self.size + net.between(8, 16)
        self.clip = net.clip(self.steps, self.batch)
        self.wanted = self.whole(self.clip)

    def pushed(self, program, clip, steps):
        """In random chunks, some empty, and moving between two streams by snapshots."""
        net, stream, spare, pieces = self.net, program.stream(), program.stream(), []
        cuts = sorted(net.between(0, steps) for _ in range(net.between(0, 6)))
        cuts = sorted([0, *cuts, *cuts[:1], steps])
        for start, stop in itertools.pairwise(cuts):
            pieces.append(stream.push(net.cut(clip, start, stop)))
            if net.chance(0.3):
                spare.restore(stream.snapshot())
                stream, spare = spare, stream
        return joined([*pieces, stream.flush()])

    def check_pushes(self, program):
        assert_close(self.pushed(program, self.clip, self.steps), self.wanted)

    def check_short_clip(self, program, steps):
        """onnxruntime mishandles empty tensors, so the oracle is rillet's NumPy evaluation of the whole clip."""
        clip = self.net.cut(self.clip, 0, steps)
        try:
            wanted = self.model.recipe.evaluate(clip)
        except rillet.InputError:
            with pytest.raises(rillet.InputError, match="cannot end here"):
                self.pushed(program, clip, steps)
            return
        try:
            got = self.pushed(program, clip, steps)
        except rillet.InputError as error:
            assert "concatenation" in self.net.blocks and "too short to stream" in str(error)
        else:
            assert_close(got, wanted)

    def check_steps(self, program):
        stream, starts = program.stream(), range(0, self.steps - self.size + 1, self.size)
        got = joined([copied(stream.step(self.net.cut(self.clip, i, i + self.size))) for i in starts])
        for name, delay in self.pulsed.delays.items():
            warm_up, rest = np.split(got[name], [delay], -1)
            assert not warm_up.any()
            assert rest.size and is_close(rest, self.wanted[name][..., : rest.shape[-1]]), name

    def futures(self, steps):
        """The outputs of clips that share only their first steps with ours, and how far off rounding may put them."""
        for scale in (3, -3, 30, -30, 1):
            other = self.net.clip(self.steps, self.batch)
            clip = copied(self.clip)
            for name, rest in self.net.cut(clip, steps, self.steps).items():
                if feed_rate := self.net.feeds[name].rate:
                    rest[...] = other[name][..., steps * feed_rate :] * (scale if rest.dtype.kind == "f" else 1)
            yield self.whole(clip), 0
        for end in range(steps, min(steps + self.size + 1, self.steps)):
            try:
                yield self.model.recipe.evaluate(self.net.cut(self.clip, 0, end)), 2e-5
            except rillet.InputError:
                continue

    def check_delays(self):
        """With one frame less of delay, some pulse would give a frame that its future can still change."""
        unproved = {name: delay for name, delay in self.pulsed.delays.items() if delay}
        for pulses in range(1, self.steps // self.size):
            for outputs, rounding in self.futures(pulses * self.size) if unproved else ():
                for name, delay in list(unproved.items()):
                    given = int(pulses * self.size * self.net.outputs[name]) - delay + 1
                    ours, theirs = (x[name][..., : max(given, 0)] for x in (self.wanted, outputs))
                    limit = rounding * np.abs(self.wanted[name]).max()
                    if theirs.shape[-1] < given or not np.allclose(ours, theirs, 0, limit):
                        del unproved[name]
        assert not unproved, f"these delays could be shorter: {unproved}"


CLAMPED_AFTER_FLATTENING = 954, 1263
"""Seeds of a pattern that the quick share lacks."""


@pytest.mark.parametrize("seed", sorted({*range(FIRST, FIRST + COUNT), *CLAMPED_AFTER_FLATTENING}))
def test_random_network(seed):
    trial = Trial(Network(seed))
    program = trial.pulsed.compile()
    assert not program.host_ops
    trial.check_pushes(program)
    trial.check_steps(program)
    for longest in (3, trial.steps // 2):
        trial.check_short_clip(program, trial.net.between(1, longest))
    trial.check_delays()


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT, 3))
def test_bursts_of_pulses(seed):
    trial = Trial(Network(seed))
    pulsed = trial.model.pulse("T", trial.size, up_to=trial.size * trial.net.pick(2, 3, 4, 6))
    assert pulsed.recipe.core_graph.bursts
    trial.check_pushes(program := pulsed.compile())
    trial.check_short_clip(program, trial.net.between(1, trial.steps // 2))


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT // 2))
def test_a_near_miss_is_refused_or_right(seed):
    """A few do stream, as when a crop removes the one frame that wraps round."""
    try:
        trial = Trial(Network(seed, has_miss=True))
    except rillet.StreamError:
        return
    trial.check_pushes(trial.pulsed.compile())


def test_the_quick_share_has_every_block():
    assert {name for seed in range(QUICK) for name in Network(seed).blocks} == {block.__name__ for block in BLOCKS}
