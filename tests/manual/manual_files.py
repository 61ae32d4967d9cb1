"""Tiny models and inputs, under the names that the manual uses."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import soundfile

import rillet
from tests.tensorflow.graph_builder import Builder, normal

OPSETS = '<ir_version: 10, opset_import: ["" : 18, "acme" : 1]>'
MODELS = {
    "enc.onnx": """(float[1, T, 80] feat) => (float[1, T, 4] probs) <float[8, 80, 3] taps, float[8, 4] classes> {
        channels = Transpose<perm = [0, 2, 1]>(feat)
        filtered = Conv<pads = [1, 1]>(channels, taps)
        hidden = Transpose<perm = [0, 2, 1]>(filtered)
        logits = MatMul(hidden, classes)
        probs = Softmax(logits)
    }""",
    "net.onnx": "(float[1, 80] x) => (float[1, 10] y) <float[80, 10] w> { y = MatMul(x, w) }",
    "vocoder.onnx": "(float[1, 4, T] x) => (float[1, 4, T] y) <float[4, 1] alpha> { y = acme.Snake(x, alpha) }",
    "denoiser.onnx": """(float[1, 1, T] noisy) => (float[1, 1, T] clean) <float[1, 1, 3] taps> {
        clean = Conv<pads = [2, 0]>(noisy, taps)
    }""",
    "gtcrn.onnx": """(float[1, 257, 1, 2] mix, float[2] conv_cache, float[2] tra_cache, float[2] inter_cache)
        => (float[1, 257, 1, 2] enh, float[2] conv_cache_out, float[2] tra_cache_out, float[2] inter_cache_out) {
        enh = Add(mix, conv_cache)
        conv_cache_out = Neg(tra_cache)
        tra_cache_out = Neg(inter_cache)
        inter_cache_out = Cos(conv_cache)
    }""",
    "llama.onnx": """(int64[1, S] input_ids, int64[1, N] attention_mask, float[1, P, 8] "past_key_values.0")
        => (float[1, S, 8] logits, float[1, N, 8] "present.0") <float[8, 8] embedding> {
        logits = Gather(embedding, input_ids)
        "present.0" = Concat<axis = 1>("past_key_values.0", logits)
    }""",
    "decoder_model_merged.onnx": """(float[1, 8] x, float[P, 8] "past_key_values.0.decoder.key", bool use_cache_branch)
        => (float[?, 8] "present.0.decoder.key") {
        "present.0.decoder.key" = If<
            then_branch = later () => (joined) { joined = Concat<axis = 0>("past_key_values.0.decoder.key", x) },
            else_branch = first () => (alone) { alone = Identity(x) }
        >(use_cache_branch)
    }""",
    "gpt2.onnx": """(int64[B, S] input_ids) => (float[B, S, 8] logits) <float[8, 8] embedding> {
        x = Gather(embedding, input_ids)
        keys = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, keys)
        seen = Trilu<upper = 0>(scores)
        logits = MatMul(seen, x)
    }""",
}
"""What each declares between angle brackets becomes a random weight."""


def write_files(folder):
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f"{OPSETS} main {text}")
        for weight in model.graph.value_info:
            shape = [dim.dim_value for dim in weight.type.tensor_type.shape.dim]
            model.graph.initializer.append(onnx.numpy_helper.from_array(0.1 * normal(*shape), weight.name))
        onnx.save(model, folder / name)
    shutil.copy(folder / "enc.onnx", folder / "model.onnx")
    (folder / "model.pb").write_bytes(_running_sum().SerializeToString())
    (folder / "model.tflite").write_bytes(_tflite_model())

    feat = normal(1, 100, 80)
    np.save(folder / "feat.npy", feat)
    np.save(folder / "hidden.npy", normal(1, 100, 8))
    np.save(folder / "spectra.npy", normal(1, 257, 5, 2))
    (folder / "samples").mkdir()
    for name in ("feeds.npz", "samples/a.npz", "samples/b.npz"):
        np.savez(folder / name, feat=feat)
    np.savez(folder / "expected.npz", **rillet.load(folder / "enc.onnx").recipe.evaluate({"feat": feat}))
    soundfile.write(folder / "noisy.wav", 0.1 * normal(160), 16000)


def _running_sum():
    g = Builder()
    g.Cumsum(g.input("x", (-1, -1, 6)), 1, name="y")
    return g.graph


def _tflite_model():
    with np.load(Path(__file__).parents[1] / "tflite/recorded/built.npz") as recorded:
        return recorded["recurrent"].tobytes()
