"""A tensor's spellings (`x`, `x:0`, a signature's key), and which tensors are a graph's evident outputs."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from rillet.formats.common.refusals import quoted, unknown_tensor
from rillet.formats.tensorflow.calls import ASSIGNMENTS, Call, Calls, Tensor, in_running_order
from rillet.formats.tensorflow.messages import Message
from rillet.graph import LoadError, Name

_DEFAULT = "serving_default"
_UPKEEP = re.compile(r"NoOp|Assert|Print.*|Save.*|Restore.*|.*Summary|(Resource)?(Sparse)?Apply.*|.*Initialized.*")
_GRADIENTS = re.compile(r"(.*/)?gradients(_\d+)?/")
_NESTING = {"Enter": 1, "Switch": 1, "Merge": -1, "Exit": -2}


def _parsed(name: str) -> Tensor:
    node, _, slot = name.rpartition(":")
    return Tensor(node, int(slot)) if node and slot.isdecimal() else Tensor(name)


class Names:
    def __init__(self, meta: Message, calls: Calls) -> None:
        self._calls = calls
        signatures = {name: found for name, found in meta.signature_def.items() if not name.startswith("__")}
        self._order = sorted(signatures, key=lambda name: (name != _DEFAULT, name))
        self._keys = {
            role: {
                name: {key: _parsed(info.name) for key, info in sorted(getattr(signatures[name], f"{role}s").items())}
                for name in self._order
            }
            for role in ("input", "output")
        }

    def _by_key(self, role: str) -> dict[str, Tensor]:
        """A bare key is the default signature's, or else the first's that has it. `signature/key` is any's."""
        keys = self._keys[role]
        bare = {key: tensor for name in reversed(self._order) for key, tensor in keys[name].items()}
        return bare | {f"{name}/{key}": tensor for name in self._order for key, tensor in keys[name].items()}

    def tensor(self, role: str, name: str) -> Tensor:
        keys = self._by_key(role)
        if (tensor := keys.get(name) or _parsed(name)).node in self._calls:
            return tensor
        fed = [call.name for call in self._calls.values() if call.operator == "Placeholder"]
        usual = list(next(iter(self._keys[role].values()), fed if role == "input" else _sinks(self._calls)))
        raise unknown_tensor(role, name, [*keys, *self._calls], f"Its {role}s are {quoted(usual)}.")

    def default_outputs(self) -> list[str]:
        if len(self._order) > 1 and _DEFAULT not in self._order:
            choices = [f"{name}/{key}" for name, keys in self._keys["output"].items() for key in keys]
            raise LoadError(f"the model has several signatures. Choose outputs=[...] among {quoted(choices)}.")
        return list(next(iter(self._keys["output"].values()), None) or _sinks(self._calls))

    def default_inputs(self) -> list[Tensor]:
        return list(next(iter(self._keys["input"].values()), {}).values())

    def input_name(self, tensor: Tensor, asked: str | None, outputs: Sequence[str], taken: Collection[str]) -> Name:
        """Unless the user has spelled it, it is spelled as the outputs are."""
        keys = [key for keys in self._keys["input"].values() for key, found in keys.items() if found == tensor]
        keys = [key for key in keys if key not in taken]
        numbered = f"{tensor.node}:{tensor.slot}"
        usual = numbered if all(":" in name for name in outputs) else keys[0] if keys else str(tensor)
        qualified = [key for key, found in self._by_key("input").items() if found == tensor and key not in taken]
        return Name(asked or usual, {numbered, str(tensor), *keys, *qualified})


def _sinks(calls: Calls) -> list[str]:
    """What the placeholders lead to and nothing reads, outside loops and branches, training and saving."""
    depths: dict[str, int] = {}
    fed: set[str] = set()
    for call in in_running_order(calls):
        heads_loop = call.operator == "Merge" and any(name not in depths for name in call.needs)
        around = max((depths.get(name, 0) for name in call.needs), default=0)
        depths[call.name] = around + (0 if heads_loop else _NESTING.get(call.operator, 0))
        if (call.operator == "Placeholder" or not fed.isdisjoint(call.needs)) and not _is_upkeep(call):
            fed.add(call.name)
    readers = [call for call in calls.values() if call.operator == "Assert" or not _is_upkeep(call)]
    read = {tensor.node for call in readers for tensor in call.inputs}
    awaited = {name for call in readers for name in call.controls}
    skipped = {*ASSIGNMENTS, "Placeholder", "Const"}
    sinks = [
        call
        for name, call in calls.items()
        if name not in read and depths[name] <= 0 and call.operator not in skipped and not _is_upkeep(call)
    ]
    sinks = [call for call in sinks if call.name in fed] or sinks
    meant = [call for call in sinks if not _is_leftover(call) and call.name not in awaited]
    return [call.name for call in meant or sinks]


def _is_upkeep(call: Call) -> bool:
    return bool(_UPKEEP.fullmatch(call.operator) or _GRADIENTS.match(call.name))


def _is_leftover(call: Call) -> bool:
    """Loops give all their variables, wanted or not, and Python code asks for more sizes than it uses."""
    is_size = call.operator.startswith(("Shape", "Size", "Rank", "TensorArraySize"))
    return is_size or call.operator == "Exit" or call.name.endswith("/pred_id")
