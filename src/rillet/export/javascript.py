"""The JavaScript module that runs a WebAssembly object as it is, with no linker.

An object file is itself a valid module. Its data lies from address 0 on, and it imports its memory and stack pointer.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from string import Template

from rillet.export.constants import Block
from rillet.export.header import describe, element_of
from rillet.export.signature import MEANINGS, Outcome, Signature, Tensor

_STACK_BYTES = 1 << 18
_SIZE_BYTES = 4
_TYPED_ARRAYS = {"float": "Float32", "double": "Float64", "int64_t": "BigInt64", "uint64_t": "BigUint64"}


class _Layout(Block):
    """The object's data, the stack, which grows down from the instance's memory, and then the arrays."""

    def __init__(self, data: int, memory: int) -> None:
        self.reserve(data + _STACK_BYTES)
        self.memory = self.reserve(memory)
        self.groups: dict[str, list[str]] = defaultdict(list, inputs=[], outputs=[])

    def _place(self, group: str, word: str, kind: str, length: int, start: int) -> int:
        self.groups[group].append(f"[{json.dumps(word)}, {kind}Array, {start}, {length}]")
        return start

    def tensor(self, group: str, tensor: Tensor, elements: int) -> int:
        element, parts = element_of(tensor.fact.dtype)
        kind = _TYPED_ARRAYS.get(element) or element.removesuffix("_t").capitalize()
        return self._place(
            group, tensor.word, kind, elements * parts, self.reserve(elements * tensor.fact.dtype.itemsize)
        )

    def sizes(self, group: str, lengths: dict[str, int]) -> list[int]:
        """Arrays of `size_t`, one right after another."""
        start, starts = self.reserve(sum(lengths.values()) * _SIZE_BYTES), []
        for word, length in lengths.items():
            starts.append(self._place(group, word, "Uint32", length, start))
            start += length * _SIZE_BYTES
        return starts


def wrapper(signature: Signature, object_bytes: int, memory: int) -> str:
    name, layout = signature.name, _Layout(object_bytes, memory)
    arrays = [layout.tensor(f"{tensor.side}puts", tensor, tensor.room) for tensor in signature.tensors]
    shapes = layout.sizes("shapes", {tensor.word: tensor.fact.rank for tensor in signature.late})
    note = "Runs once, and allocates nothing." + " `shapes` gets those that the data decides." * bool(shapes)
    methods = _method(signature, "run", note, ["steps"] * bool(signature.most), arrays + shapes)
    if signature.latency is not None:
        line = next(tensor.timeline for tensor in signature.tensors if tensor.timeline)
        most, note = (signature.most or 1) * line.frames, "Takes `n` frames from `inputs`, and gives `n` in `outputs`."
        methods += _method(signature, "process", f"{note} Up to {most}.", ["n"], arrays, f"n > {most}")
    if signature.settings:
        flat = replace(signature.settings[0], word="values")
        address = layout.tensor("settings", flat, sum(tensor.room for tensor in signature.settings))
        methods += (
            "\n  /** Takes the settings from `settings.values`, or from a copy of `values`. Call it after `reset`. */\n"
            "  set(values) {\n    if (values) this.settings.values.set(values);\n"
            f"    check(this.#exports.{name}_set(LAYOUT.memory, {address}));\n  }}\n"
        )
    if signature.pulsing:
        tails = [
            layout.tensor(f"last{tensor.side.capitalize()}puts", tensor, tensor.tail) if tensor.timeline else array
            for tensor, array in zip(signature.tensors, arrays, strict=True)
        ]
        frames = layout.sizes("lastFrames", dict.fromkeys((tensor.word for tensor in signature.outputs), 1))
        note = "Ends the clip with `steps` more from `lastInputs`. `lastOutputs` get `lastFrames[name][0]` frames."
        methods += _method(signature, "flush", note, ["steps"], tails + frames[:1])
    if signature.can_rewind:
        methods += (
            "\n  /** Drops the last positions from the caches. */\n  rewind(positions) {\n"
            f"    check(this.#exports.{name}_rewind(LAYOUT.memory, whole(positions)));\n  }}\n"
        )

    groups = "".join(
        f"    {group}: [\n" + "".join(f"      {entry},\n" for entry in entries) + "    ],\n"
        for group, entries in layout.groups.items()
    )
    delays = {tensor.word: tensor.timeline.delay for tensor in signature.outputs if tensor.timeline}
    lines = [
        f"/* {name}: a neural network compiled by rillet, for {name}.wasm. It needs WebAssembly with 128-bit SIMD.",
        *(f" * {tensor.side}puts.{tensor.word} - {describe(signature, tensor)}" for tensor in signature.tensors),
        " */",
        f"export const PULSE = {signature.pulsing.size if signature.pulsing else 'null'};",
        f"export const LATENCY = {json.dumps(signature.latency)};",
        f"export const DELAYS = {json.dumps(delays)};",
        f"export const BOUNDS = {json.dumps({size.word: size.bound for size in signature.sizes})};",
        "",
        f"const ERRORS = {json.dumps(list(MEANINGS.values()), indent=2)};",
        f"const LAYOUT = {{\n  memory: {layout.memory},\n  end: {layout.size},\n  arrays: {{\n{groups}  }},\n}};",
        Template((resources.files(__package__) / "wrapper.mjs").read_text("utf-8")).substitute(
            memory_size=f"{name}_memory_size", memory_bytes=memory, init=f"{name}_init", methods=methods
        ),
    ]
    return "\n".join(lines)


def _method(
    signature: Signature,
    function: str,
    note: str,
    further: Sequence[str],
    addresses: Sequence[int],
    overflows: str = "",
) -> str:
    """`overflows` is a condition under which the arrays are too short."""
    parameters = [*(size.identifier for size in signature.sizes), *further]
    arguments = ", ".join(["LAYOUT.memory", *(f"whole({name})" for name in parameters), *map(str, addresses)])
    return (
        f"\n  /** {note} */\n  {function}({', '.join(parameters)}) {{\n"
        + f"    if ({overflows}) check({Outcome.TOO_LARGE});\n" * bool(overflows)
        + f"    check(this.#exports.{signature.name}_{function}({arguments}));\n  }}\n"
    )
