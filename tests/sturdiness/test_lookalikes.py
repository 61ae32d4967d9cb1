"""A file that is no model is told by its content. Each is laid out as its own library writes it."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest

import rillet


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def saved(save):
    save(content := io.BytesIO(), np.zeros(3))
    return content.getvalue()


HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode().ljust(264)
FILES = [
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\nsize 12\r\n"),
    ("PyTorch checkpoint", zipped({"model/data.pkl": pickle.dumps({}, 2), "model/version": "3"})),
    ("PyTorch checkpoint", pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2)),
    ("PyTorch .pt2 archive", zipped({"m/data/weights/weight_0": "", "m/archive_format": "pt2"})),
    ("in onnxruntime's own .ort format", struct.pack("<I4s", 20, b"ORTM") + bytes(32)),
    ("Python pickle", pickle.dumps({"w": np.zeros(3)})),
    ("safetensors", struct.pack("<Q", len(HEADER)) + HEADER + bytes(4)),
    ("web page", b'\n\n\n\n\n\n<!DOCTYPE html>\n<html lang="en">'),
    ("web page", b"\xef\xbb\xbf<HTML><body>Not found</body></HTML>"),
    ("Keras file", zipped({"metadata.json": '{"keras_version": "3.8.0"}', "config.json": "{}"})),
    ("HDF5 file, as Keras writes", b"\x89HDF\r\n\x1a\n" + bytes(64)),
    ("GGUF", b"GGUF" + struct.pack("<IQQ", 3, 0, 0)),
    ("NumPy file", saved(np.save)),
    ("NumPy file", saved(np.savez)),
    ("archive", zipped({"model.onnx": "x"})),
    ("archive", gzip.compress(b"x", mtime=0)),
    ("JSON", b'{\n  "architectures": []\n}'),
]


@pytest.mark.parametrize(("kind", "content"), FILES, ids=[kind for kind, _ in FILES])
def test_it_is_told_what_it_is(kind, content, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    (path := tmp_path / "mödel one.ONNX").write_bytes(content)
    with pytest.raises(rillet.LoadError, match=f'mödel one.ONNX" is (an? )?{kind}'):
        rillet.load(path)
