"""Tree ensembles against onnxruntime, on values that lie at their thresholds and just beside them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_harness import by_onnxruntime, check_fed, compare, evaluate, fed

import rillet

MODES = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ"
POINTS = [-np.inf, -1.5, -0.0, 0.0, 1e-42, 0.1, 1, 2, np.inf, np.nan]
FEATURES = 5


def rows(count, dtype=np.float32, points=POINTS):
    points = np.array(points, dtype)
    near = np.concatenate([points, points, np.nextafter(points, dtype(9)), np.nextafter(points, dtype(-9))])
    return np.random.default_rng(count).choice(near, (count, FEATURES))


def forest(trees, votes, *, depth=5, modes=MODES, prefix="target", dtype=np.float32):
    """`votes(random, tree)` gives a leaf's weights by target. The first tree is just a leaf."""
    random, nodes, weights = np.random.default_rng(trees), [], []

    def grow(tree, first, levels):
        node = [tree, len(nodes) - first, "LEAF", 0, 0, 0, 0, 0]
        nodes.append(node)
        if levels and (levels == depth or random.random() < 0.8):
            test = f"BRANCH_{random.choice(modes)}", random.integers(FEATURES), random.choice(POINTS)
            node[2:] = *test, random.integers(2), grow(tree, first, levels - 1), grow(tree, first, levels - 1)
        else:
            weights.extend((tree, node[1], *vote) for vote in votes(random, tree).items())
        return node[1]

    for tree in range(trees):
        grow(tree, len(nodes), depth if tree else 0)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    found = {
        f"nodes_{name}": list(column) for name, column in zip(names.split(), zip(*nodes, strict=True), strict=True)
    }
    names = "treeids", "nodeids", "ids", "weights"
    found |= {f"{prefix}_{name}": list(column) for name, column in zip(names, zip(*weights, strict=True), strict=True)}
    for name in "nodes_values", f"{prefix}_weights":
        found[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(found.pop(name), dtype))
    return found


def dense(targets):
    return lambda random, _: dict(enumerate(random.normal(size=targets)))


def sparse(targets):
    return lambda random, _: {int(target): -random.random() for target in random.integers(targets, size=2)}


def boosted(targets):
    return lambda random, tree: {tree % targets: random.normal()}


def saved(model, path):
    rillet.load(model).save(path)
    onnx.checker.check_model(path)
    return onnx.load(path)


@pytest.mark.parametrize(
    ("trees", "targets", "votes", "depth", "dtype", "aggregate"),
    [
        (19, 1, dense, 14, np.float32, "SUM"),
        (9, 19, dense, 4, np.float32, "AVERAGE"),
        (11, 3, boosted, 6, np.float64, "SUM"),
        (4, 3, dense, 3, np.float64, "MIN"),
        (3, 7, sparse, 3, np.float32, "MAX"),
        (2, 4, sparse, 3, np.float32, "SUM"),
        (1, 2, dense, 0, np.float32, "SUM"),
    ],
)
def test_every_mode_is_exact(trees, targets, votes, depth, dtype, aggregate, tmp_path):
    settings = {"n_targets": targets, "aggregate_function": aggregate, "base_values": [0.5] * targets}
    attributes = forest(trees, votes(targets), depth=depth, dtype=dtype) | settings
    model, feeds = fed("ai.onnx.ml.TreeEnsembleRegressor", rows(2100, dtype), **attributes)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = FEATURES
    wanted, tolerance = by_onnxruntime(model, feeds), 0 if aggregate != "AVERAGE" else 1e-6
    program = rillet.load(model).compile(threads=2)
    assert not program.host_ops
    compare(evaluate(model, feeds), wanted, tolerance, tolerance)
    compare(by_onnxruntime(saved(model, tmp_path / "saved.onnx"), feeds), wanted, tolerance, tolerance)
    for count in 2100, 1, 0:
        compare(program.run({"x0": feeds["x0"][:count]}).values(), [wanted[0][:count]], tolerance, tolerance)


def test_a_lone_target_takes_only_a_leafs_first_vote():
    attributes = forest(3, dense(3), depth=3)
    attributes["target_ids"] = [0] * len(attributes["target_ids"])
    model, feeds = fed("ai.onnx.ml.TreeEnsembleRegressor", rows(60), n_targets=1, **attributes)
    compare(evaluate(model, feeds), by_onnxruntime(model, feeds), 0, 0)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("bases", [0, 1, 2])
@pytest.mark.parametrize(
    "votes",
    [lambda random, _: {0: random.integers(2) / 4}, boosted(1), lambda random, _: {1: random.normal()}, dense(2)],
    ids=["probability", "margin", "second", "both"],
)
def test_binary_classifiers(votes, bases, transform):
    attributes = forest(4, votes, depth=3, prefix="class") | {"post_transform": transform}
    attributes |= {"base_values": [0.125, -0.25][:bases]} if bases else {}
    model, feeds = fed(
        "ai.onnx.ml.TreeEnsembleClassifier", rows(60), outputs=2, classlabels_int64s=[3, 7], **attributes
    )
    compare(evaluate(model, feeds), by_onnxruntime(model, feeds), 1e-6, 1e-6)


@pytest.mark.parametrize(("votes", "transform"), [(sparse, "SOFTMAX_ZERO"), (boosted, "SOFTMAX")])
def test_only_classes_with_votes_compete(votes, transform):
    attributes = forest(3, votes(6), prefix="class") | {"post_transform": transform}
    check_fed(
        "ai.onnx.ml.TreeEnsembleClassifier", rows(90), outputs=2, classlabels_int64s=range(9, 3, -1), **attributes
    )


def test_integer_features():
    x = np.random.default_rng(0).integers(-2, 4, (50, FEATURES))
    check_fed(
        "ai.onnx.ml.TreeEnsembleClassifier",
        x,
        outputs=2,
        classlabels_int64s=[0, 1, 2],
        **forest(3, dense(3), prefix="class"),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sets_of_members(dtype):
    def tensor(values, kind=dtype):
        return numpy_helper.from_array(np.array(values, kind))

    check_fed(
        "ai.onnx.ml.TreeEnsemble",
        np.random.default_rng(0).choice(np.array([*range(11), 1.5, np.nan], dtype), (300, FEATURES)),
        n_targets=2,
        tree_roots=[0, 3],
        nodes_modes=tensor([6, 1, 6, 6], np.uint8),
        nodes_featureids=[0, 1, 2, 3],
        nodes_splits=tensor([0, 0.1, 0, 0]),
        nodes_missing_value_tracks_true=[0, 1, 1, 0],
        membership_values=tensor([2, 7, 1, 9, 4, np.nan, 1, 5, np.nan, 2, np.nan]),
        nodes_truenodeids=[1, 0, 2, 4],
        nodes_trueleafs=[0, 1, 1, 1],
        nodes_falsenodeids=[2, 1, 3, 5],
        nodes_falseleafs=[0, 1, 1, 1],
        leaf_targetids=[0, 1, 0, 1, 0, 1],
        leaf_weights=tensor([1, 2, 4, 8, 16, 32]),
    )


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_falsenodeids", 999, "no node 999"),
        ("nodes_featureids", -1, "does not exist"),
        ("nodes_featureids", FEATURES, "read 6 features"),
        ("nodes_featureids", 1 << 32, "features"),
        ("target_ids", 1, "not among"),
        ("nodes_modes", "BRANCH_NEAR", "BRANCH_NEAR"),
    ],
)
def test_trees_that_would_lose_a_row_are_refused(attribute, value, cause):
    attributes = forest(2, dense(1))
    attributes[attribute][1] = value
    with pytest.raises(rillet.Error, match=cause):
        rillet.load(fed("ai.onnx.ml.TreeEnsembleRegressor", rows(3), free=False, n_targets=1, **attributes)[0])
