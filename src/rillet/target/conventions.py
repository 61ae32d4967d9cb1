"""What each system's ABI asks of a function, beyond what LLVM takes from the triple.

The triple settles the calling convention, the prefix of symbols, and that Apple's systems and Android reserve `x18`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Conventions:
    has_unwind_tables: bool = False
    frame_pointer: Literal["none", "non-leaf", "all"] = "none"
    """Which functions must keep one."""
    probes_stack: bool = False
    """Whether the stack grows only when its pages are touched in order."""
    is_position_independent: bool = True


X86_WINDOWS = "x86_64-pc-windows"

PLAIN = Conventions()
"""On 32-bit Arm it marks functions as unable to unwind. Tables would need a routine from the C++ runtime."""
SYSTEM_V = Conventions(has_unwind_tables=True)
WINDOWS = Conventions(has_unwind_tables=True, probes_stack=True)
FRAME_RECORDS = Conventions(has_unwind_tables=True, frame_pointer="non-leaf")
"""Apple's systems require a chain of them, and Android's profilers and sanitizers walk it."""
BARE = Conventions(is_position_independent=False)


def conventions_of(triple: str) -> Conventions:
    """Of a 64-bit system."""
    if triple.startswith(X86_WINDOWS):
        return WINDOWS
    return FRAME_RECORDS if "apple" in triple or "android" in triple else SYSTEM_V
