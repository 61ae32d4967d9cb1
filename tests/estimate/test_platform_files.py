"""Reading and writing platforms and timetables."""

import sys

import pytest
from estimate_files import compute, custom, edges, one_operator, single, tensor, write

import rillet
from rillet.estimate.platforms import Platform
from rillet.estimate.simulator.timetable import Timetable

PLATFORM = """\
# Café
defaults:
  fast: &fast {adds_per_tick: 1e2, sram_bytes: 0x20_0000}
  slow: &slow {<<: *fast, adds_per_tick: 2}
memory_maps:
  - name: map
    devices: [{name: dram}]
processing_elements:
  - name: a
    memory_map: map
    config: *fast
  - name: b
    memory_map: map
    config: {<<: *slow, sram_bytes: 64KiB}
caches:
  - name: c
fabrics:
  - {name: f, kind: routed, columns: 2, rows: 1, fabric_ports_per_node: 2}
memories:
  - name: dram
    kind: ddr
    base_address: 0x1_0000_0000
    capacity_bytes: 10MB
connections:
  - connect: [pe.a, cache.c]
  - connect: [cache.c, "fabric.f@(0,0)"]
  - connect: [pe.b, "fabric.f@(0,0).1"]
  - connect: [mem.dram, "fabric.f@(1,0)"]
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_platform_is_read_however_it_is_saved(tmp_path, encoding, newline):
    (path := tmp_path / "p.yaml").write_text(PLATFORM, encoding, newline=newline)
    loaded = Platform.load(path)
    a, b = (element.config for element in loaded.hardware.processing_elements)
    assert (a.adds_per_tick, a.sram_bytes, a.muls_per_tick, b.adds_per_tick, b.sram_bytes) == (
        100,
        2 << 20,
        4,
        2,
        65536,
    )
    assert (loaded.hardware.memories[0].base_address, loaded.hardware.memories[0].end) == (1 << 32, (1 << 32) + 10**7)
    loaded.save(tmp_path / "again.yaml")
    assert Platform.load(tmp_path / "again.yaml").hardware.model_dump() == loaded.hardware.model_dump()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("    kind: ddr", "    kind: ddr\n    colour: red", r"line 22, memories\[0\].colour: unknown key"),
        ("capacity_bytes", "capacity", r"line 23, memories\[0\].capacity: unknown key"),
        ("    kind: ddr\n", "", r"memories\[0\].kind: it is missing"),
        ("kind: ddr", "kind: tape", r"memories\[0\].kind: it should be 'hbm' or 'ddr', not 'tape'"),
        ("10MB", "lots", r"capacity_bytes: it should be a number of bytes.*'lots'"),
        ("64KiB", "0", r"processing_elements\[1\].config.sram_bytes: it should be greater"),
        ("name: b", "name: a", r'processing_elements\[1\].name: "a" is used twice'),
        ("{name: dram}", "{name: sram}", r'devices\[0\]: there is no memory "sram"'),
        ("pe.b,", "pe.z,", r'line 27, connections\[2\].connect\[0\]: there is no pe "z"'),
        ("(1,0)", "(2,0)", "outside the columns, rows and ports"),
        ("(0,0).1", "(0,0).0", "is connected twice"),
        ("    kind: ddr", "    kind: ddr\n    kind: hbm", '"kind" is given twice at line 22'),
        ("caches:", "caches: [", "not valid YAML"),
        ("caches:", "rillet_format: 2\nnews: 1\ncaches:", "rillet_format 2, but this rillet reads 1"),
        (PLATFORM, "", "not a platform"),
    ],
)
def test_a_mistake_in_a_platform_is_named(tmp_path, old, new, complaint):
    (path := tmp_path / "p.yaml").write_text(PLATFORM.replace(old, new), "utf-8")
    with pytest.raises(rillet.LoadError, match=r"p\.yaml.*" + complaint):
        Platform.load(path)


def test_presets_say_that_they_are_not_validated():
    with pytest.raises(rillet.LoadError, match="The presets are") as refusal:
        Platform.load("abacus")
    names = str(refusal.value).partition("are: ")[2].rstrip(".").split(", ")
    assert len(names) >= 3
    assert all("Not validated" in Platform.load(name).hardware.description for name in names)


def test_a_missing_extra_gives_the_command_and_cost_does_without(monkeypatch):
    monkeypatch.setitem(sys.modules, "simpy", None)
    model = rillet.trace(lambda x: {"y": x + x}, {"x": "3,f32"})
    assert model.cost().adds == 3
    with pytest.raises(rillet.Error, match=r'pip install "\.\[estimate\]"'):
        model.estimate("raspberry-pi-5")


def test_a_timetable_survives_a_write_and_a_read(tmp_path):
    view = {"offsets": [0, 1, 0, 0], "shape": [1, 1, 4, 4]}
    content = {
        "nodes": [
            tensor("x.in", [1, 2, 4, 4], dtype="int4"),
            compute("pool", {"maxpool": {"kernel_shape": [2, 2], "strides": [2, 2]}}, 1) | {"input_views": [view]},
            tensor("no", [1, 1, 2, 2], 1),
            compute("named", custom("1e3: é <b>\n", adds=1, compares=2), 1, 0),
            compute("bare", {"custom": {"machine_ops": {}}}, 0, 0),
            {"id": "store", "kind": "memory", "op": "store", "pe": "pe0", "config": {"view": view}},
        ],
        "edges": edges(("x.in", "pool.0"), ("pool", "no"), ("no", "named"), ("store", "x.in")),
    }
    first = Timetable.load(write(tmp_path, content))
    first.save(tmp_path / "again.yaml")
    again = Timetable.load(tmp_path / "again.yaml")
    assert again == first
    assert again.model_dump(mode="json", by_alias=True, exclude_unset=True) == content


def test_ports_order_the_operands(simulate):
    product = one_operator("gemm", [[5, 8], [4, 5]], [4, 8])
    product["edges"] = edges(("x0", "op.1"), ("x1", "op"), ("op.0", "y"))
    assert simulate(product, single()).machine_ops == {"adds": 128, "muls": 160, "compares": 0}


def changed(node=None, more_edges=(), op="add", inputs=([4], [4]), output=(4,)):
    timetable = one_operator(op, inputs, list(output))
    timetable["nodes"][-2] |= node or {}
    timetable["edges"] += more_edges
    return timetable


@pytest.mark.parametrize(
    ("timetable", "complaint"),
    [
        (changed({"input_views": [None] * 2}, edges(("y", "op")), inputs=[[4]]), 'cycle: .*"op" -> "y"'),
        (changed({"kind": "think"}), "its 'kind' should be one of 'tensor', 'compute', 'memory', not 'think'"),
        (changed({"speed": 1}), r"nodes\[2\].speed: unknown key"),
        (changed(op=custom(divides=1)), r"nodes\[2\].op.custom.machine_ops.divides: unknown key"),
        (changed(op=custom(adds=-1)), "adds: it should be greater than or equal to 0"),
        (changed(op="conv"), "'add' or 'gemm', not 'conv'"),
        (changed(op={"conv": {}}), "it should be add, gemm"),
        (changed({"id": "x0"}), '"x0" is used twice'),
        (changed(more_edges=edges(("ghost", "op"))), r'edges\[3\].from: there is no node "ghost"'),
        (changed({"input_views": [None]}), "1 input views, but data edges give it 2"),
        (changed({"output_views": [{"offsets": [2], "shape": [4]}]}), r'view of \[4\] at \[2\] is outside "y"'),
        (changed(inputs=[[4], [3]]), r"cannot broadcast \[4\] with \[3\]"),
        (changed(output=[5]), r"output is \[5\], but its inputs give \[4\]"),
        (changed(op="gemm", inputs=[[2, 3], [4, 2]]), "cannot multiply"),
        (changed(op={"maxpool": {"kernel_shape": [9]}}, inputs=[[1, 1, 4]]), "a window of 9 does not fit"),
    ],
)
def test_a_mistake_in_a_timetable_is_named(tmp_path, timetable, complaint):
    with pytest.raises(rillet.LoadError, match=r"\.yaml.*" + complaint):
        Timetable.load(write(tmp_path, timetable))


def test_a_mapping_loads_and_its_mistakes_are_named():
    assert rillet.Platform.load(single(top={"description": None})).hardware.description == ""
    with pytest.raises(rillet.LoadError, match=r"platform, processing_elements\[0\].config.sram: unknown key"):
        rillet.Platform.load(single(sram=1))


def test_clocks_are_told_to_be_of_a_later_gwr(platform):
    with pytest.raises(rillet.LoadError, match=r"line \d+, clocks: .*later than 0f6635f.*clock_ghz"):
        platform(single({"clock": "slow"}, top={"clocks": [{"name": "slow"}]}))
