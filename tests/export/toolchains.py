"""Builds a program around an exported library, and plays calls on it: natively, under an emulator, or in Node."""

import io
import os
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from rillet.graph import dims
from rillet.graph.facts import solve_sizes
from rillet.target.host import runnable_targets

DRIVERS = Path(__file__).parent / "drivers"
STRICT = ["-Wall", "-Wextra", "-Werror"]
FUNCTIONS = ["init", "run", "flush", "process", "set", "rewind"]
_SECONDS = 300


class Output(NamedTuple):
    """Room for an array. With no dtype it holds `size_t`."""

    shape: tuple
    dtype: np.dtype | None = None


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def shell(*command, folder=None, **variables):
    if "/" not in str(command[0]):
        require(command[0])
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=_SECONDS, input=""
    )
    assert done.returncode == 0, f"{command[0]} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


@dataclass(frozen=True)
class Toolchain:
    target: str
    compiler: tuple = ()
    linking: tuple = ()
    runner: tuple = ()
    system: str = "posix.c"
    level: str = ""
    """That this machine must have."""
    pointer_bytes: int = 8

    def require(self):
        require(*self.compiler[:1], *self.runner[:1])
        if self.level and (self.level not in runnable_targets() or platform.system() != "Linux"):
            pytest.skip(f"this machine cannot run {self.target}")
        if WINE in self.runner and "WINEPREFIX" not in os.environ:
            pytest.skip("WINEPREFIX is not set, and a new one is slow to make. .ci/hosts runs this")
        return self

    def play(self, folder, name, calls):
        """Each call is a function's name and its arguments. Gives each one's status and output arrays."""
        (folder / "script").write_bytes(b"".join(map(_encoded(self._dtype_of), calls)))
        if self.compiler:
            (folder / "calls.c").write_text(_glue(name, calls))
            objects = [*_drivers(self)[1], f"{name}.o", *self.linking]
            shell(*self.compiler, *STRICT, f"-I{DRIVERS}", "calls.c", *objects, "-o", "driver.exe", folder=folder)
            settings = {"ON_HEAP": "1"} if "valgrind" in self.runner else {}
            shell(*self.runner, "./driver.exe", folder=folder, **settings)
        else:
            shell(*self.runner, DRIVERS / "driver.mjs", name, folder=folder)
        results = io.BytesIO((folder / "results").read_bytes())
        return [self._decoded(results, arguments) for _, *arguments in calls]

    def _dtype_of(self, output):
        return np.dtype(output.dtype if output.dtype is not None else f"u{self.pointer_bytes}")

    def _decoded(self, results, arguments):
        status = int.from_bytes(results.read(4), "little", signed=True)
        arrays = [np.empty(x.shape, self._dtype_of(x)) for x in arguments if isinstance(x, Output) and status == 0]
        for array in arrays:
            assert results.readinto(array.reshape(-1).view(np.uint8)) == array.nbytes
        return status, arrays


@cache
def _drivers(toolchain):
    folder, sources = tempfile.TemporaryDirectory(), [DRIVERS / "driver.c", DRIVERS / toolchain.system]
    shell(*toolchain.compiler, *STRICT, "-c", *sources, folder=folder.name)
    return folder, [Path(folder.name, f"{source.stem}.o") for source in sources]


def _encoded(dtype_of):
    def argument(x):
        if isinstance(x, Output):
            return np.uint64([2, np.prod(x.shape) * dtype_of(x).itemsize]).tobytes()
        return np.uint64([0, x]).tobytes() if isinstance(x, int) else np.uint64([1, x.nbytes]).tobytes() + x.tobytes()

    def call(words):
        return np.uint64([FUNCTIONS.index(words[0]), len(words) - 1]).tobytes() + b"".join(map(argument, words[1:]))

    return call


def _glue(name, calls):
    """It calls through the header, so the compiler checks the number and the kinds of the arguments."""
    cases = ""
    for function, arguments in {call[0]: call[1:] for call in calls if call[0] != "init"}.items():
        passed = "".join(f", {'(size_t)' * isinstance(x, int)}arguments[{i}]" for i, x in enumerate(arguments))
        cases += f"if (function == {FUNCTIONS.index(function)}) return {name}_{function}(memory{passed});\n"
    return f"""#include "{name}.h"
#include "driver.h"
size_t memory_size(void) {{ return {name}_memory_size() == {name.upper()}_MEMORY_SIZE ? {name}_memory_size() : 0; }}
int call(size_t function, void *memory, void **arguments) {{
(void)arguments;
{cases}{name}_init(memory);
return 0;
}}
"""


_DISPATCH = "x86_64-linux-gnu+dispatch"
_ARM = ("aarch64-linux-gnu-gcc",)
_MINGW = ("x86_64-w64-mingw32-gcc",)
WINE = shutil.which("wine64") or "/usr/lib/wine/wine64"


def _board(core, fpu, machine, heap):
    compiler = "arm-none-eabi-gcc", f"-mcpu={core}", "-mthumb", "-mfloat-abi=hard", f"-mfpu={fpu}", "-ffreestanding"
    linking = "-nostdlib", "-lgcc", "-z", "noexecstack", f"-Wl,--defsym=heap_start={heap}", f"-T{DRIVERS / 'board.ld'}"
    runner = "qemu-system-arm", "-M", machine, "-display", "none", "-nodefaults", "-semihosting", "-kernel"
    return Toolchain(core, compiler, linking, runner, "board.c", pointer_bytes=4)


TOOLCHAINS = {
    "host": Toolchain("host", ("cc",)),
    "sse2": Toolchain("x86_64-linux-gnu", ("cc",), level="sse2"),
    "valgrind": Toolchain(
        "x86_64-linux-gnu+avx2", ("cc",), runner=("valgrind", "-q", "--error-exitcode=99"), level="avx2"
    ),
    "avx512": Toolchain("x86_64-linux-gnu+avx512", ("cc",), level="avx512"),
    "dispatch": Toolchain(_DISPATCH, ("cc",), level="sse2"),
    "nehalem": Toolchain(_DISPATCH, ("cc",), runner=("qemu-x86_64", "-cpu", "Nehalem"), level="sse2"),
    "haswell": Toolchain(_DISPATCH, ("cc",), runner=("qemu-x86_64", "-cpu", "Haswell"), level="sse2"),
    # The Cortex-A53 has no dot products, so it would trap on one.
    "neon": Toolchain("aarch64-linux-gnu", _ARM, ("-static",), ("qemu-aarch64", "-cpu", "cortex-a53")),
    "dotprod": Toolchain("aarch64-linux-gnu+dotprod", _ARM, ("-static",), ("qemu-aarch64", "-cpu", "cortex-a76")),
    "wasm": Toolchain("wasm32", runner=("node",), pointer_bytes=4),
    "cortex-m4": _board("cortex-m4", "fpv4-sp-d16", "mps2-an386", "0x21000000"),
    "cortex-m7": _board("cortex-m7", "fpv5-d16", "mps2-an500", "0x60000000"),
    # The Cortex-A8 has neither fused multiply-add nor integer division.
    "armv7": Toolchain(
        "armv7-linux-gnueabihf",
        ("arm-linux-gnueabihf-gcc",),
        ("-static",),
        ("qemu-arm", "-cpu", "cortex-a8"),
        pointer_bytes=4,
    ),
    # Android's object needs nothing of its C library, so it also runs beside glibc.
    "android": Toolchain("aarch64-linux-android", _ARM, ("-static",), ("qemu-aarch64", "-cpu", "cortex-a53")),
    "windows": Toolchain("x86_64-pc-windows-msvc", _MINGW, runner=(WINE,), system="windows.c"),
    "windows-dispatch": Toolchain("x86_64-pc-windows-msvc+dispatch", _MINGW, runner=(WINE,), system="windows.c"),
}


def sizes_of(facts, feeds):
    """The values of the symbols, in the order in which the shapes first name them."""
    sizes = solve_sizes((name, fact.shape, feeds[name].shape) for name, fact in facts.items())
    return {s: sizes[s] for fact in facts.values() for dim in fact.shape for s in sorted(dims.symbols_of(dim))}


def run_call(model, feeds, wanted):
    """`wanted` tells the shapes and the dtypes of the outputs."""
    sizes = sizes_of(model.inputs, feeds)
    late = [fact for fact in model.outputs.values() if dims.symbols_of(*fact.shape) - sizes.keys()]
    outputs = [*(Output(y.shape, y.dtype) for y in wanted), *(Output((fact.rank,)) for fact in late)]
    return "run", *sizes.values(), *(feeds[name] for name in model.inputs), *outputs


def clip_calls(pulsed, feeds, steps):
    """Calls for each whole pulse of a clip and for its end, and the outputs of a `Stream` for each."""
    lines, stream = pulsed.recipe.core_graph.pulsing.inputs, pulsed._program.stream()
    pulses = min(feeds[name].shape[line.axis] // line.frames for name, line in lines.items())

    def part(start, stop=None):
        def cut(x, line):
            return x[(*[slice(None)] * line.axis, slice(start * line.frames, stop and stop * line.frames))]

        return {name: cut(x, lines[name]) if name in lines else x for name, x in feeds.items()}

    calls, wanted = [("init",)], [[]]
    for i in range(pulses):
        wanted.append([y.copy() for y in stream.step(part(i, i + 1)).values()])
        calls.append(run_call(pulsed, part(i, i + 1), wanted[-1]))
    assert not any(y.size for y in stream.push(part(pulses)).values())
    rest, axes = stream.flush(), [line.axis for line in pulsed.recipe.core_graph.pulsing.outputs.values()]
    one_pulse = {
        name: np.empty([lines[name].frames if i == lines[name].axis else n for i, n in enumerate(x.shape)])
        for name, x in feeds.items()
        if name in lines
    }
    sizes = [*sizes_of(pulsed.inputs, feeds | one_pulse).values(), steps - pulses * pulsed.pulse_size]
    outputs = [*(Output(y.shape, y.dtype) for y in rest.values()), Output((len(rest),))]
    calls.append(("flush", *sizes, *(part(pulses)[name] for name in pulsed.inputs), *outputs))
    wanted.append([*rest.values(), np.array([y.shape[axis] for y, axis in zip(rest.values(), axes, strict=True)])])
    return calls, wanted
