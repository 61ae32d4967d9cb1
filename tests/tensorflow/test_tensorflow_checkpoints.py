"""A SavedModel's variables: slices, checksums and the cache."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from graph_builder import FLOAT, Builder, normal
from tensorboard.compat.proto import types_pb2
from tensorboard.summary.writer.record_writer import masked_crc32c

import rillet
from rillet.formats.tensorflow.messages import BundleEntry, BundleHeader, SavedModel

RECORDED = Path(__file__).parent / "recorded" / "two_signatures"
W = normal(70, 3)
# A slice's key after the name and the rank, the extents that the tensor's entry lists, and its elements.
TOP = b"\x80\xc0\x42\x80\x7f", b"\n\x02\x10\x42\n\x00", W[:66]
BOTTOM = b"\xc0\x42\x84\x80\x7f", b"\n\x04\x08\x42\x10\x04\n\x00", W[66:]


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def table(entries):
    content = b""

    def block(pairs):
        nonlocal content
        body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in pairs) + struct.pack("<II", 0, 1)
        handle = varint(len(content)) + varint(len(body))
        content += body + b"\0" + struct.pack("<I", masked_crc32c(body + b"\0"))
        return handle

    data = block(sorted(entries.items()))
    footer = block([]) + block([(b"\xff", data)])
    return content + footer.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)


def entry(shape, **fields):
    dims = {"dim": [{"size": size} for size in shape]}
    return BundleEntry(dtype=types_pb2.DT_FLOAT, shape=dims, **fields).SerializeToString()


def save(folder, slices, part=""):
    """The model gives its variable, which is `part` of the tensor "w". Each slice has a shard."""
    (folder / "variables").mkdir(exist_ok=True)
    entries = {b"": BundleHeader(num_shards=len(slices)).SerializeToString()}
    entries[b"w"] = entry(W.shape, slices=[extents for _, extents, _ in slices])
    for shard, (key, _, x) in enumerate(slices):
        (folder / f"variables/variables.data-{shard:05}-of-{len(slices):05}").write_bytes(x.tobytes())
        entries[b"\0w\0\1\1\2" + key] = entry(x.shape, shard_id=shard, size=x.nbytes, crc32c=masked_crc32c(x.tobytes()))
    (folder / "variables/variables.index").write_bytes(table(entries))
    g = Builder()
    for name, text in (("file", ""), ("names", "w"), ("parts", part)):
        tensor = g.node(g.Const(name=name, dtype=np.dtype(object))).attr["value"].tensor
        tensor.dtype = types_pb2.DT_STRING
        tensor.tensor_shape.dim.add(size=1)
        tensor.string_val.append(text.encode())
    g.Mul(g.VariableV2(name="v", dtype=FLOAT, shape=None), g.input("x", ()), name="y")
    g.NoOp("^" + g.Assign("v", g.RestoreV2("file", "names", "parts")), name="restore")
    saved = SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add(graph_def=g.graph, saver_def={"restore_op_name": "restore"})
    meta.meta_info_def.tags.append("serve")
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def variable(folder):
    return rillet.load(folder, outputs=["y"])(np.float32(1))["y"]


@pytest.mark.parametrize(
    ("part", "expected"), [("", W), ("70 3 66,4:-", W[66:]), ("70 3 60,8:1,2", W[60:68, 1:]), ("70 3 -:0,1", W[:, :1])]
)
def test_a_variable_is_any_part_of_a_tensor_in_slices(tmp_path, part, expected):
    save(tmp_path, [BOTTOM, TOP], part)
    np.testing.assert_array_equal(variable(tmp_path), expected)


@pytest.mark.parametrize(
    ("slices", "part"),
    [
        ([TOP], ""),
        ([TOP, (b"\x80\x84\x80\x7f", b"\n\x02\x10\x04\n\x00", W[:4])], ""),
        ([TOP, BOTTOM], "70 3 68,4:-"),
        ([TOP, BOTTOM], "71 3 0,4:-"),
    ],
)
def test_slices_that_do_not_fit_are_refused(tmp_path, slices, part):
    save(tmp_path, slices, part)
    with pytest.raises(rillet.LoadError, match=r'"v".*damaged'):
        variable(tmp_path)


def test_the_cache_follows_the_variables_into_other_shards(tmp_path):
    save(tmp_path, [TOP, BOTTOM])
    np.testing.assert_array_equal(variable(tmp_path), W)
    save(tmp_path, [(b"\x80\xc0\x46\x80\x7f", b"\n\x02\x10\x46\n\x00", -W)])
    np.testing.assert_array_equal(variable(tmp_path), -W)


@pytest.mark.parametrize("file", ["variables.index", "variables.data-00000-of-00001"])
def test_a_flipped_bit_is_refused_on_a_warm_cache(tmp_path, file):
    path = Path(shutil.copytree(RECORDED, tmp_path / "m")) / "variables" / file
    rillet.load(tmp_path / "m").compile()
    content = path.read_bytes()
    start = content.find(np.float32([3, 5]).tobytes())
    for at in range(0, len(content) - 48, 7) if file.endswith("index") else range(start, start + 8):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(rillet.LoadError, match="checksum"):
            rillet.load(tmp_path / "m")


def test_a_model_outlives_its_folder_cold_or_warm(tmp_path, monkeypatch):
    monkeypatch.setenv("RILLET_CACHE", str(tmp_path / "cache"))
    for storage in ("f32", "f16"):
        model = rillet.load(shutil.copytree(RECORDED, tmp_path / "m"))
        shutil.rmtree(tmp_path / "m")
        assert model.compile(weights=storage).run({"x": np.ones(2, np.float32)})["y"].tolist() == [3, 5]
