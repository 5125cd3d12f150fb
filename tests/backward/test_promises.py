"""The promises of docs/promises.md, seen from outside. Order is forced with events, never with timing."""

import asyncio
import contextlib
import contextvars
import threading
import time

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiograd as ag
from tests.helpers import PATIENCE, Gate, awaiting, calling, chain, grad_of, leaf, until

# The loop stays alive


async def test_gradients_are_right():
    x, w = leaf(0.1, 0.2), leaf(2.0, 3.0)
    await asyncio.create_task(ag.tanh(x * w + x).sum().backward_async())
    slope = 1 - np.tanh([0.3, 0.8]) ** 2
    assert_allclose(grad_of(x), slope * [3.0, 4.0])
    assert_allclose(grad_of(w), slope * [0.1, 0.2])


async def test_even_a_tiny_pass_yields_to_the_loop():
    turns = []
    asyncio.get_running_loop().call_soon(turns.append, 1)
    await (leaf(1.0) * 2.0).sum().backward_async()
    assert turns


async def test_the_loop_turns_during_a_long_pass():
    task = asyncio.create_task(chain(leaf(1.0), 50_000).sum().backward_async())
    turns = 0
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    await task
    assert turns > 20


async def test_blocking_user_code_runs_off_the_loop():
    entered, release, released = threading.Event(), threading.Event(), []

    def block():
        entered.set()
        released.append(release.wait(PATIENCE))

    task = asyncio.create_task(calling(block, leaf(1.0)).sum().backward_async())
    await until(entered.is_set)
    release.set()
    await task
    assert released == [True]


async def test_async_nodes_overlap_on_the_callers_loop():
    x, barrier, loops = leaf(1.0), asyncio.Barrier(16), set()

    async def meet():
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), PATIENCE)

    await sum(awaiting(meet, x).sum() for _ in range(16)).backward_async()
    assert loops == {asyncio.get_running_loop()}
    assert_array_equal(grad_of(x), [16.0])


async def test_async_hook_replaces_the_gradient():
    async def triple(grad):
        await asyncio.sleep(0)
        return grad * 3.0

    x = leaf(1.0)
    y = x * 2.0
    y.register_hook(triple)
    await y.sum().backward_async()
    assert_array_equal(grad_of(x), [6.0])


async def test_two_devices_work_at_the_same_time():
    x, barrier = leaf(1.0), threading.Barrier(2, timeout=PATIENCE)
    a, b = (calling(barrier.wait, x.to(name)).to("cpu").sum() for name in ("cpu:1", "cpu:2"))
    await (a + b).backward_async()
    assert_array_equal(grad_of(x), [2.0])


async def test_a_pass_can_await_another_pass():
    inner = leaf(2.0)
    found = []

    async def nested():
        with ag.enable_grad():
            found.extend(await ag.autograd.grad_async((inner * inner).sum(), [inner]))

    await awaiting(nested, leaf(1.0)).sum().backward_async()
    assert_array_equal(found[0].numpy(), [4.0])


def test_blocking_backward_also_runs_async_nodes():
    x = leaf(1.0)
    (awaiting(lambda: asyncio.sleep(0.001), x) * 5.0).sum().backward()
    assert_array_equal(grad_of(x), [5.0])


def test_loops_come_and_go_and_leave_no_task_behind():
    x = leaf(1.0)

    async def main():
        await chain(x, 2_000).sum().backward_async()
        await until(lambda: len(asyncio.all_tasks()) == 1)

    for _ in range(3):
        asyncio.run(main())
    assert_array_equal(grad_of(x), [3.0])


def test_a_program_can_end_with_a_pass_in_flight():
    x, tasks = leaf(1.0), []

    async def main():
        tasks.append(asyncio.create_task(chain(x, 50_000).sum().backward_async()))
        for _ in range(5):
            await asyncio.sleep(0)

    program = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    program.start()
    program.join(5 * PATIENCE)
    assert not program.is_alive()
    assert tasks[0].cancelled() and x.grad is None


# Errors


async def test_first_exception_arrives_itself_and_stops_the_rest():
    x, gate, error = leaf(1.0), Gate(), KeyError("first")

    async def fail():
        await gate.wait_reached()
        raise error

    with pytest.raises(KeyError) as caught:
        await (awaiting(gate, x).sum() + awaiting(fail, x).sum()).backward_async()
    assert caught.value is error
    assert any("Awaiting" in note for note in error.__notes__)
    assert gate.left


async def test_a_failed_pass_leaves_every_grad_as_it_was():
    deep, shallow = leaf(1.0), leaf(1.0)
    shallow.grad = ag.tensor(np.array([7.0]))
    loss = (calling(lambda: 1 / 0, deep) * shallow).sum()
    with pytest.raises(ZeroDivisionError):
        await loss.backward_async()
    assert deep.grad is None
    assert_array_equal(grad_of(shallow), [7.0])


async def test_a_node_cancelled_by_something_else_fails_the_pass():
    lost = asyncio.get_running_loop().create_future()
    lost.cancel()

    async def wait_for_lost():
        await lost

    with pytest.raises(RuntimeError, match=r"(?i)cancel"):
        await awaiting(wait_for_lost, leaf(1.0)).sum().backward_async()


# Cancellation


async def by_task_cancel(loss, gate):
    task = asyncio.create_task(loss.backward_async())
    await gate.wait_reached()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("deadline", [asyncio.timeout, anyio.fail_after])
async def test_a_deadline_that_passed_during_the_forward_pass_stops_even_a_tiny_backward(deadline):
    x = leaf(1.0)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(pytest.raises(TimeoutError))
        scope = deadline(0.002)
        await stack.enter_async_context(scope) if deadline is asyncio.timeout else stack.enter_context(scope)
        time.sleep(0.01)  # as a long forward pass would
        await (x * 2).sum().backward_async()
    assert x.grad is None


async def by_asyncio_timeout(loss, gate):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2):
            await loss.backward_async()


async def by_anyio_scope(loss, gate):
    async with anyio.create_task_group() as group:
        group.start_soon(loss.backward_async)
        await gate.wait_reached()
        group.cancel_scope.cancel()


@pytest.mark.parametrize("cancel", [by_task_cancel, by_asyncio_timeout, by_anyio_scope])
async def test_cancel_unwinds_async_nodes_and_changes_nothing(cancel):
    deep, shallow, gate, later = leaf(1.0), leaf(1.0), Gate(), []
    loss = (awaiting(gate, calling(lambda: later.append(1), deep)) * shallow).sum()
    await cancel(loss, gate)
    assert gate.left
    gate.release.set()
    await asyncio.sleep(0.02)
    assert (later, deep.grad, shallow.grad) == ([], None, None)


async def test_cancel_outlasts_running_user_code_even_when_repeated():
    x, entered, release, later = leaf(1.0), threading.Event(), threading.Event(), []

    def block():
        entered.set()
        release.wait(PATIENCE)

    task = asyncio.create_task(calling(block, calling(lambda: later.append(1), x)).sum().backward_async())
    await until(entered.is_set)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0.01)
    returned_early = task.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (returned_early, later, x.grad) == (False, [], None)


@pytest.mark.parametrize("size", [2, 200_000])
async def test_cancel_at_any_turn_is_all_or_nothing(size):
    outcomes = set()
    for turns in [*range(40), *(2**k for k in range(6, 20))]:
        leaves = [ag.tensor(np.ones(size), requires_grad=True) for _ in range(3)]
        leaves[0].grad = ag.tensor(np.full(size, 5.0))
        loss = (chain(chain(leaves[0], 4) * leaves[1], 4) * leaves[2]).sum()
        task = asyncio.create_task(loss.backward_async())
        for _ in range(turns):
            if not task.done():
                await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        got = [None if x.grad is None else grad_of(x)[-1] for x in leaves]
        assert got == ([5.0, None, None] if task.cancelled() else [6.0, 1.0, 1.0]), turns
        outcomes.add(task.cancelled())
    assert outcomes == {True, False}


async def test_a_retained_graph_can_run_again_after_a_cancel():
    x, gate = leaf(3.0), Gate()
    y = awaiting(gate, x)
    loss = (y * y).sum()
    task = asyncio.create_task(loss.backward_async(retain_graph=True))
    await gate.wait_reached()
    task.cancel()
    await asyncio.wait([task])
    gate.release.set()
    await loss.backward_async()
    assert_array_equal(grad_of(x), [6.0])


# The GraphTask future and its callbacks


async def test_graph_task_is_a_future_with_progress():
    x, gate, finished = leaf(1.0), Gate(), []
    task = chain(awaiting(gate, chain(x, 5)), 5).sum().start_backward()
    assert isinstance(task, ag.GraphTask) and asyncio.isfuture(task)
    task.add_done_callback(finished.append)
    await gate.wait_reached()
    assert 0 < task.progress.done < task.progress.total and not task.committed
    gate.release.set()
    await asyncio.wait([task])
    assert task.result() is None and task.committed and finished == [task]
    assert task.progress.done == task.progress.total
    assert_array_equal(grad_of(x), [1.0])


async def test_graph_task_is_done_only_once_it_has_unwound():
    x, gate = leaf(1.0), Gate()
    task = awaiting(gate, x).sum().start_backward()
    await gate.wait_reached()
    assert task.cancel() and not task.done()
    await asyncio.wait([task])
    assert task.cancelled() and gate.left and not task.committed and x.grad is None


async def test_callbacks_run_in_order_after_the_commit():
    x, seen = leaf(1.0), []

    async def second():
        await asyncio.sleep(0.001)
        seen.append("second")
        ag.autograd.queue_callback(lambda: seen.append("third"))

    def queue():
        ag.autograd.queue_callback(lambda: seen.append(grad_of(x)[0]))
        ag.autograd.queue_callback(second)

    await (calling(queue, x) * 4.0).sum().backward_async()
    assert seen == [4.0, "second", "third"]


async def test_callbacks_are_dropped_when_the_pass_fails():
    seen = []
    failing = calling(lambda: 1 / 0, leaf(1.0))
    loss = calling(lambda: ag.autograd.queue_callback(lambda: seen.append(1)), failing).sum()
    with pytest.raises(ZeroDivisionError):
        await loss.backward_async()
    await asyncio.sleep(0.01)
    assert seen == []


# Many tasks at once


async def test_no_grad_belongs_to_its_task():
    gate = Gate()

    async def predict():
        with ag.no_grad():
            await gate()

    other = asyncio.create_task(predict())
    await gate.wait_reached()
    recorded = (leaf(1.0) * 2.0).requires_grad
    gate.release.set()
    await other
    assert recorded


async def test_no_grad_decorates_a_coroutine_function():
    @ag.no_grad()
    async def predict():
        await asyncio.sleep(0)
        return leaf(1.0) * 2.0

    assert not (await predict()).requires_grad


async def test_user_code_sees_the_callers_context():
    request = contextvars.ContextVar("request")

    async def handle(number):
        request.set(number)
        seen = []
        await calling(lambda: seen.append(request.get()), chain(leaf(1.0), 500)).sum().backward_async()
        return seen

    assert await asyncio.gather(*map(handle, range(20))) == [[n] for n in range(20)]


async def test_concurrent_passes_add_up_exactly():
    w = ag.tensor(np.ones(100_000), requires_grad=True)
    await asyncio.gather(*((w * float(k)).sum().backward_async() for k in range(100)))
    assert_array_equal(grad_of(w), np.full(100_000, 4950.0))


async def test_grad_async_keeps_requests_apart():
    w = leaf(1.0)
    results = await asyncio.gather(*(ag.autograd.grad_async((w * float(k)).sum(), [w]) for k in range(20)))
    assert [grad.item() for (grad,) in results] == list(range(20))
    assert w.grad is None


async def test_a_short_pass_overtakes_a_long_one():
    long_loss, short_loss = chain(leaf(1.0), 100_000).sum(), chain(leaf(1.0), 500).sum()
    long = asyncio.create_task(long_loss.backward_async())
    await asyncio.sleep(0)
    await short_loss.backward_async()
    assert not long.done()
    await long
