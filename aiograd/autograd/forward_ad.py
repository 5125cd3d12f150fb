"""Forward-mode differentiation: tensors carry a tangent through every op inside a `dual_level`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from aiograd._graph.base import link_of
from aiograd._ops.core.arguments import data_of
from aiograd._tensor import Tensor
from aiograd._tensor.values import same_values
from aiograd._values.mode import announce, change_mode, current_mode
from aiograd.autograd._tangents import DualLevel

__all__ = ["UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual", "unpack_dual"]


class UnpackedDualTensor(NamedTuple):
    """A tensor's values, and its tangent if it has one."""

    primal: Tensor
    tangent: Tensor | None


def _current_level() -> DualLevel | None:
    return next((each for each in current_mode().interpreters if isinstance(each, DualLevel)), None)


def enter_dual_level() -> int:
    """Open the level, in this task, until `exit_dual_level`. Levels do not nest."""
    if _current_level() is not None:
        raise RuntimeError("dual_level: nested forward mode is not supported; take one order with autograd.grad")
    announce("opens a dual level; use aiograd.func.jvp")
    change_mode(interpreters=(*current_mode().interpreters, DualLevel()))
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """Close the level, and drop its tangents."""
    _close(_open_level("exit_dual_level", level))


@contextmanager
def dual_level() -> Iterator[int]:
    """Tangents live for this block, in this task. Levels do not nest."""
    number, level = enter_dual_level(), _open_level("dual_level", None)
    try:
        yield number
    finally:
        _close(level)


def _close(level: DualLevel) -> None:
    change_mode(interpreters=current_mode().interpreters_without(level))
    level.close()


def _open_level(op: str, number: int | None) -> DualLevel:
    level = _current_level()
    if level is None or number not in (None, 0):
        raise RuntimeError(f"{op}: no such dual level is open; call it inside `with forward_ad.dual_level():`")
    return level


def _view_with_own_tangent(tensor: Tensor) -> Tensor:
    view = same_values(tensor)
    link = link_of(view)
    if link is not None:
        link.tangent_base = None
    return view


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A view of `tensor` that carries `tangent`."""
    values, direction = data_of(tensor, "make_dual", "tensor"), data_of(tangent, "make_dual", "tangent")
    current = _open_level("make_dual", level)
    if values.dtype.kind != "f" or direction.dtype.kind != "f":
        raise ValueError(f"make_dual: both tensors must be floating point, got {values.dtype} and {direction.dtype}")
    if values.shape != direction.shape or tensor.device is not tangent.device:
        raise RuntimeError(
            f"make_dual: the tangent has shape {direction.shape} on {tangent.device}; "
            f"pass one like the tensor, which has shape {values.shape} on {tensor.device}"
        )
    if current.tangent_of(tensor) is not None or current.tangent_of(tangent) is not None:
        raise RuntimeError("make_dual: an argument already has a tangent at this level; use unpack_dual(...).primal")
    dual = _view_with_own_tangent(tensor)
    # A tangent follows writes to its tensor in place, so it must not be that tensor's own memory.
    current.attach(dual, tangent.to(tensor.dtype, copy=tangent._writes is tensor._writes))
    return dual


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """A view of `tensor` without its tangent, and that tangent (None if it has none)."""
    data_of(tensor, "unpack_dual", "tensor")
    current = _current_level()
    if current is None:
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(_view_with_own_tangent(tensor), current.tangent_of(tensor))
