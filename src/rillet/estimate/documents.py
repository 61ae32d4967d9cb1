"""YAML files that pydantic validates, with errors that give the file, the line and the field."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rillet.graph import Error, LoadError
from rillet.support.files import replacing

FilePath: TypeAlias = str | os.PathLike[str]

FORMAT = 1
"""The version of rillet's additions to GWR's formats. A file that does not say is of version 1."""

_PLAIN = {
    "extra_forbidden": "unknown key",
    "missing": "it is missing",
    "model_type": "it should be a mapping",
    "union_tag_not_found": "its {discriminator} is missing",
    "union_tag_invalid": "its {discriminator} should be one of {expected_tags}, not {tag!r}",
}
_QUANTITY = re.compile(r"(\d[\d_]*(?:\.\d+)?)\s*(?:([KMGTPkmgtp])(i?))?(B|b|bit)?")


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _bytes(value: object) -> object:
    """As in GWR, a small b is a bit."""
    if not isinstance(value, str):
        return _number(value)
    if value.lower().startswith("0x"):
        return int(value, 16)
    if not (found := _QUANTITY.fullmatch(value.strip())):
        raise ValueError("it should be a number of bytes, such as 4096, 0x1000, 64KiB or 10MB")
    amount, prefix, binary, unit = found.groups()
    scale: int = (1024 if binary else 1000) ** ("KMGTP".index(prefix.upper()) + 1 if prefix else 0)
    return int(Fraction(amount) * scale / (8 if unit in ("b", "bit") else 1))


Count: TypeAlias = Annotated[int, BeforeValidator(_number), Field(ge=0, lt=1 << 64)]
Positive: TypeAlias = Annotated[Count, Field(ge=1)]
Address: TypeAlias = Annotated[int, BeforeValidator(_bytes), Field(ge=0, lt=1 << 64)]
Bytes: TypeAlias = Annotated[Address, Field(ge=1)]
Number: TypeAlias = Annotated[float, BeforeValidator(_number)]
Ticks: TypeAlias = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
Speed: TypeAlias = Annotated[Number, Field(gt=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Document(Section):
    what: ClassVar[str]

    rillet_format: Positive | None = None

    @classmethod
    def load(cls, path: FilePath) -> Self:
        try:
            loader = _Loader(Path(path).read_bytes())
            tree = loader.get_single_node()
            content = tree and loader.construct_document(tree)
        except OSError as error:
            raise LoadError(f'cannot read the {cls.what} "{path}": {error.strerror}.') from None
        except (yaml.YAMLError, ValueError) as error:
            cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
            raise LoadError(f'the {cls.what} "{path}" is not valid YAML: {cause}.') from None
        if not isinstance(content, dict):
            raise LoadError(f'"{path}" is not a {cls.what}: it should be a YAML mapping with keys at its top.')
        return cls._checked(content, f'the {cls.what} "{path}"', tree)

    @classmethod
    def of(cls, content: Mapping[str, Any]) -> Self:
        """From what a file would hold."""
        return cls._checked(dict(content), f"the {cls.what}", None)

    @classmethod
    def _checked(cls, content: dict[str, Any], title: str, tree: Any) -> Self:
        if isinstance(version := content.get("rillet_format"), int) and version > FORMAT:
            raise LoadError(f"{title} has rillet_format {version}, but this rillet reads {FORMAT}. Upgrade rillet.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise LoadError(f"{title}{_complaint(error, content, tree)}.") from None

    def save(self, path: FilePath) -> None:
        write_text(path, self.as_yaml())

    def as_yaml(self) -> str:
        content = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        return yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False, default_flow_style=None)


class Mistake(ValueError):
    """What is wrong with a field that only the whole document can judge."""

    def __init__(self, field: Sequence[str | int], cause: str) -> None:
        super().__init__(cause)
        self.field = tuple(field)


def require_distinct(section: str, key: str, names: Iterable[str]) -> None:
    seen = set()
    for i, name in enumerate(names):
        if name in seen:
            raise Mistake((section, i, key), f'"{name}" is used twice')
        seen.add(name)


def write_text(path: FilePath, text: str) -> None:
    try:
        with replacing(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise Error(f'cannot write "{path}": {error.strerror}.') from None


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would let the last of two equal keys win."""
        if not hasattr(node, "is_merged"):
            keys = [key.value for key, _ in node.value]
            if repeated := [key for i, (key, _) in enumerate(node.value) if key.value in keys[:i]]:
                raise yaml.MarkedYAMLError(None, None, f'"{repeated[0].value}" is given twice', repeated[0].start_mark)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        node.is_merged = True  # type: ignore[attr-defined]  # its own keys now follow those that they override
        super().flatten_mapping(node)


def _complaint(error: ValidationError, content: Any, tree: Any) -> str:
    """About an unknown key if there is one, since a misspelling also makes the right key missing."""
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    cause, location = first.get("ctx", {}).get("error"), first["loc"]
    location += cause.field if isinstance(cause, Mistake) else ()
    field, line = "", tree and tree.start_mark.line
    for part in location:
        if isinstance(content, list | tuple) and isinstance(part, int) and part < len(content):
            field, content, tree = f"{field}[{part}]", content[part], tree and tree.value[part]
            line = tree and tree.start_mark.line
        elif isinstance(content, Mapping) and part in content:
            field, content = f"{field}.{part}", content[part]
            if pairs := [pair for pair in (tree.value if tree else ()) if pair[0].value == str(part)]:
                tree, line = pairs[-1][1], pairs[-1][0].start_mark.line
        elif first["type"] == "missing" and part is location[-1]:
            field += f".{part}"
    message = str(cause or _PLAIN.get(first["type"], "").format(**first.get("ctx", {})))
    message = message or first["msg"].replace("Input", "it", 1)
    if isinstance(first["input"], str | int | float) and first["type"] != "extra_forbidden":
        message += f", not {first['input']!r}"
    place = "" if line is None else f", line {line + 1}"
    return f"{place}, {field.lstrip('.')}: {message}" if field else f": {message}"
