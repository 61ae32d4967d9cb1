"""A survey as one HTML file, which fetches nothing and runs only its own script."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from importlib import resources
from string import Template

from rillet.driver.display import printable

_SCRIPTS = "graph.js", "layout.js", "canvas.js", "panel.js", "main.js"


def page(report: Mapping[str, object], title: str) -> str:
    """The model's text is only ever data: the script draws it on a canvas, or sets it as `textContent`."""
    script = "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(title)),
        style=_asset("page.css"),
        report=json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return resources.files("rillet.inspection").joinpath("assets", name).read_text("utf-8")
