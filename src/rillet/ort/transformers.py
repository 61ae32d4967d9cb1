"""`onnxruntime.transformers.io_binding_helper.TypeHelper`, as far as Optimum needs it to run a model."""

import sys
from typing import Any

from rillet.formats.onnx.header import element_name
from rillet.ort.values import dtype_of

SUBMODULES = ("io_binding_helper",)

io_binding_helper = sys.modules[__name__]


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        from rillet.formats.onnx.messages import TensorProto  # for start-up time

        for code in TensorProto.DataType.values():
            if ort_type == f"tensor({element_name(code)})":
                return int(code)
        raise ValueError(f"{ort_type} is not the type of a tensor.")

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch  # an extra

        return getattr(torch, dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)).name)
