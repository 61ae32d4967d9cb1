"""The header of a library, for C and C++."""

from __future__ import annotations

import string
import textwrap
from collections.abc import Iterator, Sequence

from rillet.export.cpp import instance_class
from rillet.export.signature import MEANINGS, Signature, Tensor, quoted
from rillet.graph import DType
from rillet.graph.edges import Edges
from rillet.target.processors import Target

_WIDTH = 100
_PLAIN = string.ascii_letters + string.digits + " _-.,:"
_C_TYPES = {"float32": "float", "float64": "double", "complex64": "float", "complex128": "double"}
_ARM_DOT_PRODUCTS = 20  # the bit of HWCAP_ASIMDDP


def element_of(dtype: DType) -> tuple[str, int]:
    """The C type that holds it, and how many of those one element takes. Types that C lacks are their bits."""
    bits = f"{'' if dtype.kind == 'i' else 'u'}int{dtype.itemsize * 8}_t"
    return _C_TYPES.get(dtype.name, bits), 2 if dtype.kind == "c" else 1


def macro(signature: Signature, *parts: str) -> str:
    return "_".join([signature.name, *parts]).upper()


def header(signature: Signature, target: Target, memory: int, edges: Edges, c_functions: Sequence[str]) -> str:
    name, guard = signature.name, macro(signature, "H_INCLUDED")
    system = target.triple.replace("windows-gnu", "windows")  # MSVC links it too
    outcomes = (
        f"    {macro(signature, o.name)} = {o.value}{',' * (o < max(MEANINGS))} /* {m} */" for o, m in MEANINGS.items()
    )
    parts = [
        _comment(
            f"{name}: a neural network compiled by rillet. Link {name}.o, which holds the code and the weights.",
            f"It is for {system}, and needs {' with '.join([target.description, *target.extensions])}.",
            "It allocates nothing, starts no thread and changes no global. Instances may run at once.",
            *[f"Link these functions of yours too: {', '.join(c_functions)}."] * bool(c_functions),
        ),
        f"#ifndef {guard}\n#define {guard}",
        "#include <stddef.h>\n#include <stdint.h>",
        *_sizes(signature),
        *("\n".join(_tensor(signature, tensor)) for tensor in signature.tensors),
        *_edges(signature, edges),
        _comment("The bytes that one instance needs. Align them to 64.")
        + f"\n#define {macro(signature, 'MEMORY_SIZE')} {memory}",
        "\n".join(["enum {", *outcomes, "};"]),
        _support(name, target),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        f"size_t {name}_memory_size(void);",
        _comment("Call this first" + (", and again to start a new stream." if signature.has_state else "."))
        + f"\nvoid {name}_init(void *memory);",
        *(["\n".join(_set(signature))] if signature.settings else []),
        "\n".join(_run(signature)),
        *(["\n".join(_process(signature))] if signature.most else []),
        *(["\n".join(_flush(signature))] if signature.pulsing else []),
        *[
            _comment("Drops the last positions from the caches. It gives BAD_SIZES if they hold fewer.")
            + f"\nint {name}_rewind(void *memory, size_t positions);"
        ]
        * signature.can_rewind,
        "#ifdef __cplusplus\n}\n#endif",
    ]
    return "\n\n".join([*parts, instance_class(name, "\n".join(parts)), "#endif"]) + "\n"


def _comment(*paragraphs: str) -> str:
    lines = [line for text in paragraphs for line in textwrap.wrap(text, _WIDTH - 6, break_on_hyphens=False)]
    return "/* " + "\n * ".join(lines) + " */"


def _sizes(signature: Signature) -> Iterator[str]:
    for size in signature.sizes:
        comment = _comment(f"The most that {size.identifier}, the size {quoted(size.symbol)}, may be.")
        yield f"{comment}\n#define {macro(signature, size.identifier, 'MAX')} {size.bound}"
    if signature.room is not None:
        comment = _comment("The most positions in a cache. A call past them gives TOO_LARGE.")
        yield f"{comment}\n#define {macro(signature, 'MAX_POSITIONS')} {signature.room}"
    if pulsing := signature.pulsing:
        comment = _comment(f"The steps of {quoted(pulsing.symbol)} in one pulse. N stands for those of a whole clip.")
        yield f"{comment}\n#define {macro(signature, 'PULSE')} {pulsing.size}"
        if signature.most:
            comment = _comment("The most steps in a run.")
            yield f"{comment}\n#define {macro(signature, 'UP_TO')} {signature.most * pulsing.size}"
        if signature.latency is not None:
            comment = _comment(f"The frames by which the outputs of {signature.name}_process are late.")
            yield f"{comment}\n#define {macro(signature, 'LATENCY')} {signature.latency}"
        if limit := pulsing.limit:
            comment = _comment(f"The most steps that {quoted(limit.origin)} takes. A call past them gives BAD_SIZES.")
            yield f"{comment}\n#define {macro(signature, 'MAX_STEPS')} {limit.left}"


def describe(signature: Signature, tensor: Tensor) -> str:
    shape, line = ", ".join(map(signature.spelled, tensor.fact.shape)), tensor.timeline
    text = f"{tensor.side.capitalize()}put {quoted(tensor.name)}: {tensor.fact.dtype.name} [{shape}]."
    return text + (
        f" Axis {line.axis} is time, and a clip has {signature.spelled(line.length)} frames." if line else ""
    )


def _tensor(signature: Signature, tensor: Tensor) -> Iterator[str]:
    def define(suffix: str, value: object, meaning: str) -> str:
        return f"#define {macro(signature, tensor.identifier, suffix)} {value} /* {meaning} */"

    parts, shape = element_of(tensor.fact.dtype)[1], tensor.fact.shape
    is_fixed = all(isinstance(dim, int) for dim in shape) and not (signature.most and tensor.timeline)
    yield _comment(describe(signature, tensor))
    if line := tensor.timeline:
        yield define("FRAMES", line.frames, "in one pulse")
        if tensor.side == "out":
            yield define("DELAY", line.delay, "frames of warm-up before the clip's first")
        yield define("TAIL", tensor.tail * parts, "the most values in a flush")
    yield define("SIZE", tensor.room * parts, "values in a run" if is_fixed else "the most values in a run")
    if is_fixed and shape:
        yield f"#define {macro(signature, tensor.identifier, 'SHAPE')} {{{', '.join(map(str, shape))}}}"
    yield f"#define {macro(signature, tensor.identifier, 'RANK')} {len(shape)}"


def _edges(signature: Signature, edges: Edges) -> Iterator[str]:
    """What the numbers mean that Python would turn into strings and dicts."""
    if coded := [*edges.string_inputs, *edges.string_outputs]:
        meaning = f"The elements of {', '.join(map(quoted, coded))} are positions in this list of UTF-8 strings."
        comment = _comment(meaning, "For any other string, feed the length of the list.")
        yield f"{comment}\n#define {macro(signature, 'STRINGS')} {_initializer(edges.vocabulary)}"
    for tensor in signature.tensors:
        if tensor.side == "out" and (keys := edges.maps.get(tensor.name)):
            comment = _comment(f"The class of each column of {quoted(tensor.name)}.")
            yield f"{comment}\n#define {macro(signature, tensor.identifier, 'KEYS')} {_initializer(keys)}"


def _initializer(items: Sequence[int | str]) -> str:
    """Octal escapes have a fixed length, so no text can end its literal or form a trigraph."""

    def literal(text: str) -> str:
        return '"' + "".join(chr(x) if chr(x) in _PLAIN else f"\\{x:03o}" for x in text.encode()) + '"'

    return "{" + ", ".join(literal(item) if isinstance(item, str) else str(item) for item in items) + "}"


def _support(name: str, target: Target) -> str:
    """Where a processor of the same architecture may lack the instructions, it asks the one that it runs on."""
    text, opening = _comment("Whether this processor has the instructions that the object uses."), ""
    if target.architecture.name == "x86_64":
        return f'{text}\n#ifdef __cplusplus\nextern "C"\n#endif\nint {name}_is_supported(void);'
    if target.extensions and "linux" in target.triple:
        condition, answer = "defined(__linux__)", f"(int)(getauxval(AT_HWCAP) >> {_ARM_DOT_PRODUCTS} & 1)"
        opening = "#include <sys/auxv.h>\n"
    else:
        condition, answer = "", "1"
    text += f"\nstatic inline int {name}_is_supported(void) {{\n    return {answer};\n}}"
    return f"#if {condition}\n{opening}{text}\n#endif" if condition else text


def _prototype(signature: Signature, function: str, before: Sequence[str], after: Sequence[str]) -> str:
    arrays = [f"{'const ' * (t.side == 'in')}{element_of(t.fact.dtype)[0]} *{t.identifier}" for t in signature.tensors]
    parameters = ["void *memory", *(f"size_t {size.identifier}" for size in signature.sizes), *before, *arrays, *after]
    opening = f"int {signature.name}_{function}("
    is_short = len(opening + ", ".join(parameters)) <= _WIDTH - 2
    return opening + (", " if is_short else ",\n" + " " * len(opening)).join(parameters) + ");"


def _run(signature: Signature) -> Iterator[str]:
    what = "one pulse" if signature.pulsing else "one step" if signature.has_state else "the model"
    what = "as many pulses as make `steps`, which lie along each time axis" if signature.most else what
    notes = [f"Runs {what}. Arrays are dense and row-major, and no output may overlap another array."]
    limit = f" of up to {signature.undoable_steps} steps" if signature.most else ""
    notes += [f"A call{limit} that fails leaves the stream as it was."] * signature.has_state
    notes += [f"shape_{t.word} gets the shape of {t.identifier}, which the data decides." for t in signature.late]
    yield _comment(" ".join(notes))
    shapes = [f"size_t shape_{t.word}[{t.fact.rank}]" for t in signature.late]
    yield _prototype(signature, "run", ["size_t steps"] * bool(signature.most), shapes)


def _process(signature: Signature) -> Iterator[str]:
    assert signature.pulsing
    if reason := signature.pulsing.why_no_latency(quoted):
        yield _comment(f"There is no {signature.name}_process, since {reason}.")
        return
    yield _comment(
        f"Takes any `n` frames of each streamed input, and gives `n` of each output, {macro(signature, 'LATENCY')} "
        "frames late. After a failure, call init."
        + " A stream that has been processed takes no run or flush."
        * bool(signature.queues)
    )
    yield _prototype(signature, "process", ["size_t n"], [])


def _set(signature: Signature) -> Iterator[str]:
    element, parts = element_of(signature.settings[0].fact.dtype)
    start = 0
    for tensor in signature.settings:
        yield _comment(
            f"Setting {quoted(tensor.name)}: [{', '.join(map(str, tensor.fact.shape))}], from this value on."
        )
        yield f"#define {macro(signature, 'SETTING', tensor.word)} {start}"
        start += tensor.room * parts
    yield f"#define {macro(signature, 'SETTINGS_SIZE')} {start} /* values in all */"
    yield _comment("Copies the settings, which hold until the next call of this or of init. Call it after init.")
    yield f"int {signature.name}_set(void *memory, const {element} *values);"


def _flush(signature: Signature) -> Iterator[str]:
    yield _comment(
        f"Ends the clip, which is `steps` longer than the pulses so far: 0 to {signature.most_steps}. "
        "Each streamed input holds just its remaining frames, and may be NULL if it has none. "
        "Each output gets the rest of its clip, with no warm-up, and `frames` gets how many frames that is. "
        "Here the time axis of each array is as long as its frames."
    )
    yield _prototype(signature, "flush", ["size_t steps"], [f"size_t frames[{len(signature.outputs)}]"])
