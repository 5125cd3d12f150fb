"""The two ways to give many tensors new values in one `publish`. Call both, and publish, under the lock."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aiograd._atomic.publishing import Action
from aiograd._atomic.version import Version, counting_writes
from aiograd._values.dtypes import Array
from aiograd._values.memory import calls_on

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def overwriting(values: Sequence[tuple[Tensor, Array]]) -> list[Action]:
    """In place, where views and graphs see it. No tensor may be busy."""
    copies: list[Action] = []
    for tensor, array in values:
        copies += calls_on(tensor._device, (operator.setitem, tensor._data, ..., array))
    return counting_writes(copies, [tensor._writes for tensor, _ in values])


def replacing(tensor: Tensor, array: Array, version: Version) -> list[Action]:
    """With other memory and its own counter. Views and graphs that have the old memory go on with the old one."""
    # Ops read the array and then the counter without a lock. In this order none can guard the new array with the
    # old counter, and so miss a later write to it.
    actions: list[Action] = [(setattr, tensor, "_writes", version), (setattr, tensor, "_data", array)]
    if tensor._state is not None and tensor._state.view is not None:
        actions.append((setattr, tensor._state, "view", None))
    return actions
