"""The recipe of a model that rillet quantizes."""

from __future__ import annotations

import hashlib
import math
import numbers
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rillet.driver.recipes.recipe import Recipe, Signature, decluttered, digest_of
from rillet.formats.common.reader import Place
from rillet.graph import Array, Error, Graph, InputError
from rillet.runtime.feeds import conform

if TYPE_CHECKING:
    from rillet.transforms.quantize.calibration import Calibration, Report

_ACTIVATIONS = "auto", "static", "dynamic", "float"
_BLOCK_SIZES = 16, 32, 64, 128, 256


class Quantized(Recipe):
    """Calibration holds for one graph, so the model is never read again for other shapes."""

    def __init__(
        self,
        base: Recipe,
        samples: Iterable[Mapping[str, Any]],
        activations: str,
        tolerance: float | None,
        weights: str,
        block_size: int,
    ):
        if not isinstance(activations, str) or activations not in _ACTIVATIONS:
            raise Error(f'activations must be "auto", "static", "dynamic" or "float", not {activations!r}.')
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < math.inf):
            raise Error(f"tolerance must be a relative error, such as 0.01, not {tolerance!r}.")
        if not isinstance(weights, str) or weights not in ("int8", "int4"):
            raise Error(f'weights must be "int8" or "int4", not {weights!r}.')
        if block_size not in _BLOCK_SIZES:
            raise Error(f"block_size must be 16, 32, 64, 128 or 256, not {block_size!r}.")
        if weights == "int4" and activations == "static":
            raise Error('int4 weights take no static activations. Use activations="dynamic" or "float".')
        if base.signature.pulsing:
            raise Error("cannot quantize a pulsed model. Quantize the whole-clip model, and pulse the result.")
        self._base, self._options = base, (activations, None if tolerance is None else float(tolerance))
        self._block_size = int(block_size) if weights == "int4" else 0
        self._samples = _checked_samples(samples, base)
        contents = [[(x.shape, hashlib.sha256(x.tobytes()).hexdigest()) for x in sample] for sample in self._samples]
        options = (*self._options, self._block_size) if self._block_size else self._options  # snapshots hold its digest
        self._inherit(base)
        self._set_key(base.key, "quantize", contents, options)
        self.fingerprint = digest_of(base.fingerprint, "quantize", contents, options)

    def places(self) -> Mapping[str, Place]:
        return self._base.places()

    def _derive_signature(self) -> Signature:
        return Signature.of(self.graph, self._base.inputs, ())

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the result and no samples, since another processor might calibrate to other integers."""
        return {
            name: getattr(self, name) for name in ("key", "fingerprint", "signature", "metadata", "graph", "report")
        }

    @cached_property
    def _calibration(self) -> Calibration:
        from rillet.transforms.quantize.calibration import Calibration  # a warm start does without it

        graph = self._base.require_graph(Error, "quantize")
        if graph.states:
            raise Error(
                f'cannot quantize a model with state, such as "{graph.states[0].name}". Quantize the one whose '
                "caches are inputs, on samples that hold real caches, and call feedback on the result."
            )
        return Calibration(graph, self._samples, *self._options, self._block_size, spares_spectra=not self.is_verbatim)

    @cached_property
    def graph(self) -> Graph:
        return decluttered(self._calibration.graph)

    @cached_property
    def report(self) -> Report:
        return self._calibration.report()

    def forget_graphs(self) -> None:
        """Keep them, since after pickling the graph is all that there is."""


def _checked_samples(samples: Iterable[Mapping[str, Any]], base: Recipe) -> list[list[Array]]:
    """Copies, since an iterator may fill one array again and again."""
    if isinstance(samples, Mapping | str) or not isinstance(samples, Iterable):
        raise InputError(f"samples must be a list of feeds, as in [{{...}}, {{...}}], not a {type(samples).__name__}.")
    checked = []
    for number, feeds in enumerate(samples):
        try:
            checked.append([x.copy() for x in conform(feeds, base.inputs)])
        except InputError as error:
            raise InputError(f"cannot calibrate on sample {number}: {error}") from None
    if not any(x.size for sample in checked for x in sample):
        raise InputError("cannot quantize without data. Give samples: a list of feeds like those of real use.")
    return checked
