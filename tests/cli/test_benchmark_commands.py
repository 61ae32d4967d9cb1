import json
import sys
import time

import numpy as np
import pytest

from benchmarks import cold, families, fresh, loops, memory, rounds, speed, startup, sweep, threads
from benchmarks.cases import find_cases
from benchmarks.contest import Contest, hold_contest, print_contests
from benchmarks.peers import Runner

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def case(save_model, tmp_path):
    """The middle of a model, so that a peer needs a cut copy."""
    save_model([("Exp", ["x"], "a"), ("Neg", ["a"], "b"), ("Exp", ["b"], "y")], {"x": ["T", 3]}, ["y"])
    (tmp_path / "case.json").write_text(json.dumps({"model": "m.onnx", "inputs": {"a": "T,3"}, "outputs": ["b"]}))
    np.savez(tmp_path / "io_0.npz", **{"in:a": X, "out:b": -X})
    return find_cases([tmp_path])[0]


def cells(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.parametrize(("answer", "status"), [(-X, 0), (X, 1)])
def test_speed_fails_if_rillet_is_wrong(case, capsys, answer, status):
    np.savez(case.sample_path, **{"in:a": X, "out:b": answer})
    assert speed.main([str(case.folder), "--peer", "onnxruntime", "--rounds", "1"]) == status
    headings, row, *_ = cells(capsys)
    assert headings[1:3] == ["rillet", "onnxruntime"]
    assert row[1:] == ["wrong", "wrong", ""] if status else row[3].endswith("x")


@pytest.mark.parametrize(("answer", "status"), [(-X, 0), (X, 1)])
def test_threads_are_compared_only_on_right_answers(case, capsys, answer, status):
    np.savez(case.sample_path, **{"in:a": X, "out:b": answer})
    assert threads.main([str(case.folder), "--rounds", "1"]) == status
    assert [row[3][-1] for row in cells(capsys)[1:]] == ([] if status else ["x"])


@pytest.mark.parametrize("is_right", [True, False])
def test_the_sweep_fails_if_outputs_differ(capsys, monkeypatch, is_right):
    text = "y = Neg(x)" if is_right else "y = RandomUniformLike(x)"
    monkeypatch.setitem(families.FAMILIES, "one", lambda _: iter([families.node(text, x=families.floats("T", 3))]))
    assert sweep.main(["one", "--below", "0"]) == int(not is_right)
    _, summary, _, *listed = cells(capsys)
    assert summary[:2] == ["one", "3"]
    assert [row[-1] for row in listed] == ([] if is_right else ["wrong"] * 3)


def test_each_loop_that_appends_is_right_and_timed(capsys):
    assert loops.main(["--short", "8", "--long", "20"]) == 0
    assert [row[0] for row in cells(capsys)[1:]] == [loop.title for loop in loops.LOOPS]


def test_only_right_engines_get_a_time(case):
    def refuse():
        raise NotImplementedError

    answers = iter([-X])
    entrants = {
        "rillet": lambda: Runner(lambda: {"b": -X}),
        "refuses": refuse,
        "nan": lambda: Runner(lambda: {"b": X * np.nan}),
        "drifts": lambda: Runner(lambda: {"b": next(answers, X)}),
    }
    contest = hold_contest(case, entrants, 1, case.mismatch)
    assert list(contest.results.values())[1:] == ["refused", "wrong", "wrong"]
    assert (contest.ratio, contest.rillet_failed) == (None, False)


def test_ratios_are_to_the_fastest_peer(case, capsys):
    times = [(1e-3, 2e-3, 5e-3), (1e-3, "wrong", 8e-3), (1e-3, "refused", "refused")]
    print_contests([Contest(case, dict(zip(("rillet", "a", "b"), row, strict=True))) for row in times])
    assert [row[-1] for row in cells(capsys)[1:]] == ["2.00x", "8.00x", "", "**4.00x**"]


def test_a_turn_waits_for_busy_threads(monkeypatch):
    used = iter([0, 0.02, 0.02, 0.04, 0.04, 0.04])
    monkeypatch.setattr(time, "process_time", lambda: next(used))
    rounds.wait_until_quiet()
    assert list(used) == []


def once_for_each(function):
    """A visit takes a new process, and a repeated one tells a test nothing."""
    made = {}

    def call(case, *arguments):
        if arguments not in made:
            made[arguments] = function(case, *arguments)
        return made[arguments]

    return call


def test_startup_reports_both_caches(case, capsys):
    startup.main([str(case.folder), "--repeats", "1"])
    assert [row[1] for row in cells(capsys)] == ["cache", "empty", "warm"]


def test_cold_runs_the_other_checkout(case, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(cold, "visit_checkout", once_for_each(fresh.visit_checkout))
    (package := tmp_path / "other/src/rillet").mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit('the other one')")
    with pytest.raises(SystemExit, match="could not run"):
        cold.main([str(case.folder), "--against", str(tmp_path / "other")])
    assert "the other one" in capfd.readouterr().err
    cold.main([str(case.folder), "--against", str(fresh.ROOT), "--repeats", "1"])
    assert [row[0] for row in cells(capfd)] == ["case", case.name, "geometric mean of 1"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_reports_both_engines(case, capsys, monkeypatch):
    monkeypatch.setattr(memory, "visit_rillet", once_for_each(fresh.visit_rillet))
    memory.main([str(case.folder)])
    assert all(int(peak) > 0 for peak in cells(capsys)[1][1:4])
