"""Compiles mini-ops into plain loops over arrays, with nothing of the kernel generators in between."""

import ctypes
from dataclasses import dataclass

import numpy as np

from rillet.codegen.cpu import primitives, processor
from rillet.codegen.llvm.builder import POINTER, Module
from rillet.codegen.llvm.objects import compile_object
from rillet.graph import Fact
from rillet.graph.facts import I64
from rillet.ops.elementwise import Elementwise
from rillet.runtime.linking import Library


@dataclass(frozen=True)
class Loop:
    op: Elementwise
    dtypes: tuple[np.dtype, ...]
    lanes: int

    @property
    def result(self):
        return self.op.facts([Fact(dtype, ()) for dtype in self.dtypes])[0].dtype

    def write(self, module, name):
        with module.function(name, [I64, POINTER, *[POINTER] * len(self.dtypes)], public=True) as k:
            count, destination, *sources = k.arguments
            mode = processor.enter_float_mode(k)
            with k.loop(count, step=self.lanes) as i:
                operands = [self._read(k, *source, i) for source in zip(sources, self.dtypes, strict=True)]
                if self.op.to is None:
                    value = primitives.apply(self.op.name, operands)
                else:
                    value = primitives.cast(operands[0], self.op.to)
                k.store(k.offset(destination, i, self.result), primitives.to_storage(value, self.result))
            processor.set_float_mode(k, mode)

    def _read(self, k, pointer, dtype, i):
        stored = k.load(k.offset(pointer, i, dtype), primitives.storage_dtype(dtype), self.lanes)
        return primitives.from_storage(stored, dtype)


def module_of(loops, target):
    module = Module(target)
    for number, loop in enumerate(loops):
        loop.write(module, f"loop{number}")
    return module


class Compiled:
    def __init__(self, loops, target):
        self._loops = list(loops)
        self._library = Library(compile_object(module_of(self._loops, target)), target)

    def run(self, loop, *operands):
        count = len(operands[0])
        padded = [np.resize(x, count + loop.lanes) for x in operands]
        result = np.empty(count + loop.lanes, loop.result)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(operands)))
        function = signature(self._library.address(f"loop{self._loops.index(loop)}"))
        function(count, *(x.ctypes.data for x in (result, *padded)))
        return result[:count]
