"""Record small TFLite files with the answers of LiteRT's reference kernels, for the tests to replay without either.

With ai-edge-litert, tensorflow-cpu and tf-keras installed, run: python -m tools.record_tflite [GROUP...]
"""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

FOLDER = Path(__file__).parents[2] / "tests" / "tflite" / "recorded"


def answers(name, content, runs):
    """Successive calls of one interpreter, so variables carry over. Each run is a list of inputs, in order."""
    # The reference kernel for local response leaves the last channel out of its window. The usual one does not.
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if name == "images" else OpResolverType.BUILTIN_REF
    kernels = OpResolverType.AUTO if name.startswith("mediapipe") else kernels  # only its delegate has those
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    inputs = interpreter.get_input_details()
    for run, arrays in enumerate(runs):
        for details, x in zip(inputs, arrays, strict=True):
            interpreter.resize_tensor_input(details["index"], x.shape)
        interpreter.allocate_tensors()
        for details, x in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(details["index"], x)
            yield f"{run}|{details['name']}", x
        interpreter.invoke()
        for details in interpreter.get_output_details():
            yield f"{run}|{details['name']}", interpreter.get_tensor(details["index"])


def record(group, cases):
    recorded = {}
    for name, content, runs in cases:
        print(name, flush=True)
        recorded |= {name: np.frombuffer(content, np.uint8)} | {
            f"{name}|{key}": x for key, x in answers(name, content, runs)
        }
    np.savez_compressed(FOLDER / f"{group}.npz", **recorded)


if __name__ == "__main__":
    for group in sys.argv[1:] or ("built", "custom", "functions", "networks"):
        record(group, import_module(f"tools.record_tflite.{group}").cases())
