"""A program in a process that lasts: forked at a bad moment, left idle, and dropped."""

import gc
import multiprocessing
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sturdy_harness import LAYER, WEIGHTS, layer, parsed, rows

import rillet
from rillet.codegen.llvm import objects
from rillet.driver.compiler import bridge
from rillet.runtime.threads import usable_cores, workers_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORKING = multiprocessing.get_context("fork")
PATIENCE = 120  # only so that a failure is not a hang


def check(program, count=500):
    np.testing.assert_array_equal(program.run({"x": rows(count)})["y"], layer(rows(count)))


def compiled(threads=2):
    return rillet.load(parsed(LAYER, w=WEIGHTS)).compile(threads=threads)


def test_pools_are_forked_while_another_thread_runs():
    program, done = compiled(), threading.Event()

    def keep_running():
        while not done.is_set():
            program.run({"x": rows(3000)})

    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(keep_running)
        try:
            children = [FORKING.Process(target=check, args=(program,), daemon=True) for _ in range(4)]
            for child in children:
                child.start()
            with FORKING.Pool(2) as pool:
                pool.starmap_async(check, [(program, count) for count in (1, 700, 900)]).get(PATIENCE)
            assert [child.join(PATIENCE) or child.exitcode for child in children] == [0] * 4
        finally:
            done.set()
        running.result()


def test_a_fork_waits_for_another_threads_compile(monkeypatch):
    monkeypatch.setenv("RILLET_CACHE", "off")
    program = rillet.load(parsed("g (float[] x) => (y) { h = MatMul(x, w)  y = Relu(h) }", w=WEIGHTS)).compile()
    compiling, parent, optimised = threading.Event(), os.getpid(), objects._optimised

    def slowly(*arguments):
        if os.getpid() == parent:
            compiling.set()
            time.sleep(0.3)
        return optimised(*arguments)

    monkeypatch.setattr(objects, "_optimised", slowly)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(check, program, 3)
        assert compiling.wait(PATIENCE)
        (child := FORKING.Process(target=check, args=(program, 4), daemon=True)).start()
        child.join(PATIENCE)
        first.result()
    assert child.exitcode == 0


def test_eight_threads_load_and_compile_at_once(monkeypatch):
    monkeypatch.setenv("RILLET_CACHE", "off")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda count: check(compiled(1 + count % 2), count), range(300, 308)))


@pytest.mark.skipif(usable_cores() < 2, reason="one core has no workers")
def test_idle_workers_use_no_cpu():
    check(program := compiled(), 3000)
    clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name == "rillet worker"]
    give_up, before = time.monotonic() + PATIENCE, None
    while (used := list(map(time.clock_gettime_ns, clocks))) != before or not workers_for(2, bridge())._asleep:
        assert time.monotonic() < give_up
        before = used
        time.sleep(0.2)
    assert clocks
    check(program, 3000)


def test_a_dropped_program_frees_its_code_and_memory_at_once():
    check(program := compiled())
    executable = program.general
    engine, held = executable.library._engine, (executable.weights, executable._idle[0].arena)
    arrays = [weakref.ref(x) for x in held]
    gc.disable()
    try:
        del program, executable, held
        give_up = time.monotonic() + PATIENCE
        while not engine.closed:  # another thread closes it, and is waited for only a second
            assert time.monotonic() < give_up
            time.sleep(0.01)
        assert [x() for x in arrays] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("transform", [lambda model: model, lambda model: model.pulse("T", 3)], ids=["whole", "pulsed"])
def test_a_compiled_model_keeps_one_copy_of_heavy_weights(transform, tmp_path, monkeypatch):
    monkeypatch.setenv("RILLET_CACHE", "off")
    wide = np.tile(WEIGHTS * 2049, (1, 1100))  # more bits than float16 has, so they are stored whole
    (path := tmp_path / "wide.onnx").write_bytes(parsed(LAYER, w=wide).SerializeToString())
    model = transform(loaded := rillet.load(path))
    nodes = [weakref.ref(node) for each in (loaded, model) for node in each.recipe.core_graph.nodes]
    program = model.compile()
    assert not any(node() for node in nodes)
    path.unlink()
    for each in (program, model.compile(threads=2)):
        np.testing.assert_array_equal(each.run({"x": rows(3)})["y"], np.maximum(rows(3) @ wide, 0))
