import asyncio
import contextvars
import inspect
import threading

import numpy as np
import pytest

import aiograd as ag
from aiograd._kernels import blas, tiles
from tests.helpers import PATIENCE, Blocker, Gate, awaiting, calling, grad_of, leaf, turns, until


async def test_offload_runs_on_a_thread_with_the_callers_context_and_modes():
    request = contextvars.ContextVar("request")
    request.set(7)

    def look(x, *, scale):
        return threading.current_thread().name, request.get(), (x * scale).requires_grad

    with ag.no_grad():
        name, *seen = await ag.offload(look, leaf(1.0), scale=2, device="cpu:1")
    assert "cpu:1" in name and seen == [7, False]
    assert (await ag.offload(look, leaf(1.0), scale=2))[2] is True


async def test_offload_raises_the_functions_own_error_and_refuses_async_code():
    error = KeyError("mine")

    def fail():
        raise error

    with pytest.raises(KeyError) as caught:
        await ag.offload(fail)
    assert caught.value is error
    with pytest.raises(TypeError, match="sync code"):
        await ag.offload(asyncio.sleep, 0)


class Remote(ag.nn.Module):
    async def forward(self, x):
        await asyncio.sleep(0)
        return x * 2


async def test_offload_awaits_a_coroutine_that_the_call_returns_but_not_a_future():
    assert (await ag.offload(Remote(), leaf(3.0))).item() == 6.0
    future = asyncio.get_running_loop().create_future()
    assert await ag.offload(lambda: future) is future


async def test_a_cancelled_offload_closes_the_coroutine_that_the_call_returns():
    blocker, coroutine = Blocker(), Remote()(leaf(3.0))
    task = asyncio.create_task(ag.offload(lambda: blocker() or coroutine))
    await blocker.wait_entered()
    task.cancel()
    blocker.release.set()
    await asyncio.wait([task], timeout=PATIENCE)
    assert task.cancelled() and inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED


@pytest.mark.parametrize("model", [ag.nn.Identity(), Remote()])
async def test_offload_of_a_result_shows_the_right_call(model):
    with pytest.raises(TypeError, match=r"write offload\(model, x\)"):
        await ag.offload(model(leaf(3.0)))


STEPS = {
    "op": lambda x: x * 2.0,
    "unary op": ag.tanh,
    "view": lambda x: x[0],
    "write": lambda x: x.detach().zero_(),
    "check": lambda x: ag.check_cancelled(),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("inside_pass", [False, True])
async def test_a_cancel_stops_def_code_at_its_next_op_once_and_waits_for_it(step, inside_pass):
    x, blocker, events = leaf(1.0), Blocker(), []

    def work():
        try:
            blocker()
            STEPS[step](x)
            events.append("went on")
        except Exception:
            events.append("caught as an Exception")
        finally:
            events.append((x * 3.0).item())

    task = asyncio.create_task(calling(work, x).sum().backward_async() if inside_pass else ag.offload(work))
    await blocker.wait_entered()
    task.cancel()
    await turns(20)
    assert not task.done()
    blocker.release.set()
    await asyncio.wait([task], timeout=PATIENCE)
    assert task.cancelled() and events == [3.0]


async def test_an_offloaded_blocking_pass_borrows_the_loop_and_is_cancelled_whole():
    x, gate, loops = leaf(1.0), Gate(), []

    async def note_loop():
        loops.append(asyncio.get_running_loop())

    await ag.offload(lambda: awaiting(note_loop, x).sum().backward())
    assert loops == [asyncio.get_running_loop()]
    task = asyncio.create_task(ag.offload(lambda: (awaiting(gate, x) + x).sum().backward()))
    await gate.wait_reached()
    task.cancel()
    await asyncio.wait([task], timeout=PATIENCE)
    assert task.cancelled() and gate.left and grad_of(x) == [1.0]


async def test_nested_work_never_waits_for_the_thread_that_its_parent_holds():
    loop = asyncio.get_running_loop()

    def outer():
        return asyncio.run_coroutine_threadsafe(ag.offload(lambda: "inner"), loop).result(PATIENCE)

    with ag.Engine(user_threads_per_device=1).use():
        assert await ag.offload(outer) == "inner"


async def test_blocked_user_code_stalls_no_other_passes_kernels():
    blocker, w = Blocker(), ag.ones(500_000, requires_grad=True)
    with ag.Engine(threads_per_device=1, user_threads_per_device=1).use():
        blocked = calling(blocker, w * w).sum().start_backward()
        await blocker.wait_entered()
        await (w * w).sum().backward_async()
    assert not blocker.left
    blocker.release.set()
    await blocked


LARGE = {
    "product": lambda x: x @ x,
    "batched product": lambda x: x.view(8, 64, 512) @ x.view(8, 512, 64),
    "elementwise": lambda x: ag.tanh(x),
    "broadcast": lambda x: x * x[0],
}


@pytest.mark.parametrize("kernel", LARGE)
async def test_large_kernels_run_in_tiles_that_give_the_same_result_and_take_a_cancel(monkeypatch, kernel):
    x = ag.tensor(np.random.default_rng(0).standard_normal((512, 512)), requires_grad=True)
    expected = LARGE[kernel](x)
    (expected_grad,) = ag.autograd.grad((expected * expected).sum(), x)
    monkeypatch.setattr(blas, "TILE", 1 << 20)
    monkeypatch.setattr(tiles, "_UFUNC_BLOCK", 1 << 15)
    y = await ag.offload(LARGE[kernel], x)
    (grad,) = await ag.autograd.grad_async((y * y).sum(), x, retain_graph=True)
    assert np.allclose(y.detach().numpy(), expected.detach().numpy()) and np.allclose(
        grad.numpy(), expected_grad.numpy()
    )

    checks = []

    def cancel_at_second_tile():
        checks.append(1)
        if len(checks) == 2:
            task.cancel()
        ag.check_cancelled()

    for module in (blas, tiles):
        monkeypatch.setattr(module, "check_between_tiles", cancel_at_second_tile)
    task = y.start_backward(ag.ones_like(y))
    await until(task.done)
    assert task.cancelled() and len(checks) == 2 and x.grad is None


async def test_a_kernel_in_tiles_gives_way_to_other_passes(monkeypatch):
    in_tiles, small_is_done = threading.Event(), threading.Event()

    def endless_tile():
        in_tiles.set()
        while not small_is_done.is_set():
            ag.check_cancelled()

    large = ag.tanh(ag.ones(500_000, requires_grad=True))
    small = (ag.ones(200_000, requires_grad=True) + 1).sum()
    monkeypatch.setattr(tiles, "check_between_tiles", endless_tile)
    with ag.Engine(threads_per_device=1).use():
        task = large.start_backward(ag.ones_like(large))
        await until(in_tiles.is_set)
        await asyncio.wait_for(small.backward_async(), PATIENCE)
    small_is_done.set()
    await task


async def test_threads_started_for_nested_work_do_not_raise_the_limit():
    loop, barrier, blockers = asyncio.get_running_loop(), threading.Barrier(4), [Blocker() for _ in range(3)]

    async def nested():
        await asyncio.gather(*(ag.offload(barrier.wait, PATIENCE) for _ in range(4)))

    with ag.Engine(user_threads_per_device=1).use() as engine:
        await ag.offload(lambda: asyncio.run_coroutine_threadsafe(nested(), loop).result(PATIENCE))
        calls = asyncio.gather(*map(ag.offload, blockers))
    await blockers[0].wait_entered()
    await turns(20)
    assert engine.statistics().devices["cpu"].queue_depth == 2
    for blocker in blockers:
        blocker.release.set()
    await calls
