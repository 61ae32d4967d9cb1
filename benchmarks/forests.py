"""Tree ensembles against onnxruntime. It trains them first, with scikit-learn, LightGBM and their converters."""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import rillet
from benchmarks import report
from benchmarks.peers import onnxruntime_session
from benchmarks.rounds import ROUNDS, interleaved

FEATURES, TRAINING_ROWS, TEST_ROWS = 30, 5_000, 10_000
LARGEST_ERROR = 1e-6


def problem() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((TRAINING_ROWS + TEST_ROWS, FEATURES), np.float32)
    hidden = np.tanh(x @ random.standard_normal((FEATURES, 6)) / 3)
    return x, (hidden[:, :3].sum(1) + (hidden[:, 3:] * hidden[:, :3]).sum(1) > 0).astype(int)


def random_forest(x: np.ndarray, y: np.ndarray) -> Any:
    trained = import_module("sklearn.ensemble").RandomForestClassifier(500, random_state=0).fit(x, y)
    return import_module("skl2onnx").to_onnx(trained, x[:1], options={"zipmap": False})


def lightgbm(x: np.ndarray, y: np.ndarray) -> Any:
    trained = import_module("lightgbm").LGBMClassifier(verbose=-1, n_jobs=1).fit(x, y)
    kind = import_module("onnxmltools.convert.common.data_types").FloatTensorType([None, FEATURES])
    return import_module("onnxmltools").convert_lightgbm(trained, initial_types=[("X", kind)], zipmap=False)


MODELS = {"random_forest": random_forest, "lightgbm": lightgbm}


def taking_turns(run: Callable[[Any], object], batches: Sequence[dict[str, np.ndarray]]) -> Callable[[], object]:
    """A new row for each call, since a branch predictor learns the paths of one that is repeated."""
    feeds = itertools.cycle(batches)
    return lambda: run(next(feeds))


def compared(path: Path, x: np.ndarray, options: argparse.Namespace) -> Iterator[tuple[tuple[str, ...], bool]]:
    start = time.process_time()
    program = rillet.load(path).compile(threads=options.threads)
    ready, session = time.process_time() - start, onnxruntime_session(path, options.threads)
    (labels, scores), wanted = program.run({"X": x}).values(), session.run(None, {"X": x})
    is_right = np.array_equal(labels, wanted[0]) and np.abs(scores - wanted[1]).max() <= LARGEST_ERROR
    engines = {"rillet": program.run, "onnxruntime": lambda feeds: session.run(None, feeds)}
    for rows in options.rows:
        batches = [{"X": x[first : first + rows]} for first in range(0, len(x) - rows + 1, rows)]
        calls = {name: taking_turns(run, batches) for name, run in engines.items()}
        ours, theirs = interleaved(calls, options.rounds).values()
        times = f"{ours * 1e6:,.1f}", f"{theirs * 1e6:,.1f}", f"{theirs / ours:.2f}x" if is_right else "wrong"
        yield (path.stem, str(rows), *times, f"{ready:.2f} s"), is_right


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the trained models are kept")
    parser.add_argument("--rows", type=report.positive, nargs="+", default=[1, TEST_ROWS], help="(default: 1 10000)")
    parser.add_argument("--threads", type=report.positive, default=1, help="for each engine (default: 1)")
    parser.add_argument("--rounds", type=report.positive, default=ROUNDS, help=f"(default: {ROUNDS})")
    options = parser.parse_args(arguments)
    (x, y), lines = problem(), []
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, train in MODELS.items():
        if not (path := options.folder / f"{name}.onnx").exists():
            onnx.save(train(x[:TRAINING_ROWS], y[:TRAINING_ROWS]), path)
        lines += compared(path, x[TRAINING_ROWS:], options)
    headings = "model", "rows", "rillet", "onnxruntime", "speed-up", "load and compile"
    report.print_table(headings, [line for line, _ in lines])
    method = f"Microseconds, medians of {options.rounds} interleaved rounds."
    report.print_conditions(method, options.threads, ["onnxruntime"])
    return int(not all(is_right for _, is_right in lines))


if __name__ == "__main__":
    sys.exit(main())
