"""Everything public, as text. After a deliberate change, run this file to write surface.txt again."""

import enum
import inspect
import re
import typing
from functools import partial
from pathlib import Path

import numpy as np
import typer

import rillet
from rillet.cli import app

LISTING = Path(__file__).with_name("surface.txt")

INTERNAL = {
    "CFunction": "address symbol",
    "Cost": "operations",
    "Graph": """binders bound_symbols carried check_feeds close cost fed free_symbols given_sizes guards input_names
        output_names pulsing readers results scope sizes_of states validation with_sizes""",
    "Journal": "is_full last_patch",
    "MiniOp": "gives has_poles on_sizes operates_in signature",
    "Model": "recipe",
    "Node": "depth rebuilt serial symbols",
    "Op": "binds bound_sizes eval_sizes free_symbols is_foldable is_wrapper overlaps with_sizes",
    "Operator": "attributes_for backward_function build checked_gradients function shape_rules state_rules takes",
    "PartialFact": "completed",
    "Platform": "hardware",
    "Program": "executable_for general run_numbers",
    "Quantized": "has_grid is_bytes is_even_along moved of rises wire",
    "Reads": "is_same_position",
    "Rules": "apply matching table",
    "Wire": "axes axis narrow pick reduce slice slot symbolic_value through_numpy with_rank",
}
"""Members that the compiler's own folders share, and so have no underscore. The manual leaves them out."""

HANDED_OUT = {
    "BackendRep", "Context", "Graph", "Model", "Node", "Operator", "Part", "Platform", "Pool", "PooledStream",
    "Program", "Stream", "Wire",
}  # fmt: skip
"""Exported for annotations and `isinstance`. Only rillet calls their constructors."""


def listing():
    modules = (rillet, rillet.audio, rillet.extend, rillet.onnx_backend)
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    samples = list(_samples())
    kinds = [type(sample) for sample in samples if not isinstance(sample, rillet.extend.Operator | rillet.extend.Wire)]
    returned = {f"(returned) {kind.__name__}": kind for kind in kinds if kind not in exported.values()}
    entries = [_entry(name, thing, samples) for name, thing in (exported | returned).items()]
    entries += [[f"rillet.ort.install{_signature(rillet.ort.install)}"]]  # the rest is onnxruntime's: see tests/ort
    entries += [_command("rillet", typer.main.get_command(app))]
    entries += [_command(f"rillet {name}", command) for name, command in sorted(commands().items())]
    return "".join(f"{line}\n" for entry in entries for line in entry)


def commands():
    return typer.main.get_command(app).commands


def _samples():
    """One of each object that users are handed, since only an instance shows what `__init__` sets."""
    weights = np.ones((4, 4), np.float32)
    model = rillet.trace(lambda x: {"y": x @ weights}, {"x": "T,4"})
    program = model.pulse("T").compile()
    platform = rillet.Platform.load("raspberry-pi-5")
    cost, estimate = model.cost(T=2), model.estimate(platform, T=2)
    report = model.quantize([{"x": weights}]).quantization
    (node,) = {wire.producer for wire in model.recipe.core_graph.outputs}
    yield from (model, model.inputs["x"], rillet.graph.PartialFact(None, None), program, program.stream())
    yield from (pool := program.pool(1), pool.stream())
    yield from (cost, cost.known, estimate, estimate.nodes[0], estimate.tasks[0], report, report.layers[0], platform)
    yield from (rillet.op("acme::Same")(lambda x: x), rillet.extend.Rules(), rillet.extend.Journal())
    operation = rillet.extend.Operation(node.op, [rillet.Fact(weights.dtype, (4, 4))] * 2)
    yield from (operation, operation.part())
    yield from (node, node.outputs[0], rillet.LoadError("a message"))


def _entry(name, thing, samples):
    if not inspect.isclass(thing):
        return [name + (_signature(thing) if inspect.isroutine(thing) or isinstance(thing, partial) else "")]
    if issubclass(thing, enum.Enum):
        return [f"{name}: {', '.join(thing.__members__)}"]
    own = [kind for kind in thing.__mro__ if kind.__module__.startswith("rillet")]
    members = {member for kind in own for member in (*vars(kind), *inspect.get_annotations(kind))}
    instances = [x for x in samples if type(x) is thing or (inspect.isabstract(thing) and isinstance(x, thing))]
    members |= {member for x in instances for member in getattr(x, "__dict__", ())}
    members -= {member for kind in own for member in INTERNAL.get(kind.__name__, "").split()}
    lines = [f"    .{member}{_use(thing, member)}" for member in sorted(members) if _is_public(member)]
    if issubclass(thing, Exception):
        return [f"{name}, a kind of {thing.__base__.__name__}", *lines]
    is_constructed = name.startswith("rillet") and thing.__name__ not in HANDED_OUT
    return [name + (_signature(thing) if is_constructed else ""), *lines]


def _is_public(member):
    return not member.startswith("_") or member == "__call__"


def _use(kind, member):
    found = getattr(kind, member, None)
    return _signature(found) if inspect.isfunction(found) or inspect.ismethod(found) else ""


def _signature(function):
    """Names, kinds and defaults, which is what a caller can depend on."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r"<[^>]*>", "...", text)


def _command(name, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    words = [(p.metavar if p.required else f"[{p.metavar}]") + "..." * (p.nargs < 0) for p in arguments]
    hints = typing.get_type_hints(inspect.unwrap(command.callback))
    options = sorted(_option(p, hints[p.name]) for p in command.params if p not in arguments)
    return [" ".join(["$", name, *words]), *options]


def _option(option, hint):
    choices = [choice for kind in (hint, *typing.get_args(hint)) if isinstance(kind, enum.EnumType) for choice in kind]
    value = "|".join(choices) or option.metavar or ""
    notes = ["required"] * option.required + ["repeatable"] * option.multiple
    notes += [] if option.is_flag or option.default is None else [f"default {option.default}"]
    return f"    {' '.join(option.opts)} {value}".rstrip() + (f" ({', '.join(notes)})" if notes else "")


if __name__ == "__main__":
    LISTING.write_text(listing(), encoding="utf-8")
