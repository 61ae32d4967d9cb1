"""Functions given as machine code, for what LLVM has no instruction or intrinsic for.

Inline assembly would need LLVM's parser for the target, and llvmlite has only the host's.
"""

from __future__ import annotations

STACK_PROBE = "rillet.probe"

_PROBE = bytes.fromhex(
    "50"  # push rax
    "48 f7 d8"  # neg rax
    "51"  # push rcx
    "31 c9"  # xor ecx, ecx
    "48 81 e9 00 10 00 00"  # again: sub rcx, 4096
    "48 39 c1"  # cmp rcx, rax
    "48 0f 4c c8"  # cmovl rcx, rax
    "84 44 0c 18"  # test [rsp + rcx + 24], al
    "48 39 c1"  # cmp rcx, rax
    "7f e9"  # jg again
    "59"  # pop rcx
    "58"  # pop rax
    "c3"  # ret
)


def machine_function(name: str, result: str, code: bytes) -> str:
    """The IR of a function without parameters that is just `code`."""
    text = "".join(f"\\{byte:02x}" for byte in code)
    return (
        f'define internal {result} @{name}() naked nounwind prologue [{len(code)} x i8] c"{text}" {{\nunreachable\n}}'
    )


def stack_probe() -> str:
    """Windows' `__chkstk`: it touches each page of the `rax` bytes below the caller's stack, and keeps all registers.

    MSVC and MinGW have it under different names, and loaded code may lie too far from either to call it.
    """
    return machine_function(STACK_PROBE, "void", _PROBE)
