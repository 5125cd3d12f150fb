"""In-place writes, written once: compute out of place, then store the values and take over the history."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import numpy as np

from aiograd._atomic.lock import LOCK
from aiograd._atomic.version import INFERENCE
from aiograd._graph.base import TensorBase, edge_of, history_of, link_of, requires_grad, set_history, wrap
from aiograd._graph.node import Node
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.op_node import OpNode, each_guard
from aiograd._ops.core.promotion import cast
from aiograd._ops.core.view_link import ViewLink, written_through
from aiograd._ops.core.window import has_repeats, window_of
from aiograd._values.dtypes import Array, can_cast
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import compute, write_array
from aiograd._values.mode import current_mode
from aiograd._values.quiet import quiet

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

P = ParamSpec("P")
_ATTEMPTS_WITHOUT_LOCK = 2


def inplace(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of an op: `add_ = inplace(add)`."""
    name = f"{function.__name__}_"

    def in_place(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return update(name, target, function, *args, **kwargs)

    in_place.__name__ = in_place.__qualname__ = name
    in_place.__doc__ = f"`{function.__name__}`, in place."
    in_place.__wrapped__ = function  # type: ignore[attr-defined]
    return in_place


def update(op: str, target: Tensor, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Make `target` become `function(target, ...)`."""
    data_of(target, op)
    records = current_mode().records and any(map(_requires_grad, (target, *args, *kwargs.values())))
    check_writable(op, target, records)
    # A commit on another thread may add to the target, as a `.grad`, between reading it and storing the result.
    for _ in range(_ATTEMPTS_WITHOUT_LOCK):
        seen = target._writes.begun
        if store(target, _computed(op, target, records, function, args, kwargs), records, seen):
            return target
    with LOCK:
        store(target, _computed(op, target, records, function, args, kwargs), records)
    return target


def _computed(
    op: str, target: Tensor, records: bool, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]
) -> Tensor:
    old, mode = target, current_mode()
    if records:
        # The op may save its input, which is about to be overwritten.
        old = wrap(compute(np.copy, target._data, "C"), target._device, edge_of(target))
        if mode.dual_level is not None:
            mode.dual_level.copy_tangent(target, old)
        args = tuple(old if arg is target else arg for arg in args)
    result = function(old, *args, **kwargs)
    if result._data.shape != target._data.shape:
        raise RuntimeError(
            f"{op}: the result has shape {result._data.shape}, which does not fit the tensor's shape "
            f"{target._data.shape}; use the out-of-place op"
        )
    if not can_cast(result._data.dtype, target._data.dtype):
        raise RuntimeError(
            f"{op}: the result has dtype {result._data.dtype}, which cannot be cast to the tensor's dtype "
            f"{target._data.dtype}; use the out-of-place op"
        )
    return cast(result, target._data.dtype) if records or mode.dual_level is not None else result


def _requires_grad(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_requires_grad, value))
    return isinstance(value, TensorBase) and requires_grad(value)


def store(target: Tensor, result: Tensor, records: bool, computed_at: int | None = None) -> bool:
    """Give a checked `target` the values, history and tangent of `result`. False as for `write`."""
    edge = history_of(result) if records else None
    rebase = prepare_rebase(target) if records else None
    level = current_mode().dual_level
    tangent = level and level.tangent_of(result)
    if not write_values(target, result._data, computed_at):
        return False
    if rebase is not None:
        _adopt_saved_output(edge, result, target)
        rebase(edge)
    if level is not None:
        level.overwrite(target, tangent)
    return True


def write(target: TensorBase, action: Callable[[], object], computed_at: int | None = None) -> bool:
    """Every write to a tensor's memory is an `action` of this, so that nodes which saved it can tell.

    The action must read `target._data` itself, since a commit may just have replaced a `.grad`'s. False, with nothing
    written, if the values were computed at a version that another write has since overtaken.
    """
    mode, writes = current_mode(), target._writes
    if mode.watched:
        check_cancelled()

    def noted() -> None:
        if mode.own_writes is not None:
            mode.own_writes.append(writes)
        action()

    return writes.write(noted, computed_at)


def write_values(target: TensorBase, values: Array, computed_at: int | None = None) -> bool:
    return write(target, lambda: quiet().run(write_array, target._data, values), computed_at)


def count_write(target: TensorBase) -> None:
    """Count a write that was made some other way."""
    write(target, lambda: None)


def _current_link(tensor: Tensor) -> ViewLink | None:
    link = link_of(tensor)
    return link if link is not None and link.is_current(tensor) else None


def check_writable(op: str, target: Tensor, records: bool) -> None:
    """Refuse a write that would be wrong, before anything has changed. `records`: it will be part of a graph."""
    data = target._data
    if target._writes is INFERENCE and not current_mode().inference:
        raise RuntimeError(f"{op}: an inference tensor cannot be modified outside inference_mode; use its .clone()")
    # Writing one value everywhere gives the same result in any order.
    if has_repeats(data) and (records or op not in ("zero_", "fill_")):
        raise RuntimeError(
            f"{op}: several elements of this view (shape {data.shape}) share one memory location, as after "
            "expand(); write to its .clone()"
        )
    if not getattr(data.flags, "writeable", True):
        raise RuntimeError(f"{op}: this tensor's memory is a read-only NumPy array; write to its .clone()")
    if not records:
        return
    link = _current_link(target)
    if link is not None:
        link.refuse_if_restricted(target, f"{op} would modify it inplace with grad mode on")
    for tensor, subject in (
        (None if link is None else link.base, "a view of a leaf tensor"),
        (target, "a leaf tensor"),
    ):
        if tensor is not None and tensor._edge is None and tensor._state is not None and tensor._state.requires_grad:
            raise RuntimeError(
                f"{op}: {subject} that requires grad cannot be used in an in-place operation; "
                "write under no_grad(), or to its .clone()"
            )


def prepare_rebase(target: Tensor) -> Callable[[Node | None], None]:
    """Call before a write. What it returns gives the target, and its base, the history of the new values."""
    link = _current_link(target)
    if link is None:
        return lambda edge: set_history(target, edge)
    base, window = link.base, window_of(link.base._data, target._data)
    base_edge = edge_of(base)

    def rebase(edge: Node | None) -> None:
        # Every view, the target too, rebuilds its own history from the base when it is next used.
        if edge is not None or base_edge is not None:
            set_history(base, written_through(window, base, base_edge, target, edge))

    return rebase


def _adopt_saved_output(node: Node | None, result: Tensor, target: Tensor) -> None:
    """If the op saved its output, let it refer to the target's memory and not keep a second copy."""
    if not isinstance(node, OpNode) or not node._guards:
        return
    kept, guards = list(node._kept), ()
    for version, expected, position in each_guard(node._guards):
        if version is result._writes and kept[position] is result._data:
            kept[position], version, expected = target._data, target._writes, target._writes.ended
        guards = (version, expected, position, guards)  # type: ignore[assignment]
    node._kept, node._guards = kept, guards
