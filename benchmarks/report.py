"""What the benchmarks' commands share: their arguments, and Markdown out."""

import argparse
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import packages_distributions, version
from pathlib import Path

from rillet.runtime.threads import usable_cores
from rillet.target.host import host_target


def command_line(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="a case, or a folder of cases")
    parser.add_argument("--threads", type=_threads, default=1, help="for each engine (default: 1)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _threads(text: str) -> int:
    if positive(text) > usable_cores():  # rillet would use fewer, and the peers would get in their own way
        raise argparse.ArgumentTypeError(f"this process may use only {usable_cores()} cores")
    return int(text)


def note(message: str) -> None:
    """Progress and reasons go to stderr, so that stdout is just the table."""
    print(message, file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    print(line(headings), "|---|" + "--:|" * (len(headings) - 1), *map(line, rows), sep="\n")


def print_conditions(method: str, threads: int, peers: Iterable[str] = ()) -> None:
    versions = ", ".join(f"{name} {_version(name)}" for name in ("rillet", *peers))
    cores = "1 thread" if threads == 1 else f"{threads} threads"
    print(f"\n{method} {processor()}, {cores}; Python {platform.python_version()}, {versions}.")


def processor() -> str:
    """A virtual machine often hides the model, so LLVM's name for the core is given too."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return f"{found[1] if found else platform.machine()} ({host_target().cpu})"


def _version(engine: str) -> str:
    """A module's distribution may have another name, as `tensorflow-cpu` has."""
    return version(packages_distributions().get(engine.lower(), [engine])[0])
