"""Operators whose functions are traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from rillet.graph import Error, Graph, Node, Validation, is_float, scope
from rillet.graph.graph import is_outside
from rillet.ops import Einsum, Gather, Wire, constant, emit_all, from_sizes, full
from rillet.ops.bodies import closure
from rillet.ops.calls import Function, inline
from rillet.tracing.calling import lifted_result, listed
from rillet.tracing.conversions import cast, holds_tracer, lift
from rillet.tracing.locations import blaming_user, untraceable
from rillet.tracing.operators import Arguments, Operator, summed_to
from rillet.tracing.tracer import Operand, Tracer, is_weak

_HIGHEST_ORDER = 2
_reversing: ContextVar[tuple[Operator, ...]] = ContextVar("operators whose backwards are being traced", default=())


@dataclass(frozen=True)
class TracedFunction(Function):
    reverse: Graph | str | None = field(repr=False)
    """The user's backward, from the inputs and the outputs' gradients; or why it could not be traced."""

    def backward(self, node: Node[Self], grads: Sequence[Wire | None]) -> Sequence[Wire | None]:
        if isinstance(self.reverse, str):
            raise Error(f"cannot differentiate {self.title}: {self.reverse}")
        if self.reverse:
            given = (grad or full(y.shape, 0, y.dtype) for grad, y in zip(grads, node.outputs, strict=True))
            return inline(self.reverse, [*node.inputs, *given])
        from rillet.transforms.gradients import pull_back  # for start-up time: few traced models are differentiated

        # The body is computed again, and merges with the first once both are inlined.
        return pull_back(self.expand(node), grads, node.inputs)

    def quantize(self, node: Node[Self]) -> Sequence[Wire] | None:
        """A layer in the body cannot tell that an argument is constant, so such weights move in beside it.

        Only a backward of its own keeps the node whole, since the node still holds the weights in float.
        """
        body, pairs = self.body, zip(node.inputs, self.body.inputs, strict=True)
        weights = {own: x.value for x, own in pairs if x.value is not None and is_float(x.dtype) and body.readers[own]}
        if not weights or not any(isinstance(x.op, Einsum | Gather) or is_outside(x.op) for x in body.walk()):
            return None
        if self.reverse is None:
            return self.expand(node)

        def with_weights(entries: list[Wire]) -> list[Wire]:
            given = zip(body.inputs, entries, strict=True)
            return inline(body, [constant(weights[own]) if own in weights else x for own, x in given])

        return emit_all(replace(self, body=closure(with_weights, node.input_facts)[0]), *node.inputs)


class TracedOperator(Operator):
    def _run(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _trace(self, arguments: Arguments) -> Any:
        """One node if it can be: if it reads only its inputs, which are real, and has no size that data decide."""
        tensors = arguments.as_tensors()
        inputs = [part for x in tensors for part in x.parts]
        returned: list[Any] = []

        def forward(entries: list[Wire]) -> list[Wire]:
            with blaming_user():
                result = _called(self.function, arguments, tensors, entries, marks_changes=True)
                returned.extend(
                    [isinstance(result, tuple | list), *(lifted_result(x, self.name) for x in listed(result))]
                )
                return [part for x in returned[1:] for part in x.parts]

        body, captured = closure(forward, [wire.fact for wire in inputs])
        is_tuple, *results = returned
        if not results:
            raise untraceable(f"{self.name}, which gives nothing", "Return an array, or a tuple of them.")
        is_whole = not (captured or body.binders or any(x.dtype.kind == "c" for x in tensors + results))
        if self.backward_function and not is_whole:
            raise untraceable(
                f'"{scope.current_origin()}" with a backward of its own',
                "Pass it every tensor as an argument, none complex, and let no size depend on data.",
            )
        is_known = all(wire.value is not None or wire.symbolic_value is not None for wire in inputs)
        is_repeatable = body.validation is not Validation.RANDOM
        if is_whole and not is_known and (self.backward_function or is_repeatable):
            for guard in body.guards:
                scope.current_scope().add_guard(guard)
            reverse = self._reversed(arguments, tensors, body, is_tuple)
            outputs = emit_all(
                TracedFunction(self.name, body, arguments.attributes, arguments.blanks, reverse), *inputs
            )
        else:
            outputs = body.replay(inputs + captured, lambda node, operands: emit_all(node.op, *operands))
        wires = iter(outputs)
        results = [Tracer(*(next(wires) for _ in x.parts)) for x in results]
        return tuple(results) if is_tuple else results[0]

    def _reversed(self, arguments: Arguments, tensors: list[Tracer], body: Graph, is_tuple: bool) -> Graph | str | None:
        """It is traced at once, so that the cache sees it. A fault in it waits for whoever wants a gradient."""
        if (function := self.backward_function) is None:
            return None
        if _reversing.get().count(self) == _HIGHEST_ORDER:
            return f"its backward calls it, which is followed for only {_HIGHEST_ORDER} orders of gradient."
        arguments = replace(arguments, attributes=self.attributes_for(function, arguments))

        def backward(entries: list[Wire]) -> list[Wire]:
            grads = tuple(map(Tracer, entries[len(tensors) :]))
            with blaming_user():
                found = _called(partial(function, grads if is_tuple else grads[0]), arguments, tensors, entries)
                return list(map(_fitted, self.checked_gradients(found, arguments), entries))

        token = _reversing.set((*_reversing.get(), self))
        try:
            reverse, captured = closure(backward, [wire.fact for wire in body.inputs + body.outputs])
        except Error as error:
            return str(error)
        finally:
            _reversing.reset(token)
        return "its backward reads a tensor that is not an argument." if captured else reverse


def _called(
    function: Callable[..., Any],
    arguments: Arguments,
    tensors: list[Tracer],
    entries: list[Wire],
    marks_changes: bool = False,
) -> Any:
    """Call it with `entries` standing for `tensors`."""
    outer, wires = iter(tensors), iter(entries)
    inner = [None if x is None else _standing_for(x, next(outer), wires) for x in arguments.tensors]
    result = function(*inner, **arguments.attributes)
    for x, own in zip(arguments.tensors, inner, strict=True):
        if marks_changes and isinstance(x, Tracer) and isinstance(own, Tracer) and own.was_changed:
            x.spoil()
    return result


def _standing_for(x: Operand, tensor: Tracer, wires: Any) -> Operand:
    """Numbers stay numbers, and a few fixed integers stay plain, so that they can be axes and shapes."""
    entry = tensor.map(lambda part: next(wires))
    if is_weak(x):
        return x
    known = tensor.parts[0]
    if known.value is not None and known.symbolic_value is not None:
        return known.value.copy() if holds_tracer(x) else x
    return entry if known.symbolic_value is None else Tracer(from_sizes(known.symbolic_value, known.dtype))


def _fitted(grad: Operand, x: Wire) -> Wire:
    if grad is None or not is_float(x.dtype):
        return full(x.shape, 0, x.dtype)
    tracer = lift(grad)
    return cast(summed_to(tracer, x.shape, tracer.dims), x.dtype).wire.broadcast_to(x.shape)
