"""Audio files, a block at a time. A block is floats, shaped [frames, channels]."""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rillet.cli import terminal
from rillet.cli.io import containers, mpeg
from rillet.cli.io.arrays import whole_file
from rillet.cli.io.pcm import Encoding
from rillet.graph import Array, InputError, missing_extra

_SUBTYPES = {Encoding.s16: "PCM_16", Encoding.s24: "PCM_24", Encoding.s32: "PCM_32", Encoding.f32: "FLOAT"}
_ENCODINGS = {subtype: encoding for encoding, subtype in _SUBTYPES.items()} | {"DOUBLE": Encoding.f32}
_LARGEST_WAV = (1 << 32) - (1 << 16)
_UNKNOWN_LENGTH = (1 << 63) - 1
_LOGGED_LENGTHS = {
    "AVR": r"Frames +: (\d+)",
    "MPC2K": r"Frames +: (\d+)",
    "MAT4": r"Cols +: (\d+)",
    "MAT5": r"Cols +: (\d+)",
    "WVE": r"Data length (\d+)",
}
"""For rare formats, where libsndfile's log has the frames that the header promises."""
_LOGGED_CUTS = {"VOC": "truncated", "SDS": "short read"}

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".rf64": "RF64"}
"""Those that are written. Reading takes whatever libsndfile knows."""


def _soundfile() -> Any:
    try:
        import soundfile
    except ImportError:
        raise InputError(f"audio files need {missing_extra('audio')}") from None
    return soundfile


@contextmanager
def _reporting(action: str, way_out: str = "") -> Iterator[None]:
    failure = _soundfile().LibsndfileError
    try:
        yield
    except failure as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".") or "it is damaged"
        raise InputError(f"cannot {action}: {cause}. {way_out}".rstrip()) from None


class AudioFile:
    is_live = False

    def __init__(self, path: str, file: BinaryIO) -> None:
        """The content decides the format, whatever the name. The file is unbuffered, and stays the caller's."""
        self.name, self._count, self._has_ended = f'"{path}"', 0, False
        self._shortfall = containers.shortfall(file)
        way_out = 'Give an audio, .npy or .npz file. Raw PCM comes through stdin, as "-".'
        with _reporting(f"read {self.name}", self._diagnosis(way_out)):
            self._file = _decoder(file)
        self.rate: int = self._file.samplerate
        self.channels: int = self._file.channels
        self.length: int | None = None if self._file.frames == _UNKNOWN_LENGTH else self._file.frames
        self.encoding = _ENCODINGS.get(self._file.subtype, Encoding.s16)

    def read(self, least: int, most: int) -> Array:
        with _reporting(f"read {self.name}", self._diagnosis("The file may be cut short.")):
            block: Array = self._file.read(most, always_2d=True)
        self._count += len(block)
        if len(block) < most and not self._has_ended:
            self._has_ended = True
            if cause := self._shortfall or self._missing_frames():
                terminal.warn(f"{self.name} is cut short: {cause}. Only the audio up to there is streamed.")
        return block

    def _diagnosis(self, otherwise: str) -> str:
        return f"The file is cut short: {self._shortfall}." if self._shortfall else otherwise

    def _missing_frames(self) -> str | None:
        kind, log = self._file.format, self._file.extra_info
        logged = re.findall(_LOGGED_LENGTHS[kind], log) if kind in _LOGGED_LENGTHS else []
        promised = int(logged[-1]) if logged else self.length or 0
        if self._count < promised:
            return f"it holds {self._count:,} of the {promised:,} frames that its header promises"
        return "it ends within a block" if kind in _LOGGED_CUTS and _LOGGED_CUTS[kind] in log else None


def _decoder(file: BinaryIO) -> Any:
    """It has a descriptor of its own, since libsndfile closes what it cannot read."""

    class Sequential(_soundfile().SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Else soundfile seeks after each block, which garbles MP3 and fails in a FLAC of unknown length."""
            return False

    if mpeg.has_no_length(file):  # libsndfile would guess one from the file's size, and stop there
        mpeg.skip_tags(file)
        return Sequential(_piped(file))
    file.seek(0)
    return Sequential(os.dup(file.fileno()))


def _piped(file: BinaryIO) -> int:
    """The reading end of a pipe that carries the rest of the file."""
    source, (outlet, inlet) = os.fdopen(os.dup(file.fileno()), "rb"), os.pipe()

    def carry() -> None:
        with suppress(BrokenPipeError), source, os.fdopen(inlet, "wb") as pipe:
            shutil.copyfileobj(source, pipe)

    threading.Thread(target=carry, daemon=True).start()
    return outlet


def nearest_encoding(path: Path, encoding: Encoding) -> Encoding:
    """FLAC has at most 24 bits."""
    return Encoding.s24 if path.suffix.lower() == ".flac" and encoding.width > 3 else encoding


@contextmanager
def audio_file(path: Path, rate: int, channels: int, encoding: Encoding) -> Iterator[Callable[[Array], None]]:
    kind = FORMATS[path.suffix.lower()]
    with (
        whole_file(path) as file,
        _reporting(f'write "{path}" as {channels} x {encoding} at {rate} Hz'),
        _soundfile().SoundFile(os.dup(file.fileno()), "w", rate, channels, _SUBTYPES[encoding], format=kind) as sound,
    ):

        def write(samples: Array) -> None:
            if kind == "WAV" and (sound.frames + len(samples)) * channels * encoding.width > _LARGEST_WAV:
                raise InputError(f'cannot write "{path}": a WAV file holds at most 4 GB. Save to .flac or .rf64.')
            # libsndfile would round floats down.
            sound.write(samples if encoding is Encoding.f32 else encoding.integers(samples) << 32 - 8 * encoding.width)

        yield write
        sound.close()
        # FLAC's last block is written on closing, where a full disk goes unreported.
        with _soundfile().SoundFile(file.name) as written:
            if written.frames != sound.frames or (written.seek(-1, os.SEEK_END) and not len(written.read(1))):
                raise InputError(f'cannot write "{path}": not all of it reached the disk.')
