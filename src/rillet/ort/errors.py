"""onnxruntime's exceptions. Here each is a `rillet.Error` too."""

from rillet.graph import Error


class Fail(Error): ...


class InvalidArgument(Error): ...


class NoSuchFile(Error): ...


class InvalidProtobuf(Error): ...


class InvalidGraph(Error): ...


class NotImplemented(Error): ...


class RuntimeException(Error): ...


class ModelLoadCanceled(Error): ...


# These are never raised, but programs name them.
class NoModel(Error): ...


class EngineError(Error): ...


class ModelLoaded(Error): ...


class EPFail(Error): ...


class ModelRequiresCompilation(Error): ...


class NotFound(Error): ...


class DeviceReset(Error): ...


class Refusal(Fail, InvalidGraph, NotImplemented):
    """rillet cannot load the model. onnxruntime raises any of these three for that, so a handler for any will do."""


class RunFailure(Fail, InvalidArgument, RuntimeException):
    """A node cannot take the feeds. Which of these onnxruntime raises depends on the kernel."""


class Misuse(Error, RuntimeError):
    """Where onnxruntime raises a plain RuntimeError."""
