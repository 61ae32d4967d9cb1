"""onnxruntime's attention over caches with lengths of their own, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper

import rillet
from tests.streaming.stream_harness import assert_close, noise, oracle

HEADS, SHARED, SIZE = 6, 2, 16
INPUTS = "q k v past_k past_v last total cos sin positions bias sinks _ _ q_norm k_norm lengths"
SHAPES = {"q": "BS?", "k": "BS?", "v": "BS?", "past_k": "B?P?", "past_v": "B?P?", "last": "B", "lengths": "B"}
SHAPES |= {"positions": "BS", "bias": "??ST"}


def single_node(operator, names, feeds, **attributes):
    outputs, names = ["y", "present_k", "present_v"], [name * (name in feeds) for name in names.split()]
    while not names[-1]:
        names.pop()
    inputs = []
    for name, x in feeds.items():
        shape = [n if label == "?" else label for n, label in zip(x.shape, SHAPES.get(name, "?" * x.ndim), strict=True)]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    node = helper.make_node(operator, names, outputs, domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "g", inputs, [helper.make_tensor_value_info(name, 1, None) for name in outputs])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def call(extras, pasts, count, room, seed=0):
    """`pasts` are the lengths of the sequences so far, in buffers of `room`."""
    batch, total, heads = len(pasts), max(pasts) + count, {"q": HEADS, "k": SHARED, "v": SHARED}
    feeds = {name: noise(batch, count, heads[name] * SIZE, seed=seed + i) for i, name in enumerate(heads)}
    if "packed" in extras:
        feeds = {"q": np.concatenate(list(feeds.values()), -1)}
    feeds |= {name: noise(batch, SHARED, room, SIZE, seed=i) for i, name in enumerate(("past_k", "past_v"))}
    feeds |= {"last": np.array(pasts, "i4") + count - 1, "total": np.array(total, "i4")}
    optional = {
        "cos": np.cos(noise(300, SIZE // 2)),
        "sin": np.sin(noise(300, SIZE // 2)),
        "positions": np.arange(batch * count).reshape(batch, count) * 2 + 3,
        "bias": noise(1, HEADS, count, total),
        "sinks": noise(HEADS),
    }
    return feeds | {name: x for name, x in optional.items() if name in extras}


FORMS = {
    "plain": ("", {}),
    "packed, rotary": ("packed cos sin", {"do_rotary": 1, "scale": 0.3}),
    "stated positions": ("cos sin positions", {"do_rotary": 1, "rotary_interleaved": 1}),
    "window, cap and bias": ("bias", {"local_window_size": 4, "softcap": 1.5}),
    "sinks": ("sinks", {}),
    "smooth, both ways": ("", {"smooth_softmax": 1, "causal": 0}),
}


def grouped(name):
    extras, attributes = FORMS[name][0].split(), {"num_heads": HEADS, "kv_num_heads": SHARED, **FORMS[name][1]}
    return extras, single_node("GroupQueryAttention", INPUTS, call(extras, [0], 1, 0), **attributes)


@pytest.mark.parametrize("name", FORMS)
def test_group_query_attention(name):
    extras, file = grouped(name)
    program, expected = rillet.load(file).compile(), oracle(file)
    prompts = [([0, 0], 7, 0), ([0], 70, 80), ([9], 5, 9), ([3], 5, 30)]
    for pasts, count, room in [*prompts, ([37], 1, 37), ([9, 2, 6], 1, 9), ([9, 2], 1, 40)]:
        feeds = call(extras, pasts, count, room)
        assert_close(program.run(feeds), expected(feeds))
    padded = call(extras, [0, 0], 9, 0) | {"last": np.array([8, 2], "i4")}
    got, wanted = program.run(padded), expected(padded)
    if "bias" in extras:  # onnxruntime's kernels disagree on where the window of a padded row lies
        assert np.isfinite(got["y"]).all()
        got["y"][1, 3:] = wanted["y"][1, 3:] = 0
    assert_close(got, wanted)
    assert not program.host_ops


@pytest.mark.parametrize("room", [4, 7])
def test_a_cache_of_the_windows_size(room):
    extras, attributes = ["cos", "sin"], {"do_rotary": 1, "local_window_size": 4, "sliding_window_cache": 1}
    file = single_node(
        "GroupQueryAttention", INPUTS, call(extras, [0], 1, 0), num_heads=HEADS, kv_num_heads=SHARED, **attributes
    )
    model, expected = rillet.load(file), oracle(file)
    program, stream = model.compile(), model.feedback({"present_*": "past_*"}).compile().stream()
    caches, past = {name: np.zeros((1, SHARED, room, SIZE), "f4") for name in ("past_k", "past_v")}, 0
    for count in 2, 1, 11, 1, 1, 1, 1, 3, 1:
        feeds = {name: x for name, x in call(extras, [past], count, 0, past).items() if name not in caches}
        wanted, got = expected(feeds | caches), program.run(feeds | caches)
        past += count
        rows = past if past <= room else 4 + (past - 4) % (room - 3)  # the others are unspecified
        assert_close(*({name: x if name == "y" else x[:, :, :rows] for name, x in y.items()} for y in (got, wanted)))
        caches = {name: wanted.pop(name.replace("past", "present")) for name in caches}
        assert_close(stream.step(feeds), wanted)


@pytest.mark.parametrize("room", [0, 120], ids=["growing", "shared buffer"])
def test_group_query_attention_as_a_stream(room):
    extras, file = grouped("packed, rotary")
    caches = {name: np.zeros((2, SHARED, room, SIZE), "f4") for name in ("past_k", "past_v")}
    unused = {name: x + np.nan for name, x in caches.items()}
    stream, expected = rillet.load(file).feedback({"present_*": "past_*"}).compile().stream(unused), oracle(file)
    for seed, (pasts, count) in enumerate([([0, 0], 62), *(([62 + i, 50 + i], 1) for i in range(40))]):
        feeds = {name: x for name, x in call(extras, pasts, count, 0, seed).items() if name not in caches}
        if seed % 10 == 1:  # the first sequence overwrites its first row before the second one fails
            with pytest.raises(rillet.InputError, match="seqlens_k counts more"):
                stream.step(feeds | {"last": np.array([0, 121], "i4"), "total": np.array(122, "i4")})
        results = expected(feeds | caches)
        caches = {name: results.pop(name.replace("past", "present")) for name in caches}
        assert_close(stream.step(feeds), results)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention_with_a_shared_buffer(unidirectional):
    def feeds(past, count):
        new = {name: noise(2, count, SHARED * SIZE, seed=i) for i, name in enumerate("qkv")}
        caches = {name: noise(2, SHARED, 40, SIZE, seed=i) for i, name in enumerate(("past_k", "past_v"))}
        return new | caches | {"n": np.array([past], "i4")}

    names = "q k v _ _ _ past_k past_v n"
    file = single_node("MultiHeadAttention", names, feeds(0, 1), num_heads=SHARED, unidirectional=unidirectional)
    program, expected = rillet.load(file).compile(), oracle(file)
    for past, count in [(0, 5), (20, 1), (3, 37)]:
        assert_close(program.run(feeds(past, count)), expected(feeds(past, count)))
    with pytest.raises(rillet.InputError, match="the cache is full"):
        program.run(feeds(40, 1))
