"""Copies of the user's functions with all that they read, so that tracing them later gives what it would give today."""

from __future__ import annotations

import argparse
import copy
import random
import sys
import sysconfig
from abc import ABC, ABCMeta
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

from rillet.tracing.traced import TracedOperator

T = TypeVar("T")

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_MODULE_HEADER = ("__builtins__", "__name__", "__package__", "__file__")
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def frozen(value: T) -> T:
    """A deep copy that goes through globals, closures, classes and modules. What belongs to a library is shared."""
    return cast(T, _Freezer().copy(value))


class _Module:
    """Stands for a module, and holds copies of the attributes that functions name."""

    def __init__(self, module: ModuleType) -> None:
        self._frozen_from = module

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_frozen_from"), name)


class _Freezer:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        """Keyed by the original's id. The original is held too, so that no other object can get that id."""
        self._globals: dict[int, dict[str, Any]] = {}
        self._modules: list[tuple[Any, _Module]] = []
        self._names: set[str] = set()
        """All that the functions so far may look up in a module."""
        self._packages: set[str] = set()
        """Those that define an operator are the user's, even if they are installed."""

    def copy(self, value: Any) -> Any:
        result = self._copy(value)
        while missing := [
            (module, own, name)
            for module, own in self._modules
            for name in (self._names & vars(module).keys()) - vars(own).keys()
        ]:
            for module, own, name in missing:
                vars(own)[name] = self._copy(vars(module)[name])
        return result

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in ("rillet", "numpy") or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self._packages or package == "__main__" or not file.startswith(_INSTALLED)

    def _noted(self, value: Any, own: T) -> T:
        self._copies[id(value)] = value, own
        return own

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        kind = type(value)
        if isinstance(value, np.ndarray):
            return self._noted(value, value.copy("K"))
        if kind in (dict, OrderedDict, defaultdict):
            own = self._noted(value, copy.copy(value))
            own.update({key: self._copy(item) for key, item in value.items()})
            return own
        if kind in (list, deque):
            own = self._noted(value, copy.copy(value))
            own.clear()
            own.extend(map(self._copy, value))
            return own
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return getattr(kind, "_make", tuple)(map(self._copy, value))
        if kind in (set, bytearray, *_GENERATORS):
            return self._noted(value, copy.copy(value) if kind is set else copy.deepcopy(value))
        if kind is partial:
            return partial(self._copy(value.func), *self._copy(value.args), **self._copy(value.keywords))
        if kind is MethodType:
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if kind in (staticmethod, classmethod):
            return kind(self._copy(value.__func__))
        if kind is property:
            return property(*self._copy((value.fget, value.fset, value.fdel)))
        if kind is FunctionType:
            return self._function(value) if self._is_users(value.__globals__.get("__name__")) else value
        if kind is _Module or (isinstance(value, ModuleType) and self._is_users(value.__name__)):
            self._modules.append((value, self._noted(value, _Module(getattr(value, "_frozen_from", value)))))
            return self._modules[-1][1]
        if isinstance(value, type):
            return self._class(value) if self._is_plain_class(value) else value
        if kind is TracedOperator:
            self._packages.add(str(getattr(value.function, "__module__", "")).partition(".")[0])
        if kind in (TracedOperator, SimpleNamespace, argparse.Namespace) or self._is_plain_class(kind):
            return self._instance(value)
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        code, outer = function.__code__, function.__globals__
        scope = self._globals.setdefault(id(outer), {name: outer[name] for name in _MODULE_HEADER if name in outer})
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # `super()` goes on from the class in `__class__`, which must stay the original. See `_class`.
        fresh = [cell for name, cell in cells.items() if name != "__class__" and id(cell) not in self._copies]
        for cell in fresh:
            self._noted(cell, CellType())
        closure = tuple(cell if name == "__class__" else self._copies[id(cell)][1] for name, cell in cells.items())
        own = self._noted(function, FunctionType(code, scope, function.__name__, None, closure))
        for cell in fresh:
            with suppress(ValueError):  # it is empty
                self._copies[id(cell)][1].cell_contents = self._copy(cell.cell_contents)
        self._names.update(names := set(_names_in(code)))
        scope.update({name: self._copy(outer[name]) for name in names if name in outer and name not in scope})
        own.__defaults__, own.__kwdefaults__ = self._copy((function.__defaults__, function.__kwdefaults__))
        vars(own).update(self._copy(vars(function)))
        return own

    def _is_plain_class(self, kind: type) -> bool:
        """Whether the class and its bases are the user's, and subclassing it has no side effect."""
        bases = [base for base in kind.__mro__ if base not in (object, ABC)]
        is_quiet = type(kind) in (type, ABCMeta) and not any("__init_subclass__" in vars(base) for base in bases)
        return bool(bases) and is_quiet and all(self._is_users(base.__module__) for base in bases)

    def _class(self, kind: type) -> type:
        """A subclass of it and of the copies of its bases, which hides its attributes behind copies."""
        original = vars(kind).get("_frozen_from", kind)
        parents = kind.__bases__ if original is kind else kind.__bases__[1:]
        bases = [own for base in parents if (own := self._copy(base)) is not base]
        if id(kind) in self._copies:  # a method of a base names it
            return cast(type, self._copies[id(kind)][1])
        header = {"__module__": kind.__module__, "__slots__": (), "_frozen_from": original}
        own = self._noted(kind, type(kind)(kind.__name__, (original, *bases), header))
        for name, value in list(vars(kind).items()):
            is_internal = name in (*header, "_abc_impl") or (name.startswith("__") and not callable(value))
            if not is_internal and not isinstance(value, MemberDescriptorType):
                setattr(own, name, self._copy(value))
        return own

    def _instance(self, value: Any) -> Any:
        kind = self._copy(type(value))
        if id(value) in self._copies:  # its class holds it
            return self._copies[id(value)][1]
        own = self._noted(value, SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind))
        for slot in (x for base in type(value).__mro__ for x in vars(base).values()):
            if isinstance(slot, MemberDescriptorType) and not slot.__name__.startswith("__"):
                with suppress(AttributeError):  # it is not set
                    slot.__set__(own, self._copy(slot.__get__(value)))
        if hasattr(value, "__dict__"):
            vars(own).update({name: self._copy(x) for name, x in vars(value).items()})
        return own


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
