"""The manual's code runs, and its links lead somewhere."""

import re
import shutil
from urllib.parse import urlsplit

import pytest
from manual_pages import PAGES, ROOT, Block
from manual_reader import Reader
from surface import commands


@pytest.mark.parametrize("name", PAGES)
def test_every_block_runs(name, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    reader = Reader()
    for block in PAGES[name].blocks:
        reader.follow(block)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("", "anything"),
        ("rust", "fn main() {}"),
        ("sh", "make install"),
        ("sh", "rillet demo --no-such-flag"),
        ("sh", 'pip install ".[nothing]"'),
        ("sh", "python -m benchmarks.nothing"),
        ("console", "$ rillet --version\nrillet 0.0.0\n"),
        ("python", "assert False"),
        ("py", "def not_in_the_source(): ..."),
        ("text", "rillet demo"),
    ],
)
def test_a_wrong_block_fails(language, text):
    with pytest.raises(AssertionError):
        Reader().follow(Block(ROOT / "README.md", 1, language, text))


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    page = PAGES[name]
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = (page.path.parent / link.path).resolve() if link.path else page.path
            assert target.exists(), link.geturl()
            if link.fragment:
                assert link.fragment in PAGES[target.relative_to(ROOT).as_posix()].anchors, link.geturl()


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/.*?)\)", PAGES["README.md"].text.partition("\n## Documentation\n")[2])
    assert sorted(listed) == sorted(name for name in PAGES if name.startswith("docs/"))


def test_pages_that_the_code_names_exist():
    sources = [path for folder in ("src", "tests", "tools", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named and named <= PAGES.keys()


@pytest.mark.parametrize("name", PAGES)
def test_source_files_that_a_page_names_exist(name):
    folders = ROOT, ROOT / "src/rillet", ROOT / "src/rillet/codegen"
    for path in re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", PAGES[name].text):
        assert any((folder / path).exists() for folder in folders), path


def test_the_command_line_page_has_every_command_and_option():
    text = PAGES["docs/reference/cli.md"].text
    assert sorted(re.findall(r"^\| \[`rillet (\w+)", text, re.MULTILINE)) == sorted(commands())
    rows = re.findall(r"^\| (`--.*?) \| (.*?) \|", text.partition("\n## Feeds")[0], re.MULTILINE)
    shared = {flag: takers for flags, takers in rows for flag in re.findall(r"--[\w-]+", flags)}
    for name, command in commands().items():
        section = text.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
        flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        for flag in flags - shared.keys():
            assert f"`{flag}" in section, f"{name} {flag}"
        for flag, takers in shared.items():
            is_said = f"`{name}`" in takers or (takers == "all" and "--input" in flags)
            assert is_said == (flag in flags), f"{name} {flag}"
