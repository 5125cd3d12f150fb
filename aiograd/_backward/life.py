"""The life of a pass, awaited and blocking: admit, plan and run, commit, call back."""

from __future__ import annotations

import asyncio
import contextvars
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from enum import Enum, auto
from typing import Any, TypeVar

from aiograd._backward.backward_pass import Pass
from aiograd._backward.gradients import size_of
from aiograd._backward.ledger import Ledger
from aiograd._backward.participants import settle, tell_all
from aiograd._backward.request import Request
from aiograd._scheduler.blocking_driver import BlockingDriver, async_code_error
from aiograd._scheduler.cancels import running_loop
from aiograd._scheduler.engine import Engine, current_engine
from aiograd._scheduler.failures import add_note
from aiograd._scheduler.loop_driver import LoopDriver
from aiograd._scheduler.threads import Job
from aiograd._scheduler.work import Work, current_work
from aiograd._values.interrupt import check_cancelled, this_thread, watching
from aiograd._values.steps import HEAVY, Place, Steps, UserCall, is_async, run_here

T = TypeVar("T")

# After losing this many races to commits of other threads, a pass does its sums under the lock.
_OPTIMISTIC_COMMITS = 3
# A nested pass moves to a fresh thread when fewer frames than this are left for it and its user code.
_SPARE_FRAMES = 250


def open_pass(request: Request, engine: Engine | None = None, instead_of: Work | None = None) -> LoopDriver:
    """Enter a pass with its engine, which may refuse it. `drive` or `close_pass` must follow."""
    loop = running_loop(request.op)
    run = Pass(request, engine or current_engine(), blocking=False)
    driver = LoopDriver(run, loop)
    try:
        run.enter(loop, instead_of)
    except BaseException:
        driver.close()
        raise
    return driver


class _Wait(Enum):
    """The phases that each driver gets through in its own way."""

    FOR_COMMIT = auto()
    FOR_PARTICIPANTS = auto()


def _after_the_nodes(run: Pass) -> Iterator[Steps[None] | _Wait]:
    """The rest of a pass, in order. What is cheap happens here; the rest is yielded to the driver."""
    ledger, request = run.ledger, run.request
    if run.captured is not None:
        if run.result_cost() > HEAVY:
            yield run.collect_result()
        else:
            run_here(run.collect_result(), request.op)
    if ledger.commit.adopted is not None:
        yield ledger.commit.merge_adopted()
    if request.hand_over_to is not None:
        if ledger.commit.cost() > HEAVY:
            yield _handing_over(run, request.hand_over_to)
        else:
            run.hand_over(request.hand_over_to)
        return
    if ledger.participants and not request.is_prepared:
        yield _preparing_participants(run)
    # From a commit to the return there is no await, unless there are participants, hooks or callbacks.
    if not run.try_commit(HEAVY):
        yield _Wait.FOR_COMMIT
    if ledger.commit.replaced and not run.blocking:
        _free_off_loop(run)
    if ledger.participants:
        yield _Wait.FOR_PARTICIPANTS
    if ledger.has_user_code():
        yield ledger.after_commit()


async def drive(driver: LoopDriver) -> Any:
    run: Pass = driver.work  # type: ignore[assignment]
    try:
        if run.admission is not None:
            await driver.wait_for(run.admission)
            run.admission = None
        await driver.run(run.start(), may_skip_queue=not run.plans_first)
        for phase in _after_the_nodes(run):
            if phase is _Wait.FOR_COMMIT:
                await _commit_off_loop(run, driver)
            else:
                await (_telling_outcome(run) if phase is _Wait.FOR_PARTICIPANTS else driver.run(phase))
    except GeneratorExit:  # the loop was closed under the pass
        run.stop()
        close_pass(driver, asyncio.CancelledError())
        raise
    except BaseException as reason:
        outcome: BaseException = reason
        try:
            outcome = await driver.unwind(reason)
            if run.ledger.participants:
                try:
                    await _telling_outcome(run)
                except asyncio.CancelledError as cancel:
                    cancel.__context__, outcome = outcome, cancel
                except Exception as error:
                    add_note(outcome, f"telling a participant of the outcome failed with {error!r}")
        finally:
            close_pass(driver, outcome)
        if outcome is reason:
            del outcome
            raise
    else:
        result = run.result
        close_pass(driver, None)
        return result
    try:
        raise outcome  # outside the handler, which would overwrite its context
    finally:
        del outcome  # or the traceback would hold a cycle, and with it the pass's tensors


def _handing_over(run: Pass, outer: Ledger) -> Steps[None]:
    yield Place.KERNEL_THREAD
    run.hand_over(outer)


def _preparing_participants(run: Pass) -> Steps[None]:
    yield UserCall(tell_all, list(run.ledger.participants.values()), "prepare")


def _telling_outcome(run: Pass) -> Coroutine[Any, Any, None]:
    """It takes the participants from the ledger, so that each hears one outcome, once."""
    participants, run.ledger.participants = run.ledger.participants, {}
    return settle(list(participants.values()), "commit" if run.committed else "abort")


async def _commit_off_loop(run: Pass, driver: LoopDriver) -> None:
    attempts = 0
    while True:
        if run.halted:
            await driver.run(_nothing())  # waits out a pause, without holding up the queue
        async with driver.scheduler.commit_turn():
            while not run.halted:
                with run.deferring_pause():
                    await driver.run(run.ledger.commit.prepare())
                attempts += 1
                if run.try_commit(HEAVY if attempts < _OPTIMISTIC_COMMITS else math.inf):
                    return


def _nothing() -> Steps[None]:
    yield Place.LOOP


def _free_off_loop(run: Pass) -> None:
    replaced = run.ledger.commit.replaced

    def free() -> None:
        while replaced:
            replaced.pop()
            time.sleep(0)

    if sum(map(size_of, replaced)) > 8 * HEAVY:
        run.engine._run_aside(run.lanes[0].device, Job(free))


def close_pass(driver: LoopDriver | BlockingDriver, error: BaseException | None) -> None:
    run: Pass = driver.work  # type: ignore[assignment]
    if run.finished:
        return
    try:
        run.leave(error)
    finally:
        driver.close()


def run_blocking(request: Request) -> Any:
    check_cancelled()
    if current_work() is not None and _stack_is_nearly_full():
        return _on_fresh_thread(lambda: run_blocking(request))
    run = Pass(request, current_engine(), blocking=True)
    driver = BlockingDriver(run)
    try:
        run.enter(None)
        driver.run(_plan_blocking(run))
        for phase in _after_the_nodes(run):
            if phase is _Wait.FOR_COMMIT:
                _commit_blocking(run, driver)
            elif phase is _Wait.FOR_PARTICIPANTS:
                driver.wait_for(_telling_outcome(run))
            else:
                driver.run(phase)
        result = run.result
        close_pass(driver, None)
    except BaseException as error:
        try:
            driver.unwind()
            if run.ledger.participants:
                driver.wait_for(_telling_outcome(run))
        except Exception as later:
            add_note(error, f"telling a participant of the outcome failed with {later!r}")
        finally:
            close_pass(driver, error)
            run.engine._leave(run, "cancelled")  # in case Ctrl-C has cut the first closing short
        raise
    return result


def _plan_blocking(run: Pass) -> Steps[None]:
    run.plans_first = on_loop = asyncio._get_running_loop() is not None
    yield from run.start()
    if on_loop:
        for node in run.state.with_extras:
            runs_body = run.state.wanted is None or any(run.state.needs(node)) or run.captured is None
            for code in node._user_code() if runs_body else node._ensure_extras().tensor_hooks:
                if is_async(code):
                    raise async_code_error(code)


def _commit_blocking(run: Pass, driver: BlockingDriver) -> None:
    for attempts in itertools.count(1):
        driver.raise_if_stopped()
        driver.run(run.ledger.commit.prepare())
        if run.try_commit(HEAVY if attempts < _OPTIMISTIC_COMMITS else math.inf):
            return
        if attempts > _OPTIMISTIC_COMMITS:
            time.sleep(0)  # only a write in progress on another thread is left to wait for


def _stack_is_nearly_full() -> bool:
    limit = sys.getrecursionlimit()
    try:
        # Halved, as calls made through C count double; capped, as a raised limit adds no C stack.
        sys._getframe(min(max(limit - _SPARE_FRAMES, limit // 2), 750) // 2)
    except ValueError:
        return False
    return True


def _on_fresh_thread(function: Callable[[], T]) -> T:
    results: list[T] = []
    errors: list[BaseException] = []
    watch, parent, finished = this_thread.watch, current_work(), threading.Event()

    def call() -> None:
        try:
            with watching(watch):
                results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    threading.Thread(target=contextvars.copy_context().run, args=[call], name="aiograd nested", daemon=True).start()
    try:
        finished.wait()
    except BaseException:  # Ctrl-C
        for child in parent.children.copy() if parent else ():
            child.stop()
        finished.wait()
        raise
    if errors:
        raise errors.pop()
    return results[0]
