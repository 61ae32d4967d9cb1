"""`InferenceSession`, and what it tells of its model."""

from __future__ import annotations

import copy
import json
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rillet.formats.onnx.header import Port
from rillet.graph import Error, InputError
from rillet.ort.binding import IOBinding
from rillet.ort.engine import Engine, Runner
from rillet.ort.environment import CPU, check_providers
from rillet.ort.errors import Fail, InvalidArgument, ModelLoadCanceled, Refusal, RunFailure
from rillet.ort.feeds import FeedChecker
from rillet.ort.options import RunOptions, SessionOptions
from rillet.ort.values import OrtValue
from rillet.support.interrupts import watched

_NO_VERSION = (1 << 63) - 1


@dataclass(frozen=True, eq=False)
class NodeArg:
    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since programs fill in its symbols."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class InferenceSession:
    """It compiles as it is made. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a rillet.ort.SessionOptions, not {type(sess_options)}.")
        check_providers(providers, provider_options)
        source = os.fspath(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        """onnxruntime's name for it, which some libraries read."""
        self._options = copy.copy(sess_options) if sess_options else SessionOptions()
        if self._options._is_cancelled:
            raise ModelLoadCanceled("loading was cancelled by set_load_cancellation_flag.")
        self._started, self._events = time.time_ns(), list[dict[str, Any]]()
        self._is_profiling = self._options.enable_profiling
        self._engine = Engine(source, self._options)
        header = self._engine.header
        self._checker, self._outputs = FeedChecker(header.inputs, header.defaults), [x.name for x in header.outputs]
        self._latest: tuple[list[Any], Runner] | None = None
        """The names, dtypes and shapes of the last feeds that needed no conversion, and what ran them."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or else all, as new arrays."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, as in [{output_names!r}].")
        if run_options is not None:
            run_options._check()
            outputs = watched(lambda: self.run(output_names, input_feed), run_options._check)
            run_options._check()
            return outputs
        try:
            specs = [(name, type(x), x.dtype, x.shape) for name, x in input_feed.items()]
        except AttributeError:
            specs = None
        if (latest := self._latest) and specs == latest[0]:
            runner = latest[1]
        else:
            feeds = self._checker.checked(input_feed)
            runner = self._engine.runner_for(feeds)
            if specs is not None and len(specs) == len(feeds):
                self._latest = specs, runner
            input_feed = feeds
        if output_names and len(output_names) < len(self._outputs):
            runner = self._engine.narrowed(runner, tuple(output_names))
        try:
            results = self._timed(runner, input_feed) if self._is_profiling else runner(input_feed)
        except Fail:
            raise
        except Error as error:
            raise (RunFailure if isinstance(error, InputError) else Refusal)(str(error)) from None
        try:
            return [results[name] for name in output_names or self._outputs]
        except KeyError as error:
            raise InvalidArgument(f"Invalid output name:{error.args[0]}. The outputs are {self._outputs}.") from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, where `error` is empty if the run succeeded."""
        feeds = self._checker.checked(input_feed)

        def work() -> None:
            try:
                results, complaint = self.run(output_names, feeds, run_options), ""
            except Error as error:
                results, complaint = [], str(error)
            callback(results, user_data, complaint)

        threading.Thread(target=work, name="rillet run").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise ValueError("IOBinding must be used with the session that created it.")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return _args(self._engine.header.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _args(self._engine.header.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _args(self._engine.header.defaults)

    def get_modelmeta(self) -> ModelMetadata:
        header = self._engine.header
        texts = header.description, header.domain, header.graph_description, header.graph_name, header.producer_name
        return ModelMetadata(dict(header.properties), *texts, _NO_VERSION if header.version is None else header.version)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def get_profiling_start_time_ns(self) -> int:
        return self._started if self._options.enable_profiling else 0

    def end_profiling(self) -> str:
        """Write a trace with an event for each run, and give its path. `rillet bench --profile` times the kernels."""
        if not self._is_profiling:
            return ""
        self._is_profiling = False
        moment = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self._started / 1e9))
        path = f"{self._options.profile_file_prefix}_{moment}_{self._started // 10**6 % 1000:03}.json"
        Path(path).write_text(json.dumps(self._events), encoding="utf-8")
        return path

    def _timed(self, runner: Runner, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        start = time.time_ns()
        results = runner(feeds)
        times = {"ts": (start - self._started) // 1000, "dur": (time.time_ns() - start) // 1000}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **times, **place})
        return results


def _args(ports: Sequence[Port]) -> list[NodeArg]:
    return [NodeArg(port.name, port.type, port.shape) for port in ports]
