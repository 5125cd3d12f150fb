"""Exchanging two tensors' contents while each keeps its identity."""

from __future__ import annotations

import gc
import weakref

from aiograd._atomic import LOCK
from aiograd._graph.base import OwnRef, link_of, set_history
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.view_link import ViewLink
from aiograd._tensor.tensor import Tensor
from aiograd._tensor.ties import note_parameter
from aiograd._values.mode import announce

_UNSET = object()


def _slots_of(cls: type) -> set[str]:
    declared = (vars(each).get("__slots__", ()) for each in cls.__mro__)
    return {name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)} - {"__weakref__"}


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchange the data, `.grad`, history, hooks, attributes and class of two tensors.

    A graph that was built on either as a leaf can no longer be run.
    """
    announce("calls swap_tensors")
    for name, tensor in (("t1", t1), ("t2", t2)):
        data_of(tensor, "swap_tensors", name)
        if any(not isinstance(reference, OwnRef) for reference in weakref.getweakrefs(tensor)):
            raise RuntimeError(f"swap_tensors: {name} has a weakref, which would then mean other data; drop it first")
        link = link_of(tensor)
        if link is not None and (link.base is t1 or link.base is t2):
            raise RuntimeError(f"swap_tensors: {name} is a view of the other tensor; swap its .clone()")
        if _has_views_with_history(tensor):
            raise RuntimeError(f"swap_tensors: {name} has views, whose writes would miss its history; drop them first")
    slots = _slots_of(type(t1))
    if slots != _slots_of(type(t2)):
        names = f"{type(t1).__name__} and {type(t2).__name__}"
        raise RuntimeError(f"swap_tensors: {names} have different __slots__, so neither can become the other")
    with LOCK:
        t1.__class__, t2.__class__ = type(t2), type(t1)
        for slot in slots:
            first, second = getattr(t1, slot, _UNSET), getattr(t2, slot, _UNSET)
            for tensor, value, held in ((t1, second, first), (t2, first, second)):
                if value is not _UNSET:
                    setattr(tensor, slot, value)
                elif held is not _UNSET:
                    delattr(tensor, slot)
        for tensor in (t1, t2):
            _repoint_graph(tensor)


def _has_views_with_history(tensor: Tensor) -> bool:
    # A tensor does not know its views, and the search is slow, so it is made only where a gradient is at stake.
    at_stake = tensor._edge is not None and tensor._writes.aliased
    return at_stake and any(isinstance(holder, ViewLink) for holder in gc.get_referrers(tensor))


def _repoint_graph(tensor: Tensor) -> None:
    note_parameter(tensor)
    state = tensor._state
    if state is None:
        return
    set_history(tensor, tensor._edge)  # so that `retain_grad` names the new owner
    accumulator, state.accumulator = state.live_accumulator(), None
    if accumulator is not None:
        accumulator._variable = None
