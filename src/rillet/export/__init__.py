"""A graph as a small C library: one object file that needs no runtime, and its header."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from rillet.codegen.options import Options, Sizes
from rillet.driver.pipeline import generate_together
from rillet.export import cmake, cpuid
from rillet.export.calls import Library, Memory
from rillet.export.constants import Constants
from rillet.export.dispatch import dispatching
from rillet.export.example import example
from rillet.export.functions import define_functions
from rillet.export.header import header
from rillet.export.javascript import wrapper
from rillet.export.signature import Bounds, Signature, checked_settings, symbols_in
from rillet.graph import CompileError, Error, Graph
from rillet.graph.edges import NO_EDGES, Edges
from rillet.support.files import replacing
from rillet.target.systems import levels_of, target_named

_MOST_CONSTANTS = 1 << 31  # code reaches them by a 32-bit displacement


def export(
    graph: Graph,
    folder: str | os.PathLike[str],
    name: str,
    target: str,
    bounds: Mapping[str, int],
    weights: str,
    sizes: Sizes = (),
    precision: str = "f32",
    settings: Sequence[str] = (),
    edges: Edges = NO_EDGES,
) -> list[Path]:
    """Nothing is written unless all of it can be made."""
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"export takes the path of a folder, not {folder!r}.")
    files = files_of(build_library(graph, name, target, bounds, weights, sizes, precision, settings), edges)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with ExitStack() as drafts:  # so that a new header never stands beside an old object
            for file, content in files.items():
                draft = drafts.enter_context(replacing(Path(folder, file)))
                draft.write(content)
                draft.flush()
    except (OSError, ValueError) as error:
        raise Error(f'cannot export to "{folder}": {getattr(error, "strerror", error)}.') from None
    return [Path(folder, file) for file in files]


def build_library(
    graph: Graph,
    name: str,
    target: str,
    bounds: Mapping[str, int],
    weights: str = "f32",
    sizes: Sizes = (),
    precision: str = "f32",
    settings: Sequence[str] = (),
) -> Library:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise CompileError(
            f"cannot export as {name!r}: the name starts C identifiers. "
            "Use a letter and then up to 63 letters, digits and underscores, all in ASCII."
        )
    settings = checked_settings(graph, settings)
    options = [
        Options(
            target_named(level), weights=weights, sizes=sizes, precision=precision, settings=settings, is_wrapped=True
        )
        for level in levels_of(target)
    ]
    symbols = symbols_in(graph)
    limits = Bounds(graph, symbols, bounds)
    levels = generate_together(graph, options)
    if hosted := levels[0].interface.host_nodes:
        nodes = ", ".join(dict.fromkeys(f'"{node.origin}" ({node.op.name})' for node in hosted))
        raise CompileError(
            f"cannot export {nodes}: with no native form it runs in NumPy, which a C library does not have. "
            "Cut it off with inputs= or outputs=, or write it as an operator that can be traced."
        )
    signature, constants = Signature(name, levels[0].interface, limits, symbols, settings), Constants()
    libraries = [Library(level, signature, Memory(level, signature, limits), constants) for level in levels]
    for library in libraries:
        _check_room(library, target)
        define_functions(library)
        _check_c_functions(library, target)
    library = dispatching(libraries) if len(libraries) > 1 else libraries[0]
    if library.generated.module.target.architecture.name == "x86_64":
        cpuid.define_is_supported(library.generated.module, name)
    return library


def _check_c_functions(library: Library, target: str) -> None:
    module = library.generated.module
    for symbol in _left_to_linker(library):
        if module.target.architecture.name == "wasm32":
            raise CompileError(
                f"cannot export for {target}: a WebAssembly module is not linked, so it cannot call the C function "
                f"{symbol}. Leave out the operator's native body, and give it an expand method."
            )
        if symbol in module.definitions or symbol == "constants":
            raise CompileError(f"cannot export: the library itself has a symbol {symbol}. Rename that C function.")


def _left_to_linker(library: Library) -> list[str]:
    return sorted({body.symbol for body in library.generated.interface.tables.c_functions if body.symbol})


def _check_room(library: Library, target: str) -> None:
    generated, signature, memory, _ = library
    if generated.weights.nbytes >= _MOST_CONSTANTS:
        raise CompileError('cannot export 2 GiB or more of weights. Quantize the model, or use weights="f16".')
    arrays = sum(t.bytes + (t.tail * t.fact.dtype.itemsize if t.timeline else 0) for t in signature.tensors)
    needed = generated.weights.nbytes + memory.size + arrays
    if needed >= 1 << (31 if generated.module.target.pointer_bytes == 4 else 47):
        raise CompileError(
            f"cannot export for {target}: with these sizes the model needs {needed:,} bytes, "
            "which is more than a program there can address. Lower the bounds."
        )


def files_of(library: Library, edges: Edges) -> dict[str, bytes | bytearray]:
    module, signature, memory = library.generated.module, library.signature, library.memory.size
    name, code = signature.name, library.constants.compile(module)
    files: dict[str, bytes | bytearray] = {
        f"{name}.o": code,
        f"{name}.h": header(signature, module.target, memory, edges, _left_to_linker(library)).encode("ascii"),
        f"{name}_example.c": example(signature).encode("ascii"),
    }
    if module.target.architecture.name == "wasm32":
        files |= {f"{name}.wasm": code, f"{name}.mjs": wrapper(signature, len(code), memory).encode("ascii")}
    else:
        files[f"{name}Config.cmake"] = cmake.package(name).encode("ascii")
    return files
