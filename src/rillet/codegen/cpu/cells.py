"""The straight-line code of a kernel: its terms and stores at the cells of one tile."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from rillet.codegen.cpu import primitives
from rillet.codegen.cpu.mathlib.floats import any_lane
from rillet.codegen.cpu.sizes import evaluate
from rillet.codegen.ir.kernel import Apply, Immediate, Kernel, Load, Scalar, Store, Subscript, storage_dtype
from rillet.codegen.llvm.builder import Builder, Index, Value
from rillet.codegen.schedule.workload import Movement, movement_of
from rillet.graph import I32, I64, U64, Dim, DType
from rillet.ops import working_dtype

Known: TypeAlias = dict[Hashable, Value]
"""Values already computed, by term and cell."""
_NARROWEST_VECTOR = 16  # bytes


class Cell(NamedTuple):
    """A place in a tile: fixed steps from the loop counters, and some lanes along the vector axis."""

    offsets: tuple[int, ...]
    lanes: int = 1
    live: Value | None = None
    """In the last vector of a symbolic axis, how many elements are left. The lanes past them are masked."""

    @property
    def mask(self) -> Value | None:
        return self.mask_of(range(self.lanes))

    def mask_of(self, lanes: Sequence[int]) -> Value | None:
        """Which of these lanes are live."""
        return None if self.live is None else self.live.k.vector(lanes, I32) < self.live.to(I32)

    @property
    def storing_order(self) -> range:
        """For stores by lane. Masked lanes share the place of the last live one, so they must come before it."""
        return range(self.lanes)[:: 1 if self.live is None else -1]

    def moved(self, axis: int, offset: int) -> Cell:
        return self._replace(offsets=(*self.offsets[:axis], offset, *self.offsets[axis + 1 :]))


class Operands(NamedTuple):
    """A kernel's arguments."""

    bases: Sequence[Value]
    symbols: Mapping[str, Index]
    scalars: Value | None
    fault: Value | None
    """Where to report an index out of range: which subscript, counted from 1, the index, and the length."""


class Cells:
    def __init__(self, k: Builder, kernel: Kernel, vector_axis: int, operands: Operands) -> None:
        self.k, self.kernel, self.vector_axis, self.operands = k, kernel, vector_axis, operands
        self.counters: list[Index] = [0] * len(kernel.sizes)
        self.places: list[dict[int, Index]] = []
        """If a tile's rows run across lines, the counters of each row. The last of them is the row axis's."""
        self.shift: Index = 0
        """How far along the row axis the tile has moved from those places."""

    def size(self, dim: Dim) -> Index:
        return evaluate(self.k, dim, self.operands.symbols)

    def key(self, term: int, cell: Cell) -> Hashable:
        varies, offsets = self.kernel.varies[term], cell.offsets
        row = offsets[[*self.places[0]][-1]] if self.places and self.places[0].keys() & varies else 0
        return term, tuple(offsets[axis] for axis in varies), row, self.vector_axis in varies and cell.lanes

    def value(self, index: int, cell: Cell, known: Known) -> Value:
        """A scalar if the term is the same in every lane."""
        key = self.key(index, cell)
        if key not in known:
            known[key] = self._compute(index, cell, known)
        return known[key]

    def _compute(self, index: int, cell: Cell, known: Known) -> Value:
        k = self.k
        match self.kernel.terms[index]:
            case Immediate(value, dtype):
                return k.value(value, working_dtype(dtype))
            case Scalar(slot, dtype):
                assert self.operands.scalars is not None
                return k.load_constant(k.offset(self.operands.scalars, slot, I64), working_dtype(dtype))
            case Load(access, None):
                return self.load(access, cell, known)
            case Load(access, Subscript() as subscript):
                return self._look_up(access, subscript, cell, known)
            case Apply("cast", (operand,), dtype):
                return primitives.cast(self.value(operand, cell, known), dtype)
            case Apply("whole", (operand,), dtype):  # a cast that is known to be exact
                return self.value(operand, cell, known).to(dtype)
            case Apply(function, operands, dtype):
                result = primitives.apply(function, [self.value(i, cell, known) for i in operands])
                return result if working_dtype(dtype) == dtype else primitives.cast(result, dtype)
        raise AssertionError("a reduction was read before its pass")

    def address(self, number: int, cell: Cell) -> Value:
        """Steps are added outermost loop first, so that each is hoisted as far as it can go."""
        k, access, address = self.k, self.kernel.accesses[number], self.operands.bases[number]
        fixed: Dim = 0
        steps: list[Index] = []
        place = self.places[cell.offsets[[*self.places[0]][-1]]] if self.places else {}
        for axis, stride in enumerate(access.strides):
            offset = 0 if axis in place else cell.offsets[axis]
            if axis == self.vector_axis and access.panel:
                fixed, offset = fixed + offset % access.panel, offset - offset % access.panel
            counter = place.get(axis, self.counters[axis])
            fixed += stride * (offset + counter if isinstance(counter, int) else offset)
            if stride != 0 and not isinstance(counter, int):
                steps.append(counter * self.size(stride))
        if place and not isinstance(self.shift, int) and (stride := access.strides[[*place][-1]]) != 0:
            steps.append(self.shift * self.size(stride))
        steps.sort(key=lambda step: k.value(step).depth)
        if any(access.strides[axis] != 0 for axis in place):  # the rows share one index, and each keeps one pointer
            depth = max(k.value(counter).depth for counter in place.values())
            own, shared = ([s for s in steps if (k.value(s).depth > depth) == side] for side in (False, True))
            steps = [*own, sum(shared)]
        for step in [*steps, self.size(fixed)]:
            address = address + step if access.role == "position" else k.offset(address, step, access.dtype)
        return address

    def _lane_stride(self, access: int) -> Dim:
        found = self.kernel.accesses[access]
        return 1 if found.panel else found.strides[self.vector_axis]

    def lane_address(self, number: int, first: Value, cell: Cell, lane: int) -> Value:
        """A masked lane is sent to the last live one."""
        at = lane if cell.live is None or lane == 0 else self.k.smaller(cell.live - 1, lane)
        return self.k.offset(first, at * self.size(self._lane_stride(number)), self.kernel.accesses[number].dtype)

    def load(self, number: int, cell: Cell, known: Known) -> Value:
        address, stride = self.address(number, cell), self._lane_stride(number)
        lanes = 1 if stride == 0 else cell.lanes
        if self.kernel.accesses[number].role == "position":
            return address + self.k.vector(range(lanes), I64) * self.size(stride) if lanes > 1 else address
        key = address.ref, number, lanes  # neighbouring windows meet at one address
        if key not in known:
            known[key] = self._read(number, address, cell)
        return known[key]

    def _read(self, number: int, address: Value, cell: Cell) -> Value:
        k, access, stride = self.k, self.kernel.accesses[number], self._lane_stride(number)
        dtype, lanes = _stored(access.dtype), cell.lanes
        if stride == 0 or lanes == 1:
            bits = k.load(address, dtype)
        elif stride == 1 and access.role == "argument":
            bits = k.load(address, dtype, lanes, cell.mask)
        elif stride == 1:
            whole = k.load(address, dtype, 1 << (lanes - 1).bit_length())
            bits = whole if whole.lanes == lanes else whole.shuffle(list(range(lanes)))
        elif isinstance(stride, int) and self._is_shuffled(number, cell):
            bits = self._read_shuffled(address, dtype, cell, stride)
        else:
            each = (self.lane_address(number, address, cell, lane) for lane in range(lanes))
            bits = k.vector([k.load(pointer, dtype) for pointer in each], dtype)
        return primitives.from_storage(bits, access.dtype)

    def _is_shuffled(self, number: int, cell: Cell) -> bool:
        """Processors with the narrowest vectors have no masked loads."""
        can_load = cell.live is None or self.k.target.vector_bytes > _NARROWEST_VECTOR
        return can_load and movement_of(self.kernel.accesses[number], self.vector_axis) is Movement.SHUFFLED

    def _read_shuffled(self, address: Value, dtype: DType, cell: Cell, stride: int) -> Value:
        """Two loads that between them cover the first lane to the last, and nothing beyond."""
        k, lanes = self.k, cell.lanes
        span = (lanes - 1) * abs(stride) + 1
        address = k.offset(address, min(0, (lanes - 1) * stride), dtype)
        width = span if stride < 0 else min(span, (lanes * stride + 1) // 2)
        places = [lane * abs(stride) for lane in range(lanes)][:: 1 if stride > 0 else -1]
        owners = [-(-place // abs(stride)) for place in range(span)][:: 1 if stride > 0 else -1]

        def part(start: int) -> Value:
            return k.load(k.offset(address, start, dtype), dtype, width, cell.mask_of(owners[start : start + width]))

        low = part(0)
        high = low if width == span else part(span - width)
        return low.shuffle([place if place < width else place - span + 2 * width for place in places], high)

    def _steps_to(self, subscript: Subscript, index: Value) -> Value:
        """The offset for each lane's index. If one is out of range, the kernel reports the first such and returns."""
        k, length, fault = self.k, self.k.value(self.size(subscript.length)), self.operands.fault
        assert fault is not None
        position = k.select(index < 0, index + length, index)
        is_outside = position.to(U64) >= length.to(U64)
        with k.when(any_lane(is_outside)):
            culprit = index.lane(index.lanes - 1)
            for lane in reversed(range(index.lanes - 1)):
                culprit = k.select(is_outside.lane(lane), index.lane(lane), culprit)
            for slot, detail in enumerate((k.value(self.kernel.subscripts.index(subscript) + 1), culprit, length)):
                k.store(k.offset(fault, slot, I64), detail)
            k.finish()
        return position * self.size(subscript.stride)

    def _subscripted(self, number: int, cell: Cell, steps: Value, lane: int = 0) -> Value:
        step = steps.lane(lane) + self.size(self._lane_stride(number) * lane)
        return self.k.offset(self.address(number, cell), step, self.kernel.accesses[number].dtype)

    def _look_up(self, number: int, subscript: Subscript, cell: Cell, known: Known) -> Value:
        steps = self._steps_to(subscript, self.value(subscript.index, cell, known))
        if steps.lanes == 1:
            return self._read(number, self._subscripted(number, cell, steps), cell)
        each = (self._subscripted(number, cell, steps, lane) for lane in range(cell.lanes))
        values = [self._read(number, address, Cell(cell.offsets)) for address in each]
        return self.k.vector(values, values[0].dtype)

    def store(self, store: Store, cell: Cell, known: Known) -> None:
        k, number, subscript = self.k, store.access, store.subscript
        dtype, stride = self.kernel.accesses[number].dtype, self._lane_stride(number)
        value = k.spread(self.value(store.term, cell, known), cell.lanes)
        steps = self._steps_to(subscript, self.value(subscript.index, cell, known)) if subscript else None

        def write(value: Value, address: Value, cell: Cell) -> None:
            if store.combiner:
                value = primitives.apply(store.combiner, [self._read(number, address, cell), value])
            k.store(address, primitives.to_storage(value, dtype), cell.mask)

        def address_of(lane: int) -> Value:
            if steps is None:
                return self.lane_address(number, self.address(number, cell), cell, lane)
            return self._subscripted(number, cell, steps, lane)

        if cell.lanes == 1 or (stride == 1 and (steps is None or steps.lanes == 1)):
            write(value, address_of(0), cell)
        else:
            for lane in cell.storing_order:
                write(value.lane(lane), address_of(lane), Cell(cell.offsets))


def _stored(dtype: DType) -> DType:
    stored = storage_dtype(dtype)
    assert stored is not None
    return stored
