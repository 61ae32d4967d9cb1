"""From protobuf nodes to functions. Only what the wanted outputs need is decoded, or has to be supported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rillet.formats.common.refusals import unsupported, with_places
from rillet.formats.common.supplied import SUPPLIED, Supplied, UserOperator, supplied_for
from rillet.formats.common.tf_dialect.attributes import FunctionName, attribute_of
from rillet.formats.common.tf_dialect.registry import IMPORTERS
from rillet.formats.tensorflow import operators  # noqa: F401  (fills the table of importers)
from rillet.formats.tensorflow.calls import (
    ASSIGNMENTS,
    READ,
    Call,
    Calls,
    Function,
    Reading,
    Tensor,
    malformed_at,
    needed,
)
from rillet.formats.tensorflow.frames import ARITIES, structured
from rillet.formats.tensorflow.messages import Message
from rillet.graph import LoadError, scope

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_SELECTIVE = (*CALLS, "If", "StatelessIf", "Case", "StatelessCase")  # their functions' results are their own
_SYNONYMS = {f"Ref{name}": name for name in (*ARITIES, "Identity")}
_KEPT_INPUTS = {"Assert": 1, "Print": 1, "PrintV2": 0}  # the others only make messages
_STRUCTURAL_OUTPUTS = {"Switch": ("output_false", "output_true"), "Merge": ("output", "value_index")}


def outline(nodes: Iterable[Message]) -> dict[str, Call]:
    """Calls whose attributes are still protobuf messages."""
    nodes = list(nodes)
    kinds = {node.name: _SYNONYMS.get(node.op, node.op) for node in nodes}
    calls: dict[str, Call] = {}
    for node in nodes:
        name, operator = node.name, kinds[node.name]
        if name in calls:
            raise malformed_at(name, "another node has the same name")
        inputs = tuple(_tensor(text, kinds) for text in node.input if not text.startswith("^"))
        controls = tuple(text[1:] for text in node.input if text.startswith("^"))
        calls[name] = Call(name, operator, inputs[: _KEPT_INPUTS.get(operator)], controls, node.attr)
    return calls


def _tensor(text: str, kinds: Mapping[str, str]) -> Tensor:
    """A graph writes `node` or `node:slot`, and a function `parameter` or `node:output:index`."""
    node, *rest = text.split(":")
    index = int(rest.pop()) if rest and rest[-1].isdecimal() else 0
    if rest:
        kind = kinds.get(node, "")
        outputs = IMPORTERS[kind].outputs.split() if kind in IMPORTERS else _STRUCTURAL_OUTPUTS.get(kind, ())
        if outputs and rest[0] not in outputs:
            raise malformed_at(node, f'it has no output "{rest[0]}"')
        index += outputs.index(rest[0]) if outputs else 0
    return Tensor(node, index)


class Decoder:
    """Notes each operator that cannot be imported, so that one message can list them all."""

    def __init__(self, library: Message, supplied: Supplied) -> None:
        self._operators = supplied
        self.definitions = {function.signature.name: function for function in library.function}
        self._functions: dict[tuple[str, frozenset[int] | None], Function] = {}
        self._open: list[str] = []
        self._unsupported: dict[str, list[str]] = defaultdict(list)

    def refuse_unsupported(self) -> None:
        if self._unsupported:
            listed = with_places(self._unsupported)
            raise LoadError(f"unsupported operators: {listed}. Cut the model around them with inputs= or outputs=.")

    def cut(
        self, calls: Calls, parameters: Sequence[Tensor], results: Sequence[Tensor | None], effects: Sequence[str] = ()
    ) -> Function:
        given = set(parameters)
        kept = needed(calls, [*(t.node for t in results if t and t not in given), *effects], given)
        known, slots = calls.keys() | {tensor.node for tensor in given}, defaultdict(set)
        for call in kept.values():
            if missing := [name for name in call.needs if name not in known]:
                raise malformed_at(call.name, f'it reads "{missing[0]}", which is not in the graph')
        for tensor in (*(tensor for call in kept.values() for tensor in call.inputs), *filter(None, results)):
            slots[tensor.node].add(tensor.slot)
        decoded = {name: self._call(call, slots[name]) for name, call in kept.items()}
        return structured(decoded, parameters, results, effects)

    def _call(self, call: Call, slots: Collection[int]) -> Call:
        is_built_in = call.operator in IMPORTERS or call.operator in ARITIES
        with scope.origin(call.name):
            if operator := supplied_for(call.operator, self._operators, is_built_in=is_built_in):
                return self._supplied(call, operator, slots)
        if call.operator in self.definitions and call.operator not in IMPORTERS:
            function = self._function(call.operator, frozenset(slots), call.name)
            return replace(call, operator=CALLS[0], attributes={"f": function})
        if not is_built_in:
            self._unsupported[call.operator].append(call.name)
            return replace(call, attributes={})
        wanted = frozenset(slots) if call.operator in _SELECTIVE else None

        def resolved(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(resolved, value))
            return self._function(value.name, wanted, call.name) if isinstance(value, FunctionName) else value

        return replace(call, attributes={name: resolved(value) for name, value in attributes_of(call).items()})

    def _supplied(self, call: Call, operator: UserOperator, slots: Collection[int]) -> Call:
        if call.operator in ARITIES or call.operator in ASSIGNMENTS:
            raise unsupported(f"{call.operator} is part of the graph's structure, so ops= cannot replace it")
        attributes = attributes_of(call)
        if any(isinstance(value, FunctionName) for value in attributes.values()):
            raise unsupported("an operator from ops= takes no functions as attributes")
        is_by_name = bool(self._open) and call.operator not in IMPORTERS
        marks = {SUPPLIED: operator, READ: Reading(max(slots, default=0) + 1, is_by_name)}
        return replace(call, operator=SUPPLIED, attributes=attributes | marks)

    def _function(self, name: str, wanted: frozenset[int] | None, caller: str) -> Function:
        if name not in self.definitions:
            raise malformed_at(caller, f'it calls the function "{name}", which is not in the graph')
        if name in self._open:
            raise LoadError(f'cannot import "{caller}": the function "{name}" calls itself. Write it as a loop.')
        if (name, wanted) not in self._functions:
            self._open.append(name)
            definition = self.definitions[name]
            calls, signature = outline(definition.node_def), definition.signature
            kinds = {call.name: call.operator for call in calls.values()}
            results = [
                _tensor(definition.ret.get(result.name, ""), kinds) if wanted is None or slot in wanted else None
                for slot, result in enumerate(signature.output_arg)
            ]
            effects = [*definition.control_ret.values(), *(n for n, kind in kinds.items() if kind in ASSIGNMENTS)]
            parameters = [Tensor(parameter.name) for parameter in signature.input_arg]
            self._functions[name, wanted] = self.cut(calls, parameters, results, effects)
            self._open.pop()
        return self._functions[name, wanted]


def attributes_of(call: Call) -> dict[str, Any]:
    """Of a call from `outline`. Those that start with an underscore are TensorFlow's notes to itself."""
    try:
        return {name: attribute_of(value) for name, value in call.attributes.items() if not name.startswith("_")}
    except (ValueError, OverflowError, MemoryError) as error:
        raise malformed_at(call.name, str(error)) from None
