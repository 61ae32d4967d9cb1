"""A tensor's spellings: its own name, a signature's key, or `signature/key`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rillet.formats.common.refusals import quoted, unknown_tensor
from rillet.formats.tflite.contents import Contents, Subgraph, Tensor
from rillet.graph import LoadError
from rillet.graph.facts import Name

_DEFAULT = "serving_default"


class Names:
    """Each signature has a subgraph of its own. The outputs that are asked for choose among them."""

    def __init__(self, contents: Contents, outputs: Sequence[str]) -> None:
        self._signatures = dict(sorted(contents.signatures.items(), key=lambda item: item[0] != _DEFAULT))
        preferred = [self._signatures[_DEFAULT].subgraph] if _DEFAULT in self._signatures else []
        self._subgraphs = [*preferred, contents.main, *(x.subgraph for x in self._signatures.values())]
        self.subgraph = max(self._subgraphs, key=lambda x: len(self._spellings(x, "output").keys() & set(outputs)))

    def _keys(self, subgraph: Subgraph, role: str) -> dict[str, Tensor]:
        return {
            spelling: tensor
            for name, signature in reversed(self._signatures.items())
            if signature.subgraph is subgraph
            for key, tensor in signature.keys[role].items()
            for spelling in (key, f"{name}/{key}")
        }

    def _spellings(self, subgraph: Subgraph, role: str) -> dict[str, Tensor]:
        """A key comes before the name of an inner tensor, but not before that of an input or output."""
        ends = subgraph.inputs if role == "input" else subgraph.outputs
        return {x.name: x for x in subgraph.tensors} | self._keys(subgraph, role) | {x.name: x for x in ends}

    def tensors(self, role: str, names: Iterable[str]) -> dict[str, Tensor]:
        known = self._spellings(self.subgraph, role)
        for name in names:
            if name not in known:
                raise self._unknown(role, name, known)
        return {name: known[name] for name in names}

    def _unknown(self, role: str, name: str, known: Iterable[str]) -> LoadError:
        if any(name in self._spellings(other, role) for other in self._subgraphs):
            return LoadError(f'"{name}" belongs to another signature. Load each one by itself, with its outputs=[...].')
        usual = [tensor.name for tensor in (self.subgraph.inputs if role == "input" else self.subgraph.outputs)]
        usual += [f"{signature}/{key}" for signature, x in self._signatures.items() for key in x.keys[role]]
        return unknown_tensor(role, name, known, f"It has {quoted(usual)}.")

    def input_names(self, inputs: Sequence[Tensor], asked: dict[Tensor, str]) -> list[Name]:
        """Each as the user spelled it, or else by its own name."""
        known, names = self._spellings(self.subgraph, "input"), [asked.get(tensor, tensor.name) for tensor in inputs]
        return [
            Name(name, [spelling for spelling, other in known.items() if other is tensor and spelling not in names])
            for name, tensor in zip(names, inputs, strict=True)
        ]
