"""Inputs and outputs that are not tensors of numbers to the caller, though they are in the graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from rillet.graph.errors import Error


@dataclass(frozen=True)
class Edges:
    """In the graph a string is an int64, its position in `vocabulary`, and a list of dicts is a matrix."""

    vocabulary: tuple[str, ...] = ()
    """All the strings that the model states. Any other that is fed gets a later position, for that run."""
    string_inputs: tuple[str, ...] = ()
    string_outputs: tuple[str, ...] = ()
    maps: Mapping[str, tuple[int, ...] | tuple[str, ...]] = field(default_factory=dict)
    """The outputs that hold a dict for each row, each with the key of every column."""
    keeps_unknown: bool = False
    """Whether it matters which string outside the vocabulary was fed: one may be given back, or two compared."""

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def names(self) -> list[str]:
        return [*self.string_inputs, *self.string_outputs, *self.maps]

    def among(self, inputs: Collection[str], outputs: Collection[str]) -> Edges:
        return replace(
            self,
            string_inputs=tuple(name for name in self.string_inputs if name in inputs),
            string_outputs=tuple(name for name in self.string_outputs if name in outputs),
            maps={name: keys for name, keys in self.maps.items() if name in outputs},
        )

    def refusal(self, kind: type[Error], action: str) -> Error:
        return kind(
            f'cannot {action} this model: "{self.names[0]}" holds strings or dicts. '
            "Cut that off with inputs={...} or outputs=[...]."
        )

    def onnx_type(self, name: str) -> str | None:
        """As the standard spells it. None for a tensor of numbers."""
        if (keys := self.maps.get(name)) is not None:
            return f"seq(map({'string' if isinstance(keys[0], str) else 'int64'},tensor(float)))"
        return "tensor(string)" if name in self.names else None


NO_EDGES = Edges()
