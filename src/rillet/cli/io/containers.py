"""What libsndfile does not tell of an audio container: which one some bytes start, and whether a file is whole."""

import os
import re
from typing import BinaryIO, Literal, NamedTuple

from rillet.cli.io import mpeg

HEAD_BYTES = 1 << 13
"""Enough for `kind_of`."""

_SIGNATURES = {
    "WAV": rb"RIF[FX]|RF64|BW64",
    "Wave64": rb"riff\x2e\x91\xcf\x11",
    "AIFF": rb"FORM",
    "CAF": rb"caff",
    "AU": rb"\.snd|dns\.",
    "FLAC": rb"fLaC",
    "Ogg": rb"OggS",
    "MP3": rb"ID3[\x02-\x04]\0",
    "MP4": rb"....ftyp",
    "Matroska": rb"\x1a\x45\xdf\xa3",
    "ASF": rb"\x30\x26\xb2\x75\x8e\x66",
    "SPHERE": rb"NIST_1A",
    "NumPy": rb"\x93NUM|PK\x03\x04",
    "another container": rb"wvpk|MAC |TTA1|#!AMR|Creative Voice|2BIT| paf|fap |PVF1|\x64\xa3[\1-\4]\0"
    rb"|\0[\1-\4]\xa3\x64|MATLAB 5|ALawSoundFile|Extended Instrument|\.SoX|XoS\.",
}


class _Chunks(NamedTuple):
    """A layout in which each chunk is a name, a size and that many bytes."""

    first: int
    order: Literal["little", "big"]
    sound: tuple[bytes, ...] = (b"data",)
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    size_counts_header: bool = False


_CHUNKED = {
    b"RIFF": _Chunks(12, "little"),
    b"RF64": _Chunks(12, "little"),
    b"RIFX": _Chunks(12, "big"),
    b"FORM": _Chunks(12, "big", sound=(b"SSND", b"BODY")),
    b"caff": _Chunks(8, "big", size_bytes=8, alignment=1),
    b"riff": _Chunks(40, "little", name_bytes=16, size_bytes=8, alignment=8, size_counts_header=True),
}
_PLACEHOLDERS = 0x7F00_0000, 0x7FFF_F000, 1 << 31, 1 << 32, 1 << 63, 1 << 64
"""A writer that cannot seek back states a size near one of these: SoX the first two, arecord and FFmpeg the others."""
_PLACEHOLDER_SLACK = 1 << 10  # SoX rounds to whole frames
_OGG_HEADER = 27
_OGG_LAST_PAGE = 4


def kind_of(head: bytes) -> str | None:
    """The name of the format of a file that starts so. None for what may be raw PCM."""
    kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)
    return kind or ("MP3 or AAC" if mpeg.starts_with_frames(head) else None)


def shortfall(file: BinaryIO) -> str | None:
    """How the layout shows that the file is cut short. None if it does not."""
    size, start = file.seek(0, os.SEEK_END), mpeg.skip_tags(file)
    head = file.read(HEAD_BYTES)
    if head.startswith(b"OggS"):
        return None if _ogg_is_closed(file, start, size) else "its last Ogg page is missing"
    if mpeg.frame_size(head):
        return "it ends within a frame" if mpeg.ends_within_a_frame(file, size) else None
    offset, length = _sound_chunk(file, start, size, _CHUNKED[head[:4]]) if head[:4] in _CHUNKED else _sound_span(head)
    held = max(size - start - offset, 0)
    if held >= length or any(abs(length - placeholder) < _PLACEHOLDER_SLACK for placeholder in _PLACEHOLDERS):
        return None
    return f"it holds {held:,} of the {length:,} bytes of sound that its header promises"


def _sound_chunk(file: BinaryIO, start: int, size: int, layout: _Chunks) -> tuple[int, int]:
    """The offset and the stated length of the samples."""
    offset, header_bytes, long_length = layout.first, layout.name_bytes + layout.size_bytes, None
    while start + offset + header_bytes <= size:
        file.seek(start + offset)
        header, offset = file.read(header_bytes), offset + header_bytes
        length = int.from_bytes(header[layout.name_bytes :], layout.order)
        length = max(length - header_bytes * layout.size_counts_header, 0)
        if header.startswith(b"ds64"):  # where RF64 keeps sizes
            long_length = int.from_bytes(file.read(16)[8:], "little")
        elif header.startswith(layout.sound):
            return offset, length if long_length is None else long_length
        offset += length + -length % layout.alignment
    return 0, 0


def _sound_span(head: bytes) -> tuple[int, int]:
    """The same for a header of fixed size, or zeros."""
    if head.startswith((b".snd", b"dns.")):
        order: Literal["little", "big"] = "big" if head.startswith(b".") else "little"
        return int.from_bytes(head[4:8], order), int.from_bytes(head[8:12], order)
    if (found := re.match(rb"NIST_1A\s+(\d{1,9})", head)) and b"embedded" not in head[: int(found[1])]:
        fields = dict(re.findall(rb"(\w+) -\w+ (\d{1,18})\s", head[: int(found[1])]))
        count, width = int(fields.get(b"sample_count", 0)), int(fields.get(b"sample_n_bytes", 1))
        return int(found[1]), count * width * int(fields.get(b"channel_count", 1))
    return 0, 0


def _ogg_is_closed(file: BinaryIO, start: int, size: int) -> bool:
    """A page is a header, a table of its segments' lengths, and the segments. The last one has a flag."""
    is_last, end = False, file.seek(start)
    while len(header := file.read(_OGG_HEADER)) == _OGG_HEADER and header.startswith(b"OggS"):
        is_last = bool(header[5] & _OGG_LAST_PAGE)
        end = file.seek(end + _OGG_HEADER + header[26] + sum(file.read(header[26])))
    return is_last and end <= size
