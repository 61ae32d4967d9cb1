"""An ONNX model, cut to the inputs and outputs that were asked for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from rillet.formats.common.held import Locate
from rillet.formats.common.operands import bound_inputs, explaining_failures
from rillet.formats.common.reader import chosen_outputs, given_facts
from rillet.formats.common.refusals import quoted, unknown_tensor
from rillet.formats.common.supplied import NONE_SUPPLIED, Supplied
from rillet.formats.common.widening import widen_halves
from rillet.formats.detection import lookalike
from rillet.formats.onnx import stateful
from rillet.formats.onnx.blocks import Block, Decoder, opsets_of
from rillet.formats.onnx.edges import without_edges
from rillet.formats.onnx.header import default_inputs, properties_of, weight_names
from rillet.formats.onnx.messages import GraphProto, ModelProto, TensorProto, ValueInfoProto
from rillet.formats.onnx.metadata import Metadata, damaged, foreign
from rillet.formats.onnx.registry import MaybeSqueezed
from rillet.formats.onnx.rules import implied_inputs
from rillet.formats.onnx.saved_sizes import SavedSizes
from rillet.formats.onnx.tensors import TensorStore, declared_fact, external_locations, input_type
from rillet.formats.onnx.translation import Frame, translate_main
from rillet.graph import Array, Dim, Fact, Graph, LoadError, PartialFact, Scope, State, dims, limits, scope
from rillet.graph.edges import Squeezed
from rillet.ops import Wire, placeholder

_OPSETS_SINCE_IR = 3


def parse(source: object, what: str) -> ModelProto:
    content = b""
    if isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
        if not content:
            raise LoadError(f"{what} is empty. Download or export it again.")
        try:
            source = ModelProto.FromString(content)
        except DecodeError as error:
            if "MaxDepth" in str(error):
                raise LoadError(f"{what} nests its graphs deeper than protobuf reads. Flatten its branches.") from None
            source = ModelProto()
    if not isinstance(source, ModelProto):
        raise LoadError(
            f"cannot load a {type(source).__name__}. Give a path, hf://owner/repo/file, bytes or an onnx.ModelProto."
        )
    if not source.HasField("graph") or not (source.opset_import or 0 < source.ir_version < _OPSETS_SINCE_IR):
        kind = lookalike(content) or "not an ONNX model, or is cut short. Download or export it again."
        raise LoadError(f"{what} is {kind}")
    return source


class OnnxReader:
    """Keeps nothing of the protobuf message, so the caller is free to change or drop it."""

    def __init__(
        self,
        model: ModelProto,
        inputs: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        locate: Locate | None = None,
        supplied: Supplied = NONE_SUPPLIED,
    ) -> None:
        graph = model.graph
        given = given_facts({} if inputs is None else inputs)
        properties = properties_of(model)
        self.metadata = foreign(properties)
        self._metadata = metadata = Metadata.decode(properties)
        hidden = stateful.state_tensors(metadata, graph)
        weights = weight_names(model)
        fed = [info.name for info in graph.input if info.name not in weights and info.name not in hidden]
        results = [info.name for info in graph.output if info.name not in hidden]
        for name in (name for name in (*fed, *results) if not isinstance(name, str)):
            raise LoadError(f"the name of the input or output {name!r} is not UTF-8. Rename it, and export again.")
        tensors = {*fed, *weights, *hidden, *(name for node in graph.node for name in node.output if name)}
        self.output_names = chosen_outputs(results if outputs is None else outputs)
        for role, chosen, usual in (("input", given, fed), ("output", self.output_names, results)):
            _check_names(role, chosen, tensors, usual)
            stateful.check_cut(metadata, role, chosen, usual, hidden)

        names = list(dict.fromkeys([*fed, *given]))
        self._made = (*self.output_names, *(State(state.name).output_name for state in metadata.states))
        read = [*names, *(state.tensor for state in metadata.states)]
        initials = [state.initial for state in metadata.states if state.initial is not None]
        if not weights.issuperset(initials):
            raise damaged("the initial value of a state is missing")
        try:
            decoder = Decoder(TensorStore(locate), model.functions, supplied)
            block = _decode(model, decoder, read, [*self._made, *initials])
            strings = _holding_strings(names, graph)
            self._block, self.edges = without_edges(block, strings)
        except RecursionError:
            raise limits.too_deep() from None
        except (TypeError, ValueError) as error:  # such as a name that is not text
            raise LoadError(f"the model is damaged: {error}. Download or export it again.") from error
        self.locations = external_locations(model) if locate else []
        if (outputs is not None or len(names) > len(fed)) and not metadata.states:
            names = [name for name in names if name in self._block.reads]
        inferred = cache(partial(_inferred_graph, model))
        self._fed = {name: _input_fact(name, given.get(name), graph, inferred, metadata.dims) for name in names}
        # Exporters leave stale shapes on outputs, so they count only where the user's rules may need them.
        ends = graph.output if not given and any(x.shape_rules for x in supplied.values()) else ()
        self._ends = {x.name: declared_fact(x) for x in ends if _has_numbers(x)}
        self.defaults = {
            info.name: declared_fact(info)
            for info in default_inputs(model)
            if info.name not in names and _has_numbers(info)
        }
        """The inputs that need not be fed, since they have an initializer. `build` may be given facts for them."""
        self._saved = {
            info.name: _declared(info, metadata.dims).completed()
            for info in (graph.input if metadata != Metadata() else ())
            if info.name not in weights
        }
        """The inputs as they were, if rillet saved the model."""

    @cached_property
    def inputs(self) -> dict[str, PartialFact]:
        is_partial = any(fact.shape is None for fact in self._fed.values())
        return implied_inputs(self._block, self._fed, self._ends) if is_partial else self._fed

    @property
    def weights(self) -> dict[str, Array]:
        """The main graph's initializers, and its Constant nodes but for scalars: some exporters keep weights there."""
        block, initials = self._block, {state.initial for state in self._metadata.states}
        literals = (call for call in block.calls if (call.domain, call.operator) == ("", "Constant"))
        stored = {call.outputs[0]: x for call in literals if getattr(x := call.attributes.get("value", 0), "ndim", 0)}
        return {name: value for name, value in {**block.constants, **stored}.items() if name not in initials}

    def build(self, facts: Mapping[str, Fact], values: Mapping[str, Array]) -> Graph:
        """`facts` may name weights too, which are then inputs."""
        with Scope():
            inputs = {name: placeholder(name, fact) for name, fact in facts.items()}
            if self._metadata.pulsing:
                stateful.check_frames(self._metadata.pulsing.inputs, inputs)
            sizes = SavedSizes(self._metadata)
            sizes.bind_inputs([(n, saved.shape, x.shape) for n, x in inputs.items() if (saved := self._saved.get(n))])
            states = {state.tensor: self._state_input(State(state.name), sizes) for state in self._metadata.states}
            read = bound_inputs(inputs, values) | states
            block = sizes.restored(self._block)
            block = _with_inputs(block, [name for name in facts if name not in self._fed])
            with explaining_failures(inputs):
                results = translate_main(block, Frame(), [read.get(name) for name in block.inputs])
            outputs = {}
            for name, result in zip(self._made, results, strict=False):
                if isinstance(result, MaybeSqueezed):
                    name, result = Squeezed(name, result.axis), result.wire
                if not isinstance(result, Wire):
                    raise LoadError(f'the output "{name}" is a sequence. Choose tensors instead with outputs=[...].')
                outputs[name] = result
            graph = widen_halves(Graph.close([*inputs.values(), *states.values()], outputs))
        if not (states or self._metadata.pulsing):
            return graph
        return stateful.with_states(graph, self._metadata, block.constants, sizes)

    def _state_input(self, state: State, sizes: SavedSizes) -> Wire:
        if (saved := self._saved.get(state.input_name)) is None:
            raise damaged(f'the state "{state.name}" has no dtype or shape')
        for name in dims.symbols_of(*saved.shape):
            sizes.values.setdefault(name, dims.symbol(name))
        shape = tuple(dims.substitute(dim, sizes.values) for dim in saved.shape)
        return placeholder(state.input_name, Fact(saved.dtype, shape))


def _with_inputs(block: Block, weights: Sequence[str]) -> Block:
    constants = {name: value for name, value in block.constants.items() if name not in weights}
    return replace(block, inputs=(*block.inputs, *weights), constants=constants)


def _decode(model: ModelProto, decoder: Decoder, inputs: Sequence[str], outputs: Sequence[str]) -> Block:
    block = decoder.graph(model.graph, {"": 1} | opsets_of(model.opset_import), inputs, outputs)
    decoder.refuse_unsupported()
    limits.check_expansion(block, _survey)
    for name in block.captures:
        reader = next(call.name for call in block.calls if name in call.reads)
        raise LoadError(f'"{reader}" reads "{name}", which nothing makes. Export the model again.')
    return block


def _survey(block: Block) -> tuple[int, list[Block]]:
    defaults = (x for x in block.defaults.values() if isinstance(x, Block))
    return len(block.calls), [*(x for call in block.calls for x in call.blocks), *defaults]


def _check_names(role: str, names: Collection[str], tensors: Collection[str], usual: Sequence[str]) -> None:
    for name in names:
        if name not in tensors:
            raise unknown_tensor(role, name, map(str, tensors), f"Its {role}s are {quoted(usual)}.")


def _input_fact(
    name: str,
    given: PartialFact | None,
    graph: GraphProto,
    inferred: Callable[[], GraphProto],
    known: Mapping[str, Dim],
) -> PartialFact:
    with scope.origin(name):
        if given is None:
            return _declared(next(info for info in graph.input if info.name == name), known)
        if given.dtype is not None:
            return given
        if code := _declared_type(name, graph) or _declared_type(name, inferred()):
            return PartialFact(input_type(code), given.shape)
    raise LoadError(f'the model does not tell the dtype of "{name}". Add it after the shape, as in "1,T,80,f32".')


def _declared(info: ValueInfoProto, known: Mapping[str, Dim]) -> PartialFact:
    """Dims whose names are `known` are more than labels."""
    fact = declared_fact(info)
    if fact.shape is None:
        return fact
    pairs = zip(info.type.tensor_type.shape.dim, fact.shape, strict=True)
    return PartialFact(fact.dtype, tuple(known.get(written.dim_param, dim) for written, dim in pairs))


def _has_numbers(info: ValueInfoProto) -> bool:
    with suppress(LoadError):
        return declared_fact(info).dtype is not None and info.type.tensor_type.elem_type != TensorProto.STRING
    return False


def _holding_strings(names: Sequence[str], graph: GraphProto) -> list[str]:
    infos = (*graph.input, *graph.value_info)
    strings = {info.name for info in infos if info.type.tensor_type.elem_type == TensorProto.STRING}
    return [name for name in names if name in strings]


def _declared_type(name: str, graph: GraphProto) -> int:
    infos = (*graph.input, *graph.output, *graph.value_info)
    tensors = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
    codes = [info.type.tensor_type.elem_type for info in infos if info.name == name]
    return int(max(codes + [tensor.data_type for tensor in tensors if tensor.name == name], default=0))


def _inferred_graph(model: ModelProto) -> GraphProto:
    from onnx import checker, shape_inference  # for start-up time

    try:
        return shape_inference.infer_shapes(model).graph
    except (shape_inference.InferenceError, checker.ValidationError, ValueError):
        return model.graph
