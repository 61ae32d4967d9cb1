"""Time decoders against onnxruntime, and see what a long cache costs."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import rillet
from benchmarks import report
from benchmarks.peers import onnxruntime_session
from benchmarks.rounds import interleaved

Run = Callable[[dict[str, Any]], dict[str, Any]]
Rows = list[list[str]]

WHISPER = "Xenova/whisper-tiny"
START, END = [50258, 50259, 50359, 50363], 50257  # English, transcribe, no timestamps
PAIRS = {"present.*": "past_key_values.*"}
_TOKENS = 16  # in one timed turn


def _onnxruntime(path: Path, threads: int) -> Run:
    session = onnxruntime_session(path, threads)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def _as_past(results: dict[str, Any], part: str = "present") -> dict[str, Any]:
    return {name.replace("present", "past_key_values"): x for name, x in results.items() if part in name}


def _transcribe(encode: Run, decode: Run, caches: Sequence[str], features: np.ndarray) -> list[int]:
    feeds = {"encoder_hidden_states": encode({"input_features": features})["last_hidden_state"]}
    feeds |= dict.fromkeys(caches, np.zeros((1, 6, 0, 64), np.float32))
    results, tokens = decode(feeds | {"input_ids": np.array([START]), "use_cache_branch": np.array([False])}), []
    feeds |= _as_past(results) | {"use_cache_branch": np.array([True])}
    while (token := int(results["logits"][0, -1].argmax())) != END and len(tokens) < 200:
        tokens.append(token)
        results = decode(feeds | {"input_ids": np.array([[token]])})
        feeds |= _as_past(results, ".decoder.")
    return tokens


def whisper(options: argparse.Namespace) -> tuple[list[str], Rows]:
    """From features to tokens, by a plain greedy loop over each engine's `run`."""
    from huggingface_hub import hf_hub_download

    with np.load(options.case / "io_0.npz") as sample:
        features = sample["in:input_features"]
    rows = []
    for kind, suffix in (("float32", ""), ("int8", "_quantized")):
        paths = [
            Path(hf_hub_download(WHISPER, f"onnx/{n}{suffix}.onnx")) for n in ("encoder_model", "decoder_model_merged")
        ]
        models = rillet.load(paths[0], outputs=["last_hidden_state"]), rillet.load(paths[1])
        caches = [name for name in models[1].inputs if name.startswith("past")]
        engines = {
            "rillet": [model.compile(threads=options.threads).run for model in models],
            "onnxruntime": [_onnxruntime(path, options.threads) for path in paths],
        }
        calls = {name: partial(_transcribe, *runs, caches, features) for name, runs in engines.items()}
        if options.ctranslate2:
            calls["CTranslate2"] = _ctranslate2(options.ctranslate2, kind, options.threads, features)
        tokens = {name: call() for name, call in calls.items()}
        if kind == "float32" and tokens["rillet"] != tokens["onnxruntime"]:
            sys.exit(f"the transcripts differ: {tokens}")
        times = interleaved(calls, options.rounds)
        cells = [f"{times[name] * 1e3:,.0f} ({len(tokens[name])})" for name in calls]
        rows.append([kind, *cells, f"{times['onnxruntime'] / times['rillet']:.2f}x"])
    return ["ms (tokens)", *calls, "onnxruntime / rillet"], rows


def _ctranslate2(folder: Path, kind: str, threads: int, features: np.ndarray) -> Callable[[], list[int]]:
    import ctranslate2

    model = ctranslate2.models.Whisper(str(folder), compute_type=kind, intra_threads=threads)
    view = ctranslate2.StorageView.from_array(features)
    return lambda: model.generate(view, [START], beam_size=1)[0].sequences_ids[0]


class _ByHand:
    """A stream made of onnxruntime's `run`."""

    def __init__(self, run: Run, model: rillet.Model) -> None:
        facts = {name: fact for name, fact in model.inputs.items() if name.startswith("past")}
        self._run, self._past = run, {n: np.zeros((1, f.shape[1], 0, f.shape[3]), f.dtype) for n, f in facts.items()}

    def step(self, feeds: dict[str, Any]) -> dict[str, Any]:
        self._past = _as_past(results := self._run(feeds | self._past))
        return results

    def rewind(self, positions: int) -> None:
        self._past = {name: x[:, :, : x.shape[2] - positions].copy() for name, x in self._past.items()}


def _continue(stream: Any, new: Sequence[int], held: int, steps: int) -> list[int]:
    tokens = []
    for _ in range(steps):
        held += len(new)
        logits = stream.step({"input_ids": np.array([new]), "attention_mask": np.ones((1, held), np.int64)})["logits"]
        tokens += (new := [int(logits[0, -1].argmax())])
    return tokens


def llama(options: argparse.Namespace) -> tuple[list[str], Rows]:
    """A stream against onnxruntime's `run`. Going back to the start of a turn is not timed."""
    model, rows = rillet.load(options.model), []
    streams = {
        "rillet": model.feedback(PAIRS).compile(threads=options.threads).stream(),
        "onnxruntime": _ByHand(_onnxruntime(options.model, options.threads), model),
    }
    text, held = np.random.default_rng(0).integers(100, 2000, 1025).tolist(), 0
    for work, context, count, steps in (
        ("prompt of 128", 0, 128, 1),
        ("after 32", 32, 1, _TOKENS),
        ("after 1,024", 1024, 1, _TOKENS),
    ):
        times, tokens = {name: list[float]() for name in streams}, {}
        for stream in streams.values():
            _continue(stream, text[held:context], held, context > held)
        for turn in range(options.rounds + 1):
            for name in list(streams)[:: (-1) ** turn]:
                started = time.perf_counter()
                tokens[name] = _continue(streams[name], text[context : context + count], context, steps)
                times[name].append(time.perf_counter() - started)
                streams[name].rewind(count * steps)
        held, (ours, theirs) = context, (count * steps / median(turns[1:]) for turns in times.values())
        same = "yes" if tokens["rillet"] == tokens["onnxruntime"] else "no"
        rows.append([work, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x", same])
    return ["tokens a second", *streams, "ratio", "same tokens"], rows


def memory(options: argparse.Namespace) -> tuple[list[str], Rows]:
    """The peak of a new process that makes 64 tokens after a prompt of 128, with a warm cache. Linux only."""
    program = f"""
import re, sys, numpy as np, rillet
stream = rillet.load(sys.argv[1]).feedback({json.dumps(PAIRS)}).compile().stream()
for held in range(128, 192):
    new = np.arange(100, 228) if held == 128 else [held]
    stream.step({{"input_ids": [new], "attention_mask": np.ones((1, held), np.int64)}})
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    peaks = [int(subprocess.check_output([sys.executable, "-c", program, options.model])) * 1024 for _ in range(2)]
    sizes = options.model.stat().st_size, peaks[-1]
    return ["MB", "file", "peak"], [[options.model.name, *(f"{size / 1e6:,.0f}" for size in sizes)]]


def appending(options: argparse.Namespace) -> tuple[list[str], Rows]:
    """One more row of 256 floats, in a cache that grows and in a buffer that is written by position."""
    from onnx import parser

    updates = {
        "Concat": "present = Concat<axis = 0>(past, x)",
        "ScatterND": "present = ScatterND(past, at, x)",
    }
    rows, feeds = [], {"x": np.ones((1, 256), np.float32), "at": np.array([[200]])}
    for kind, update in updates.items():
        calls = {}
        for length in (256, 32768):
            size = "P" if kind == "Concat" else length
            ends = f"(float[1, 256] x, int64[1, 1] at, float[{size}, 256] past) => "
            ends += "(float[?, 256] present, float[1, 1, 256] y)"
            text = f'<ir_version: 10, opset_import: ["" : 19]> g {ends} {{ {update} y = Gather(present, at) }}'
            program = rillet.load(parser.parse_model(text)).feedback({"present": "past"}).compile()
            calls[f"{length:,} rows"] = partial(_append, program.stream({"past": np.ones((length, 256))}), feeds, kind)
        rows.append([kind, *(f"{seconds * 1e6:.1f}" for seconds in interleaved(calls, options.rounds).values())])
    return ["microseconds", *calls], rows


def _append(stream: rillet.Stream, feeds: dict[str, Any], kind: str) -> None:
    stream.step(feeds)
    if kind == "Concat":
        stream.rewind(1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=report.positive, default=7)
    parser.add_argument("--threads", type=report.positive, default=1)
    commands = parser.add_subparsers(required=True)
    each = {f: commands.add_parser(f.__name__, help=f.__doc__) for f in (whisper, llama, memory, appending)}
    for function, command in each.items():
        command.set_defaults(function=function)
    each[whisper].add_argument("case", type=Path, help="a case that feeds Whisper's encoder")
    each[whisper].add_argument(
        "--ctranslate2", type=Path, metavar="FOLDER", help="whisper-tiny in that engine's format"
    )
    for function in (llama, memory):
        each[function].add_argument("model", type=Path, help="with input_ids, attention_mask and past_key_values.*")
    options = parser.parse_args(arguments)
    report.print_table(*options.function(options))
    report.print_conditions(f"Medians of {options.rounds} interleaved rounds.", options.threads, ["onnxruntime"])


if __name__ == "__main__":
    main()
