"""Loops that append: the time of a trip in a short and in a long loop, and onnxruntime's in the short one."""

import argparse
import sys
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

import rillet
from benchmarks import report
from benchmarks.families import Block, floats
from benchmarks.peers import onnxruntime_session
from benchmarks.sweep import agree, fastest

WIDTH = 32
_LIST = "seq(float)", "start = SequenceEmpty()", "y = ConcatFromSequence<axis=0>(end)"
_TENSOR = "float[?, ?]", "start = Slice(x, origin, one)", "y = Identity(end)"
_REPEATED = "n = Cast<to=7>(flag)  count = Add(n, one)  size = Concat<axis=0>(count, width)  item = Expand(row, size)"
_IF_FLAG = """new = If(flag) <then_branch = t () => (seq(float) more) { more = SequenceInsert(old, row) },
    else_branch = e () => (seq(float) same) { same = Identity(old) }>"""


def looping(title: str, carried: tuple[str, str, str], step: str) -> Block:
    """A trip for each row of `x`, unless the data end the loop. `step` makes `new` from `old`, `row` and `flag`."""
    kind, before, after = carried
    body = f"""b (int64 i, bool c, {kind} old) => (bool on, {kind} new) {{
        row = Gather(x, i)  head = Gather(row, zero)  flag = Greater(head, low)  on = Less(head, high)  {step} }}"""
    nodes = f"s = Shape(x); trips = Gather(s, zero); {before}; end = Loop<body = {body}>(trips, go, start); {after}"
    limits = {"low": np.zeros((), "f4"), "high": np.full((), 100, "f4"), "go": np.array(True)}
    return Block(title, nodes, x=floats("T", WIDTH), zero=0, origin=[0], one=[1], width=[WIDTH], **limits)


LOOPS = [
    looping("a row to a list", _LIST, "new = SequenceInsert(old, row)"),
    looping("some rows to a list", _LIST, _IF_FLAG),
    looping("unequal pieces to a list", _LIST, _REPEATED + "  new = SequenceInsert(old, item)"),
    looping("unequal pieces to a tensor", _TENSOR, _REPEATED + "  new = Concat<axis=0>(old, item)"),
]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", type=report.positive, default=256, help="trips (default: 256)")
    parser.add_argument("--long", type=report.positive, default=32_768, help="trips (default: 32768)")
    options = parser.parse_args(arguments)
    lines, is_right, lengths = [], True, (options.short, options.long, options.short)
    for loop in LOOPS:
        file, start = loop.model().SerializeToString(), time.process_time()
        program = rillet.load(file).compile()
        compiling, session = time.process_time() - start, onnxruntime_session(file, 1)
        short, long = ({"x": np.random.default_rng(0).standard_normal((n, WIDTH), "f4")} for n in lengths[:2])
        is_right &= all(map(agree, program.run(short).values(), session.run(None, short)))
        seconds = fastest([partial(program.run, short), partial(program.run, long), partial(session.run, None, short)])
        trips = (f"{spent / count * 1e9:,.0f}" for spent, count in zip(seconds, lengths, strict=True))
        lines.append([loop.title, f"{compiling:.2f} s", *trips])
    headings = [f"{options.short:,} trips", f"{options.long:,} trips", f"onnxruntime, {options.short:,}"]
    report.print_table(["a trip appends", "compile", *headings], lines)
    report.print_conditions("Nanoseconds a trip, minima of alternating turns.", 1, ["onnxruntime"])
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
