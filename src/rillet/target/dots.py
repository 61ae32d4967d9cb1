"""Integer dot instructions: each 32-bit lane of the result sums the products of one word's worth of elements."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from rillet.graph import DType, dtype_named

_U8, _I8, _I16 = map(dtype_named, ("u8", "i8", "i16"))

LARGEST_PAIR = 128
"""Two weights that sum to no more than this can multiply any two bytes within int16."""


@dataclass(frozen=True)
class DotInstruction:
    """It multiplies `activations` by `weights`."""

    name: str
    activations: DType
    gives: Literal["total", "int32 pairs", "int16 pairs"]
    """A running total with the products added to it, or sums of neighbouring products that are yet to be added up."""
    intrinsics: tuple[str, ...]
    """LLVM's names for vectors of 128, 256 and 512 bits."""
    extension: str = ""
    """LLVM's name for the feature that brings it, if the processor's level does not."""
    weights: DType = _I8

    @property
    def may_saturate(self) -> bool:
        """Then it is used only on weights whose pairs stay within `LARGEST_PAIR`."""
        return self.gives == "int16 pairs"

    def intrinsic(self, lanes: int) -> str:
        return self.intrinsics[lanes.bit_length() - 3]


_VPDPBUSD = tuple(f"llvm.x86.avx512.vpdpbusd.{bits}" for bits in (128, 256, 512))
_VPDPWSSD = tuple(f"llvm.x86.avx512.vpdpwssd.{bits}" for bits in (128, 256, 512))
_PMADDUBSW = "llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx512.pmaddubs.w.512"
_PMADDWD = "llvm.x86.sse2.pmadd.wd", "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx512.pmaddw.d.512"

AVX512_VNNI = DotInstruction("vpdpbusd", _U8, "total", _VPDPBUSD, "avx512vnni")
AVX_VNNI = DotInstruction("vpdpbusd", _U8, "total", _VPDPBUSD, "avxvnni")
PMADDUBSW = DotInstruction("pmaddubsw", _U8, "int16 pairs", _PMADDUBSW)
PMADDWD = DotInstruction("pmaddwd", _I16, "int32 pairs", _PMADDWD)
WASM_DOT = DotInstruction("i32x4.dot_i16x8_s", _I16, "int32 pairs", ("llvm.wasm.dot",))
SDOT = DotInstruction("sdot", _I8, "total", ("llvm.aarch64.neon.sdot.v4i32.v16i8",), "dotprod")

AVX512_VNNI_16 = DotInstruction("vpdpwssd", _I16, "total", _VPDPWSSD, "avx512vnni", _I16)
AVX_VNNI_16 = DotInstruction("vpdpwssd", _I16, "total", _VPDPWSSD, "avxvnni", _I16)
PMADDWD_16 = DotInstruction("pmaddwd", _I16, "int32 pairs", _PMADDWD, weights=_I16)
WASM_DOT_16 = DotInstruction("i32x4.dot_i16x8_s", _I16, "int32 pairs", ("llvm.wasm.dot",), weights=_I16)
