"""The functions through which Python calls generated code, and is called back. `runtime/bridge.py` says what each does.

They use the stable ABIs of CPython and NumPy, at the addresses that their functions have in this process.
"""

from __future__ import annotations

import ctypes

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found, unused-ignore]

from rillet.codegen.cpu import parallel
from rillet.codegen.llvm.builder import POINTER, Builder, Index, Module, Value
from rillet.graph import BOOL, I32, I64, DType
from rillet.support.interrupts import call_watcher
from rillet.target.abi import OVERLAP, Frame, Pool, Status
from rillet.target.processors import Target

_PYBUF_SIMPLE = 0  # asks for contiguous bytes, and for no description of them
_BUFFER_BYTES = 80  # sizeof(Py_buffer), which the stable ABI fixes. The address comes first.
_BUFFER_OWNER, _BUFFER_LENGTH = 8, 16
_TYPE = object.__basicsize__ - 8  # the last field of every object's header
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (object.__basicsize__ + 8 * i for i in (0, 1, 2, 5, 6))  # in NumPy's ABI
_C_CONTIGUOUS = 1
_PY_EQ = 2
_PYARRAY_EMPTY = 184  # in the table of NumPy's C functions
_MOST_AXES = 64


def bridge_module(target: Target) -> Module:
    module = Module(target)
    for define in (_define_call, _define_match, _define_allocate, _define_unstack, _define_host, _define_poll):
        define(module)
    parallel.define_work(module)
    return module


def _python(k: Builder, function: str, *arguments: Index, result: DType | None = None) -> Value:
    address = ctypes.cast(getattr(ctypes.pythonapi, function), ctypes.c_void_p).value or 0
    callee = _pointer(k, address)
    if result is None:
        k.call(callee, *arguments)
        return callee
    return k.call_for(result, callee, *arguments)


def _object(k: Builder, value: object) -> Value:
    """The address of a Python object that lives as long as the process."""
    return _pointer(k, id(value))


def _pointer(k: Builder, address: int) -> Value:
    return Value(k, f"inttoptr (i64 {address} to ptr)", POINTER, 1, 0)


def _item(k: Builder, items: Value, i: Index) -> Value:
    return _python(k, "PyTuple_GetItem", items, i, result=POINTER)


def _define_call(module: Module) -> None:
    with module.function("call", [POINTER, POINTER, I64], POINTER, public=True) as k:
        frame, arrays, last = (k.load(k.offset(k.arguments[1], i, POINTER), POINTER) for i in range(3))
        count = _python(k, "PyList_Size", arrays, result=I64) + 1  # the frame comes first
        buffers = k.effect(f"alloca [{_BUFFER_BYTES} x i8], {count}, align 8", POINTER)
        addresses = k.effect(f"alloca ptr, {count}", POINTER)

        def release(held: Index) -> None:
            with k.loop(held) as i:
                _python(k, "PyBuffer_Release", k.offset(buffers, i * _BUFFER_BYTES))

        def extent(i: Index) -> tuple[Value, Value]:
            buffer = k.offset(buffers, i * _BUFFER_BYTES)
            start = k.load(buffer, I64)
            return start, start + k.load(k.offset(buffer, _BUFFER_LENGTH), I64)

        written = _python(k, "PyLong_AsLongLong", last, result=I64)
        with k.loop(count) as i:
            item = k.variable(frame)
            with k.when(k.value(i) > 0):
                item.set(_python(k, "PyList_GetItem", arrays, i - 1, result=POINTER))
            array = item.get()
            buffer = k.offset(buffers, i * _BUFFER_BYTES)
            # NumPy allocates to give a buffer. Unless overlaps are checked, an array's address is all that is needed.
            k.store(k.offset(buffer, _BUFFER_OWNER), k.value(0))
            is_plain = k.variable(False, BOOL)
            with k.when(written.equal(0) & k.load(k.offset(array, _TYPE), I64).equal(id(np.ndarray))):
                is_plain.set((k.load(k.offset(array, _FLAGS), I32) & _C_CONTIGUOUS) > 0)
                k.store(buffer, k.load(k.offset(array, _DATA), POINTER))
            with k.when(~is_plain.get()):
                failed = _python(k, "PyObject_GetBuffer", array, buffer, k.value(_PYBUF_SIMPLE, I32), result=I32) < 0
                with k.when(failed):
                    release(i)
                    k.finish(k.value(0, POINTER))
            k.store(k.offset(addresses, i, POINTER), k.load(buffer, POINTER))
        status = k.variable(0)
        with k.loop(count, count - written) as i:
            start, end = extent(i)
            with k.loop(i, 1) as j:
                other_start, other_end = extent(j)
                is_shared = k.value(k.larger(start, other_start)) < k.smaller(end, other_end)
                status.set(k.select(is_shared, OVERLAP, status.get()))
        with k.when(status.get().equal(0)):
            thread = _python(k, "PyEval_SaveThread", result=POINTER)
            status.set(_run(k, k.load(addresses, POINTER), k.offset(addresses, 1, POINTER)))
            _python(k, "PyEval_RestoreThread", thread)
        release(count)
        with k.when(status.get().equal(Status.INTERRUPTED) | status.get().equal(Status.HOST_FAILED)):
            k.finish(k.value(0, POINTER))
        k.finish(_python(k, "PyLong_FromLongLong", status.get(), result=POINTER))


def _run(k: Builder, frame: Value, arrays: Value) -> Value:
    """Call the frame's function, with its workers if they are free. No interrupt can come between claim and release."""
    slot = k.offset(frame, Frame.POOL, I64)

    def running() -> Value:
        return k.offset(k.load(slot, POINTER), Pool.RUNNING, I64)

    with k.when(~k.load(slot, I64).equal(0)), k.when(~k.exchange_shared(running(), 0, 1)):
        k.store(slot, k.value(0))
    status = k.call_for(I64, k.load(k.offset(frame, Frame.FUNCTION, I64), POINTER), arrays, frame)
    with k.when(~k.load(slot, I64).equal(0)):
        k.store_shared(running(), 0)
    return status


def _spec(k: Builder, specs: Value, i: Index) -> list[Value]:
    entry = _item(k, specs, i)
    return [_item(k, entry, field) for field in range(3)]


def _define_match(module: Module) -> None:
    with module.function("match", [POINTER, POINTER, I64], POINTER, public=True) as k:
        given, specs, flags = (k.load(k.offset(k.arguments[1], i, POINTER), POINTER) for i in range(3))
        needed = _python(k, "PyLong_AsLongLong", flags, result=I64)
        count = _python(k, "PyTuple_Size", specs, result=I64)
        found = _python(k, "PyList_New", count, result=POINTER)
        with k.when(found.equal(0)):
            k.finish(found)

        def require(condition: Value) -> None:
            with k.when(~condition):
                k.finish(k.call_for(POINTER, k.address_of("mismatch"), found))

        require(k.load(k.offset(given, _TYPE), I64).equal(id(dict)))
        require(_python(k, "PyDict_Size", given, result=I64).equal(count))
        with k.loop(count) as i:
            name, dtype, shape = _spec(k, specs, i)
            array = _python(k, "PyDict_GetItem", given, name, result=POINTER)
            require(~array.equal(0))
            kind = k.load(k.offset(array, _TYPE), POINTER)
            require(_python(k, "PyType_IsSubtype", kind, _object(k, np.ndarray), result=I32) > 0)
            _python(k, "Py_IncRef", array)
            _python(k, "PyList_SetItem", found, i, array, result=I32)
            own, rank = k.load(k.offset(array, _DTYPE), POINTER), k.load(k.offset(array, _RANK), I32).to(I64)
            require(
                (_python(k, "PyObject_RichCompareBool", own, dtype, k.value(_PY_EQ, I32), result=I32) > 0)
                & (k.load(k.offset(array, _FLAGS), I32).to(I64) & needed).equal(needed)
                & rank.equal(_python(k, "PyTuple_Size", shape, result=I64))
            )
            with k.loop(rank) as axis:
                size = k.load(k.offset(k.load(k.offset(array, _SHAPE), POINTER), axis, I64), I64)
                require(size.equal(_python(k, "PyLong_AsLongLong", _item(k, shape, axis), result=I64)))
        k.finish(found)
    with module.function("mismatch", [POINTER], POINTER) as k:
        _python(k, "Py_DecRef", k.arguments[0])
        _python(k, "Py_IncRef", _object(k, None))
        k.finish(_object(k, None))


def _define_allocate(module: Module) -> None:
    with module.function("allocate", [POINTER, POINTER, I64], POINTER, public=True) as k:
        specs, arrays = (k.load(k.offset(k.arguments[1], i, POINTER), POINTER) for i in range(2))
        table = _python(k, "PyCapsule_GetPointer", _object(k, _ARRAY_API), k.value(0, POINTER), result=POINTER)
        empty, sizes = k.load(k.offset(table, _PYARRAY_EMPTY, POINTER), POINTER), k.scratch(_MOST_AXES, I64)
        named = _python(k, "PyDict_New", result=POINTER)

        def fail_if(condition: Value) -> None:
            with k.when(condition):
                _python(k, "Py_DecRef", named)
                k.finish(k.value(0, POINTER))

        fail_if(named.equal(0))
        with k.loop(_python(k, "PyTuple_Size", specs, result=I64)) as i:
            name, dtype, shape = _spec(k, specs, i)
            rank = _python(k, "PyTuple_Size", shape, result=I64)
            with k.loop(k.smaller(rank, _MOST_AXES)) as axis:
                k.store(k.offset(sizes, axis, I64), _python(k, "PyLong_AsLongLong", _item(k, shape, axis), result=I64))
            _python(k, "Py_IncRef", dtype)  # NumPy takes this reference
            array = k.call_for(POINTER, empty, rank.to(I32), sizes, dtype, k.value(0, I32))
            fail_if(array.equal(0))
            failed = _python(k, "PyList_Append", arrays, array, result=I32)
            failed |= _python(k, "PyDict_SetItem", named, name, array, result=I32)
            _python(k, "Py_DecRef", array)
            fail_if(failed < 0)
        k.finish(named)


def _define_unstack(module: Module) -> None:
    with module.function("unstack", [POINTER, POINTER, I64], POINTER, public=True) as k:
        stack, size, arrays = (k.load(k.offset(k.arguments[1], i, POINTER), POINTER) for i in range(3))
        move = _pointer(k, ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0)
        source, step = k.load(k.offset(stack, _DATA), POINTER), _python(k, "PyLong_AsLongLong", size, result=I64)
        with k.loop(_python(k, "PyList_Size", arrays, result=I64)) as i:
            array = _python(k, "PyList_GetItem", arrays, i, result=POINTER)
            k.call(move, k.load(k.offset(array, _DATA), POINTER), k.offset(source, step * i), step)
        _python(k, "Py_IncRef", _object(k, None))
        k.finish(_object(k, None))


def _define_host(module: Module) -> None:
    with module.function("host", [I64, I64, POINTER], I64, public=True) as k:
        step, arrays, function = k.arguments
        state = _python(k, "PyGILState_Ensure", result=I32)
        numbers = [_python(k, "PyLong_FromLongLong", number, result=POINTER) for number in (step, arrays)]
        has_failed = k.variable(1)
        with k.when(~(numbers[0].equal(0) | numbers[1].equal(0))):
            result = _python(k, "PyObject_VectorcallDict", function, k.table(numbers), 2, 0, result=POINTER)
            has_failed.set(result.equal(0).to(I64))
            _python(k, "Py_DecRef", result)
        for number in numbers:
            _python(k, "Py_DecRef", number)
        _python(k, "PyGILState_Release", state)
        k.finish(has_failed.get())


def _define_poll(module: Module) -> None:
    with module.function("poll_signals", [], I64, public=True) as k:
        state = _python(k, "PyGILState_Ensure", result=I32)
        has_raised = k.variable(1)
        with k.when(_python(k, "PyErr_CheckSignals", result=I32).equal(0)):
            result = _python(k, "PyObject_CallNoArgs", _object(k, call_watcher), result=POINTER)
            has_raised.set(result.equal(0).to(I64))
            _python(k, "Py_DecRef", result)
        _python(k, "PyGILState_Release", state)
        k.finish(has_raised.get())
