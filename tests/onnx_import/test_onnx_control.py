"""If, Loop, Scan and functions."""

import numpy as np
import onnx
import pytest
from onnx_harness import by_reference, check, ints, noise, parse, typed

import rillet
from rillet.ops import Loop, Scan

ONE = np.float32(1)


@pytest.mark.parametrize("taken", [True, False])
def test_branches_of_different_length(taken):
    model = parse(
        """g (bool c, float[N] x) => (float[?] y) {
            y = If(c) <then_branch = t () => (float[?] a) { a = Concat<axis=0>(x, x) },
                       else_branch = e () => (float[?] b) { b = Neg(x) }>
        }"""
    )
    check(model, {"c": np.array(taken), "x": noise(3)})


@pytest.mark.parametrize("taken", [True, False])
def test_branches_of_different_rank(taken):
    model = parse(
        """g (bool c, float[N] x) => (float[1,1] y) {
            z = If(c) <then_branch = t () => (float[?,?] a) { a = Unsqueeze(x, axes) },
                       else_branch = e () => (float[?] b) { b = Neg(x) }>
            total = ReduceSum(z)
            y = Flatten<axis=0>(total)
        }""",
        axes=ints(0),
    )
    check(model, {"c": np.array(taken), "x": noise(3)}, by_reference)


def test_a_branch_that_cannot_be_typed_fails_only_if_taken():
    model = parse(
        """g (bool c, float[3] x) => (float[3] y) {
            y = If(c) <then_branch = t () => (float[3] a) { a = Add(x, w) },
                       else_branch = e () => (float[3] b) { b = Neg(x) }>
        }""",
        w=noise(4),
    )
    check(model, {"c": np.array(False), "x": noise(3)}, [-noise(3)])
    with pytest.raises(rillet.InputError, match="branch taken"):
        rillet.load(model).compile().run({"c": np.array(True), "x": noise(3)})


def looping(step, carried="float[?]", **weights):
    """A loop whose `step` makes `more`, `next` and `item` from `i`, `c` and `v`."""
    return parse(
        f"""g (int64 trips, bool go, float[N] x) => (float[?] last, float[?,?] items) {{
            last, items = Loop(trips, go, x) <body = b (int64 i, bool c, {carried} v)
                => (bool more, {carried} next, float[?] item) {{ {step} }}>
        }}""",
        **weights,
    )


def feeds(trips, go=True):
    return {"trips": np.array(trips), "go": np.array(go), "x": np.float32([1, 2, 3])}


COUNTED = "more = Identity(c) step = Cast<to=1>(i) next = Add(v, step) item = Mul(v, x)"
UNTIL_LARGE = "next = Add(v, v) total = ReduceSum<keepdims=0>(next) more = Less(total, limit) item = Neg(v)"


def test_a_counted_loop_is_a_scan():
    kinds = [type(node.op) for node in typed(looping(COUNTED)).nodes]
    assert Scan in kinds
    assert Loop not in kinds
    check(looping(COUNTED), feeds(4))


@pytest.mark.parametrize("step", [COUNTED, UNTIL_LARGE])
@pytest.mark.parametrize("fed", [feeds(0), feeds(-2), feeds(3, go=False)])
def test_a_loop_that_never_runs(step, fed):
    check(looping(step, limit=ONE), fed, [fed["x"], np.zeros((0, 3), np.float32)])


@pytest.mark.parametrize("trips", [2, 2**63 - 1])
def test_a_loop_with_a_condition(trips):
    check(looping(UNTIL_LARGE, limit=np.float32(100)), feeds(trips))


def test_a_loop_whose_value_grows():
    check(looping("more = Identity(c) next = Concat<axis=0>(v, x) item = ReduceSum(v)"), feeds(3))


def test_a_loop_that_slices_by_its_counter():
    step = "more = Identity(c) next = Neg(v) a = Unsqueeze(i, zero) b = Add(a, one) item = Slice(v, a, b)"
    check(looping(step, zero=ints(0), one=ints(1)), feeds(3))


def test_a_random_loop_stacks_the_steps_that_it_took():
    step = "item = RandomUniformLike(v) next = Add(v, item) s = ReduceMax<keepdims=0>(next) more = Less(s, limit)"
    results = rillet.load(looping(step, limit=np.float32(9))).compile().run(feeds(10**6))
    np.testing.assert_allclose(results["items"].sum(0) + feeds(0)["x"], results["last"], rtol=1e-5)


def test_a_loop_that_builds_a_sequence():
    model = parse(
        """g (int64 trips, float[2] x) => (float[?] y) {
            none = SequenceEmpty()
            all = Loop(trips, go, none) <body = b (int64 i, bool c, seq(float[2]) s) => (bool d, seq(float[2]) t) {
                d = Identity(c) f = Cast<to=1>(i) item = Mul(x, f) t = SequenceInsert(s, item)
            }>
            y = ConcatFromSequence<axis=0>(all)
        }""",
        go=np.array(True),
    )
    check(model, {"trips": np.array(3), "x": noise(2)})


@pytest.mark.parametrize("inputs", [[0, 0], [1, 0], [1, 1]])
@pytest.mark.parametrize("output", [0, 1])
def test_scan_axes_and_directions(inputs, output):
    model = parse(
        f"""g (float[2] s, float[2,T] a, float[T,2] b) => (float[2] last, float[2,T] y) {{
            last, y = Scan(s, a, b) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_output_axes = [-1],
                scan_input_directions = {inputs}, scan_output_directions = [{output}],
                body = f (float[2] h, float[2] p, float[2] q) => (float[2] n, float[2] o) {{
                    m = Mul(h, p) n = Add(m, q) o = Neg(n)
                }}>
        }}"""
    )
    check(model, {"s": noise(2), "a": noise(2, 4), "b": noise(4, 2)})


def test_functions_have_attributes_defaults_and_opsets_of_their_own():
    model = parse(
        """g (float[2,3,4] x) => (float[2,3,4] y) { a = local.Outer<slope=0.5>(x) y = local.Inner(a) }
        <domain: "local", opset_import: ["local" : 1]>
        Outer <slope> (x) => (y) { y = local.Inner<leak: float = @slope>(x) }
        <domain: "local", opset_import: ["" : 11]>
        Inner <leak: float = 0.25> (x, low) => (y) {
            a = LeakyRelu<alpha: float = @leak>(x) b = Clip(a, low) y = Softmax(b)
        }"""
    )

    def inner(x, leak):
        weights = np.exp(np.where(x < 0, x * leak, x))
        return weights / weights.sum((1, 2), keepdims=True)

    check(model, {"x": noise(2, 3, 4)}, [inner(inner(noise(2, 3, 4), 0.5), 0.25)])


def test_a_function_that_calls_itself_is_refused():
    model = parse(
        """g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]> F (x) => (y) { y = local.F(x) }"""
    )
    with pytest.raises(rillet.LoadError, match='"F" calls itself'):
        rillet.load(model)


def test_a_batched_scan_with_lengths():
    text = """m (int64[2] lengths, float[2, 3] start, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] y) {
        last, y = Scan <num_scan_inputs = 1, directions = [1],
                        body = b (float[3] s, float[3] i) => (float[3] t, float[3] o) {
            t = Add(s, i)
            o = Identity(t)
        }> (lengths, start, x)
    }"""
    check(parse(text, 8), {"lengths": ints(4, 2), "start": noise(2, 3), "x": noise(2, 4, 3)})


@pytest.mark.parametrize("condition", ['""', "on"])
def test_a_loop_may_change_nothing(condition):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        net (int64 trips, bool on, float[T] x) => (float[T] y) {{
            y = Loop(trips, {condition}, x) <body = step (int64 i, bool c, float[T] a) => (bool d, float[T] b) {{
                d = Identity(c)
                b = Identity(a)
            }}>
        }}""")
    x = noise(5)
    results = rillet.load(model).compile().run({"trips": np.array(3), "on": np.array(True), "x": x})
    assert results["y"].tolist() == x.tolist()
