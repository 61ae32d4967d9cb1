"""Samples as integers, and raw PCM through pipes. Everywhere else a sample is a float from -1 to 1."""

import errno
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from io import BufferedReader
from typing import cast

import numpy as np

from rillet.cli.io import containers
from rillet.graph import Array, InputError


class Encoding(StrEnum):
    """Little-endian, with the channels interleaved."""

    s16 = "s16"
    s24 = "s24"
    s32 = "s32"
    f32 = "f32"

    @property
    def width(self) -> int:
        return int(self[1:]) // 8

    def unpack(self, content: bytes) -> Array:
        if self is Encoding.f32:
            return np.frombuffer(content, "<f4").astype(np.float64)
        words = np.zeros((len(content) // self.width, 4), np.uint8)
        words[:, -self.width :] = np.frombuffer(content, np.uint8).reshape(-1, self.width)
        return np.asarray(words.view("<i4").ravel() / 2**31)

    def pack(self, samples: Array) -> bytes:
        if self is Encoding.f32:
            return samples.astype("<f4").tobytes()
        return self.integers(samples).astype("<i4").reshape(-1, 1).view(np.uint8)[:, : self.width].tobytes()

    def integers(self, samples: Array) -> Array:
        """Rounded to the nearest, and clipped."""
        scale = 2 ** (8 * self.width - 1)
        return np.asarray(np.rint(samples.astype(np.float64) * scale).clip(-scale, scale - 1), np.int32)


class StandardInput:
    """Raw PCM, which says nothing of itself. It is passed on as it arrives."""

    name = "stdin"
    length = None
    is_live = True

    def __init__(self, rate: int | None, channels: int, encoding: Encoding) -> None:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError('"-" reads raw PCM from stdin, but nothing is piped into it.')
        self.rate, self.channels, self.encoding = rate, channels, encoding
        self._pipe, self._waiting, self._head = cast(BufferedReader, sys.stdin.buffer), b"", b""

    def read(self, least: int, most: int) -> Array:
        """A multiple of `least` frames, unless the input ends."""
        frame = self.channels * self.encoding.width
        content = bytearray(self._waiting)
        while len(content) < least * frame and (more := self._pipe.read1(most * frame - len(content))):
            content += more
            self._refuse_container(more)
        count = len(content) - len(content) % (least * frame) or len(content)
        if count % frame:
            raise InputError(
                f"stdin ends within a frame of {self.channels} x {self.encoding}. Check --pcm and --channels."
            )
        self._waiting = bytes(content[count:])
        return self.encoding.unpack(bytes(content[:count])).reshape(-1, self.channels)

    def _refuse_container(self, more: bytes) -> None:
        """The start is looked at again as it grows, so that live input never waits for this."""
        if len(self._head) < containers.HEAD_BYTES:
            self._head += more[: containers.HEAD_BYTES]
            if kind := containers.kind_of(self._head):
                raise InputError(
                    f"stdin starts with a file's header ({kind}), but it must be raw PCM. Give the file's path instead."
                )


@contextmanager
def standard_output(encoding: Encoding) -> Iterator[Callable[[Array], None]]:
    if sys.stdout is None or sys.stdout.isatty():
        raise InputError("--save - writes raw PCM to stdout. Pipe it into a player or a file.")

    def write(samples: Array) -> None:
        try:
            sys.stdout.buffer.write(encoding.pack(samples))
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise  # the reader has had enough, which ends the command in silence
        except OSError as error:
            if sys.platform == "win32" and error.errno == errno.EINVAL:  # its word for a closed pipe
                raise BrokenPipeError(errno.EPIPE, "the pipe is closed") from None
            raise InputError(f"cannot write to stdout: {error.strerror}.") from None

    yield write
