"""Where the outputs of `rillet stream` go, a piece at a time. A file appears only once the stream has ended well."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TypeAlias

import numpy as np

from rillet.cli import terminal
from rillet.cli.io import arrays, audio, pcm
from rillet.cli.io.arrays import PIPE
from rillet.cli.io.pcm import Encoding
from rillet.cli.io.players import Track, joined
from rillet.cli.io.resampling import Resampled, Resampler
from rillet.graph import Array, InputError, is_float

Sink: TypeAlias = Callable[[Mapping[str, Array]], None]

_HIGHEST_RATE = (1 << 31) - 1


def takes_audio(destination: str | None) -> bool:
    return destination is not None and (destination == PIPE or Path(destination).suffix.lower() in audio.FORMATS)


def check(destination: str, names: Collection[str]) -> None:
    """Refuse before the work is done what could not be written after it."""
    path = Path(destination)
    if takes_audio(destination):
        if len(names) != 1:
            raise InputError(f"audio holds one output, but there are {list(names)}. Choose one with --output.")
        arrays.check_folder(path)
    elif path.suffix.lower() in (".npy", ".npz"):
        arrays.check_destination(path, names)
    else:
        endings = ", ".join((*audio.FORMATS, ".npy"))
        raise InputError(f'cannot write "{path}": its name must end in {endings} or .npz, or be "-" for raw PCM.')


@contextmanager
def to_arrays(path: Path, tracks: Mapping[str, Track]) -> Iterator[Sink]:
    pieces = defaultdict(list)

    def keep(results: Mapping[str, Array]) -> None:
        for name, y in results.items():
            pieces[name].append(y)

    yield keep
    arrays.write_arrays(path, {name: joined(name, pieces.pop(name), track.axis) for name, track in tracks.items()})


@contextmanager
def to_audio(
    destination: str,
    name: str,
    axis: int,
    rate: Fraction | None,
    channels: int | None,
    encoding: Encoding,
    back_to: Resampled | None,
) -> Iterator[Sink]:
    """The first piece tells the number of channels, which must be `channels` if that is given.

    `back_to` is a feed whose own rate and length the output is to get.
    """
    encoding = audio.nearest_encoding(Path(destination), encoding)
    rate = Fraction(back_to.own_rate) if back_to else rate
    write, resampler, clipped = None, None, 0
    with ExitStack() as stack:

        def put(samples: Array) -> None:
            nonlocal write, clipped
            write = write or stack.enter_context(_opened(destination, rate, samples.shape[1], encoding))
            if encoding is not Encoding.f32:
                if np.isnan(samples).any():
                    raise InputError(f'"{name}" holds NaN, which {encoding} cannot. Save it to .npy to see where.')
                clipped += int(np.count_nonzero(np.abs(samples) > 1))
            write(samples)

        def take(results: Mapping[str, Array]) -> None:
            nonlocal resampler
            if not results:
                return
            samples = _as_samples(name, results[name], axis, channels)
            if back_to:
                resampler = resampler or Resampler(back_to.rate, back_to.own_rate, samples.shape[1])
                samples = resampler.push(samples)
            put(samples)

        yield take
        if back_to and resampler:
            put(resampler.flush()[: -back_to.surplus or None])
    if clipped:
        terminal.warn(f'{clipped} samples of "{name}" were beyond -1 to 1, and are clipped. --pcm f32 keeps them.')


def _opened(
    destination: str, rate: Fraction | None, channels: int, encoding: Encoding
) -> AbstractContextManager[Callable[[Array], None]]:
    if destination == PIPE:
        return pcm.standard_output(encoding)
    if rate is None:
        raise InputError(f'cannot write "{destination}" without a sample rate. State it with --rate.')
    if rate.denominator != 1 or not 0 < rate <= _HIGHEST_RATE:
        raise InputError(f'cannot write "{destination}" at {float(rate):g} Hz. Save to an .npy file.')
    return audio.audio_file(Path(destination), int(rate), channels, encoding)


def _as_samples(name: str, y: Array, axis: int, channels: int | None) -> Array:
    y = np.moveaxis(y, axis, 0)
    count = math.prod(y.shape[1:])
    if count != max(y.shape[1:], default=1) or not count or not (is_float(y.dtype) or y.dtype == np.int16):
        raise InputError(f'"{name}" is not audio: a frame of it is {y.dtype} {list(y.shape[1:])}. Save it to .npy.')
    if channels not in (None, count):
        raise InputError(f'--channels is {channels}, but "{name}" has {count}.')
    return np.ascontiguousarray(y.reshape(len(y), count), np.float64) / (1 if is_float(y.dtype) else 2**15)
