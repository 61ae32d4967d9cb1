"""What depends on the processor. `.ci/hosts` also runs these under QEMU, as an Arm core with dot products."""

import os
import platform

import numpy as np
import pytest

import rillet
from rillet.codegen.llvm.objects import compile_assembly
from rillet.codegen.options import Options
from rillet.driver.pipeline import generate
from rillet.target.cores import arm_core
from rillet.target.host import host_target
from rillet.target.systems import TARGETS

RNG = np.random.default_rng(0)
WEIGHTS, FEEDS = RNG.standard_normal((64, 32), np.float32), {"x": RNG.standard_normal((8, 64), np.float32)}


@pytest.fixture(scope="module")
def quantized():
    return rillet.trace(lambda x: {"y": x @ WEIGHTS}, {"x": "8,64,f32"}).quantize([FEEDS])


def assembly(model, target):
    return compile_assembly(generate(model.recipe.core_graph, Options(target)).module)


@pytest.mark.skipif(platform.machine() != "aarch64" or "QEMU_CPU" not in os.environ, reason="needs a known Arm core")
def test_an_arm_host_uses_sdot_just_if_it_has_it(quantized):
    assert ("sdot" in assembly(quantized, host_target())) == (os.environ["QEMU_CPU"] != "cortex-a53")
    np.testing.assert_allclose(quantized.compile().run(FEEDS)["y"], quantized.recipe.evaluate(FEEDS)["y"], atol=1e-4)


def test_a_cores_name_tunes_the_code_but_brings_no_extension(quantized):
    plain = TARGETS["aarch64-linux-gnu"]
    small, large, unknown = (arm_core(plain, n, has_dots=False) for n in ("cortex-a53", "neoverse-v2", "generic"))
    assert small.costs.operations_per_cycle < unknown.costs.operations_per_cycle < large.costs.operations_per_cycle
    assert (unknown.caches, unknown.costs) == (plain.caches, plain.costs)
    code = assembly(quantized, large)
    assert code != assembly(quantized, unknown)
    assert "sdot" not in code
    assert "ptrue" not in code
