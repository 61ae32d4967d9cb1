"""64-bit Arm cores, by LLVM's names. They share one instruction set, but range from one vector pipe to four."""

from __future__ import annotations

import re
from dataclasses import replace

from rillet.target.processors import Caches, Costs, Target

_NARROW = Costs(loads_per_cycle=1, operations_per_cycle=1, latency=8)
_WIDE = Costs(loads_per_cycle=3, operations_per_cycle=4)

_CORES = {
    # These share their second level with other cores, or have a small one.
    "cortex-a(35|53|55|57|72|73|510|520)": (Caches(budget=96 << 10), _NARROW),
    "cortex-a(76|77|78)(ae|c)?|neoverse-n[123]": (Caches(near_budget=32 << 10), Costs()),
    r"cortex-x\d+c?|neoverse-v\d\w*|grace": (Caches(near_budget=32 << 10, budget=512 << 10), _WIDE),
    r"apple-m\d+": (Caches(line=128, near_budget=64 << 10, budget=2 << 20), _WIDE),
}
"""Rough figures. A budget leaves room for other data, and for cores that share the cache."""


def arm_core(level: Target, name: str, *, has_dots: bool) -> Target:
    """The name only tunes. Extensions come from the system, which may have turned off some that the core has."""
    known = (figures for names, figures in _CORES.items() if re.fullmatch(names, name))
    caches, costs = next(known, (level.caches, level.costs))
    level = level.with_extensions("dotprod") if has_dots else level
    return replace(level, tuning=name, caches=caches, costs=costs)
