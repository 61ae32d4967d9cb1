"""`rillet stream`."""

import math
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.io import overwrites, sinks
from rillet.cli.io.arrays import PIPE
from rillet.cli.io.clips import Clip, Stated, open_feeds, read_block, sample_rate_in, streams_for
from rillet.cli.io.pcm import Encoding
from rillet.cli.io.players import EachChannel, Player, Pushing, Stepping, Track, split_feeds
from rillet.cli.io.resampling import Resampled
from rillet.graph import InputError

_BLOCK_ELEMENTS = 1 << 14
"""Of all inputs and outputs in one push: enough to hide Python's share, and few enough to keep the bar moving."""


@dataclass
class _Tally:
    pulses: float = 0
    seconds: float = 0
    """Spent in the model, not in reading or writing."""
    frames: Counter[str] = field(default_factory=Counter)


def stream(
    source: options.ModelSource,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FEED",
            help='An audio, .npy or .npz file, or "-" for raw PCM on stdin. NAME=FILE names the input.',
        ),
    ] = None,
    along: options.Along = None,
    size: options.PulseSize = None,
    max_length: options.MaxLength = None,
    feedback: options.FeedbackPairs = None,
    save: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help='Write a .wav, .flac, .rf64, .npy or .npz file, or raw PCM to stdout as "-".'
        ),
    ] = None,
    rate: Annotated[
        int | None, typer.Option(metavar="HZ", min=1, help="The model's sample rate. Audio at another is resampled.")
    ] = None,
    channels: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The channels of stdin, or the model's. A mono one runs on each."),
    ] = None,
    stdin_rate: Annotated[
        int | None, typer.Option(metavar="HZ", min=1, help="The sample rate of stdin. By default the model's.")
    ] = None,
    encoding: Annotated[
        Encoding | None,
        typer.Option("--pcm", help="The samples of raw PCM and of saved audio. By default the input file's, or s16."),
    ] = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
    threads: options.Threads = 1,
    weights: options.Weights = options.Storage.f32,
    precision: options.Precision = options.Arithmetic.f32,
    sizes: options.TunedSizes = None,
) -> None:
    """Run a model over a signal chunk by chunk, and show its delay and real-time factor."""
    written = overwrites.STDOUT if save == PIPE else save
    loaded = options.load_model(source, facts, outputs, ops, feeds=files, writes=[written])
    model = options.with_state(loaded, along, size, max_length, feedback)
    pulsing = model.recipe.signature.pulsing
    if not pulsing and not feedback and not model.recipe.has_state:
        raise InputError(
            f"say which size is time, as in --along T, or give --feedback if this model was streamed by hand: {model}"
        )
    stated = Stated(rate, channels, encoding, stdin_rate, sample_rate_in(loaded.metadata))
    clips, steady = split_feeds(model, open_feeds(files, list(model.inputs), stated), is_mono=channels == 1)
    streams = streams_for(clips)
    if save is not None:
        sinks.check(save, model.outputs)
    program = options.compile_model(model, threads, weights, options.symbol_values(sizes), precision)
    with terminal.progress("Starting the stream"):
        as_audio = sinks.takes_audio(save)
        players = [
            Pushing(program, pulsing, steady) if pulsing else Stepping(program, model, clips, steady, as_audio)
            for _ in range(streams)
        ]
    player: Player = EachChannel(players, clips) if streams > 1 else players[0]
    tempo = _tempo(clips, player.tracks if as_audio else {}, rate)
    back_to = _resampled_back(clips, player.tracks) if as_audio else None
    _tell_conversions(clips, back_to)
    with _sink(save, clips, player.tracks, tempo, stated, back_to) as sink:
        tally = _play(player, clips, sink)
    with redirect_stdout(sys.stderr if save == PIPE else sys.stdout):
        _report(tally, player.tracks, tempo)


def _tempo(clips: Mapping[str, Clip], audible: Mapping[str, Track], rate: int | None) -> Fraction | None:
    """Pulses a second. `rate` is that of the audio read, or else of the audio written, or else of the first feed."""
    heard = {c.sound.name: Fraction(c.sound.rate, c.frames) for c in clips.values() if c.sound and c.sound.rate}
    if len(set(heard.values())) > 1:
        raise InputError(f"the sample rates of {' and '.join(heard)} do not suit each other. Resample one.")
    if heard or rate is None:
        return next(iter(heard.values()), None)
    first: Track | Clip = next(iter(audible.values())) if audible else next(iter(clips.values()))
    return Fraction(rate, first.frames)


def _resampled_back(clips: Mapping[str, Clip], tracks: Mapping[str, Track]) -> Resampled | None:
    """The first audio read, if it was resampled and the output is at its new rate. A model's other rates are kept."""
    (track,) = tracks.values()
    clip = next((clip for clip in clips.values() if clip.sound), None)
    return clip.sound if clip and isinstance(clip.sound, Resampled) and clip.frames == track.frames else None


def _tell_conversions(clips: Mapping[str, Clip], back_to: Resampled | None) -> None:
    for clip in clips.values():
        if isinstance(sound := clip.sound, Resampled):
            back = ", and the output back" if sound is back_to else ""
            terminal.note(f"{sound.name} is resampled from {sound.own_rate} to the model's {sound.rate} Hz{back}.")
        if sound and clip.is_split:
            terminal.note(f"the model is mono, so it is run on each of the {sound.channels} channels of {sound.name}.")


def _sink(
    save: str | None,
    clips: Mapping[str, Clip],
    tracks: Mapping[str, Track],
    tempo: Fraction | None,
    stated: Stated,
    back_to: Resampled | None,
) -> AbstractContextManager[sinks.Sink]:
    if save is None:
        return nullcontext(lambda results: None)
    if not sinks.takes_audio(save):
        return sinks.to_arrays(Path(save), tracks)
    ((name, track),) = tracks.items()
    sound = next((clip.sound for clip in clips.values() if clip.sound), None)
    # A reader of raw PCM must be able to tell its encoding from the command alone.
    encoding = stated.encoding or (sound.encoding if sound and save != PIPE else Encoding.s16)
    channels = None if sound else stated.channels
    return sinks.to_audio(save, name, track.axis, tempo and tempo * track.frames, channels, encoding, back_to)


def _play(player: Player, clips: Mapping[str, Clip], sink: sinks.Sink) -> _Tally:
    elements = sum(math.prod(clip.pulse) for clip in clips.values()) + sum(t.frames for t in player.tracks.values())
    (lead_name, lead), tally, has_ended = next(iter(clips.items())), _Tally(), False
    with terminal.progress_bar("Streaming", lead.length) as advance:
        while not has_ended:
            block = read_block(clips, max(1, _BLOCK_ELEMENTS // elements))
            has_ended = not any(block[name].shape[clip.axis] for name, clip in clips.items())
            if has_ended and not tally.pulses:
                raise InputError(f'the feed of "{lead_name}" is empty.')
            started = time.perf_counter()
            results = player.flush() if has_ended else player.push(block)
            tally.seconds += time.perf_counter() - started
            sink(results)
            tally.frames.update({name: y.shape[player.tracks[name].axis] for name, y in results.items()})
            tally.pulses += block[lead_name].shape[lead.axis] / lead.frames
            advance(block[lead_name].shape[lead.axis])
    return tally


def _report(tally: _Tally, tracks: Mapping[str, Track], tempo: Fraction | None) -> None:
    def lasting(pulses: float) -> str:
        return f" ({terminal.duration(pulses / tempo)})" if tempo and pulses else ""

    delays = {name: f"{track.delay}{lasting(track.delay / (track.frames or 1))}" for name, track in tracks.items()}
    terminal.table(("output", "frames", "delay"), ((name, tally.frames[name], delays[name]) for name in tracks))
    terminal.say()
    pulses = math.ceil(round(tally.pulses, 6))
    spent, each = terminal.duration(tally.seconds), terminal.duration(tally.seconds / pulses)
    terminal.say(f"{pulses} pulses{lasting(tally.pulses)} took {spent}, or {each} each.")
    factor = f"{tally.seconds * tempo / tally.pulses:.3g}" if tempo else "unknown without --rate"
    terminal.say(f"Real-time factor: {factor}")
