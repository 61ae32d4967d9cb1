"""What depends on the operating system. `.ci/hosts` also runs these under Wine."""

import gc
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import rillet
from rillet.driver import cache, compiler, ownership
from rillet.formats import sources

WEIGHTS = np.random.default_rng(0).integers(-3, 4, (1024, 1024)).astype(np.float32) + 2.0**-12
X = np.eye(64, 1024, dtype=np.float32)
RILLET = sys.executable, "-m", "rillet"


def save(path, text, weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)


def save_layer(path, weights=WEIGHTS):
    save(path, "g (float[64,1024] x) => (y) { y = MatMul(x, w) }", weights)


def save_gain(path, name="y"):
    save(path, f'g (float[T] x) => (float[T] "{name}") {{ "{name}" = Mul(x, w) }}', np.float32(1))


def result(program):
    return program.run({"x": X})["y"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RILLET_CACHE", str(tmp_path / "caché ж"))
    return tmp_path / "caché ж"


def test_code_and_mapped_weights_are_cached_and_evicted(folder, monkeypatch):
    save_layer("m.onnx")
    rillet.load("m.onnx").compile()
    monkeypatch.setattr(compiler, "compile_graph", None)
    program, (pack,) = rillet.load("m.onnx").compile(), folder.glob("*.weights")
    if sys.platform == "win32":
        with pytest.raises(PermissionError):
            pack.open("r+b")
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    cache.make_room(folder, 1 << 40)
    np.testing.assert_array_equal(result(program), WEIGHTS[:64])
    del program
    gc.collect()
    cache.make_room(folder, 1 << 40)
    assert not list(folder.iterdir())


def test_a_folder_that_others_can_write_to_is_not_used(monkeypatch):
    if "RILLET_OPEN_FOLDER" not in os.environ:
        pytest.skip(".ci/hosts makes this folder")
    monkeypatch.setenv("RILLET_CACHE", os.environ["RILLET_OPEN_FOLDER"])
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert cache.trusted_folder() is None


def test_a_loaded_models_file_can_be_replaced_and_deleted(monkeypatch):
    monkeypatch.setattr(sources, "_LARGEST_KEPT", 0)
    save_layer("m.onnx")
    model = rillet.load("m.onnx")
    rillet.trace(lambda x: {"y": -x}, {"x": "2"}).save("m.onnx")
    Path("m.onnx").unlink()
    np.testing.assert_array_equal(result(model.compile()), WEIGHTS[:64])


def test_a_program_with_threads_runs_in_a_spawned_process():
    save_layer("m.onnx")
    program = rillet.load("m.onnx").compile(threads=2)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(program.run, [{"x": X}])["y"], WEIGHTS[:64])
    np.testing.assert_array_equal(result(program), WEIGHTS[:64])


def test_pipes_carry_every_byte_and_may_be_closed_early():
    """Text mode would change 0x0A, and stop at 0x1A."""
    save_gain("m.onnx")
    content = bytes(range(256)) * 8
    command = *RILLET, "stream", "m.onnx", "-", "--along", "T", "--save", "-"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(content)
        process.stdin.flush()
        assert process.stdout.read(len(content)) == content
        process.stdout.close()
        process.stdin.write(content)
        process.stdin.close()
        assert b"error" not in process.stderr.read().lower()


def test_an_audio_file_is_streamed_with_names_beyond_the_code_page():
    soundfile = pytest.importorskip("soundfile")
    save_gain("m.onnx", "出力")
    samples = np.arange(-3000, 3000, dtype=np.int16)
    soundfile.write("音.wav", samples, 8000)
    command = *RILLET, "stream", "m.onnx", "音.wav", "--along", "T", "--save", "響.wav"
    done = subprocess.run(command, input=b"", capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(soundfile.read("響.wav", dtype="int16")[0], samples)


def sid(text):
    authority, *rest = map(int, text.split("-")[2:])
    return bytes([1, len(rest)]) + authority.to_bytes(6) + np.array(rest, "<u4").tobytes()


USER, OTHER, SYSTEM, ADMINISTRATORS, USERS = (
    "S-1-5-21-7-1001",
    "S-1-5-21-7-1002",
    "S-1-5-18",
    "S-1-5-32-544",
    "S-1-5-32-545",
)
FULL, READ, ALLOW, DENY = 0x1F01FF, 0x1200A9, 0, 1
PROFILE = [(ALLOW, FULL, who) for who in (SYSTEM, ADMINISTRATORS, USER)]


@pytest.mark.parametrize(
    ("owner", "entries", "is_private"),
    [
        (USER, PROFILE, True),
        (ADMINISTRATORS, [*PROFILE, (ALLOW, READ, USERS), (ALLOW, 1 << 28, "S-1-3-0"), (DENY, FULL, OTHER)], True),
        (USER, [(ALLOW, FULL, "S-1-3-4")], True),
        (OTHER, PROFILE, False),
        (USER, None, False),
        (USER, [*PROFILE, (9, FULL, USERS)], False),
        *((USER, [*PROFILE, (ALLOW, 1 << bit, USERS)], False) for bit in (1, 2, 6, 16, 18, 19, 28, 30)),
    ],
)
def test_the_rule_for_windows_access_lists(owner, entries, is_private):
    aces = b"".join(
        bytes([kind, 3, 8 + len(sid(who)), 0]) + rights.to_bytes(4, "little") + sid(who)
        for kind, rights, who in entries or ()
    )
    acl = b"" if entries is None else np.array([2, 8 + len(aces), len(entries), 0], "<u2").tobytes() + aces
    header = b"\1\0\4\x80" + np.array([20, 0, 0, 20 + len(sid(owner)) if acl else 0], "<u4").tobytes()
    assert ownership.is_private(header + sid(owner) + acl, sid(USER)) == is_private
