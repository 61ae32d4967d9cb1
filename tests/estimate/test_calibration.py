"""Describing the host. How well that predicts real times is for benchmarks/estimates.py to show."""

import numpy as np
import pytest

import rillet
from rillet.cli import main
from rillet.estimate.cpu import calibration
from rillet.estimate.cpu.fitting import fit_capacities, fit_paces
from rillet.estimate.platforms import Platform
from rillet.target.host import host_target


def test_a_staircase_gives_its_caches():
    steps = {48 << 10: 1 / 200, 1 << 20: 1 / 60, 24 << 20: 1 / 20, np.inf: 1 / 8}
    sizes = [round(2 ** (half / 2)) for half in range(26, 55)]
    sweep = {size: next(pace for capacity, pace in steps.items() if size <= capacity) for size in sizes}
    capacities = fit_capacities(sweep)
    np.testing.assert_allclose(np.log2(capacities), np.log2(list(steps)[:3]), atol=0.8)
    np.testing.assert_allclose(fit_paces(sweep, capacities)[0], list(steps.values()), rtol=0.15)


def test_calibrate_writes_a_platform_that_estimates(monkeypatch, tmp_path):
    def steady(call):
        call()
        return calibration._SAMPLE_NANOSECONDS

    monkeypatch.setattr(calibration, "_SECONDS", 0)
    monkeypatch.setattr(calibration, "_nanoseconds", steady)
    with pytest.raises(SystemExit, match="0"):
        main(["calibrate", str(tmp_path / "host.yaml")])
    host = Platform.load(tmp_path / "host.yaml")
    (element,) = host.hardware.processing_elements
    assert (host.hardware.rillet_format, element.config.core.isa) == (1, host_target().name)
    matrix = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    model = rillet.trace(lambda x: {"y": x @ matrix}, {"x": "T,256,f32"})
    none, many = (model.estimate(host, T=rows) for rows in (0, 1024))
    overhead = host.hardware.call_overheads["run"]
    assert none.ticks == pytest.approx(overhead.ticks + 2 * overhead.ticks_per_array, abs=1)
    assert many.compute_ticks >= 1024 * 256 * 256 / element.config.muls_per_tick
