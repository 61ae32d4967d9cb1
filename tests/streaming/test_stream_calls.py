"""`push`, `step`, `flush` and `reset`, and models that were streamed by hand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stream_harness import assert_close, assert_same, copied, joined, noise, oracle, parse

import rillet
from rillet.codegen.options import Options
from rillet.driver.pipeline import generate
from rillet.runtime.executable import Context
from rillet.target.host import host_target

FILE = parse(
    """(float[B, 2, T] x) => (float[B, 2, T] y) {
        a = Conv<pads = [3, 3], dilations = [3]>(x, w, bias)  b = Sigmoid(a)  y = CumSum(b, time)
    }""",
    w=noise(2, 2, 3),
    bias=noise(2),
    time=2,
)
CLIP = noise(1, 2, 21)
WANTED = oracle(FILE)({"x": CLIP})


@pytest.fixture(scope="module")
def program():
    return rillet.load(FILE).pulse("T", 2).compile()


@pytest.fixture
def stream(program):
    return program.stream()


def part(start, stop=None):
    return {"x": CLIP[..., start:stop]}


def test_a_push_of_no_frames_changes_nothing(stream):
    pieces = [stream.push(part(*cut)) for cut in [(0, 0), (0, 7), (7, 7), (7, 21), (21, 21)]]
    assert [piece["y"].shape for piece in pieces] == [(1, 2, n) for n in (0, 3, 0, 14, 0)]
    assert_close(joined([*pieces, stream.flush()]), WANTED)


def test_a_stream_that_was_never_fed_flushes_no_frames(stream):
    assert stream.flush()["y"].shape[1:] == (2, 0)


def test_a_long_push_is_one_native_call(stream, monkeypatch):
    stream.push(part(0, 1))
    calls, call = [], Context.invoke
    monkeypatch.setattr(Context, "invoke", lambda *arguments: calls.append(call(*arguments)))
    assert stream.push({"x": noise(1, 2, 1001)})["y"].shape == (1, 2, 999)
    assert len(calls) == 1


def test_warm_up_frames_are_zeros(stream):
    got = joined([copied(stream.step(part(i, i + 2))) for i in range(0, 20, 2)])["y"]
    assert WANTED["y"].all()
    assert not got[..., :3].any()
    assert_close({"y": got[..., 3:]}, {"y": WANTED["y"][..., :17]})


def test_a_step_can_be_fed_its_outputs(program, stream):
    other = program.stream()
    ours = theirs = part(0, 2)["x"]
    for _ in range(6):
        last, ours, theirs = ours, stream.step({"x": ours})["y"], other.step({"x": theirs.copy()})["y"]
        np.testing.assert_array_equal(ours, theirs)
    assert ours.any() and not np.shares_memory(ours, last)


def test_pushes_and_steps_mix_between_whole_pulses(stream):
    pieces = [stream.push(part(0, 5))]
    with pytest.raises(rillet.StreamError, match="part of a pulse"):
        stream.step(part(5, 7))
    pieces += [stream.push(part(5, 6)), copied(stream.step(part(6, 8))), copied(stream.step(part(8, 10)))]
    pieces.append(stream.push(part(10, 11)))
    with pytest.raises(rillet.StreamError, match="part of a pulse"):
        stream.step(part(11, 13))
    pieces += [stream.push(part(11, 12)), copied(stream.step(part(12, 14))), stream.push(part(14))]
    assert_close(joined([*pieces, stream.flush()]), WANTED)


def test_a_step_takes_exactly_one_pulse(stream):
    stream.step(part(0, 2))
    with pytest.raises(rillet.InputError, match="3 frames on axis 2, but a step takes 2"):
        stream.step(part(2, 5))


def test_a_flushed_stream_needs_a_reset(stream):
    stream.step(part(0, 2))
    stream.flush()
    for call in (lambda: stream.push(part(0, 2)), lambda: stream.step(part(0, 2)), stream.flush):
        with pytest.raises(rillet.StreamError, match=r"flushed\. Call reset"):
            call()
    stream.reset()
    batch = {"x": noise(3, 2, 9)}
    assert_close(joined([stream.push(batch), stream.flush()]), oracle(FILE)(batch))


@pytest.mark.parametrize("bad", [{}, {"x": noise(1, 3, 4)}, {"x": noise(2, 2, 4)}, {"x": noise(2, 4)}, {"z": CLIP}])
def test_a_push_of_bad_feeds_leaves_the_stream_as_it_was(stream, bad):
    first = stream.push(part(0, 7))
    with pytest.raises(rillet.InputError):
        stream.push(bad)
    assert_close(joined([first, stream.push(part(7)), stream.flush()]), WANTED)


@pytest.mark.parametrize("frames", [1, 12])
def test_an_interrupted_push_leaves_the_stream_as_it_was(stream, monkeypatch, frames):
    def interrupted(*arguments, call=Context.invoke):
        call(*arguments)
        raise KeyboardInterrupt

    first = stream.push(part(0, 7))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Context, "invoke", interrupted)
        stream.push({"x": noise(1, 2, frames)})
    assert_close(joined([first, stream.push(part(7)), stream.flush()]), WANTED)


def test_a_bad_index_anywhere_in_a_push_leaves_the_stream_as_it_was():
    file = parse(
        """(int64[1, T] x) => (float[1, 2, U] y) {
            rows = Gather(table, x)  a = Transpose<perm = [0, 2, 1]>(rows)  y = Conv<dilations = [2]>(a, w)
        }""",
        table=noise(5, 2),
        w=noise(2, 2, 3),
    )
    tokens, stream = np.arange(17)[None] % 5, rillet.load(file).pulse("T", 2).compile().stream()
    first = stream.push({"x": tokens[:, :7]})
    for length in range(1, 9):
        with pytest.raises(rillet.InputError, match='"rows": index 5 is out of range'):
            stream.push({"x": np.array([[1] * (length - 1) + [5]])})
    assert_close(joined([first, stream.push({"x": tokens[:, 7:]}), stream.flush()]), oracle(file)({"x": tokens}))


def test_many_streams_share_a_program_across_threads(program):
    clips = [noise(1 + seed % 2, 2, 40, seed=seed) for seed in range(8)]
    streams = [program.stream() for _ in clips]

    def push(stream, clip, start):
        return stream.push({"x": clip[..., start : start + 5]})

    with ThreadPoolExecutor(4) as pool:
        rounds = [list(pool.map(push, streams, clips, [start] * len(clips))) for start in range(0, 40, 5)]
    for stream, clip, *pieces in zip(streams, clips, *rounds, strict=True):
        assert_close(joined([*pieces, stream.flush()]), oracle(FILE)({"x": clip}))


def test_inputs_at_different_rates_need_not_keep_pace():
    file = parse(
        """(float[1, 2, S] fast, float[1, 2, T] slow, float[1, 2, 1] gain) => (float[1, 2, T] y, float[1, 2, S] z) {
            a = Conv<strides = [3], pads = [1, 1]>(fast, w)  y = Add(a, slow)
            b = ConvTranspose<strides = [3]>(y, w)  z = Mul(b, gain)
        }""",
        w=noise(2, 2, 3),
    )
    fast, slow, gain = noise(1, 2, 30), noise(1, 2, 10), noise(1, 2, 1)
    stream = rillet.load(file, inputs={"fast": "1,2,3*T"}).pulse("T").compile().stream()
    pieces = [
        stream.push({"fast": fast[..., :20], "slow": slow[..., :1], "gain": gain}),
        stream.push({"fast": fast[..., 20:28], "slow": slow[..., 1:]}),
    ]
    assert [(piece["y"].shape[2], piece["z"].shape[2]) for piece in pieces] == [(1, 3), (8, 24)]
    with pytest.raises(rillet.InputError, match='"fast" has had 28 frames of 3\\*T'):
        stream.flush()
    pieces.append(stream.push({"fast": fast[..., 28:], "slow": slow[..., :0]}))
    assert_close(joined([*pieces, stream.flush()]), oracle(file)({"fast": fast, "slow": slow, "gain": gain}))


BY_HAND = parse(
    """(float[1, 2, 1] x, float[1, 2, 2] cache) => (float[1, 2, 1] y, float[1, 2, 2] kept, float[1, 2, 3] both) {
        both = Concat<axis = 2>(cache, x)  y = Conv(both, w)  kept = Slice(both, one, three, time)
    }""",
    w=noise(2, 2, 3),
    one=[1],
    three=[3],
    time=[2],
)


def test_feedback_keeps_a_cache_from_step_to_step():
    model = rillet.load(BY_HAND).feedback({"kept": "cache"})
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y", "both"])
    program, whole = model.compile(), oracle(BY_HAND)
    stream, spare = program.stream(), program.stream()
    for _ in range(2):
        cache = np.zeros((1, 2, 2), np.float32)
        for i in range(6):
            wanted = whole(part(i, i + 1) | {"cache": cache})
            cache = wanted.pop("kept")
            spare.restore(stream.snapshot())
            got = stream.step(part(i, i + 1))
            assert_close(got, wanted)
            assert_same(spare.step(part(i, i + 1)), got)
        stream.reset()
    with pytest.raises(rillet.StreamError, match=r"no time axis\. Use step"):
        stream.push(part(0, 1))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"cache": "kept"}, "each key must be one of the outputs"),
        ({"both": "cache"}, "keeps its dtype, and its size"),
        ({"kept": "cache", "y": "cache"}, "two outputs"),
        (["kept", "cache"], "takes a dict"),
    ],
)
def test_feedback_refuses_pairs_that_do_not_fit(pairs, message):
    with pytest.raises(rillet.StreamError, match=message):
        rillet.load(BY_HAND).feedback(pairs)


def test_a_step_calls_nothing_outside_its_own_code():
    """So it can neither allocate nor lock. LLVM's intrinsics are instructions, and a system call would be inline."""
    pulsed = rillet.load(FILE).pulse("T")
    generated = generate(pulsed.recipe.core_graph, Options(host_target()))
    declared = [name for name, text in generated.module.declarations.items() if text.startswith("declare")]
    assert declared and all(name.startswith("llvm.") for name in declared)
    assert not any(word in str(generated.module) for word in ("syscall", "svc ", "atomic", "cmpxchg", "llvm.mem"))
