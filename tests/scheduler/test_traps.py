"""One test for each trap in docs/architecture.md, in the order of its table."""

import asyncio
import contextvars
import linecache
import sys
import threading
import time

import anyio
import numpy as np
import pytest

import aiograd as ag
from aiograd._backward.state import PassState
from aiograd._scheduler import executor
from tests.helpers import PATIENCE, Blocker, Gate, awaiting, calling, chain, grad_of, leaf, run_program, turns, until


@pytest.mark.parametrize("turns_first", [0, 3])
async def test_a_cancelled_executor_cancels_its_passes(turns_first):
    x = leaf(1.0)
    task = chain(x, 20_000).sum().start_backward()
    await turns(1 + turns_first)
    (draining,) = [each for each in asyncio.all_tasks() if each.get_name() == "aiograd executor"]
    draining.cancel()
    await asyncio.wait([task], timeout=PATIENCE)
    assert task.cancelled() and x.grad is None
    await (x * 2.0).sum().backward_async()
    assert grad_of(x) == [2.0]


async def test_slices_give_way_to_device_threads(monkeypatch):
    pauses, blocker = [], Blocker()

    class Clock:
        perf_counter, sleep = time.perf_counter, pauses.append

    monkeypatch.setattr(executor, "time", Clock)
    with ag.Engine().use():
        await chain(leaf(1.0), 2_000).sum().backward_async()
        assert not pauses
        task = calling(blocker, leaf(1.0)).sum().start_backward()
        await blocker.wait_entered()
        await chain(leaf(1.0), 2_000).sum().backward_async()
    blocker.release.set()
    await task
    assert set(pauses) == {0}


async def test_one_requests_errstate_reaches_only_its_own_user_code():
    seen = {}

    async def handle(name, setting):
        x = leaf(0.0)
        with np.errstate(all=setting):
            noted = calling(lambda: seen.update({name: np.geterr()["divide"]}), chain(x, 300))
            await ag.log(noted).sum().backward_async()
            assert np.geterr()["divide"] == setting
        return grad_of(x)[0]

    assert await asyncio.gather(handle("strict", "raise"), handle("loose", "warn")) == [np.inf, np.inf]
    assert seen == {"strict": "raise", "loose": "warn"}


async def test_a_task_that_outlives_its_pass_belongs_to_no_pass():
    gate, stray = Gate(), []

    async def later():
        await gate()
        with pytest.raises(RuntimeError, match="no backward pass"):
            ag.autograd.queue_callback(print)
        with ag.enable_grad():
            x = leaf(1.0)
            await (x * 3.0).sum().backward_async()
        return grad_of(x)

    async def start_and_fail():
        stray.append(asyncio.create_task(later()))
        raise KeyError

    with pytest.raises(KeyError):
        await awaiting(start_and_fail, leaf(1.0)).sum().backward_async()
    gate.release.set()
    assert await stray[0] == [3.0]


def test_an_interrupt_at_any_line_of_a_pass_leaves_all_gradients_or_none():
    outcomes = set()
    for line in range(1, 10_000, 3):
        leaves = [leaf(1.0) for _ in range(3)]
        leaves[0].grad = ag.tensor(np.array([5.0]))
        leaves[1].grad = ag.tensor(np.array([5.0]))
        exported = leaves[1].grad.numpy()
        loss, remaining = (leaves[0] + leaves[1] + leaves[2]).sum(), [line]

        def interrupt(frame, event, argument, remaining=remaining):
            # Python never delivers a signal between the end of a `with` body and its exit; a trace could.
            if event == "line" and frame.f_globals["__name__"].startswith("aiograd") and not line_is_with(frame):
                remaining[0] -= 1
                if not remaining[0]:
                    raise KeyboardInterrupt
            return interrupt

        previous = sys.gettrace()
        with ag.Engine().use():
            sys.settrace(interrupt)
            try:
                loss.backward()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(previous)
        got = (grad_of(leaves[0])[0], exported[0], leaves[2].grad is not None)
        assert got in [(5.0, 5.0, False), (6.0, 6.0, True)], line
        outcomes.add(got[2])
        if remaining[0] > 0:
            break
    assert outcomes == {False, True} and remaining[0] > 0


def line_is_with(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def test_a_fork_never_sees_half_a_commit():
    program = """
        import os, threading, aiograd as ag
        leaves = [ag.ones(3000, requires_grad=True) for _ in range(20)]
        for x in leaves:
            x.grad = ag.zeros(3000)
        exported = [x.grad.numpy() for x in leaves]  # added to in place, which drops the GIL
        def train():
            while True:
                sum(x.sum() for x in leaves).backward()
        threading.Thread(target=train, daemon=True).start()
        torn = 0
        for _ in range(30):
            if not (child := os.fork()):
                os._exit(len({float(value) for array in exported for value in (array[0], array[-1])}) - 1)
            torn += os.waitpid(child, 0)[1]
        print(torn)
    """
    assert run_program(program) == "0"


async def test_a_commit_does_not_wait_for_a_blocked_loop():
    w, blocker = ag.ones(400_000, requires_grad=True), Blocker()
    w.grad = ag.zeros(400_000)

    async def stall_with_commits_queued():
        tasks = [w.sum().start_backward() for _ in range(8)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        blocker()
        await asyncio.gather(*tasks)

    other = threading.Thread(target=asyncio.run, args=[stall_with_commits_queued()])
    other.start()
    await blocker.wait_entered()
    await w.sum().backward_async()
    assert not blocker.left
    blocker.release.set()
    await until(lambda: not other.is_alive())
    assert set(grad_of(w)) == {9.0}


@pytest.mark.parametrize("start", [ag.Tensor.backward_async, ag.Tensor.start_backward])
async def test_unwinding_under_a_cancelled_anyio_scope_does_not_spin(start):
    blocker, cancels = Blocker(), []

    async def request():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await start(calling(blocker, leaf(1.0)).sum())
        return scope.cancelled_caught

    scopes = []
    task = asyncio.create_task(request())
    await blocker.wait_entered()
    scopes[0].cancel()
    for _ in range(2):
        await turns(50)
        cancels.append(task.cancelling())
    blocker.release.set()
    assert await task
    assert cancels[0] == cancels[1] <= 3


async def test_a_cancel_does_not_wait_behind_another_passes_blocked_code():
    blocker, ran = Blocker(), []
    with ag.Engine(user_threads_per_device=1).use() as engine:
        first = calling(blocker, leaf(1.0)).sum().start_backward()
        await blocker.wait_entered()
        second = calling(lambda: ran.append(1), leaf(1.0)).sum().start_backward()
    await turns(20)
    assert engine.statistics().devices["cpu"].queue_depth == 1
    second.cancel()
    await asyncio.wait([second], timeout=PATIENCE)
    assert second.cancelled() and not blocker.left
    blocker.release.set()
    await first
    assert not ran


async def test_a_node_whose_own_timeout_is_expiring_still_gets_the_cancel():
    carried_on, inner = [], []

    async def retrying():
        try:
            async with asyncio.timeout(None):
                inner.append(asyncio.current_task())
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:  # its own, still counted in `cancelling()`
                    task.cancel()
                    await asyncio.Event().wait()
        finally:
            await turns(5)  # cancelled once only, so its clean-up can await
            carried_on.append("cleaned up")

    task = awaiting(retrying, leaf(1.0)).sum().start_backward()
    await until(lambda: inner)
    inner[0].cancel()
    await asyncio.wait([task], timeout=PATIENCE)
    assert task.cancelled() and carried_on == ["cleaned up"]


async def test_timeout_error_crosses_threads_as_itself():
    error = TimeoutError("the simulator's")

    def fail():
        raise error

    with pytest.raises(TimeoutError) as caught:
        await calling(fail, leaf(1.0)).sum().backward_async()
    assert caught.value is error
    assert caught.traceback[-1].name == "fail"


async def test_stop_iteration_fails_the_pass():
    async def exhausted():
        next(iter(()))

    for loss in (calling(lambda: next(iter(())), leaf(1.0)), awaiting(exhausted, leaf(1.0))):
        with pytest.raises(RuntimeError, match="StopIteration"):
            await loss.sum().backward_async()
    with pytest.raises(RuntimeError, match="StopIteration"):
        await ag.offload(next, iter(()))


def test_a_mode_can_be_left_in_another_context():
    def predictions():
        with ag.no_grad():
            yield ag.is_grad_enabled()

    generator = predictions()
    assert contextvars.copy_context().run(next, generator) is False
    assert list(generator) == [] and ag.is_grad_enabled()


def test_ops_are_quiet_without_entering_errstate(monkeypatch):
    x = leaf(0.0, -1.0)
    with np.errstate(all="raise"):
        monkeypatch.setattr(np, "errstate", None)
        y = ag.log(x) / x
        y.sum().backward()
        monkeypatch.undo()
        assert np.geterr()["invalid"] == "raise"
    assert np.isinf(y[0].item()) and np.isnan(y[1].item())


def test_planning_and_its_tables_come_in_pieces():
    root = chain(leaf(1.0), 20_000).grad_fn
    state, counts = PassState(root._out_device), [0]
    counts += [state.total for _ in state.plan([root], [np.ones(1)])]
    assert state.total == 20_001 and max(np.diff([*counts, state.total])) <= 256
    assert max(map(len, state._waiting.values())) <= 512
    assert sum(1 for _ in state.discard()) >= 20_000 // 512
