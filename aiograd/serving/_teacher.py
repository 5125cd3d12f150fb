"""One batch of examples, as one transaction; and what is done when that fails."""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from aiograd._graph.base import values_of
from aiograd._tensor import Tensor
from aiograd._values.devices import Device
from aiograd._values.errors import NonFiniteError, Overloaded
from aiograd._values.memory import on_host
from aiograd.nn import Module
from aiograd.optim import Optimizer
from aiograd.optim._transaction import Transaction
from aiograd.optim.lr_scheduler import LRScheduler
from aiograd.serving._batch_caller import BatchCaller
from aiograd.serving._calls import Call, as_users_error
from aiograd.serving._rows import Arguments, Collate, arguments_for, device_of, stacked


class _NotApplied(Exception):
    """Ends a transaction that was sound, but is not to be applied."""


@dataclass
class Teacher:
    """Each example of a batch is learned, rejected, returned to wait, or dropped because its caller has left."""

    model: Module
    optimizers: Sequence[Optimizer]
    loss: Callable[[Any, Any], Any]
    collate: Collate | None
    max_norm: float | None
    schedules: Sequence[LRScheduler]
    captured_sizes: int  # 0 for no capture
    on_learned: Callable[[list[Call], list[float]], None]  # in the same turn of the loop as the commit
    on_rejected: Callable[[Call, Exception], None]

    def __post_init__(self) -> None:
        self._names = {each: name for name, each in (*self.model.named_parameters(), *self.model.named_buffers())}
        self.caller = BatchCaller(
            "forward", partial(_losses, self.model, self.loss), self.captured_sizes, self.collate is not None
        )

    async def teach(self, batch: list[Call], least: int) -> list[Call]:
        """Returns the examples that have to wait again, because fewer than `least` were left."""
        while len(batch := [call for call in batch if call.is_wanted()]) >= max(least, 1):
            try:
                return await self._teach_once(batch, least)
            except _NotApplied:  # again, with no newcomers, so that a stream of cancels cannot keep it going
                pass
            except Overloaded as error:  # which is no example's fault
                for call in batch:
                    call.fail(error)
        return batch

    async def _teach_once(self, batch: list[Call], least: int) -> list[Call]:
        def check_wanted() -> None:
            if not all(map(Call.is_wanted, batch)):
                raise _NotApplied

        if (error := await self._error_of(batch, check_wanted)) is None:
            return []
        bad = {batch[0]: error} if len(batch) == 1 else await self._find_bad(batch, least)
        for call in bad:
            self.on_rejected(call, bad[call])
        if bad:
            return await self.teach(batch, least)
        # Each half is sound, and only together they are not, as with two lengths. So they are learned apart.
        await self.teach(batch[: len(batch) // 2], 1)
        return await self.teach(batch[len(batch) // 2 :], 1)

    async def _find_bad(self, batch: list[Call], least: int) -> dict[Call, Exception]:
        """By trying halves of a batch that has failed. Nothing is applied, so the rest can still make one step."""

        def refuse() -> None:
            raise _NotApplied

        bad: dict[Call, Exception] = {}
        for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
            # Repeated if too few, so that batch norm blames no example for being alone.
            repeats = -(-max(least, 2) // len(half))
            try:
                error = await self._error_of(half * repeats, refuse)
            except _NotApplied:
                continue
            assert error is not None
            bad |= {half[0]: error} if len(half) == 1 else await self._find_bad(half, least)
        return bad

    async def _error_of(self, batch: list[Call], last_check: Callable[[], None]) -> Exception | None:
        """Make a step on the batch, unless `last_check` raises. Returns what was wrong with the examples."""
        losses: list[float] = []
        step = Transaction(
            self.optimizers,
            self.max_norm,
            self.schedules,
            names=self._names,
            fuses=bool(self.captured_sizes),
            last_check=last_check,
            on_applied=lambda: self.on_learned(batch, losses),
        )
        device = device_of(self.model)
        try:
            async with step:
                mean, losses = await self.caller(partial(self._arguments, batch, device), _checked, device)
                await mean.backward_async()
                del mean  # a graph that has saved a table would make the step copy it
        except (_NotApplied, Overloaded):
            raise
        except BaseException as error:
            failure = as_users_error(error)
            if math.isnan(step.grad_norm):
                return failure
            # The examples have been learned, and must not be tried again.
            step.loop.call_exception_handler({"message": "Learner: a step post-hook raised", "exception": failure})
        return None

    def _arguments(self, batch: list[Call], device: Device) -> Arguments:
        target = stacked([call.target for call in batch], device, "targets")
        args, kwargs = arguments_for([call.inputs for call in batch], self.collate, device)
        return (len(batch), target, *args), kwargs


def _losses(
    model: Module, loss: Callable[[Any, Any], Any], count: int, target: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Their mean, and themselves without history; to be awaited, if the model or the loss is."""
    output = model(*args, **kwargs)

    async def once_awaited(pending: Awaitable[Any], is_output: bool) -> tuple[Tensor, Tensor]:
        losses = loss(await pending, target) if is_output else pending
        return _with_mean(await losses if inspect.isawaitable(losses) else losses, count)

    if inspect.isawaitable(output):
        return once_awaited(output, is_output=True)
    losses = loss(output, target)
    return once_awaited(losses, is_output=False) if inspect.isawaitable(losses) else _with_mean(losses, count)


def _with_mean(losses: Any, count: int) -> tuple[Tensor, Tensor]:
    if not isinstance(losses, Tensor) or losses.shape not in ((count,), (count, 1)):
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise RuntimeError(
            f"Learner.learn: for {count} examples the loss gave {found}, and not one value for each; "
            "use reduction='none', reduce over any further dimensions, and check that no broadcast has widened it"
        )
    return losses.mean(), losses.detach()


def _checked(result: tuple[Tensor, Tensor]) -> tuple[Tensor, list[float]]:
    """The mean, and each loss as a number."""
    values = on_host(values_of(result[1])).reshape(-1)
    if not np.isfinite(values).all():
        raise NonFiniteError(
            f"Learner.learn: the loss is {values[~np.isfinite(values)][0]}, so nothing was learned; "
            "look for NaN, infinite or very large values in the example"
        )
    return result[0], values.tolist()
