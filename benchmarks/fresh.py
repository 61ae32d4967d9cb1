"""Running a case in a new process, to see what it costs from nothing."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.peers import peer_model
from benchmarks.report import note

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Visit:
    stages: list[float]
    """Seconds. For rillet: starting Python and importing, loading, compiling, and the first run."""
    cpu_seconds: float
    """Of all the stages. Other processes hardly change it."""
    last_run: float | None
    """CPU seconds. None if the first was the only one."""
    peak_bytes: int | None


def visit_rillet(case: Case, threads: int, runs: int, processes: int = 2) -> list[Visit]:
    """With an empty cache, and then with what that process left in it."""
    with tempfile.TemporaryDirectory() as cache:
        return [visit_with_cache(case, threads, runs, cache) for _ in range(processes)]


def visit_with_cache(case: Case, threads: int, runs: int, cache: str) -> Visit:
    return _visit(case, _rillet_job(case, threads, runs), RILLET_CACHE=cache)


def visit_checkout(case: Case, threads: int, checkout: Path) -> Visit:
    """With an empty cache. Another checkout may be wrong, as a release is on a case that has since been fixed."""
    job, source = _rillet_job(case, threads, runs=1), str(checkout.resolve() / "src")
    with tempfile.TemporaryDirectory() as cache:
        return _visit(case, job, must_be_right=checkout.samefile(ROOT), RILLET_CACHE=cache, PYTHONPATH=source)


def _rillet_job(case: Case, threads: int, runs: int) -> dict[str, Any]:
    job = {"engine": "rillet", "threads": threads, "runs": runs, "model": str(case.model_path)}
    return job | {key: case.spec.get(key) for key in ("inputs", "outputs")}


def visit_onnxruntime(case: Case, threads: int, runs: int) -> Visit:
    with peer_model(case, fixed=False) as path:
        return _visit(case, {"engine": "onnxruntime", "threads": threads, "runs": runs, "model": str(path)})


def _visit(case: Case, job: dict[str, Any], *, must_be_right: bool = True, **variables: str) -> Visit:
    # An installed package has its bytecode, whatever this shell's settings.
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.pickle")
        job = job | {"sample": str(case.sample_path), "started": time.monotonic()}
        command = [sys.executable, "-m", "benchmarks.child", json.dumps(job), answer]
        if subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode:
            sys.exit(f"{job['engine']} could not run {case.name}.")
        result = pickle.loads(answer.read_bytes())
    if reason := case.mismatch(result.pop("outputs")):
        if must_be_right:
            sys.exit(f"{job['engine']} is wrong on {case.name}: {reason}.")
        note(f"the other checkout is wrong on {case.name}: {reason}.")
    return Visit(**result)
