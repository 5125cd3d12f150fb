"""The two ways to apply an update: here and in place, or awaited and to new memory."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Coroutine
from functools import partial
from typing import Any

from aiograd._atomic import LOCK, attempts, keep_trying, publish
from aiograd._backward import Commit
from aiograd._graph.base import visible_grad_holder
from aiograd._scheduler import LoopDriver, Phases, Work, call_on
from aiograd._tensor import Tensor
from aiograd._tensor.grads import current_grads
from aiograd._values.devices import CPU
from aiograd._values.interrupt import uninterrupted
from aiograd._values.quiet import quiet
from aiograd._values.routines import HEAVY, Routine, run_here
from aiograd.optim._update import Update


def step_in_place(update: Update) -> None:
    """Apply each `.grad`, writing to the parameters' own memory."""

    def compute() -> None:
        with LOCK:
            update.use(current_grads(update.owners))
        update.compute_here()

    def try_publish() -> bool:
        with LOCK:  # a pass that has committed meanwhile must count for all parameters, not the later ones
            if update.written_grad() is not None or (actions := update.actions()) is None:
                return False
            update.values.publish(update.op, actions)
        return True

    with uninterrupted():
        keep_trying(try_publish, compute)


class AwaitedStep(Work):
    """The `.grad`s that it takes are `_owed` until it publishes, and go back if it ends before that."""

    def __init__(self, update: Update, priority: float) -> None:
        super().__init__(update.op, next((parameter._device for parameter in update.owners), CPU), priority)
        self.update = update
        self._owed: dict[Tensor, Tensor] = {}  # by parameter
        self._giving_back: Commit | None = None
        self._holder_of = visible_grad_holder()

    def enter(self) -> None:
        self.engine._enter_step(self, self.op)
        super().enter()

    def apply(self, grads: dict[Tensor, Tensor] | None) -> Coroutine[Any, Any, None]:
        """Apply `grads`, or take and apply each `.grad`, giving the parameters new memory."""
        return LoopDriver(self).drive(self._phases(grads), may_skip_queue=True)

    def compute(self) -> Routine[None]:
        return self.update.compute()

    def publishing(self) -> contextlib.AbstractContextManager[None]:
        """Entered under the lock, once nothing can hold the step back any more."""
        return contextlib.nullcontext()

    def _phases(self, grads: dict[Tensor, Tensor] | None) -> Phases:
        update = self.update
        update.use(self._take_grads() if grads is None else grads)
        del grads
        with self.one_at_a_time(update.optimizers[0].state):
            for _ in attempts(self._try_publish, lambda: quiet().run(run_here, self.compute(), self.op)):
                yield self.compute()
        if update.cost > 64 * HEAVY:
            self.engine._free_aside(self.device, update.let_go())

    def _take_grads(self) -> dict[Tensor, Tensor]:
        with LOCK:
            grads = current_grads(self.update.owners)
            holders = map(self._holder_of, grads)
            publish([*[(setattr, holder, "grad", None) for holder in holders], (self._owed.update, grads)])
        return grads

    def _try_publish(self) -> bool:
        update = self.update
        with LOCK:
            self.raise_if_stopped()
            if (grad := update.written_grad()) is not None:
                raise RuntimeError(
                    f"{self.op}: a gradient of shape {grad.shape} was modified in place while the step was "
                    "using it, so nothing was applied; pass a .clone(), or leave it alone until the step returns"
                )
            if (actions := update.actions()) is None:
                return False
            with self.publishing():
                update.values.publish(self.op, [*actions, (self._owed.clear,)])
        return True

    def _start_giving_back(self) -> Commit:
        """Put back each `.grad` whose place is still empty. The others are to be added by the commit."""
        if self._giving_back is None:
            commit = Commit(False, self._holder_of)
            with LOCK:
                for tensor, grad in list(self._owed.items()):
                    if (holder := self._holder_of(tensor)).grad is None:
                        publish([(setattr, holder, "grad", grad), (self._owed.pop, tensor)])
                    else:
                        commit.stage(tensor, grad._data)
            self._giving_back = commit
        return self._giving_back

    def clean_up(self) -> Coroutine[Any, Any, None] | None:
        commit = self._start_giving_back()
        return self._adding_up(commit) if commit.cost() > HEAVY else None

    async def _adding_up(self, commit: Commit) -> None:
        """As a bare job, since the engine may have been closed and would refuse new work."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def add_up() -> None:
            with contextlib.suppress(Exception):  # `finish` meets the same error, and raises it
                quiet().run(commit.prepare_here)
            call_on(loop, done.set)

        if self.engine._run_aside(self.device, add_up, math.inf):
            await done.wait()

    def finish(self, error: BaseException | None) -> None:
        try:
            if self._owed:
                commit = self._start_giving_back()
                quiet().run(keep_trying, partial(self._try_give_back, commit), commit.prepare_here)
        finally:
            del self.update, self._giving_back
            self.engine._leave_step(self)
            super().finish(error)

    def _try_give_back(self, commit: Commit) -> bool:
        with LOCK:
            if (actions := commit.actions(HEAVY)) is not None:
                publish([*actions, (self._owed.clear,)])
        return actions is not None
