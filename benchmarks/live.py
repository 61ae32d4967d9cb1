"""Time what a plug-in needs against one fixed pulse of 64 with baked weights: any block size, settings and knobs."""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rillet
from benchmarks import report
from benchmarks.cases import Case, find_cases
from benchmarks.rounds import ROUNDS, interleaved
from rillet.support.memory import aligned_empty

PULSE, SHORTEST, LONGEST, SAMPLES = 64, 16, 512, 1 << 14

_LOOP = """#include "net.h"
int play(void *memory, size_t count, const size_t *sizes, const float *x, float *y) {{
    int status = 0;
    for (size_t i = 0; i < count; x += sizes[i], y += sizes[i], i++) status |= {call};
    return status;
}}
"""

Player = Callable[[], np.ndarray]
"""Plays a clip from its start, and gives the sound."""


def _blocks(*, fixed: bool) -> list[int]:
    if fixed:
        return [PULSE] * (SAMPLES // PULSE)
    ends = np.cumsum(np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, SAMPLES // SHORTEST))
    return np.diff([0, *ends[ends < SAMPLES], SAMPLES]).tolist()


def _in_python(pulsed: rillet.Model, clip: np.ndarray, *, fixed: bool, once: Any = (), always: Any = ()) -> Player:
    """The feeds in `once` go to a clip's first call, and those in `always` to every one."""
    stream, (name,) = pulsed.compile().stream(), pulsed.recipe.signature.pulsing.inputs
    first, *rest = ({name: x.copy(), **dict(always)} for x in np.split(clip, np.cumsum(_blocks(fixed=fixed))[:-1], -1))
    call = stream.step if fixed else stream.process

    def play(*, anew: bool = False) -> list[dict[str, np.ndarray]]:
        return [call(first | dict(once) if anew else first), *map(call, rest)]

    sound = np.concatenate([next(iter(piece.values())).ravel() for piece in play(anew=True)])
    return partial(_timed, play, sound)


def _timed(play: Callable[[], object], sound: np.ndarray) -> np.ndarray:
    play()
    return sound


def _in_c(pulsed: rillet.Model, clip: np.ndarray, *, fixed: bool, settings: Any = ()) -> Player:
    with tempfile.TemporaryDirectory() as folder:
        pulsed.export(folder, name="net", settings=list(settings))
        call = "net_run(memory, x, y)" if fixed else "net_process(memory, sizes[i], x, y)"
        Path(folder, "loop.c").write_text(_LOOP.format(call=call))
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "loop.c", "net.o", "-o", "net.so"], cwd=folder, check=True)
        library = ctypes.CDLL(str(Path(folder, "net.so")))
    memory, sizes = aligned_empty(library.net_memory_size()), np.array(_blocks(fixed=fixed), np.uintp)
    sound = np.empty(SAMPLES, np.float32)
    library.net_init(memory.ctypes)
    if settings:
        library.net_set(memory.ctypes, np.concatenate([x.ravel() for x in settings.values()]).ctypes)
    play = partial(library.play, memory.ctypes, ctypes.c_size_t(len(sizes)), sizes.ctypes, clip.ctypes, sound.ctypes)
    if play():
        sys.exit("the C library failed.")
    return partial(_timed, play, sound.copy())


def _clip(case: Case) -> np.ndarray:
    x = case.feeds[next(iter(case.spec["inputs"]))]
    return np.random.default_rng(0).normal(0, 0.3, (*x.shape[:-1], SAMPLES)).astype(np.float32)


def _amp(case: Case) -> dict[str, dict[str, Player]]:
    model, clip, symbol = case.load(), _clip(case), case.spec["stream"]["symbol"]
    weights = dict(model.weights)
    fixed, free = model.pulse(symbol, PULSE), model.pulse(symbol, up_to=LONGEST)
    exposed = model.weights_as_inputs(list(weights)).pulse(symbol, PULSE)
    weights = {name: weights[name] for name in exposed.inputs if name in weights}
    return {
        "Python": {
            "fixed": _in_python(fixed, clip, fixed=True),
            f"blocks of {SHORTEST} to {LONGEST}": _in_python(free, clip, fixed=False),
            "weights as settings": _in_python(exposed, clip, fixed=True, once=weights),
        },
        "C": {
            "fixed": _in_c(fixed, clip, fixed=True),
            f"blocks of {SHORTEST} to {LONGEST}": _in_c(free, clip, fixed=False),
            "weights as settings": _in_c(exposed, clip, fixed=True, settings=weights),
        },
    }


def _with_knobs(case: Case) -> Player:
    knobs = {name: x for name, x in case.feeds.items() if name not in case.spec["inputs"]}
    return _in_python(case.load().pulse(case.spec["stream"]["symbol"], PULSE), _clip(case), fixed=True, always=knobs)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("amps", nargs="+", type=Path, metavar="FOLDER", help="cases with one channel in and one out")
    parser.add_argument("--knobs", nargs=2, type=Path, metavar=("TWIN", "CASE"), help="two forms of a model with knobs")
    parser.add_argument("--rounds", type=report.positive, default=ROUNDS, help=f"(default: {ROUNDS})")
    options = parser.parse_args(arguments)
    groups = {f"{case.name}, {key}": x for case in find_cases(options.amps) for key, x in _amp(case).items()}
    for title, players in groups.items():
        wanted, *others = (play() for play in players.values())
        if not all(np.allclose(sound, wanted, 0, 2e-4 * np.abs(wanted).max()) for sound in others):
            sys.exit(f"the sounds of {title} differ.")
    if options.knobs:
        groups["knobs"] = {case.name: _with_knobs(case) for folder in options.knobs for case in find_cases([folder])}
    rows = []
    for title, players in groups.items():
        base, *_ = (times := interleaved(players, options.rounds)).values()
        rows += [(title, name, f"{time / SAMPLES * 1e9:.0f}", f"{time / base:.2f}x") for name, time in times.items()]
    report.print_table(("model", "way", "ns a sample", "time over the first"), rows)
    report.print_conditions(f"Medians of {options.rounds} interleaved rounds.", 1)


if __name__ == "__main__":
    main()
