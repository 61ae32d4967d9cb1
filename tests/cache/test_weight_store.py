"""Large weights: stored once, mapped, and safe whatever becomes of the folder."""

import errno
import gc
import mmap
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from cache_harness import printed, start
from onnx import TensorProto, helper, numpy_helper

import rillet
from rillet.codegen.ir import hints
from rillet.driver import cache, weight_store

WIDTH = 512
LAYERS = list(np.random.default_rng(0).integers(-1, 2, (4, WIDTH, WIDTH)).astype("f4") * 4097)  # not float16s
LAYER_BYTES = LAYERS[0].nbytes
X = np.random.default_rng(1).integers(-2, 3, (5, WIDTH)).astype("f4")  # so every sum is exact


def save(path, layers):
    nodes = [helper.make_node("MatMul", ["x", f"w{i}"], [f"y{i}"]) for i in range(len(layers))]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["T", WIDTH])
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    weights = [numpy_helper.from_array(layer, f"w{i}") for i, layer in enumerate(layers)]
    graph = helper.make_graph(nodes, "test", [x], outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.fixture(autouse=True)
def model(folder):
    save("m.onnx", LAYERS[:3])


@pytest.fixture
def heavy(monkeypatch):
    """Only a heavy model has one layout for all sizes, on every processor."""
    monkeypatch.setattr(hints, "HEAVY_BYTES", LAYER_BYTES)


def checked(program=None, layers=LAYERS[:3], **options):
    program = program or rillet.load("m.onnx").compile(**options)
    np.testing.assert_array_equal(list(program.run({"x": X}).values()), [X @ layer for layer in layers])
    return program


def layers_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir()) // LAYER_BYTES


def writable_pack(folder):
    (pack,) = folder.glob("*.weights")
    assert not pack.stat().st_mode & 0o222
    pack.chmod(0o600)
    return pack


def addresses(program):
    return [array.ctypes.data for array in program.general.shared]


def is_mapped(program):
    (kind,) = {type(getattr(array.base, "obj", None)) for array in program.general.shared}
    return kind is mmap.mmap


def refuse(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


def test_programs_map_one_copy(folder, compiled, heavy):
    programs = [checked(), checked(), checked(threads=2), checked(sizes={"T": 2})]
    assert all(map(is_mapped, programs))
    assert [addresses(program) for program in programs] == [addresses(programs[0])] * 4
    assert (len(addresses(programs[0])), layers_in(folder)) == (3, 3)
    assert len(compiled) < 4


@pytest.mark.parametrize("shape", [(512, 1100), (4400, 128)], ids=["wide", "deep"])
def test_a_heavy_model_has_one_layout_for_all_sizes_and_pulses(folder, heavy, shape):
    weights, x = np.resize(LAYERS, shape) / 4097 * 2049, np.resize(X, (100, shape[0])).clip(-1, 1)
    model = rillet.trace(lambda x: {"y": x @ weights}, {"x": f"T,{shape[0]},f32"})
    for rows in (1, 4, 100):
        for program in (model.compile(sizes={"T": rows}), model.pulse("T", rows).compile()):
            np.testing.assert_array_equal(program.run({"x": x[:rows]})["y"], x[:rows] @ weights)
    assert len(list(folder.glob("*.weights"))) == 1


def test_the_branches_of_an_if_share_equal_weights(folder):
    text = f"""<ir_version: 10, opset_import: ["" : 18]> g (bool c, float[5,{WIDTH}] x) => (y) {{
        y = If(c) <then_branch = a () => (p) {{ p = MatMul(x, v) }},
                   else_branch = b () => (q) {{ n = Abs(x)  q = MatMul(n, w) }}> }}"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(LAYERS[0], name) for name in "vw")
    program = rillet.load(model).compile()
    for c, x in ((True, X), (False, abs(X))):
        np.testing.assert_array_equal(program.run({"c": np.array(c), "x": X})["y"], x @ LAYERS[0])
    assert (len(set(addresses(program))), layers_in(folder)) == (1, 1)


def test_another_model_adds_only_its_own_weights(folder):
    checked()
    save("tuned.onnx", layers := [LAYERS[0], LAYERS[3], LAYERS[2]])
    for _ in range(2):
        checked(rillet.load("tuned.onnx").compile(), layers)
    assert layers_in(folder) == 4


def test_a_small_model_has_no_pack(folder):
    save("m.onnx", LAYERS[:1])
    assert not checked(layers=LAYERS[:1]).general.shared
    assert not list(folder.glob("*.weights"))


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x40]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: os.truncate(path, LAYER_BYTES),
        lambda path: path.write_bytes(flipped(path.read_bytes(), LAYER_BYTES + 1003)),
        lambda path: path.write_bytes(b"\xff" * path.stat().st_size),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_lost_or_damaged_pack_is_written_again(folder, compiled, damage):
    checked()
    damage(writable_pack(folder))
    assert all(is_mapped(checked()) for _ in range(2))
    assert len(compiled) == 2


def test_a_program_outlives_the_folder(folder):
    program = checked()
    shutil.rmtree(folder)
    checked(program)
    checked()


def test_packs_are_evicted_and_their_programs_run_on(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 8 << 20)
    programs = []
    for sign, shift in ((1, 0), (-1, 0), (1, 1), (-1, 1)):
        save("m.onnx", layers := [sign * np.roll(layer, shift) for layer in LAYERS[:3]])
        programs.append((checked(layers=layers), layers))
        assert layers_in(folder) < 8
    assert all(is_mapped(checked(*pair)) for pair in programs)


@pytest.mark.parametrize("trouble", ["off", "too small", "full", "full at the end"])
def test_without_the_cache_a_process_still_has_one_copy(folder, monkeypatch, heavy, trouble):
    match trouble:
        case "off":
            monkeypatch.setenv("RILLET_CACHE", "off")
        case "too small":
            monkeypatch.setattr(cache, "MOST_BYTES", 2 << 20)
        case "full":
            monkeypatch.setattr(cache.PartFile, "write", refuse(errno.ENOSPC))
        case "full at the end":
            monkeypatch.setattr(Path, "replace", refuse(errno.ENOSPC))
    first, second = checked(), checked(sizes={"T": 2})
    assert addresses(first) == addresses(second)
    assert not is_mapped(first)
    assert not [*folder.glob("*.weights"), *folder.glob("*.part")]


def test_a_read_only_cache_serves_a_new_program_too(monkeypatch, heavy):
    checked()
    for owner, name in ((os, "utime"), (cache.PartFile, "write")):
        monkeypatch.setattr(owner, name, refuse(errno.EROFS))
    assert is_mapped(checked())
    assert is_mapped(checked(sizes={"T": 2}))


def test_a_pack_that_cannot_be_deleted_or_replaced_does_no_harm(folder, monkeypatch):
    """As on Windows, while another process has it mapped."""

    def sparing(method):
        return lambda *paths: (refuse(errno.EACCES) if paths[-1] == pack else method)(*paths)

    checked()
    pack = writable_pack(folder)
    pack.write_bytes(bytes(pack.stat().st_size))
    for name in ("unlink", "replace"):
        monkeypatch.setattr(Path, name, sparing(getattr(Path, name)))
    assert not is_mapped(checked())
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(cache, "_allowances", {})
    cache.store(["key"], 1)
    assert (cache.fetch(["key"]), pack.exists()) == (1, True)


def test_descriptors_are_bounded_and_freed(monkeypatch):
    gc.collect()
    before = len(weight_store._mappings)
    monkeypatch.setattr(weight_store, "_MOST_MAPPED", before + 1)
    first = checked()
    save("other.onnx", layers := [-layer for layer in LAYERS[:3]])
    assert not is_mapped(checked(rillet.load("other.onnx").compile(), layers))
    assert is_mapped(first)
    del first
    assert len(weight_store._mappings) == before


def test_the_later_of_two_writers_takes_the_pack_of_the_first(folder, monkeypatch, heavy):
    first = checked()
    monkeypatch.setattr(weight_store, "_records", lambda _, look=weight_store._records: look(Path()))  # it looked early
    assert addresses(checked(sizes={"T": 2})) == addresses(first)
    assert layers_in(folder) == 3


def test_processes_that_start_together_leave_one_pack(folder, compiled):
    script = f'print(rillet.load("m.onnx").compile().run({{"x": np.ones((1, {WIDTH}))}})["y2"].tolist())'
    for process in [start(script) for _ in range(2)]:
        assert printed(process) == [str(LAYERS[2].sum(0, keepdims=True).tolist())]
    assert is_mapped(checked())
    assert (layers_in(folder), len(compiled)) == (3, 0)
