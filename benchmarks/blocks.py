"""Products with 4-bit weights, against onnxruntime: those of SmolLM2-135M, with random weights and no attention."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import rillet
from benchmarks import report
from benchmarks.peers import onnxruntime_session
from benchmarks.rounds import ROUNDS, interleaved

LAYERS, WIDTH, KEYS, HIDDEN, VOCABULARY, BLOCK = 30, 576, 192, 1536, 49152, 32
LARGEST_ERROR = 1e-5


def products(accuracy_level: int, has_zeros: bool) -> onnx.ModelProto:
    """Every product reads an input, so that no rounding carries over and the engines must agree closely."""
    random, nodes, tensors = np.random.default_rng(0), [], []

    def stored(array: np.ndarray) -> str:
        tensors.append(numpy_helper.from_array(array, f"w{len(tensors)}"))
        return tensors[-1].name

    def node(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    def product(x: str, depth: int, filters: int) -> str:
        blocks = depth // BLOCK
        weights = [
            random.integers(0, 256, (filters, blocks, BLOCK // 2), np.uint8),
            random.uniform(0.5, 1.5, (filters, blocks)).astype(np.float32),
            *[random.integers(0, 256, (filters, blocks // 2), np.uint8)] * has_zeros,
        ]
        sizes = {"K": depth, "N": filters, "bits": 4, "block_size": BLOCK, "accuracy_level": accuracy_level}
        return node("MatMulNBits", x, *map(stored, weights), domain="com.microsoft", **sizes)

    totals: dict[int, str] = {}
    for _ in range(LAYERS):
        for source, depth, widths in (
            ("x", WIDTH, (WIDTH, KEYS, KEYS)),
            ("x", WIDTH, (WIDTH,)),
            ("x", WIDTH, (HIDDEN, HIDDEN)),
            ("hidden", HIDDEN, (WIDTH,)),
        ):
            x = node("Add", source, stored(random.standard_normal(depth, np.float32)))  # rounded anew, as in the model
            for width in widths:
                y = product(x, depth, width)
                totals[width] = node("Add", totals[width], y) if width in totals else y
    totals[VOCABULARY] = product("x", WIDTH, VOCABULARY)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["B", "S", width]) for width, name in ports]
        for ports in ([(WIDTH, "x"), (HIDDEN, "hidden")], totals.items())
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def feeds_of(rows: int) -> dict[str, np.ndarray]:
    normal = np.random.default_rng(rows).standard_normal
    return {"x": normal((1, rows, WIDTH), np.float32), "hidden": normal((1, rows, HIDDEN), np.float32)}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy-level", type=int, default=4, choices=[0, 4], help="4, the default, is int8")
    parser.add_argument("--zero-points", action="store_true", help="give each block a zero point of its own")
    parser.add_argument("--rows", type=report.positive, nargs="+", default=[1, 128], help="(default: 1 128)")
    parser.add_argument("--threads", type=report.positive, default=1, help="for each engine (default: 1)")
    parser.add_argument("--rounds", type=report.positive, default=ROUNDS, help=f"(default: {ROUNDS})")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(products(options.accuracy_level, options.zero_points), path := Path(folder, "products.onnx"))
        program = rillet.load(path).compile(threads=options.threads)
        session = onnxruntime_session(path, options.threads)
    lines, errors = [], []
    for rows in options.rows:
        feeds = feeds_of(rows)
        pairs = zip(program.run(feeds).values(), session.run(None, feeds), strict=True)
        errors.append(max(float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) for got, wanted in pairs))
        calls = {"rillet": partial(program.run, feeds), "onnxruntime": partial(session.run, None, feeds)}
        ours, theirs = interleaved(calls, options.rounds).values()
        lines.append(
            (str(rows), f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}x", f"{errors[-1]:.0e}")
        )
    report.print_table(("rows", "rillet", "onnxruntime", "speed-up", "difference"), lines)
    method = f"Milliseconds, medians of {options.rounds} interleaved rounds."
    report.print_conditions(method, options.threads, ["onnxruntime"])
    return int(max(errors) > LARGEST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
