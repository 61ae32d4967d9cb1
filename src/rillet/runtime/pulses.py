"""Cutting pushes into whole pulses, and trimming the results to the frames of the clip."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from rillet.graph import LENGTH, POSITION, Array, InputError, Pulsing, dims, solve_sizes
from rillet.runtime.executable import Shapes
from rillet.runtime.instance import Instance


@dataclass(frozen=True)
class Backlog:
    """The frames of each streamed input that have yet to run, and the latest value of each other input."""

    pulsing: Pulsing
    arrays: dict[str, Array]

    @property
    def frames(self) -> dict[str, int]:
        return {name: self.arrays[name].shape[line.axis] for name, line in self.pulsing.inputs.items()}

    @property
    def pulse_shapes(self) -> Shapes:
        def shape(name: str, x: Array) -> tuple[int, ...]:
            line = self.pulsing.inputs.get(name)
            return (*x.shape[: line.axis], line.frames, *x.shape[line.axis + 1 :]) if line else x.shape

        return tuple(shape(name, x) for name, x in self.arrays.items())

    def followed_by(self, later: Backlog) -> Backlog:
        arrays = dict(later.arrays)
        for name, frames in self.frames.items():
            if frames:
                arrays[name] = np.concatenate([self.arrays[name], arrays[name]], self.pulsing.inputs[name].axis)
        return replace(self, arrays=arrays)

    def without(self, pulses: int) -> Backlog:
        """What is left after them, in arrays of its own."""
        rest = {n: cut(self.arrays[n], line.axis, pulses * line.frames) for n, line in self.pulsing.inputs.items()}
        return replace(self, arrays={name: x.copy() for name, x in (self.arrays | rest).items()})

    def advance(self, instance: Instance) -> tuple[dict[str, Array], Backlog]:
        """Run the whole pulses. Gives their results and what is left over."""
        pulses = min(frames // self.pulsing.inputs[name].frames for name, frames in self.frames.items())
        self._require_within_limit(instance)
        rest = self.without(pulses)
        # A bad index that waited for the rest of its pulse would make every later push fail.
        has_indices_waiting = any(n and rest.arrays[name].dtype.kind in "iu" for name, n in rest.frames.items())
        # The user's code must not see the frames of a rehearsal, which need not be the clip's.
        rehearses = has_indices_waiting and instance.may_fail and not instance.interface.tables.host_calls
        if rehearses:
            instance.back_up()
        results = self._run(instance, pulses, {})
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
        return self._run_past_end(instance, pulses, sizes[self.pulsing.symbol], lengths)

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
            self._run_past_end(instance, 1, _position(instance) * size + steps, {})
            instance.undo_pulse()

    def _run_past_end(
        self, instance: Instance, pulses: int, steps: int, lengths: Mapping[str, int]
    ) -> dict[str, Array]:
        arrays = dict(self.arrays)
        for name, frames in self.frames.items():
            x, line = arrays[name], self.pulsing.inputs[name]
            missing = max(pulses * line.frames - frames, 0)
            arrays[name] = np.pad(x, [(0, missing * (axis == line.axis)) for axis in range(x.ndim)])
        instance.state(LENGTH)[...] = steps + 1
        results = replace(self, arrays=arrays)._run(instance, pulses, lengths)
        instance.state(LENGTH)[...] = 0
        return results

    def _run(self, instance: Instance, pulses: int, lengths: Mapping[str, int]) -> dict[str, Array]:
        """The frames of these pulses that lie within the clip, whose `lengths` may be known."""
        done, inputs = _position(instance), dict(self.arrays)
        for name, line in self.pulsing.inputs.items():
            x = cut(inputs[name], line.axis, 0, pulses * line.frames)
            x = x.reshape(*x.shape[: line.axis], pulses, line.frames, *x.shape[line.axis + 1 :])
            inputs[name] = np.ascontiguousarray(np.moveaxis(x, line.axis, 0))
        results = instance.run(pulses, list(inputs.values()))
        for name, line in self.pulsing.outputs.items():
            y, first = np.moveaxis(results[name], 0, line.axis), done * line.frames - line.delay
            y = y.reshape(*y.shape[: line.axis], pulses * line.frames, *y.shape[line.axis + 2 :])
            stop = max(lengths[name] - first, 0) if lengths else None
            results[name] = np.ascontiguousarray(cut(y, line.axis, max(-first, 0), stop))
        return results


def _position(instance: Instance) -> int:
    return int(instance.state(POSITION))


def cut(x: Array, axis: int, start: int, stop: int | None = None) -> Array:
    return x[(*[slice(None)] * axis, slice(start, stop))]
