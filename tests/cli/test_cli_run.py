import errno
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, parser

X = np.arange(6, dtype=np.float32).reshape(2, 3) + 1


def save_named(path, arrays):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, x in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, x)


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(
    "stored", [X, X.astype(">f4"), np.asfortranarray(X), np.asfortranarray(X).astype(">f8"), X[:0]]
)
def test_arrays_as_they_are_stored(cli, negation, stored):
    np.save("x.npy", stored)
    assert cli("run", "m.onnx", "x.npy", "--save", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), -stored.astype(np.float32), strict=True)


def test_upper_case_extensions(cli, negation):
    save_named("IN.NPZ", {"x": X})
    assert cli("run", "m.onnx", "IN.NPZ", "--save", "Y.NPY").status == 0
    assert cli("run", "m.onnx", "Y.NPY", "--save", "OUT.NPZ").status == 0
    assert files() == ["IN.NPZ", "OUT.NPZ", "Y.NPY", "m.onnx"]
    np.testing.assert_array_equal(np.load("OUT.NPZ")["y"], X)


@pytest.mark.parametrize("name", ["/a/b:0", "file", "allow_pickle", "a=b", "w.npy", "größe [1], 2"])
def test_odd_names_in_and_out(cli, save_model, name):
    save_model([("Neg", ["x"], name)], {"x": ["T", 3]}, [name])
    np.save("x=1.npy", X)
    assert cli("run", "m.onnx", "x=x=1.npy", "--save", "mid.npz").status == 0
    assert np.load("mid.npz").files == [name]

    save_model([("Neg", [name], "y")], {name: ["T", 3]}, ["y"])
    np.save("lr=1.npy", -X)
    for feed in ("mid.npz", f"{name}=lr=1.npy", "lr=1.npy"):
        assert cli("run", "m.onnx", feed, "--input", f"{name}=2,3", "--save", "y.npy").status == 0
        np.testing.assert_array_equal(np.load("y.npy"), X)


def test_feeds_from_several_files(cli, sum_and_difference):
    np.savez("a.npz", a=X * 3)
    np.save("b.npy", X)
    outcome = cli("run", "m.onnx", "a.npz", "b=b.npy", "--threads", "2", "--save", "out.npz")
    assert outcome.rows[1:] == [["sum", "2,3,f32", "4.0", "24.0"], ["difference", "2,3,f32", "2.0", "12.0"]]
    np.testing.assert_equal(dict(np.load("out.npz")), {"sum": X * 4, "difference": X * 2})


def test_cutting_the_model(cli, save_model):
    save_model([("Exp", ["x"], "a"), ("Neg", ["a"], "b"), ("Exp", ["b"], "y")], {"x": ["T", 3]}, ["y"])
    np.save("a.npy", X)
    assert cli("run", "m.onnx", "a.npy", "--input", "a=T,3", "--output", "b", "--save", "b.npy").status == 0
    np.testing.assert_array_equal(np.load("b.npy"), -X)


def test_bfloat16_is_saved_as_float32(cli, save_model):
    save_model([("Cast", ["x"], "y", {"to": TensorProto.BFLOAT16})], {"x": [2, 3]}, ["y"])
    np.save("x.npy", X)
    assert cli("run", "m.onnx", "x.npy", "--save", "y.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), X, strict=True)


class Witness:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("feed", ["objects.npy", "objects.npz", "pickle.npy"])
def test_nothing_is_unpickled(cli, negation, feed):
    objects = np.array([Witness()])
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    objects.dump("pickle.npy")
    cli("run", "m.onnx", feed).refused(feed, "plain numbers")
    assert "unpickled" not in files()


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
@pytest.mark.parametrize("kept", [0, 3, 20, -4])
def test_truncated_feeds(cli, negation, name, kept):
    np.save("x.npy", X)
    np.savez_compressed("x.npz", x=X)
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    cli("run", "m.onnx", name).refused(f'cannot read "{name}"')


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("", 'no array was fed for "a"'),
        ("x.npy", "say which input"),
        ("c=x.npy", 'Its inputs are "a", "b"'),
        ("a=none.npy", "No such file"),
        ("a=.", 'cannot read "."'),
        ("a=ab.npz", 'Leave out "a="'),
        ("ab.npz a=x.npy", '"a" is fed twice'),
        ("a=x.npy b=integers.npy", '"b" holds int64'),
        ("a=x.npy b=wide.npy", '"b" has shape [3, 2]'),
        ("ab.npz --save out.npy", "there are 2 outputs"),
        ("ab.npz --save out.txt", "must end in .npz"),
        ("ab.npz --save none/out.npz", 'no folder "none"'),
        ("ab.npz --input a", 'cannot read --input "a"'),
        ("ab.npz --input a=2,3 --input a=2,3", "twice"),
        ("ab.npz --output total", '"total"'),
    ],
)
def test_mistakes_are_named(cli, sum_and_difference, arguments, phrase):
    np.save("x.npy", X)
    np.save("integers.npy", X.astype(np.int64))
    np.save("wide.npy", X.T)
    np.savez("ab.npz", a=X, b=X)
    before = files()
    cli("run", "m.onnx", *arguments.split()).refused(phrase)
    assert files() == before


def test_a_failed_write_keeps_the_old_file(cli, sum_and_difference, monkeypatch):
    np.savez("ab.npz", a=X, b=X)
    Path("out.npz").write_bytes(b"old")

    def fill_the_disk(file, *_, **__):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", fill_the_disk)
    cli("run", "m.onnx", "ab.npz", "--save", "out.npz").refused('cannot write "out.npz": No space')
    assert Path("out.npz").read_bytes() == b"old"
    assert files() == ["ab.npz", "m.onnx", "out.npz"]


def test_saving_through_a_link_keeps_the_link(cli, negation):
    np.save("x.npy", X)
    Path("link.npy").symlink_to("y.npy")
    assert cli("run", "m.onnx", "x.npy", "--save", "link.npy").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), -X)


def test_strings_and_dicts(cli):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["ai.onnx.ml" : 3]>
        fruit (string[N] colour) => (string[N] label, seq(map(string, float)) chances) {
            hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "green"]> (colour)
            label, scores = ai.onnx.ml.LinearClassifier <
                classlabels_strings = ["pear", "apple"], coefficients = [0.0, 2.0, 3.0, 0.0], intercepts = [1.0, 0.0]
            > (hot)
            chances = ai.onnx.ml.ZipMap <classlabels_strings = ["pear", "apple"]> (scores)
        }
    """)
    Path("m.onnx").write_bytes(model.SerializeToString())
    np.save("x.npy", ["red", "blue", "green"])
    assert cli("run", "m.onnx", "x.npy", "--save", "y.npz").status == 0
    saved = {name: x.tolist() for name, x in np.load("y.npz").items()}
    assert saved == {"label": ["apple", "pear", "pear"], "chances": [[1, 3], [1, 0], [3, 0]]}
    assert cli("compare", "m.onnx", "x.npy", "--against", "onnxruntime").out.count("agrees") == 3
