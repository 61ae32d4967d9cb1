import pytest
from cache_harness import save_model

from rillet.driver import compiler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, and m.onnx in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RILLET_CACHE", str(tmp_path / "my cache"))
    save_model("m.onnx")
    return tmp_path / "my cache"


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that have been compiled, which is to say the misses."""
    graphs, compile = [], compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda graph, options: graphs.append(graph) or compile(graph, options)
    )
    return graphs
