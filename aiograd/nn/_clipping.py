"""Gradient clipping."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping

from aiograd._graph.base import grad_holder_for, state_of
from aiograd._ops.copies import stack
from aiograd._ops.core.precision import widened
from aiograd._ops.factories import zeros
from aiograd._tensor import Tensor
from aiograd._tensor.arguments import Tensors, tensor_list
from aiograd._values.dtypes import float16
from aiograd._values.errors import NonFiniteError
from aiograd._values.interrupt import uninterrupted
from aiograd._values.mode import current_mode
from aiograd.autograd.grad_mode import no_grad
from aiograd.nn.parameter import Parameter

_SCALE_THEM = "scale them by (max_norm / nn.utils.get_total_norm(grads)).clamp(max=1)"


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter) or tensor.retains_grad or (tensor.is_leaf and tensor.requires_grad)


def _grad_of(tensor: Tensor) -> Tensor | None:
    """Inside a transaction, what that has gathered in place of `.grad`."""
    holder = grad_holder_for(current_mode())(tensor)
    return tensor.grad if holder is state_of(tensor) else holder.grad


def _grads_of(op: str, parameters: Tensors, remedy: str) -> list[Tensor]:
    """Each gradient once. Warns the caller's caller if what it gave looks like the result of `grad`."""
    given = tensor_list(op, "parameters", parameters)
    # Not a dict by name, which may be a state dict: scaling its values would ruin the weights.
    by_parameter = isinstance(parameters, Mapping) and all(isinstance(key, Tensor) for key in parameters)
    if by_parameter and not any(map(_is_parameter, given)):
        return list(dict.fromkeys(given))
    grads = list(dict.fromkeys(grad for each in given if (grad := _grad_of(each)) is not None))
    if given and not grads and not any(map(_is_parameter, given)):
        warnings.warn(
            f"{op}: nothing was clipped, because it changes .grad and none of the {len(given)} tensors has one; "
            f"pass parameters, or if these are gradients, as from grad_async, key a dict by parameter or {remedy}",
            stacklevel=3,
        )
    return grads


def _check_limit(op: str, name: str, limit: float) -> None:
    if not limit >= 0:
        raise ValueError(f"{op}: {name} must be 0 or more, got {limit}")


@no_grad()
def _total_norm(op: str, tensors: list[Tensor], order: float, error_if_nonfinite: bool) -> Tensor:
    tensors = [widened(tensor).coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return zeros(())
    total = stack([widened(tensor).flatten().norm(order).to(tensors[0].device) for tensor in tensors]).norm(order)
    if error_if_nonfinite and not math.isfinite(total):
        raise NonFiniteError(
            f"{op}: the total norm is non-finite ({total.item()}), so no scale can clip it; "
            "skip this step, or look for the cause with aiograd.autograd.detect_anomaly()"
        )
    return total


@no_grad()
def _scale_down(grads: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
    scale = float(max_norm) / (float(total_norm) + 1e-6)
    if not scale >= 1:
        with uninterrupted():
            for grad in grads:
                if grad.dtype == float16:  # which may be too coarse to hold the scale
                    grad.copy_(widened(grad) * scale)
                else:
                    grad.mul_(scale)


def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of the tensors themselves, or of a dict's values, taken as one vector.

    It has no history. For float16 tensors it is float32, since it may be too large for them.
    """
    op = "get_total_norm"
    return _total_norm(op, tensor_list(op, "tensors", tensors), float(norm_type), error_if_nonfinite)


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale all `.grad`s in place by `max_norm / total_norm`, if that is below 1."""
    op = "clip_grads_with_norm_"
    _check_limit(op, "max_norm", max_norm)
    _scale_down(_grads_of(op, parameters, _SCALE_THEM), max_norm, total_norm)


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all `.grad`s in place so that their joint norm is at most `max_norm`. Returns the norm that they had.

    Like the other clipping helpers, it also takes a dict of gradients by parameter, and then changes those.
    Inside a transaction they change the gradients that it has gathered so far.
    """
    op = "clip_grad_norm_"
    _check_limit(op, "max_norm", max_norm)
    grads = _grads_of(op, parameters, _SCALE_THEM)
    total = _total_norm(op, grads, float(norm_type), error_if_nonfinite)
    _scale_down(grads, max_norm, total)
    return total


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp every element of every `.grad`, in place, to between `-clip_value` and `clip_value`."""
    op = "clip_grad_value_"
    _check_limit(op, "clip_value", clip_value)
    grads = _grads_of(op, parameters, "use grad.clamp(-clip_value, clip_value) on each")
    with no_grad(), uninterrupted():
        for grad in grads:
            values = grad.copy_(grad.coalesce()).values() if grad.is_sparse else grad
            values.clamp_(-float(clip_value), float(clip_value))
