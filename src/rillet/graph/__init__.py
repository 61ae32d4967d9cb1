"""Dims, facts, nodes, graphs, patches and the `Op` protocol."""

from rillet.graph.dims import Dim, Expr, Shape
from rillet.graph.errors import CompileError, Error, InputError, LoadError, ShapeError, StreamError
from rillet.graph.facts import Array, DType, Fact, PartialFact
from rillet.graph.graph import Graph, Input, Node, Op, Wire
from rillet.graph.patches import Journal, Rules, has_one_reader, readers_of
from rillet.graph.scope import Guard, Scope
from rillet.graph.traits import Axes, Cost, Reads, Validation

__all__ = [
    "Array", "Axes", "CompileError", "Cost", "DType", "Dim", "Error", "Expr", "Fact", "Graph", "Guard", "Input",
    "InputError", "Journal", "LoadError", "Node", "Op", "PartialFact", "Reads", "Rules", "Scope", "Shape",
    "ShapeError", "StreamError", "Validation", "Wire", "has_one_reader", "readers_of",
]  # fmt: skip
