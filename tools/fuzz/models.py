"""The importers, on mutations of the models that the tests make. What loads is compiled and run."""

import math
import os
import random
import subprocess
import sys
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ModelProto
from tensorboard.compat.proto.graph_pb2 import GraphDef

import rillet
from rillet.graph import dims
from rillet.tracing.digests import Digest
from tools.fuzz import mutations
from tools.fuzz.findings import Target

ROOT = Path(__file__).parents[2]
MOST_FED = 1 << 20

_compiled = set()


def load_and_run(data):
    model, chance = rillet.load(data), random.Random(zlib.crc32(data))
    repr(model)
    meaning = Digest(model.recipe.core_graph).fingerprint if model.recipe.core_graph else data
    if meaning in _compiled:  # many changes make no difference, and compiling is most of the time
        return
    _compiled.add(meaning)
    program = model.compile()
    for is_wild in (False, True):
        sizes = defaultdict(lambda is_wild=is_wild: chance.choice([0, 1, 2, 7]) if is_wild else 4)
        shapes = {name: _shape(fact, sizes) for name, fact in model.inputs.items()}
        if all(math.prod(max(size, 1) for size in shape) <= MOST_FED for shape in shapes.values()):
            program.run({n: _feed(shape, model.inputs[n].dtype, chance, is_wild) for n, shape in shapes.items()})


def _shape(fact, sizes):
    shape = (2, 3) if fact.shape is None else fact.shape
    return [max(0, dims.value_of(dim, {name: sizes[name] for name in sorted(dims.symbols_of(dim))})) for dim in shape]


def _feed(shape, dtype, chance, is_wild):
    dtype = np.dtype(np.float32) if dtype is None else dtype
    values = [0, 1, 2] if not is_wild else mutations.INTEGERS if dtype.kind in "iub" else mutations.FLOATS
    with np.errstate(all="ignore"):
        return np.resize(np.array(chance.choices(values, k=16)).astype(dtype), shape[:64])


def sow(tests, folder):
    command = [sys.executable, "-m", "pytest", "-p", "tools.fuzz.seeds", "-q", "-k", "not standard_suite", tests]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"FUZZ_SEEDS": str(folder)}, check=False)


ONNX = Target(load_and_run, partial(sow, "tests/onnx_import"), mutations.of_messages(ModelProto))
TENSORFLOW = Target(load_and_run, partial(sow, "tests/tensorflow"), mutations.of_messages(GraphDef))
TFLITE = Target(load_and_run, partial(sow, "tests/tflite"), mutations.of_words)
