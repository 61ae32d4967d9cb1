"""Small float models, their quantized forms by onnxruntime's tools, and onnxruntime as the oracle."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from rillet.ops import Constant, Einsum, MixedEinsum

onnxruntime.set_default_logger_severity(4)


def noise(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def parse(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def by_onnxruntime(model, feeds):
    """With no fusion, so that its own saturating kernels stay out of QDQ models."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def relative_error(got, wanted):
    return np.linalg.norm(got.astype(float) - wanted) / np.linalg.norm(wanted)


def operators(model):
    return [node.op for node in model.recipe.core_graph.walk()]


def assert_weights_are_bytes(model):
    ops = operators(model)
    assert any(isinstance(op, MixedEinsum) for op in ops)
    assert not any(isinstance(op, Einsum) for op in ops)
    sizes = [(op.value.size, op.value.itemsize) for op in ops if isinstance(op, Constant)]
    assert max(sizes)[1] == 1


def vision():
    return parse(
        """vision (float[B,3,H,W] x) => (float[B,5] y, float[B,36,?,?] joined) {
            a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)
            d = Conv<pads=[1,1,1,1], group=18>(r, w2, b2)  s = Sigmoid(d)  m = Mul(d, s)
            p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(m)
            c = Conv<pads=[1,0,1,2]>(p, w3, b3)  l = LeakyRelu<alpha=0.2>(c)  e = Add(l, p)
            v = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(e)
            joined = Concat<axis=1>(v, p)
            g = GlobalAveragePool(joined)  f = Flatten(g)  o = Gemm<transB=1>(f, w4, b4)  y = Softmax(o)
        }""",
        w1=noise(18, 3, 3, 3, scale=0.3),
        w2=noise(18, 1, 3, 3, scale=0.3),
        w3=noise(18, 18, 3, 3, scale=0.1),
        w4=noise(5, 36, scale=0.2),
        **{f"b{i}": noise(5 if i == 4 else 18, seed=i, scale=0.2) for i in (1, 2, 3, 4)},
    )


def speech():
    return parse(
        """speech (float[1,20,T] x) => (float[T,1,10] y) {
            [conv] a = Conv<pads=[2,0]>(x, w1, b1)  r = Tanh(a)  t = Transpose<perm=[2,0,1]>(r)
            [gru] h = GRU<hidden_size=64, linear_before_reset=1>(t, w2, r2)
            one = Constant<value=int64[1]{1}>()  s = Squeeze(h, one)
            [head] y = MatMul(s, w3)
        }""",
        w1=noise(64, 20, 3, scale=0.1),
        b1=noise(64, scale=0.1),
        w2=noise(1, 192, 64, scale=0.1),
        r2=noise(1, 192, 64, seed=1, scale=0.1),
        w3=noise(64, 10),
    )
