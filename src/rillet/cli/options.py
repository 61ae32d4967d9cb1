"""The arguments and options that commands share, and the model that they describe."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rillet.cli import terminal
from rillet.cli.io import arrays, overwrites
from rillet.driver.recipes import FromFile
from rillet.graph import InputError, StreamError
from rillet.model import Model, load
from rillet.runtime.program import Program

ModelSource = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX, TensorFlow or TFLite file, a SavedModel's folder, or hf://owner/repo/file."
    ),
]
FeedFiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FEED",
        help="An .npz file keyed by input name, NAME=FILE.npy, or just FILE.npy if the model has one input.",
    ),
]
InputFacts = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=FACT",
        help="State an input's shape, as in feat=1,T,80 or ids=B,S,i64. An inner tensor cuts the model. Repeatable.",
    ),
]
OutputNames = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="NAME", help="Compute this tensor instead of the model's outputs. Repeatable."),
]
OperatorFiles = Annotated[
    list[str] | None,
    typer.Option("--ops", metavar="FILE.py", help="Run this file, and use its rillet.op operators. Repeatable."),
]
Sizes = Annotated[
    list[str] | None, typer.Option("--size", metavar="SYMBOL=N", help="A symbol's value, as in T=100. Repeatable.")
]
TunedSizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="SYMBOL=N", help="A value to tune the code for, as in B=16. No limit. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OnnxFile = Annotated[Path, typer.Argument(metavar="FILE", help="The .onnx file to write.")]
Threads = Annotated[int, typer.Option("--threads", metavar="N", min=1, help="The most cores that one run may use.")]
Along = Annotated[str | None, typer.Option("--along", metavar="SYMBOL", help="The size that is time, such as T.")]
PulseSize = Annotated[
    int | None,
    typer.Option("--pulse", metavar="N", min=1, help="Steps of that size in one pulse. By default, the fewest."),
]
MaxLength = Annotated[
    int | None,
    typer.Option("--max-length", metavar="N", min=1, help="The most steps in a clip, for attention to the whole past."),
]
FeedbackPairs = Annotated[
    list[str] | None,
    typer.Option(
        "--feedback",
        metavar="OUTPUT=INPUT",
        help="For a model streamed by hand: keep this output, to be that input of the next step. Repeatable.",
    ),
]


class Arithmetic(StrEnum):
    f32 = "f32"
    fast = "fast"


class Storage(StrEnum):
    f32 = "f32"
    f16 = "f16"
    bf16 = "bf16"


Weights = Annotated[Storage, typer.Option("--weights", help="How weights are stored. The arithmetic stays float32.")]
Precision = Annotated[
    Arithmetic, typer.Option("--precision", help="With fast, products take 16-bit operands where that pays.")
]


def load_model(
    source: str,
    facts: Sequence[str] | None,
    outputs: Sequence[str] | None,
    ops: Sequence[str] | None,
    *,
    feeds: Sequence[str] | None = None,
    writes: Sequence[overwrites.File] = (),
) -> Model:
    """`writes` are the files that the command may write. None may be one that it reads, the model's own included."""
    inputs, operators = assignments(facts, "--input", "feat=1,T,80"), None
    overwrites.refuse(writes, [source, *map(os.path.expanduser, ops or ()), *_feed_files(feeds, ())])
    imported: list[str | None] = []
    with terminal.progress("Loading the model"):
        if ops:
            from rillet.cli.operator_files import read_operators  # for start-up time: it imports the tracer

            before = set(sys.modules)
            operators = read_operators(ops)
            imported = [getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - before]
        model = load(source, inputs=inputs, outputs=outputs or None, ops=operators)
    if any(writes):
        overwrites.refuse(writes, [*file_of(model).paths, *imported, *_feed_files(feeds, model.inputs)])
    return model


def onnx_files(destination: Path) -> Sequence[overwrites.File]:
    """The files that saving a model as `destination` may write. A bad name is refused before any work is done."""
    if destination.suffix.lower() != ".onnx":
        raise InputError(f'cannot write "{destination}": its name must end in .onnx.')
    arrays.check_folder(destination)
    return overwrites.saved_model(destination)


def _feed_files(feeds: Sequence[str] | None, inputs: Collection[str]) -> Iterator[overwrites.File]:
    for argument in feeds or ():
        _, path = arrays.split_feed(argument, inputs)
        yield overwrites.STDIN if path == arrays.PIPE else os.path.expanduser(path)  # noqa: PTH111


def file_of(loaded: Model) -> FromFile:
    """The recipe of a model that came straight from `load_model`."""
    assert isinstance(loaded.recipe, FromFile)
    return loaded.recipe


def with_state(
    model: Model,
    along: str | None,
    size: int | None,
    max_length: int | None,
    feedback: Sequence[str] | None,
    up_to: int | None = None,
) -> Model:
    """The model as `--along` or `--feedback` makes it. One that is pulsed already must agree with them."""
    pairs, pulsing = assignments(feedback, "--feedback", "cache_out=cache"), model.recipe.signature.pulsing
    if pairs and along is not None:
        raise InputError("--along streams a whole-clip model, and --feedback one streamed by hand. Keep one.")
    if pulsing and (along not in (None, pulsing.symbol) or size not in (None, pulsing.size) or max_length or up_to):
        raise StreamError(
            f"this model is pulsed already, along {pulsing.symbol} in pulses of {pulsing.size}. "
            "Leave out the options for pulsing, or start from the whole-clip model."
        )
    for flag, value in (("--pulse", size), ("--max-length", max_length), ("--up-to", up_to)):
        if value and along is None and not pulsing:
            raise InputError(f"{flag} needs --along, to say which size is time.")
    with terminal.progress("Preparing the stream"):
        if pairs:
            return model.feedback(pairs)
        return model if pulsing or along is None else model.pulse(along, size, up_to=up_to, max_length=max_length)


def compile_model(
    model: Model,
    threads: int = 1,
    weights: Storage = Storage.f32,
    sizes: Mapping[str, int] | None = None,
    precision: Arithmetic = Arithmetic.f32,
) -> Program:
    with terminal.progress("Compiling"):
        return model.compile(threads=threads, weights=weights.value, sizes=sizes, precision=precision.value)


def assignments(texts: Sequence[str] | None, option: str, example: str) -> dict[str, str]:
    """The values of a repeated `NAME=VALUE` option. A name may itself hold `=`."""
    values: dict[str, str] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name:
            raise InputError(f'cannot read {option} "{text}". Write a name, "=" and a value: {option} {example}.')
        if name in values:
            raise InputError(f'{option} is given twice for "{name}". Keep one.')
        values[name] = value
    return values


def symbol_values(texts: Sequence[str] | None) -> dict[str, int]:
    values = assignments(texts, "--size", "T=100")
    for symbol, value in values.items():
        if not value.strip().isdecimal():
            raise InputError(f'--size gives {symbol} the value "{value}", but it must be a whole number from 0 up.')
    return {symbol: int(value) for symbol, value in values.items()}
