"""`onnxruntime.capi` and the modules in it, from which programs import the exceptions. One module stands for all."""

import sys

from rillet.ort.binding import *  # noqa: F403
from rillet.ort.environment import *  # noqa: F403
from rillet.ort.errors import *  # noqa: F403
from rillet.ort.options import *  # noqa: F403
from rillet.ort.session import *  # noqa: F403
from rillet.ort.values import *  # noqa: F403

SUBMODULES = "onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection"

onnxruntime_pybind11_state = _pybind_state = onnxruntime_inference_collection = sys.modules[__name__]
