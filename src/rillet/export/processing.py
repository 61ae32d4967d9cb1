"""`NAME_process`: any number of frames in, and as many out, at a constant latency.

Frames wait until they fill a pulse. Each output has a queue that starts with zeros, and that makes up for those.
"""

from __future__ import annotations

from rillet.codegen.llvm.builder import Index, Value
from rillet.export.calls import Call, Library, Place, copy
from rillet.export.signature import Outcome, Tensor
from rillet.graph import I64, U64, Fact, dims
from rillet.ops import with_dim

_LONGEST_BLOCK = (1 << 31) - 1


def process(call: Call, library: Library) -> None:
    k, (_, signature, memory, _) = call.k, library
    count, *addresses = call.arguments
    arrays = {tensor.identifier: array for tensor, array in zip(signature.tensors, addresses, strict=True)}
    call.check_sizes()
    call.fail_if(count > _LONGEST_BLOCK, Outcome.TOO_LARGE)
    count = count.to(U64).to(I64)
    call.begin(arrays)
    if not signature.queues:
        call.run_model(arrays, count)
        call.finish(Outcome.OK)
        return

    k.store(call.at(memory.is_processing), k.value(1))
    lanes = [
        _Lane(call, library, tensor, frames, arrays[tensor.identifier], count) for tensor, frames in signature.queues
    ]
    inputs, outputs = ([lane for lane in lanes if lane.tensor.side == side] for side in ("in", "out"))
    rate, progress = lanes[0].rate, k.variable(0)
    with k.repeat() as leave_if:
        done, waiting = progress.get(), k.load(call.at(memory.waiting), I64)
        leave_if(done >= count)
        taken = k.smaller(count - done, (signature.most or 1) * rate - waiting)
        pulses = (waiting + taken) // rate
        frames, left = pulses * rate, (waiting + taken) % rate
        with k.when(pulses > 0):
            for lane in inputs:
                lane.move(lane.queue, 0, lane.staged(frames), 0, waiting)
                lane.move(lane.array, done, lane.staged(frames), waiting, frames - waiting)
            call.run_model({lane.tensor.identifier: lane.staged(frames).address for lane in lanes}, pulses)
        fresh = k.smaller(left, taken)
        for lane in inputs:
            lane.move(lane.array, done + taken - fresh, lane.queue, left - fresh, fresh)
        for lane in outputs:
            lane.move(lane.staged(frames), 0, lane.queue, lane.lag - waiting, frames)
            lane.move(lane.queue, 0, lane.array, done, taken)
            lane.move(lane.queue, taken, lane.queue, 0, lane.lag - left)
        k.store(call.at(memory.waiting), left)
        progress.set(done + taken)
    call.finish(Outcome.OK)


class _Lane:
    """One streamed tensor: the caller's array of `count` frames, and a queue with room for `frames`."""

    def __init__(self, call: Call, library: Library, tensor: Tensor, frames: int, array: Value, count: Value) -> None:
        line, memory, latency = tensor.timeline, library.memory, library.signature.latency
        assert line and latency is not None
        self._call, self.tensor, self._axis, self.rate = call, tensor, line.axis, line.frames
        self.lag = latency - line.delay
        """The frames in an output's queue while no input waits."""
        self._staging = call.at(memory.staging[tensor.identifier])
        self.array, self.queue = (
            self._place(array, count),
            self._place(call.at(memory.queues[tensor.identifier]), frames),
        )

    def staged(self, frames: Index) -> Place:
        return self._place(self._staging, frames)

    def _place(self, address: Value, frames: Index) -> Place:
        self._call.symbols["#frames"], fact = frames, self.tensor.fact
        return self._call.dense(address, Fact(fact.dtype, with_dim(fact.shape, self._axis, dims.symbol("#frames"))))

    def move(self, source: Place, start: Index, target: Place, to: Index, frames: Index) -> None:
        shape = [frames if axis == self._axis else self._call.size(n) for axis, n in enumerate(self.tensor.fact.shape)]
        copy(source.moved(self._axis, start), target.moved(self._axis, to), shape)
