"""`rillet compare`. This is the only module that may import onnxruntime, and only to check against it."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from rillet.cli import options, terminal
from rillet.cli.io import arrays
from rillet.cli.random_feeds import complete_feeds
from rillet.driver.programs import host_options, sizes_among
from rillet.formats.common.locations import resolve
from rillet.formats.detection import Format, format_of
from rillet.graph import Array, InputError, is_float
from rillet.model import Model
from rillet.runtime.edges import Translator

if TYPE_CHECKING:
    from rillet.inspection.comparison import Foreign, Verdict

_REFERENCES = {"numpy": "NumPy", "whole": "the whole clip", "onnxruntime": "onnxruntime"}
_FATAL_ONLY = 4


def compare(
    source: options.ModelSource,
    files: options.FeedFiles = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="REFERENCE",
            help="numpy, onnxruntime, or an .npz or .npy file of outputs. With --along, the default is whole.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="X", min=0, help="The error allowed, over an output's largest magnitude.")
    ] = None,
    sizes: options.Sizes = None,
    along: options.Along = None,
    size: options.PulseSize = None,
    max_length: options.MaxLength = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
    threads: options.Threads = 1,
    weights: options.Weights = options.Storage.f32,
    precision: options.Precision = options.Arithmetic.f32,
) -> None:
    """Check a compiled model against a reference, and find the first node that differs and the cause."""
    from rillet.inspection.comparison import Comparison  # for start-up time: it imports every stage

    against = against or ("numpy" if along is None else "whole")
    if tolerance is not None and not math.isfinite(tolerance):
        raise InputError(f"--tolerance must be finite, not {tolerance}.")
    symbols = options.symbol_values(sizes)
    model = options.load_model(source, facts, outputs, ops)
    streamed = options.with_state(model, along, size, max_length, None)
    pulsed = (along, streamed.pulse_size, max_length) if along is not None and streamed is not model else None
    if against == "whole" and not pulsed:
        raise InputError("--against whole needs a whole-clip model and --along, to say which size is time.")
    feeds = complete_feeds(arrays.read_numbers(files, model), model.inputs, symbols)
    how = host_options(threads, weights.value, sizes_among(streamed.recipe, symbols), precision.value)
    comparison = Comparison(model, feeds, how, pulsed, tolerance)
    with terminal.progress("Comparing"):
        if against == "numpy":
            verdict = comparison.against_numpy()
        elif against == "whole":
            verdict = comparison.against_whole_clip()
        else:
            foreign = _onnxruntime(source, model, feeds) if against == "onnxruntime" else _saved(against, model)
            verdict = comparison.against(foreign, lambda names: options.load_model(source, facts, names, ops))
    subject = "The stream" if streamed.pulse_size else "The compiled model"
    _report(verdict, model.outputs, subject, _REFERENCES.get(against, f'"{against}"'))


def _report(verdict: Verdict, outputs: Collection[str], subject: str, reference: str) -> None:
    def row(name: str) -> tuple[str, ...]:
        if gap := verdict.gaps.get(name):
            return name, f"{gap.error:.2g}", f"{gap.tolerance:.2g}", f"differs: {gap}" if gap.beyond else "agrees"
        return name, "", "", "random: only its kernels are checked" if name in verdict.gaps else "not in the file"

    terminal.table(("output", "error", "tolerance", "result"), map(row, outputs))
    terminal.say()
    if verdict.explain is None:
        is_compared = any(verdict.gaps.values())
        terminal.say(f"{subject} agrees with {reference}." if is_compared else "Each kernel agrees with NumPy.")
        return
    terminal.say(f"{subject} differs from {reference}." if verdict.differs else "A kernel differs from NumPy.")
    with terminal.progress("Looking for the cause"):
        finding = verdict.explain()
    if finding.node is not None:
        terminal.say(f'First node that differs: "{finding.node}"')
    terminal.say(finding.evidence)
    terminal.say(f"Cause: {finding.cause}")
    raise typer.Exit(1)


def _saved(path: str, model: Model) -> Foreign:
    from rillet.inspection.comparison import Foreign  # for start-up time

    if not os.path.lexists(os.path.expanduser(path)):  # noqa: PTH111  (as in `arrays.read_file`)
        raise InputError(f'--against takes {", ".join(_REFERENCES)} or a file, and there is no file "{path}".')
    content, listed = arrays.read_file(path), ", ".join(f'"{name}"' for name in model.outputs)
    if not isinstance(content, dict):
        if len(model.outputs) != 1:
            raise InputError(f'"{path}" holds one array, but the outputs are {listed}. Choose one with --output.')
        content = dict.fromkeys(model.outputs, content)
    tensors = {name: x for name, x in content.items() if name in model.outputs or name not in model.inputs}
    for name, x in tensors.items():
        if not _holds_numbers(x):
            raise InputError(f'"{name}" in "{path}" does not hold real numbers. Leave it out.')
    if not (answers := {name: x for name, x in tensors.items() if name in model.outputs}):
        raise InputError(f'"{path}" has none of the outputs {listed}. Its keys are {list(content)}.')
    return Foreign(f'"{path}"', answers, lambda: tensors)


def _onnxruntime(source: str, model: Model, feeds: Mapping[str, Array]) -> Foreign:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime  # not a dependency
    except ImportError:
        raise InputError("--against onnxruntime needs that package. Run: pip install onnxruntime") from None
    from rillet.inspection.comparison import Foreign  # for start-up time
    from rillet.inspection.onnx_cut import cut_onnx

    path = resolve(source)
    assert path
    if format_of(content := path.read_bytes()) is not Format.ONNX:
        raise InputError("onnxruntime reads only ONNX. Save the other engine's outputs, and give --against FILE.npz.")
    if model.recipe.has_state:
        raise InputError("onnxruntime cannot carry this model's state. Compare the model that it was made from.")
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level, settings.intra_op_num_threads = _FATAL_ONLY, 1
    settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))

    translator = Translator(model.recipe.signature.edges)
    fed = translator.as_strings(feeds)

    def run(*, inner: bool) -> dict[str, Array]:
        cut, names = cut_onnx(content, fed, list(model.outputs), inner=inner)
        try:
            results = onnxruntime.InferenceSession(cut, settings, ["CPUExecutionProvider"]).run(names, fed)
        except Exception as error:  # its errors have no common base
            raise InputError(f"onnxruntime cannot run this model: {' '.join(str(error).split())}") from None
        numbers = map(translator.as_numbers, names, results)
        return {name: x for name, x in zip(names, numbers, strict=True) if _holds_numbers(x)}

    return Foreign("onnxruntime", run(inner=False), partial(run, inner=True))


def _holds_numbers(x: object) -> bool:
    return isinstance(x, np.ndarray) and (x.dtype.kind in "biu" or is_float(x.dtype))
