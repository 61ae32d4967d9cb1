"""Reading ONNX without importing the `onnx` package, which is the oracle for it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from rillet.formats.onnx.blocks import takes
from rillet.formats.onnx.registry import IMPORTERS, qualified
from rillet.formats.onnx.tensors import TensorStore, element_type

DTYPES = ["?", "f2", "f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))]


@pytest.mark.parametrize("is_raw", [False, True])
@pytest.mark.parametrize("dtype", [*map(np.dtype, DTYPES)], ids=str)
def test_tensors_read_as_onnx_reads_them(dtype, is_raw):
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo("u1" if dtype.kind == "b" else dtype)
    x = np.array([[limits.min, limits.max, 0], [1, 2, 100]], dtype)
    code = helper.np_dtype_to_tensor_dtype(dtype)
    tensor = numpy_helper.from_array(x) if is_raw else helper.make_tensor("x", code, x.shape, x)
    assert element_type(code) == dtype
    np.testing.assert_array_equal(TensorStore(None).read(tensor, "x"), numpy_helper.to_array(tensor), strict=True)


def test_no_importer_declares_a_type_that_the_standard_never_gives_that_attribute():
    kinds = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        for name, attribute in schema.attributes.items():
            kinds.setdefault((qualified(schema.domain, schema.name), name), set()).add(attribute.type.value)
    for (operator, name), allowed in kinds.items():
        for importer in IMPORTERS.versions.get(operator, ()):
            taken = {kind for kind in onnx.AttributeProto.AttributeType.values() if takes(importer, name, kind)}
            assert taken <= allowed or (operator, name) == ("Constant", "sparse_value"), (operator, name)


def test_a_common_model_runs_without_the_package_which_then_shares_its_classes(tmp_path):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], pads=[1, 1], auto_pad="NOTSET"),
        helper.make_node("LeakyRelu", ["c"], ["r"], alpha=0.5),
        helper.make_node("Cast", ["r"], ["y"], to=TensorProto.INT32),
    ]
    x, y = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 1, 3]), onnx.ValueInfoProto(name="y")
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(np.ones((1, 1, 3), "f4"), "w")])
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    script = """
import sys, numpy as np, rillet
feeds = {"x": np.float32([[[1, 3, -9]]])}
assert rillet.load(sys.argv[1]).compile().run(feeds)["y"].tolist() == [[[4, -2, -3]]]
assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
import onnx
assert rillet.load(onnx.load(sys.argv[1])).compile().run(feeds)["y"].tolist() == [[[4, -2, -3]]]
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True)
