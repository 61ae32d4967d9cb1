"""`model.estimate`, what it writes, and the commands."""

import itertools
import json
from html.parser import HTMLParser

import numpy as np
import onnx.parser
import pytest
import yaml
from estimate_files import custom, one_operator, row_of, single, unit_rates, write

import rillet
from rillet.cli import main
from rillet.codegen.llvm.builder import Module
from rillet.estimate.platforms import Platform
from rillet.estimate.simulator.timetable import Timetable

rng = np.random.default_rng(0)


def weights(*shape):
    return rng.standard_normal(shape, np.float32)


def product(depth, width):
    matrix = weights(depth, width)
    return rillet.trace(lambda x: {"y": x @ matrix}, {"x": f"T,{depth},f32"})


@pytest.fixture(scope="module")
def network():
    taps, square, dense = weights(16, 8, 3), weights(16, 16), weights(16, 32)

    def function(x):
        frames = np.tanh(rillet.conv(x, taps))[0].T
        _, states = rillet.scan(lambda h, frame: (np.tanh(h @ square + frame),) * 2, np.zeros(16, np.float32), frames)
        scores = np.exp(states @ dense)
        return {"states": states, "y": scores / scores.sum(-1, keepdims=True)}

    return rillet.trace(function, {"x": "1,8,T,f32"})


def test_a_product_is_gwrs_gemm_and_no_code_is_made(platform, tmp_path, monkeypatch):
    monkeypatch.delattr(Module, "function")
    result = product(5, 8).estimate(platform(unit_rates()), T=4)
    assert (result.compute_ticks, result.machine_ops) == (288, {"adds": 128, "muls": 160, "compares": 0})
    result.save_timetable(tmp_path / "t.yaml")
    written = yaml.safe_load((tmp_path / "t.yaml").read_text())
    assert written.keys() == {"nodes", "edges"}
    assert [node["op"] for node in written["nodes"] if node["kind"] == "compute"] == ["gemm"]


def test_four_bit_weights_are_fewer_bytes_for_the_same_products(platform):
    model = product(256, 128)
    small = model.quantize([{"x": weights(2, 256)}], weights="int4", activations="float")
    plain, blocks = (each.estimate(platform(unit_rates()), T=2) for each in (model, small))
    assert small.cost().parameters == 256 * 128 + 8 * 128
    assert blocks.machine_ops["muls"] == plain.machine_ops["muls"]
    assert sum(node.bytes for node in blocks.nodes) == 256 * 128 * 5 // 8 + 2 * (256 + 128) * 4


def test_a_pointwise_chain_is_one_kernel(platform):
    model = rillet.trace(lambda x: {"y": np.maximum(x * x + x, 0)}, {"x": "T,f32"})
    (node,) = model.estimate(platform(single(muls_per_tick=64)), T=4096).nodes
    assert (node.flops, node.bytes, node.bound) == (3 * 4096, 2 * 4 * 4096, "transfer")


def test_work_is_spread_over_the_elements_by_their_speed(platform):
    model, machine = product(256, 256), row_of(4)
    alone, together = (model.estimate(platform(found), T=256) for found in (row_of(1), machine))
    assert together.machine_ops == alone.machine_ops
    assert 3.5 < alone.ticks / together.ticks <= 4.1
    assert min(together.utilisation.values()) > 0.85
    assert together.nodes[0].bound == "compute"
    machine["processing_elements"][0]["config"]["muls_per_tick"] = 0
    assert model.estimate(platform(machine), T=256).utilisation["pe0"] == 0


def test_less_sram_means_more_traffic_until_nothing_fits(platform):
    model = product(128, 128)
    roomy, tight = (model.estimate(platform(single(sram_bytes=size)), T=128) for size in ("1MiB", "16KiB"))
    assert tight.machine_ops == roomy.machine_ops
    assert roomy.nodes[0].bytes == 3 * 4 * 128 * 128 < tight.nodes[0].bytes / 2
    softmax = rillet.trace(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), {"x": "4,128"})
    with pytest.raises(rillet.Error, match=r"cannot fit.* 1,024 bytes for a single result"):
        softmax.estimate(platform(single(sram_bytes=1000)))
    with pytest.raises(rillet.Error, match=r"cannot fit.*capacity_bytes"):
        model.estimate(platform(single({"capacity_bytes": "64KiB"})), T=128)


@pytest.mark.parametrize("machine", [row_of(3, sram_bytes="8KiB"), "raspberry-pi-4", "raspberry-pi-5-quad"], ids=str)
@pytest.mark.parametrize("is_pulsed", [False, True])
def test_a_written_schedule_simulates_to_the_same_time(network, platform, tmp_path, machine, is_pulsed):
    machine = Platform.load(machine) if isinstance(machine, str) else platform(machine)
    result = network.pulse("T", 4).estimate(machine) if is_pulsed else network.estimate(machine, T=200)
    assert result.seconds_per_pulse == (result.seconds if is_pulsed else None)
    assert sum(node.ticks for node in result.nodes) == pytest.approx(result.ticks, abs=1)
    result.save_timetable(path := tmp_path / "t.yaml")
    assert Timetable.load(path) == result._timetable
    assert result._timetable.rillet_format == 1
    again = machine.simulate(path)
    assert (again.ticks, again.machine_ops) == (result.ticks, result.machine_ops)


def test_the_schedule_does_the_arithmetic_of_the_model(network, platform):
    for length in (2, 3, 4, 500):
        cost, result = network.cost(T=length), network.estimate(platform(row_of(3, sram_bytes="8KiB")), T=length)
        assert result.machine_ops == {"adds": cost.adds, "muls": cost.muls + cost.divides, "compares": cost.compares}


def test_a_stream_keeps_weights_that_fit_in_sram(platform):
    pulsed = product(64, 64).pulse("T", 1)
    kept, fetched = (pulsed.estimate(platform(single(sram_bytes=size))) for size in ("1MiB", "8KiB"))
    assert sum(node.bytes for node in kept.nodes) < 1024 < 8192 < sum(node.bytes for node in fetched.nodes)


def test_sizes_must_be_given_and_suit_the_model(network):
    with pytest.raises(rillet.InputError, match='"T", a size of the inputs'):
        network.estimate("raspberry-pi-5")
    with pytest.raises(rillet.Error):
        network.estimate("raspberry-pi-5", T=0)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()


def test_simulate_keeps_names_as_text(capsys, tmp_path):
    name = '</title><script>alert("&")</script>[red]'
    files = write(tmp_path, one_operator(custom(name, adds=7), [[4]], [4])), write(tmp_path, unit_rates())
    command = "simulate", files[0], "--platform", files[1]
    status, out, _ = run(capsys, *command, "--json", "--trace", tmp_path / "t.json", "--html", tmp_path / "p.html")
    report = json.loads(out)
    assert (status, report["ticks"], report["compute_ticks"], report["seconds"]) == (0, 27, 7, pytest.approx(27e-9))
    assert report["machine_ops"] == {"adds": 7, "muls": 0, "compares": 0}
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    slices = [(e["name"], e["cat"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert slices == [(name, "transfer", 0, 0.01), (name, "compute", 0.01, 0.007), (name, "transfer", 0.017, 0.01)]
    page = Page((tmp_path / "p.html").read_text("utf-8"))
    assert name in page.texts
    assert (page.tags.count("svg"), page.tags.count("circle"), page.tags.count("script")) == (2, 1, 0)
    assert name in run(capsys, *command)[1]
    status, out, err = run(capsys, *command, "--html", tmp_path / "absent" / "p.html")
    assert (status, out, "cannot write" in err) == (1, "", True)


def test_estimate_from_the_command_line(capsys, tmp_path, network, platform):
    network.save(model := tmp_path / "m.onnx")
    command = "estimate", model, "--platform", write(tmp_path, row_of(3, sram_bytes="8KiB"))
    status, out, _ = run(capsys, *command, "--size", "T=200", "--json", "--trace", tmp_path / "t.json")
    assert (status, json.loads(out)["ticks"]) == (0, rillet.load(model).estimate(command[-1], T=200).ticks)
    events = [e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    for a, b in itertools.pairwise(sorted(events, key=lambda event: (event["tid"], event["ts"]))):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-9
    assert "time per pulse" in run(capsys, *command, "--along", "T")[1]
    assert "--size" in run(capsys, *command)[2]


def test_a_size_from_the_data_that_cannot_be_is_named():
    text = """<ir_version: 10, opset_import: ["" : 18]> g (float[T] x, float[T] z) => (y) {
        mask = IsNaN(x)  [pick] some = Compress(x, mask)  y = Add(some, z) }"""
    model = rillet.load(onnx.parser.parse_model(text))
    (found,) = model.recipe.core_graph.bound_symbols
    assert model.estimate("raspberry-pi-5", T=8, **{found: 8}).ticks > 0
    with pytest.raises(rillet.InputError, match=f"cannot broadcast.*{found}=5"):
        model.estimate("raspberry-pi-5", T=8, **{found: 5})
