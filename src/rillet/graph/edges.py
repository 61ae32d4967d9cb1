"""Inputs and outputs that are not plain tensors to the caller, though they are in the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from rillet.graph.errors import Error


class Squeezed(str):
    """The name of an output that lacks `axis` whenever that has size 1. Only importing a graph finds this out."""

    axis: int

    def __new__(cls, name: str, axis: int = 0) -> Squeezed:
        made = super().__new__(cls, name)
        made.axis = axis
        return made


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
    squeezed: Mapping[str, int] = field(default_factory=dict)
    """The outputs whose rank the data decide, each with the axis that it lacks at size 1."""

    def __bool__(self) -> bool:
        return bool(self.names or self.squeezed)

    @property
    def names(self) -> list[str]:
        return [*self.string_inputs, *self.string_outputs, *self.maps]

    def among(self, inputs: Collection[str], outputs: Collection[str]) -> Edges:
        return replace(
            self,
            string_inputs=tuple(name for name in self.string_inputs if name in inputs),
            string_outputs=tuple(name for name in self.string_outputs if name in outputs),
            maps={name: keys for name, keys in self.maps.items() if name in outputs},
            squeezed={name: axis for name, axis in self.squeezed.items() if name in outputs} | squeezed_among(outputs),
        )

    def refusal(self, kind: type[Error], action: str) -> Error:
        cause = f'"{self.names[0]}" holds strings or dicts' if self.names else f'"{min(self.squeezed)}" varies in rank'
        return kind(f"cannot {action} this model: {cause}. Cut that off with inputs={{...}} or outputs=[...].")

    def onnx_type(self, name: str) -> str | None:
        """As the standard spells it. None for a tensor of numbers."""
        if (keys := self.maps.get(name)) is not None:
            return f"seq(map({'string' if isinstance(keys[0], str) else 'int64'},tensor(float)))"
        return "tensor(string)" if name in self.names else None


def squeezed_among(outputs: Iterable[str]) -> dict[str, int]:
    return {str(name): name.axis for name in outputs if isinstance(name, Squeezed)}


NO_EDGES = Edges()
