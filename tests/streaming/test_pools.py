"""Streams that share a pool, each against its own whole clip.

RILLET_POOLED_NETWORKS says how many random networks, and RILLET_FIRST_NETWORK the first seed.
"""

import asyncio
import inspect
import math
import os
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from random_networks import Network
from stream_harness import assert_close, assert_same, joined, noise, oracle, parse
from tornado.websocket import websocket_connect

import rillet
from rillet.driver import compiler, pipeline
from rillet.driver.programs import host_options
from rillet.graph import dims
from rillet.graph.streaming import ROWS
from rillet.ops import Gather
from rillet.runtime.executable import Context
from rillet.runtime.tables import StateTables
from rillet.transforms.batching import in_tables

FIRST = int(os.environ.get("RILLET_FIRST_NETWORK", "0"))
COUNT = int(os.environ.get("RILLET_POOLED_NETWORKS", "4"))
EXAMPLES = Path(__file__).parents[2] / "examples"

FILE = parse(
    """(float[B, 2, T] x, float[1] gain) => (float[B, 2, T] y) {
        a = Conv<pads = [5, 3], dilations = [4]>(x, w)  b = Sigmoid(a)  c = CumSum(b, time)  y = Mul(c, gain)
    }""",
    w=noise(2, 2, 3),
    time=2,
)
WHOLE = oracle(FILE)


@pytest.fixture(scope="module")
def program():
    return rillet.load(FILE).pulse("T", 2).compile()


@pytest.fixture
def batches(monkeypatch):
    """The pulses of each stream in each batch. One that fails is None, since a pool then runs its streams alone."""
    found, run = [], StateTables.run

    def recorded(self, slots, pulses, *rest):
        found.append(None)
        results = run(self, slots, pulses, *rest)
        found[-1] = pulses
        return results

    monkeypatch.setattr(StateTables, "run", recorded)
    return found


def clip(seed, frames=24, batch=1):
    return {"x": noise(batch, 2, frames, seed=seed), "gain": np.float32([seed + 1])}


def part(feeds, start, stop=None):
    return {"x": feeds["x"][..., start:stop].copy()} if start else feeds | {"x": feeds["x"][..., :stop]}


def pushed(pool, clips, cuts, cut=part, axis=-1):
    """Each clip through a stream of its own, in step with the others."""
    streams = [pool.stream() for _ in clips]
    ends = zip([0, *cuts], [*cuts, None], strict=True)
    pieces = [pool.push({s: cut(x, *span) for s, x in zip(streams, clips, strict=True)}) for span in ends]
    results = [joined([*(piece[stream] for piece in pieces), stream.flush()], axis) for stream in streams]
    for stream in streams:
        stream.close()
    return results


def rows(feeds, start, stop):
    return {name: x[start:stop] for name, x in feeds.items()}


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_streams_of_a_random_network_join_and_leave(seed, batches):
    net = Network(seed)
    file = net.model()
    whole, model = oracle(file), rillet.load(file, inputs=net.facts)
    pulsed = model.pulse("T", net.pick(1, 1, 3) * model.pulse("T").pulse_size)
    pool, size = pulsed.compile().pool(3), pulsed.pulse_size
    assert pool.why_unbatched is None
    calls, finished = {}, 0
    while finished < 5:
        if pool.free and net.chance(0.6):
            steps = 2 * math.ceil(net.reach) + 5 * size + net.between(8, 16)
            calls[pool.stream()] = net.clip(steps, net.between(1, 2)), steps, [0], []
        feeds, is_even = {}, net.chance(0.4)
        for stream, (whole_clip, steps, cuts, _) in calls.items():
            if net.chance(0.8):
                cuts.append(min(cuts[-1] + (size if is_even else net.between(0, 3) * size + net.between(0, 1)), steps))
                feeds[stream] = {name: x.copy() for name, x in net.cut(whole_clip, *cuts[-2:]).items()}
        for stream, outputs in pool.push(feeds).items():
            whole_clip, steps, cuts, pieces = calls[stream]
            pieces.append(outputs)
            if cuts[-1] == steps:
                assert_close(joined([*pieces, stream.flush()]), whole(whole_clip))
                stream.close()
                del calls[stream]
                finished += 1
            elif net.chance(0.1):
                stream.restore(stream.snapshot())
    assert batches and None not in batches


def test_a_push_of_equal_lengths_is_one_native_call(program, monkeypatch):
    pool, clips = program.pool(4), [clip(seed) for seed in range(4)]
    feeds = dict(zip((pool.stream() for _ in clips), clips, strict=True))
    pieces, calls = [pool.push({s: part(x, 0, 4) for s, x in feeds.items()})], []
    monkeypatch.setattr(Context, "invoke", lambda *given, invoke=Context.invoke: calls.append(1) or invoke(*given))
    pieces += [pool.push({s: part(x, *span) for s, x in feeds.items()}) for span in [(4, 6), (6, 24)]]
    assert len(calls) == 2
    for stream, x in feeds.items():
        assert_close(joined([*(piece[stream] for piece in pieces), stream.flush()]), WHOLE(x))
        assert all(piece[stream]["y"].flags.owndata for piece in pieces[1:])


def test_a_pooled_stream_does_all_that_a_lone_one_does(program):
    pool, lone, x = program.pool(4), program.stream(), clip(1, 40)
    stream = pool.stream()
    for start, stop, gain in [(0, 7, 2), (7, 13, None), (13, 20, 5), (20, 22, None)]:
        feeds = part(x, start, stop) | ({"gain": np.float32([gain])} if gain else {})
        assert_close(pool.push({stream: feeds})[stream], lone.push(feeds))
        if start:
            assert_close(stream.snapshot(), lone.snapshot())
    assert_close(stream.step(part(x, 22, 24)), lone.step(part(x, 22, 24)))
    assert_close(pool.push({stream: part(x, 24)})[stream], lone.push(part(x, 24)))
    assert_close(stream.process(part(x, 3, 8)), lone.process(part(x, 3, 8)))
    assert_close(stream.flush(), lone.flush())
    with pytest.raises(rillet.StreamError, match="has been flushed"):
        pool.push({stream: part(x, 2, 4)})
    stream.reset()
    assert_close(joined([pool.push({stream: (x := clip(2, batch=3))})[stream], stream.flush()]), WHOLE(x))
    public = {name for name, _ in inspect.getmembers(rillet.Stream, inspect.isfunction) if name[0] != "_"}
    assert public <= vars(rillet.PooledStream).keys()


def test_first_states_that_follow_from_a_knob_and_blocks_of_any_size(batches):
    """Long blocks run alone in bursts, and short ones together."""

    def network(x, knob):
        y = np.tanh(np.pad(x, [(9, 0), (0, 0)]) + knob)
        return {"y": y[9:] * y[4:-5] + y[:-9]}

    pool = rillet.trace(network, {"x": "T,3", "knob": "3"}).pulse("T", up_to=16).compile().pool(2)
    clips = [{"x": noise(150, 3, seed=seed), "knob": noise(3, seed=seed)} for seed in range(2)]
    results = pushed(pool, clips, [3, 23, 90, 110, 111], lambda x, start, stop: x | {"x": x["x"][start:stop]}, 0)
    for got, x in zip(results, clips, strict=True):
        assert_close(got, network(**x))
    assert batches == [(2, 2), (20, 20), (1, 1), (39, 39)]


def test_a_size_from_the_data_may_differ_between_rows(batches):
    file = parse(
        """(float[6] x, int64[1] start, int64[1] count) => (float y, float[2] z) {
            part = Slice(x, zero, count)  squares = Mul(part, part)  y = ReduceSum<keepdims = 0>(squares)
            end = Add(start, two)  pair = Slice(x, start, end)  z = Reshape(pair, two)
        }""",
        zero=[0],
        two=[2],
    )
    pool, whole = rillet.load(file).compile().pool(3), oracle(file)
    streams = [pool.stream() for _ in range(3)]
    for turn in range(3):
        feeds = {s: {"x": noise(6, seed=s.row), "start": np.array([turn + s.row])} for s in streams}
        feeds = {s: fed | {"count": np.array([6 - turn * s.row])} for s, fed in feeds.items()}
        for stream, outputs in pool.push(feeds).items():
            assert_close(outputs, whole(feeds[stream]))
    assert batches == [(1, 1, 1)] * 2
    with pytest.raises(rillet.InputError, match="cannot reshape") as raised:
        pool.push(feeds | {streams[1]: feeds[streams[1]] | {"start": np.array([5])}})
    assert raised.value.row == 1


@pytest.mark.parametrize("bad", [{"x": noise(1, 3, 2)}, {"x": noise(2, 2, 2)}, {"x": noise(2)}, {"z": 1}, {}, None])
def test_a_bad_feed_leaves_every_stream_as_it_was(program, bad):
    pool, clips = program.pool(4), [clip(seed) for seed in range(4)]
    feeds = dict(zip((pool.stream() for _ in clips), clips, strict=True))
    sent = dict(zip(feeds, [0, 1, 9, 8], strict=True))
    first = pool.push({s: part(feeds[s], 0, count) for s, count in sent.items()})
    *good, culprit = feeds
    with pytest.raises(rillet.InputError) as raised:
        pool.push({s: clip(9) for s in good} | {culprit: bad})
    assert raised.value.row == culprit.row
    rest = pool.push({s: part(feeds[s], count) for s, count in sent.items()})
    for stream, x in feeds.items():
        assert_close(joined([first[stream], rest[stream], stream.flush()]), WHOLE(x))


@pytest.mark.parametrize("fault", ["index", "waiting index", "limit", "waiting past the limit"])
def test_what_only_running_finds_names_its_stream_and_changes_none(fault):
    table, places = noise(5, 3), noise(21, 3)

    def network(x):
        y = np.asarray(table, like=x)[x] + np.asarray(places, like=x)[np.arange(x.shape[0], like=x)]
        y = np.pad(y, [(5, 0), (0, 0)])
        return {"y": y[5:] * y[:-5]}

    pool = rillet.trace(network, {"x": "T,i64"}).pulse("T", 2).compile().pool(2)
    feeds = {pool.stream(): np.random.default_rng(seed).integers(5, size=21) for seed in range(2)}
    first = pool.push({s: {"x": x[:6]} for s, x in feeds.items()})
    good, culprit = feeds
    bad = {"index": [0] * 7 + [5], "waiting index": [0, 0, 5], "limit": [0] * 16, "waiting past the limit": [0] * 17}
    with pytest.raises(rillet.InputError, match="out of range" if "index" in fault else "up to T=21") as raised:
        pool.push({good: {"x": np.full(10, 4)}, culprit: {"x": np.array(bad[fault])}})
    assert raised.value.row == culprit.row
    rest = pool.push({s: {"x": x[6:]} for s, x in feeds.items()})
    for stream, x in feeds.items():
        assert_close(joined([first[stream], rest[stream], stream.flush()], 0), network(x))


def test_a_guard_is_checked_in_every_row(batches):
    def attend(x):
        age = np.arange(x.shape[0], like=x)[:, None] - np.arange(x.shape[0], like=x)
        scores = x @ x.T + np.where((age >= 0) & (age < 3), np.float32(0), np.float32(-1e4))
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        return {"y": (shares / shares.sum(axis=1, keepdims=True)) @ x}

    pool = rillet.trace(attend, {"x": "T,4"}).pulse("T").compile().pool(3)
    feeds = {pool.stream(): noise(9, 4, seed=seed) for seed in range(3)}
    first = pool.push({s: {"x": x[:4]} for s, x in feeds.items()})
    with pytest.raises(rillet.InputError, match="finite mask") as raised:
        pool.push({s: {"x": x[4:5] * (1e4 if s.row == 1 else 1)} for s, x in feeds.items()})
    assert (raised.value.row, batches[-1]) == (1, None)
    rest = pool.push({s: {"x": x[4:]} for s, x in feeds.items()})
    for stream, x in feeds.items():
        assert_close(joined([first[stream], rest[stream], stream.flush()], 0), attend(x))


@pytest.mark.parametrize("precision", ["f32", "fast"])
def test_a_nan_reaches_neither_its_neighbours_nor_the_next_stream_in_its_row(precision, batches):
    def network(x):
        y = np.pad(np.tanh(x @ noise(64, 64) / 8), [(3, 0), (0, 0)])
        return {"y": (y[3:] + y[:-3]) @ noise(64, 64, seed=1) / abs(x).max(1, keepdims=True)}

    pool = rillet.trace(network, {"x": "T,64"}).pulse("T").compile(precision=precision).pool(20)
    clips = [{"x": noise(8, 64, seed=seed)} for seed in range(20)]
    spoilt = [{"x": x["x"] * [1, np.nan, np.inf][i % 3]} for i, x in enumerate(clips)]
    before, among, after = (pushed(pool, group, [1, 2, 3], rows, 0) for group in (clips, spoilt, clips))
    assert np.isnan(among[1]["y"]).all() and len(batches) == 9
    for i, wanted in enumerate(before):
        assert_same(after[i], wanted)
        if i % 3 == 0:
            assert_same(among[i], wanted)


BRANCHING = parse(
    """(float[S, 4] x, bool flag, int64 trips, float[4] state) => (float[S, 4] y, float[4] next) {
        a = Add(x, state)
        b = If(flag) <then_branch = t () => (float[S, 4] p) { p = MatMul(a, w) },
                      else_branch = e () => (float[S, 4] q) { q = Sin(a) }>
        y = Loop(trips, yes, b) <body = l (int64 i, bool go, float[S, 4] h) => (bool on, float[S, 4] out) {
            on = Identity(go)  out = Tanh(h)
        }>
        top, order = TopK(y, two)
        last = ReduceMax<keepdims = 0>(y, first)  weight = ReduceSum<keepdims = 0>(top)  next = Mul(last, weight)
    }""",
    w=noise(4, 4),
    yes=True,
    two=[2],
    first=[0],
)


def test_fed_back_streams_take_their_own_branches_and_shapes(batches):
    pool, rng = rillet.load(BRANCHING).feedback({"next": "state"}).compile().pool(5), np.random.default_rng(0)
    starts, by_hand = [noise(4, seed=seed) for seed in range(5)], oracle(BRANCHING)
    states = {pool.stream({"state": start}): start for start in starts}
    for turn in range(8):
        feeds = {
            s: {
                "x": noise(2 + (turn > 3) * (s.row % 2), 4, seed=9 * turn + s.row),
                "flag": np.array(rng.random() < 0.5),
            }
            | {"trips": np.array(rng.integers(1, 4))}
            for s in states
            if rng.random() < 0.9
        }
        for stream, outputs in pool.push(feeds).items():
            wanted = by_hand(feeds[stream] | {"state": states[stream]})
            states[stream] = wanted.pop("next")
            assert_close(outputs, wanted)
    assert None not in batches and sum(map(len, batches)) > 20


def test_each_row_draws_its_own_random_numbers(batches):
    file = parse("(float[50] x) => (float[50] y) { r = RandomUniform<shape = [50]>()  y = Add(x, r) }")
    pool = rillet.load(file).compile().pool(4)
    feeds = {pool.stream(): {"x": np.zeros(50, np.float32)} for _ in range(4)}
    draws = [outputs["y"].tobytes() for _ in range(3) for outputs in pool.push(feeds).values()]
    assert len(set(draws)) == 12 and batches == [(1, 1, 1, 1)] * 2


def test_a_host_operator_sees_each_clip_and_cannot_reenter_the_pool(batches):
    seen, pools = [], []

    @rillet.op("acme::Log", facts=lambda x: x)
    def log(x):
        seen.extend(np.asarray(x).ravel().tolist())
        return [pool.free for pool in pools] or np.log(np.asarray(x))

    def network(x):
        return {"y": rillet.scan(lambda h, row: (h + log(row), h), np.zeros(2, np.float32), x[3:] * x[:-3])[1]}

    pool = rillet.trace(network, {"x": "T,2"}).pulse("T", 2).compile().pool(3)
    clips = [{"x": 1 + abs(noise(11, 2, seed=seed))} for seed in range(3)]
    seen.clear()
    results, in_pool = pushed(pool, clips, [2, 4, 7], rows, 0), sorted(seen)
    assert batches and None not in batches
    products = [x["x"][3:] * x["x"][:-3] for x in clips]
    np.testing.assert_array_equal(in_pool, np.sort(products, None))
    for got, x in zip(results, products, strict=True):
        assert_close(got, {"y": np.cumsum(np.log(x), 0) - np.log(x)})
    pools.append(pool)
    with pytest.raises(rillet.StreamError, match="middle of a call"):
        pushed(pool, clips, [2], rows, 0)


def test_caches_that_grow_run_one_after_another_and_all_or_nothing():
    def network(x, past):
        present = np.concatenate([past, x])
        return {"y": present.sum(0), "present": present}

    pool = rillet.trace(network, {"x": "S,3", "past": "P,3"}).feedback({"present": "past"}).compile().pool(2)
    assert "cache" in pool.why_unbatched
    a, b, x = pool.stream(), pool.stream(), noise(200, 3)
    pool.push({a: {"x": x[:2]}, b: {"x": x[:5]}})
    with pytest.raises(rillet.InputError):
        pool.push({a: {"x": x}, b: {"x": x.T}})
    b.rewind(1)
    results = pool.push({a: {"x": x[2:3]}, b: {"x": x[4:9]}})
    assert_close({"a": results[a]["y"], "b": results[b]["y"]}, {"a": x[:3].sum(0), "b": x[:9].sum(0)})


def test_a_large_state_with_few_weights_is_not_worth_batching():
    model = rillet.trace(lambda x, h: {"y": h.sum() + x, "next": h + x}, {"x": "1", "h": "10000"})
    pool, x = model.feedback({"next": "h"}).compile().pool(1), np.float32([2])
    assert "cost more" in pool.why_unbatched
    stream = pool.stream()
    assert [pool.push({stream: {"x": x}})[stream]["y"] for _ in range(3)] == [2, 20002, 40002]


def test_tables_are_updated_in_place_and_a_dilated_filter_reads_only_its_taps():
    model = rillet.trace(lambda x: {"y": rillet.conv(x, noise(8, 8, 2), dilation=[500])}, {"x": "1,8,T"})
    graph = in_tables(pipeline.run(pipeline.batching(), model.pulse("T").recipe.core_graph), 16)
    gathered = [node.output.size for node in graph.nodes if isinstance(node.op, Gather)]
    assert max(dims.value_of(size, {ROWS: 1}) for size in gathered) == 2 * 8
    state = pipeline.generate(graph, host_options()).interface.state
    assert state.bytes < 1.1 * 16 * 501 * 8 * 4 and not state.is_journalled


def test_rows_are_taken_and_freed(program):
    pool = program.pool(4)
    streams = [pool.stream() for _ in range(4)]
    with pytest.raises(rillet.StreamError, match="full, with 4 streams"):
        pool.stream()
    with streams[2]:
        assert pool.free == 0
    streams[2].close()
    assert (pool.free, pool.stream().row, pool.push({})) == (1, 2, {})
    for call in (streams[2].flush, lambda: pool.push({streams[2]: clip(0)})):
        with pytest.raises(rillet.StreamError, match="closed"):
            call()
    for stranger in (program.stream(), program.pool(4).stream(), "a"):
        with pytest.raises(rillet.StreamError, match="its own stream"):
            pool.push({stranger: clip(0)})
    with pytest.raises(rillet.InputError, match="dict from streams"):
        pool.push(streams)
    with pytest.raises(rillet.StreamError, match="pickled"):
        pickle.dumps(pool)
    for size in (0, 1.5, True, 1 << 40):
        with pytest.raises(rillet.StreamError, match="whole number from 1"):
            program.pool(size)


def test_the_batched_code_comes_from_the_cache(program, monkeypatch):
    program.pool(4)
    monkeypatch.setattr(compiler, "compile_graph", None)
    monkeypatch.setattr(pipeline, "batching", None)
    (got,) = pushed(rillet.load(FILE).pulse("T", 2).compile().pool(4), [clip(0)], [5])
    assert_close(got, WHOLE(clip(0)))


def test_threads_share_a_pool(program):
    pool = program.pool(4)
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda i: pushed(pool, [clip(i), clip(i + 20)], range(2, 24, 3)), range(8))
        for i, (first, second) in enumerate(results):
            assert_close(first, WHOLE(clip(i)))
            assert_close(second, WHOLE(clip(i + 20)))


def test_the_server_example(tmp_path, monkeypatch, batches):
    """With a stand-in for NSNet2."""
    text = "(float[B, N, 161] f) => (float[B, N, 161] gains) { h = MatMul(f, w)  gains = Sigmoid(h) }"
    (path := tmp_path / "model.onnx").write_bytes(parse(text, w=noise(161, 161) / 20).SerializeToString())
    monkeypatch.syspath_prepend(EXAMPLES)
    example, clips = runpy.run_path(EXAMPLES / "denoise_server.py"), [noise(n) / 8 for n in (1500, 2111, 900)]

    async def call(socket, samples, block):
        for start in range(0, len(samples), block):
            await socket.write_message(samples[start : start + block].tobytes(), binary=True)
        await socket.write_message("end")
        pieces = []
        while (message := await socket.read_message()) is not None:
            pieces.append(message)
        return np.frombuffer(b"".join(pieces), "<f4")

    async def serve():
        server, port = example["listen"](path, 0, 2)
        url = f"ws://127.0.0.1:{port}"
        a, b, late = [await websocket_connect(url) for _ in range(3)]
        assert (await late.read_message(), late.close_code) == (None, 1013)
        results = await asyncio.gather(call(a, clips[0], 160), call(b, clips[1], 333))
        rude, gone = [await websocket_connect(url) for _ in range(2)]
        await gone.write_message(clips[0].tobytes(), binary=True)
        gone.close()
        await rude.write_message(b"odd", binary=True)
        assert (await rude.read_message(), rude.close_code) == (None, 1007)
        while await gone.read_message() is not None:
            pass
        results.append(await call(await websocket_connect(url), clips[2], 480))
        server.stop()
        return results

    for got, x in zip(asyncio.run(asyncio.wait_for(serve(), 120)), clips, strict=True):
        assert_close({"clean": got[None]}, example["denoiser"](path).recipe.evaluate({"noisy": x[None]}))

    async def together(batcher):
        """Without sockets, which may deliver two callers' blocks at any distance from each other."""
        streams = [batcher.pool.stream() for _ in range(2)]
        for _ in range(2):
            batches.clear()
            await asyncio.gather(*(batcher.push(stream, clips[0][:320]) for stream in streams))

    asyncio.run(together(example["Batcher"](example["denoiser"](path).pulse("T").compile().pool(2))))
    assert list(map(len, batches)) == [2]
