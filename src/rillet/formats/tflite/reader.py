"""A TFLite model, cut to the inputs and outputs that were asked for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rillet.formats.common.held import Locate
from rillet.formats.common.operands import Unsettled, known
from rillet.formats.common.reader import chosen_outputs, given_facts
from rillet.formats.common.refusals import quoted, unknown_tensor
from rillet.formats.common.tf_dialect.building import build_with_variables, declared_input, names_by_tensor
from rillet.formats.common.tf_dialect.values import Value, Variable
from rillet.formats.tflite import operators  # noqa: F401  (registers the importers)
from rillet.formats.tflite.contents import Contents, Subgraph, Tensor
from rillet.formats.tflite.cutting import cut, everything_in, initialisers, refuse_unsupported
from rillet.formats.tflite.translation import Translation
from rillet.formats.tflite.variables import Variables, declarations
from rillet.graph import Array, Fact, Graph, LoadError, Name, PartialFact, Scope, ShapeError, is_float, limits, scope
from rillet.ops import Wire

_DEFAULT = "serving_default"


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


class Names:
    """A tensor's spellings: its own name, a signature's key, or `signature/key`.

    Each signature has a subgraph of its own. The outputs that are asked for choose among them.
    """

    def __init__(self, contents: Contents, outputs: Sequence[str]) -> None:
        self._signatures = dict(sorted(contents.signatures.items(), key=lambda item: item[0] != _DEFAULT))
        preferred = [self._signatures[_DEFAULT].subgraph] if _DEFAULT in self._signatures else []
        self._subgraphs = [*preferred, contents.main, *(x.subgraph for x in self._signatures.values())]
        self.subgraph = max(self._subgraphs, key=lambda x: len(self._spellings(x, "output").keys() & set(outputs)))

    def _keys(self, subgraph: Subgraph, role: str) -> dict[str, Tensor]:
        return {
            spelling: tensor
            for name, signature in reversed(self._signatures.items())
            if signature.subgraph is subgraph
            for key, tensor in signature.keys[role].items()
            for spelling in (key, f"{name}/{key}")
        }

    def _spellings(self, subgraph: Subgraph, role: str) -> dict[str, Tensor]:
        """A key comes before the name of an inner tensor, but not before that of an input or output."""
        ends = subgraph.inputs if role == "input" else subgraph.outputs
        return {x.name: x for x in subgraph.tensors} | self._keys(subgraph, role) | {x.name: x for x in ends}

    def tensors(self, role: str, names: Iterable[str]) -> dict[str, Tensor]:
        known = self._spellings(self.subgraph, role)
        for name in names:
            if name not in known:
                raise self._unknown(role, name, known)
        return {name: known[name] for name in names}

    def _unknown(self, role: str, name: str, known: Iterable[str]) -> LoadError:
        if any(name in self._spellings(other, role) for other in self._subgraphs):
            return LoadError(f'"{name}" belongs to another signature. Load each one by itself, with its outputs=[...].')
        usual = [tensor.name for tensor in (self.subgraph.inputs if role == "input" else self.subgraph.outputs)]
        usual += [f"{signature}/{key}" for signature, x in self._signatures.items() for key in x.keys[role]]
        return unknown_tensor(role, name, known, f"It has {quoted(usual)}.")

    def input_names(self, inputs: Sequence[Tensor], asked: dict[Tensor, str]) -> list[Name]:
        """Each as the user spelled it, or else by its own name."""
        known, names = self._spellings(self.subgraph, "input"), [asked.get(tensor, tensor.name) for tensor in inputs]
        return [
            Name(name, [spelling for spelling, other in known.items() if other is tensor and spelling not in names])
            for name, tensor in zip(names, inputs, strict=True)
        ]
