"""One way to drive both kinds of stream: a pulsed model, and one that was streamed by hand."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from rillet.cli.io.clips import Clip, Sound, clip_of
from rillet.graph import Array, Fact, InputError, PartialFact, Pulsing
from rillet.model import Model
from rillet.runtime.feeds import conform
from rillet.runtime.program import Program
from rillet.runtime.timelines import cut


class Track(NamedTuple):
    """How an output's pieces are joined."""

    axis: int
    frames: int
    """In each pulse."""
    delay: int = 0


def split_feeds(
    model: Model, feeds: Mapping[str, Array | Sound], is_mono: bool
) -> tuple[dict[str, Clip], dict[str, Array]]:
    """Those that move through time, and those that every pulse gets."""
    pulsing, clips, steady = model.recipe.signature.pulsing, {}, {}
    for name, feed in feeds.items():
        fact = model.inputs.get(name)
        if fact and pulsing and (line := pulsing.inputs.get(name)):
            clips[name] = clip_of(name, feed, fact, line.axis, line.frames, is_mono)
        elif fact and not pulsing and (time := _time_of(name, feed, fact)):
            clips[name] = clip_of(name, feed, fact, *time, is_mono)
        elif isinstance(feed, np.ndarray):
            steady[name] = feed
        else:
            raise InputError(f'"{name}" does not move through time, so it cannot take audio. Feed it an .npy file.')
    conform(_silence(model, clips) | steady, model.inputs)  # so that a slip does not cost a compile
    if not clips:
        shapes = ", ".join(f'"{name}" [{fact}]' for name, fact in model.inputs.items())
        raise InputError(f"every feed fits one step: {shapes}. Feed a longer clip, or fix a step with --input.")
    return clips, steady


def _silence(model: Model, clips: Mapping[str, Clip]) -> dict[str, Array]:
    dtypes = {name: np.float32 if fact.dtype is None else fact.dtype for name, fact in model.inputs.items()}
    return {name: np.zeros(clip.pulse, dtypes[name]) for name, clip in clips.items()}


def _time_of(name: str, feed: Array | Sound, fact: Fact | PartialFact) -> tuple[int, int] | None:
    """The axis of time, and its frames in one step. A model streamed by hand does not say, but its feed may."""
    fixed = {axis: dim for axis, dim in enumerate(fact.shape or ()) if isinstance(dim, int) and dim}
    if not isinstance(feed, np.ndarray):
        if not fixed or (len(fixed) < len(fact.shape or ()) and max(fixed.values()) <= 2):
            raise InputError(f'"{name}" [{fact}] does not say how many samples a step takes. State that with --input.')
        return max(reversed(fixed.items()), key=lambda item: item[1])
    if fact.shape is None:
        return None
    if feed.ndim == len(fact.shape) + 1:
        return 0, 1
    longer = [(axis, dim) for axis, dim in fixed.items() if feed.shape[axis : axis + 1] != (dim,)]
    if len(longer) > 1 or feed.ndim != len(fact.shape):
        raise InputError(f'"{name}" has shape {list(feed.shape)}, but only time may differ from a step\'s [{fact}].')
    return longer[0] if longer else None


class Pushing:
    """A pulsed model, whose stream does all the work."""

    def __init__(self, program: Program, pulsing: Pulsing, steady: Mapping[str, Array]) -> None:
        self._stream, self._steady = program.stream(), steady
        self.tracks = {name: Track(line.axis, line.frames, line.delay) for name, line in pulsing.outputs.items()}

    def push(self, block: Mapping[str, Array]) -> dict[str, Array]:
        return self._stream.push({**block, **self._steady})

    def flush(self) -> dict[str, Array]:
        return self._stream.flush()


class Stepping:
    """A model streamed by hand. The last step is filled with zeros, and what comes of them is cut off."""

    def __init__(
        self, program: Program, model: Model, clips: Mapping[str, Clip], steady: Mapping[str, Array], as_audio: bool
    ) -> None:
        self._stream, self._clips, self._steady = program.stream(), clips, steady
        self._stacked = {name for name, clip in clips.items() if len(clip.pulse) > len(model.inputs[name].shape or ())}
        self._lead = next(iter(clips))
        trial = self._step(_silence(model, clips))
        self._stream.reset()
        self._axes = {name: self._axis_of(y, as_audio) for name, y in trial.items()}
        self.tracks = {
            name: Track(0, 1) if axis is None else Track(axis, trial[name].shape[axis])
            for name, axis in self._axes.items()
        }

    def _axis_of(self, y: Array, as_audio: bool) -> int | None:
        """None if the steps are stacked on a new first axis."""
        lead = self._clips[self._lead]
        if self._lead not in self._stacked and y.ndim == len(lead.pulse) and y.shape[lead.axis] == lead.frames:
            return lead.axis
        return int(np.argmax(y.shape)) if as_audio and y.ndim else None

    def _step(self, pulse: Mapping[str, Array]) -> dict[str, Array]:
        feeds = {name: x[0] if name in self._stacked else x for name, x in pulse.items()}
        return self._stream.step({**feeds, **self._steady})

    def push(self, block: Mapping[str, Array]) -> dict[str, Array]:
        lengths = {name: block[name].shape[clip.axis] for name, clip in self._clips.items()}
        steps, *others = {-(-lengths[name] // clip.frames) for name, clip in self._clips.items()}
        if others:
            raise InputError(f"the feeds {list(lengths)} do not last the same number of steps.")
        padded = {name: _padded(block[name], clip.axis, steps * clip.frames) for name, clip in self._clips.items()}
        pieces: dict[str, list[Array]] = {name: [] for name in self.tracks}
        for i in range(steps):
            pulse = {n: cut(padded[n], c.axis, i * c.frames, (i + 1) * c.frames) for n, c in self._clips.items()}
            for name, y in self._step(pulse).items():
                pieces[name].append(y[None] if self._axes[name] is None else y)
        results = {}
        for name, (axis, frames, _) in self.tracks.items():
            real = -(-lengths[self._lead] * frames // self._clips[self._lead].frames)
            results[name] = cut(joined(name, pieces[name], axis), axis, 0, real)
        return results

    def flush(self) -> dict[str, Array]:
        return {}


class EachChannel:
    """A mono model, with a stream for each channel. Their results are stacked on a new first axis."""

    def __init__(self, players: Sequence[Pushing | Stepping], clips: Mapping[str, Clip]) -> None:
        self._players, self._split = players, [name for name, clip in clips.items() if clip.is_split]
        self.tracks = {name: track._replace(axis=track.axis + 1) for name, track in players[0].tracks.items()}

    def push(self, block: Mapping[str, Array]) -> dict[str, Array]:
        feeds = ({**block, **{name: block[name][..., i] for name in self._split}} for i in range(len(self._players)))
        return _stacked([player.push(own) for player, own in zip(self._players, feeds, strict=True)])

    def flush(self) -> dict[str, Array]:
        return _stacked([player.flush() for player in self._players])


Player: TypeAlias = Pushing | Stepping | EachChannel


def _stacked(results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {name: joined(name, [own[name][None] for own in results], 0) for name in results[0]}


def _padded(x: Array, axis: int, length: int) -> Array:
    return np.pad(x, [(0, length - size if i == axis else 0) for i, size in enumerate(x.shape)])


def joined(name: str, pieces: list[Array], axis: int) -> Array:
    try:
        return np.concatenate(pieces, axis)
    except ValueError:
        raise InputError(f'"{name}" changes shape from step to step. Leave it out, with --output.') from None
