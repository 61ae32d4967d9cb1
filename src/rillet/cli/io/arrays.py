"""Reading and writing NumPy's files. Nothing is ever pickled or unpickled."""

import os
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from rillet.graph import Array, InputError, is_float
from rillet.model import Model
from rillet.runtime.edges import Translator
from rillet.support.files import replacing

T = TypeVar("T")

PIPE = "-"

_USER_DEFINED = 2  # of `dtype.isbuiltin`


def read_feeds(arguments: Sequence[str] | None, inputs: Collection[str]) -> dict[str, Array]:
    """The arrays that `FILE.npz`, `NAME=FILE.npy` and `FILE.npy` stand for."""
    return gather_feeds(arguments, inputs, read_file)


def read_numbers(arguments: Sequence[str] | None, model: Model) -> Mapping[str, Array]:
    """`read_feeds`, with strings as their codes."""
    return Translator(model.recipe.signature.edges).encoded(read_feeds(arguments, model.inputs))[0]


def gather_feeds(
    arguments: Sequence[str] | None, inputs: Collection[str], read: Callable[[str], T | dict[str, Array]]
) -> dict[str, T | Array]:
    """`read` gives what a path holds: one feed, or arrays by name."""
    feeds: dict[str, T | Array] = {}
    for argument in arguments or ():
        for name, feed in _read_feed(argument, inputs, read).items():
            if name in feeds:
                raise InputError(f'"{name}" is fed twice, the second time by "{argument}". Keep one.')
            feeds[name] = feed
    return feeds


def split_feed(argument: str, inputs: Collection[str]) -> tuple[str | None, str]:
    """An input's name, if there is one, and a path. Both may hold "=", so the model's own names decide."""
    name = max((name for name in inputs if argument.startswith(f"{name}=")), key=len, default=None)
    return name, argument if name is None else argument.removeprefix(f"{name}=")


def _read_feed(
    argument: str, inputs: Collection[str], read: Callable[[str], T | dict[str, Array]]
) -> Mapping[str, T | Array]:
    name, path = split_feed(argument, inputs)
    listed = ", ".join(f'"{name}"' for name in inputs) or "none"
    if name is None and "=" in argument and not os.path.lexists(argument):
        raise InputError(f'"{argument}" is no file, nor NAME=FILE for an input of the model. Its inputs are {listed}.')
    content = read(path)
    if isinstance(content, dict):
        if name is not None:
            raise InputError(f'"{path}" is an .npz file, whose arrays have names already. Leave out "{name}=".')
        return content
    if name is None and len(inputs) != 1:
        raise InputError(f'say which input "{path}" is for, as NAME={path}. The inputs are {listed}.')
    return {next(iter(inputs)) if name is None else name: content}


def read_file(path: str) -> Array | dict[str, Array]:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111  (Path's own raises for "~nobody")
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            return {name.removesuffix(".npy"): content[name] for name in content.zip.namelist()}
    except OSError as error:
        raise InputError(f'cannot read "{path}": {error.strerror or error}.') from None
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and its header's parser raise
        # NumPy takes any file that it does not know for a pickle, and advises unpickling it.
        cause = "it is not an .npy or .npz file of plain numbers" if "pickle" in str(error) else str(error).rstrip(".")
        is_audio = Path(path).suffix.lower() in (".wav", ".flac", ".ogg", ".mp3")
        advice = "Only rillet stream reads audio" if is_audio else "Write it again with numpy.save or numpy.savez"
        raise InputError(f'cannot read "{path}": {cause}. {advice}.') from None


def check_destination(path: Path, names: Collection[str]) -> None:
    """Refuse before the work is done what `write_arrays` could not write after it."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f'cannot write "{path}": its name must end in .npz, or in .npy for one output.')
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise InputError(
            f'cannot write "{path}": an .npy file holds one array, but there are {len(names)} outputs. '
            "Save to an .npz file, or choose one with --output."
        )
    check_folder(path)


def check_folder(path: Path) -> None:
    if not os.path.isdir(path.parent):  # noqa: PTH112  (Path's own raises for a name that is too long)
        raise InputError(f'cannot write "{path}": there is no folder "{path.parent}".')


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    check_destination(path, arrays)
    with whole_file(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, _storable(*arrays.values()), allow_pickle=False)
            return
        # numpy.savez takes names as keywords, so it cannot store "file" or "allow_pickle".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array), allow_pickle=False)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is written."""
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise InputError(f'cannot write "{path}": {error.strerror or error}.') from None


def _storable(array: Array) -> Array:
    """NumPy would store bfloat16 and the narrower types as opaque bytes. Widening them is exact."""
    if array.dtype.isbuiltin != _USER_DEFINED:
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)
