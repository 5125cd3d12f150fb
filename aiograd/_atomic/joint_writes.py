"""Writes to many tensors that other threads, and Ctrl-C, see as one."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from aiograd._atomic.lock import LOCK
from aiograd._atomic.version import Version
from aiograd._backward.commit import Action, counting_writes, publish
from aiograd._graph.base import state_of
from aiograd._values.dtypes import Array
from aiograd._values.interrupt import uninterrupted
from aiograd._values.memory import calls_on
from aiograd._values.mode import current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


def clear_grads(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Drop every `.grad`, or zero it. A pass that commits meanwhile does so wholly before or after."""
    states = [state_of(parameter) for parameter in parameters]
    with uninterrupted(), LOCK:
        grads = [state.grad for state in states if state.grad is not None]  # also keeps their freeing out of the lock
        if set_to_none:
            publish([(setattr, state, "grad", None) for state in states])
            return
        for grad in grads:
            (grad if grad._is_view() else grad.detach_()).detach().zero_()


def overwrite_together(values: Sequence[tuple[Tensor, Array]]) -> None:
    """Write each array into its tensor, which has been checked to take it. Nothing can come between the writes."""
    with LOCK:
        publish(overwriting(values))


def overwriting(values: Sequence[tuple[Tensor, Array]]) -> list[Action]:
    written = Counter(tensor._writes for tensor, _ in values if not tensor.is_inference())
    own_writes = current_mode().own_writes
    if own_writes is not None:
        own_writes.extend(written)
    copies: list[Action] = []
    for tensor, array in values:
        copies += calls_on(tensor._device, (operator.setitem, tensor._data, ..., array))
    return counting_writes(copies, written)


def replacing(values: Sequence[tuple[Tensor, Array]]) -> list[Action]:
    actions: list[Action] = []
    for tensor, array in values:
        # A counter of its own, because graphs and views that have the old memory go on with the old one.
        writes = Version()
        writes.begun = writes.ended = tensor._writes.begun + 1
        # Ops read the array and then the counter without a lock. In this order none can guard the new array with
        # the old counter, and so miss a later write to it.
        actions += [(setattr, tensor, "_writes", writes), (setattr, tensor, "_data", array)]
        actions.append((setattr, state_of(tensor), "view", None))
    return actions
