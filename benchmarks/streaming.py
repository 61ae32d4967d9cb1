"""Time `Stream.step` against tract, against a model streamed by hand and against its own history; watch its memory."""

import argparse
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

import rillet
from benchmarks import report
from benchmarks.cases import Case, Tensors, find_cases
from benchmarks.contest import hold_contest, print_contests
from benchmarks.peers import INSTALL, Runner, TractStream
from benchmarks.rounds import ROUNDS, interleaved
from rillet.runtime.stream import Stream

_DILATIONS = 1, 32, 1024
_CHANNELS = 64
_READINGS = 5


class Clip:
    """A case's feeds in the smallest pulses, and the judging of what a stream makes of them."""

    def __init__(self, case: Case) -> None:
        self.case, self._axes = case, case.spec["stream"]["output_axes"]
        symbol, whole = case.spec["stream"]["symbol"], case.load()
        self.model = whole.pulse(symbol)
        parts = {}
        for name, x in case.feeds.items():
            axis = next(i for i, dim in enumerate(whole.inputs[name].shape) if symbol in str(dim))
            frames = self.model.inputs[name].shape[axis]
            parts[name] = map(np.ascontiguousarray, np.split(x, range(frames, x.shape[axis] + 1, frames), axis)[:-1])
        self.pulses = [dict(zip(parts, pulse, strict=True)) for pulse in zip(*parts.values(), strict=True)]

    def stepped(self, stream: Stream | TractStream) -> Tensors:
        stream.reset()
        pieces = [{name: x.copy() for name, x in stream.step(pulse).items()} for pulse in self.pulses]
        return {name: np.concatenate([piece[name] for piece in pieces], axis) for name, axis in self._axes.items()}

    def without_warm_up(self, outputs: Tensors, delays: Mapping[str, int]) -> Tensors:
        return {name: np.split(outputs[name], [delays[name]], axis)[1] for name, axis in self._axes.items()}

    def lags(self, outputs: Tensors) -> dict[str, int]:
        """The delays at which the outputs are nearest to the answers, up to half of the clip."""

        def lag(name: str, axis: int) -> int:
            got, want = (np.moveaxis(side[name], axis, 0) for side in (outputs, self.case.expected))
            half = len(got) // 2
            return int(np.nanargmin([np.abs(got[i : i + half] - want[:half]).mean() for i in range(half)]))

        return {name: lag(name, axis) for name, axis in self._axes.items()}

    def mismatch(self, outputs: Tensors) -> str | None:
        """Over the later half of the outputs, which is what is timed. tract can be wrong at the start of a clip."""
        got, wanted = {}, {}
        for name, axis in self._axes.items():
            end = max(outputs[name].shape[axis], 1)
            for side, x in ((got, outputs[name]), (wanted, self.case.expected[name])):
                side[name] = np.split(x, [end // 2, end], axis)[1]
        return self.case.mismatch(got, wanted)


def stepper(stream: Stream, feeds: Tensors) -> Callable[[], object]:
    """A step that allocates nothing. It takes one step, to get arrays for the outputs."""
    return partial(stream.step, feeds, stream.step(feeds))


def rillet_runner(clip: Clip, model: rillet.Model) -> Runner:
    """Its outputs are those of the whole clip, on the stream that is timed."""
    stream, delays = model.compile().stream(), model.delays or dict.fromkeys(model.outputs, 0)
    return Runner(stepper(stream, clip.pulses[0]), lambda _: clip.without_warm_up(clip.stepped(stream), delays))


def tract_runner(clip: Clip) -> Runner:
    """It is judged at the delay that it really has."""
    stream = TractStream(clip.case, clip.model.pulse_size)
    lags = clip.lags(clip.stepped(stream))
    if lags != stream.delays:
        report.note(f"  tract reports delays of {stream.delays}, but lags by {lags}")
    return Runner(stream.runner(clip.pulses[0]).call, lambda _: clip.without_warm_up(clip.stepped(stream), lags))


def against_tract(options: argparse.Namespace) -> int:
    """One pulse of each case that streams, in rillet and in tract."""
    if not find_spec("tract"):
        sys.exit(f"tract is not installed. Run: {INSTALL}")
    contests = []
    for case in filter(_streams, find_cases(options.folders)):
        report.note(case.name)
        clip = Clip(case)
        entrants = {"rillet": partial(rillet_runner, clip, clip.model), "tract": partial(tract_runner, clip)}
        contests.append(hold_contest(case, entrants, options.rounds, clip.mismatch))
    print_contests(contests or sys.exit("none of these cases streams."))
    report.print_conditions(_method(options), 1, ["tract"])
    return int(any(contest.rillet_failed for contest in contests))


def against_twin(options: argparse.Namespace) -> int:
    """A pulsed model, and the same one as it was streamed by hand, both in rillet."""
    clip, twin = Clip(_case_with("stream", options.whole)), _case_with("feedback", options.by_hand)
    models = {"rillet": clip.model, "by hand, in rillet": twin.load().feedback(twin.spec["feedback"])}
    entrants = {name: partial(rillet_runner, clip, model) for name, model in models.items()}
    contest = hold_contest(clip.case, entrants, options.rounds, clip.mismatch)
    print_contests([contest])
    report.print_conditions(_method(options), 1)
    return int(contest.ratio is None)


def against_history(options: argparse.Namespace) -> int:
    """One convolution at growing dilations, which add to its history and not to its arithmetic."""
    times = interleaved({str(dilation): _dilated_step(dilation) for dilation in _DILATIONS}, options.rounds)
    rows = [(name, f"{time * 1e6:.2f}", f"{time / times['1']:.2f}x") for name, time in times.items()]
    report.print_table(("dilation", "step", "over dilation 1"), rows)
    report.print_conditions(f"{_CHANNELS} channels, 3 taps. {_method(options)}", 1)
    return 0


def _dilated_step(dilation: int) -> Callable[[], object]:
    rng, laps = np.random.default_rng(0), 4 * dilation + 1
    weights, clip = (rng.standard_normal(shape, np.float32) for shape in [(_CHANNELS, _CHANNELS, 3), (laps, _CHANNELS)])
    file = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        causal (float[1, {_CHANNELS}, T] x) => (float[1, {_CHANNELS}, T] y) {{
            y = Conv<dilations = [{dilation}], pads = [{2 * dilation}, 0]>(x, w)
        }}""")
    file.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    stream = rillet.load(file).pulse("T").compile().stream()
    for frame in clip:
        last = stream.step(feeds := {"x": frame[None, :, None]})["y"]
    if not np.allclose(last.ravel(), np.einsum("oik,ki->o", weights, clip[2 * dilation :: dilation]), atol=1e-3):
        sys.exit(f"rillet is wrong at dilation {dilation}.")
    return stepper(stream, feeds)


def memory(options: argparse.Namespace) -> int:
    """Resident memory as one stream ages."""
    if sys.platform != "linux":
        sys.exit("resident memory is read from /proc, so this needs Linux.")
    clip = Clip(_case_with("stream", options.case))
    stream = clip.model.compile().stream()
    if reason := clip.mismatch(clip.without_warm_up(clip.stepped(stream), clip.model.delays)):
        sys.exit(f"rillet is wrong on {clip.case.name}: {reason}.")
    out = stream.step(clip.pulses[0])
    between, readings = -(-options.steps // _READINGS), [_resident_kilobytes()]
    for _ in range(_READINGS):
        for i in range(between):
            stream.step(clip.pulses[i % len(clip.pulses)], out)
        readings.append(_resident_kilobytes())
    rows = [(f"{i * between:,}", f"{size:,}", f"{size - readings[0]:+,}") for i, size in enumerate(readings)]
    report.print_table(("steps", "resident", "growth"), rows)
    report.print_conditions(f"Kilobytes, stepping {clip.case.name} after one clip.", 1)
    return 0


def _resident_kilobytes() -> int:
    return int(re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def _streams(case: Case) -> bool:
    return "output_axes" in case.spec.get("stream", {})


def _case_with(key: str, folder: Path) -> Case:
    case, *others = find_cases([folder])
    if others or not (_streams(case) if key == "stream" else key in case.spec):
        sys.exit(f'"{folder}" must be one case that can run with its "{key}" key.')
    return case


def _method(options: argparse.Namespace) -> str:
    return f"Microseconds for one step, medians of {options.rounds} interleaved rounds."


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int], flag: str, default: int
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        added.add_argument(flag, type=report.positive, default=default, help=f"(default: {default:,})")
        added.set_defaults(run=run)
        return added

    command("tract", against_tract, "--rounds", ROUNDS).add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    twin = command("twin", against_twin, "--rounds", ROUNDS)
    twin.add_argument("whole", type=Path, help="the case to pulse")
    twin.add_argument("by_hand", type=Path, help="a case with the same inputs and outputs, and caches to feed back")
    command("history", against_history, "--rounds", ROUNDS)
    command("memory", memory, "--steps", 10**6).add_argument("case", type=Path)
    options = parser.parse_args(arguments)
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
