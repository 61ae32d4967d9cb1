"""Audio on its way to the model's sample rate and back, a block at a time. A block is [frames, channels]."""

import numpy as np

from rillet.cli import terminal
from rillet.cli.io.audio import AudioFile
from rillet.cli.io.pcm import StandardInput
from rillet.graph import Array
from rillet.model import trace


class Resampler:
    """`rillet.audio.resample` as a stream, so the blocks join up to what the whole clip would give."""

    def __init__(self, from_rate: int, to_rate: int, channels: int) -> None:
        from rillet.audio import resample  # for start-up time: few commands resample

        with terminal.progress("Compiling the resampler"):
            model = trace(lambda x: {"y": resample(x, from_rate, to_rate)}, {"x": f"{channels},T,f32"})
            self._stream = model.pulse("T").compile().stream()

    def push(self, block: Array) -> Array:
        return self._stream.push({"x": block.T.astype(np.float32)})["y"].T

    def flush(self) -> Array:
        return self._stream.flush()["y"].T


class Resampled:
    """A file or a pipe, read at another rate than its own."""

    def __init__(self, source: AudioFile | StandardInput, own_rate: int, rate: int) -> None:
        self.name, self.channels, self.encoding = source.name, source.channels, source.encoding
        self.own_rate, self.rate, self.is_live = own_rate, rate, source.is_live
        self.length = None if source.length is None else _rescaled(source.length, own_rate, rate)
        self._source, self._resampler = source, Resampler(own_rate, rate, source.channels)
        self._waiting: Array = np.zeros((0, source.channels), np.float32)
        self._frames_read, self._has_ended = 0, False

    def read(self, least: int, most: int) -> Array:
        """`most` frames from a file, and from a pipe whichever multiple of `least` has come. Fewer only at the end."""
        while len(self._waiting) < (least if self.is_live else most) and not self._has_ended:
            block = self._source.read(1, _rescaled(most, self.rate, self.own_rate))
            self._frames_read, self._has_ended = self._frames_read + len(block), not len(block)
            more = self._resampler.flush() if self._has_ended else self._resampler.push(block)
            self._waiting = np.concatenate([self._waiting, more])
        count = most if self._has_ended else min(len(self._waiting) // least * least, most)
        block, self._waiting = np.split(self._waiting, [count])
        return block

    @property
    def surplus(self) -> int:
        """The frames that the trip to `rate` and back adds to what was read, since each way rounds the length up."""
        there = _rescaled(self._frames_read, self.own_rate, self.rate)
        return _rescaled(there, self.rate, self.own_rate) - self._frames_read


def _rescaled(frames: int, from_rate: int, to_rate: int) -> int:
    return -(-frames * to_rate // from_rate)
