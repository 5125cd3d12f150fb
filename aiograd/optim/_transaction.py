"""A whole training step that happens completely or not at all."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from aiograd._atomic import LOCK
from aiograd._graph.snapshot import snapshot
from aiograd._scheduler import Work, current_engine, running_loop
from aiograd._tensor import Tensor
from aiograd._values.errors import NonFiniteError
from aiograd._values.interpreters import Write
from aiograd._values.mode import change_mode, current_mode
from aiograd._values.routines import Routine
from aiograd.optim._optimizer import Optimizer, check_max_norm
from aiograd.optim._staging import Staging, apply_statistic
from aiograd.optim._step import AwaitedStep
from aiograd.optim._update import Guard, Update
from aiograd.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

_OP = "transaction"


class _Commit(AwaitedStep):
    """The step that ends a transaction. Its statistics and schedules are published with the weights."""

    def __init__(self, transaction: Transaction, update: Update, statistics: list[Write]) -> None:
        super().__init__(update, transaction._priority)
        self._transaction = transaction
        self._statistics = statistics

    def enter(self) -> None:
        Work.enter(self)  # the transaction already counts as a step in flight

    def compute(self) -> Routine[None]:
        yield from super().compute()
        values, staged = self.update.values, dict[Tensor, Tensor]()
        for write in self._statistics:
            self._check_finite(write, write.args[1:])
            apply_statistic(write, staged, values)
            yield self.update.place_with(write.targets[0]._device)
        for target, result in staged.items():
            values.set(target, result._data)

    def _check_finite(self, write: Write, args: Sequence[Any]) -> None:
        if not all(arg.isfinite().all() for arg in args if isinstance(arg, Tensor)):
            target = write.targets[0]
            name = self.update.names.get(target)
            which = f"of shape {tuple(target.shape)}" if name is None else repr(name)
            raise NonFiniteError(
                f"{_OP}: a batch's statistics for the {write.op} buffer {which} are NaN or infinite, so nothing was "
                "applied; skip this batch, and look for such values or very large ones in its inputs"
            )

    @contextmanager
    def publishing(self) -> Iterator[None]:
        transaction, optimizers = self._transaction, self.update.optimizers
        transaction._last_check()
        landed = [each._steps_landed for each in optimizers]
        schedules = [part for schedule in transaction._schedules for part in schedule._with_parts()]
        tables = [*map(vars, schedules), *(group for each in optimizers for group in each.param_groups)]
        earlier = [(table, copy.copy(table)) for table in tables] if transaction._schedules else []
        try:
            for schedule in transaction._schedules:
                schedule.step()
            yield
        finally:
            if optimizers[0]._steps_landed == landed[0]:  # a schedule has raised, or Ctrl-C has come first
                for table, entries in earlier:
                    table.update(entries)
        transaction.staleness = max(now - then for now, then in zip(landed, transaction._landed_at_start))


class Transaction:
    """What `transaction` returns. The keywords are for a `Learner`.

    Args:
        names: of parameters and buffers, for errors.
        fuses: as if every optimizer had `fused=True`.
        last_check: called under the lock, just before the publishing, which it may prevent by raising.
        on_applied: called in the turn of the publishing, before any hook.

    Attributes:
        grad_norm: the joint norm of the gradients before clipping. NaN until the step has been applied.
        staleness: how many other steps of these optimizers landed between its start and its own.
    """

    grad_norm = math.nan
    staleness = 0

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        max_norm: float | None,
        schedules: Iterable[LRScheduler],
        priority: float = 0,
        *,
        names: Mapping[Tensor, str] | None = None,
        fuses: bool = False,
        last_check: Callable[[], None] = lambda: None,
        on_applied: Callable[[], None] = lambda: None,
    ) -> None:
        self._names, self._fuses, self._last_check, self._on_applied = names or {}, fuses, last_check, on_applied
        self._optimizers, self._schedules = optimizers, checked_schedules(_OP, optimizers, schedules)
        self._guard, self._priority = Guard(check_max_norm(_OP, max_norm), True), priority
        self._snapshot: snapshot | None = None

    async def __aenter__(self) -> Self:
        if self._snapshot is not None:
            raise RuntimeError(f"{_OP}: this one has already been entered; call optim.transaction for each step")
        self.loop, self._engine = running_loop(_OP), current_engine()
        self._update = Update(_OP, self._optimizers, self._guard, fuses=self._fuses)
        self._update.names = self._names
        self._engine._enter_step(self, _OP)
        self._snapshot, self._staging = snapshot(), Staging(self._update.owners)
        with LOCK:
            self._snapshot.__enter__()
            self._landed_at_start = [each._steps_landed for each in self._optimizers]
        change_mode(interpreters=(*current_mode().interpreters, self._staging))
        return self

    async def __aexit__(self, error_type: object, *details: object) -> None:
        assert self._snapshot is not None
        hooked = [(each, each._step_hooks) for each in self._optimizers if each._step_hooks and error_type is None]
        try:
            try:
                for optimizer, hooks in hooked:
                    self._staging.shows_grads = True
                    await hooks.call_before_transaction(optimizer)
            finally:
                grads, statistics = self._staging.close()
                change_mode(interpreters=current_mode().interpreters_without(self._staging))
                self._snapshot.__exit__()
            if error_type is None:
                with self._engine.use():
                    committing = _Commit(self, self._update, statistics).apply(grads)
                del grads
                await committing
                self.grad_norm = self._update.grad_norm or 0.0
        finally:
            del self._update
            self._engine._leave_step(self)
        if error_type is None:
            self._on_applied()
        for optimizer, hooks in hooked:
            await hooks.call_after(optimizer, (optimizer,), {})


def checked_schedules(op: str, optimizers: Sequence[Optimizer], schedules: Iterable[LRScheduler]) -> list[LRScheduler]:
    """Check that the optimizers can step together, and the schedules with them."""
    if not optimizers:
        raise TypeError(f"{op}: pass at least one optimizer")
    for each in optimizers:
        if not isinstance(each, Optimizer):
            remedy = "pass several as `*optimizers`" if isinstance(each, list | tuple) else "pass one such as optim.SGD"
            raise TypeError(f"{op}: expected an aiograd.optim.Optimizer, got a {type(each).__name__}; {remedy}")
        if each._why_alone is not None:
            raise NotImplementedError(f"{op}: {type(each).__name__} {each._why_alone}")
        if type(each).step is not Optimizer.step or type(each).step_async is not Optimizer.step_async:
            raise NotImplementedError(
                f"{op}: {type(each).__name__} has a step() or step_async() of its own, which cannot be made all or "
                "nothing; use a built-in optimizer, or call backward_async and then `await offload(optimizer.step)`"
            )
    if len(optimizers) > 1:
        parameters = [p for each in optimizers for group in each.param_groups for p in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise ValueError(f"{op}: a parameter is in two of the optimizers, or one is given twice; leave it in one")
    given: list[Any] = [schedules] if isinstance(schedules, LRScheduler) else list(schedules)
    for schedule in given:
        if not isinstance(schedule, LRScheduler) or isinstance(schedule, ReduceLROnPlateau):
            raise TypeError(
                f"{op}: a {type(schedule).__name__} is not a schedule whose step() takes no argument; "
                "leave it out of schedules, and step it yourself"
            )
        if not any(schedule.optimizer is each for each in optimizers):
            raise ValueError(f"{op}: the {type(schedule).__name__} belongs to another optimizer; pass that one too")
    return given


def transaction(
    *optimizers: Optimizer, max_norm: float | None = None, schedules: Iterable[LRScheduler] = (), priority: float = 0
) -> Transaction:
    """`async with transaction(optimizer):` runs forward and backward in the block, and steps on leaving it.

    The block reads a snapshot. Its passes add the optimizers' gradients into the transaction and not into `.grad`,
    and norm layers stage their statistics there. On leaving, weights, optimizer state, statistics and schedules
    change together. After an error, a cancel or a `NonFiniteError`, none of them has.

    Args:
        max_norm: scale the gradients down to this joint norm.
        schedules: stepped once, with the weights.
        priority: of the step, among waiting steps and passes.
    """
    return Transaction(optimizers, max_norm, schedules, priority)
