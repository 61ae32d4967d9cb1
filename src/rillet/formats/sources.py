"""A model's bytes, their digest, and the reader that their format needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rillet.formats.common.held import OWN_FILE, HeldFile, Memo, MemoryFile, hold
from rillet.formats.common.locations import Source, file_beside, files_of, resolve
from rillet.formats.common.reader import Place, Reader
from rillet.formats.common.supplied import NONE_SUPPLIED, Supplied
from rillet.formats.detection import LOOKED_AT, Format, format_of
from rillet.graph import LoadError

if TYPE_CHECKING:
    from onnx import ModelProto

_LARGEST_KEPT = 16 << 20


class ModelFile:
    """A model's bytes and its external data as they are now, to be parsed later or never. A pickle carries them all."""

    def __init__(self, source: Source, memo: Memo = lambda stamp, compute: compute()) -> None:
        self._path, self._memo = resolve(source), memo
        self._address = source if isinstance(source, str) else ""
        self._room = _LARGEST_KEPT
        """The bytes that may still be kept in memory. A file that does not fit is held open."""
        self._external: dict[str, HeldFile] = {}
        content: HeldFile | None
        if self._path is None:
            self._name, content = "the model", MemoryFile(_serialised(source))
        else:
            self._name, self._path = f'"{self._path}"', self._path.absolute()
            content = self._hold(self._path)
        if content is None:
            raise LoadError(f"cannot read {self._name}: it was removed while it was being loaded.")
        self._content, self.digest = content, content.digest

    def open(
        self,
        inputs: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        supplied: Supplied = NONE_SUPPLIED,
    ) -> tuple[Reader, dict[str, str]]:
        """Parse the model and cut it to `inputs`, which maps names to fact strings, and `outputs`.

        Also gives the digest of each file of external data that the cut needs, by the model's name for it.
        """
        used: dict[str, HeldFile] = {}

        def locate(location: str) -> HeldFile | None:
            if location == OWN_FILE:
                return self._content
            if file := self._beside(location):
                used[location] = file
            return file

        beside = locate if self._path else None
        try:
            # No name holds the bytes, so they are freed as soon as the message exists.
            reader = _parsed(self._outline(), self._name, supplied)(inputs, outputs, beside)
        finally:
            for file in (self._content, *used.values()):
                file.verify()
        return reader, {location: file.digest for location, file in used.items()}

    def places(self) -> dict[str, Place]:
        """By node name. The file is parsed again for these, so that loading pays nothing."""
        if not self._is_onnx:
            return {}
        from rillet.formats.onnx.places import places_of  # for start-up time

        return places_of(self.message(needs_weights=False))

    def message(self, *, needs_weights: bool = True) -> ModelProto:
        """The ONNX message, without its external data."""
        from rillet.formats.onnx.reader import parse  # for start-up time

        content = self._content.whole() if needs_weights else self._outline()
        self._content.verify()
        return parse(content, self._name)

    def external_digests(self, locations: Iterable[str]) -> dict[str, str]:
        """Of those files that exist, which are held from here on."""
        return {location: file.digest for location in locations if (file := self._beside(location))}

    def paths(self, locations: Iterable[str]) -> list[Path]:
        """Every file that is a part of the model, given the names of all its external data."""
        return files_of(self._path, locations) if self._path else []

    @property
    def _is_onnx(self) -> bool:
        return format_of(self._content.read(0, LOOKED_AT)) is Format.ONNX

    def _outline(self) -> bytes:
        """The file, less the weights that the reader can fetch from it by itself. Verify it after reading those."""
        if isinstance(self._content, MemoryFile) or not self._is_onnx:
            return self._content.whole()
        from rillet.formats.onnx.outline import outline_of  # for start-up time

        return outline_of(self._content)

    def _beside(self, location: str) -> HeldFile | None:
        if self._path is None:
            raise LoadError(f'a model in memory cannot reach "{location}". Load the model by its path.')
        if location not in self._external and (file := self._hold(file_beside(self._address, self._path, location))):
            self._external[location] = file
        return self._external.get(location)

    def _hold(self, path: Path) -> HeldFile | None:
        file = hold(path, self._room, self._memo)
        if isinstance(file, MemoryFile):
            self._room -= file.size
        return file


def _parsed(content: bytes, name: str, supplied: Supplied) -> Callable[..., Reader]:
    """The readers are slow to import, and a cached program does without them."""
    if (form := format_of(content)) is Format.ONNX:
        from rillet.formats.onnx.reader import OnnxReader, parse

        return partial(OnnxReader, parse(content, name), supplied=supplied)
    if form is Format.TFLITE:
        from rillet.formats.tflite import flatbuffer
        from rillet.formats.tflite.reader import TFLiteReader

        return partial(TFLiteReader, flatbuffer.parse(content, name, supplied))
    from rillet.formats.tensorflow import messages, reader

    return partial(reader.TensorFlowReader, messages.parse(content, form, name), supplied=supplied)


def _serialised(source: Source) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if type(source).__name__ == "GraphDef":  # TensorFlow's class or TensorBoard's
        return bytes(cast(Any, source).SerializeToString())
    from rillet.formats.onnx.reader import parse

    return bytes(parse(source, "the model").SerializeToString())
