"""Operations that an operator from `ops=` stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rillet.formats.common.supplied import SUPPLIED, Supplied, build_supplied, supplied_for
from rillet.formats.common.tf_dialect.registry import is_implied
from rillet.formats.tflite import custom
from rillet.formats.tflite.contents import Operation
from rillet.formats.tflite.registry import ACTIVATION, IMPORTERS, TFLiteImporter
from rillet.graph import scope
from rillet.ops import Wire


def claimed(operation: Operation, custom_code: str, custom_options: bytes, supplied: Supplied) -> Operation:
    """As it is, unless `supplied` has its name. A Flex operator goes by TensorFlow's."""
    name = custom_code.removeprefix("Flex") or operation.operator
    with scope.origin(operation.name):
        own = supplied_for(name, supplied, is_built_in=operation.operator in IMPORTERS)
    if own is None:
        return operation
    if not custom_code:
        return replace(operation, operator=SUPPLIED, options={**operation.options, SUPPLIED: own})
    options = custom.attributes(custom_code, custom_options)
    return replace(operation, operator=SUPPLIED, options={**options, SUPPLIED: own}, obstacle="")


def importer_of(operation: Operation) -> TFLiteImporter | None:
    return _Supplied(_build) if operation.operator == SUPPLIED else IMPORTERS.find(operation.operator)


class _Supplied(TFLiteImporter):
    def may_ignore(self, attribute: str) -> bool:
        """`_build` hands them all on."""
        return True


def _build(*inputs: Wire | None, operation: Operation) -> Sequence[Wire]:
    """As for any importer, the inputs are reals, and the fused activation and the quantizing follow."""
    options: dict[str, Any] = {name: value for name, value in operation.options.items() if name != ACTIVATION}
    may_ignore = TFLiteImporter(_build).may_ignore
    return build_supplied(inputs, options, lambda name: may_ignore(name) or is_implied(name, options[name]))
