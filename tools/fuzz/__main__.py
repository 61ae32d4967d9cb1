"""Fuzzes one of rillet's readers: `python -m tools.fuzz TARGET FOLDER [libFuzzer's flags]`. It needs atheris.

FOLDER keeps the corpus, and an input with its traceback for each place that raised anything but a `rillet.Error`.
Name one such input after FOLDER to run it alone.
"""

import argparse
import gc
import importlib
import os
import pkgutil
import resource
import sys
import types
from pathlib import Path

import atheris

from tools.fuzz.findings import Findings

TARGETS = {
    "facts": ("sizes", "FACTS", ["rillet.graph"]),
    "dims": ("sizes", "DIMS", ["rillet.graph"]),
    "variables": ("variables", "INDEX", ["rillet.formats.tensorflow.checkpoint"]),
    "onnx": ("models", "ONNX", ["rillet.formats.onnx", "rillet.formats.common"]),
    "tensorflow": ("models", "TENSORFLOW", ["rillet.formats.tensorflow", "rillet.formats.common"]),
    "tflite": ("models", "TFLITE", ["rillet.formats.tflite", "rillet.formats.common"]),
}
"""Each one's module, its name there, and the code whose coverage steers it."""

MEMORY = 4 << 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    chosen, flags = parser.parse_known_args()
    module, name, steering = TARGETS[chosen.target]
    os.environ["RILLET_CACHE"] = "off"
    target = getattr(importlib.import_module(f"tools.fuzz.{module}"), name)
    folder = chosen.folder.resolve() / chosen.target
    corpus = folder / "corpus"
    if not corpus.is_dir():
        corpus.mkdir(parents=True)
        target.sow(corpus)
    for package in steering:
        instrument(package)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    options = [f"-artifact_prefix={folder}/", "-print_final_stats=1", "-rss_limit_mb=0", "-max_total_time=600"]
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
    mutator = {"custom_mutator": target.mutate} if target.mutate else {}
    atheris.Setup([sys.argv[0], *options, *flags, *inputs], Findings(folder).watching(target.run), **mutator)
    atheris.Fuzz()


def instrument(package):
    """Afterwards, since atheris's import hook would take the whole of rillet, and minutes to start."""
    root = importlib.import_module(package)
    for found in pkgutil.walk_packages(getattr(root, "__path__", []), f"{package}."):
        importlib.import_module(found.name)
    place = root.__file__.removesuffix("__init__.py")
    for function in [x for x in gc.get_objects() if type(x) is types.FunctionType]:
        if function.__code__.co_filename.startswith(place) and "<locals>" not in function.__qualname__:
            atheris.instrument_func(function)


main()
