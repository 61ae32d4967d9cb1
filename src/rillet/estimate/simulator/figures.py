"""The figures that a simulation yields, which `results.py` computes and `pages.py` draws."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class NodeEstimate:
    """One kernel, over all its pieces and all the trips of the loops around it."""

    name: str
    origins: tuple[str, ...]
    """The model's nodes that are fused in it."""
    ticks: float
    """How far it moves the end of the run. Those of all nodes add up to the whole, less the call's overhead."""
    compute_ticks: float
    transfer_ticks: float
    flops: int
    bytes: int
    bound: str
    """What its pieces spend the longest on: "compute", "transfer" or "overhead"."""
    elements: tuple[str, ...]


class Span(NamedTuple):
    element: str
    kind: str
    name: str
    start: float
    end: float


class Totals(Protocol):
    ticks: int
    seconds: float
    unknown: tuple[str, ...]
    utilisation: dict[str, float]
    nodes: list[NodeEstimate]
