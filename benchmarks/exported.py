"""Time a frame of a hand-streamed case from C against the same from Python: python -m benchmarks.exported FOLDER..."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.cases import Case, find_cases
from benchmarks.rounds import interleaved

FRAMES = 20
"""In one timed call, so that entering C costs next to nothing."""

LOOP = """
#include "net.h"
static _Alignas(64) char memory[NET_MEMORY_SIZE];
void start(void) {{ net_init(memory); }}
int frames(void **arrays) {{
    int status = 0;
    for (int i = 0; i < {frames}; i++) status |= net_run(memory, {arrays});
    return status;
}}
"""


def contest(case: Case, folder: Path) -> tuple[str, ...]:
    model = case.load().feedback(case.spec["feedback"])
    feeds = {name: case.feeds[name] for name in model.inputs}
    stream = model.compile().stream()
    out = stream.step(feeds)
    outputs = [np.empty_like(y) for y in out.values()]
    stream.reset()
    arrays = [*feeds.values(), *outputs]

    model.export(folder, name="net")
    passed = ", ".join(f"arrays[{i}]" for i in range(len(arrays)))
    (folder / "loop.c").write_text(LOOP.format(frames=FRAMES, arrays=passed))
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "loop.c", "net.o", "-o", "loop.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "loop.so"))
    addresses = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))

    def from_python() -> list[np.ndarray]:
        for _ in range(FRAMES):
            stream.step(feeds, out)
        return list(out.values())

    library.start()
    assert library.frames(addresses) == 0
    for got, want in zip(outputs, from_python(), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-4 * np.abs(want).max())
    c, python = interleaved({"C": lambda: library.frames(addresses), "Python": from_python}).values()
    times = (f"{seconds / FRAMES * 1e6:,.1f}" for seconds in (c, python))
    return case.name, f"{(folder / 'net.o').stat().st_size:,}", *times, f"{python / c:.2f}"


def main(folders: list[str]) -> None:
    cases = [case for case in find_cases(map(Path, folders)) if "feedback" in case.spec]
    with tempfile.TemporaryDirectory() as folder:
        rows = [contest(case, Path(folder, str(i))) for i, case in enumerate(cases)]
    report.print_table(("case", "object bytes", "from C", "from Python", "speed-up"), rows)
    report.print_conditions("Microseconds a frame, the median of interleaved rounds.", 1, [])


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
