"""The two ways to apply an update: here and in place, or awaited and to new memory."""

from __future__ import annotations

import time

from aiograd._atomic import LOCK, attempts, keep_trying, publish
from aiograd._graph.base import submit
from aiograd._scheduler.line import turn
from aiograd._scheduler.offload import open_work
from aiograd._scheduler.threads import Job
from aiograd._tensor import Tensor
from aiograd._tensor.grads import current_grads
from aiograd._values.devices import CPU
from aiograd._values.interpreters import Write
from aiograd._values.interrupt import uninterrupted
from aiograd._values.steps import HEAVY
from aiograd.optim._taken_grads import TakenGrads
from aiograd.optim._update import Update


def step_in_place(update: Update) -> None:
    """Apply each `.grad`, writing to the parameters' own memory."""
    with uninterrupted():
        submit(Write(update.op, list(current_grads(update.groups)), _step_in_place, update))


def _step_in_place(write: Write, update: Update) -> None:
    def compute() -> None:
        with LOCK:
            update.use(current_grads(update.groups))
        update.compute_here()

    def try_publish() -> bool:
        with LOCK:  # a pass that has committed meanwhile must count for all parameters, not the later ones
            if update.written_grad() is not None or (actions := update.actions(in_place=True)) is None:
                return False
            write.counted += [parameter._writes for parameter in update.grads]
            publish(actions)
        return True

    keep_trying(try_publish, compute)


async def step_async(update: Update, grads: dict[Tensor, Tensor] | None, priority: float) -> None:
    """Apply `grads`, or take and apply each `.grad`, giving the parameters new memory."""
    device, taken = next((parameter._device for parameter in update.groups), CPU), TakenGrads()

    def try_publish() -> bool:
        with LOCK:
            driver.raise_if_stopped()
            if (grad := update.written_grad()) is not None:
                raise RuntimeError(
                    f"{update.op}: a gradient of shape {grad.shape} was modified in place while the step was "
                    "using it, so nothing was applied; pass a .clone(), or leave it alone until the step returns"
                )
            if (actions := update.actions(in_place=False)) is None:
                return False
            submit(Write(update.op, list(update.grads), lambda _: publish([*actions, (taken.owed.clear,)])))
        return True

    def free() -> None:
        for _ in update.let_go():
            time.sleep(0)

    async with open_work(update.op, device, priority) as driver:
        try:
            update.use(taken.take(update.groups) if grads is None else grads)
            async with turn(update.states, driver):
                for _ in attempts(try_publish, update.compute_here):
                    await driver.run(update.compute(), may_skip_queue=True)
        except GeneratorExit:  # the loop was closed under the step
            taken.give_back()
            raise
        except BaseException:
            driver.work.stop()
            await taken.give_back_async(driver, device)
            raise
        if update.cost > 64 * HEAVY:
            driver.work.engine._run_aside(device, Job(free))
