"""The frames of MP3 and its kin, which have no container around them."""

from typing import BinaryIO

_KILOBITS = {  # by whether it is MPEG-1, and the layer
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by the version's code
_HEADER = 6
_LONGEST_SIDE_INFO = 32


def frame_size(header: bytes) -> int:
    """In bytes, for MPEG audio of layers 2 and 3, and for AAC in ADTS. It is 0 if no frame starts here."""
    if len(header) < _HEADER or header[0] != 0xFF or header[1] < 0xE0:
        return 0
    if header[1] & 0xF6 == 0xF0:
        return int.from_bytes(header[3:6], "big") >> 5 & 0x1FFF if header[2] >> 2 & 15 < 13 else 0
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bitrate, rate, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version not in _RATES or layer not in (2, 3) or bitrate in (0, 15) or rate == 3:
        return 0
    samples = 576 if layer == 3 and version != 3 else 1152
    return samples * 125 * _KILOBITS[version == 3, layer][bitrate - 1] // _RATES[version][rate] + padding


def starts_with_frames(head: bytes) -> bool:
    """Quiet PCM can look like one header, but not like three of a kind that lead to each other."""
    start = 0
    for _ in range(3):
        size = frame_size(head[start : start + _HEADER])
        if size < _HEADER or head[start + 1] != head[1] or (head[start + 2] ^ head[2]) & 0x0C:
            return False
        start += size
    return True


def skip_tags(file: BinaryIO) -> int:
    """Go to the first byte after any ID3v2 tags."""
    start = file.seek(0)
    while len(tag := file.read(10)) == 10 and tag.startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
        start = file.seek(start + size + (20 if tag[5] & 0x10 else 10))  # the flag for a footer
    return file.seek(start)


def has_no_length(file: BinaryIO) -> bool:
    """Whether it starts with a frame of sound, not with the one in which an encoder states their number."""
    skip_tags(file)
    head = file.read(_HEADER + _LONGEST_SIDE_INFO + 4)
    return frame_size(head) > 0 and b"Xing" not in head and b"Info" not in head


def ends_within_a_frame(file: BinaryIO, size: int) -> bool:
    end = skip_tags(file)
    while step := frame_size(header := file.read(_HEADER)):
        end = file.seek(end + step)
    return end > size or (len(header) < _HEADER and header.startswith(b"\xff"))
