"""Where a model comes from: a path, the Hugging Face hub, bytes, or a model already in memory."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeAlias

from rillet.graph import LoadError, missing_extra

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"

_HUB = "hf://"
_HUB_REPOSITORY = re.compile(r"(models|datasets|spaces|kernels)--.+")
_SAVED_MODELS = "saved_model.pb", "saved_model.pbtxt"
_SAVED_MODEL_PARTS = *_SAVED_MODELS, "fingerprint.pb", "keras_metadata.pb", "variables/**/*", "assets*/**/*"
_MOST_LINKS = 40  # as many as Linux follows


def resolve(source: Source) -> Path | None:
    """The local file that holds the model, downloaded if need be. None for a model in memory."""
    if isinstance(source, str) and source.startswith(_HUB):
        return _download(source)
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(os.fsdecode(source))
    try:
        for file in (path, *(path / name for name in _SAVED_MODELS)):
            if file.is_file():
                return file
        cause = "it is a folder with no saved_model.pb in it" if path.is_dir() else "there is no such file"
    except OSError as error:
        cause = str(error.strerror)
    raise LoadError(f'cannot read "{path}": {cause}. Give the path of a model, or hf://owner/repo/file.')


def _download(address: str, beside: PurePosixPath | None = None) -> Path:
    """The file at `address`, or another by its path from that one's folder."""
    try:
        from huggingface_hub import hf_hub_download, parse_hf_uri
    except ImportError:
        raise LoadError(f'reading "{address}" needs {missing_extra("hub")}') from None
    way_out = "Write hf://owner/repo/file, or hf://owner/repo@revision/file."
    try:
        uri = parse_hf_uri(address)
    except ValueError as error:
        raise LoadError(f'cannot read "{address}": {_first_line(error)}. {way_out}') from None
    if uri.is_bucket or not uri.path_in_repo:
        raise LoadError(f'cannot read "{address}": it names no file of a repository. {way_out}')
    file = str(PurePosixPath(uri.path_in_repo).parent / beside) if beside else uri.path_in_repo
    try:
        return Path(hf_hub_download(uri.id, file, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # the hub's client passes on whatever its HTTP library raises
        what = f'"{file}" for "{address}"' if beside else f'"{address}"'
        raise LoadError(
            f"cannot download {what}: {_first_line(error)}. Check the address and the connection."
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ")


def files_of(model: Path, locations: Iterable[str]) -> list[Path]:
    """The model's own file, its external data, and the rest of a SavedModel's folder."""
    parts = _SAVED_MODEL_PARTS if model.name in _SAVED_MODELS else ()
    named = (model.parent / _relative(location) for location in locations)
    return [model, *named, *(path for pattern in parts for path in model.parent.glob(pattern))]


def file_beside(address: str, model: Path, location: str) -> Path:
    """A file of weights that the model names. A model must not be able to read anything outside its folder."""
    relative = _relative(location)
    if relative.parts and not relative.is_absolute() and ".." not in relative.parts:
        if address.startswith(_HUB):
            return _download(address, relative)
        path = model.parent / relative
        target = _real(path)
        # Stores that go by content link a model and its weights alike into one folder of blobs.
        is_beside = target.is_relative_to(_real(model.parent)) or target.parent == _real(model).parent
        if is_beside or any(_is_blob_of(repository, path) for repository in _hub_repositories(model)):
            return target
    raise LoadError(f'"{model}" keeps weights in "{location}", outside its folder. Move them beside it and save again.')


def _relative(location: str) -> PurePosixPath:
    return PurePosixPath(location.replace("\\", "/"))


def _real(path: Path) -> Path:
    """`Path.resolve` raises for a loop of links."""
    return Path(os.path.realpath(path))


def _links(path: Path) -> Iterator[Path]:
    """Each path on the way from `path` to the file that it stands for."""
    for _ in range(_MOST_LINKS):
        yield (path := _real(path.parent) / path.name)
        if not os.path.islink(path):  # noqa: PTH114  (Path's own raises for a name that is too long)
            return
        path = path.parent / path.readlink()


def _hub_repositories(model: Path) -> set[Path]:
    """The folders of the hub's cache that have this model in a snapshot."""
    above = {folder.parent for path in _links(model) for folder in path.parents if folder.name == "snapshots"}
    return {folder for folder in above if _HUB_REPOSITORY.fullmatch(folder.name)}


def _is_blob_of(repository: Path, path: Path) -> bool:
    """A snapshot links into its repository's blobs, which may link on into the blobs that all repositories share."""
    links = list(_links(path))
    own, shared = repository / "blobs", repository.parent / "blobs" / links[-1].name[:2]
    return any(link.parent == own for link in links) and links[-1].parent in (own, shared) and links[-1] == _real(path)
