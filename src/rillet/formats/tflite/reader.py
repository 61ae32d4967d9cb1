"""A TFLite model, cut to the inputs and outputs that were asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rillet.formats.common.held import Locate
from rillet.formats.common.operands import Unsettled, known
from rillet.formats.common.reader import chosen_outputs, given_facts
from rillet.formats.common.tf_dialect.building import build_with_variables, declared_input, names_by_tensor
from rillet.formats.common.tf_dialect.values import Value, Variable
from rillet.formats.tflite import operators  # noqa: F401  (registers the importers)
from rillet.formats.tflite.contents import Contents, Subgraph, Tensor
from rillet.formats.tflite.cutting import cut, everything_in, initialisers, refuse_unsupported
from rillet.formats.tflite.naming import Names
from rillet.formats.tflite.translation import Translation
from rillet.formats.tflite.variables import Variables, declarations
from rillet.graph import Array, Fact, Graph, LoadError, PartialFact, Scope, ShapeError, limits, scope
from rillet.graph.facts import is_float
from rillet.ops import Wire


class TFLiteReader:
    def __init__(
        self,
        contents: Contents,
        inputs: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        locate: Locate | None = None,
    ) -> None:
        for root in (contents.main, *(signature.subgraph for signature in contents.signatures.values())):
            limits.check_expansion(root, _survey)
        given = given_facts({} if inputs is None else inputs)
        names = Names(contents, () if outputs is None else chosen_outputs(outputs))
        whole = names.subgraph
        self.output_names = chosen_outputs([tensor.name for tensor in whole.outputs] if outputs is None else outputs)
        asked = names_by_tensor(names.tensors("input", given).items())

        self._subgraph = cut(whole, asked, list(names.tensors("output", self.output_names).values()))
        if outputs is None and asked.keys() <= set(whole.inputs):  # the caller may feed those that nothing reads
            self._subgraph = replace(self._subgraph, inputs=tuple(dict.fromkeys(whole.inputs)))
        fed, operations = self._subgraph.inputs, list(everything_in(self._subgraph.operations))
        first = initialisers(whole) if any(x.operator == "VAR_HANDLE" for x in operations) else []
        refuse_unsupported([self._subgraph, *first])

        self.inputs: dict[str, PartialFact] = {
            name: _input_fact(name, tensor, given.get(name))
            for name, tensor in zip(names.input_names(fed, asked), fed, strict=True)
        }
        self._declared = {
            name: _input_fact(name, x, None).completed() for name, x in zip(self.inputs, fed, strict=True)
        }
        held = {
            x: x.data for operation in operations for x in operation.operands if x.data is not None and x not in fed
        }
        self._variables = declarations(_initial_values(first) | {x: data for x, data in held.items() if x.is_variable})
        self._constants = {x.name: x for x in whole.tensors if x in held and not x.is_variable}

    @property
    def weights(self) -> dict[str, Array]:
        """The float constants of the main subgraph."""
        return {name: x.data for name, x in self._constants.items() if x.data is not None and is_float(x.dtype)}

    def build(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        def translate(inputs: Mapping[str, Wire], variables: Sequence[Variable]) -> list[Value]:
            weights = {self._constants[name]: wire for name, wire in inputs.items() if name not in self.inputs}
            translation = Translation(Variables(dict(zip(self._variables, variables, strict=True))), weights)
            try:
                return translation.run(self._subgraph, [inputs[name] for name in self.inputs])
            except ShapeError as error:
                if all(facts[name] == fact for name, fact in self._declared.items()):
                    raise LoadError(f"{error} The file contradicts itself: convert the model again.") from None
                raise

        return build_with_variables(facts, values, list(self._variables.values()), self.output_names, translate)


def _input_fact(name: str, tensor: Tensor, given: PartialFact | None) -> PartialFact:
    declared = declared_input(name, tensor.dtype, tensor.shape)
    if given is None:
        return declared
    if given.dtype is not None and given.dtype != tensor.dtype:
        raise LoadError(
            f'"{name}" is {tensor.dtype}, not {given.dtype}: a TFLite file fixes every dtype. Leave it out.'
        )
    return PartialFact(tensor.dtype, given.shape)


def _survey(subgraph: Subgraph) -> tuple[int, list[Subgraph]]:
    return len(subgraph.operations), [inner for operation in subgraph.operations for inner in operation.subgraphs]


def _initial_values(subgraphs: Sequence[Subgraph]) -> dict[str | Tensor, Array]:
    with Scope():
        variables = Variables({})
        try:
            for subgraph in subgraphs:
                with scope.origin("CALL_ONCE"):
                    Translation(variables).run(subgraph, [])
            return {key: known(variable.value, "its initial value") for key, variable in variables.all.items()}
        except (Unsettled, ShapeError) as error:
            raise LoadError(f"the variables' initial values are not constants: {error}") from None
