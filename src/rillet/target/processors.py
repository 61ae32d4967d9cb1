"""The processors that code is generated for. All that the generator knows of one is in its `Target`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rillet.graph import DType
from rillet.target import dots
from rillet.target.conventions import BARE, PLAIN, Conventions
from rillet.target.dots import DotInstruction


@dataclass(frozen=True)
class Architecture:
    """What all processors of one instruction set share."""

    name: str
    """As it starts an LLVM triple."""
    pointer_bytes: int = 8
    """Frames, records and tables of arrays give every pointer 8 bytes even so."""
    flush_bits: int = 0
    """Those of the float control register that make denormals count as zero. 0 if there is no such mode."""
    has_nan_maximum: bool = False
    """Whether one instruction gives the larger of two floats, or NaN if either is."""
    needs_aligned_floats: bool = False
    vectors_flush: bool = False
    """Whether vector instructions take denormals for zero in every mode."""
    clock: str = ""
    """The LLVM intrinsic that reads a steady counter, if there is one."""
    ticks_in_a_moment: int = 1 << 25
    """Of that clock: longer than a real-time step, and shorter than a person waits. Arm's runs at 24 MHz to 1 GHz."""


X86_64 = Architecture("x86_64", flush_bits=0x8040, clock="llvm.readcyclecounter", ticks_in_a_moment=1 << 28)
AARCH64 = Architecture("aarch64", flush_bits=1 << 24, has_nan_maximum=True, clock="llvm.readsteadycounter")
ARM = Architecture("arm", pointer_bytes=4, flush_bits=1 << 24, needs_aligned_floats=True, vectors_flush=True)
WASM32 = Architecture("wasm32", pointer_bytes=4, has_nan_maximum=True)


@dataclass(frozen=True)
class Caches:
    """In bytes. A budget is what may be counted on to stay cached while other data passes through."""

    line: int = 64
    near_budget: int = 16 << 10
    """Of the first level."""
    budget: int = 192 << 10
    """Of the last level that a core has to itself."""


@dataclass(frozen=True)
class Costs:
    """A rough core, which is enough to rank the schedules of one kernel."""

    loads_per_cycle: int = 2
    operations_per_cycle: int = 2
    latency: int = 4
    """Cycles before an accumulator can take its next term."""
    uncached_bytes_per_cycle: int = 8
    cycles_per_part: int = 30_000
    """Less work than this costs more to hand to another thread than to do."""

    @property
    def chains(self) -> int:
        """The independent accumulators that hide the latency."""
        return self.latency * self.operations_per_cycle


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Architecture
    cpu: str
    """LLVM's name for the processor."""
    description: str
    """What an exported header says that it needs."""
    vector_bytes: int
    registers: int
    needs: tuple[str, ...] = ()
    """LLVM's names for the extensions that define this level."""
    has_fma: bool = True
    has_rounding: bool = True
    """Whether floor, ceil and round are instructions."""
    converts_float16: bool = True
    has_float64: bool = True
    """Whether its arithmetic is instructions. If not, it is calls to the run-time ABI's helpers."""
    possible_dots: tuple[DotInstruction, ...] = ()
    """Fastest first. One that names an extension needs that among the `features`."""
    caches: Caches = Caches()
    costs: Costs = Costs()
    triple: str = ""
    conventions: Conventions = PLAIN
    features: str = ""
    tuning: str = ""
    """LLVM's name for a core to order instructions for. Unlike `cpu`, it brings no extensions."""
    keeps_denormals: bool = False
    """Set for the models that can tell them from zero."""

    @property
    def pointer_bytes(self) -> int:
        return self.architecture.pointer_bytes

    @property
    def flushes_denormals(self) -> bool:
        return bool(self.architecture.flush_bits) and not self.keeps_denormals

    @property
    def _dots(self) -> list[DotInstruction]:
        features = self.features.split(",")
        return [dot for dot in self.possible_dots if not dot.extension or f"+{dot.extension}" in features]

    def dots_for(self, weights: DType) -> list[DotInstruction]:
        """Those that this processor has, fastest first."""
        return [dot for dot in self._dots if dot.weights == weights]

    @property
    def extensions(self) -> list[str]:
        """Those beyond its level that generated code is written to use."""
        return list(dict.fromkeys(dot.extension for dot in self._dots if dot.extension))

    def with_extensions(self, *extensions: str) -> Target:
        return replace(self, features=",".join(f"+{extension}" for extension in dict.fromkeys(extensions) if extension))

    def keeping_denormals(self) -> Target:
        if self.architecture.vectors_flush and self.vector_bytes > 4:
            return replace(self, keeps_denormals=True, vector_bytes=4, registers=32, features=f"{self.features},-neon")
        return replace(self, keeps_denormals=True)

    def alignment(self, dtype: DType) -> int:
        """What loads and stores may count on."""
        return dtype.itemsize if self.architecture.needs_aligned_floats and dtype.kind == "f" else 1

    def lanes(self, dtype: DType) -> int:
        """Elements narrower than 32 bits are given 32-bit lanes, since kernels mix them with floats."""
        return max(1, self.vector_bytes // max(4, dtype.itemsize))


AVX512 = Target(
    "avx512", X86_64, "x86-64-v4", "x86-64-v4 (AVX2, and AVX-512 F, BW, CD, DQ and VL)", vector_bytes=64, registers=32,
    needs=("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"),
    possible_dots=(dots.AVX512_VNNI, dots.PMADDUBSW, dots.PMADDWD, dots.AVX512_VNNI_16, dots.PMADDWD_16),
)  # fmt: skip
AVX2 = Target(
    "avx2", X86_64, "x86-64-v3", "x86-64-v3 (AVX2, FMA, F16C, BMI1 and BMI2)", vector_bytes=32, registers=16,
    needs=("avx2", "fma", "f16c", "bmi2"),
    possible_dots=(dots.AVX_VNNI, dots.PMADDUBSW, dots.PMADDWD, dots.AVX_VNNI_16, dots.PMADDWD_16),
)  # fmt: skip
SSE2 = Target(
    "sse2", X86_64, "x86-64", "any x86-64 processor", vector_bytes=16, registers=16,
    has_fma=False, has_rounding=False, converts_float16=False, possible_dots=(dots.PMADDWD, dots.PMADDWD_16),
)  # fmt: skip
NEON = Target("neon", AARCH64, "generic", "64-bit Arm", vector_bytes=16, registers=32, possible_dots=(dots.SDOT,))
WASM = Target(
    "wasm", WASM32, "mvp", "WebAssembly with 128-bit SIMD", vector_bytes=16, registers=16,
    has_fma=False, converts_float16=False, features="+simd128,+sign-ext,+nontrapping-fptoint",
    possible_dots=(dots.WASM_DOT, dots.WASM_DOT_16), conventions=BARE,
)  # fmt: skip
ARMV7 = Target(
    "armv7", ARM, "generic", "ARMv7-A with NEON, and the hard-float ABI", vector_bytes=16, registers=16,
    has_fma=False, has_rounding=False, converts_float16=False, features="+vfp3,+neon",
    costs=Costs(loads_per_cycle=1, operations_per_cycle=1, latency=8),
)  # fmt: skip
CORTEX_M7 = Target(
    "cortex-m7", ARM, "cortex-m7",
    "Cortex-M7 with the double-precision FPU (FPv5-D16) turned on, and the hard-float ABI",
    vector_bytes=4, registers=32, converts_float16=False, conventions=BARE,
    caches=Caches(line=32, near_budget=8 << 10, budget=8 << 10), costs=Costs(operations_per_cycle=1, latency=3),
)  # fmt: skip
CORTEX_M4 = replace(
    CORTEX_M7, name="cortex-m4", cpu="cortex-m4",
    description="Cortex-M4 with the single-precision FPU (FPv4-SP-D16) turned on, and the hard-float ABI",
    has_fma=False, has_rounding=False, has_float64=False,
    costs=Costs(loads_per_cycle=1, operations_per_cycle=1, latency=3),
)  # fmt: skip

LEVELS = AVX512, AVX2, SSE2, NEON
"""Those that rillet itself runs on, best first."""
