"""`rillet convert`."""

from pathlib import Path
from typing import Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.commands.info import describe
from rillet.cli.io import arrays, overwrites
from rillet.graph import InputError


def convert(
    source: options.ModelSource,
    destination: Annotated[Path, typer.Argument(metavar="FILE", help="The .onnx file to write.")],
    along: options.Along = None,
    size: options.PulseSize = None,
    feedback: options.FeedbackPairs = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
) -> None:
    """Save a model as standard ONNX: simplified and, with --along, ready to stream in any runtime."""
    if destination.suffix.lower() != ".onnx":
        raise InputError(f'cannot write "{destination}": its name must end in .onnx.')
    arrays.check_folder(destination)
    loaded = options.load_model(source, facts, outputs, ops, writes=overwrites.saved_model(destination))
    model = options.with_state(loaded, along, size, feedback)
    with terminal.progress("Saving"):
        model.save(destination)
    describe(model)
    terminal.say(f'Saved "{destination}".')
