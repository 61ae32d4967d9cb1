"""Settings for the whole suite: the same examples on every run, and nothing left on the machine or sent from it."""

import os
import sys
import tempfile
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

# An example's time is mostly compiling, which says nothing about the test.
settings.register_profile(
    "rillet", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("rillet")
# Hypothesis also draws the literals of whatever source has been imported so far, and has no setting against that.
providers.is_local_module_file = lambda path: False


def pytest_configure(config):
    # Not a fixture, so that it also holds for whatever a test module compiles as it is imported.
    cache = tempfile.TemporaryDirectory(prefix="rillet-cache-")
    os.environ["RILLET_CACHE"] = cache.name
    config.add_cleanup(cache.cleanup)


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
