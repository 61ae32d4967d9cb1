"""Tensors as functions of position.

A tensor that depends only on constants and sizes is a function of its own indices. `Positions` finds it, as a tree of
linear conditions with dims for leaves: a piecewise quasi-affine function. For `min(arange(T) + 2, T - 1)` that is

    Select(T-3-p, p+2, T-1)        for 0 <= p < T

however the file spells it. Importers ask for the sizes that take a detour through floats, decluttering asks which
gathers are views, and pulsing asks how far a mask or an index reaches.
"""

from rillet.ops.positions.analysis import Formula, Positions, positions_in_scope
from rillet.ops.positions.regions import Region
from rillet.ops.positions.trees import Select, Tree

__all__ = ["Formula", "Positions", "Region", "Select", "Tree", "positions_in_scope"]
