"""A module's machine code: kernels that the cache has are reused, and the rest compile on several cores.

LLVM takes some milliseconds for an object however small, so an object holds a batch of kernels. One cache entry holds
all the objects that one compile made, and one more lists the kernels in the latest such entries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from itertools import accumulate
from typing import TypeAlias

from rillet.codegen.llvm.builder import Module
from rillet.codegen.llvm.objects import compile_objects
from rillet.codegen.llvm.units import Unit, joined, split
from rillet.driver import cache
from rillet.runtime.threads import usable_cores
from rillet.target.processors import Target

BATCH_SIZE = 100_000
"""Characters of IR, which take LLVM about a tenth of a second. A module that is no larger stays whole."""

_MOST_THREADS = 8
_MOST_LISTED = 1 << 18  # characters of names, which is some thousands of kernels
_MOST_SPARE = 2  # kernels that a reused object may bring along, for each that is wanted

Objects: TypeAlias = dict[str, bytes]
"""Each is under the names of its units, with spaces between."""


def machine_code(module: Module, meanwhile: Callable[[], None] = lambda: None) -> list[bytes]:
    """Objects that load together. The calling thread does `meanwhile` while LLVM works."""
    if sum(map(len, module.definitions.values())) <= BATCH_SIZE:
        return compile_objects([module], 1, meanwhile)
    target, (root, kernels) = module.target, split(module)
    reused = dict(_cached({unit.name for unit in (root, *kernels)}, target))
    present = {name for names in reused for name in names.split()}
    # The root has an object to itself, since it loads only where all its kernels do.
    batches = [[root]] * (root.name not in present) + _batched([x for x in kernels if x.name not in present])
    batches.sort(key=lambda batch: -sum(unit.size for unit in batch))  # so that the threads end together
    threads = min(usable_cores(), _MOST_THREADS)
    codes = compile_objects([joined(batch, target) for batch in batches], threads, meanwhile)
    if batches:
        _keep({" ".join(x.name for x in batch): code for batch, code in zip(batches, codes, strict=True)}, target)
    return [*reused.values(), *codes]


def _batched(units: Sequence[Unit]) -> list[list[Unit]]:
    """In the order of the program, so that a changed layer spoils few batches."""
    batches: list[list[Unit]] = []
    room = 0
    for unit in units:
        if room <= 0:
            batches.append([])
            room = BATCH_SIZE
        batches[-1].append(unit)
        room -= unit.size
    return batches


def _cached(wanted: Set[str], target: Target) -> Iterator[tuple[str, bytes]]:
    missing = set(wanted)

    def is_useful(names: str) -> bool:
        units = names.split()
        return len(units) <= len(missing.intersection(units)) * (1 + _MOST_SPARE)

    for contents in cache.fetch(("kernel list", target)) or ():
        if any(map(is_useful, contents)):
            for names, code in (cache.fetch(("kernels", target, contents)) or {}).items():
                if is_useful(names):
                    missing.difference_update(names.split())
                    yield names, code


def _keep(objects: Objects, target: Target) -> None:
    """Of two processes that update the list at once, one may lose its line. That is only a miss."""
    cache.store(("kernels", target, contents := list(objects)), objects)
    listed = [contents, *(older for older in cache.fetch(("kernel list", target)) or () if older != contents)]
    lengths = accumulate(sum(map(len, contents)) for contents in listed)
    cache.store(("kernel list", target), listed[: max(1, sum(length <= _MOST_LISTED for length in lengths))])
