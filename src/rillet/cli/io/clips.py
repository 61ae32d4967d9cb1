"""The feeds of `rillet stream`: which of them move through time, and how they are read a few pulses at a time."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from rillet.cli import terminal
from rillet.cli.io import arrays
from rillet.cli.io.arrays import PIPE
from rillet.cli.io.audio import AudioFile
from rillet.cli.io.pcm import Encoding, StandardInput
from rillet.graph import Array, Fact, InputError, PartialFact, dims, is_float
from rillet.runtime.pulses import cut

Sound: TypeAlias = AudioFile | StandardInput

_NUMPY_MAGIC = b"\x93NUM", b"PK"


@dataclass(frozen=True)
class Stated:
    """What the user says of the audio that the model is made for."""

    rate: int | None
    channels: int | None
    encoding: Encoding | None
    model_rate: int | None
    """What the model says itself."""


@dataclass(frozen=True)
class Clip:
    """One input's signal."""

    axis: int
    pulse: tuple[int, ...]
    """The shape of one."""
    length: int | None
    read: Callable[[int, int], Array]
    """From the least to the most frames, and fewer only at the end."""
    sound: Sound | None = None

    @property
    def frames(self) -> int:
        return self.pulse[self.axis]


def sample_rate_in(metadata: Mapping[str, str]) -> int | None:
    try:
        rate = float(metadata.get("sample_rate", ""))
    except ValueError:
        return None
    return int(rate) if rate > 0 and rate.is_integer() else None


def open_feeds(arguments: Sequence[str] | None, inputs: Sequence[str], stated: Stated) -> dict[str, Array | Sound]:
    def read(path: str) -> Array | Sound | dict[str, Array]:
        if path == PIPE:
            return StandardInput(
                stated.rate or stated.model_rate, stated.channels or 1, stated.encoding or Encoding.s16
            )
        try:
            with Path(os.path.expanduser(path)).open("rb", buffering=0) as file:  # noqa: PTH111
                if not file.read(4).startswith(_NUMPY_MAGIC):
                    return _checked(AudioFile(path, file), stated)
        except OSError as error:
            raise InputError(f'cannot read "{path}": {error.strerror}.') from None
        return arrays.read_file(path)

    feeds: dict[str, Array | Sound] = arrays.gather_feeds(arguments, inputs, read)
    if sum(isinstance(feed, StandardInput) for feed in feeds.values()) > 1:
        raise InputError("only one input can come from stdin.")
    for feed in feeds.values():
        if not isinstance(feed, np.ndarray) and stated.model_rate not in (None, feed.rate):
            cause = f"{feed.name} is sampled at {feed.rate} Hz, but the model's sample_rate is {stated.model_rate}."
            if stated.rate is None:
                raise InputError(f"{cause} Resample it first, or insist with --rate {feed.rate}.")
            terminal.warn(f"{cause} It is not resampled.")
    return feeds


def _checked(file: AudioFile, stated: Stated) -> AudioFile:
    if stated.rate not in (None, file.rate):
        raise InputError(f"{file.name} is sampled at {file.rate} Hz, but --rate is {stated.rate}. Resample it first.")
    if stated.channels not in (None, file.channels):
        raise InputError(f"{file.name} has {_channels(file.channels)}, but --channels is {stated.channels}. Remix it.")
    return file


def _channels(count: int) -> str:
    return "1 channel" if count == 1 else f"{count} channels"


def clip_of(name: str, feed: Array | Sound, fact: Fact | PartialFact, axis: int, frames: int) -> Clip:
    if not isinstance(feed, np.ndarray):
        return _sound_clip(name, feed, fact, axis, frames)
    if feed.ndim <= axis:
        raise InputError(f'"{name}" has shape {list(feed.shape)}, but a pulse is [{fact}], with time on axis {axis}.')
    position = 0

    def read(least: int, most: int) -> Array:
        nonlocal position
        position += most
        return cut(feed, axis, position - most, position)

    return Clip(axis, (*feed.shape[:axis], frames, *feed.shape[axis + 1 :]), feed.shape[axis], read)


def _sound_clip(name: str, sound: Sound, fact: Fact | PartialFact, axis: int, frames: int) -> Clip:
    """Channels go on the one other axis that is longer than 1, or else on the last whose size is free."""
    dtype = np.dtype(np.float32) if fact.dtype is None else fact.dtype
    if not is_float(dtype) and dtype != np.int16:
        raise InputError(f'"{name}" takes {dtype}, but audio is fed as floats or int16. Feed it an .npy file.')
    others = [dim for i, dim in enumerate(fact.shape or ()) if i != axis]
    sizes = [dim if isinstance(dim, int) else 1 for dim in others]
    if math.prod(sizes) == 1 and (free := [i for i, dim in enumerate(others) if dims.symbols_of(dim)]):
        sizes[free[-1]] = sound.channels
    if not sound.channels == math.prod(sizes) == max(sizes, default=1):
        raise InputError(
            f'{sound.name} has {_channels(sound.channels)}, but "{name}" takes {math.prod(sizes)} for each frame: '
            f"a pulse is [{fact}]. "
            + ("State --channels" if isinstance(sound, StandardInput) else "Remix the audio")
            + ", or feed an .npy file if the model takes features."
        )

    def read(least: int, most: int) -> Array:
        block = sound.read(least, most)
        block = block if is_float(dtype) else Encoding.s16.integers(block)
        return np.moveaxis(block.astype(dtype).reshape(len(block), *sizes), 0, axis)

    return Clip(axis, (*sizes[:axis], frames, *sizes[axis:]), sound.length, read, sound)


def read_block(clips: Mapping[str, Clip], pulses: int) -> dict[str, Array]:
    """As many pulses of each. A pipe goes first and may give fewer, so that nothing waits for a full block."""
    block = {}
    for name, clip in sorted(clips.items(), key=lambda item: not isinstance(item[1].sound, StandardInput)):
        block[name] = clip.read(clip.frames, pulses * clip.frames)
        if isinstance(clip.sound, StandardInput):
            pulses = -(-block[name].shape[clip.axis] // clip.frames) or pulses
    return block
