"""Names, cuts, signatures and storage; and files that must be refused."""

import os
import subprocess
import sys

import numpy as np
import pytest
from test_tflite_recorded import CASES
from tflite import ActivationFunctionType, FullyConnectedOptionsWeightsFormat
from tflite import SparseIndexVector as Vector

import rillet
from tools.record_tflite.builder import File, Table

W = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
X = np.float32([[1, -2, 3], [0.5, 4, -1]])


def dense():
    """y = -(x @ W.T), by way of "hidden"."""
    g = (file := File()).subgraph()
    x = g.input("x:0", (-1, 3))
    hidden = g.add("FULLY_CONNECTED", [x, g.constant(W, "w"), None], [g.tensor("hidden", (-1, 2))], "FullyConnected")
    file.signature("serving_default", g, {"features": x}, {"logits": g.add("NEG", [hidden], [g.output("y:0")])})
    return file


def run(source, feeds, **cut):
    return {name: x.tolist() for name, x in rillet.load(source, **cut).compile().run(feeds).items()}


@pytest.mark.parametrize("outside", [False, True])
def test_a_file_is_known_by_its_content(tmp_path, outside):
    (path := tmp_path / "model.bin").write_bytes(dense().content(outside=outside))
    assert run(path, {"x:0": X}) == {"y:0": (-X @ W.T).tolist()}


def test_appended_metadata_is_ignored():
    assert run(dense().content() + b"PK\x05\x06" + bytes(18), {"x:0": X}) == {"y:0": (-X @ W.T).tolist()}


def test_a_signature_s_keys_are_other_spellings():
    for feed in ("features", "serving_default/features", "x:0"):
        assert run(dense().content(), {feed: X}, outputs=["logits"]) == {"logits": (-X @ W.T).tolist()}


def test_a_varying_size_is_a_symbol_and_streams():
    assert str(rillet.load(dense().content()).outputs["y:0"]) == "x:0[0],2,f32"
    stream = rillet.load(dense().content(), inputs={"features": "T,3"}).pulse("T").compile().stream()
    np.testing.assert_array_equal(stream.push({"features": X[1:]})["y:0"], -X[1:] @ W.T)


def test_cuts():
    assert run(dense().content(), {"x:0": X}, outputs=["hidden"]) == {"hidden": (X @ W.T).tolist()}
    assert run(dense().content(), {"hidden": X}, inputs={"hidden": "2,3"}) == {"y:0": (-X).tolist()}


def test_weights_have_the_file_s_names():
    model = rillet.load(dense().content()).with_weights({"w": 2 * W})
    np.testing.assert_array_equal(model.compile().run({"x:0": X})["y:0"], -2 * X @ W.T)


def test_the_outputs_choose_the_signature():
    g = (file := dense()).subgraph()
    x = g.input("other_x:0", (2, 3))
    file.signature("squares", g, {"features": x}, {"logits": g.add("SQUARE", [x], [g.output("other_y:0")])})
    assert run(file.content(), {"features": X}, outputs=["squares/logits"]) == {"squares/logits": (X * X).tolist()}
    assert run(file.content(), {"features": X}, outputs=["logits"]) == {"logits": (-X @ W.T).tolist()}
    with pytest.raises(rillet.LoadError, match="another signature"):
        rillet.load(file.content(), outputs=["y:0", "squares/logits"])


def test_missing_and_repeated_names_get_their_index():
    g = (file := File()).subgraph()
    inner = g.add("NEG", [g.input("", (2, 3))], [g.tensor("y")])
    g.add("ABS", [inner], [g.output("y")])
    assert run(file.content(), {"#0": X}, outputs=["y", "y#1"]) == {"y": abs(X).tolist(), "y#1": (-X).tolist()}


@pytest.mark.parametrize(
    ("cut", "error", "message"),
    [
        ({"outputs": ["hiden"]}, rillet.LoadError, 'Did you mean "hidden"'),
        ({"inputs": {"features": "1,3", "x:0": "1,3"}}, rillet.LoadError, "one tensor twice"),
        ({"inputs": {"x:0": "1,3,i8"}}, rillet.LoadError, "fixes every dtype"),
        ({"inputs": {"x:0": "1,4"}}, rillet.ShapeError, '"hidden".*Check the inputs'),
    ],
)
def test_a_wrong_cut_is_explained(cut, error, message):
    with pytest.raises(error, match=message):
        rillet.load(dense().content(), **cut)


def test_a_composite_is_its_decomposition():
    file = File()
    g, inner = file.subgraph(), file.subgraph()
    inner.add("ABS", [inner.input("a")], [inner.output("b")])
    options = {"name": "odml.size", "decomposition_subgraph_index": inner.index}
    g.add("STABLEHLO_COMPOSITE", [g.input("x", (2, 3))], [g.output("y")], "StableHLOComposite", **options)
    assert run(file.content(), {"x": X}) == {"y": abs(X).tolist()}


def test_a_cut_keeps_only_the_variables_that_it_reads():
    content, runs = CASES["variables"]
    for name, fact in rillet.load(content).outputs.items():
        model = rillet.load(content, outputs=[name])
        assert [state.initial.shape for state in model.recipe.graph.states] == [(2, 3) if fact.shape else ()]
        stream = model.compile().stream()
        for tensors in runs:
            got = stream.step({feed: tensors[feed] for feed in model.inputs})
            np.testing.assert_allclose(got[name], tensors[name], rtol=1e-5)


def test_everything_unsupported_is_named_at_once_and_can_be_cut_away():
    g = (file := File()).subgraph()
    x = g.add("NEG", [g.input("x", (2, 3))], [g.tensor("fine")])
    for index, operator in enumerate(["FlexQr", "FlexQr", "edgetpu-custom-op", "SKIP_GRAM"]):
        x = g.add(operator, [x], [g.tensor(f"t{index}")])
    shuffled = FullyConnectedOptionsWeightsFormat.SHUFFLED4x16INT8
    x = g.add("FULLY_CONNECTED", [x, g.constant(W)], [g.tensor("fc")], "FullyConnected", weights_format=shuffled)
    g.add("SOFTMAX", [x], [g.output("y", dtype="string")], "Softmax", later=True)
    with pytest.raises(rillet.LoadError) as refusal:
        rillet.load(file.content())
    for part in [
        'the Flex operator FlexQr (at "t0" and 1 more)',
        'the custom operator edgetpu-custom-op (at "t2")',
        'SKIP_GRAM (at "t3")',
        'the option weights_format of FULLY_CONNECTED (at "fc")',
        'SOFTMAX with a field that is newer than the schema (at "y")',
        'a tensor of type STRING (at "y")',
    ]:
        assert part in str(refusal.value)
    assert run(file.content(), {"x": X}, outputs=["fine"]) == {"fine": (-X).tolist()}


def sparse(values, levels, order, blocked=()):
    """y = x + a 4 x 4 matrix. A level is a size, or its segments and indices."""

    def level(given):
        if isinstance(given, int):
            return Table("DimensionMetadata", dense_size=given)
        kinds = {"array_segments_type": Vector.Int32Vector, "array_indices_type": Vector.Uint8Vector}
        segments, indices = (
            Table("Int32Vector", values=np.int32(given[0])),
            Table("Uint8Vector", values=np.uint8(given[1])),
        )
        return Table("DimensionMetadata", format=1, array_segments=segments, array_indices=indices, **kinds)

    g = (file := File()).subgraph()
    axes = {"traversal_order": np.int32(order), "block_map": np.int32(blocked)}
    sparsity = Table("SparsityParameters", dim_metadata=[*map(level, levels)], **axes)
    thin = g.constant(np.float32(values), "thin", shape=(4, 4), sparsity=sparsity)
    g.add("ADD", [g.input("x", (4, 4)), g.add("DENSIFY", [thin], [g.tensor("full", (4, 4))])], [g.output("y")], "Add")
    return file.content()


@pytest.mark.parametrize(
    "stored",
    [
        ([1, 2, 3, 4, 5], [4, ([0, 2, 3, 3, 5], [0, 1, 1, 2, 3])], [0, 1]),
        ([1, 2, 3, 4, 5], [4, ([0, 1, 3, 4, 5], [0, 0, 1, 3, 3])], [1, 0]),
        ([1, 2, 3, 4, 5], [([0, 3], [0, 1, 3]), ([0, 2, 3, 5], [0, 1, 1, 2, 3])], [0, 1]),
        ([1, 2, 0, 3, 0, 0, 4, 5], [2, ([0, 1, 2], [0, 1]), 2, 2], [0, 1, 2, 3], [0, 1]),
        ([1, 2, 0, 3, 4, 5], [4, ([0, 1, 2, 2, 3], [0, 0, 1]), 2], [0, 1, 2], [1]),
    ],
    ids=["rows", "columns", "both compressed", "square blocks", "blocks in rows"],
)
def test_sparse_weights(stored):
    dense = [[1, 2, 0, 0], [0, 3, 0, 0], [0, 0, 0, 0], [0, 0, 4, 5]]
    assert run(sparse(*stored), {"x": np.zeros((4, 4), np.float32)}) == {"y": dense}


@pytest.mark.parametrize(
    "stored",
    [
        ([1, 2], [4, ([0, 2, 2, 2, 2], [0, 4])], [0, 1]),
        ([1, 2], [4, ([0, 2, 1, 2, 2], [0, 1])], [0, 1]),
        ([1, 2], [4, ([0, 2], [0, 1])], [0, 1]),
        ([1], [4, ([0, 2, 2, 2, 2], [0, 1])], [0, 1]),
        ([1, 2], [4, ([0, 2, 2, 2, 2], [0, 1])], [0, 0]),
        ([1, 2, 3], [4, ([0, 1, 1, 1, 1], [0]), 3], [0, 1, 2], [1]),
    ],
)
def test_damaged_sparse_weights_are_named(stored):
    with pytest.raises(rillet.LoadError, match='damaged TFLite file: "thin"'):
        rillet.load(sparse(*stored))


def test_an_initialiser_that_assigns_nothing_is_named():
    main, first = (file := File()).subgraph(), file.subgraph()
    handles = [g.add("VAR_HANDLE", [], [g.tensor("v", dtype="resource")], "VarHandle") for g in (main, first)]
    first.add("ASSIGN_VARIABLE", [handles[1], None], [])
    main.add("CALL_ONCE", [], [], "CallOnce", init_subgraph_index=1)
    main.add("READ_VARIABLE", handles[:1], [main.output("y")])
    with pytest.raises(rillet.LoadError, match='"ASSIGN_VARIABLE 1" is malformed: what it assigns'):
        rillet.load(file.content())


def test_an_unknown_activation_is_refused():
    g = (file := File()).subgraph()
    x = g.input("x", (3,))
    g.add("ADD", [x, x], [g.output("y")], "Add", fused_activation_function=ActivationFunctionType.SIGN_BIT)
    with pytest.raises(rillet.LoadError, match="SIGN_BIT"):
        rillet.load(file.content())


def test_a_subgraph_that_calls_itself_is_refused():
    file = File()
    for g in (file.subgraph(), file.subgraph()):
        g.add("WHILE", [g.input("x")], [g.output("y")], "While", cond_subgraph_index=1, body_subgraph_index=1)
    with pytest.raises(rillet.LoadError, match="call themselves"):
        rillet.load(file.content())


@pytest.mark.parametrize("outside", [False, True])
def test_a_truncated_file_is_refused(outside):
    content = dense().content(outside=outside)
    for length in range(0, len(content.rstrip(b"\0")), 3):
        with pytest.raises(rillet.LoadError):
            rillet.load(content[:length])


@pytest.mark.parametrize("case", ["legacy_uint8", "rare", "recurrent", "variables"])
def test_a_damaged_file_loads_or_is_refused(case):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(25):
        content = np.frombuffer(CASES[case][0], np.uint8).copy()
        content[rng.integers(8, content.size, 4)] = rng.integers(0, 256, 4)
        try:
            rillet.load(content.tobytes())
        except rillet.LoadError:
            refused += 1
    assert refused > 5


def test_the_missing_extra_is_named(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(dense().content())
    script = "import sys, rillet; sys.modules['tflite'] = None; rillet.load(sys.argv[1])"
    environment = {**os.environ, "RILLET_CACHE": "off"}
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, env=environment)
    assert 'pip install ".[tflite]"' in result.stderr
