"""`grad_fn._saved_self` and its kin: what a built-in node has saved, under PyTorch's names and the kernel's own."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from aiograd._ops.core.layout import parameters_of
from aiograd._ops.core.op_node import OpNode, SavedTensor

if TYPE_CHECKING:
    from aiograd._ops.core.declare import Op

_SECOND_OPERAND = {"pow": "exponent", "matmul": "mat2", "mm": "mat2", "bmm": "mat2"}


def saved_attributes(op: Op) -> dict[str, Any]:
    """Properties for the op's node class."""
    rules = [rule for rule in (*op.rules.values(), op.backward, op.fused) if rule is not None]
    used = {name for rule in rules for name in parameters_of(rule)[1:]}
    aliases = [*zip(("self", "other"), op.inputs), *zip([_SECOND_OPERAND.get(op.name, "other")], op.inputs[1:])]
    places = {name: name for name in used if name != "needs"} | {"result": "out"}
    places |= {alias: name for alias, name in aliases}
    places |= {f"{alias}_sym_sizes": f"{name}_shape" for alias, name in aliases}
    members = {}
    for public, name in places.items():
        if name in used:
            members[f"_saved_{public}"] = property(partial(_read, name))
            members[f"_raw_saved_{public}"] = property(partial(_raw, name))
    return members


def _read(name: str, node: OpNode) -> Any:
    place = node._layout().places[name]
    if isinstance(place, slice):
        return tuple(map(node._saved, range(len(node._unfreed()))[place]))
    return node._saved(place)


def _raw(name: str, node: OpNode) -> SavedTensor | tuple[SavedTensor, ...]:
    place = node._layout().places[name]
    if isinstance(place, slice):
        return tuple(SavedTensor(node, position) for position in range(len(node._unfreed()))[place])
    return SavedTensor(node, place)
