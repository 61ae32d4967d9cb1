"""The manual's pages, as Markdown reads them."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@dataclass(frozen=True)
class Block:
    path: Path
    line: int
    """Of its opening fence."""
    language: str
    text: str


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        tokens = MarkdownIt().enable("table").parse(self.text)
        code = [token for token in tokens if token.type in ("fence", "code_block")]
        self.blocks = [Block(path, token.map[0] + 1, token.info, token.content) for token in code]
        spans = [span for token in tokens for span in token.children or ()]
        self.links = [
            span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")
        ]
        headings = [tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"]
        self.anchors = {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


_PATHS = [path for pattern in ("*.md", "benchmarks/*.md", "docs/**/*.md") for path in sorted(ROOT.glob(pattern))]
PAGES = {path.relative_to(ROOT).as_posix(): Page(path) for path in _PATHS}
"""By their paths from the root of the repository."""
