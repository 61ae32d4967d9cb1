"""A stream's state as plain arrays, which `np.savez` can store."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from zipfile import BadZipFile

import numpy as np

from rillet.graph import Array, StreamError

FORMAT = 1


@dataclass(frozen=True)
class Snapshot:
    fingerprint: str
    has_ended: bool
    states: dict[str, Array]
    """Empty if the stream has yet to learn its shapes."""
    pending: dict[str, Array]
    """The frames that do not fill a pulse, and the last value of each input that is not streamed."""
    queued: dict[str, Array] = field(default_factory=dict)
    """The frames that `process` has yet to give."""

    @property
    def _counts(self) -> list[int]:
        return [len(self.states), len(self.pending), *([len(self.queued)] if self.queued else [])]

    def as_arrays(self) -> dict[str, Array]:
        header: dict[str, Array] = {
            "format": np.array(FORMAT, np.int64),
            "fingerprint": np.frombuffer(bytes.fromhex(self.fingerprint), np.uint8).copy(),
            "ended": np.array(self.has_ended),
            "counts": np.array(self._counts, np.int64),
        }
        groups = {"state": self.states, "pending": self.pending, "queued": self.queued}
        return header | {f"{kind}.{name}": x.copy() for kind, group in groups.items() for name, x in group.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Snapshot:
        def group(prefix: str) -> dict[str, Array]:
            return {key.removeprefix(prefix): np.array(arrays[key]) for key in arrays if key.startswith(prefix)}

        try:
            if (version := int(arrays["format"])) != FORMAT:
                raise StreamError(f"this snapshot has format {version}, and rillet reads {FORMAT}. Upgrade rillet.")
            fingerprint = np.asarray(arrays["fingerprint"], np.uint8).tobytes().hex()
            found = cls(fingerprint, bool(arrays["ended"]), group("state."), group("pending."), group("queued."))
            if list(arrays["counts"]) == found._counts:
                return found
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, EOFError, BadZipFile, zlib.error):
            pass  # `np.load` reads each array only now
        raise StreamError("this is not a whole snapshot. Give restore() what snapshot() returned.")
