"""Converting or copying all of a module's tensors as they are at one moment, whatever steps land meanwhile."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from aiograd._atomic import LOCK, Seen, keep_trying
from aiograd._graph.base import alias
from aiograd._tensor import Tensor
from aiograd._tensor.grads import current_grads

if TYPE_CHECKING:
    from aiograd.nn._module import Module


def _own(modules: list[Module], table: str) -> list[Tensor]:
    return [*{tensor: None for module in modules for tensor in vars(module)[table].values() if tensor is not None}]


def _leaves(modules: list[Module]) -> list[Tensor]:
    parameters = _own(modules, "_parameters")
    return [*parameters, *current_grads(parameters).values()]


def _seen_together(tensors: Iterable[Tensor]) -> list[Seen]:
    with LOCK:
        return list(map(Seen.now, tensors))


def convert_tensors(modules: list[Module], convert: Callable[[Tensor], Tensor]) -> None:
    """Parameters and their `.grad`s stay the same objects; buffers are replaced."""
    read: list[Seen] = []
    data: dict[Tensor, Tensor] = {}
    buffers: dict[Tensor, Tensor] = {}

    def compute() -> None:
        leaves, old_buffers = _leaves(modules), _own(modules, "_buffers")
        read[:] = _seen_together([*leaves, *old_buffers])
        data.clear()
        data.update(
            {leaf: convert(alias(leaf, None, (array, writes))) for leaf, array, writes, _ in read[: len(leaves)]}
        )
        buffers.update({buffer: convert(buffer) for buffer in old_buffers})

    def try_publish() -> bool:
        with LOCK:
            if not all(map(Seen.is_current, read)) or data.keys() != set(_leaves(modules)):
                return False
            for leaf, values in data.items():
                leaf.data = values
            for table in (each._buffers for each in modules):
                table.update({name: buffers.get(old, old) for name, old in table.items() if old is not None})
        return True

    keep_trying(try_publish, compute)


def copy_tensors(module: Module, memo: dict[int, Any]) -> None:
    """Leave deep copies in `memo`, where the copying of the module finds them."""
    found = [*module.parameters(), *module.buffers()] if "_modules" in vars(module) else []
    tensors = [each for each in found if id(each) not in memo]
    if not tensors:  # a parent has done it
        return
    read: list[Seen] = []
    earlier = set(memo)

    def compute() -> None:
        for key in memo.keys() - earlier:
            del memo[key]
        read[:] = _seen_together(tensors)
        for tensor in tensors:
            copy.deepcopy(tensor, memo)

    keep_trying(lambda: all(map(Seen.is_current, read)), compute)
