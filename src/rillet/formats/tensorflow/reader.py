"""A TensorFlow graph or SavedModel, cut to the inputs and outputs that were asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from rillet.formats.common.held import Locate
from rillet.formats.common.operands import Unsettled, known
from rillet.formats.common.reader import chosen_outputs, given_facts
from rillet.formats.common.supplied import NONE_SUPPLIED, Supplied
from rillet.formats.common.tf_dialect.building import Declaration, build_with_variables, declared_input, names_by_tensor
from rillet.formats.common.tf_dialect.values import Value, Variable
from rillet.formats.tensorflow.calls import Call, Calls, Function, Tensor, malformed_at, needed
from rillet.formats.tensorflow.checkpoint import Checkpoint, Key, restored_keys
from rillet.formats.tensorflow.decoding import Decoder, attributes_of, outline
from rillet.formats.tensorflow.messages import Message
from rillet.formats.tensorflow.naming import Names
from rillet.formats.tensorflow.rules import implied_inputs
from rillet.formats.tensorflow.translation import translate
from rillet.graph import BOOL, F32, I32, I64, Array, DType, Fact, Graph, LoadError, PartialFact, Scope, limits
from rillet.ops import Wire

VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_LAST_WITHOUT_SCALARS = 21  # up to this version, a placeholder's empty shape meant an unknown one
_PREDICATES = ("Less", "Greater", "Equal", "NotEqual", "Logical", "Is", "All", "Any")
_RESULT_TYPES = ("dtype", "DstT", "out_type", "output_type", "element_dtype", "Tparams", "Treal", "Tout", "T")


class TensorFlowReader:
    """Keeps nothing of the protobuf message."""

    def __init__(
        self,
        meta: Message,
        inputs: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        locate: Locate | None = None,
        supplied: Supplied = NONE_SUPPLIED,
    ) -> None:
        calls, decoder = outline(meta.graph_def.node), Decoder(meta.graph_def.library, supplied)
        names, given = Names(meta, calls), given_facts({} if inputs is None else inputs)
        self.output_names = chosen_outputs(names.default_outputs() if outputs is None else outputs)
        results = [names.tensor("output", name) for name in self.output_names]
        asked = names_by_tensor((name, names.tensor("input", name)) for name in given)

        fed = {t: call for call in calls.values() for t in _fed_tensors(call)} | {t: calls[t.node] for t in asked}
        used = needed(calls, [tensor.node for tensor in results if tensor not in fed], fed)
        read = {*results, *(tensor for call in used.values() for tensor in call.inputs)}
        if outputs is None and all(call.operator == "Placeholder" for call in fed.values()):
            read.update(names.default_inputs())
        variables = [call for call in used.values() if call.operator in VARIABLES]
        parameters = [*(tensor for tensor in fed if tensor in read), *(Tensor(call.name) for call in variables)]
        unread = {tensor.node for tensor in fed} - {tensor.node for tensor in parameters} - used.keys()
        self._function = decoder.cut(calls | {name: Call(name, "NoOp") for name in unread}, parameters, results)
        decoder.refuse_unsupported()
        limits.check_expansion(self._function, _survey)
        initial = InitialValues(meta, calls, decoder, locate)
        self._variables = {
            call.name: Declaration(call.name, initial.of(call.name), call.operator != "VarHandleOp", is_weight=True)
            for call in variables
        }

        self._fed: dict[str, PartialFact] = {}
        version = meta.graph_def.versions.producer
        for tensor in parameters[: len(parameters) - len(variables)]:
            name = names.input_name(tensor, asked.get(tensor), self.output_names, self._fed)
            self._fed[name] = _input_fact(name, given.get(name), fed[tensor], tensor.slot, version)

    @cached_property
    def inputs(self) -> dict[str, PartialFact]:
        is_partial = any(fact.shape is None for fact in self._fed.values())
        return implied_inputs(self._function, self._fed, self._variables.values()) if is_partial else self._fed

    @property
    def weights(self) -> dict[str, Array]:
        """The variables, and the constants of the main graph."""
        literals = {c.name: c.attributes.get("value") for c in self._function.calls if c.operator == "Const"}
        numbers = {name: x for name, x in literals.items() if isinstance(x, np.ndarray) and x.dtype.kind not in "Oc"}
        return numbers | {name: variable.initial for name, variable in self._variables.items()}

    def build(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        return build_with_variables(facts, values, list(self._variables.values()), self.output_names, self._translate)

    def _translate(self, inputs: Mapping[str, Wire], variables: Sequence[Variable]) -> list[Value]:
        weights = {Tensor(n): wire for n, wire in inputs.items() if n not in self._fed and n not in self._variables}
        function = replace(self._function, parameters=(*self._function.parameters, *weights))
        return translate(function, [*(inputs[name] for name in self._fed), *variables, *weights.values()])


def _survey(function: Function) -> tuple[int, list[Function]]:
    attributes = (value for call in function.calls for value in call.attributes.values())
    held = (item for value in attributes for item in (value if isinstance(value, tuple) else [value]))
    return len(function.calls), [item for item in held if isinstance(item, Function)]


def _fed_tensors(call: Call) -> list[Tensor]:
    """A graph that decodes a WAV file takes its samples and their rate instead."""
    if call.operator == "DecodeWav":
        return [Tensor(call.name, 0), Tensor(call.name, 1)]
    return [Tensor(call.name)] if call.operator in ("Placeholder", "PlaceholderV2") else []


def _input_fact(name: str, given: PartialFact | None, call: Call, slot: int, version: int) -> PartialFact:
    dtype, shape = _declared(call, slot, version)
    is_shape = shape is None or (isinstance(shape, tuple) and all(isinstance(size, int) for size in shape))
    if not is_shape or not isinstance(dtype, np.dtype | None):
        raise malformed_at(call.name, "an attribute for its dtype or its shape is of another type")
    if given is not None and given.dtype is not None:
        return given
    if dtype is None:
        raise LoadError(f'the model does not tell the dtype of "{name}". Add it after the shape, as in "1,T,80,f32".')
    declared = declared_input(name, dtype, shape)
    return PartialFact(dtype, given.shape) if given else declared


def _declared(call: Call, slot: int, version: int) -> tuple[DType | None, Sequence[int] | None]:
    stated = attributes_of(call)
    if call.operator == "DecodeWav":
        return (I32, ()) if slot else (F32, (stated.get("desired_samples", -1), stated.get("desired_channels", -1)))
    if call.operator.startswith(_PREDICATES):
        return BOOL, None
    shape = stated.get("shape") if call.operator.startswith("Placeholder") else None
    defaults = {"Mfcc": F32, "AudioSpectrogram": F32, "Shape": I32, "Size": I32, "ArgMax": I64, "ArgMin": I64}
    if call.operator in defaults:
        stated["T"] = defaults[call.operator]
    dtype = next((stated[name] for name in _RESULT_TYPES if name in stated), None)
    if isinstance(dtype, tuple):
        dtype = dtype[slot] if slot < len(dtype) else None
    elif slot and not call.operator.startswith(("Split", "Unpack")):
        dtype = None
    return dtype, None if shape == () and version <= _LAST_WITHOUT_SCALARS else shape


class InitialValues:
    """The values that variables start with: a SavedModel's checkpoint, or else their initializers."""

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
