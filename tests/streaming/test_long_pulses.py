"""Pulses of several cache lines, whose histories keep each channel's samples together."""

import numpy as np
import pytest

import rillet

DILATIONS = 1, 7, 16, 50  # histories of part of a line, of whole lines, and of more than a pulse


@pytest.mark.parametrize(("channels", "pulse"), [(3, 64), (8, 32)])
def test_narrow_dilated_layers_go_on_from_a_snapshot(channels, pulse):
    rng = np.random.default_rng(channels)
    filters = rng.standard_normal((len(DILATIONS), channels, channels, 3), np.float32) / 4
    clip = rng.standard_normal((1, channels, 7 * pulse), np.float32)

    def layers(x):
        for weights, dilation in zip(filters, DILATIONS, strict=True):
            x = x + np.maximum(rillet.conv(x, weights, padding=[(2 * dilation, 0)], dilation=dilation), 0)
        return {"y": x}

    wanted = clip[0].astype(float)
    for weights, dilation in zip(filters, DILATIONS, strict=True):
        padded = np.pad(wanted, [(0, 0), (2 * dilation, 0)])
        wanted += np.maximum(sum(weights[..., i] @ padded[:, i * dilation :][:, : 7 * pulse] for i in range(3)), 0)

    program = rillet.trace(layers, {"x": f"1,{channels},T"}).pulse("T", pulse).compile()
    first, second, chunks = program.stream(), program.stream(), np.split(clip, 7, -1)
    results = [first.step({"x": chunk})["y"] for chunk in chunks[:3]]
    second.restore(first.snapshot())
    results += [second.step({"x": chunk})["y"] for chunk in chunks[3:]]
    np.testing.assert_allclose(np.concatenate(results, -1)[0], wanted, atol=2e-5)
