"""Read-only arrays inside an object file, which never pass through LLVM as text."""

from __future__ import annotations

import hashlib

import numpy as np

from rillet.codegen.llvm.builder import Builder, Module, Value
from rillet.codegen.llvm.objects import compile_object
from rillet.graph import Array, DType
from rillet.support.memory import ALIGNMENT

_SYMBOL = "constants"
_MARK = hashlib.sha512(b"the constants of a rillet library follow").digest()[:ALIGNMENT]


class Block:
    """Memory that is laid out part by part, each aligned."""

    size = 0

    def reserve(self, size: int) -> int:
        start = self.size
        self.size += size + -size % ALIGNMENT
        return start


class Constants(Block):
    """LLVM writes a mark and then zeros. The arrays take their place in the finished object."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[int, Array]] = {}

    def address(self, k: Builder, array: Array, dtype: DType | None = None) -> Value:
        """The array must stay alive, since it is known by its identity."""
        if id(array) not in self._placed:
            content = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
            self._placed[id(array)] = self.reserve(content.size), content
        return k.offset(k.address_of(_SYMBOL), self._placed[id(array)][0])

    def compile(self, module: Module) -> bytearray:
        mark, rest = f"[{len(_MARK)} x i8]", f"[{self.size - len(_MARK)} x i8]"
        text = "".join(f"\\{byte:02x}" for byte in _MARK)
        module.declarations[_SYMBOL] = (
            f'@{_SYMBOL} = internal constant {{ {mark}, {rest} }} {{ {mark} c"{text}", {rest} zeroinitializer }}, '
            f"align {ALIGNMENT}"
        )
        code = bytearray(compile_object(module))
        start = code.index(_MARK)
        assert code.count(0, start + len(_MARK), start + self.size) == self.size - len(_MARK)
        for offset, content in self._placed.values():
            code[start + offset : start + offset + content.size] = content.data
        return code
