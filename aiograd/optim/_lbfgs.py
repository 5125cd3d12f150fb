"""`LBFGS`, the one optimizer whose step evaluates the loss itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from aiograd._ops.core.precision import widened
from aiograd._tensor import Tensor
from aiograd._values.routines import abandon, is_async
from aiograd.optim._optimizer import Optimizer, Params
from aiograd.optim._trials import AwaitedSearch, InPlaceSearch
from aiograd.optim._update import Group

T = TypeVar("T")


class LBFGS(Optimizer):
    """A quasi-Newton method for smooth losses that are the same in every call. It takes one group of parameters.

    A step calls its closure at several points. That clears the gradients, runs forward and backward, and returns the
    loss. A line search backs away from a loss or gradient that is not finite; elsewhere one raises `NonFiniteError`.

    Args:
        max_iter: the most moves in one step.
        max_eval: the calls of the closure after which a step ends; by default a quarter more than `max_iter`.
        tolerance_grad: a step ends once no element of the gradient is larger.
        tolerance_change: it also ends once the weights or the loss change by less.
        history_size: how many moves are remembered, at two copies of the weights each.
        line_search_fn: "strong_wolfe", or None to move by `lr` times the direction.
    """

    _why_alone = (
        "evaluates the loss many times in one step, and here there is one gradient; "
        "use `await optimizer.step_async(closure)`, which is all or nothing by itself"
    )

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        limits = dict(max_iter=max_iter, max_eval=max_iter * 5 // 4 if max_eval is None else max_eval)
        tolerances = dict(tolerance_grad=tolerance_grad, tolerance_change=tolerance_change)
        method = dict(history_size=history_size, line_search_fn=line_search_fn)
        super().__init__(params, {"lr": lr, **limits, **tolerances, **method})

    def _check_settings(self, group: Group) -> None:
        if not group["lr"] >= 0:
            raise ValueError(f"{self._name}: lr must be 0 or more, got {group['lr']}")
        for name, least in ("max_iter", 0), ("max_eval", 0), ("history_size", 1):
            if not (group[name] >= least and group[name] % 1 == 0):
                raise ValueError(f"{self._name}: {name} must be a whole number of {least} or more, got {group[name]!r}")
        if group.get("fused"):
            raise ValueError(f"{self._name}: its step is not elementwise, so it cannot be fused; leave out 'fused'")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Only the constructor can call this, since the search treats all weights as one vector."""
        if self.param_groups:
            raise ValueError(f"{self._name}: it takes one group of parameters, and got a second; put all in one list")
        super().add_param_group(param_group)
        if not param_group["params"]:
            raise ValueError(f"{self._name}: the list of parameters is empty; a generator may have been used up")

    def _loaded_state(self, subject: str, parameter: Tensor, entries: Mapping[str, Any]) -> dict[str, Any]:
        return super()._loaded_state(subject, widened(parameter.detach()), entries)

    def _check_step(self, op: str, closure: object) -> None:
        if not callable(closure):
            abandon(closure)
            raise TypeError(
                f"{op}: closure must be a function that computes the loss and its gradients, got a "
                f"{type(closure).__name__}; pass it uncalled"
            )
        self._check_settings(group := self.param_groups[0])
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"{op}: line_search_fn must be 'strong_wolfe' or None, got {group['line_search_fn']!r}")

    def step(self, closure: Callable[[], T]) -> T:  # type: ignore[override]
        """Search in place, and return the closure's first loss. If it raises, the weights and state are put back."""
        self._check_step(op := f"{self._name}.step", closure)
        if is_async(closure):
            raise TypeError(f"{op}: the closure is async; use `await optimizer.step_async(closure)`")
        return InPlaceSearch(op, self, closure).run()  # type: ignore[no-any-return]

    async def step_async(self, closure: Callable[[], Any], priority: float = 0) -> Any:  # type: ignore[override]
        """Search in private, publish once, and return the closure's first loss. If it raises, nothing has changed.

        Only the closure, and the tasks and calls that it starts, see the points that are tried. They have `.grad`s of
        their own: the parameters' real ones are left alone, and those of other tensors are added to at the end.
        Buffers change with the weights. If somebody else changes the parameters meanwhile, that change stands, and
        this raises `RuntimeError`.

        Args:
            closure: an `async def`, which runs on this loop, or a plain `def`, which runs off it.
            priority: among waiting steps and passes, higher goes first.
        """
        if type(self).step is not LBFGS.step and type(self).step_async is LBFGS.step_async:
            raise NotImplementedError(
                f"{self._name} has a step() of its own, which step_async would leave out; "
                "use `await aiograd.offload(optimizer.step, closure)`, or override step_async too"
            )
        self._check_step(op := f"{self._name}.step_async", closure)
        return await AwaitedSearch(op, self, closure, priority).run()
