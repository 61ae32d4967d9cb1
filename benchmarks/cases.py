"""A case is a folder with a model, `case.json`, and feeds with their known answers in `io_0.npz`."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import rillet
from rillet.formats.common.locations import resolve
from rillet.formats.detection import format_of
from rillet.graph import Array

Tensors: TypeAlias = Mapping[str, Array]

_TOLERANCE = 2e-4
_LEAST_SCALE = 1e-2
"""An output that is all but zero is judged as if it reached this."""


@dataclass(frozen=True)
class Case:
    folder: Path
    spec: dict[str, Any]

    @property
    def group(self) -> str:
        return self.folder.parent.name

    @property
    def name(self) -> str:
        return f"{self.group}/{self.folder.name}"

    @cached_property
    def model_path(self) -> Path:
        model = self.spec["model"]
        return resolve(model) if model.startswith("hf://") else self.folder / model

    @cached_property
    def format(self) -> str:
        """The name of its `Format`."""
        return format_of(resolve(self.model_path).read_bytes()).name

    @property
    def sample_path(self) -> Path:
        return self.folder / "io_0.npz"

    @cached_property
    def feeds(self) -> Tensors:
        return self._sample("in:")

    @cached_property
    def expected(self) -> Tensors:
        return self._sample("out:")

    def load(self) -> rillet.Model:
        return rillet.load(self.model_path, inputs=self.spec.get("inputs"), outputs=self.spec.get("outputs"))

    def mismatch(self, outputs: Tensors, expected: Tensors | None = None) -> str | None:
        """How `outputs` miss the known answers, or `expected`, by this case's limits. None if they do not."""
        for name, want in (self.expected if expected is None else expected).items():
            if name not in outputs:
                return f'"{name}" is missing'
            got = np.asarray(outputs[name])
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f'"{name}" is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}'
            a, b = got.astype(np.float64), want.astype(np.float64)
            close = np.isclose(a, b, rtol=0, atol=self._limit(want), equal_nan=True)
            if not close.all():
                return f'"{name}" is off by up to {np.abs(a[~close] - b[~close]).max():.2g}'
            if "rms" in self.spec and not np.linalg.norm(a - b) <= self.spec["rms"] * np.linalg.norm(b):
                return f'"{name}" has a relative RMS error over {self.spec["rms"]}'
        return None

    def _limit(self, want: Array) -> Array | float:
        if want.dtype.kind != "f":
            return self.spec.get("steps", 0)
        magnitudes = np.where(np.isfinite(want), np.abs(want), 0)
        if "relative" in self.spec:
            return self.spec["relative"] * magnitudes
        return self.spec.get("tolerance", _TOLERANCE) * magnitudes.max(initial=_LEAST_SCALE)

    def _sample(self, prefix: str) -> Tensors:
        with np.load(self.sample_path) as sample:
            return {key.removeprefix(prefix): sample[key] for key in sample if key.startswith(prefix)}


def find_cases(folders: Iterable[Path]) -> list[Case]:
    """Every case in or under the folders, each once."""
    paths: list[Path] = []
    for folder in folders:
        paths += sorted(folder.resolve().rglob("case.json")) or sys.exit(f'there is no case.json under "{folder}".')
    return [Case(path.parent, json.loads(path.read_bytes())) for path in dict.fromkeys(paths)]
