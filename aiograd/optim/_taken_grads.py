"""The `.grad`s that an optimizer's step has taken, which go back unless the step is published."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from aiograd._atomic import LOCK, publish
from aiograd._backward.commit import Commit
from aiograd._graph.base import state_of
from aiograd._scheduler.async_calls import call_on
from aiograd._scheduler.cancels import outlast_cancels
from aiograd._scheduler.loop_driver import LoopDriver
from aiograd._scheduler.threads import Job
from aiograd._tensor.grads import current_grads
from aiograd._values.devices import Device
from aiograd._values.quiet import quiet
from aiograd._values.steps import HEAVY, run_here

if TYPE_CHECKING:
    from aiograd._tensor import Tensor


class TakenGrads:
    def __init__(self) -> None:
        self.owed: dict[Tensor, Tensor] = {}  # by parameter; publishing the step clears it

    def take(self, parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        with LOCK:
            grads = current_grads(parameters)
            publish([*[(setattr, tensor._state, "grad", None) for tensor in grads], (self.owed.update, grads)])
        return grads

    def give_back(self) -> None:
        self._add_back(self._put_back_or_stage())

    async def give_back_async(self, driver: LoopDriver, device: Device) -> None:
        """The work has stopped, so large sums go to a thread by themselves, and no cancel cuts them short."""
        commit, done, cancel = self._put_back_or_stage(), asyncio.Event(), None

        def add_up() -> None:
            with contextlib.suppress(Exception):  # the commit meets the same error, and raises it
                quiet().run(run_here, commit.prepare(), "step_async")

        def report() -> None:
            call_on(driver.loop, done.set)

        try:
            if commit.cost() > HEAVY and driver.work.engine._run_aside(device, Job(add_up, report, math.inf)):
                cancel = await outlast_cancels(done.is_set, done.wait)
        finally:
            self._add_back(commit)
        if cancel is not None:
            raise cancel

    def _put_back_or_stage(self) -> Commit:
        """Put back each `.grad` whose place is still empty. The others are to be added by the commit."""
        commit = Commit(create_graph=False)
        with LOCK:
            for tensor, grad in list(self.owed.items()):
                state = state_of(tensor)
                if state.grad is None:
                    publish([(setattr, state, "grad", grad), (self.owed.pop, tensor)])
                else:
                    commit.stage(tensor, grad._data)
        return commit

    def _add_back(self, commit: Commit) -> None:
        while self.owed:
            with LOCK:
                actions = quiet().run(commit.actions, math.inf)
                if actions is not None:
                    publish([*actions, (self.owed.clear,)])
                    return
            time.sleep(0)  # another thread is writing to a `.grad`
