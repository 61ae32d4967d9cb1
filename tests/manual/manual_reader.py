"""A reader who does what each block of a page says. There is a method for each language, and no other is allowed."""

import doctest
import glob
import inspect
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from manual_pages import PROJECT, ROOT

import rillet
from rillet import cli, extend
from rillet.codegen.lower import lowering as lower
from rillet.target.host import runnable_targets


class Reader:
    def __init__(self):
        self.names = {"__name__": __name__}

    def follow(self, block):
        where = f"{block.path.relative_to(ROOT)}, line {block.line}"
        assert hasattr(self, f"read_{block.language}"), f"{where}: no rule for the language {block.language!r}"
        try:
            getattr(self, f"read_{block.language}")(block)
        except Exception as error:
            error.add_note(f"in the block at {where}")
            raise

    def read_python(self, block):
        """Runs, with the names that the page's earlier blocks have left."""
        exec(_compiled(block), self.names)

    def read_sh(self, block):
        """Commands run, unless they need the network or real models."""
        for line in block.text.replace("\\\n", " ").splitlines():
            for command in re.split(r" && | \| ", line):
                _execute(shlex.split(command, comments=True))

    def read_console(self, block):
        """A `rillet` command after `$ `, and then what it prints. `...` stands for any text."""
        command, _, expected = block.text.removeprefix("$ ").partition("\n")
        if any(level not in runnable_targets() for level in re.findall(r"RILLET_CPU=(\w+)", command)):
            pytest.skip(f"this machine cannot run {command}")
        printed = _execute(shlex.split(command))
        lines = "".join(f"{line.rstrip()}\n" for line in printed.splitlines())
        assert doctest.OutputChecker().check_output(expected, lines, doctest.ELLIPSIS), f"it prints:\n{lines}"

    def read_py(self, block):
        """Code inside rillet is quoted from the source, but for the sample kernel, which runs."""
        if "torch" in block.text:
            _compiled(block)  # tests/pytorch runs it
        elif "op: Energy" in block.text:
            _run_kernel(block)
        else:
            sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py"))
            assert any(block.text in source for source in sources), "the source no longer has this excerpt"

    def read_yaml(self, block):
        """Is a platform that can run a model."""
        Path("platform.yaml").write_text(block.text, encoding="utf-8")
        assert rillet.load("net.onnx").estimate("platform.yaml").ticks > 0

    def read_c(self, block):
        """Compiles against the header that the page has last exported. tests/export runs such calls."""
        header = Path("build/net.h").read_text(encoding="utf-8")
        assert all(call in header for call in re.findall(r"\bnet_\w+\(", block.text))
        if shutil.which("cc"):
            source = f'#include "build/net.h"\nvoid example(void) {{\n{block.text}}}\n'
            subprocess.run(["cc", "-fsyntax-only", "-Ibuild", "-xc", "-"], input=source, text=True, check=True)

    def read_cpp(self, block):
        """Compiles against the same header."""
        if shutil.which("c++"):
            source = f'#include "build/net.h"\nvoid example(size_t n, float *x, float *y) {{\n{block.text}}}\n'
            subprocess.run(["c++", "-fsyntax-only", "-xc++", "-"], input=source, text=True, check=True)

    def read_cmake(self, block):
        """Names the target of the package that the page has last exported. tests/export builds with one."""
        package = Path("build/netConfig.cmake").read_text(encoding="utf-8")
        assert all(f"add_library({target} " in package for target in re.findall(r"\w+::\w+", block.text))

    def read_js(self, block):
        """Needs a browser, so it is only parsed. tests/export runs the AudioWorklet from the page, in Chromium."""
        if shutil.which("node"):
            subprocess.run(["node", "--check", "--input-type=module"], input=block.text, text=True, check=True)

    def read_text(self, block):
        """Is a diagram or a sample of output, and so holds no command."""
        assert not re.search(r"^(rillet|python|pip) ", block.text, re.MULTILINE)


def _compiled(block):
    return compile("\n" * block.line + block.text, block.path, "exec")  # so that a traceback shows the page


def _execute(words):
    """Gives what a `rillet` command printed."""
    match words:
        case [setting, *rest] if "=" in setting:
            name, _, value = setting.partition("=")
            with mock.patch.dict(os.environ, {name: value.lstrip("/")}):  # a path stays inside the page's folder
                return _execute(rest)
        case [program, *rest] if program.startswith(".venv/bin/"):
            return _execute([Path(program).name, *rest])
        case ["rillet", *arguments]:
            return _rillet([found for word in arguments for found in (sorted(glob.glob(word)) or [word])])  # noqa: PTH207
        case ["python", "-c", code]:
            exec(code, {})
        case ["pip", "install", *arguments]:
            assert set(re.findall(r"\[(\w+)\]", " ".join(arguments))) <= set(PROJECT["optional-dependencies"])
        case ["python3", "-m", "venv", _] | ["pytest", *_]:
            pass  # .ci/run installs and tests
        case ["python", "-m", module, *_]:
            assert find_spec(module)  # benchmarks, fuzzers and servers run for minutes, or on real models
        case ["python", script, *_]:
            assert (ROOT / script).is_file()
        case ["arecord" | "aplay", *_]:
            pass  # `_rillet` stands in for the sound card
        case _:
            raise AssertionError(f"no rule for the command {shlex.join(words)}")
    return None


def _rillet(arguments):
    if arguments[0] == "bench":
        arguments += ["--seconds", "0.01"]
    microphone, speaker = io.BufferedReader(io.BytesIO(bytes(320))), io.BytesIO()
    stdout = io.TextIOWrapper(speaker, "utf-8", write_through=True)
    with (
        mock.patch.multiple(sys, stdin=io.TextIOWrapper(microphone), stdout=stdout),
        # Measuring this machine takes seconds, and is tested in tests/estimate.
        mock.patch.object(rillet.Platform, "host", lambda: rillet.Platform.load("raspberry-pi-5")),
        pytest.raises(SystemExit) as stop,
    ):
        cli.main(arguments)
    assert stop.value.code == 0, shlex.join(["rillet", *arguments])
    return speaker.getvalue().decode(errors="replace")


@dataclass(frozen=True)
class Energy(extend.Op):
    def facts(self, inputs):
        return [rillet.Fact(inputs[0].dtype, inputs[0].shape[:1])]

    def eval(self, inputs):
        return [np.sum(inputs[0] ** 2, axis=1)]


def _run_kernel(block):
    exec(_compiled(block), vars(lower) | {"Energy": Energy, "_lower": inspect.getattr_static(lower.Lowering, "_lower")})
    program = rillet.trace(lambda x: {"y": extend.apply(Energy(), x)}, {"x": "T,2"}).compile()
    assert program.run({"x": np.float32([[1, 2], [3, 4]])})["y"].tolist() == [5, 25]
    assert not program.host_ops
