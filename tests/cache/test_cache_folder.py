"""The folder and its files: damage, size, settings and sharing."""

import errno
import os
import pickle
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from cache_harness import WEIGHTS, X, assert_right, printed, start

import rillet
from rillet.driver import cache

RUN = 'print(rillet.load("m.onnx").compile().run({"x": np.arange(24.0).reshape(3, 8)})["y"].tolist())'
DIE_WHILE_WRITING = """
import os, pathlib
rillet.load("m.onnx")
pathlib.Path.replace = lambda part, _: (os.truncate(part, 100), os.kill(os.getpid(), 9))
"""
MEGABYTE = bytes(1 << 20)


@dataclass
class Stranger:
    name: str


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content + b"\0",
        lambda content: flipped(content, len(content) - 1),
        lambda content: bytes(len(content)),
        lambda content: pickle.dumps(Stranger("x")),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, compiled, damage):
    rillet.load("m.onnx").compile()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        assert_right(rillet.load("m.onnx").compile())
        assert len(compiled) == 2


def test_damage_at_any_byte_is_a_miss(folder):
    cache.store(["key"], {"code": b"abc", "weights": np.arange(3)})
    (path,) = folder.iterdir()
    content = path.read_bytes()
    for at in range(len(content)):
        for damaged in (content[:at], flipped(content, at)):
            path.write_bytes(damaged)
            assert cache.fetch(["key"]) is None
    path.write_bytes(content)
    assert cache.fetch(["key"])["weights"].tolist() == [0, 1, 2]


def test_no_entry_passes_for_another(folder):
    cache.store(["a"], 1)
    cache._path_of(["a"]).replace(cache._path_of(["b"]))
    assert cache.fetch(["b"]) is None


def test_only_plain_data_and_listed_classes_are_kept():
    for value in (Stranger("x"), print, np.array([None])):
        cache.store(["key"], [value])
        assert cache.fetch(["key"]) is None
    cache.store(["key"], Stranger("x"), [Stranger])
    assert (cache.fetch(["key"]), cache.fetch(["key"], [Stranger])) == (None, Stranger("x"))


def test_the_size_is_bounded_and_what_is_used_stays(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 5 << 20)
    cache.store(["favourite"], MEGABYTE)
    (folder / "notes.txt").write_text("the user's")
    (folder / f"{'0' * 64}.left_over.part").write_bytes(MEGABYTE)
    for i in range(12):
        for path in folder.iterdir():  # the clock of a file system is coarse
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        assert cache.fetch(["favourite"]) == MEGABYTE
        cache.store([i], MEGABYTE)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.MOST_BYTES
    cache.store(["too big"], MEGABYTE * 6)
    assert [i for i in (*range(12), "too big") if cache.fetch([i])] == [9, 10, 11]
    assert {path.suffix for path in folder.iterdir()} == {".entry", ".txt"}


@pytest.mark.parametrize("setting", ["off", "OFF", "0"])
def test_it_can_be_turned_off(compiled, monkeypatch, setting):
    monkeypatch.setenv("RILLET_CACHE", setting)
    for _ in range(2):
        assert_right(rillet.load("m.onnx").compile())
    assert (len(compiled), os.listdir()) == (2, ["m.onnx"])  # noqa: PTH208


@pytest.mark.skipif(sys.platform != "linux", reason="each system has its own place")
@pytest.mark.parametrize(("setting", "place"), [("", ".cache/rillet"), ("~/a b/c", "a b/c")])
def test_where_it_is(monkeypatch, tmp_path, setting, place):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RILLET_CACHE", setting)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    rillet.load("m.onnx")
    assert list(Path(place).glob("*.entry"))


def refuse(code):
    """Permissions would not stop root."""

    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


def test_a_read_only_home_still_works(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RILLET_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os, "mkdir", refuse(errno.EROFS))
    assert_right(rillet.load("m.onnx").compile())


def test_a_file_in_the_folders_place_is_left_alone(folder):
    folder.write_text("the user's")
    assert_right(rillet.load("m.onnx").compile())
    assert folder.read_text() == "the user's"


def test_a_read_only_cache_is_still_read(compiled, monkeypatch):
    rillet.load("m.onnx").compile()
    for module, name in ((os, "utime"), (os, "mkdir"), (cache, "_write")):
        monkeypatch.setattr(module, name, refuse(errno.EROFS))
    assert_right(rillet.load("m.onnx").compile())
    assert len(compiled) == 1
    assert_right(rillet.load("m.onnx", inputs={"x": "3,8"}).compile())


def test_a_full_disk_leaves_nothing(folder, monkeypatch):
    monkeypatch.setattr(Path, "replace", refuse(errno.ENOSPC))
    assert_right(rillet.load("m.onnx").compile())
    assert not list(folder.iterdir())


def test_code_that_others_could_have_written_is_not_run(folder, compiled):
    rillet.load("m.onnx").compile()
    for path in folder.iterdir():
        path.chmod(0o666)
    rillet.load("m.onnx").compile()
    folder.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert_right(rillet.load("m.onnx").compile())
    assert len(compiled) == 3


def test_processes_share_one_cache_even_if_one_is_killed(folder, compiled):
    with start(DIE_WHILE_WRITING + RUN) as victim:
        assert victim.wait() == -signal.SIGKILL
    assert len(list(folder.glob("*.part"))) == 1
    for process in [start(RUN) for _ in range(3)]:
        assert printed(process) == [str(np.maximum(X @ WEIGHTS, 0).tolist())]
    assert_right(rillet.load("m.onnx").compile())
    assert not compiled


def test_a_reader_never_sees_half_of_a_write():
    script = "print(flush=True)\nfor i in range(100): rillet.driver.cache.store(['key'], np.full(1 << 16, i))"
    cache.store(["key"], np.zeros(1 << 16))
    with start(script) as writer:
        writer.stdout.readline()
        while writer.poll() is None:
            assert np.ptp(cache.fetch(["key"])) == 0
    assert cache.fetch(["key"])[0] == 99


AS_NOBODY = """
import os, warnings
rillet.load("m.onnx").compile()  # imports all that is needed, since Python itself may be in root's home
rillet.driver.compiler.compile_graph = lambda *_: sys.exit(print("compiled", len(seen) > 0))
os.setuid(65534)
with warnings.catch_warnings(record=True) as seen:
    rillet.load("m.onnx").compile()
print("cached", len(seen) > 0)
"""


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(
    ("umask", "outcome"), [(0o022, "cached False"), (0o000, "cached False"), (0o077, "compiled True")]
)
def test_another_user_reads_the_cache_that_root_filled_or_is_warned(tmp_path, umask, outcome):
    with tempfile.TemporaryDirectory() as image:
        Path(image).chmod(0o755)
        shutil.copyfile("m.onnx", Path(image, "m.onnx"))
        Path(image, "m.onnx").chmod(0o644)
        prelude = f"import os; os.chdir({image!r}); os.umask({umask})"
        assert printed(start(prelude + AS_NOBODY, RILLET_CACHE=f"{image}/cache")) == [outcome]


def test_the_default_cache_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("RILLET_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    rillet.load("m.onnx")
    assert {(p.stat().st_mode | p.parent.stat().st_mode) & 0o77 for p in Path("home").rglob("*.entry")} == {0}
