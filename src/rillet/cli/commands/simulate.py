"""`rillet simulate`."""

from typing import Annotated

import typer

from rillet.cli import options, terminal
from rillet.cli.commands import estimate
from rillet.cli.io import overwrites


def simulate(
    timetable: Annotated[str, typer.Argument(metavar="TIMETABLE", help="A YAML file in GWR's timetable format.")],
    platform: estimate.PlatformSource,
    as_json: options.AsJson = False,
    trace: estimate.TraceFile = None,
    page: estimate.PageFile = None,
) -> None:
    """Run a timetable on a simulated platform."""
    from rillet.estimate.platforms import Platform  # for start-up time

    overwrites.refuse([trace, page], [timetable, platform])
    with terminal.progress("Simulating"):
        result = Platform.load(platform).simulate(timetable)
    estimate.report(result, as_json, trace, page)
