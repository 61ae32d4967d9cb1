"""Puts `rillet.ort` in onnxruntime's place."""

import sys
import warnings
from pathlib import Path

from rillet.ort import capi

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
    inner = [f"{_NAME}.capi", *(f"{_NAME}.capi.{name}" for name in capi.SUBMODULES)]
    sys.modules.update({_NAME: package, **dict.fromkeys(inner, capi)})
    if _SITE not in sys.path:
        sys.path.insert(1, _SITE)  # scripts take the first entry for their own folder
