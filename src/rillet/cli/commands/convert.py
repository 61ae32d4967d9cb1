"""`rillet convert`."""

from rillet.cli import options, terminal
from rillet.cli.commands.info import describe


def convert(
    source: options.ModelSource,
    destination: options.OnnxFile,
    along: options.Along = None,
    size: options.PulseSize = None,
    max_length: options.MaxLength = None,
    feedback: options.FeedbackPairs = None,
    facts: options.InputFacts = None,
    outputs: options.OutputNames = None,
    ops: options.OperatorFiles = None,
) -> None:
    """Save a model as standard ONNX: simplified and, with --along, ready to stream in any runtime."""
    loaded = options.load_model(source, facts, outputs, ops, writes=options.onnx_files(destination))
    model = options.with_state(loaded, along, size, max_length, feedback)
    with terminal.progress("Saving"):
        model.save(destination)
    describe(model)
    terminal.say(f'Saved "{destination}".')
