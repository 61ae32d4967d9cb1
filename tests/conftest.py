"""Settings for the whole suite: the same examples on every run, and nothing left on the machine or sent from it."""

import gc
import hashlib
import os
import sys
import tempfile
import zlib

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # so that NumPy rounds alike on any number of cores, and no thread spins

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from rillet.driver import cache, kernels

# An example's time is mostly compiling, which says nothing about the test.
settings.register_profile(
    "rillet", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("rillet")
# Hypothesis also draws the literals of whatever source has been imported so far, and has no setting against that.
providers.is_local_module_file = lambda path: False


def pytest_configure(config):
    # Not a fixture, so that it also holds for whatever a test module compiles as it is imported.
    folder = tempfile.TemporaryDirectory(prefix="rillet-cache-")
    os.environ["RILLET_CACHE"] = folder.name
    config.add_cleanup(folder.cleanup)
    spare_repeated_work(is_allowed=lambda: os.environ.get("RILLET_CACHE") == folder.name)


def spare_repeated_work(is_allowed):
    """LLVM sees equal modules once, and no store looks for edits to the source. Tests with their own cache do both."""
    compile_objects, sources_are_as_imported, made = kernels.compile_objects, cache.sources_are_as_imported, {}

    def compile_once(modules, threads, meanwhile):
        key = tuple((module.target, hashlib.sha256(str(module).encode()).digest()) for module in modules)
        if key in made and is_allowed():
            meanwhile()
        else:
            made[key] = compile_objects(modules, threads, meanwhile)
        return list(made[key])

    kernels.compile_objects = compile_once
    cache.sources_are_as_imported = lambda: is_allowed() or sources_are_as_imported()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through every library and test


def reseed(module, name):
    """What a test or a fixture draws from its module's generators must not depend on which tests ran before it."""
    for value in vars(module).values():
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = np.random.default_rng(zlib.crc32(name.encode())).bit_generator.state


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    reseed(sys.modules[fixturedef.func.__module__], fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    reseed(item.module, item.name)
