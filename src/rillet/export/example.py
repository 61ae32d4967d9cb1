"""A short C program that calls each function of a library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rillet.export.header import element_of, macro
from rillet.export.signature import Signature, Tensor


def example(signature: Signature) -> str:
    name = signature.name
    lines = [
        f"/* cc {name}_example.c {name}.o -o {name}_example */",
        "#include <stdio.h>",
        "",
        f'#include "{name}.h"',
        "",
        f"static _Alignas(64) unsigned char memory[{macro(signature, 'MEMORY_SIZE')}];",
        *(_array(signature, tensor, tensor.identifier, "SIZE", tensor.room) for tensor in signature.tensors),
        *(_array(signature, t, _tail(t), "TAIL", t.tail) for t in signature.tensors if t.timeline),
        "",
        "int main(void) {",
        *(f"    {line}".rstrip() for line in _main(signature)),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _tail(tensor: Tensor) -> str:
    return f"last_{tensor.identifier}"


def _array(signature: Signature, tensor: Tensor, identifier: str, suffix: str, count: int) -> str:
    length = macro(signature, tensor.identifier, suffix) if count else "1"  # C has no empty arrays
    return f"static {element_of(tensor.fact.dtype)[0]} {identifier}[{length}];"


def _main(signature: Signature) -> Iterator[str]:
    name, sizes = signature.name, [macro(signature, size.identifier, "MAX") for size in signature.sizes]

    def call(function: str, arguments: Sequence[str]) -> str:
        return f"{name}_{function}({', '.join(['memory', *sizes, *arguments])})"

    yield f"if (!{name}_is_supported()) {{"
    yield f'    puts("This processor lacks instructions that {name}.o needs.");'
    yield "    return 1;"
    yield "}"
    yield f"{name}_init(memory);"
    if signature.settings:
        element = element_of(signature.settings[0].fact.dtype)[0]
        yield f"static {element} settings[{macro(signature, 'SETTINGS_SIZE')} + 1];"
        yield f"{name}_set(memory, settings);"
    yield ""
    yield "/* Fill the inputs here. They start as zeros. */"
    shapes = [f"shape_{tensor.word}" for tensor in signature.late]
    yield from (f"size_t {shape}[{t.fact.rank}];" for shape, t in zip(shapes, signature.late, strict=True))
    steps = [macro(signature, "UP_TO")] * bool(signature.most)
    yield f"int status = {call('run', [*steps, *(tensor.identifier for tensor in signature.tensors), *shapes])};"
    yield from _report("run")
    for tensor in signature.outputs:
        yield f'printf("{tensor.identifier}[0] = %g\\n", (double){tensor.identifier}[0]);'
    if signature.pulsing:
        rest = [_tail(tensor) if tensor.timeline else tensor.identifier for tensor in signature.tensors]
        yield ""
        yield "/* Run once for each further pulse. This clip ends here, with no steps left over. */"
        yield f"size_t frames[{len(signature.outputs)}];"
        yield f"status = {call('flush', ['0', *rest, 'frames'])};"
        yield from _report("flush")
        for i, tensor in enumerate(signature.outputs):
            yield f'printf("{_tail(tensor)} has %lu frames\\n", (unsigned long)frames[{i}]);'
    yield "return 0;"


def _report(function: str) -> Iterator[str]:
    yield "if (status != 0) {"
    yield f'    printf("The {function} failed with status %d.\\n", status);'
    yield "    return 1;"
    yield "}"
