"""Flex operators, blockwise weights, and those of MediaPipe's operators that LiteRT lacks, against NumPy and SciPy."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from scipy import ndimage, special
from tensorboard.compat.proto import node_def_pb2, types_pb2

import rillet
from rillet.ops.blocks import BlockProduct
from tools.record_tflite.builder import File, Table

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((5, 64), np.float32)


def run(file, *inputs):
    model = rillet.load(file.content())
    return list(model.recipe.evaluate(dict(zip(model.inputs, inputs, strict=True))).values())


def flex(g, operator, inputs, output, **attributes):
    node, builder = node_def_pb2.NodeDef(op=operator), flexbuffers.Builder()
    for name, fields in attributes.items():
        node.attr[name].MergeFrom(type(node.attr[name])(**fields))
    with builder.Vector():
        builder.String(operator)
        builder._WriteBlob(node.SerializeToString(), append_zero=True, type_=flexbuffers.Type.STRING)
    return g.add(f"Flex{operator}", inputs, [output], custom_options=bytes(builder.Finish()))


FLOAT = {"type": types_pb2.DT_FLOAT}


def test_flex_operators_take_their_attributes():
    g = (file := File()).subgraph()
    x = flex(g, "Erf", [g.input("x", X.shape)], g.tensor("erf"), T=FLOAT)
    x = flex(g, "BiasAdd", [x, g.constant(X[0])], g.tensor("biased"), data_format={"s": b"NHWC"})
    flex(g, "LeakyRelu", [x], g.output("y"), alpha={"f": 0.5})
    wanted = special.erf(X) + X[0]
    np.testing.assert_allclose(run(file, X)[0], np.maximum(wanted, wanted / 2), atol=1e-6)


def test_a_flex_list_goes_through_a_loop():
    file = File()
    g, condition, body = (file.subgraph() for _ in range(3))
    item = g.constant(np.int32([64]))
    rows = flex(g, "TensorListFromTensor", [g.input("x", X.shape), item], g.tensor("rows", dtype="variant"))
    room = [item, g.constant(np.int32(5))]
    empty = flex(g, "TensorListReserve", room, g.tensor("empty", dtype="variant"), element_dtype=FLOAT)

    def carried(graph, make):
        return [make(graph, "i", (), "int32"), *(make(graph, name, (), "variant") for name in ("from", "to"))]

    i, *_ = carried(condition, type(g).input)
    condition.add("LESS", [i, condition.constant(np.int32(5))], [condition.output("more", (), "bool")])
    i, source, target = carried(body, type(g).input)
    row = flex(body, "TensorListGetItem", [source, i, body.constant(np.int32([64]))], body.tensor("row"))
    body.add("ADD", [i, body.constant(np.int32(1))], [body.output("next", (), "int32")])
    body.outputs.append(source)
    negated = body.add("NEG", [row], [body.tensor("negated")])
    flex(body, "TensorListSetItem", [target, i, negated], body.output("filled", (), "variant"))
    final = carried(g, type(g).tensor)
    g.add("WHILE", [g.constant(np.int32(0)), rows, empty], final, "While", cond_subgraph_index=1, body_subgraph_index=2)
    flex(g, "TensorListStack", [final[2], item], g.output("y"), element_dtype=FLOAT)
    np.testing.assert_array_equal(run(file, X)[0], -X)


@pytest.mark.parametrize(
    ("operator", "options"), [("FlexErf", b"\x07"), ("MaxUnpooling2D", b"\x01"), ("Resampler", b"\xff\xff\x01")]
)
def test_damaged_options_are_refused(operator, options):
    g = (file := File()).subgraph()
    g.add(operator, [g.input("x", X.shape)], [g.output("y")], custom_options=options)
    with pytest.raises(rillet.LoadError, match=operator):
        rillet.load(file.content())


class Blockwise(Table):
    """Later than the schema: the tensors of scales and zero points, and the length of a block."""

    def write(self, builder):
        builder.StartObject(3)
        for slot, value in enumerate(self.fields.values()):
            builder.PrependInt32Slot(slot, value, 0)
        return builder.EndObject()


@pytest.mark.parametrize("has_zeros", [False, True])
def test_blockwise_weights(has_zeros):
    g = (file := File()).subgraph()
    steps, scales = RANDOM.integers(-8, 8, (7, 64), np.int8), RANDOM.uniform(0.1, 1, (7, 2)).astype(np.float16)
    zeros = RANDOM.integers(-3, 3, (7, 2), np.int8) * has_zeros
    x, rows = g.input("x", X.shape), g.input("rows", (3,), "int32")
    details = Blockwise("", scales=g.constant(scales), zeros=g.constant(zeros) if has_zeros else -1, size=32)
    stored = {"dtype": "int4", "quantization": Table("QuantizationParameters", details_type=2, details=details)}
    w = g.constant(steps[:, ::2] & 15 | steps[:, 1::2] << 4, shape=steps.shape, **stored)
    g.add("FULLY_CONNECTED", [x, w, g.constant(X[0, :7])], [g.output("product")], "FullyConnected")
    g.add("EMBEDDING_LOOKUP", [rows, w], [g.output("chosen")])
    g.add("DEQUANTIZE", [w], [g.output("whole")])
    weights = (steps - zeros.repeat(32, 1)) * scales.repeat(32, 1).astype(np.float32)
    exact = RANDOM.integers(-127, 128, X.shape).astype(np.float32)
    exact[:, ::32] = 127  # so that rounding each block to bytes loses nothing
    model = rillet.load(file.content())
    assert any(isinstance(node.op, BlockProduct) for node in model.recipe.graph.nodes)
    wanted = exact @ weights.T + X[0, :7], weights[[6, 0, 6]], weights
    for result, expected in zip(model(exact, np.int32([6, 0, 6])).values(), wanted, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-3)
    g.add("NEG", [w], [g.output("negated")])
    with pytest.raises(rillet.LoadError, match="NEG of a tensor with blockwise"):
        rillet.load(file.content())


IMAGE = RANDOM.standard_normal((1, 9, 11, 2), np.float32)


def sampled(xs, ys, mode):
    return np.stack(
        [ndimage.map_coordinates(plane, [ys, xs], order=1, mode=mode) for plane in IMAGE[0].transpose(2, 0, 1)], -1
    )


def test_resampler():
    g, warp = (file := File()).subgraph(), RANDOM.uniform(-2, 12, (1, 6, 5, 2)).astype(np.float32)
    g.add("Resampler", [g.input("image", IMAGE.shape), g.input("warp", warp.shape)], [g.output("y")])
    np.testing.assert_allclose(
        run(file, IMAGE, warp)[0], sampled(warp[..., 0], warp[..., 1], "grid-constant"), atol=1e-5
    )


def test_a_crop_around_landmarks():
    """They are the corners of a 10 x 5 box that is turned by the angle of a 3-4-5 triangle."""
    g, size = (file := File()).subgraph(), {"output_width": 8, "output_height": 6}
    along, across, centre = np.array([0.8, 0.6]), np.array([-0.6, 0.8]), np.array([5.2, 4.1])
    corners = [[*(centre + 5 * i * along + 2.5 * j * across), 7] for j in (-1, 1) for i in (-1, 1)]
    settings = {
        "subset_idxs": [0, 1, 2, 3],
        "left_rotation_idx": 0,
        "right_rotation_idx": 1,
        "scale_x": 1.5,
        "scale_y": 1.0,
    }
    points, options = g.input("points", (1, 4, 3)), flexbuffers.Dumps(settings | size)
    matrix = g.add("Landmarks2TransformMatrix", [points], [g.tensor("matrix")], custom_options=options)
    image = g.input("image", IMAGE.shape)
    g.add("TransformTensorBilinear", [image, matrix], [g.output("crop")], custom_options=flexbuffers.Dumps(size))
    g.add("TransformLandmarks", [g.constant(np.float32([[[0, 0, 3], [8, 6, 4]]])), matrix], [g.output("ends")])
    crop, ends = run(file, np.float32([corners]), IMAGE)
    reach = 7.5 * along + 2.5 * across
    np.testing.assert_allclose(ends, [[[*(centre - reach), 3], [*(centre + reach), 4]]], atol=1e-5)
    rows, columns = np.mgrid[:6, :8, :1][:2] + 0.5
    pixels = centre - reach + columns * 15 / 8 * along + rows * 5 / 6 * across - 0.5
    np.testing.assert_allclose(crop[0], sampled(pixels[..., 0], pixels[..., 1], "constant"), atol=1e-4)
