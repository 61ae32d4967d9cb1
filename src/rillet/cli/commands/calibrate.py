"""`rillet calibrate`."""

from typing import Annotated

import typer

from rillet.cli import terminal


def calibrate(
    path: Annotated[
        str | None, typer.Argument(metavar="FILE", help="Where to write the platform. By default, it is printed.")
    ] = None,
) -> None:
    """Measure one core of this machine with micro-benchmarks, and describe it as a platform."""
    from rillet.estimate.platforms import Platform  # for start-up time

    with terminal.progress("Calibrating"):
        platform = Platform.host()
    if path is None:
        print(platform.hardware.as_yaml(), end="")
    else:
        platform.save(path)
