"""Tree ensembles in C libraries."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from toolchains import TOOLCHAINS, run_call, shell

import rillet

CLASSES = ['a "quoted" */ ??/', "grün", "plain"]


def classifier():
    """Eleven full trees of depth 4, each for one class."""
    random, count = np.random.default_rng(0), 11
    trees, nodes = np.divmod(np.arange(count * 31), 31)
    is_leaf = nodes >= 15
    lists = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_modes": np.where(is_leaf, "LEAF", random.choice(["BRANCH_LEQ", "BRANCH_GT"], len(nodes))),
        "nodes_featureids": random.integers(4, size=len(nodes)),
        "nodes_values": random.normal(size=len(nodes)),
        "nodes_missing_value_tracks_true": random.integers(2, size=len(nodes)),
        "nodes_truenodeids": (2 * nodes + 1) * ~is_leaf,
        "nodes_falsenodeids": (2 * nodes + 2) * ~is_leaf,
        "class_treeids": trees[is_leaf],
        "class_nodeids": nodes[is_leaf],
        "class_ids": trees[is_leaf] % 3,
        "class_weights": random.normal(size=is_leaf.sum()),
    }
    shared, attributes = (
        {"domain": "ai.onnx.ml", "classlabels_strings": CLASSES},
        {k: x.tolist() for k, x in lists.items()},
    )
    nodes = [
        helper.make_node("TreeEnsembleClassifier", ["x"], ["label", "scores"], **shared, **attributes),
        helper.make_node("ZipMap", ["scores"], ["chances"], **shared),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 4])
    graph = helper.make_graph(
        nodes, "forest", [x], list(map(helper.make_empty_tensor_value_info, ["label", "chances"]))
    )
    return rillet.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("ai.onnx.ml", 3)]))


@pytest.mark.parametrize("name", ["host", "neon", "wasm", "cortex-m7"])
def test_a_forest_agrees_with_numpy(name, tmp_path):
    model, toolchain = classifier(), TOOLCHAINS[name].require()
    model.export(tmp_path, target=toolchain.target, bounds={"N": 40})
    x = np.random.default_rng(1).standard_normal((37, 4), np.float32)
    feeds = {"x": np.where(x > 1, np.float32("nan"), x)}
    wanted = list(model.recipe.evaluate(feeds).values())
    _, (status, results) = toolchain.play(tmp_path, "model", [("init",), run_call(model, feeds, wanted)])
    assert status == 0
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, expected)


def test_the_header_lists_the_labels(tmp_path):
    TOOLCHAINS["host"].require()
    classifier().export(tmp_path, bounds={"N": 1})
    (tmp_path / "labels.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            const char *labels[] = MODEL_STRINGS, *keys[] = MODEL_OUT_CHANCES_KEYS;
            for (int i = 0; i < 3; i++) printf("%s\\n%s\\n", labels[i], keys[i]);
        }
    """)
    shell("gcc", "-std=c99", tmp_path / "labels.c", "-o", tmp_path / "labels")
    assert shell(tmp_path / "labels").splitlines() == np.repeat(CLASSES, 2).tolist()
