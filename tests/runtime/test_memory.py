"""Memory for code, and arenas that shrink."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from programs import compiled

import rillet
from rillet.runtime.executable import Context

HUGE = 1 << 21
SUMS = "g (float[T] x) => (y) { a = CumSum(x, zero)  b = CumSum(a, zero)  y = ReduceMax(b) }"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def ones(count):
    return {"x": np.ones(count, np.float32)}


@pytest.fixture
def held():
    """The bytes allocated during the test and not freed."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def assert_gives_back(call, small, large, held):
    wanted = call(small)["y"]
    before = held()
    call(large)
    assert held() - before > 4 * HUGE
    for _ in range(20):
        np.testing.assert_array_equal(call(small)["y"], wanted)
    assert held() - before < HUGE


@pytest.mark.parametrize("text", [SUMS, SUMS.replace("[T]", "[]")], ids=["general", "compiled for each shape"])
def test_a_program_gives_back_a_large_arena(text, request):
    program = compiled(text, zero=0)
    program.run(ones(5))
    assert_gives_back(program.run, ones(5), ones(HUGE), request.getfixturevalue("held"))


def test_the_arenas_of_other_threads_go_too(request):
    program = compiled(SUMS, zero=0)
    idle, held = program.general._idle, request.getfixturevalue("held")
    program.run(ones(HUGE))
    first = idle.pop()  # as a thread does for the length of its run
    program.run(ones(5))
    idle.insert(0, first)
    del first
    for _ in range(20):
        program.run(ones(5))
    assert held() < HUGE


@pytest.mark.parametrize("kind", ["run", "step"])
def test_an_arena_that_the_data_sized_is_given_back(kind, request):
    text = "g (float x) => (y) { r = Range(start, x, one)  a = CumSum(r, zero)  y = ReduceMax(a) }"
    program = compiled(text, zero=0, start=np.float32(0), one=np.float32(1))
    call = program.run if kind == "run" else program.stream().step
    small, large = ({"x": np.array(count, np.float32)} for count in (5, HUGE))
    assert_gives_back(call, small, large, request.getfixturevalue("held"))


@pytest.mark.parametrize(("period", "most"), [(2, 1), (30, 3)])
def test_sizes_that_alternate_keep_their_arena(monkeypatch, period, most):
    program, sizes, resize = compiled(SUMS, zero=0), [], Context._resize_arena
    monkeypatch.setattr(Context, "_resize_arena", lambda self, size: sizes.append(size) or resize(self, size))
    for i in range(20 * period):
        program.run(ones(5 if i % period else HUGE // 4))
    assert sum(size > HUGE for size in sizes) == most


def executable_bytes():
    with open("/proc/self/maps") as file:  # noqa: PTH123
        spans = [fields[0].split("-") for fields in map(str.split, file) if "x" in fields[1] and len(fields) == 5]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@linux_only
def test_code_is_unmapped_with_its_program():
    model = rillet.trace(lambda x: {"y": np.tanh(x)}, {"x": "T"})
    model.compile().run(ones(3))
    programs = [model.compile() for _ in range(5)]
    before = executable_bytes()
    del programs
    assert executable_bytes() <= before - 5 * 4096


def in_new_process(script, **environment):
    command = [sys.executable, "-c", f"import ctypes, mmap, numpy as np, rillet\nif True:{script}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@linux_only
def test_code_stays_near_its_constants_in_a_scattered_address_space(tmp_path):
    """The only free pages are single ones, 3 GB apart."""
    script = """
        model = rillet.trace(lambda x: {"y": np.tanh(x)}, {"x": "T"})
        model(np.ones(3, np.float32))
        libc, gap, size_t = ctypes.CDLL(None), 3 << 30, ctypes.c_size_t
        libc.mmap.restype = size_t
        def reserve(size):
            return libc.mmap(None, size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, None)
        start = reserve(12 * gap)
        for size in (1 << 20, mmap.PAGESIZE):
            while start < reserve(size) < 1 << 63:
                pass
        for i in range(1, 12):
            assert libc.munmap(size_t(start + i * gap), size_t(mmap.PAGESIZE)) == 0
        for program in [model.compile() for _ in range(6)]:
            assert np.allclose(program.run({"x": np.ones(3, np.float32)})["y"], np.tanh(1))
    """
    in_new_process(script, RILLET_CACHE=str(tmp_path))


@linux_only
@pytest.mark.parametrize("is_warm", [False, True])
def test_forbidden_executable_memory_is_a_compile_error(tmp_path, is_warm):
    script = f"""
        model = rillet.trace(lambda x: {{"y": -x}}, {{"x": "T"}})
        if {is_warm}:
            model.compile().run({{"x": np.ones(3, np.float32)}})
        if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0:  # PR_SET_MDWE
            try:
                print(model(np.ones(3, np.float32)))
            except rillet.CompileError as error:
                print(error)
    """
    if not (printed := in_new_process(script, RILLET_CACHE=str(tmp_path))):
        pytest.skip("this kernel cannot forbid executable memory")
    assert "may not make memory executable" in printed and "model.export()" in printed
