"""`rillet quantize`."""

from enum import StrEnum
from typing import Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.io import arrays


class Activations(StrEnum):
    auto = "auto"
    static = "static"
    dynamic = "dynamic"
    float = "float"


class Weights(StrEnum):
    int8 = "int8"
    int4 = "int4"


def quantize(
    source: options.ModelSource,
    destination: options.OnnxFile,
    samples: Annotated[
        list[str],
        typer.Argument(
            metavar="SAMPLE", help="An .npz file keyed by input name, or an .npy if the model has one input."
        ),
    ],
    activations: Annotated[
        Activations, typer.Option(help="How activations are scaled. With float, only the weights are quantized.")
    ] = Activations.auto,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="ERROR", help="Keep layers in float until no output's relative RMS error is larger."),
    ] = None,
    weights: Annotated[
        Weights, typer.Option(help="With int4, matrix products and tables take 4 bits a weight, in blocks.")
    ] = Weights.int8,
    block_size: Annotated[
        int, typer.Option(metavar="N", help="How many int4 weights share a scale: 16, 32, 64, 128 or 256.")
    ] = 32,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
) -> None:
    """Quantize a model to int8 or int4, calibrated on samples of its inputs, and save it as ONNX."""
    model = options.load_model(source, facts, outputs, ops, feeds=samples, writes=options.onnx_files(destination))
    feeds = (arrays.read_feeds([sample], model.inputs) for sample in samples)
    with terminal.progress("Calibrating"):
        quantized = model.quantize(
            feeds, activations=activations.value, tolerance=tolerance, weights=weights.value, block_size=block_size
        )
        report = quantized.quantization
    with terminal.progress("Saving"):
        quantized.save(destination)
    assert report
    terminal.table(("layer", "weights", "activations", "error"), ((*x[:3], f"{x.error:.2g}") for x in report.layers))
    terminal.table(("output", "error"), ((name, f"{error:.2g}") for name, error in report.errors.items()))
    terminal.say(f'Saved "{destination}".')
