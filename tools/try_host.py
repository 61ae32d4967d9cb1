"""Load, stream, cache and export a real model on this host: python -m tools.try_host CASE FOLDER

CASE is a folder as in `benchmarks/cases.py`, of a model with `feedback`. The library is written to FOLDER.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.cases import find_cases
from rillet.driver import compiler


def main(case_folder: str, folder: str) -> None:
    (case,) = find_cases([Path(case_folder)])
    pairs = case.spec["feedback"]
    model = case.load().feedback(pairs)
    feeds, initial = ({name: case.feeds[name] for name in names} for names in (model.inputs, pairs.values()))
    stream = model.compile().stream(initial=initial)
    first, second = stream.step(feeds), stream.step(feeds)
    assert not (fault := case.mismatch(first, {name: case.expected[name] for name in model.outputs})), fault
    assert not all(map(np.array_equal, first.values(), second.values())), "the state did not move on"

    with mock.patch.object(compiler, "compile_graph", side_effect=AssertionError("the cache missed")):
        again = case.load().feedback(pairs).compile().stream(initial=initial).step(feeds)
    assert all(map(np.array_equal, first.values(), again.values()))

    model.export(folder)
    print(f"{case.name} was streamed, cached and exported")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
