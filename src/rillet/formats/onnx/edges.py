"""Takes strings and maps out of the main graph, which leaves a graph of numbers and its `Edges`.

Every string becomes its position in one vocabulary, so operators that move or compare strings work on integers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rillet.formats.common.refusals import malformed, unsupported
from rillet.formats.onnx.blocks import Block, Call
from rillet.formats.onnx.messages import TensorProto
from rillet.formats.onnx.operators.ml.words import Word
from rillet.formats.onnx.registry import qualified
from rillet.graph import I64, Array, scope
from rillet.graph.edges import NO_EDGES, Edges

_ML = "ai.onnx.ml"
_MOVING = (
    "Compress Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile Transpose "
    f"Unsqueeze Where {_ML}.ArrayFeatureExtractor"
)
_READING = f"Equal Shape Size {_ML}.CategoryMapper {_ML}.LabelEncoder {_ML}.OneHotEncoder"
_DEFAULT_STRING = "_Unused"


def without_edges(block: Block, string_inputs: Collection[str]) -> tuple[Block, Edges]:
    finder = _Finder(block, string_inputs)
    constants = {name: finder.constant(name, x) if x.dtype.hasobject else x for name, x in block.constants.items()}
    calls = []
    for call in block.calls:
        with scope.origin(call.name):
            calls.append(finder.translated(call))
    edges = Edges(
        tuple(map(str, finder.words)),
        tuple(string_inputs),
        tuple(name for name in block.outputs if name in finder.strings),
        {name: finder.maps[name] for name in block.outputs if name in finder.maps},
        finder.compares_unknown or not finder.fed.isdisjoint(block.outputs),
    )
    return replace(block, calls=calls, constants=constants), edges or NO_EDGES


class _Finder:
    """Follows strings and maps through the calls, in order."""

    def __init__(self, block: Block, string_inputs: Iterable[str]) -> None:
        self.words: dict[str, Word] = {}
        self.strings = set(string_inputs)
        self.fed = set(self.strings)
        """The tensors that may hold strings from outside the vocabulary."""
        self.compares_unknown = False
        self.maps: dict[str, tuple[Any, ...]] = {}
        for call in reversed(block.calls):  # first, so that the code of a label is the number of its class
            if call.domain == _ML and isinstance(labels := call.attributes.get("classlabels_strings"), list):
                self._coded(labels)

    def _coded(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._coded, value))
        return self.words.setdefault(value, Word(value, len(self.words))) if isinstance(value, str) else value

    def _codes(self, strings: Array) -> Array:
        return np.array([self._coded(word).code for word in strings.flat], I64).reshape(strings.shape)

    def constant(self, name: str, strings: Array) -> Array:
        self.strings.add(name)
        return self._codes(strings)

    def translated(self, call: Call) -> Call:
        operator = "" if call.function else qualified(call.domain, call.operator)
        read = self.strings.intersection(call.reads)
        if maps := self.maps.keys() & call.reads if self.maps else ():
            if operator != "Identity":
                raise unsupported("the result of a ZipMap can only be an output")
            self.maps[call.outputs[0]] = self.maps[min(maps)]
        if operator == "Constant" and (strings := _strings_in(call)) is not None:
            return replace(call, attributes={"value": self.constant(call.outputs[0], strings)})
        if operator == f"{_ML}.ZipMap":
            keys = call.attributes.get("classlabels_strings") or call.attributes.get("classlabels_int64s")
            if not isinstance(keys, list):
                raise malformed("it has no labels")
            self.maps[call.outputs[0]] = tuple(keys)
            return call
        if any(map(_makes_maps, _bodies(call))):
            raise unsupported("it holds a ZipMap, which can only be in the main graph")
        if read and operator == "Cast" and call.attributes.get("to") == TensorProto.STRING:
            call, operator = replace(call, operator="Identity", attributes={}), "Identity"
        if read and operator in _MOVING.split():
            self.strings.update(call.outputs)
            self.fed.update(call.outputs if read & self.fed else ())
        elif read and operator not in _READING.split():
            raise unsupported(f"{call.operator} of strings is not supported")
        elif read and operator == "Equal":
            self.compares_unknown |= self.fed.issuperset(call.inputs)
        return self._with_words(call, reads_strings=bool(read)) if operator.startswith(_ML) else call

    def _with_words(self, call: Call, *, reads_strings: bool) -> Call:
        given = {
            name.replace("_tensor", "_strings") if _holds_strings(x) else name: x for name, x in call.attributes.items()
        }
        given |= {name: x.ravel().tolist() for name, x in given.items() if _holds_strings(x)}
        if defaults := given.pop("default_strings", None):
            given["default_string"] = defaults[0]
        is_two_way = call.operator == "CategoryMapper" or "classes_strings" in given
        if is_two_way:
            given = _one_way(given, from_strings=reads_strings)
            call = replace(call, domain=_ML, operator="LabelEncoder")
        has_keys = bool(given.get("keys_strings") or given.get("cats_strings"))
        if call.operator.endswith("Encoder") and has_keys != reads_strings:
            raise malformed("its input and its keys are not both strings")
        if given.get("values_strings"):
            given.setdefault("default_string", _DEFAULT_STRING)
        else:
            given.pop("default_string", None)
        if given.get("values_strings") or given.get("classlabels_strings"):
            self.strings.add(call.outputs[0])
        words = {name: self._coded(x) for name, x in given.items() if name.endswith(("_string", "_strings"))}
        return replace(call, attributes=given | words)


def _bodies(call: Call) -> list[Block]:
    return [x for x in (call.function, *call.attributes.values()) if isinstance(x, Block)]


def _makes_maps(block: Block) -> bool:
    return any(call.operator == "ZipMap" or any(map(_makes_maps, _bodies(call))) for call in block.calls)


def _holds_strings(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _strings_in(constant: Call) -> Array | None:
    for name, value in constant.attributes.items():
        if name in ("value_string", "value_strings") or _holds_strings(value):
            return np.array(value, object)
    return None


def _one_way(attributes: dict[str, Any], *, from_strings: bool) -> dict[str, Any]:
    """The attributes of today's LabelEncoder, for the older operators that map either way by their input's type."""
    strings = attributes.pop("cats_strings", None) or attributes.pop("classes_strings", [])
    numbers = attributes.pop("cats_int64s", list(range(len(strings))))
    source, target = ("keys", "values") if from_strings else ("values", "keys")
    # Of two equal keys these take the last, and LabelEncoder the first.
    return attributes | {f"{source}_strings": strings[::-1], f"{target}_int64s": numbers[::-1]}
