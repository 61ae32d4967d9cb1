"""PyTorch is the oracle for its own modules. These tests skip unless the `torch` extra is installed."""

import inspect
import pickle
import re
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest

import rillet

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn

ROOT = Path(__file__).parents[2]
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
BACKEND = EntryPoint("rillet", _PROJECT["entry-points"]["torch_dynamo_backends"]["rillet"], "").load()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_close(got, want):
    np.testing.assert_allclose(got, want.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def line_of(kind, text):
    lines, start = inspect.getsourcelines(kind)
    return f"test_pytorch.py:{start + next(i for i, line in enumerate(lines) if text in line)}"


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(5, 8, 3), nn.BatchNorm1d(8), nn.Dropout())
        self.gru, self.out = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.out(self.gru(self.front(x.transpose(1, 2)).transpose(1, 2))[0])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids, scale=None, mask=None):
        hidden = self.layer(self.table(ids), src_key_padding_mask=mask)
        return {"hidden": hidden, "nothing": None, "mean": hidden.sum(1) / ids.shape[1]}


class Branching(nn.Module):
    def forward(self, x):
        if x.shape[0] == 1:
            return x
        if x.shape[0] > 50 and x.shape[0] % 2 == 0:
            return x * 2
        return -x


class Flawed(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.flaw = flaw
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        match self.flaw:
            case "data":
                return x if x.sum() > 0 else -x
            case "loop":
                return sum(x[i] for i in range(len(x)))
            case "operator":
                return torch.special.zeta(x, x)
            case "mean":
                return x - x.mean(0)
            case "state":
                return x + self.count.add_(1)


def test_a_module_runs_at_any_size_and_streams():
    module = Causal()
    model = pickle.loads(pickle.dumps(rillet.from_torch(module, {"feat": "B,T,5"}, outputs=["y"])))
    assert module.training and str(model.outputs["y"]) == "B,T,4,f32" and "out.weight" in model.weights
    for shape in [(1, 1, 5), (2, 300, 5), (1, 23, 5)]:
        x = torch.randn(shape)
        assert_close(model(x.numpy())["y"], module.eval()(x))
    stream = model.pulse("T", 4).compile().stream()
    pieces = [stream.push({"feat": chunk}) for chunk in np.array_split(x.numpy(), 5, axis=1)] + [stream.flush()]
    assert_close(np.concatenate([piece["y"] for piece in pieces], 1), module(x))


def test_arguments_go_by_name_and_results_keep_their_keys():
    module = Encoder().eval()
    model = rillet.from_torch(module, {"mask": "B,T,bool", "ids": "B,T,i64"})
    assert (list(model.inputs), list(model.outputs)) == (["ids", "mask"], ["hidden", "mean"])
    for batch, length in [(1, 1), (3, 7)]:
        ids, mask = torch.randint(20, (batch, length)), (torch.arange(length) > 4).expand(batch, -1)
        assert_close(model(ids.numpy(), mask.numpy())["mean"], module(ids, mask=mask)["mean"])


def test_a_table_of_positions_serves_to_its_last_row():
    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.arange(20.0)[: x.shape[0]]

    model = rillet.from_torch(Positions(), {"x": "T"})
    assert_close(model(np.zeros(20, "f"))["output"], torch.arange(20.0))


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_exported_program_keeps_its_limits(is_saved, tmp_path):
    program = torch.export.export(
        Branching(), (torch.ones(60),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC(max=90)},)
    )
    if is_saved:
        torch.export.save(program, tmp_path / "m.pt2")
        with pytest.raises(rillet.LoadError, match=r"\.pt2 archive.*torch\.export\.load"):
            rillet.load(tmp_path / "m.pt2")
        program = torch.export.load(tmp_path / "m.pt2")
    model = rillet.load(program, inputs={"x": "T"})
    assert_close(model(np.ones(52, "f"))["output"], torch.full([52], 2.0))
    for length in (50, 53, 92):
        with pytest.raises(rillet.InputError, match="traced the module only for some sizes"):
            model(np.ones(length, "f"))


def test_a_fixed_size_of_an_exported_program_stays_fixed():
    with pytest.raises(rillet.LoadError, match="fixed it at 60"):
        rillet.load(torch.export.export(Branching(), (torch.ones(60),)), inputs={"x": "T"})


def test_sizes_that_take_another_path_are_refused():
    model = rillet.from_torch(Branching(), {"x": "T"}, sizes={"T": 10})
    assert_close(model(np.ones(50, "f"))["output"], -torch.ones(50))
    for length, text in [(1, "== 1"), (52, "> 50")]:
        with pytest.raises(rillet.InputError, match=line_of(Branching, text)):
            model(np.ones(length, "f"))


@pytest.mark.parametrize(
    ("flaw", "text"), [("data", "x.sum()"), ("loop", "range("), ("operator", "zeta"), ("mean", "x.mean")]
)
def test_a_refusal_shows_the_modules_line(flaw, text):
    with pytest.raises(rillet.Error, match=line_of(Flawed, text)):
        rillet.from_torch(Flawed(flaw), {"x": "T,2"}, sizes={"T": 4}).pulse("T")


def test_state_is_refused():
    with pytest.raises(rillet.LoadError, match='changes "count"'):
        rillet.from_torch(Flawed("state"), {"x": "2"})
    with torch.no_grad(), pytest.raises(rillet.Error, match="changes"):
        torch.compile(Flawed("state"), backend=BACKEND)(torch.ones(2))


@pytest.mark.parametrize("options", [None, {"freeze": True}])
def test_the_backend_follows_sizes_and_weights(options, monkeypatch):
    fed, run = set(), rillet.Program.run
    monkeypatch.setattr(rillet.Program, "run", lambda program, feeds: fed.add(len(feeds)) or run(program, feeds))
    module = nn.Sequential(nn.Conv1d(5, 8, 3), nn.BatchNorm1d(8), nn.GELU(), nn.Flatten()).eval()
    compiled = torch.compile(module, backend=BACKEND, options=options, dynamic=True)
    with torch.no_grad():
        for shape in [(2, 5, 9), (3, 5, 20), (3, 5, 20)]:
            assert_close(compiled(x := torch.randn(shape)).numpy(), module(x))
            module[1].running_mean += shape[0] - 2
    assert fed == {1 if options else 7}
    with pytest.raises(rillet.InputError, match="no_grad"):
        compiled(x)


def test_the_backend_across_a_break_in_the_graph():
    def function(x, n, scale):
        y, rows = x.T.sin(), x.shape[0] * 2
        torch._dynamo.graph_break()
        return y.T.view(-1)[:n] * rows * scale

    compiled = torch.compile(function, backend=BACKEND)
    for rows, n, scale in [(3, 2, 0.5), (4, 5, 1.5), (5, 6, 2.5)]:
        assert_close(compiled(x := torch.randn(rows, 2), n, scale).numpy(), function(x, n, scale))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_backend_takes_fused_attention(norm_first):
    activation, causal = "gelu" if norm_first else "relu", torch.ones(5, 5, dtype=torch.bool).triu(1)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, activation, batch_first=True, norm_first=norm_first).eval()

    def function(x, padding):
        y = layer(x, causal if norm_first else None, padding)
        return layer.self_attn(y, y, y, key_padding_mask=padding, average_attn_weights=norm_first)

    with torch.inference_mode():
        x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
        for got, want in zip(torch.compile(function, backend=BACKEND)(x, padding), function(x, padding), strict=True):
            assert_close(got.numpy(), want)


def test_the_backend_shows_the_modules_line():
    with torch.no_grad(), pytest.raises(rillet.LoadError, match=line_of(Flawed, "zeta")):
        torch.compile(Flawed("operator"), backend=BACKEND)(torch.ones(2))


@pytest.mark.parametrize("page", ["README.md", "docs/guide/switching.md"])
def test_the_manuals_blocks_run(page):
    module, chunk = nn.Sequential(nn.Linear(80, 4)), np.ones((1, 8, 80), np.float32)
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {"rillet": rillet, "torch": torch, "module": module, "chunk": chunk, "BACKEND": BACKEND}
    exec("".join(blocks).replace('backend="rillet"', "backend=BACKEND"), names)
    assert_close(np.asarray(names.get("frames", names.get("y")))[0, 0], module(torch.ones(80) * ("frames" in names)))
