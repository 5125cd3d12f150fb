"""Errors and cancels: what arrives, what is still running by then, and what is left in memory."""

import asyncio
import dataclasses
import gc
import threading
import weakref

import anyio
import numpy as np
import pytest

import aiograd as ag
from tests.helpers import (
    PATIENCE,
    Blocker,
    Gate,
    awaiting,
    calling,
    chain,
    grad_of,
    leaf,
    needs_prompt_frees,
    turns,
    until,
)


async def test_later_errors_become_notes_on_the_first():
    x, gate = leaf(1.0), Gate()

    async def fail_while_unwinding():
        try:
            await gate()
        finally:
            raise ValueError("second")

    async def fail():
        await gate.wait_reached()
        raise KeyError("first")

    with pytest.raises(KeyError) as caught:
        await (awaiting(fail_while_unwinding, x) + awaiting(fail, x)).sum().backward_async()
    assert any("second" in note for note in caught.value.__notes__)


@pytest.mark.parametrize("start", [ag.Tensor.backward_async, ag.Tensor.start_backward])
async def test_a_cancel_while_a_failed_pass_unwinds_wins_with_the_error_as_context(start):
    x, blocker, error, failed = leaf(1.0), Blocker(), KeyError("first"), []

    async def fail():
        await blocker.wait_entered()
        failed.append(1)
        raise error

    async def request():
        try:
            await start((calling(blocker, x) + awaiting(fail, x)).sum())
        except asyncio.CancelledError as cancel:
            return cancel

    task = asyncio.create_task(request())
    await until(lambda: failed)
    task.cancel()
    await turns(5)
    blocker.release.set()
    context = (await task).__context__
    assert context is error


async def test_a_node_that_swallows_its_cancel_cannot_save_the_pass():
    x, gate = leaf(1.0), Gate()

    async def stubborn():
        try:
            await gate()
        except asyncio.CancelledError:
            pass

    task = awaiting(stubborn, x).sum().start_backward()
    await gate.wait_reached()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and x.grad is None


async def test_a_graph_task_can_be_cancelled_from_a_thread_and_keeps_the_first_message():
    gate = Gate()
    task = awaiting(gate, leaf(1.0)).sum().start_backward()
    await gate.wait_reached()
    thread = threading.Thread(target=task.cancel, args=["first"])
    thread.start()
    thread.join()
    task.cancel("second")
    with pytest.raises(asyncio.CancelledError, match="first"):
        await task
    assert gate.left and not task.cancel()


async def test_a_graph_task_cancelled_before_its_first_step_ends_cleanly():
    x = leaf(1.0)
    with ag.Engine().use() as engine:
        task = (x * x).sum().start_backward()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and x.grad is None
    assert (engine.statistics().running, engine.statistics().cancelled) == (0, 1)


async def test_graph_tasks_work_with_gather_wait_for_and_anyio_deadlines():
    x, gate = leaf(2.0), Gate()
    (first,), (second,) = await asyncio.gather(*(ag.autograd.start_grad((x**n).sum(), x) for n in (2, 3)))
    assert (first.item(), second.item()) == (4.0, 12.0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(awaiting(gate, x).sum().start_backward(), 0.01)
    with anyio.move_on_after(0.01) as scope:
        await awaiting(gate, x).sum().start_backward()
    assert scope.cancelled_caught and x.grad is None


async def test_a_retry_without_retain_graph_blames_the_cancelled_pass():
    gate = Gate()
    y = awaiting(gate, leaf(1.0))
    loss = (y * y).sum()
    task = loss.start_backward()
    await gate.wait_reached()
    task.cancel()
    await asyncio.wait([task])
    with pytest.raises(RuntimeError, match=r"cancelled pass freed.*retain_graph"):
        await loss.backward_async()


@needs_prompt_frees
async def test_a_cancel_frees_the_buffers_even_while_the_task_is_kept():
    x, gate, buffers = ag.ones(100, requires_grad=True), Gate(), []
    y = x * 1.0
    late = awaiting(gate, y)
    early = y * 2.0
    early.grad_fn.register_hook(lambda inputs, _: buffers.append(weakref.ref(inputs[0]._data)))
    task = (late + early).sum().start_backward()
    await gate.wait_reached()
    assert buffers[0]() is not None
    task.cancel()
    await asyncio.wait([task])
    assert buffers[0]() is None


@pytest.mark.parametrize("ending", ["finish", "fail", "cancel"])
async def test_a_pass_leaves_no_reference_cycle(ending):
    class Step(ag.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1.0)

        @staticmethod
        async def backward(ctx, grad):
            if ending == "cancel":
                caller.cancel()
                await asyncio.Event().wait()
            return grad / (ending == "finish" or None)

    async def request():
        x = ag.ones(200_000, requires_grad=True)
        x.register_hook(lambda grad: None)
        watched.append(weakref.ref(x))
        try:
            await ag.tanh(Step.apply(x * x))[1:].sum().backward_async()
        except (TypeError, asyncio.CancelledError):
            assert ending != "finish"

    watched = []
    gc.collect()
    gc.disable()
    try:
        caller = asyncio.create_task(request())
        await caller
        await until(lambda: watched[0]() is None)
    finally:
        gc.enable()


async def test_nested_passes_are_cancelled_with_their_parent():
    gate, blocked, inner, tasks = Gate(), Gate(), leaf(1.0), []

    @ag.enable_grad()
    async def start_and_leave():
        tasks.append(awaiting(gate, inner).sum().start_backward())

    @ag.enable_grad()
    def run_blocking():
        awaiting(blocked, inner).sum().backward()

    outer = awaiting(start_and_leave, calling(run_blocking, leaf(1.0))).sum().start_backward()
    await gate.wait_reached()
    await blocked.wait_reached()
    outer.cancel()
    await asyncio.wait([outer], timeout=PATIENCE)
    assert outer.cancelled() and tasks[0].cancelled() and gate.left and blocked.left and inner.grad is None


async def test_a_nested_pass_commits_by_itself():
    inner, outer = leaf(1.0), leaf(1.0)
    nested = ag.enable_grad()(lambda: (inner * 2.0).sum().backward())
    with pytest.raises(ZeroDivisionError):
        await calling(nested, calling(lambda: 1 / 0, outer)).sum().backward_async()
    assert grad_of(inner) == [2.0] and outer.grad is None


async def test_blocking_backward_on_a_running_loop_works_or_refuses_before_any_work():
    x, ran = leaf(1.0), []
    calling(lambda: ran.append(threading.current_thread()), x).sum().backward()
    assert ran == [threading.current_thread()]
    loss = calling(lambda: ran.append(1), awaiting(Gate(), x)).sum()
    with pytest.raises(RuntimeError, match="backward_async"):
        loss.backward()
    with pytest.raises(RuntimeError, match="backward_async"):
        calling(lambda: ag.autograd.queue_callback(Gate()), x).sum().backward()
    assert len(ran) == 1 and grad_of(x) == [1.0]


def test_async_nodes_overlap_in_a_blocking_pass_and_its_loop_goes_away():
    x, barrier, before = leaf(1.0), asyncio.Barrier(4), set(threading.enumerate())
    sum(awaiting(barrier.wait, x) for _ in range(4)).sum().backward()
    assert grad_of(x) == [4.0] and set(threading.enumerate()) <= before


async def test_def_code_runs_one_at_a_time_newest_first():
    x, order = leaf(1.0), []
    await sum(calling(lambda n=n: order.append(n), x) for n in range(20)).sum().backward_async()
    assert order == list(range(19, -1, -1))


async def test_what_a_def_returns_is_awaited():
    async def double(grad):
        return grad * 2

    x = leaf(1.0)
    x.register_hook(lambda grad: double(grad))
    await x.sum().backward_async()
    assert grad_of(x) == [2.0]


def test_trio_gets_a_clear_refusal():
    trio = pytest.importorskip("trio")
    with pytest.raises(RuntimeError, match=r"asyncio.*Trio"):
        trio.run(leaf(1.0).sum().backward_async)


BAD_CALLS = {
    "scalar": (RuntimeError, lambda x: (x * 2.0).backward_async()),
    "shape": (RuntimeError, lambda x: (x * 2.0).backward_async(ag.ones(3))),
    "does not require grad": (RuntimeError, lambda x: x.detach().sum().backward_async()),
    "must be a Tensor": (TypeError, lambda x: (x * 2.0).backward_async(np.ones(2))),
    "different devices, cpu and cpu:1": (RuntimeError, lambda x: x + x.to("cpu:1")),
    "unknown device 'tpu'": (RuntimeError, lambda x: x.to("tpu")),
    "unknown device 'cpu:-1'": (RuntimeError, lambda x: x.to("cpu:-1")),
    "priority": (TypeError, lambda x: x.sum().backward_async(priority="high")),
    "cannot be empty": (RuntimeError, lambda x: x.sum().backward_async(inputs=[])),
    "allow_unused": (RuntimeError, lambda x: ag.autograd.grad_async(x.sum(), [leaf(1.0)])),
}


@pytest.mark.parametrize("words", BAD_CALLS)
async def test_a_bad_call_says_why_and_changes_nothing(words):
    x, (kind, call) = leaf(1.0, 2.0), BAD_CALLS[words]
    with pytest.raises(kind, match=words):
        await call(x)
    assert x.grad is None


async def test_a_second_pass_over_a_freed_graph_changes_nothing():
    x = leaf(3.0)
    loss = (x * x).sum() + x.sum()
    await loss.backward_async()
    with pytest.raises(RuntimeError, match=r"second time.*retain_graph=True"):
        await loss.backward_async()
    assert grad_of(x) == [7.0]


@pytest.mark.one_loop
async def test_a_million_nodes_are_built_cancelled_run_and_freed_without_recursion():
    x = leaf(1.0)
    gc.disable()  # only to save time: collections of a graph this size would be most of the test
    try:
        loss = chain(x, 1_000_000).sum()
        task = loss.start_backward(retain_graph=True)
        async for progress in task.watch():
            if progress.done > 1_000:
                task.cancel()
        assert task.cancelled() and x.grad is None and task.progress.total == 1_000_002
        await loss.backward_async()
        watched = weakref.ref(x)
        assert grad_of(x) == [1.0]
        del loss, x
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("extra", ["hook", "removed hook", "accumulator pre-hook"])
async def test_raised_means_not_committed_also_for_a_leaf_with_hooks(extra):
    for count in range(15):
        x = leaf(1.0)
        loss = (x * 2.0).sum()

        async def hook(grad):
            pass

        if extra == "accumulator pre-hook":
            ag.autograd.graph.get_gradient_edge(x).node.register_prehook(hook)
        elif (handle := x.register_hook(hook)) and extra == "removed hook":
            handle.remove()
        task = asyncio.create_task(loss.backward_async())
        await turns(count)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == (x.grad is None)
    assert not task.cancelled()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 1


class Falsy(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", [Frozen, Falsy])
@pytest.mark.parametrize("is_async", [False, True])
async def test_unusual_exceptions_arrive_themselves(kind, is_async):
    x, error, caught = leaf(1.0), kind(), None

    def fail():
        raise error

    async def fail_async():
        fail()

    try:
        await (awaiting(fail_async, x) if is_async else calling(fail, x)).sum().backward_async()
    except kind as arrived:
        caught = arrived
    assert caught is error and x.grad is None and "during a backward pass" in error.__notes__[0]


@pytest.mark.parametrize("start", [ag.Tensor.backward_async, ag.Tensor.start_backward])
async def test_a_native_cancel_is_not_swallowed_by_an_expired_anyio_scope(start):
    blocker, scopes = Blocker(), []

    async def request():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await start(calling(blocker, leaf(1.0)).sum())

    task = asyncio.create_task(request())
    await blocker.wait_entered()
    scopes[0].cancel()
    await turns(10)
    task.cancel()
    await turns(10)
    blocker.release.set()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_cancel_waits_for_grandchildren_too():
    gate, outer_gate, cleaned = Gate(), Gate(), []

    async def slow_to_unwind():
        try:
            await gate()
        finally:
            await turns(200)
            cleaned.append(1)

    @ag.enable_grad()
    async def start_inner():
        awaiting(slow_to_unwind, leaf(1.0)).sum().start_backward()
        await outer_gate()

    task = asyncio.create_task(ag.offload(awaiting(start_inner, leaf(1.0)).sum().backward))
    await gate.wait_reached()
    task.cancel()
    await asyncio.wait([task])
    assert cleaned


def test_clean_up_code_can_use_the_engine_while_the_program_shuts_down():
    saved = []

    async def service():
        try:
            await chain(leaf(1.0), 20_000).sum().backward_async()
        finally:
            saved.append(await ag.offload(lambda: "saved"))

    async def main():
        tasks = [asyncio.create_task(service()) for _ in range(4)]
        await turns(3)
        return tasks

    asyncio.run(main())
    assert saved == ["saved"] * 4


async def test_pack_hooks_of_a_recorded_pass_run_off_the_loop():
    x, threads = leaf(1.0), set()
    loss = (x * x).sum()
    with ag.autograd.graph.saved_tensors_hooks(lambda t: threads.add(threading.current_thread()) or t, lambda t: t):
        await ag.autograd.grad_async(loss, x, create_graph=True)
    assert threads and threading.current_thread() not in threads
