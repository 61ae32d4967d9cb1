"""Dims, facts, nodes, graphs, patches and the `Op` protocol."""

from rillet.graph.dims import Dim, Expr, Shape
from rillet.graph.errors import CompileError, Error, InputError, LoadError, ShapeError, StreamError, missing_extra
from rillet.graph.facts import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U64,
    Array,
    DType,
    Fact,
    Name,
    PartialFact,
    dtype_named,
    is_float,
    parse_fact,
    solve_sizes,
    unnamed_size,
)
from rillet.graph.graph import Graph, Input, Node, Op, Wire, ancestry, next_serial
from rillet.graph.patches import Journal, Rules, has_one_reader, readers_of
from rillet.graph.scope import Guard, Scope
from rillet.graph.streaming import LENGTH, POSITION, Pulsing, State, Timeline
from rillet.graph.traits import Axes, Cost, Reads, Validation

__all__ = [
    "BOOL", "F32", "F64", "I32", "I64", "LENGTH", "POSITION", "U64", "Array", "Axes", "CompileError", "Cost", "DType",
    "Dim", "Error", "Expr", "Fact", "Graph", "Guard", "Input", "InputError", "Journal", "LoadError", "Name", "Node",
    "Op", "PartialFact", "Pulsing", "Reads", "Rules", "Scope", "Shape", "ShapeError", "State", "StreamError",
    "Timeline", "Validation", "Wire", "ancestry", "dtype_named", "has_one_reader", "is_float", "missing_extra",
    "next_serial", "parse_fact", "readers_of", "solve_sizes", "unnamed_size",
]  # fmt: skip
