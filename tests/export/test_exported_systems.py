"""What each system's ABI and tools ask of an exported library."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from toolchains import STRICT, TOOLCHAINS, WINE, Output, require, run_call, shell

import rillet
from rillet.codegen.llvm.builder import POINTER, Module
from rillet.codegen.llvm.objects import compile_assembly, compile_object
from rillet.export import build_library
from rillet.graph import I32, I64
from rillet.target.host import runnable_targets
from rillet.target.systems import TARGETS

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((24, 40), np.float32)
X = RNG.standard_normal((5, 24), np.float32)


@pytest.fixture(scope="module")
def layer():
    return rillet.trace(lambda x: {"y": np.tanh(x @ WEIGHTS)}, {"x": "5,24,f32"})


def llvm_tool(name):
    """Debian puts only some of them on the path."""
    return next(iter(sorted(Path("/usr/lib").glob(f"llvm-*/bin/{name}"))), name)


def under_pressure(target):
    """The assembly of a function that wants every integer register, and makes a call."""
    module = Module(TARGETS[target])
    with module.function("crowded", [POINTER, POINTER], public=True) as k:
        k.call(k.arguments[1])
        slots = [k.offset(k.arguments[0], i, I64) for i in range(32)]
        values = [k.effect(f"load volatile i64, {slot}", I64) for slot in slots]
        for slot, value in zip(slots, values, strict=True):
            k.statement(f"store volatile {value}, {slot}")
    return compile_assembly(module)


@pytest.mark.parametrize("target", ["aarch64-linux-android", "aarch64-apple-ios", "aarch64-apple-darwin"])
def test_phones_and_macs_keep_x18_and_their_frame_records(target):
    assert re.search(r"\bx18\b", under_pressure("aarch64-linux-gnu"))
    assembly = under_pressure(target)
    assert not re.search(r"\b[xw]18\b", assembly)
    assert re.search(r"(add|mov)\s+x29, sp", assembly)


@pytest.mark.parametrize(
    ("target", "architecture", "system"),
    [
        ("aarch64-apple-darwin", "arm64", ("macos", "11.0", "11.0")),
        ("aarch64-apple-ios", "arm64", ("ios", "12.0", "12.0")),
        ("x86_64-apple-darwin+dispatch", "x86_64", ("macos", "10.13", "10.13")),
    ],
)
def test_apple_objects_link_with_no_library(target, architecture, system, layer, tmp_path):
    layer.export(tmp_path, name="net", target=target)
    options = "-arch", architecture, "-platform_version", *system, "-fatal_warnings", "-dylib", "-u", "_net_run"
    shell(llvm_tool("ld64.lld"), *options, "net.o", "-o", "net.dylib", folder=tmp_path)
    assert b"__unwind_info" in (tmp_path / "net.dylib").read_bytes()


@pytest.mark.parametrize("target", ["aarch64-linux-android", "armv7-linux-gnueabihf", "x86_64-linux-gnu+dispatch"])
def test_elf_objects_link_into_shared_libraries(target, layer, tmp_path):
    layer.export(tmp_path, name="net", target=target)
    options = "-shared", "--fatal-warnings", "-z", "text", "-z", "defs", "-z", "max-page-size=16384"
    shell("ld.lld", *options, "net.o", "-o", "net.so", folder=tmp_path)
    assert (b".ARM.exidx" if "armv7" in target else b".eh_frame") in (tmp_path / "net.so").read_bytes()


def test_a_windows_object_links_as_msvc_does_with_no_library(layer, tmp_path):
    layer.export(tmp_path, name="net", target="x86_64-pc-windows-msvc+dispatch")
    shell(
        llvm_tool("lld-link"), "/dll", "/noentry", "/nodefaultlib", "/wx", "/export:net_run", "net.o", folder=tmp_path
    )
    assert b".pdata" in (tmp_path / "net.dll").read_bytes()


def test_a_large_frame_on_windows_touches_each_page_in_order(tmp_path):
    """The stack is Windows' own kind: only the page below the lowest one used may be touched next."""
    TOOLCHAINS["sse2"].require()
    module = Module(replace(TARGETS["x86_64-pc-windows-msvc"], triple="x86_64-pc-windows-elf"))
    with module.function("deep", [I32], I32, public=True) as k:
        slot = k.scratch(20_000, I32)
        k.statement(f"store volatile {k.arguments[0]}, {slot}")
        k.finish(k.effect(f"load volatile i32, {slot}", I32))
    (tmp_path / "deep.o").write_bytes(compile_object(module))
    (tmp_path / "grow.c").write_text("""
        #include <signal.h>
        #include <stdlib.h>
        #include <sys/mman.h>
        #include <ucontext.h>
        __attribute__((ms_abi)) int deep(int);
        enum { PAGE = 4096, SIZE = 64 * PAGE };
        static char *lowest, spare[1 << 17];
        static void grow(int number, siginfo_t *fault, void *context) {
            lowest -= PAGE;
            if ((char *)fault->si_addr < lowest) _Exit(2);
            mprotect(lowest, PAGE, PROT_READ | PROT_WRITE);
        }
        static void call(void) { _Exit(deep(7) != 7); }
        int main(void) {
            char *stack = mmap(0, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            mprotect(lowest = stack + SIZE - PAGE, PAGE, PROT_READ | PROT_WRITE);
            sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, 0);
            sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = grow, .sa_flags = SA_SIGINFO | SA_ONSTACK}, 0);
            ucontext_t context;
            getcontext(&context);
            context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = SIZE};
            makecontext(&context, call, 0);
            return setcontext(&context);
        }""")
    shell("cc", "grow.c", "deep.o", "-o", "grow", folder=tmp_path)
    shell("./grow", folder=tmp_path)


def test_the_example_runs_on_windows(layer, tmp_path):
    toolchain = TOOLCHAINS["windows"].require()
    layer.export(tmp_path, target="x86_64-pc-windows-msvc+dispatch")
    shell(*toolchain.compiler, *STRICT, "model_example.c", "model.o", folder=tmp_path)
    assert "out_y[0] = 0" in shell(WINE, "a.exe", folder=tmp_path)


@pytest.mark.parametrize(("name", "level"), [("nehalem", "sse2"), ("haswell", "avx2"), ("dispatch", None)])
def test_dispatch_gives_the_very_bits_of_the_best_level(name, level, layer, tmp_path):
    toolchain, level = TOOLCHAINS[name].require(), level or next(iter(runnable_targets()))

    def result(target):
        layer.export(tmp_path, target=target)
        return toolchain.play(tmp_path, "model", [("init",), ("run", X, Output((5, 40), np.float32))])[1][1][0]

    got = result(toolchain.target)
    np.testing.assert_allclose(got, np.tanh(X @ WEIGHTS), atol=1e-5)
    assert np.array_equal(got, result("x86_64-linux-gnu" + f"+{level}" * (level != "sse2")))
    assert level == "sse2" or not np.array_equal(got, result("x86_64-linux-gnu"))


def test_one_missing_extension_rules_a_level_out(layer, tmp_path):
    TOOLCHAINS["haswell"].require()
    layer.export(tmp_path, target="x86_64-linux-gnu+avx2")
    (tmp_path / "ask.c").write_text('#include "model.h"\nint main(void) { return model_is_supported(); }')
    shell("cc", "ask.c", "model.o", folder=tmp_path)
    lacking = [f"Haswell,-{feature}" for feature in ("avx2", "fma", "f16c", "bmi2", "movbe", "abm", "xsave")]
    runs = [["qemu-x86_64", "-cpu", cpu, tmp_path / "a.out"] for cpu in ("Haswell", *lacking)]
    assert [subprocess.run(run, capture_output=True).returncode for run in runs] == [1] + [0] * len(lacking)


def test_levels_share_the_weights_that_they_lay_out_alike():
    table = RNG.standard_normal((1000, 64), np.float32)
    graph = rillet.trace(lambda i: {"y": np.asarray(table, like=i)[i]}, {"i": "3,i64"}).recipe.core_graph
    assert build_library(graph, "net", "x86_64-linux-gnu+dispatch", {}).generated.weights.nbytes < 1.1 * table.nbytes


@pytest.mark.parametrize("name", ["neon", "armv7", "wasm", "cortex-m4"])
def test_int8_weights_stay_bytes(name, tmp_path):
    toolchain, weights = TOOLCHAINS[name].require(), RNG.standard_normal((256, 256), np.float32)
    feeds = {"x": RNG.standard_normal((2, 256), np.float32)}
    model = rillet.trace(lambda x: {"y": x @ weights}, {"x": "2,256,f32"}).quantize([feeds])
    model.export(tmp_path, target=toolchain.target)
    assert (tmp_path / "model.o").stat().st_size < 1.3 * weights.size
    wanted = model.recipe.evaluate(feeds)["y"]
    _, (_, (got,)) = toolchain.play(tmp_path, "model", [("init",), run_call(model, feeds, [wanted])])
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_square_roots_without_an_instruction_are_exact(tmp_path):
    edges = [0.0, -0.0, -1.0, np.inf, -np.inf, np.nan, 5e-324, 1e-310, np.finfo(float).max, 4.0, np.nextafter(4, 0)]
    x = np.concatenate([edges, RNG.integers(0, 0x7FF << 52, 2000).view(np.float64)])
    rillet.trace(lambda x: {"y": np.sqrt(x)}, {"x": f"{x.size},f64"}).export(tmp_path, target="cortex-m4")
    _, (_, (y,)) = (
        TOOLCHAINS["cortex-m4"].require().play(tmp_path, "model", [("init",), ("run", x, Output(x.shape, x.dtype))])
    )
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y, np.sqrt(x))
    assert np.signbit(y[1])


def test_cmake_builds_a_program_on_the_cpp_class(tmp_path):
    require("cmake", "make", "c++")
    rillet.trace(lambda x: {"y": np.cumsum(x)}, {"x": "T,f32"}).pulse("T").export(tmp_path / "a folder", name="Net")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.12)
        project(user CXX)
        find_package(Net REQUIRED PATHS "a folder")
        add_executable(user user.cpp)
        target_compile_options(user PRIVATE -std=c++11 -pedantic -Wshadow -Wconversion {" ".join(STRICT)})
        target_link_libraries(user PRIVATE Net::Net)""")
    (tmp_path / "user.cpp").write_text("""
        #include "Net.h"
        int main() {
            float x = 2, y = 0;
            size_t frames[1];
            Net_instance first, other;
            first.run(&x, &y);
            Net_instance moved(static_cast<Net_instance &&>(first));
            if (moved.run(&x, &y) || y != 4 || other.run(&x, &y) || y != 2) return 1;
            other = static_cast<Net_instance &&>(moved);
            if (other.run(&x, &y) || y != 6 || other.flush(0, nullptr, &y, frames)) return 2;
            other.init();
            return other.run(&x, &y) || y != 2 || reinterpret_cast<uintptr_t>(other.memory()) % 64;
        }""")
    shell("cmake", "-B", "build", folder=tmp_path)
    shell("cmake", "--build", "build", folder=tmp_path)
    shell("build/user", folder=tmp_path)
