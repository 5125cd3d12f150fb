"""Parameters as one flat vector, and back."""

from __future__ import annotations

from collections.abc import Iterable

from aiograd._atomic import LOCK
from aiograd._ops.copies import cat
from aiograd._ops.core.arguments import data_of
from aiograd._tensor import Tensor
from aiograd._tensor.arguments import tensor_list
from aiograd._values.interrupt import uninterrupted


def _on_one_device(op: str, parameters: Iterable[Tensor]) -> list[Tensor]:
    given = tensor_list(op, "parameters", parameters)
    devices = sorted({str(each.device) for each in given})
    if len(devices) > 1:
        raise TypeError(f"{op}: the parameters are on {' and '.join(devices)}; use one vector for each device")
    return given


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters, flattened and joined in order. Gradients flow back to them."""
    given = _on_one_device("parameters_to_vector", parameters)
    if not given:
        raise ValueError("parameters_to_vector: the list of parameters is empty; a generator may have been used up")
    with LOCK:  # all from between the same two steps
        views = [each.view(each.shape) if not each.is_contiguous() else each.view(-1) for each in given]
    return cat([each if each.ndim == 1 else each.reshape(-1) for each in views])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make each parameter's `.data` the next part of `vec`, sharing its memory. If it raises, none has changed."""
    op = "vector_to_parameters"
    shape = data_of(vec, op, "vec").shape
    given = _on_one_device(op, parameters)
    sizes = [each.numel() for each in given]
    if len(shape) != 1 or shape[0] < sum(sizes):
        raise RuntimeError(
            f"{op}: vec must have shape ({sum(sizes)},), got {shape}; pass the parameters that it was made from"
        )
    if not vec.is_floating_point() and any(each.requires_grad for each in given):
        raise RuntimeError(f"{op}: vec is {vec.dtype}, which cannot require grad; convert it with .float()")
    parts = [part.view_as(each) for part, each in zip(vec.detach()[: sum(sizes)].split(sizes), given)]
    with uninterrupted(), LOCK:
        for parameter, part in zip(given, parts):
            parameter.data = part
