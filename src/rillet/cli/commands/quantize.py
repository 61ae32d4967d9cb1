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
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
) -> None:
    """Quantize a model to int8, calibrated on samples of its inputs, and save it as QDQ ONNX."""
    model = options.load_model(source, facts, outputs, ops, feeds=samples, writes=options.onnx_files(destination))
    feeds = (arrays.read_feeds([sample], model.inputs) for sample in samples)
    with terminal.progress("Calibrating"):
        quantized = model.quantize(feeds, activations=activations.value, tolerance=tolerance)
        report = quantized.quantization
    with terminal.progress("Saving"):
        quantized.save(destination)
    assert report
    terminal.table(("layer", "weights", "activations", "error"), ((*x[:3], f"{x.error:.2g}") for x in report.layers))
    terminal.table(("output", "error"), ((name, f"{error:.2g}") for name, error in report.errors.items()))
    terminal.say(f'Saved "{destination}".')
