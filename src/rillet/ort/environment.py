"""onnxruntime's functions, and the classes that only they take."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from rillet.ort.options import SessionOptions
from rillet.runtime import entropy
from rillet.runtime.threads import usable_cores

VERSION = "1.32.0"
"""Of onnxruntime, whose interface this is."""
CPU = "CPUExecutionProvider"

_global_threads = 0


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtArenaCfg:
    """It tunes onnxruntime's allocator, and so has no effect."""

    def __init__(self, *settings: Any) -> None: ...


class OrtMemoryInfo:
    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType, /) -> None:
        self.name, self.allocator_type, self.device_id, self.mem_type = name, allocator_type, device_id, mem_type


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    from importlib.metadata import version  # for start-up time

    return f"rillet {version('rillet')}, with the interface of onnxruntime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_seed(seed: int, /) -> None:
    """Random operators then repeat from process to process, though not with onnxruntime's numbers."""
    entropy.repeat_from(int(seed))


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """For sessions whose `use_per_session_threads` is off."""
    global _global_threads
    _global_threads = intra_op_num_threads


def _without_effect(*arguments: Any, **keywords: Any) -> None:
    """rillet has no logger, telemetry, shared allocator or GPU library to set up."""


set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = _without_effect
enable_telemetry_events = disable_telemetry_events = preload_dlls = _without_effect
create_and_register_allocator = create_and_register_allocator_v2 = _without_effect


def threads_for(options: SessionOptions) -> int:
    wanted = options.intra_op_num_threads if options.use_per_session_threads else _global_threads
    return int(wanted) if wanted > 0 else usable_cores()


def check_providers(providers: Any, provider_options: Any) -> None:
    """As in onnxruntime, one that is not available gets a warning, and its work goes to the CPU."""
    if providers is None:
        return
    if not isinstance(providers, Sequence) or not isinstance(provider_options, Sequence | None):
        raise ValueError("'providers' and 'provider_options' must be sequences.")
    if provider_options is not None and len(providers) != len(provider_options):
        raise ValueError("'providers' and 'provider_options' must be equally long.")
    for provider in [providers] if isinstance(providers, str) else providers:
        match provider:
            case str(name) | (str(name), dict()):
                if name != CPU:
                    warnings.warn(
                        f"Specified provider '{name}' is not available: rillet runs on the CPU.", stacklevel=3
                    )
            case _:
                raise ValueError(f"a provider is a name, or a name and a dict, not {provider!r}.")
