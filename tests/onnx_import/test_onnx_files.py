"""Sources, stored tensors, cutting, and what bad files are told."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_harness import check, evaluate, floats, ints, noise, parse, single, typed

import rillet
from rillet.formats.sources import ModelFile

X, W = noise(2, 3), noise(3, 3)
PRODUCT = np.maximum(X @ W, 0)


def network():
    return parse(
        "g (float[N,3] x, float[N,3] z) => (float[N,3] y) { p = MatMul(x, w) hidden = Relu(p) y = Add(hidden, z) }", w=W
    )


def check_network(source):
    check(source, {"x": X, "z": X}, [PRODUCT + X])


def save_apart(folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(network(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


def test_every_kind_of_source(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    for source in (network(), network().SerializeToString(), tmp_path / "m.onnx", str(tmp_path / "m.onnx")):
        check_network(source)


def test_external_data_through_the_links_of_a_hub_cache(tmp_path):
    snapshot = tmp_path / "snapshot"
    check_network(save_apart(snapshot))
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    check_network(snapshot / "m.onnx")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path = save_apart(tmp_path / "model")
    outside = path.with_suffix(".data").rename(tmp_path / "m.data")
    path.with_suffix(".data").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    location = {"parent": "../m.data", "absolute": str(outside), "link": "m.data"}[way]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(rillet.LoadError, match="outside its folder"):
        rillet.load(path)


def test_external_data_that_cannot_be_read(tmp_path):
    path = save_apart(tmp_path)
    with pytest.raises(rillet.LoadError, match="by its path"):
        rillet.load(path.read_bytes())
    path.with_suffix(".data").write_bytes(b"short")
    with pytest.raises(rillet.LoadError, match=r'"w".*cut short'):
        rillet.load(path)
    path.with_suffix(".data").unlink()
    with pytest.raises(rillet.LoadError, match=r'"w".*missing'):
        rillet.load(path)


@pytest.mark.parametrize(
    ("address", "place", "file"),
    [
        ("owner/repo/onnx/m.onnx", ("model", None), "m.onnx"),
        ("owner/repo@v2/onnx/m.onnx", ("model", "v2"), "m.onnx"),
        ("owner/repo/onnx/m@2.onnx", ("model", None), "m@2.onnx"),
        ("models/owner/repo@refs/pr/3/onnx/m.onnx", ("model", "refs/pr/3"), "m.onnx"),
        ("datasets/owner/repo@a%2Fb/onnx/m.onnx", ("dataset", "a/b"), "m.onnx"),
    ],
)
def test_hub_addresses_fetch_external_data_too(tmp_path, monkeypatch, address, place, file):
    save_apart(tmp_path / "onnx").rename(tmp_path / "onnx" / file)
    asked = set()

    def download(repository, file, repo_type, revision):
        asked.add((repository, file, repo_type, revision))
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    check_network(f"hf://{address}")
    assert asked == {("owner/repo", f"onnx/{name}", *place) for name in (file, "m.data")}


def hub_cache(root, shared):
    """The snapshot's folder. The files named in `shared` are in the blobs of all repositories."""
    repository = root / "models--owner--repo"
    snapshot = save_apart(repository / "snapshots" / "0123" / "onnx").parent
    (repository / "blobs").mkdir()
    for name, digest in (("m.onnx", "ab" * 32), ("m.data", "cd" * 32)):
        blob = (snapshot / name).rename(repository / "blobs" / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
        if name in shared:
            (root / "blobs" / digest[:2]).mkdir(parents=True)
            blob.rename(root / "blobs" / digest[:2] / digest)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return snapshot


@pytest.mark.parametrize("shared", [(), ("m.onnx",), ("m.data",), ("m.onnx", "m.data")])
def test_blobs_that_the_hub_shares_between_repositories(tmp_path, shared):
    snapshot = hub_cache(tmp_path / "hub", shared)
    check_network(snapshot / "m.onnx")
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).symlink_to(snapshot / name)
    check_network(tmp_path / "m.onnx")


@pytest.mark.parametrize("link", ["snapshots/0123/onnx/m.data", f"blobs/{'cd' * 32}"])
@pytest.mark.parametrize("target", ["token", "hub/blobs/token", "hub/models--other--repo/blobs/cd"])
def test_the_hubs_layout_leads_nowhere_else(tmp_path, link, target):
    snapshot = hub_cache(tmp_path / "hub", ("m.onnx", "m.data"))
    (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / target).write_bytes(W.tobytes())
    (snapshot.parents[2] / link).unlink()
    (snapshot.parents[2] / link).symlink_to(tmp_path / target)
    with pytest.raises(rillet.LoadError, match="outside its folder"):
        rillet.load(snapshot / "m.onnx")


def test_an_external_tensor_of_no_bytes(tmp_path):
    text = "g (float[2,3] x) => (float[2,3] y) { w2 = Concat<axis = 0>(nothing, w) y = MatMul(x, w2) }"
    model = parse(text, nothing=np.zeros((0, 3), np.float32), w=W)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    check(tmp_path / "m.onnx", {"x": X}, [X @ W])


@pytest.mark.parametrize("place", ["graph", "branch", "function"])
def test_blank_outputs_are_absent(place):
    names = ["x", "ones", "ones", "ones", "ones"]
    nodes, opsets = [helper.make_node("BatchNormalization", names, ["n", "", "", "", ""])], [helper.make_opsetid("", 9)]
    functions = [helper.make_function("local", "F", names[:2], ["n"], nodes, opsets)] if place == "function" else []
    branch = helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="n")])
    outer = {
        "graph": [*nodes, helper.make_node("Identity", ["n"], ["y"])],
        "branch": [helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)],
        "function": [helper.make_node("F", names[:2], ["y", ""], domain="local")],
    }
    model = parse("g (float[2,3] x) => (float[2,3] y) { }", opset=9, ones=np.ones(3, np.float32), yes=True)
    model.graph.node.extend(outer[place])
    model.functions.extend(functions)
    check(model, {"x": X}, [(X - 1) / np.sqrt(np.float32(1 + 1e-5)) + 1])


def test_a_blank_output_of_a_split_is_still_a_part():
    model = parse("g (float[2,3] x) => (float[2,1] y) { }", opset=13)
    model.graph.node.append(helper.make_node("Split", ["x"], ["", "y", ""], axis=1))
    check(model, {"x": X}, [X[:, 1:2]])


def test_hub_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(rillet.LoadError, match=r'pip install "\.\[hub\]"'):
        rillet.load("hf://owner/repo/m.onnx")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("no/such.onnx", "no such file"),
        (".", "is a folder"),
        ("hf://owner", "hf://owner/repo/file"),
        (42, "cannot load.*int"),
    ],
)
def test_what_is_not_a_model(source, message):
    with pytest.raises(rillet.LoadError, match=message):
        rillet.load(source)


def test_a_file_cut_short_anywhere_is_refused():
    content = single("MatMul", X, W).SerializeToString()
    for length in range(len(content)):
        with pytest.raises(rillet.LoadError):
            ModelFile(content[:length]).open()


def test_a_damaged_file_raises_only_rillet_errors():
    content = single("Conv", noise(1, 1, 4), noise(1, 1, 2), pads=[1, 0], auto_pad="NOTSET").SerializeToString()
    refused = 0
    for position in range(len(content)):
        for byte in (0, 2, 8, 0x7F, 0xFF):
            try:
                reader, _ = ModelFile(content[:position] + bytes([byte]) + content[position + 1 :]).open()
                reader.build(dict.fromkeys(reader.inputs, rillet.Fact(X.dtype, (1, 1, 4))), {})
            except rillet.Error:
                refused += 1
    assert refused


def test_an_initializer_listed_as_an_input_is_constant_unless_named():
    model = network()
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [3, 3]))
    check_network(model)
    check(model, {"x": X, "z": X, "w": W * 2}, [PRODUCT * 2 + X], inputs={"w": "3,3"})


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])])
def test_sparse_initializer(indices):
    model = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(floats(4, 5), "w")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3]))
    check(model, {"x": X}, [X + floats([0, 4, 0], [0, 0, 5])])


def test_a_long_chain_in_the_wrong_order():
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in reversed(range(3000)))
    (y,) = evaluate(parse(f"g (float[2,3] t0) => (float[2,3] t3000) {{ {nodes} }}"), {"t0": X})
    np.testing.assert_array_equal(y, X)


def test_cutting_drops_what_is_unused():
    check(network(), {"x": X}, [PRODUCT], outputs=["hidden"])
    check(network(), {"z": X, "hidden": X}, [X + X], inputs={"hidden": "N,3"})
    assert list(ModelFile(network()).open({"hidden": "N,3"})[0].inputs) == ["z", "hidden"]


def test_cutting_at_one_output_of_a_node():
    model = parse("g (float[4] x) => (float[2] y) { a, b = Split<num_outputs=2>(x) y = Sub(a, b) }")
    check(model, {"x": floats(1, 2, 3, 4), "b": floats(1, 1)}, [floats(0, 1)], inputs={"b": "2"})


def test_unsupported_operators_are_listed_at_once_and_can_be_cut_away():
    model = parse("g (float[2,3] x) => (float y) { a = local.Odd(x) b = Neg(a) c = Rare(b) y = local.Odd(c) }")
    with pytest.raises(rillet.LoadError, match=r'Rare \(at "c"\), local.Odd \(at "a" and 1 more\).*outputs='):
        rillet.load(model)
    with pytest.raises(rillet.LoadError, match='dtype of "a"'):
        rillet.load(model, inputs={"a": "2,3"}, outputs=["b"])
    check(model, {"a": X}, [-X], inputs={"a": "2,3,f32"}, outputs=["b"])


def test_a_future_opset_is_no_reason_to_refuse():
    check(single("Relu", X, opset=999), {"x": X}, [np.maximum(X, 0)])


def test_dim_names_are_labels():
    labels = ["N", "p2o.Dim.0", "?", "unk__7", "floor(W/2)", "#0", -1, None, 3]
    model = parse("g (float x) => (float[5] y) { y = Neg(x) }")
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, labels))
    assert str(typed(model).outputs[0].fact) == "N,p2o.Dim.0,x[2],x[3],x[4],x[5],x[6],x[7],3,f32"


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({"outputs": ["hiden"]}, 'Did you mean "hidden"'),
        ({"inputs": {"input": "1,3"}}, 'Its inputs are "x", "z"'),
        ({"outputs": "y"}, "list of names"),
        ({"outputs": []}, "no outputs"),
        ({"inputs": {"x": (1, 3)}}, "To state a shape, give a string"),
    ],
)
def test_a_bad_cut(cut, message):
    with pytest.raises(rillet.LoadError, match=message):
        rillet.load(network(), **cut)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu<slope=1.0>(x)", "attribute slope"),
        ("y = Relu<opset=1>(x)", "attribute opset"),
        ("y = Swish<beta=1.0>(x)", "attribute beta"),
        ('y = Softmax<axis="last">(x)', "axis is of type string"),
        ("y = Softmax<axis=2>(x)", "no axis 2"),
        ("y = Cast(x)", "lacks the attribute to"),
        ("y = Cast<to=8>(x)", "strings"),
        ("y = Add(x)", "lacks input 1"),
        ("y = Relu(x, x)", "takes at most 1"),
        ("y, z = Relu(x)", "2 outputs"),
        ("y = MatMul(x, x)", "cannot multiply"),
        ("y = Reshape(x, x)", "must be integers"),
        ('y = Gelu<approximate="fast">(x)', "not one of none, tanh"),
        ("s = SequenceConstruct(x) y = Relu(s)", "cannot take a sequence"),
        ("y = Relu(nothing)", '"nothing", which nothing makes'),
        ("y = Relu(x) y = Neg(x)", "two nodes make"),
        ("y = Add(x, y)", "its own output"),
    ],
)
def test_a_malformed_node_is_named(nodes, message):
    with pytest.raises(rillet.Error, match=message) as error:
        rillet.load(parse(f"g (float[2,3] x) => (float[2,3] y) {{ {nodes} }}", opset=24))
    assert '"y"' in str(error.value)


def wide_network():
    """Its weights are large enough to be left in the file: one as raw data, one listed, and one that is not read."""
    w, v = noise(3, 2000), noise(2000, 3)
    model = parse("g (float[N,3] x) => (float[N,3] y) { h = MatMul(x, w) y = MatMul(h, v) }", unread=-w, w=w)
    model.graph.initializer.append(helper.make_tensor("v", onnx.TensorProto.FLOAT, v.shape, v.ravel()))
    return model, X @ w @ v


def test_weights_are_read_from_a_large_file_one_by_one(tmp_path, monkeypatch):
    monkeypatch.setattr("rillet.formats.sources._LARGEST_KEPT", 0)
    model, wanted = wide_network()
    unknown_fields = b"\xf9\x07" + bytes(8) + b"\xfd\x07" + bytes(4)
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString() + unknown_fields)
    check(path, {"x": X}, [wanted])
    assert ModelFile(path).message(needs_weights=False).ByteSize() < model.ByteSize() / 2
    assert ModelFile(path).paths(ModelFile(path).open()[0].locations) == [path]
    for size in (model.ByteSize() // 2, 3):
        path.write_bytes(model.SerializeToString()[:size])
        with pytest.raises(rillet.LoadError, match="cut short"):
            rillet.load(path)
