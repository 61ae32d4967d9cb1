"""No command writes over what it reads."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

import rillet
from rillet.cli.commands.export import _ENDINGS

SAVED = Path(__file__).parents[1] / "tensorflow" / "recorded" / "two_signatures"
OPS = "import rillet, {helper}\n@rillet.op('local::Twice')\ndef twice(x):\n    return 2 * x\n"


@pytest.fixture
def inputs(cli, save_model, monkeypatch, tmp_path):
    save_model([("Neg", ["x"], "n"), ("Mul", ["n", "w"], "y")], {"x": ["T"]}, ["y"], {"w": np.float32([2])})
    onnx.save(onnx.load("m.onnx"), "e.onnx", save_as_external_data=True, location="o.onnx.data", size_threshold=0)
    np.save("x.npy", np.ones(4, np.float32))
    soundfile.write("a.wav", np.zeros(4), 8000)
    shutil.copytree(SAVED, "saved")
    rillet.Platform.load("raspberry-pi-5").save("p.yaml")
    Path("t.yaml").write_text("not read")
    Path("ops.py").write_text(OPS.format(helper="neighbour"))
    Path("neighbour.py").write_text("")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(rillet.Model, "compile", None)
    yield
    sys.modules.pop("neighbour", None)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("command", "output", "victim"),
    [
        ("run m.onnx x.npy --save o.npy", "o.npy", "x.npy"),
        ("run m.onnx x=~/x.npy --save saved/../o.npy", "o.npy", "x.npy"),
        ("run e.onnx x.npy --output n --save o.npz", "o.npz", "o.onnx.data"),
        ("run m.onnx x.npy --ops ops.py --save o.npy", "o.npy", "ops.py"),
        ("run m.onnx x.npy --ops ops.py --save o.npy", "o.npy", "neighbour.py"),
        ("stream m.onnx x=a.wav --along T --save o.wav", "o.wav", "a.wav"),
        ("info m.onnx --html o.html", "o.html", "m.onnx"),
        ("convert m.onnx c.onnx", "c.onnx", "m.onnx"),
        ("convert m.onnx c.onnx", "c.onnx.data", "m.onnx"),
        ("convert saved c.onnx", "c.onnx", "saved/saved_model.pb"),
        ("convert saved/saved_model.pb c.onnx", "c.onnx", "saved/variables/variables.index"),
        ("quantize m.onnx q.onnx x.npy", "q.onnx", "x.npy"),
        ("export m.onnx . --name lib", "lib.h", "m.onnx"),
        ("export e.onnx new/..", "model.o", "o.onnx.data"),
        ("estimate m.onnx --platform p.yaml --timetable o", "o", "p.yaml"),
        ("estimate m.onnx --platform p.yaml --html o", "o", "m.onnx"),
        ("simulate t.yaml --platform p.yaml --trace o", "o", "t.yaml"),
        ("simulate t.yaml --platform p.yaml --html o", "o", "p.yaml"),
    ],
)
def test_an_output_that_is_an_input_is_refused(cli, inputs, link, command, output, victim):
    link(Path(output), victim)
    before = Path(victim).read_bytes()
    cli(*command.split()).refused("would overwrite", Path(victim).name)
    assert Path(victim).read_bytes() == Path(output).read_bytes() == before


def test_side_files_and_redirections_count(cli, inputs, monkeypatch):
    cli("convert", "e.onnx", "o.onnx").refused("would overwrite", "o.onnx.data")
    cli("simulate", "t.yaml", "--platform", "p.yaml", "--html", "o", "--trace", "./o").refused("one file")
    for name, mode, ends in (("stdin", "r", ["-", "--save", "a.wav"]), ("stdout", "a", ["a.wav", "--save", "-"])):
        with Path("a.wav").open(mode) as file, monkeypatch.context() as patch:
            patch.setattr(sys, name, file)
            cli("stream", "m.onnx", "--along", "T", *ends).refused(f"the file on {name}")


def test_an_earlier_output_is_replaced_even_inside_a_saved_model(cli, inputs):
    assert [cli("convert", "saved", "saved/m.onnx").status for _ in range(2)] == [0, 0]


def test_every_exported_file_is_known(cli, negation):
    model = rillet.load("m.onnx")
    paths = [path for t in ("wasm32", "host") for path in model.export("lib", name="a", target=t, bounds={"T": 2})]
    assert {path.name for path in paths} == {f"a{ending}" for ending in _ENDINGS}
