"""Cutting pushes into whole pulses, and trimming the results to the frames of the clip."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from rillet.graph import LENGTH, POSITION, Array, InputError, Pulsing, StreamError, dims, solve_sizes
from rillet.runtime.feeds import specs_of
from rillet.runtime.instance import Instance
from rillet.runtime.timelines import cut, lengthened, with_zeros


@dataclass(frozen=True)
class Backlog:
    """The frames of each streamed input that have yet to run, and what else a stream keeps beside its state."""

    pulsing: Pulsing
    arrays: dict[str, Array]
    settings: dict[str, Array]
    """The latest value of each other input. Neither the dict nor its arrays are ever changed."""
    queued: dict[str, Array] | None = None
    """After a `process`, the frames of each output that it has yet to give."""

    @property
    def frames(self) -> dict[str, int]:
        return {name: self.arrays[name].shape[line.axis] for name, line in self.pulsing.inputs.items()}

    @property
    def pulses(self) -> int:
        """The whole ones that it has."""
        return min(frames // self.pulsing.inputs[name].frames for name, frames in self.frames.items())

    @property
    def pulse_shapes(self) -> dict[str, tuple[int, ...]]:
        specs = lengthened(specs_of((self.arrays | self.settings).items()), self.pulsing.inputs, 1)
        return {name: shape for name, _, shape in specs}

    def followed_by(self, later: Backlog) -> Backlog:
        arrays = dict(later.arrays)
        for name, frames in self.frames.items():
            if frames:
                arrays[name] = np.concatenate([self.arrays[name], arrays[name]], self.pulsing.inputs[name].axis)
        return replace(self, arrays=arrays, settings=later.settings)

    def without(self, pulses: int) -> Backlog:
        """What is left after them, in arrays of its own."""
        rest = {n: cut(self.arrays[n], line.axis, pulses * line.frames) for n, line in self.pulsing.inputs.items()}
        return replace(self, arrays={name: x.copy() for name, x in rest.items()})

    def advance(self, instance: Instance, *, trims: bool = True) -> tuple[dict[str, Array], Backlog]:
        """Run the whole pulses. Gives their results, with the warm-up unless it `trims` that, and what is left over."""
        pulses = self.pulses
        self._require_within_limit(instance)
        rest = self.without(pulses)
        # A bad index that waited for the rest of its pulse would make every later push fail.
        has_indices_waiting = any(n and rest.arrays[name].dtype.kind in "iu" for name, n in rest.frames.items())
        # The user's code must not see the frames of a rehearsal, which need not be the clip's.
        rehearses = has_indices_waiting and instance.may_fail and not instance.interface.tables.host_calls
        if rehearses:
            instance.back_up()
        results = self._run(instance, pulses, {}) if trims else instance.run(pulses, self.arrays)
        if rehearses:
            rest._rehearse(instance)
        return results, rest

    def sizes_at_end(self, instance: Instance) -> dict[str, int]:
        """The value of each symbol, if the clip ends here."""
        done, lines = _position(instance), self.pulsing.inputs
        totals = {name: done * lines[name].frames + frames for name, frames in self.frames.items()}
        try:
            return solve_sizes(((n, (lines[n].length,), (totals[n],)) for n in lines), instance.sizing.symbols)
        except InputError:
            fed = ", ".join(f'"{name}" has had {totals[name]} frames of {lines[name].length}' for name in lines)
            raise InputError(f"the clip cannot end here: {fed}, which no {self.pulsing.symbol} gives.") from None

    def finish(self, instance: Instance, sizes: Mapping[str, int]) -> dict[str, Array]:
        """Run until every output is complete."""
        outputs = self.pulsing.outputs
        lengths = {name: dims.value_of(line.length, sizes) for name, line in outputs.items()}
        needed = max(-(-(dims.value_of(x.length, sizes) + x.delay) // x.frames) for x in self.pulsing.awaited)
        pulses = max(needed - _position(instance), 0)
        instance.back_up()
        queued, results = (
            self._still_owed(instance),
            self._run_past_end(instance, pulses, sizes[self.pulsing.symbol], lengths),
        )
        return {
            name: np.concatenate([queued[name], y], outputs[name].axis) if queued else y for name, y in results.items()
        }

    def process(self, fed: Backlog, instance: Instance) -> tuple[dict[str, Array], Backlog]:
        """As many frames of each output as `fed` brings. A queue makes up for those that wait to fill a pulse."""
        (count,), waiting, latency = set(fed.frames.values()), set(self.frames.values()), self.pulsing.latency
        assert latency is not None
        if len(waiting) > 1 or max(waiting) > latency:
            raise StreamError("a push has left more frames of some inputs than of others. Push the rest first.")
        results, rest = self.followed_by(fed).advance(instance, trims=False)
        queued = {}
        for name, line in self.pulsing.outputs.items():
            y = results[name]
            if self.queued is None:
                y = with_zeros(y, line.axis, latency - line.delay - max(waiting), 0)
            else:
                y = np.concatenate([self.queued[name], y], line.axis)
            results[name], queued[name] = (
                np.ascontiguousarray(cut(y, line.axis, 0, count)),
                cut(y, line.axis, count).copy(),
            )
        return results, replace(rest, queued=queued)

    def _still_owed(self, instance: Instance) -> dict[str, Array]:
        """What `process` would give before the frames that have yet to run: its queue, and the rest of the warm-up."""
        lines, done = self.pulsing.outputs, _position(instance)
        return {
            name: with_zeros(y, lines[name].axis, 0, max(lines[name].delay - done * lines[name].frames, 0))
            for name, y in (self.queued or {}).items()
        }

    def _require_within_limit(self, instance: Instance) -> None:
        """Each pulse checks this too, but frames left waiting past the limit would keep the clip from ending."""
        if limit := self.pulsing.limit:
            longest = {**instance.sizing.symbols, self.pulsing.symbol: dims.value_of(limit.left, {})}
            for name, frames in self.frames.items():
                line = self.pulsing.inputs[name]
                if _position(instance) * line.frames + frames > dims.value_of(line.length, longest):
                    raise InputError(limit.complaint({}))

    def _rehearse(self, instance: Instance) -> None:
        """Run the frames that are waiting, as if the clip ended with them, and then forget it."""
        size, lines = self.pulsing.size, self.pulsing.inputs
        if steps := min(frames * size // lines[name].frames for name, frames in self.frames.items()):
            instance.rehearse(lambda: self._run_past_end(instance, 1, _position(instance) * size + steps, {}))

    def _run_past_end(
        self, instance: Instance, pulses: int, steps: int, lengths: Mapping[str, int]
    ) -> dict[str, Array]:
        arrays = dict(self.arrays)
        for name, frames in self.frames.items():
            x, line = arrays[name], self.pulsing.inputs[name]
            arrays[name] = with_zeros(x, line.axis, 0, max(pulses * line.frames - frames, 0))
        instance.state(LENGTH)[...] = steps + 1
        results = replace(self, arrays=arrays)._run(instance, pulses, lengths)
        instance.state(LENGTH)[...] = 0
        return results

    def _run(self, instance: Instance, pulses: int, lengths: Mapping[str, int]) -> dict[str, Array]:
        """The frames of these pulses that lie within the clip, whose `lengths` may be known."""
        done, results = _position(instance), instance.run(pulses, self.arrays)
        for name, line in self.pulsing.outputs.items():
            y, first = results[name], done * line.frames - line.delay
            stop = max(lengths[name] - first, 0) if lengths else None
            results[name] = np.ascontiguousarray(cut(y, line.axis, max(-first, 0), stop))
        return results


def _position(instance: Instance) -> int:
    return int(instance.state(POSITION))
