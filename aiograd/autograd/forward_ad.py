"""Forward-mode differentiation: tensors carry a tangent through every op inside a `dual_level`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from aiograd._base import link_of
from aiograd._mode import changed_mode, current_mode
from aiograd._ops.core.arguments import data_of
from aiograd._ops.core.tangents import DualLevel
from aiograd._tensor import Tensor
from aiograd._tensor.values import same_values
from aiograd.autograd._passes import grad

__all__ = ["UnpackedDualTensor", "dual_level", "make_dual", "unpack_dual"]


class UnpackedDualTensor(NamedTuple):
    """A tensor's values, and its tangent if it has one."""

    primal: Tensor
    tangent: Tensor | None


@contextmanager
def dual_level() -> Iterator[int]:
    """Tangents live for this block, in this task. Levels do not nest."""
    if current_mode().dual_level is not None:
        raise RuntimeError("dual_level: nested forward mode is not supported; take one order with autograd.grad")
    level = DualLevel(grad)
    try:
        with changed_mode(dual_level=level):
            yield 0
    finally:
        level.close()


def _view_with_own_tangent(tensor: Tensor) -> Tensor:
    view = same_values(tensor)
    link = link_of(view)
    if link is not None:
        link.tangent_base = None
    return view


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A view of `tensor` that carries `tangent`."""
    values, direction = data_of(tensor, "make_dual", "tensor"), data_of(tangent, "make_dual", "tangent")
    current = current_mode().dual_level
    if current is None or level not in (None, 0):
        raise RuntimeError("make_dual: no such dual level is open; call it inside `with forward_ad.dual_level():`")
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
    current.attach(dual, tangent.to(tensor.dtype))
    return dual


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """A view of `tensor` without its tangent, and that tangent (None if it has none)."""
    data_of(tensor, "unpack_dual", "tensor")
    current = current_mode().dual_level
    if current is None:
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(_view_with_own_tangent(tensor), current.tangent_of(tensor))
