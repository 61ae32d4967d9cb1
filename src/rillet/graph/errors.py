"""Everything that rillet raises on purpose."""


class Error(Exception):
    """Base of rillet's errors. A message names the node or tensor, the cause, and the way out."""

    row: int | None = None
    """If `Pool.push` raised it for one stream's feeds, that stream's `row`."""


class LoadError(Error):
    """The model cannot be read, or uses a feature that rillet lacks."""


class ShapeError(Error):
    """The dtypes or shapes in a graph contradict each other."""


class StreamError(Error):
    """The model cannot be streamed, or a stream was misused."""


class CompileError(Error):
    """Native code cannot be generated as asked."""


class InputError(Error):
    """The arrays fed to a program do not suit it."""


class NoBackward(Error):
    """A user's operator has no gradient, which is a fault only if one is needed."""


def missing_extra(extra: str) -> str:
    """The end of a message about something that needs it."""
    return f'the extra rillet[{extra}]. In a clone of rillet, run: pip install ".[{extra}]"'
