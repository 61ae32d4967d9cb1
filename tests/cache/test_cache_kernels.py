"""Kernels that compile apart, on several threads, and are reused from model to model."""

import _thread
import re
import signal
import threading
import time
from itertools import pairwise

import numpy as np
import pytest

import rillet
from rillet.codegen.llvm import objects
from rillet.driver import kernels
from rillet.support.interrupts import shielded_map

WIDTHS = [8, 24, 9, 40, 17, 5, 33, 12]


@pytest.fixture(autouse=True)
def batches(monkeypatch):
    """The modules that reach LLVM. Batches are small, so that a small model has several."""
    seen = []
    monkeypatch.setattr(kernels, "BATCH_SIZE", 15_000)
    monkeypatch.setattr(
        kernels, "compile_objects", lambda xs, n, f: seen.extend(xs) or objects.compile_objects(xs, 4, f)
    )
    return seen


def check(widths, seed=0, threads=1, rows=5):
    """Sines call a helper function, which reads a table. The first angle is large enough to need it."""
    random = np.random.default_rng(seed)
    weights = [random.normal(0, 0.3, shape).astype("f4") for shape in pairwise(widths)]

    def network(x):
        x = np.sin(x)
        for w in weights:
            x = np.sin(x @ w)
        return x

    x = random.normal(size=(rows, widths[0])).astype("f4")
    x[0, 0] = 1e30
    (y,) = rillet.trace(network, {"x": f"T,{widths[0]}"}).compile(threads=threads).run({"x": x}).values()
    np.testing.assert_allclose(y, network(x), atol=1e-5)


def kernels_in(modules):
    return set(re.findall(r"define void @(k\w+)", "".join(map(str, modules))))


@pytest.mark.parametrize("threads", [1, 2])
def test_other_weights_need_no_new_code(batches, threads):
    check(WIDTHS, threads=threads, rows=3000)
    assert len(batches) > 3
    batches.clear()
    check(WIDTHS, seed=1, threads=threads, rows=3000)
    assert not batches


def test_a_changed_layer_compiles_little(batches):
    check(WIDTHS)
    first = kernels_in(batches)
    batches.clear()
    check([*WIDTHS[:-1], 11])
    assert 0 < len(kernels_in(batches)) < len(first) / 2


def test_two_objects_may_hold_one_kernel(batches, monkeypatch):
    monkeypatch.setattr(kernels, "BATCH_SIZE", 40_000)
    with monkeypatch.context() as forgetful:
        forgetful.setattr(kernels, "_cached", lambda *_: ())
        check(WIDTHS[:6])
        check(WIDTHS[2:])
    monkeypatch.setattr(kernels, "_MOST_SPARE", 100)
    batches.clear()
    check(WIDTHS)
    assert not kernels_in(batches)


def test_damaged_or_missing_entries_are_misses(folder, batches):
    check(WIDTHS[:5])
    for seed, spoil in enumerate([lambda x: x.write_bytes(x.read_bytes()[:-1] + b"?"), lambda x: x.unlink()], 1):
        spoil(max(folder.iterdir(), key=lambda path: (b'["dict", ["k' in path.read_bytes(), path.stat().st_mtime_ns)))
        batches.clear()
        check(WIDTHS[:5], seed)
        assert kernels_in(batches)


def test_threads_make_the_same_objects_as_llvmlite_does(batches):
    check(WIDTHS)
    alone = [objects._emitted(module, objects.llvm.TargetMachine.emit_object) for module in batches]
    assert objects.compile_objects(batches * 2, 8) == alone * 2


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        shielded_map(lambda x: time.sleep(0.001) or 1 / x, [3, 2, 1, 0, 1, 2], 3)


def test_no_item_begins_after_an_interrupt():
    begun, release, ended = [], threading.Event(), threading.Semaphore(0)
    both = threading.Barrier(2, action=_thread.interrupt_main)  # which, like an early signal, wakes no wait

    def work(item):
        begun.append(item)
        if item < 2:
            both.wait()
            release.wait(60)  # only so that a failure is not a hang
        ended.release()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            shielded_map(work, range(50), 2)
    finally:
        release.set()
        signal.signal(signal.SIGINT, handler)
    assert ended.acquire() and ended.acquire() and not ended.acquire(timeout=0.1)
    assert sorted(begun) == [0, 1]
