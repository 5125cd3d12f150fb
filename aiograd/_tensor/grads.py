"""The `.grad`s of many tensors at once. A pass that commits meanwhile does so wholly before or after."""

from __future__ import annotations

from collections.abc import Iterable

from aiograd._atomic import LOCK, keep_trying, publish
from aiograd._graph.base import submit, visible_grad_holder
from aiograd._ops.core.inplace import check_writable, try_overwrite
from aiograd._tensor.tensor import Tensor
from aiograd._values.interpreters import Write
from aiograd._values.interrupt import check_cancelled
from aiograd._values.mode import announce


def current_grads(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    holder_of = visible_grad_holder()
    with LOCK:
        return {tensor: grad for tensor in tensors if (grad := holder_of(tensor).grad) is not None}


def clear_grads(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Drop every `.grad`, or zero it."""
    check_cancelled()
    announce("uses a .grad")
    tensors, holder_of = list(parameters), visible_grad_holder()
    with LOCK:
        grads = current_grads(tensors)  # also keeps their freeing out of the lock
        if set_to_none:
            publish([(setattr, holder_of(tensor), "grad", None) for tensor in grads])
            return
    submit(Write("zero_grad", list(grads.values()), _zero, tensors))


def _zero(write: Write, tensors: list[Tensor]) -> None:
    def try_once() -> bool:
        with LOCK:
            write.targets = list(current_grads(tensors).values())
            for grad in write.targets:
                check_writable("zero_", grad if grad._is_view() else grad.detach_(), False)
            return try_overwrite(write, [0] * len(write.targets), are_weights=False)

    keep_trying(try_once)
