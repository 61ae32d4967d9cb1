"""Options of sessions and runs. Those that only tune onnxruntime are kept and have no effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from rillet.graph import Array
from rillet.ort.errors import Fail, Misuse, Refusal
from rillet.ort.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    """The most cores that one run uses. 0 is all that the process may use."""
    use_per_session_threads: bool = True
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False)
    _sizes_by_label: dict[str, int] = field(default_factory=dict, init=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _has_providers: bool = field(default=False, init=False)
    _is_cancelled: bool = field(default=False, init=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key, "SessionOptions")

    def add_free_dimension_override_by_name(self, label: str, size: int, /) -> None:
        self._sizes_by_label[label] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue], /) -> None:
        if len(names) != len(values):
            raise Misuse(f"there are {len(names)} names for {len(values)} initializers.")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(self, *arguments: Any) -> NoReturn:
        raise Refusal("rillet reads external data from files. Load the model by its path, or use add_initializer.")

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise Refusal(
            f'rillet cannot call the operators in "{path}". Write them with rillet.op, and use rillet.load(ops=...).'
        )

    def add_provider(self, name: str, options: dict[str, str], /) -> None:
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        """Every policy ends at the CPU."""

    def set_load_cancellation_flag(self, is_cancelled: bool, /) -> None:
        self._is_cancelled = is_cancelled


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    terminate: bool = False
    """While this is set, runs fail. One that has started stops in its next long loop, or else at its end."""
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def _check(self) -> None:
        if self.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key, "RunOptions")

    def add_active_adapter(self, adapter: object, /) -> NoReturn:
        raise Refusal("rillet reads no adapter files. Feed the adapter's weights by name, as inputs.")


def _entry(entries: dict[str, str], key: str, owner: str) -> str:
    if key not in entries:
        raise Misuse(f"{owner} does not have configuration with key: {key}")
    return entries[key]
