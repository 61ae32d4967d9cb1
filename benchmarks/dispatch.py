"""Time the dispatching object against that of this processor's level: python -m benchmarks.dispatch FOLDER..."""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import rillet
from benchmarks import report
from benchmarks.cases import Case, Tensors, find_cases
from benchmarks.exported import FRAMES, LOOP
from benchmarks.rounds import interleaved
from rillet.target.host import host_target

PULSE = 64
SYSTEM = "x86_64-linux-gnu"


def streamed(case: Case) -> tuple[rillet.Model, Tensors]:
    """With the feeds of one step."""
    if "feedback" in case.spec:
        model = case.load().feedback(case.spec["feedback"])
        return model, {name: case.feeds[name] for name in model.inputs}
    model = case.load().pulse(case.spec["stream"]["symbol"], PULSE)
    return model, {name: np.resize(case.feeds[name], fact.shape) for name, fact in model.inputs.items()}


def loop(model: rillet.Model, feeds: Tensors, target: str, folder: Path) -> Callable[[], object]:
    arrays = [*feeds.values(), *(np.empty(fact.shape, fact.dtype) for fact in model.outputs.values())]
    model.export(folder, name="net", target=target)
    passed = ", ".join(f"arrays[{i}]" for i in range(len(arrays)))
    (folder / "loop.c").write_text(LOOP.format(frames=FRAMES, arrays=passed))
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "loop.c", "net.o", "-o", "loop.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "loop.so"))
    addresses = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
    library.start()
    assert library.frames(addresses) == 0
    return lambda: (library.frames(addresses), arrays)


def contest(case: Case, folder: Path) -> tuple[str, ...]:
    model, feeds = streamed(case)
    targets = f"{SYSTEM}+{host_target().name}".removesuffix("+sse2"), f"{SYSTEM}+dispatch"
    own, chosen = interleaved({target: loop(model, feeds, target, folder / target) for target in targets}).values()
    sizes = (f"{(folder / target / 'net.o').stat().st_size:,}" for target in targets)
    return case.name, *sizes, *(f"{seconds / FRAMES * 1e6:,.1f}" for seconds in (own, chosen)), f"{chosen / own:.3f}"


def main(folders: list[str]) -> None:
    cases = [case for case in find_cases(map(Path, folders)) if case.spec.keys() & {"feedback", "stream"}]
    with tempfile.TemporaryDirectory() as folder:
        rows = [contest(case, Path(folder, str(i))) for i, case in enumerate(cases)]
    report.print_table(("case", "bytes", "dispatching bytes", "time", "dispatching time", "ratio"), rows)
    report.print_conditions("Microseconds a step, the median of interleaved rounds.", 1, [])


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
