"""Libraries that call onnxruntime, unchanged, on it and under `rillet.ort.install()`: python -m benchmarks.libraries

Each engine has a process of its own, and the two take turns. Times are of the library's whole call, on one thread.
"""

import argparse
import multiprocessing
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "A compiler turns a trained network into native code.",
    "Rain is expected in the north by Tuesday evening, with strong winds along the coast.",
]
TOLERANCE = 1e-3
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def _options():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return options


def _gathered(folder, repository, files):
    for file in files.split():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if not (folder / file).exists():
            shutil.copy(hf_hub_download(repository, file), folder / file)
    return folder


def _speaker():
    """Without noise, so that both engines say the same."""
    import onnxruntime
    from piper import PiperVoice, SynthesisConfig

    path = hf_hub_download(*VOICE)
    voice = PiperVoice.load(path, hf_hub_download(VOICE[0], f"{VOICE[1]}.json"))
    voice.session = onnxruntime.InferenceSession(path, _options())  # piper has no setting for threads
    config = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(" ".join(SENTENCES), config)]


def _speech(folder):
    """At 16 kHz, with pauses. The first process makes it, and the second reads it."""
    if not (path := folder / "speech.npy").exists():
        said = np.concatenate([np.pad(sentence, 11025) for sentence in _speaker()()])
        np.save(path, np.interp(np.arange(0, said.size, 22050 / 16000), np.arange(said.size), said).astype(np.float32))
    return np.load(path)


def rapidocr(folder):
    import cv2
    from rapidocr import RapidOCR

    page = np.full((400, 1400, 3), 255, np.uint8)
    for row, sentence in enumerate(SENTENCES):
        cv2.putText(page, sentence, (20, 90 + 110 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.9, (0, 0, 0), 2)
    reader = RapidOCR(params={"EngineConfig.onnxruntime.intra_op_num_threads": 1, "Global.log_level": "error"})
    return lambda: [(result := reader(page)).txts, result.boxes, result.scores]


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    files = "onnx/model.onnx config.json tokenizer.json tokenizer_config.json special_tokens_map.json"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, threads=1, specific_model_path=str(_gathered(folder / "minilm", name, files)))
    return lambda: list(model.embed(SENTENCES * 4))


def piper(folder):
    return _speaker()


def silero_vad(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, speech = load_silero_vad(onnx=True), torch.from_numpy(_speech(folder))
    return lambda: [str(get_speech_timestamps(speech, model)), model.audio_forward(speech, 16000).numpy()]


def onnx_asr(folder):
    import onnx_asr

    files = "onnx/encoder_model.onnx onnx/decoder_model_merged.onnx config.json vocab.json added_tokens.json"
    path, speech = _gathered(folder / "whisper", "Xenova/whisper-tiny", files), _speech(folder)
    model = onnx_asr.load_model("whisper", path, sess_options=_options())
    return lambda: [model.recognize(speech)]


def faster_whisper(folder):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    speech, options = _speech(folder), VadOptions(min_silence_duration_ms=300)
    return lambda: [str(get_speech_timestamps(speech, options)), get_vad_model()(speech[: 512 * 300].copy())]


def magika(folder):
    from magika import Magika

    model, files = Magika(), [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("*.*[dl]"))]
    return lambda: [
        x for file in files for result in [model.identify_bytes(file)] for x in (str(result.output.label), result.score)
    ]


LIBRARIES = {f.__name__: f for f in (rapidocr, fastembed, piper, silero_vad, onnx_asr, faster_whisper, magika)}


def _serve(name, folder, on_rillet, pipe):
    if on_rillet:
        import rillet.ort

        rillet.ort.install()
    start = time.perf_counter()
    call = LIBRARIES[name](folder)
    pipe.send((call(), time.perf_counter() - start))
    while pipe.recv():
        start = time.perf_counter()
        call()
        pipe.send(time.perf_counter() - start)


def _difference(got, want):
    """The largest, relative to the largest value. Other text or another shape is infinitely far."""
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or want.dtype.kind == "U":
        return 0.0 if np.array_equal(got, want) else np.inf
    return float(np.abs(got - want).max() / np.abs(want).max())


def compare(name, folder, rounds):
    context, pipes, firsts = multiprocessing.get_context("spawn"), [], []
    for on_rillet in (False, True):
        near, far = context.Pipe()
        context.Process(target=_serve, args=(name, folder, on_rillet, far), daemon=True).start()
        far.close()
        pipes.append(near)
        firsts.append(near.recv())
    times = [[pipe.send(True) or pipe.recv() for pipe in pipes] for _ in range(rounds)]
    for pipe in pipes:
        pipe.send(False)
    (want, their_start), (got, our_start) = firsts
    difference = max(_difference(a, b) for a, b in zip(got, want, strict=True))
    theirs, ours = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
    print(
        f"| {name} | {difference:.1e} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}x "
        f"| {their_start:.1f} | {our_start:.1f} |",
        flush=True,
    )
    return difference <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LIBRARY", help=f"of {', '.join(LIBRARIES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="where to keep the models and the speech between runs")
    arguments = parser.parse_args()
    print("| library | difference | onnxruntime, ms | rillet, ms | ratio | first result, s | on rillet, s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.folder or Path(scratch)).mkdir(exist_ok=True)
        wrong = [name for name in arguments.names or LIBRARIES if not compare(name, folder, arguments.rounds)]
    if wrong:
        raise SystemExit(f"the results differ: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
