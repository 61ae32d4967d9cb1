"""What holds for every plan: the roofline, no loss from more hardware, and GWR's validation."""

import graphlib
import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from estimate_files import row_of, single
from onnx import helper

import rillet
from rillet.estimate.simulator.timetable import Compute, Tensor

rng = np.random.default_rng(0)


def weights(*shape):
    return rng.standard_normal(shape, np.float32)


def random_model(draw):
    channels, height, width = (int(draw.choice(sizes)) for sizes in ([3, 8, 12], [1, 5], [16, 45]))

    def layer(x, kind, size):
        match kind:
            case 0:
                return np.maximum(rillet.conv(x, weights(size, x.shape[1], 3, 3), padding=1), 0)
            case 1:
                return rillet.conv(np.tanh(x), weights(size, x.shape[1], 3, 3), stride=2, padding=1)
            case 2:
                return x + rillet.conv(x, weights(x.shape[1], 1, 5, 5), padding=2, groups=x.shape[1])
            case 3:
                return x @ weights(x.shape[-1], 4 * size) + weights(4 * size)
            case 4:
                return np.exp(x) / np.exp(x).sum(-1, keepdims=True)
            case 5:
                return np.concatenate([x * 2, np.abs(x)], 1).transpose(0, 1, 3, 2)
        return x * x.mean((2, 3), keepdims=True)

    layers = [(int(draw.integers(7)), int(draw.choice([4, 11, 24]))) for _ in range(draw.integers(1, 4))]

    def function(x):
        for kind, size in layers:
            x = layer(x, kind, size)
        return x

    return rillet.trace(function, {"x": f"1,{channels},{height},{width}"})


def chip(elements, sram, memories, rate=64, bandwidth=16, requests=16, kind="functional", delay=10):
    """Each device has its own place, so that a larger chip holds a smaller one."""
    config = dict.fromkeys(["adds_per_tick", "muls_per_tick", "compares_per_tick"], rate)
    config |= {"sram_bytes": sram, "num_active_requests": requests}
    memory = {"kind": "ddr", "capacity_bytes": "1GiB", "bw_bytes_per_cycle": bandwidth, "delay_ticks": delay}
    ports = [(f"mem.m{i}", i, 0) for i in range(memories)] + [(f"pe.pe{i}", i % 4, 1 + i // 4) for i in range(elements)]
    return {
        "memory_maps": [{"name": "map", "devices": [{"name": f"m{i}"} for i in range(memories)]}],
        "processing_elements": [{"name": f"pe{i}", "memory_map": "map", "config": config} for i in range(elements)],
        "fabrics": [{"name": "f", "kind": kind, "columns": 8, "rows": 5, "port_bits_per_tick": 1024}],
        "memories": [{"name": f"m{i}", "base_address": i << 32, **memory} for i in range(memories)],
        "connections": [{"connect": [port, f"fabric.f@({column},{row})"]} for port, column, row in ports],
    }


def random_chips(draw):
    """One, and three that each have more of one thing."""
    choices = {"elements": [1, 2, 3, 4], "sram": [2000, 6000, 20_000], "memories": [1, 2, 3]}
    choices |= {"rate": [4, 64, 1024], "bandwidth": [2, 16, 64], "requests": [4, 64], "delay": [10, 100]}
    small = {key: int(draw.choice(values)) for key, values in choices.items()}
    small["kind"] = str(draw.choice(["functional", "routed"]))
    more = {
        "elements": small["elements"] + int(draw.choice([1, 4, 9])),
        "memories": small["memories"] + int(draw.choice([1, 4])),
    }
    more["sram"] = int(small["sram"] * draw.choice([1.2, 2, 16]))
    return small, [small | {key: value} for key, value in more.items()]


def check_gwr_accepts(timetable):
    """Tasks that touch the same bytes, one of them writing, must be ordered. A task may not overwrite its inputs."""
    before, accesses = timetable.wiring.before, []
    ancestors = {}
    for name in graphlib.TopologicalSorter(before).static_order():
        ancestors[name] = set(before[name]).union(*(ancestors[other] for other in before[name]))
    for node in (node for node in timetable.nodes if not isinstance(node, Tensor)):
        for is_write, side in enumerate((timetable.wiring.inputs, timetable.wiring.outputs)):
            for tensor, box in side[node.id]:
                layout = tensor.config
                assert len(layout.shape) >= 2 or not isinstance(node, Compute)
                places = np.arange(np.prod(layout.shape)).reshape(layout.shape)[box.slices].ravel()
                if places.size:
                    accesses.append((node.id, is_write, layout.addr + places * layout.bytes_of(1)))
    for (a, writes, here), (b, overwrites, there) in itertools.combinations(accesses, 2):
        if (writes or overwrites) and here[0] <= there[-1] and there[0] <= here[-1]:
            assert a in ancestors[b] or b in ancestors[a] or not np.intersect1d(here, there, True).size, (a, b)


@pytest.mark.parametrize("seed", [2, 3, 4, 5, 8, 54])
def test_more_hardware_is_never_worse_and_nothing_beats_the_roofline(seed):
    draw = np.random.default_rng(seed)
    model, (small, larger) = random_model(draw), random_chips(draw)
    cost, least = model.cost(), np.inf
    tensors = sum(4 * np.prod(fact.shape) for fact in model.outputs.values()) + 4 * cost.parameters
    for sizes in small, *larger:
        try:
            result = model.estimate(chip(**sizes))
        except rillet.Error as error:
            assert least == np.inf and "cannot fit" in str(error)
            continue
        assert result.ticks >= sum(result.machine_ops.values()) / sizes["rate"] / sizes["elements"]
        assert result.ticks >= tensors / sizes["bandwidth"] / sizes["memories"]
        assert result.machine_ops["muls"] >= cost.muls
        assert result.ticks <= 1.02 * least, sizes
        least = result.ticks if sizes is small else least
        if len(result.tasks) < 200:
            check_gwr_accepts(result._timetable)


def test_tensors_share_addresses_only_when_they_must_and_then_in_order():
    layers = [weights(64, 64) for _ in range(8)]

    def function(x):
        for matrix in layers:
            x = np.tanh(x @ matrix)
        return x

    model, machine = rillet.trace(function, {"x": "256,64"}), row_of(2, memory={"capacity_bytes": "420KiB"})
    check_gwr_accepts(model.estimate(machine)._timetable)


@pytest.mark.parametrize(
    "function",
    [lambda x: (x - x.mean(1)[:, None]) / x.std(1)[:, None], lambda x: x.argmax(1), lambda x: np.cumsum(x, 1)],
    ids=["norm", "argmax", "cumsum"],
)
def test_a_row_that_is_longer_than_the_sram_is_cut(function):
    model = rillet.trace(function, {"x": "2,6000"})
    cut, whole = (model.estimate(chip(2, sram, 1)) for sram in ("16KiB", "1MiB"))
    assert cut.machine_ops == whole.machine_ops and whole.ticks <= 1.02 * cut.ticks
    check_gwr_accepts(cut._timetable)


def test_a_sort_is_estimated_by_the_counts_of_its_cost():
    model = rillet.trace(np.argsort, {"x": "30,100"})
    assert model.estimate(row_of(2)).machine_ops["compares"] == model.cost().compares


def test_the_pieces_of_a_recurrence_wait_for_each_other():
    tasks = rillet.trace(np.cumsum, {"x": "6000"}).estimate(chip(4, "16KiB", 1)).tasks
    assert len(tasks) > 2 and all(a.compute[1] <= b.compute[0] for a, b in itertools.pairwise(tasks))


def test_a_stream_with_a_limit_is_estimated_half_way_to_it():
    def attention(x):
        time = np.arange(x.shape[0], like=x)
        scores = np.where(time[:, None] >= time, x @ x.T, -np.inf)
        shares = np.exp(scores - scores.max(1, keepdims=True))
        return shares / shares.sum(1, keepdims=True) @ x

    model = rillet.trace(attention, {"x": "T,32"})
    short, long = (model.pulse("T", max_length=n).estimate(single()).machine_ops["muls"] for n in (200, 400))
    assert 100 * 2 * 32 < long - short < 100 * 3 * 32


@pytest.mark.parametrize("config", [{"muls_per_tick": 128, "sram_bytes": 1100}, {"num_active_requests": 1}])
def test_an_element_of_another_kind_holds_up_nothing(config):
    matrix, machine = weights(64, 64), chip(3, "64KiB", 1)
    model, (first, *others) = rillet.trace(lambda x: x @ matrix, {"x": "16,64"}), machine["processing_elements"]
    odd = first | {"config": first["config"] | config}
    with_it = model.estimate(machine | {"processing_elements": [odd, *others]})
    without = model.estimate(machine, placement={with_it.nodes[0].origins[0]: ["pe1", "pe2"]})
    assert with_it.ticks <= 1.02 * without.ticks


def test_a_large_tensor_is_spread_over_the_memories():
    matrix = weights(512, 512)
    model = rillet.trace(lambda x: x @ matrix, {"x": "1,512"})
    one, four = (model.estimate(chip(1, "4MiB", memories, bandwidth=2, rate=4096, requests=64)) for memories in (1, 4))
    assert one.ticks / four.ticks == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("has_common_memory", [False, True])
def test_elements_with_memories_of_their_own_are_used(has_common_memory, tmp_path):
    first, second = weights(64, 64), weights(64, 64)
    model, machine = rillet.trace(lambda x: np.tanh(x @ first) @ second, {"x": "64,64"}), chip(4, "64KiB", 5, rate=2)
    common = [{"name": "m4"}] * has_common_memory
    machine["memory_maps"] = [{"name": f"map{i}", "devices": [{"name": f"m{i}"}, *common]} for i in range(4)]
    machine["processing_elements"] = [
        e | {"memory_map": f"map{i}"} for i, e in enumerate(machine["processing_elements"])
    ]
    result = model.estimate(machine)
    assert min(result.utilisation.values()) > 0.9
    result.save_timetable(tmp_path / "t.yaml")
    assert ("through" in (tmp_path / "t.yaml").read_text()) != has_common_memory
    assert rillet.Platform.load(machine).simulate(tmp_path / "t.yaml").ticks == result.ticks


def test_a_dynamically_quantized_product_runs_at_the_int8_rate():
    matrix = weights(128, 128)
    model = rillet.trace(lambda x: x @ matrix, {"x": "64,128"}).quantize(
        [{"x": weights(64, 128)}], activations="dynamic"
    )
    fast = single(rates={"int8": {"muls_per_tick": 4096, "adds_per_tick": 4096}})
    assert model.estimate(fast).compute_ticks < model.estimate(single()).compute_ticks / 10


def test_nodes_can_be_pinned():
    first, second = weights(64, 64), weights(64, 64)

    def function(x):
        y = x @ first
        return y @ second + y

    model = rillet.trace(function, {"x": "64,64"})
    early, late = (node.origins[0] for node in model.estimate(row_of(4)).nodes)
    result = model.estimate(row_of(4), placement={early: "pe3", late: ["pe0", "pe1"]})
    assert [sorted(node.elements) for node in result.nodes] == [["pe3"], ["pe0", "pe1"]]
    assert {task.element for task in result.tasks if early in task.origins} == {"pe3"}
    for placement, complaint in ({early: "pe9"}, "pe0, pe1"), ({"nothing": "pe0"}, "no kernel"):
        with pytest.raises(rillet.InputError, match=complaint):
            model.estimate(row_of(4), placement=placement)


def test_narrow_weights_and_a_warm_start_move_fewer_bytes():
    matrix = weights(64, 64)
    model = rillet.trace(lambda x: x @ matrix, {"x": "warm,64"})

    def estimate(**options):
        return model.estimate(single(rates={"fp16": {"muls_per_tick": 64}}), sizes={"warm": 1}, **options)

    moved = [estimate(**options).nodes[0].bytes for options in ({}, {"weights": "f16"}, {"warm": True})]
    assert moved == [512 + 64 * 64 * size for size in (4, 2, 0)]
    assert estimate(precision="fast").compute_ticks < estimate(weights="f16").compute_ticks / 3


def test_cores_share_only_what_rillets_threads_would():
    matrix = weights(64, 64)
    model = rillet.trace(lambda x, y: (x @ matrix, np.tanh(y @ matrix)), {"x": "T,64", "y": "T,64"})
    small, large = (
        [model.estimate(name, T=rows) for name in ("raspberry-pi-5", "raspberry-pi-5-quad")] for rows in (8, 2000)
    )
    assert {task.element for task in small[1].tasks} == {"core0"}
    assert small[1].ticks >= 0.98 * small[0].ticks
    assert 2.5 < large[0].ticks / large[1].ticks < 4.1


def test_a_branch_that_the_sizes_decide_costs_the_side_that_is_taken():
    def arm(name, count):
        nodes = [
            helper.make_node("Mul", ["x" if i == 0 else f"{name}{i}", "x"], [f"{name}{i + 1}"]) for i in range(count)
        ]
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(f"{name}{count}", 1, ["T"])])

    nodes = [
        helper.make_node("Size", ["x"], ["size"]),
        helper.make_node("Constant", [], ["limit"], value_int=100),
        helper.make_node("Less", ["size", "limit"], ["is_short"]),
        helper.make_node("If", ["is_short"], ["y"], then_branch=arm("short", 1), else_branch=arm("long", 5)),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, ["T"]) for name in "xy")
    model = rillet.load(helper.make_model(helper.make_graph(nodes, "g", [x], [y])).SerializeToString())
    for length, muls in (50, 50), (200, 1000):
        assert model.estimate(single(), T=length).machine_ops["muls"] == model.cost(T=length).muls == muls


def test_the_sweep_example(tmp_path, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/sweep.py")["main"](tmp_path / "p.png", (1, 4), (1024,))
    one, four = (float(line.split()[2]) for line in capsys.readouterr().out.splitlines())
    assert one > 1.5 * four
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
