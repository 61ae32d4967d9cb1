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
from rillet.cli.io.resampling import Resampled
from rillet.graph import Array, Fact, InputError, PartialFact, dims, is_float
from rillet.runtime.timelines import cut

Sound: TypeAlias = AudioFile | StandardInput | Resampled

_NUMPY_MAGIC = b"\x93NUM", b"PK"


@dataclass(frozen=True)
class Stated:
    """What the user says of the audio that the model is made for."""

    rate: int | None
    channels: int | None
    encoding: Encoding | None
    stdin_rate: int | None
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
    is_split: bool = False
    """Whether each channel goes to a stream of its own. Then `read` gives the channels on an extra last axis."""

    @property
    def frames(self) -> int:
        return self.pulse[self.axis]

    @property
    def is_live(self) -> bool:
        return self.sound is not None and self.sound.is_live


def sample_rate_in(metadata: Mapping[str, str]) -> int | None:
    try:
        rate = float(metadata.get("sample_rate", ""))
    except ValueError:
        return None
    return int(rate) if rate > 0 and rate.is_integer() else None


def open_feeds(arguments: Sequence[str] | None, inputs: Sequence[str], stated: Stated) -> dict[str, Array | Sound]:
    """Audio comes at the model's rate, if that is known."""
    rate = stated.rate or stated.model_rate

    def at_models_rate(sound: AudioFile | StandardInput) -> Sound:
        return Resampled(sound, sound.rate, rate) if rate and sound.rate and sound.rate != rate else sound

    def read(path: str) -> Array | Sound | dict[str, Array]:
        if path == PIPE:
            encoding = stated.encoding or Encoding.s16
            return at_models_rate(StandardInput(stated.stdin_rate or rate, stated.channels or 1, encoding))
        try:
            with Path(os.path.expanduser(path)).open("rb", buffering=0) as file:  # noqa: PTH111
                if not file.seekable():
                    raise InputError(f'cannot read "{path}": it is a pipe. Save it first, or pipe raw PCM into "-".')
                sound = None if file.read(4).startswith(_NUMPY_MAGIC) else AudioFile(path, file)
        except OSError as error:
            raise InputError(f'cannot read "{path}": {error.strerror}.') from None
        if sound and stated.channels not in (None, 1, sound.channels):
            cause = f"{sound.name} has {_channels(sound.channels)}, but --channels is {stated.channels}."
            raise InputError(f"{cause} Remix it.")
        return at_models_rate(sound) if sound else arrays.read_file(path)

    feeds: dict[str, Array | Sound] = arrays.gather_feeds(arguments, inputs, read)
    sounds = [feed for feed in feeds.values() if not isinstance(feed, np.ndarray)]
    pipes = sum(sound.is_live for sound in sounds)
    if pipes > 1:
        raise InputError("only one input can come from stdin.")
    if stated.stdin_rate and not pipes:
        raise InputError('--stdin-rate is for raw PCM, fed as "-". A file states its own rate.')
    if sounds and stated.model_rate not in (None, rate):
        terminal.warn(f"the model's sample_rate is {stated.model_rate}, but it is run at {rate} Hz, as --rate says.")
    return feeds


def _channels(count: int) -> str:
    return "1 channel" if count == 1 else f"{count} channels"


def clip_of(name: str, feed: Array | Sound, fact: Fact | PartialFact, axis: int, frames: int, is_mono: bool) -> Clip:
    """`is_mono` says that the model takes one channel, even if its shape would allow more."""
    if not isinstance(feed, np.ndarray):
        return _sound_clip(name, feed, fact, axis, frames, is_mono)
    if feed.ndim <= axis:
        raise InputError(f'"{name}" has shape {list(feed.shape)}, but a pulse is [{fact}], with time on axis {axis}.')
    position = 0

    def read(least: int, most: int) -> Array:
        nonlocal position
        position += most
        return cut(feed, axis, position - most, position)

    return Clip(axis, (*feed.shape[:axis], frames, *feed.shape[axis + 1 :]), feed.shape[axis], read)


def _sound_clip(name: str, sound: Sound, fact: Fact | PartialFact, axis: int, frames: int, is_mono: bool) -> Clip:
    """Channels go on the one other axis that is longer than 1, or the last whose size is free, or to streams apart."""
    dtype = np.dtype(np.float32) if fact.dtype is None else fact.dtype
    if not is_float(dtype) and dtype != np.int16:
        raise InputError(f'"{name}" takes {dtype}, but audio is fed as floats or int16. Feed it an .npy file.')
    others = [dim for i, dim in enumerate(fact.shape or ()) if i != axis]
    sizes = [dim if isinstance(dim, int) else 1 for dim in others]
    if not is_mono and math.prod(sizes) == 1 and (free := [i for i, dim in enumerate(others) if dims.symbols_of(dim)]):
        sizes[free[-1]] = sound.channels
    is_split = sound.channels > 1 and math.prod(sizes) == 1
    if not is_split and not sound.channels == math.prod(sizes) == max(sizes, default=1):
        raise InputError(
            f'{sound.name} has {_channels(sound.channels)}, but "{name}" takes {math.prod(sizes)} for each frame: '
            f"a pulse is [{fact}]. "
            + ("State --channels" if sound.is_live else "Remix the audio")
            + ", or feed an .npy file if the model takes features."
        )

    def read(least: int, most: int) -> Array:
        block = sound.read(least, most)
        block = block if is_float(dtype) else Encoding.s16.integers(block)
        return np.moveaxis(block.astype(dtype).reshape(len(block), *sizes, *[sound.channels] * is_split), 0, axis)

    return Clip(axis, (*sizes[:axis], frames, *sizes[axis:]), sound.length, read, sound, is_split)


def streams_for(clips: Mapping[str, Clip]) -> int:
    """One, or one for each channel if the model is mono. Those streams share any feed that has a single channel."""
    channels = {clip.sound.name: clip.sound.channels for clip in clips.values() if clip.sound}
    if not any(clip.is_split for clip in clips.values()):
        return 1
    takes_several = any(clip.sound and clip.sound.channels > 1 and not clip.is_split for clip in clips.values())
    if takes_several or len({*channels.values()} - {1}) > 1:
        listed = " and ".join(f"{name} has {_channels(count)}" for name, count in channels.items())
        raise InputError(f"{listed}, but the model cannot be run on each channel of those in turn. Remix the audio.")
    return max(channels.values())


def read_block(clips: Mapping[str, Clip], pulses: int) -> dict[str, Array]:
    """As many pulses of each. A pipe goes first and may give fewer, so that nothing waits for a full block."""
    block = {}
    for name, clip in sorted(clips.items(), key=lambda item: not item[1].is_live):
        block[name] = clip.read(clip.frames, pulses * clip.frames)
        if clip.is_live:
            pulses = -(-block[name].shape[clip.axis] // clip.frames) or pulses
    return block
