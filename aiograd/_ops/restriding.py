"""In-place changes of shape, such as `t_`: the tensor keeps its memory and becomes a view of its old self."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from aiograd._graph.base import history_of, requires_grad, set_history, state_of, wrap
from aiograd._ops.core.inplace import check_writable, write
from aiograd._values.mode import changed_mode, current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

P = ParamSpec("P")


def restriding(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of a view op that shows every element once."""
    name = f"{function.__name__}_"

    def restride(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        mode = current_mode()
        check_writable(name, target, mode.records and requires_grad(target))
        state, level = state_of(target), mode.dual_level
        # A history, gradient or tangent that the tensor has must follow its shape, even under no_grad.
        with changed_mode(grad=True, inference=False, dual_level=None):
            result = function(wrap(target._data, target._device, history_of(target)), *args, **kwargs)
            grad = None if state.grad is None else function(state.grad, *args, **kwargs).clone()
            if level is not None and state.tangent is not None:
                level.attach(target, function(state.tangent, *args, **kwargs))

        def take_new_shape() -> None:
            target._data, state.grad, state.accumulator = result._data, grad, None

        write(target, take_new_shape)
        set_history(target, result._edge)
        return target

    restride.__name__ = restride.__qualname__ = name
    restride.__doc__ = f"`{function.__name__}`, in place."
    restride.__wrapped__ = function  # type: ignore[attr-defined]
    return restride
