"""Puts `rillet.ort` in onnxruntime's place."""

import sys
import warnings
from pathlib import Path

from rillet.ort import capi, transformers

_NAME = "onnxruntime"
_SITE = str(Path(__file__).with_name("site"))
"""A module and package metadata under onnxruntime's name. On `sys.path`, they answer `importlib.metadata`, and reach
the workers that `multiprocessing` starts afresh."""


def install() -> None:
    """From now on `import onnxruntime` gives this package, whether or not the real one is installed."""
    package = sys.modules["rillet.ort"]
    if (earlier := sys.modules.get(_NAME)) is not package and hasattr(earlier, "InferenceSession"):
        message = "onnxruntime is imported already, and whatever imported it keeps it. Call rillet.ort.install() first."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    for name in [name for name in sys.modules if name.startswith(f"{_NAME}.")]:
        del sys.modules[name]
    sys.modules[_NAME] = package
    for name, module in {"capi": capi, "transformers": transformers}.items():
        names = [f"{_NAME}.{name}", *(f"{_NAME}.{name}.{inner}" for inner in module.SUBMODULES)]
        sys.modules.update(dict.fromkeys(names, module))
    if _SITE not in sys.path:
        sys.path.insert(1, _SITE)  # scripts take the first entry for their own folder
