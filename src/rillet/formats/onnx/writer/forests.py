"""Forests, as the tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import numpy_helper

from rillet.formats.onnx.writer.table import ML, ML_OPSET, Standard, writer
from rillet.graph import F32, Array, Node
from rillet.ops import Wire
from rillet.ops.forests import Forest, Test, Trees

_AGGREGATES = {"add": ("SUM", 1), "min": ("MIN", 2), "max": ("MAX", 3)}


@writer(Forest)
def forest(node: Node[Forest]) -> Wire:
    """More runtimes have TreeEnsembleRegressor, but only TreeEnsemble gives float64."""
    x, *constants = node.inputs
    *tables, starts, values = (wire.value for wire in constants if wire.value is not None)
    trees, (name, number) = Trees.of(*tables), _AGGREGATES[node.op.combiner]
    facts, shared = (node.output.fact,), {"n_targets": node.op.targets}
    if x.dtype == F32:
        attributes = _by_ids(trees, starts, values) | shared | {"aggregate_function": name}
        return Standard("TreeEnsembleRegressor", facts, attributes, domain=ML, version=ML_OPSET).on(x)[0]
    attributes = _by_positions(trees, starts, values) | shared | {"aggregate_function": number}
    return Standard("TreeEnsemble", facts, attributes, domain=ML, version=5).on(x)[0]


def _nodes_of(trees: Trees) -> tuple[Array, Array]:
    """The tree and the link of every node, tree by tree and each root first. Trees that share a node each list it."""
    found = [np.arange(len(trees.roots)) << 32 | trees.roots.astype(np.int64) & 0xFFFFFFFF]
    while len(branches := found[-1][found[-1].astype(np.int32) >= 0]):
        children = trees.children[branches.astype(np.int32)].astype(np.int64) & 0xFFFFFFFF
        found.append(np.unique((branches >> 32 << 32)[:, None] | children))
    listed = np.concatenate(found)
    listed = listed[np.sort(np.unique(listed, return_index=True)[1])]
    listed = listed[np.argsort(listed >> 32, kind="stable")]
    return listed >> 32, listed.astype(np.int32)


def _padded(column: Array, links: Array) -> Array:
    """A property of branches, with zeros for leaves."""
    return np.concatenate([column, np.zeros((1, *column.shape[1:]), column.dtype)])[np.maximum(links, -1)]


def _by_ids(trees: Trees, starts: Array, values: Array) -> dict[str, Any]:
    owners, links = _nodes_of(trees)
    is_leaf, width, children = links < 0, values.shape[1], _padded(trees.children, links)
    keys = owners << 32 | links.astype(np.int64) & 0xFFFFFFFF
    ids, order = np.arange(len(keys)) - np.searchsorted(owners, owners), np.argsort(keys)
    wanted = (owners << 32)[:, None] | children.astype(np.int64) & 0xFFFFFFFF
    children = np.where(is_leaf[:, None], 0, ids[order[np.searchsorted(keys[order], wanted) % len(keys)]])
    modes = np.array([*(f"BRANCH_{test.name}" for test in Test), "LEAF"], object)
    lists = {
        "nodes_treeids": owners,
        "nodes_nodeids": ids,
        "nodes_modes": modes[np.where(is_leaf, -1, _padded(trees.tests, links))],
        "nodes_featureids": _padded(trees.features, links),
        "nodes_values": _padded(trees.thresholds, links),
        "nodes_missing_value_tracks_true": _padded(trees.takes_missing, links).astype(int),
        "nodes_truenodeids": children[:, 0],
        "nodes_falsenodeids": children[:, 1],
        "target_treeids": owners[is_leaf].repeat(width),
        "target_nodeids": ids[is_leaf].repeat(width),
        "target_ids": starts[owners[is_leaf], None] + np.arange(width),
        "target_weights": values[~links[is_leaf]],
    }
    return {name: items.ravel().tolist() for name, items in lists.items()}


def _by_positions(trees: Trees, starts: Array, values: Array) -> dict[str, Any]:
    """A leaf has one target there, so each column of `values` gets a copy of the trees. A root must be a branch."""
    stumps = np.flatnonzero(trees.roots < 0)
    links = np.append(np.arange(len(trees.tests)), trees.roots[stumps])
    children, roots = np.concatenate([trees.children, trees.roots[stumps, None].repeat(2, 1)]), trees.roots.copy()
    roots[stumps] = len(trees.tests) + np.arange(len(stumps))
    owners, nodes = _nodes_of(trees)
    firsts = np.zeros(len(values), int)
    firsts[~nodes[nodes < 0]] = starts[owners[nodes < 0]]
    columns = np.arange(values.shape[1])[:, None]

    def copies(column: Array) -> Array:
        return np.tile(column, len(columns))

    lists = {
        "tree_roots": roots + columns * len(links),
        "nodes_featureids": copies(_padded(trees.features, links)),
        "nodes_missing_value_tracks_true": copies(_padded(trees.takes_missing, links)).astype(int),
        "leaf_targetids": firsts + columns,
    }
    for side, child in zip(("true", "false"), children.T, strict=True):
        lists[f"nodes_{side}leafs"] = copies(child < 0).astype(int)
        lists[f"nodes_{side}nodeids"] = np.where(
            child < 0, ~child + columns * len(values), child + columns * len(links)
        )
    tensors = {
        "nodes_modes": copies(_padded(trees.tests, links)).astype(np.uint8),
        "nodes_splits": copies(_padded(trees.thresholds, links)),
        "leaf_weights": values.T.ravel(),
    }
    listed = {name: items.ravel().tolist() for name, items in lists.items()}
    return listed | {name: numpy_helper.from_array(tensor) for name, tensor in tensors.items()}
