"""What PyTorch assumed of the sizes while it traced, as guards.

A trace holds only for sizes that take the same path through the module's Python, and the ONNX exporter drops the
conditions for that. Those that only PyTorch's own tests for sizes of 0 and 1 left are dropped here too, as
`torch.export` drops them.
"""

from __future__ import annotations

import ast
import operator
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._sympy.printers import PythonPrinter

from rillet.formats.onnx.places import users_line
from rillet.graph import Dim, Guard, LoadError, dims

_REASON = "PyTorch traced the module only for some sizes, so export it again with these as fixed ones"
_SMALL = range(-1, 3)
_SOURCE = re.compile(r"L((?:\[[^\]]+\])+)\.size\(\)\[(\d+)\]")
"""An axis of an input in a saved program's conditions, as in `L['x'].size()[1]`."""
_ARITHMETIC: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: dims.floor_divide,
    ast.Mod: lambda a, b: a - dims.floor_divide(a, b) * b,
}


class Assumption(NamedTuple):
    condition: str
    """In Python, over PyTorch's symbols."""
    line: str
    is_users: bool = False
    """Whether the module's own code tested it."""


def shapes_of(program: Any) -> dict[str, list[Any]]:
    """Of the tensors that are fed, by the names of their placeholders. A size is an int or a `SymInt`."""
    nodes = (node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    return {node.name: list(x.shape) for node in nodes if isinstance(x := node.meta.get("val"), torch.Tensor)}


def size_of(size: Any) -> Dim:
    return size if isinstance(size, int) else _dim(ast.parse(_printed(size.node.expr), mode="eval").body)


def assumptions_of(program: Any, *, with_ranges: bool = False) -> Iterator[Assumption]:
    """`with_ranges` adds the limits that the program's author gave its sizes."""
    shapes = shapes_of(program)
    sizes = [size for shape in shapes.values() for size in shape if not isinstance(size, int)]
    if not sizes:
        return
    environment, own = sizes[0].node.shape_env, {symbol for size in sizes for symbol in size.node.expr.free_symbols}
    for guard in environment.guards:
        yield Assumption(_printed(environment.replace(guard.expr)), *_line_of(guard.sloc))
    if not environment.guards:  # a program that was saved and loaded has them as text
        for text in getattr(program, "_guards_code", ()):
            yield Assumption(_SOURCE.sub(lambda found: _axis(found, shapes), text), "the program")
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        check = getattr(node.args[0], "meta", {}).get("val")
        if isinstance(check, torch.SymBool) and check.node.expr.free_symbols <= own:
            yield Assumption(_printed(check.node.expr), users_line(node.stack_trace or "") or "the program")
    for symbol, limits in program.range_constraints.items() if with_ranges else ():
        if symbol.free_symbols <= own:
            yield Assumption(f"{_printed(symbol)} >= {limits.lower}", "the program")
            if limits.upper.is_Integer:
                yield Assumption(f"{_printed(symbol)} <= {limits.upper}", "the program")


def line_that_fixed(program: Any, size: int) -> str:
    """Where a size that was free came to be this number, or else nothing."""
    values = (node.meta.get("val") for node in program.graph.nodes)
    modes = (mode for x in values if (mode := getattr(x, "fake_mode", None)) and mode.shape_env)
    guards: list[Any] = next((mode.shape_env.guards for mode in modes), [])
    return next((_line_of(g.sloc)[0] for g in guards if _printed(g.expr).endswith(f" == {size}")), "")


def guard_for(assumption: Assumption) -> Guard | None:
    tree, origin = ast.parse(assumption.condition, mode="eval").body, assumption.line
    if not assumption.is_users and _is_about_small_sizes(tree):
        return None
    try:
        match tree:
            case ast.Compare(left, [ast.Eq()], [right]):
                return Guard(_dim(left), _dim(right), True, origin, _REASON)
            case ast.Compare(left, [ast.GtE() | ast.Gt() as order], [right]):
                return Guard(_dim(left), _dim(right) + isinstance(order, ast.Gt), False, origin, _REASON)
            case ast.Compare(left, [ast.LtE() | ast.Lt() as order], [right]):
                return Guard(_dim(right) - isinstance(order, ast.Lt), _dim(left), False, origin, _REASON)
        return Guard(_slack(tree), 0, False, origin, _REASON)
    except ValueError:
        raise LoadError(
            f"{origin}: the trace holds only if {assumption.condition}, which rillet cannot check. "
            "Export with fixed sizes, or compute that in whole numbers."
        ) from None


def _is_about_small_sizes(tree: ast.expr) -> bool:
    """PyTorch's operators ask whether sizes and strides differ, and whether a tensor has more than one element."""
    match tree:
        case ast.BoolOp(ast.Or(), parts):
            return any(map(_is_about_small_sizes, parts))
        case ast.BoolOp(ast.And(), parts):
            return all(map(_is_about_small_sizes, parts))
        case ast.Compare(_, [ast.NotEq()]):
            return True
        case ast.Compare(least, [ast.Lt() | ast.LtE()]) | ast.Compare(_, [ast.Gt() | ast.GtE()], [least]):
            return ast.unparse(least) in map(str, _SMALL)
    return False


def _slack(tree: ast.expr) -> Dim:
    """Not negative just where the condition holds."""
    match tree:
        case ast.Constant(bool(holds)):
            return holds - 1
        case ast.BoolOp(junction, parts):
            return reduce(dims.minimum if isinstance(junction, ast.And) else dims.maximum, map(_slack, parts))
        case ast.UnaryOp(ast.Not(), operand):
            return -1 - _slack(operand)
        case ast.Compare(left, [relation], [right]):
            excess = _dim(left) - _dim(right)
            distance = dims.maximum(excess, -excess)
            orders = {ast.GtE: excess, ast.Gt: excess - 1, ast.LtE: -excess, ast.Lt: -excess - 1}
            return {**orders, ast.Eq: -distance, ast.NotEq: distance - 1}[type(relation)]
    raise ValueError(ast.unparse(tree))


def _dim(tree: ast.expr) -> Dim:
    match tree:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name):
            return dims.symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_dim(operand)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
            return dims.product([_dim(base)] * power)
        case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
            return _ARITHMETIC[type(operation)](_dim(left), _dim(right))
        case ast.Call(ast.Name("min" | "max" as name), parts):
            return reduce(dims.minimum if name == "min" else dims.maximum, map(_dim, parts))
        case ast.Call(ast.Attribute(_, "floor" | "ceil" as name), [ast.BinOp(left, ast.Div(), right)]):
            return (dims.floor_divide if name == "floor" else dims.ceil_divide)(_dim(left), _dim(right))
    raise ValueError(ast.unparse(tree))


def _printed(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def _axis(found: re.Match[str], shapes: Mapping[str, list[Any]]) -> str:
    """A placeholder is named after the path to its tensor."""
    shape = shapes.get("_".join(re.findall(r"\w+", found[1])).lower())
    if shape is None:
        return found[0]
    size = shape[int(found[2])]
    return f"({size if isinstance(size, int) else _printed(size.node.expr)})"


def _line_of(location: Any) -> tuple[str, bool]:
    """As in `model.py:41`, and whether that is outside PyTorch, whose files it gives from its own folder."""
    place = location.framework_loc
    is_frame = isinstance(place, traceback.FrameSummary)
    file, _, number = (f"{place.filename}:{place.lineno}" if is_frame else str(place).partition(" in ")[0]).rpartition(
        ":"
    )
    folder = Path(torch.__file__).parent
    is_torchs = (folder / file).is_relative_to(folder) and (folder / file).exists()
    return f"{'torch/' * is_torchs}{Path(file).name}:{number}", not is_torchs
