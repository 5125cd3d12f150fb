"""Gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Iterable

from aiograd._interrupt import uninterrupted
from aiograd._ops.copies import stack
from aiograd._ops.core.arguments import data_of
from aiograd._ops.factories import zeros
from aiograd._tensor import Tensor
from aiograd.autograd.grad_mode import no_grad

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _grads_of(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    grads = []
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        data_of(parameter, op, "each parameter")
        grads.append(parameter.grad)
    return list(dict.fromkeys(grad for grad in grads if grad is not None))


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all `.grad`s in place so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must be 0 or more, got {max_norm}")
    grads = [grad for grad in _grads_of("clip_grad_norm_", parameters) if grad.numel()]
    if not grads:
        return zeros(())
    order = float(norm_type)
    total = stack([grad.flatten().norm(order).to(grads[0].device) for grad in grads]).norm(order)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(
            f"clip_grad_norm_: the gradients' norm is non-finite ({total.item()}), so no scale can clip it; "
            "skip this step, or look for the cause with aiograd.autograd.detect_anomaly()"
        )
    scale = float(max_norm) / (total.item() + 1e-6)
    if not scale >= 1:
        with uninterrupted():
            for grad in grads:
                grad.mul_(scale)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamp every element of every `.grad`, in place, to between `-clip_value` and `clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: clip_value must be 0 or more, got {clip_value}")
    with uninterrupted():
        for grad in _grads_of("clip_grad_value_", parameters):
            grad.clamp_(-float(clip_value), float(clip_value))
