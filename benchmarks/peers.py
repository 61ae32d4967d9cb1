"""The other engines, each set up to be as fast as it can be in float32. Each is imported only when it is used."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # a process that measures a peer's memory must not import rillet
    from benchmarks.cases import Case, Tensors

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # even if it is installed, OpenVINO must not find it

INSTALL = 'pip install -e ".[dev]" && pip install --no-deps -r benchmarks/peers.txt'


@dataclass(frozen=True)
class Runner:
    call: Callable[[], Any]
    """What is timed: NumPy arrays in, NumPy arrays out."""
    by_name: Callable[[Any], "Tensors"] = dict
    """Puts names to what `call` returned."""

    def outputs(self) -> "Tensors":
        return self.by_name(self.call())


@contextmanager
def peer_model(case: "Case", *, fixed: bool = True) -> Iterator[Path]:
    """A copy of the model with the case's inputs and outputs in order, the feeds' shapes, and no other shapes.

    Without `fixed`, the file itself will do, unless the case cuts it.
    """
    import onnx
    from onnx import helper

    def declared(name: str, x: np.ndarray, shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    model = onnx.load(case.model_path)
    graph = model.graph
    is_cut = {*case.feeds} - {info.name for info in graph.input} or {*case.expected} != {o.name for o in graph.output}
    if not (fixed or is_cut):
        yield case.model_path
        return
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(declared(name, x, x.shape) for name, x in case.feeds.items())
    graph.output.extend(declared(name, x, None) for name, x in case.expected.items())
    if is_cut:
        graph.value_info.extend([*graph.input, *graph.output])
        model = onnx.utils.Extractor(model).extract_model(list(case.feeds), list(case.expected))
        del model.graph.value_info[:]
    model.ir_version = max(model.ir_version, 4)  # before 4, weights had to be listed as inputs
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        yield path


def onnxruntime_session(model: Path | bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_runner(case: "Case", threads: int) -> Runner:
    """The faster of the file as it is and its copy with fixed shapes, which onnxruntime may refuse."""
    from benchmarks.rounds import interleaved

    def runner(*, fixed: bool) -> Runner:
        with peer_model(case, fixed=fixed) as path:
            session = onnxruntime_session(path, threads)
        names, feeds = list(case.expected), case.feeds
        session.run(names, feeds)
        return Runner(lambda: session.run(names, feeds), _in_order(case))

    runners = {"as it is": runner(fixed=False)}
    with suppress(Exception):
        runners["fixed"] = runner(fixed=True)
    times = interleaved({name: runner.call for name, runner in runners.items()}, rounds=5)
    return runners[min(times, key=times.get)]


def openvino_runner(case: "Case", threads: int, *, is_float32: bool = True) -> Runner:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # the other engines run on the same thread
    }
    if is_float32:  # by default it computes in bfloat16 where it can
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    core = openvino.Core()
    with peer_model(case) as path:
        request = core.compile_model(core.read_model(path), "CPU", settings).create_infer_request()
    feeds, named = dict(case.feeds), _in_order(case)
    return Runner(
        lambda: request.infer(feeds, share_inputs=True, share_outputs=True), lambda result: named(result.to_tuple())
    )


def tract_runner(case: "Case", threads: int) -> Runner:
    """Its Python interface has no setting for threads."""
    runnable = _tract_model(case, {}).into_runnable()
    feeds = list(case.feeds.values())

    def through(engine: Any) -> Runner:
        return Runner(lambda: [tensor.to_numpy() for tensor in engine.run(feeds)], _in_order(case))

    # One state for all calls is faster, but is right only if no call leaves anything in it.
    reused = through(runnable.spawn_state())
    reused.call()
    return through(runnable) if case.mismatch(reused.outputs()) else reused


def tensorflow_runner(case: "Case", threads: int) -> Runner:
    """A session's callable, which skips the checks of `Session.run`. It takes frozen graphs alone."""
    import tensorflow
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    v1 = tensorflow.compat.v1
    with v1.Graph().as_default() as graph:
        v1.import_graph_def(v1.GraphDef.FromString(case.model_path.read_bytes()), name="")
    config = v1.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1)  # on this thread
    feeds, fetches = ([name if ":" in name else f"{name}:0" for name in side] for side in (case.feeds, case.expected))
    options = CallableOptions(feed=feeds, fetch=fetches)
    call, arrays = v1.Session(graph=graph, config=config)._make_callable_from_options(options), case.feeds.values()
    return Runner(lambda: call(*arrays), _in_order(case))


def litert_runner(case: "Case", threads: int) -> Runner:
    """The interpreter with its default delegate, XNNPACK. It cannot cut a model."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(case.model_path), num_threads=threads)
    inputs = {details["name"]: details["index"] for details in interpreter.get_input_details()}
    outputs = {details["name"]: details["index"] for details in interpreter.get_output_details()}
    feeds, fetches = [(inputs[name], x) for name, x in case.feeds.items()], [outputs[name] for name in case.expected]
    for index, x in feeds:
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()

    def call() -> list[np.ndarray]:
        for index, x in feeds:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in fetches]

    return Runner(call, _in_order(case))


@dataclass(frozen=True)
class Peer:
    set_up: Callable[["Case", int], Runner]
    package: str
    format: str = "ONNX"
    """The name of the `Format` that it is given."""
    is_optional: bool = False
    """Left out if it is not installed, unless it is asked for."""

    @property
    def is_installed(self) -> bool:
        return find_spec(self.package.replace("-", "_")) is not None


PEERS = {
    "onnxruntime": Peer(onnxruntime_runner, "onnxruntime"),
    "OpenVINO": Peer(openvino_runner, "openvino"),
    "tract": Peer(tract_runner, "tract"),
    "TensorFlow": Peer(tensorflow_runner, "tensorflow", "GRAPH", is_optional=True),
    "LiteRT": Peer(litert_runner, "ai-edge-litert", "TFLITE", is_optional=True),
}


class TractStream:
    """A case's model as tract pulses it. `delays` are as tract reports them, which can be less than the truth."""

    def __init__(self, case: "Case", size: int = 1) -> None:
        import tract

        model = _tract_model(case, case.spec["inputs"])
        model.transform(tract.Pulse(size, symbol=case.spec["stream"]["symbol"]))
        self._by_name = _in_order(case)
        self._inputs = list(case.feeds)
        self.delays: dict[str, int] = self._by_name(model.property("pulse.delay").to_numpy().tolist())
        self._runnable = model.into_runnable()
        self.reset()

    def reset(self) -> None:
        """A runner made before this keeps the old state."""
        self._state = self._runnable.spawn_state()

    def runner(self, pulse: "Tensors") -> Runner:
        """Each call advances the stream by this pulse."""
        state, feeds = self._state, [pulse[name].copy() for name in self._inputs]
        return Runner(lambda: [tensor.to_numpy() for tensor in state.run(feeds)], self._by_name)

    def step(self, pulse: "Tensors") -> "Tensors":
        return self.runner(pulse).outputs()


def _tract_model(case: "Case", facts: dict[str, str]) -> Any:
    """With the feeds' shapes, except for the inputs in `facts`."""
    import tract

    with peer_model(case) as path:
        model = tract.onnx().load(path)
    for index, (name, x) in enumerate(case.feeds.items()):
        if name in facts:
            dtype = f"{x.dtype.kind}{8 * x.itemsize}"
            model.set_input_fact(index, ",".join([*facts[name].split(",")[: x.ndim], dtype]))
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    return model.into_model()


def _in_order(case: "Case") -> Callable[[Any], dict[str, Any]]:
    return lambda values: dict(zip(case.expected, values, strict=True))
