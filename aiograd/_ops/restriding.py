"""In-place changes of shape, such as `t_`: the tensor keeps its memory and becomes a view of its old self."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from aiograd._atomic import Seen, keep_trying, try_write
from aiograd._graph.base import history_of, requires_grad, set_history, state_of, submit, wrap
from aiograd._ops.core.inplace import check_writable
from aiograd._values.dtypes import Array
from aiograd._values.interpreters import Write
from aiograd._values.interrupt import check_cancelled
from aiograd._values.mode import changed_mode, current_mode

if TYPE_CHECKING:
    from aiograd._tensor import Tensor

P = ParamSpec("P")


def restriding(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of a view op that shows every element once."""
    name = f"{function.__name__}_"

    def restride(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        check_writable(name, target, current_mode().records and requires_grad(target))
        submit(Write(name, (target,), _restride, function, args, kwargs))
        return target

    restride.__name__ = restride.__qualname__ = name
    restride.__doc__ = f"`{function.__name__}`, in place."
    restride.__wrapped__ = function  # type: ignore[attr-defined]
    return restride


def _restride(write: Write, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> None:
    (target,) = write.targets
    state = state_of(target)

    def try_once() -> bool:
        seen = Seen.now(target)
        # A history, gradient or tangent that the tensor has must follow its shape, even under no_grad.
        with changed_mode(grad=True, inference=False):
            result = function(wrap(seen.array, target._device, history_of(target)), *args, **kwargs)
            grad = None if state.grad is None else function(state.grad, *args, **kwargs).clone()
            tangent = None if state.tangent is None else function(state.tangent, *args, **kwargs)

        def take_new_shape(_: Array) -> None:
            target._data, state.grad, state.accumulator, state.tangent = result._data, grad, None, tangent
            set_history(target, result._edge)

        return try_write(write.targets, take_new_shape, write.counted, [seen])

    keep_trying(try_once, check_cancelled)
