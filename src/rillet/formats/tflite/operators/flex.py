"""TensorFlow's own operators, which the converter keeps in a file as Flex operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rillet.formats.common.tf_dialect.values import Value
from rillet.formats.tflite.custom import FLEX
from rillet.formats.tflite.registry import Takes, as_tensorflow, importer


@importer(FLEX, takes=Takes.STEPS)
def flex(*inputs: Value, operator: str, attributes: Mapping[str, Any]) -> Sequence[Value]:
    return as_tensorflow(operator, *inputs, **attributes)
