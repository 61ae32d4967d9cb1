"""Quantize a sentence encoder and a noise suppressor, and compare each with its float32 self.

It needs the package `tokenizers<1` and the `espeak-ng` program. The sentences are those of Python's own help topics.
"""

import argparse
import io
import re
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import soundfile
from tokenizers import Tokenizer

import rillet
from benchmarks import report
from benchmarks.cases import Tensors
from benchmarks.rounds import interleaved
from benchmarks.streaming import stepper
from rillet.formats.common.locations import resolve
from rillet.graph import Array

MINILM = "hf://Xenova/all-MiniLM-L6-v2"
CALIBRATED, JUDGED, SPOKEN, TOKENS = 8, 200, 12, 128
RATE, FRAME = 16_000, 320


def sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,240}\.", text)))
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


def encoder_row(texts: Sequence[str], activations: str) -> list[str]:
    tokenizer = Tokenizer.from_file(str(resolve(f"{MINILM}/tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(TOKENS)

    def feeds(text: str) -> Tensors:
        ids = np.array([tokenizer.encode(text).ids])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    def embeddings(program: rillet.Program) -> Array:
        means = [program.run(feeds(text))["last_hidden_state"][0].mean(0) for text in texts[CALIBRATED:][:JUDGED]]
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    model = rillet.load(f"{MINILM}/onnx/model.onnx")
    programs = model.compile(), model.quantize(map(feeds, texts[:CALIBRATED]), activations=activations).compile()
    cosines = np.multiply(*map(embeddings, programs)).sum(1)
    times = _times(*(partial(program.run, feeds(" ".join(texts))) for program in programs))
    return [f"minilm, {TOKENS} tokens", activations, *times, f"cosine {cosines.mean():.4f}, least {cosines.min():.4f}"]


def noisy_speech(text: str, seed: int) -> Tensors:
    """The log power spectrum of a spoken sentence, in pink noise that is 0 to 20 dB quieter."""
    wave = subprocess.run(["espeak-ng", "--stdout", "--stdin"], input=text.encode(), capture_output=True, check=True)
    speech, rate = soundfile.read(io.BytesIO(wave.stdout))
    random, length = np.random.default_rng(seed), len(speech) * RATE // rate
    speech = np.fft.irfft(np.fft.rfft(speech), length)
    white = np.fft.rfft(random.standard_normal(length))
    noise = np.fft.irfft(white / np.sqrt(np.arange(len(white)) + 50), length)
    clip = 0.03 * (speech / speech.std() + noise / noise.std() * 10 ** -random.uniform(0, 1))
    frames = np.lib.stride_tricks.sliding_window_view(clip, FRAME)[:: FRAME // 2] * np.sqrt(np.hanning(FRAME))
    return {"input": np.log10(np.maximum(np.abs(np.fft.rfft(frames)) ** 2, 1e-12))[None].astype(np.float32)}


def suppressor_row(path: Path, texts: Sequence[str], activations: str) -> list[str]:
    clips = [noisy_speech(text, seed) for seed, text in enumerate(texts[: CALIBRATED + SPOKEN])]
    model = rillet.load(path, inputs={"input": "1,T,161"})
    models = model, model.quantize(clips[:CALIBRATED], activations=activations)
    programs = [each.pulse("T").compile() for each in models]
    gains = (np.hstack([p.stream().push(clip)["output"] for clip in clips[CALIBRATED:]]) for p in programs)
    errors = np.abs(np.subtract(*gains))
    times = _times(*(stepper(p.stream(), {"input": clips[0]["input"][:, :1]}) for p in programs))
    return ["nsnet2, one pulse", activations, *times, f"gains within {errors.mean():.4f} on average"]


def _times(exact: partial[Tensors], quantized: partial[Tensors]) -> list[str]:
    before, after = interleaved({"float32": exact, "int8": quantized}).values()
    return [f"{before * 1e6:,.0f}", f"{after * 1e6:,.0f}", f"{before / after:.2f}x"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nsnet2", type=Path, metavar="NSNET2.onnx", help="the DNS Challenge's 20 ms baseline")
    parser.add_argument("--activations", default="auto", choices=["auto", "static", "dynamic", "float"])
    options, texts = parser.parse_args(arguments), sentences()
    rows = [encoder_row(texts, options.activations), suppressor_row(options.nsnet2, texts, options.activations)]
    report.print_table(("model", "activations", "float32", "int8", "speed-up", "accuracy"), rows)
    report.print_conditions("Microseconds, the median of interleaved rounds.", 1)


if __name__ == "__main__":
    main()
