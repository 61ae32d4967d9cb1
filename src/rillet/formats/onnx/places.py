"""Where each node came from, as PyTorch's exporters record it. It is read only to explain a refusal."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from rillet.formats.common.reader import Place
from rillet.formats.onnx.messages import ModelProto, NodeProto

_STACK_TRACE, _NAME_SCOPES = "pkg.torch.onnx.stack_trace", "pkg.torch.onnx.name_scopes"
_LONGEST_RECORD = 1 << 16
_PYTHON_FRAME = re.compile(r'^ {0,8}File "([^"\n]{1,1000})", line (\d{1,9})', re.MULTILINE)
"""As in a traceback, with the innermost call last."""
_TRACED_FRAME = re.compile(r"^([^\n]{1,1000}\.py)\((\d{1,9})\): ", re.MULTILINE)
"""As TorchScript's tracer writes it, with the innermost call first."""
_NOT_USERS = re.compile(r"-packages/torch/|/torch/(nn/|onnx/|jit/|fx/|export/|_|functional\.py)|^<")


def places_of(model: ModelProto) -> dict[str, Place]:
    """By node name. Nodes that share a name have none, since nothing tells which of them is meant."""
    graph = model.graph
    read = {info.name for info in graph.output}.union(*(node.input for node in _all(graph.node)))
    tensors = {_name(node): next((x for x in node.output if x in read and x), "") for node in graph.node}
    nodes = [(_name(node), node) for node in _all(graph.node)]
    counts = Counter(name for name, _ in nodes)
    return {name: _place(node, _text(tensors.get(name, ""))) if counts[name] == 1 else Place() for name, node in nodes}


def _all(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all(attribute.g.node)


def _name(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for what is not UTF-8."""
    return value if isinstance(value, str) and len(value) <= _LONGEST_RECORD else ""


def _place(node: NodeProto, tensor: str) -> Place:
    records = {entry.key: _text(entry.value) for entry in node.metadata_props}
    modules = records.get(_NAME_SCOPES, "").split("'")[1::2][:-1]  # the last scope is the operator's own
    return Place(
        tensor, modules[-1] if modules else "", users_line(records.get(_STACK_TRACE) or _text(node.doc_string))
    )


def users_line(stack: str) -> str:
    """The innermost line that is not torch's own, if there is one."""
    found = _TRACED_FRAME.findall(stack) or _PYTHON_FRAME.findall(stack)[::-1]
    frames = [(path.replace("\\", "/"), number) for path, number in found]
    path, number = min(frames, key=lambda frame: bool(_NOT_USERS.search(frame[0])), default=("", ""))
    return path and f"{path.rpartition('/')[2]}:{number}"
