"""The rest of `ai.onnx.ml`, and strings and dicts at a model's edge, against onnxruntime."""

import pickle

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx_harness import by_onnxruntime, check_fed, compare, evaluate, fed, ints, noise

import rillet
from rillet import onnx_backend, ort

X = noise(40, 4)
HOLES = np.where(X > 1, np.nan, np.where(X < -1, 0, X)) * (np.arange(40) > 0)[:, None].astype(np.float32)


def some(count):
    return noise(count).tolist()


def agrees(operator, *inputs, tolerance=1e-5, **attributes):
    model, feeds = fed(f"ai.onnx.ml.{operator}", *inputs, outputs=1 + ("Classifier" in operator), **attributes)
    compare(evaluate(model, feeds), by_onnxruntime(model, feeds), tolerance, tolerance)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
@pytest.mark.parametrize(("scores", "labels"), [(1, [4, 2]), (2, [4, 2]), (3, [7, 5, 6])])
def test_linear_models(scores, labels, transform):
    settings = {"coefficients": some(4 * scores), "intercepts": some(scores), "post_transform": transform}
    agrees("LinearClassifier", X, classlabels_ints=labels, **settings)
    agrees("LinearRegressor", X, targets=scores, **settings)


def test_probit():
    p = np.linspace(0.02, 0.98, 24, dtype=np.float32)[:, None]
    agrees("LinearRegressor", p, coefficients=[1.0], post_transform="PROBIT", tolerance=1e-4)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 4])
def test_support_vector_machines(classes, kernel):
    pairs, counts = classes * (classes - 1) // 2, [3, 1, 2, 4][:classes]
    shared = {"support_vectors": some(4 * sum(counts)), "kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
    for one_class in 0, 1:
        agrees(
            "SVMRegressor",
            X,
            n_supports=sum(counts),
            coefficients=some(sum(counts)),
            rho=[0.1],
            one_class=one_class,
            **shared,
        )
    shared |= {"vectors_per_class": counts, "coefficients": some((classes - 1) * sum(counts)), "rho": some(pairs)}
    shared["classlabels_ints"] = range(classes, 0, -1)
    for transform in "NONE", "LOGISTIC":
        agrees("SVMClassifier", X, post_transform=transform, **shared)
    shared |= {"prob_a": some(pairs), "prob_b": some(pairs)[::-1]}
    agrees("SVMClassifier", X, **shared)
    if (kernel, classes) == ("RBF", 4):
        check_fed("ai.onnx.ml.SVMClassifier", X, outputs=2, **shared)


@pytest.mark.parametrize("classes", [2, 3])
def test_machines_without_support_vectors(classes):
    settings = {"rho": [0.2], "kernel_params": [0.0] * 3}
    agrees("SVMClassifier", X, coefficients=some(4 * classes), classlabels_ints=range(5, 5 + classes), **settings)
    agrees("SVMRegressor", X, coefficients=some(4), n_supports=0, **settings)


def test_features():
    whole = (X * 3).astype(np.int64)
    for x in X, X[0], whole, X.astype(np.float64), noise(2, 4, 3):
        agrees("Scaler", x, offset=some(4), scale=some(4)[::-1])
    for norm in "MAX", "L1", "L2":
        for x in HOLES[~np.isnan(HOLES).all(1)], X[0], whole:
            agrees("Normalizer", x, norm=norm)
    agrees("Binarizer", X, threshold=float(X[0, 0]))
    agrees("Imputer", HOLES, imputed_value_floats=some(4), replaced_value_float=np.nan)
    agrees("Imputer", HOLES, imputed_value_floats=[7.0], replaced_value_float=0.0)
    agrees("Imputer", whole, imputed_value_int64s=[9, 8, 7, 6], replaced_value_int64=1)
    agrees("FeatureVectorizer", whole, whole[:, :2], whole, inputdimensions=[4, 3, 1], free=False)
    for x in X, X[0], noise(2, 3, 4):
        agrees("ArrayFeatureExtractor", x, ints(3, 0, 3, 1).reshape(2, 2))


def test_encoders():
    x, keys = np.arange(-3, 45).reshape(4, 12), [*np.random.default_rng(0).permutation(40)[:21].tolist(), 44, 44]
    check_fed("ai.onnx.ml.LabelEncoder", x, keys_int64s=keys, values_floats=some(23), default_float=9.0)
    agrees("LabelEncoder", HOLES, keys_floats=[np.nan, -0.0, float(X[1, 1])], values_int64s=[1, 2, 3])
    for each in x, x + np.float32(0.5):
        agrees("OneHotEncoder", each, cats_int64s=keys)
    program = rillet.load(fed("ai.onnx.ml.OneHotEncoder", ints(0, 0), cats_int64s=[5, 3], zeros=0)[0]).compile()
    assert program.run({"x0": ints(3, 5)})["y0"].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(rillet.InputError, match="category"):
        program.run({"x0": ints(3, 4)})


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 19, "ai.onnx.ml" : 3]> {text}')


PIPELINE = parse("""
    fruit (string[N, 2] words) => (string[N] label, seq(map(string, float)) chances, int64[N] size) {
        zero = Constant <value_int = 0> ()
        one = Constant <value_int = 1> ()
        colour = Gather <axis = 1> (words, zero)
        name = Gather <axis = 1> (words, one)
        size = ai.onnx.ml.CategoryMapper <cats_strings = ["big", "red"], cats_int64s = [9, 4]> (name)
        hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "grün", "pear"]> (colour)
        label, scores = ai.onnx.ml.LinearClassifier <
            classlabels_strings = ["pear", "apple", "fig"], intercepts = [0.0, 0.1, 0.2],
            coefficients = [0.0, 1.0, 2.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
        > (hot)
        chances = ai.onnx.ml.ZipMap <classlabels_strings = ["pear", "apple", "fig"]> (scores)
    }
""")
WORDS = np.array([["red", "big"], ["grün", "tiny"], ["blue", "red"], ["pear", ""]], object)


def assert_same(results, wanted):
    label, chances, size = results
    assert (label.dtype, label.tolist(), size.tolist()) == (object, wanted[0].tolist(), wanted[2].tolist())
    assert [list(row.items()) for row in chances] == [list(row.items()) for row in wanted[1]]


def test_strings_and_dicts(tmp_path):
    wanted, model = by_onnxruntime(PIPELINE, {"words": WORDS}), rillet.load(PIPELINE)
    program = model.compile()
    for words in WORDS, WORDS.astype(str), WORDS.tolist():
        assert_same(program.run({"words": words}).values(), wanted)
    many = {"words": np.tile(WORDS, (9, 1))}
    assert_same(program.run(many).values(), by_onnxruntime(PIPELINE, many))
    assert_same(pickle.loads(pickle.dumps(program)).run({"words": WORDS}).values(), wanted)
    model.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(tmp_path / "saved.onnx", full_check=True)
    assert_same(by_onnxruntime(onnx.load(tmp_path / "saved.onnx"), {"words": WORDS}), wanted)
    assert_same(rillet.load(tmp_path / "saved.onnx")(WORDS).values(), wanted)
    assert rillet.load(PIPELINE, outputs=["scores"]).recipe.signature.edges.names == ["words"]
    with pytest.raises(rillet.InputError, match="expects strings"):
        program.run({"words": ints(1, 2)[None]})
    with pytest.raises(rillet.StreamError, match="strings or dicts"):
        program.stream()


def test_strings_that_the_model_does_not_know_stay_apart(tmp_path):
    model = rillet.load(
        parse("""
        pick (string[N] a, string[N] b) => (string[N] y) {
            same = Equal(a, b)
            word = Constant <value_string = "same"> ()
            y = Where(same, word, b)
        }
    """)
    )
    assert model(["x", "y", "same"], ["x", "z", "y"])["y"].tolist() == ["same", "z", "y"]
    with pytest.raises(rillet.Error, match="gives back or compares"):
        model.save(tmp_path / "saved.onnx")


@pytest.mark.parametrize("node", ["Cast <to = 7> (a)", "ArgMax(a)", "ai.onnx.ml.OneHotEncoder <cats_int64s = [0]> (a)"])
def test_codes_never_pass_for_numbers(node):
    with pytest.raises(rillet.LoadError, match="strings"):
        rillet.load(parse(f"leak (string[N] a) => (int64[N] y) {{ y = {node} }}"))


def test_strings_and_dicts_through_the_other_interfaces():
    wanted = by_onnxruntime(PIPELINE, {"words": WORDS})
    assert_same(onnx_backend.prepare(PIPELINE).run([WORDS]), wanted)
    assert_same(ort.InferenceSession(PIPELINE.SerializeToString()).run(None, {"words": WORDS}), wanted)
