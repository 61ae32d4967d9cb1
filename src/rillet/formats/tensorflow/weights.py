"""The values that variables start with: a SavedModel's checkpoint, or else their initializers."""

from __future__ import annotations

from functools import cached_property

from rillet.formats.common.held import Locate
from rillet.formats.common.operands import Unsettled, known
from rillet.formats.tensorflow.calls import Calls, Tensor, needed
from rillet.formats.tensorflow.checkpoint import Checkpoint, Key, restored_keys
from rillet.formats.tensorflow.decoding import Decoder
from rillet.formats.tensorflow.messages import Message
from rillet.formats.tensorflow.translation import translate
from rillet.graph import Array, LoadError, Scope
from rillet.ops import Wire

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


class InitialValues:
    def __init__(self, meta: Message, calls: Calls, decoder: Decoder, locate: Locate | None) -> None:
        self._restore, self._calls, self._decoder = meta.saver_def.restore_op_name, calls, decoder
        self._checkpoint = Checkpoint(locate)

    @cached_property
    def _keys(self) -> dict[str, Key]:
        try:
            return restored_keys(self._calls, self._restore, self._decoder.definitions)
        except (LookupError, AttributeError, TypeError) as error:
            raise LoadError(f'"{self._restore}" is malformed: it lacks {error}. Export the model again.') from None

    def of(self, variable: str) -> Array:
        if variable in self._keys:
            return self._checkpoint.read(self._keys[variable], variable)
        assignment = self._calls.get(f"{variable}/Assign")
        value = self._constant(assignment.inputs[-1]) if assignment and assignment.inputs else None
        if value is None:
            raise LoadError(
                f'the variable "{variable}" has no stored value and no constant initializer. '
                "Freeze the graph, or export it as a SavedModel."
            )
        return value

    def _constant(self, tensor: Tensor) -> Array | None:
        operators = {call.operator for call in needed(self._calls, [tensor.node]).values()}
        if any(
            name in VARIABLES or name.startswith("Placeholder") or "Random" in name or "Normal" in name
            for name in operators
        ):
            return None
        function = self._decoder.cut(self._calls, [], [tensor])
        self._decoder.refuse_unsupported()
        with Scope():
            (value,) = translate(function, [])
            try:
                return known(value, "its initial value") if isinstance(value, Wire) else None
            except Unsettled:
                return None
