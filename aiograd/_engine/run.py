"""The life of a pass, awaited and blocking: admit, plan and run, commit, call back."""

from __future__ import annotations

import asyncio
import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from aiograd._engine.backward_pass import Pass, Request
from aiograd._engine.blocking_driver import BlockingDriver, async_code_error
from aiograd._engine.gradients import size_of
from aiograd._engine.ledger import Ledger
from aiograd._engine.loop_driver import LoopDriver
from aiograd._engine.participants import Participant, settle, tell_all
from aiograd._engine.threads import Job
from aiograd._engine.waiting import running_loop
from aiograd._engine.work import add_note, current_work
from aiograd._graph.steps import HEAVY, Place, Steps, UserCall, is_async, run_here
from aiograd._interrupt import check_cancelled, this_thread, watching

T = TypeVar("T")

# After losing this many races to commits of other threads, a pass does its sums under the lock.
_OPTIMISTIC_COMMITS = 3
# A nested pass moves to a fresh thread when fewer frames than this are left for it and its user code.
_SPARE_FRAMES = 250


def open_pass(request: Request) -> LoopDriver:
    """Enter a pass with its engine, which may refuse it. `drive` or `close_pass` must follow."""
    loop = running_loop(request.op)
    run = Pass(request, blocking=False)
    driver = LoopDriver(run, loop)
    try:
        run.enter(loop)
    except BaseException:
        driver.close()
        raise
    return driver


async def drive(driver: LoopDriver) -> Any:
    run: Pass = driver.work  # type: ignore[assignment]
    try:
        if run.admission is not None:
            await driver.wait_for(run.admission)
            run.admission = None
        await driver.run(run.start(), may_skip_queue=not run.plans_first)
        if run.captured is not None:
            if run.result_cost() > HEAVY:
                await driver.run(run.collect_result())
            else:
                run_here(run.collect_result(), run.request.op)
        ledger = run.ledger
        if ledger.commit.adopted is not None:
            await driver.run(ledger.commit.merge_adopted())
        if run.request.hand_over_to is not None:
            if ledger.commit.cost() > HEAVY:
                await driver.run(_handing_over(run, run.request.hand_over_to))
            else:
                run.hand_over(run.request.hand_over_to)
        else:
            if ledger.participants and not run.request.is_prepared:
                await driver.run(_preparing_participants(run))
            # From a commit to the return there is no await, unless there are participants, hooks or callbacks.
            if not run.try_commit(HEAVY):
                await _commit_off_loop(run, driver)
            if ledger.commit.replaced:
                _free_off_loop(run)
            if ledger.participants:
                await settle(_take_participants(run), "commit")
            if ledger.has_user_code():
                await driver.run(ledger.after_commit())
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
                    await settle(_take_participants(run), "commit" if run.committed else "abort")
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


def _take_participants(run: Pass) -> list[Participant]:
    """So that each hears one outcome, once."""
    participants, run.ledger.participants = run.ledger.participants, {}
    return list(participants.values())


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
    run = Pass(request, blocking=True)
    driver, ledger = BlockingDriver(run), run.ledger
    try:
        run.enter(None)
        driver.run(_plan_blocking(run))
        if run.captured is not None:
            run_here(run.collect_result(), request.op)
        if ledger.commit.adopted is not None:
            driver.run(ledger.commit.merge_adopted())
        if request.hand_over_to is not None:
            run.hand_over(request.hand_over_to)
        else:
            if ledger.participants:
                driver.run(_preparing_participants(run))
            _commit_blocking(run, driver)
            if ledger.participants:
                driver.wait_for(settle(_take_participants(run), "commit"))
            if ledger.has_user_code():
                driver.run(ledger.after_commit())
        result = run.result
    except BaseException as error:
        try:
            driver.unwind()
            if ledger.participants:
                driver.wait_for(settle(_take_participants(run), "commit" if run.committed else "abort"))
        except Exception as later:
            add_note(error, f"telling a participant of the outcome failed with {later!r}")
        finally:
            close_pass(driver, error)
        raise
    close_pass(driver, None)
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
    attempts = 0
    while not run.try_commit(HEAVY if attempts < _OPTIMISTIC_COMMITS else math.inf):
        if attempts > _OPTIMISTIC_COMMITS:
            time.sleep(0)  # only a write in progress on another thread is left to wait for
        driver.raise_if_stopped()
        driver.run(run.ledger.commit.prepare())
        attempts += 1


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
