"""An exception at any point of a call, as a signal handler raises, leaves the program or stream as it was."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from programs import whole_numbers

import rillet
from rillet.runtime import threads
from rillet.support import interrupts
from rillet.target.abi import Pool

WEIGHTS = whole_numbers(64, 64, 3)
CLIP = whole_numbers(1, 64, 200)


class Interrupt(ValueError):
    """Of a class that a careless `except` would swallow."""


def interrupted(call, moment, hook, error=KeyboardInterrupt, where=""):
    """Whether the call has so many events. The last one is left out: by then the caller has the result."""
    events, caller = itertools.count(), sys._getframe()

    def inject(frame, event, argument):
        is_over = frame is caller or (event == "return" and frame.f_back is caller)
        is_counted = not is_over and event != "exception" and where in frame.f_code.co_filename
        is_generator = frame.f_code.co_name == "<genexpr>"  # Python drops what is raised as it closes one
        if is_counted and not is_generator and next(events) == moment:
            raise error
        return inject

    function, *arguments = call
    gc.disable()  # Python drops what is raised in a finalizer
    hook(inject)
    try:
        function(*arguments)
    except error:
        return True
    except rillet.Error as other:
        if not isinstance(other.__context__, error):
            raise
        return True
    finally:
        hook(None)
        gc.enable()
    assert next(events) <= moment, "the interrupt was swallowed"
    return False


@rillet.op("test::Doubled", facts=lambda x: x)
def doubled(x):
    return 2 * np.asarray(x)


def network(x, gain):
    return {"y": rillet.conv(x, WEIGHTS, padding=[(2, 2)], dilation=[2]) * gain}


def part(start, stop, gain=1):
    return {"x": CLIP[..., start:stop].copy(), "gain": np.full(1, gain, np.float32)}


@cache
def pulsed_for(count):
    return rillet.trace(network, {"x": "B,64,T", "gain": "1"}).pulse("T", 32).compile(threads=count)


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(got[name], wanted[name])


def assert_nothing_is_held():
    assert not any(workers._words[Pool.RUNNING] for workers in threads._pools.values())
    assert threading.get_ident() not in interrupts._busy.values()
    assert not interrupts._gate._is_owned()


def assert_atomic(program, prepare, method, arguments, hook, finish):
    def prepared():
        prepare(stream := program.stream())
        return stream

    reference = prepared()
    before, wanted = reference.snapshot(), getattr(reference, method)(*arguments)
    after = reference.snapshot()
    for moment in itertools.count():
        stream = prepared()
        if not interrupted((getattr(stream, method), *arguments), moment, hook, where="rillet"):
            break
        assert_nothing_is_held()
        if moment % 2:
            assert_same(stream.snapshot(), before)
        assert_same(getattr(stream, method)(*arguments) or {}, wanted or {})
        assert_same(stream.snapshot(), after)
    assert moment > 5
    assert_same(finish(stream), finish(reference))


HOOKS = pytest.mark.parametrize("hook", [sys.settrace, sys.setprofile], ids=["lines", "calls"])
CALLS = {
    "first push": (0, "push", [part(0, 70)]),
    "short push": (2, "push", [part(64, 100, 2)]),
    "long push": (2, "push", [part(64, 200, 2)]),
    "first step": (0, "step", [part(0, 32)]),
    "later step": (2, "step", [part(64, 96, 3)]),
    "step into arrays": (2, "step", [part(64, 96, 3), {"y": np.empty((1, 64, 32), np.float32)}]),
    "flush": (2, "flush", []),
    "reset": (2, "reset", []),
    "snapshot": (2, "snapshot", []),
    "restore": (2, "restore", None),
}


@HOOKS
@pytest.mark.parametrize(("case", "count"), [*((case, 1) for case in CALLS), ("long push", 2), ("later step", 2)])
def test_a_streams_call_can_be_interrupted_anywhere_and_retried(case, count, hook):
    pulsed = pulsed_for(count)
    steps, method, arguments = CALLS[case]
    if arguments is None:
        (other := pulsed.stream()).push(part(0, 45))
        arguments = [other.snapshot()]

    def prepare(stream):
        for i in range(steps):
            stream.step(part(32 * i, 32 * i + 32))

    assert_atomic(pulsed, prepare, method, arguments, hook, rillet.Stream.snapshot)


@HOOKS
def test_a_pools_push_can_be_interrupted_anywhere_and_retried(hook):
    """One stream joins, one leaves the tables for another shape of gain, and two run unlike numbers of pulses."""
    model = rillet.trace(lambda x, gain: {"y": (x[3:] - x[:-3]) * gain.sum()}, {"x": "T", "gain": "G"})
    pool, x = model.pulse("T").compile().pool(4), CLIP[0, 0]

    def feeds(streams, starts, stops, gains):
        parts = zip(streams, starts, stops, gains, strict=True)
        return {s: {"x": x[start:stop], "gain": np.float32(gain)} for s, start, stop, gain in parts}

    def is_undone(moment):
        streams, starts, stops = [pool.stream() for _ in range(4)], [0, 5, 5, 5], [4, 6, 7, 10]
        pool.push(feeds(streams[1:], [0] * 3, starts[1:], [[1]] * 3))
        if not interrupted(
            (pool.push, feeds(streams, [9] * 4, [13, 10, 11, 14], [[2], [1, 1], [2], [2]])),
            moment,
            hook,
            where="rillet",
        ):
            for stream in streams:
                stream.close()
            return False
        again = feeds(streams, starts, stops, [[1]] * 4)
        results = pool.push({s: {"x": fed["x"]} if s.row else fed for s, fed in again.items()})
        for stream, start, stop in zip(streams, starts, stops, strict=True):
            np.testing.assert_array_equal(results[stream]["y"], (x[3:stop] - x[: stop - 3])[max(start - 3, 0) :])
            stream.close()
        return True

    # There are thousands of moments, and most are in the streams' own calls. The last ones commit.
    end = next(moment for moment in itertools.count(0, 53) if not is_undone(moment))
    assert end > 100 and any(list(map(is_undone, range(end - 65, end))))


@HOOKS
def test_a_host_operator_can_be_interrupted_anywhere(hook):
    model = rillet.trace(lambda x, total: {"y": doubled(total + x), "next": total + x}, {"x": "3", "total": "3"})
    program, feeds = model.feedback({"next": "total"}).compile(), {"x": np.float32([1, 2, 3])}
    assert program.host_ops
    assert_atomic(program, lambda stream: stream.step(feeds), "step", [feeds], hook, lambda s: s.step(feeds))
    assert np.geterr()["divide"] == "warn"


@HOOKS
@pytest.mark.parametrize("error", [KeyboardInterrupt, Interrupt])
@pytest.mark.parametrize("count", [1, 2])
def test_a_run_can_be_interrupted_anywhere(hook, error, count):
    program = rillet.trace(network, {"x": "B,64,T", "gain": "1"}).compile(threads=count)
    short, long = part(0, 20), part(0, 200)
    wanted = [program.run(short), program.run(long)]
    for moment in itertools.count():
        program.general.release_memory()
        program.run(short)
        if not interrupted((program.run, long), moment, hook, error, "rillet"):
            break
        assert_nothing_is_held()
        assert_same(program.run(short), wanted[0])
        assert_same(program.run(long), wanted[1])
    assert moment > 5


def test_an_interrupt_while_a_bad_index_is_reported_does_not_spoil_the_stream():
    table = whole_numbers(5, 2)
    stream = rillet.trace(lambda x: {"y": np.take(table + 0 * x[0], x, 0)}, {"x": "1,i64"}).compile().stream()
    refusals = 0
    for moment in range(60):
        try:
            interrupted((stream.step, {"x": np.array([9])}), moment, sys.settrace, where="executable.py")
        except rillet.InputError:
            refusals += 1
        np.testing.assert_array_equal(stream.step({"x": np.array([3])})["y"], table[3:4])
    assert 0 < refusals < 55


@HOOKS
@pytest.mark.parametrize("where", ["interrupts.py", "linking.py", "objects.py", "building.py", "llvmlite"])
def test_a_compile_can_be_interrupted_wherever_it_holds_something(monkeypatch, hook, where):
    monkeypatch.setenv("RILLET_CACHE", "off")
    model, x, kept = rillet.trace(lambda x: {"y": -x}, {"x": "1"}), np.ones(1, np.float32), []
    for moment in itertools.count():
        if not interrupted((lambda: kept.append(model.compile()),), moment, hook, where=where):
            break
        assert_nothing_is_held()
    assert (moment == 0) == (where == "llvmlite"), "llvmlite runs only where no signal handler does"
    with ThreadPoolExecutor(1) as other:
        assert other.submit(model.compile).result(120).run({"x": x})["y"] == -1


@pytest.mark.skipif(os.name != "posix", reason="needs setitimer")
@pytest.mark.parametrize("count", [1, 2])
def test_real_signals_lose_no_frame(count):
    pulsed = pulsed_for(count)
    whole, stream, pieces = pulsed.stream(), pulsed.stream(), []
    wanted = [whole.push(part(i % 150, i % 150 + 50))["y"] for i in range(300)]
    random, is_armed, stops = np.random.default_rng(0), False, 0

    def stop(*_):
        if is_armed:
            raise TimeoutError

    previous = signal.signal(signal.SIGALRM, stop)
    try:
        while (i := len(pieces)) < len(wanted):
            feeds, result = part(i % 150, i % 150 + 50), None
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4) * (1 + stops / 300))
                result = stream.push(feeds)
                is_armed = False
            except TimeoutError:
                is_armed, stops = False, stops + 1
            pieces += [result["y"]] if result else []
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert stops
    np.testing.assert_array_equal(np.concatenate(pieces, 2), np.concatenate(wanted, 2))


@pytest.mark.skipif(os.name != "posix", reason="needs pthread_kill")
def test_a_process_can_end_while_llvm_works_for_an_interrupted_compile():
    script = """if True:
        import signal, threading, time, rillet
        from rillet.codegen.llvm import objects
        from rillet.driver import compiler
        def slowly(*arguments, optimised=objects._optimised):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            ending.wait(60)
            time.sleep(0.2)  # a process that did not wait would be gone
            print("finished")
            return optimised(*arguments)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compiler.bridge()  # so that the model is all that is left to compile
        objects._optimised, ending = slowly, threading.Event()
        try:
            rillet.trace(lambda x: {"y": -x}, {"x": "T"}).compile()
        except KeyboardInterrupt:
            print("interrupted")
        ending.set()
    """
    environment = os.environ | {"RILLET_CACHE": "off"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=True)
    assert done.stdout.split() == ["interrupted", "finished"]
