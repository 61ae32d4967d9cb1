"""A kernel: expressions over strided operands in one loop space. Equal kernels share their code.

Pointwise chains, reductions, norms, pools, gathers, copies and contractions are all this one thing.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from rillet.graph import F32, F64, Cost, Dim, DType, Shape, is_float
from rillet.ops import Combiner
from rillet.target.dots import DotInstruction

Role: TypeAlias = Literal["argument", "temporary", "constant", "position"]

_COSTLY = 8  # instructions: more than it takes to store a term and load it again

NARROW_INTEGERS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
"""Their widths. Each has a byte to itself, and is only moved or cast."""


@cache
def storage_dtype(dtype: DType) -> DType | None:
    """What a kernel loads and stores for elements of `dtype`. None if it cannot hold them."""
    if (is_float(dtype) and dtype.itemsize < 4) or dtype.name in NARROW_INTEGERS:
        return np.dtype(f"u{dtype.itemsize}")
    return dtype if dtype.kind in "iub" or dtype in (F32, F64) else None


@dataclass(frozen=True)
class Access:
    """How an operand is laid over the loop space. Each takes one argument: its address, or its first position."""

    dtype: DType
    strides: Shape
    role: Role
    """An argument may not be read past its end, and a constant may be laid out anew."""
    panel: int = 0
    """If set, the vector axis is cut into contiguous runs this long, and its stride holds from run to run."""


@dataclass(frozen=True)
class Subscript:
    """A further axis of an operand, at the position that the term `index` gives."""

    index: int
    stride: Dim
    length: Dim


@dataclass(frozen=True)
class Immediate:
    value: float
    dtype: DType


@dataclass(frozen=True)
class Scalar:
    """A constant from the kernel's table of 8-byte slots, which keeps its value out of the code."""

    slot: int
    dtype: DType


@dataclass(frozen=True)
class Load:
    access: int
    subscript: Subscript | None = None


@dataclass(frozen=True)
class Apply:
    function: str
    operands: tuple[int, ...]
    dtype: DType
    cost: int
    counts: Cost | None = field(default=None, kw_only=True)
    """Of the mini-op behind it, for estimates."""


@dataclass(frozen=True)
class Rank(Apply):
    """How many elements along the one reduced axis go before this one, in the order of `Argsort`.

    It is only the subscript of a kernel's one store, which leaves out the ranks past its length.
    """

    MOST_ROOMS: ClassVar[int] = 8
    """And so the most threads that share the rows."""

    descending: bool
    room: int
    """The access to work in: integers as wide as the elements, four for each element of up to `MOST_ROOMS` rows."""


@dataclass(frozen=True)
class Descent(Apply):
    """The values of the leaves that a row reaches in a group of decision trees. The loops are (rows, groups).

    Its operands load from four tables: the row's keys, the nodes, the group, and `width` values for each leaf. A group
    is its depth, and then each tree's root and first target. It is only the term of a kernel's one store.

    Nodes lie in pairs whose fields alternate. A row goes on to `NEXT + (keys[FEATURE] - LOW > SPAN)`, unsigned.
    A leaf has the widest span and is its own `NEXT`, and its `LOW` is its number.
    """

    FEATURE: ClassVar[int] = 0
    LOW: ClassVar[int] = 2
    SPAN: ClassVar[int] = 4
    NEXT: ClassVar[int] = 6
    PAIR: ClassVar[int] = 8

    trees: int
    width: int
    depth: int
    """Of a typical group."""


@dataclass(frozen=True)
class Reduction:
    """Combines one term, or the product of two, over all the reduced axes."""

    combiner: Combiner
    operands: tuple[int, ...]
    dtype: DType
    dot: DotInstruction | None = None
    """If set, each element of the operands packs a few narrow integers, and this sums all their products."""
    scale: int | None = None
    """A float that is the same all along the last reduced axis. The integer sum along that is multiplied by it."""


@dataclass(frozen=True)
class BlockSum(Reduction):
    """The product of activations and words of eight 4-bit weights, summed and scaled block by block.

    The reduced axes are the blocks, the words of a block, and the parts of a word. A part is one weight, or with a
    `dot` as many as that takes at once. `scale` and `offset` are the same throughout a block.
    """

    offset: int = field(kw_only=True)
    """Undoes the zero point. It is added to each weight, or with a `dot` to the sum of the block."""


@dataclass(frozen=True)
class Carried:
    """What each step of the one reduced axis gets from the step before. After the last, it is what that left."""

    first: int
    following: int
    """The only reference to a later term."""
    dtype: DType


Term: TypeAlias = Immediate | Scalar | Load | Apply | Reduction | Carried


@dataclass(frozen=True)
class Store:
    access: int
    term: int
    subscript: Subscript | None = None
    combiner: Combiner | None = None


def operands_of(term: Term) -> tuple[int, ...]:
    if isinstance(term, Load):
        return (term.subscript.index,) if term.subscript else ()
    if isinstance(term, Carried):
        return (term.first,)
    if isinstance(term, Reduction) and term.scale is not None:
        return (*term.operands, term.scale, *([term.offset] if isinstance(term, BlockSum) else []))
    return term.operands if isinstance(term, Apply | Reduction) else ()


@dataclass(frozen=True)
class Kernel:
    """Terms refer to earlier terms by number. Symbolic sizes and strides are the symbols in `parameters`."""

    sizes: Shape
    """The parallel axes, outermost first, then the reduced ones."""
    size_hints: tuple[int, ...]
    parallel: int
    accesses: tuple[Access, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    parameters: tuple[str, ...]
    backwards: Dim = 0
    """1 in the calls that take the vector axis from its end."""

    @property
    def parallel_axes(self) -> range:
        return range(self.parallel)

    @property
    def reduced_axes(self) -> range:
        return range(self.parallel, len(self.sizes))

    @cached_property
    def varies(self) -> list[tuple[int, ...]]:
        """For each term, the axes along which it changes."""
        found: list[tuple[int, ...]] = []
        for term in self.terms:
            axes = {axis for operand in operands_of(term) for axis in found[operand]}
            if isinstance(term, Load):
                axes.update(axis for axis, stride in enumerate(self.accesses[term.access].strides) if stride != 0)
            if isinstance(term, Carried):
                axes.update(range(len(self.sizes)))
            found.append(tuple(self.parallel_axes if isinstance(term, Reduction) else sorted(axes)))
        return found

    def is_inner(self, term: int) -> bool:
        """Whether it changes along a reduced axis."""
        return bool(self.varies[term]) and self.varies[term][-1] >= self.parallel

    def is_inner_store(self, store: Store) -> bool:
        strides = self.accesses[store.access].strides[self.parallel :]
        return any(stride != 0 for stride in strides) or bool(store.subscript and strides)

    @cached_property
    def levels(self) -> list[int]:
        """For each term, how many passes over the reduced axes must end before it is known."""
        found: list[int] = []
        for term in self.terms:
            found.append(max((found[i] for i in operands_of(term)), default=0) + isinstance(term, Reduction))
        return found

    @cached_property
    def passes(self) -> list[tuple[list[int], list[Store]]]:
        """The reductions and the stores that each pass over the reduced axes makes."""
        reductions = [i for i, term in enumerate(self.terms) if isinstance(term, Reduction)]
        stores = [store for store in self.stores if self.is_inner_store(store)]
        found = [
            (
                [i for i in reductions if self.levels[i] == level + 1],
                [s for s in stores if self.levels[s.term] == level],
            )
            for level in range(max(self.levels) + 1)
        ]
        return [work for work in found if any(work)]

    def needed_for(self, roots: list[int]) -> list[int]:
        """The terms that computing `roots` visits, in order. It stops at reductions."""
        needed = set(roots)
        for i in range(max(roots, default=0), -1, -1):
            if i in needed and not isinstance(self.terms[i], Reduction):
                needed.update(operands_of(self.terms[i]))
        return sorted(needed)

    def needed_in(self, reductions: list[int], stores: list[Store]) -> list[int]:
        roots = [operand for reduction in reductions for operand in operands_of(self.terms[reduction])[:2]]  # no scale
        roots += [term.following for term in self.carried.values() if any(map(self.is_inner_store, stores))]
        return self.needed_for(roots + [s.term for s in stores] + [s.subscript.index for s in stores if s.subscript])

    @cached_property
    def spilled(self) -> Store | None:
        """A costly term that two passes need, such as a softmax's exponential. It is kept in an output meanwhile."""
        if len(self.passes) < 2:
            return None
        *earlier, last = (set(self.needed_in(*work)) for work in self.passes)
        for i in sorted(last & earlier[-1], reverse=True):
            term = self.terms[i]
            if (
                isinstance(term, Apply)
                and self.is_inner(i)
                and self.cost_of(self.needed_for([i]), inner=True) >= _COSTLY
            ):
                room = (s for s in self.passes[-1][1] if self.accesses[s.access].dtype == term.dtype)
                return next((Store(store.access, i) for store in room), None)
        return None

    def cost_of(self, terms: list[int], *, inner: bool) -> int:
        """Instructions for one element, among the terms that do or do not change along a reduced axis."""
        chosen = (self.terms[i] for i in terms if self.is_inner(i) == inner)
        return sum(term.cost for term in chosen if isinstance(term, Apply))

    @cached_property
    def factors(self) -> tuple[int, int] | None:
        """The accesses of the two operands, if this is a contraction."""
        for term in self.terms:
            if isinstance(term, Reduction) and len(term.operands) == 2:
                a, b = (self.terms[self.needed_for([i])[0]] for i in term.operands)
                assert isinstance(a, Load)
                assert isinstance(b, Load)
                return a.access, b.access
        return None

    @cached_property
    def subscripts(self) -> list[Subscript]:
        indexed = [term for term in self.terms if isinstance(term, Load)] + list(self.stores)
        return [item.subscript for item in indexed if item.subscript]

    @property
    def scatters(self) -> bool:
        return any(store.subscript for store in self.stores)

    @cached_property
    def carried(self) -> dict[int, Carried]:
        return {i: term for i, term in enumerate(self.terms) if isinstance(term, Carried)}

    @cached_property
    def rank(self) -> Rank | None:
        return next((term for term in self.terms if isinstance(term, Rank)), None)

    @cached_property
    def descent(self) -> Descent | None:
        return next((term for term in self.terms if isinstance(term, Descent)), None)

    @cached_property
    def block_sum(self) -> BlockSum | None:
        return next((term for term in self.terms if isinstance(term, BlockSum)), None)

    @property
    def has_scalars(self) -> bool:
        return any(isinstance(term, Scalar) for term in self.terms)
