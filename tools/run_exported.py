"""Play streamed cases through C programs, against their known answers: python -m tools.run_exported FOLDER...

A case is a folder as in `benchmarks/cases.py`. Windows needs `WINEPREFIX` to be set.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from benchmarks.cases import Case, find_cases
from tests.export.toolchains import TOOLCHAINS, Toolchain, clip_calls, run_call, shell

DEFAULTS = "windows", "windows-dispatch", "armv7", "cortex-m4", "android", "nehalem", "haswell"
PULSE = 64


def one_frame(case: Case, toolchain: Toolchain, folder: Path) -> dict[str, np.ndarray]:
    """Of a model that its makers streamed by hand. The caches are inputs, as the known answers have them."""
    model = case.load()
    model.export(folder, target=toolchain.target)
    call = run_call(model, case.feeds, [case.expected[name] for name in model.outputs])
    _, (_, arrays) = toolchain.play(folder, "model", [("init",), call])
    return dict(zip(model.outputs, arrays, strict=True))


def whole_clip(case: Case, toolchain: Toolchain, folder: Path) -> dict[str, np.ndarray]:
    pulsed = case.load().pulse(case.spec["stream"]["symbol"], PULSE)
    pulsed.export(folder, target=toolchain.target)
    pulsing = pulsed.recipe.core_graph.pulsing
    name, first = next(iter(pulsing.inputs.items()))
    calls, _ = clip_calls(pulsed, case.feeds, case.feeds[name].shape[first.axis] * PULSE // first.frames)
    _, *runs, (_, rest) = toolchain.play(folder, "model", calls)
    clips = {}
    for i, (name, line) in enumerate(pulsing.outputs.items()):
        frames = np.concatenate([arrays[i] for _, arrays in runs], line.axis)
        clips[name] = np.concatenate([np.delete(frames, slice(line.delay), line.axis), rest[i]], line.axis)
    return clips


def fault(case: Case, toolchain: Toolchain, folder: Path) -> str | None:
    outputs = (whole_clip if "stream" in case.spec else one_frame)(case, toolchain, folder)
    if "android" in toolchain.target:
        assembly = shell("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", folder / "model.o")
        if re.search(r"\b[xw]18\b", assembly):
            return "it uses x18"
    return case.mismatch(outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--on", nargs="+", choices=TOOLCHAINS, default=DEFAULTS)
    arguments, has_failed = parser.parse_args(), False
    for case in find_cases(arguments.folders):
        for name in arguments.on:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    found = fault(case, TOOLCHAINS[name].require(), Path(folder))
                except pytest.skip.Exception as reason:
                    print(f"{case.name} on {name}: skipped, since {reason}")
                    continue
                size = Path(folder, "model.o").stat().st_size
            print(f"{case.name} on {name}: {found or 'right'} ({size:,} bytes)", flush=True)
            has_failed |= bool(found)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
