"""The awaitable forms of `autograd.functional`, and batched gradients."""

import asyncio
import threading

import pytest

import aiograd as ag
from aiograd.autograd import functional
from tests.helpers import PATIENCE, awaiting, calling, leaf, until


def curved(x, y):
    return (x.sin() * y.flip(0)).cumsum(0)


@pytest.mark.parametrize("vectorize", [False, True])
async def test_they_give_what_the_blocking_forms_do(vectorize):
    inputs, v, threads = (leaf(1, 2, 3), leaf(4, 5, 6)), (leaf(1, 0, 2), leaf(3, 1, 1)), set()

    def scalar(x, y):
        threads.add(threading.current_thread())
        return curved(x, y).square().sum()

    async def awaited(x, y):
        return awaiting(lambda: asyncio.sleep(0), curved(x, y))

    found = [
        await functional.jacobian_async(awaited, inputs, vectorize=vectorize),
        await functional.hessian_async(scalar, inputs, vectorize=vectorize),
        await functional.vjp_async(awaited, inputs, v[0]),
        await functional.hvp_async(scalar, inputs, v),
    ]
    assert threading.current_thread() not in threads
    expected = [
        functional.jacobian(curved, inputs),
        functional.hessian(scalar, inputs),
        functional.vjp(curved, inputs, v[0]),
        functional.hvp(scalar, inputs, v),
    ]
    assert repr(found) == repr(expected)


async def test_rows_wait_together():
    everyone = asyncio.Barrier(16)
    async with asyncio.timeout(PATIENCE):
        jacobian = await functional.jacobian_async(lambda x: awaiting(everyone.wait, x * 2), ag.ones(16))
    assert ag.equal(jacobian, 2 * ag.eye(16))


async def test_no_more_nodes_wait_than_the_engine_allows():
    waiting, counts, everyone = [], [], asyncio.Barrier(4)

    async def wait():
        waiting.append(None)
        counts.append(len(waiting))
        await everyone.wait()
        waiting.pop()

    with ag.Engine(max_async_nodes=4).use():
        await functional.jacobian_async(lambda x: awaiting(wait, x) + awaiting(wait, x), ag.ones(6))
    assert max(counts) == 4 and len(counts) == 12


@pytest.mark.parametrize("fails", [False, True])
async def test_a_cancel_or_an_error_stops_every_row(fails):
    started, ended, failing = [], [], asyncio.Event()

    async def wait():
        started.append(None)
        try:
            await (failing if len(started) == 3 else asyncio.Event()).wait()
            raise KeyError("remote")
        finally:
            ended.append(None)

    task = asyncio.create_task(functional.jacobian_async(lambda x: awaiting(wait, x), ag.ones(5)))
    await until(lambda: len(started) == 5)
    failing.set() if fails else task.cancel()
    with pytest.raises(KeyError if fails else asyncio.CancelledError):
        await task
    assert len(ended) == 5


async def test_batched_gradients_take_one_pass_unless_the_graph_has_user_code():
    x, rows = leaf(1, 2), ag.ones(3, 2, dtype=ag.float64)
    for y, passes in (x * x, 1), (calling(tuple, x * x), 3):
        with (engine := ag.Engine()).use():
            (grads,) = await ag.autograd.grad_async(y, x, rows, is_grads_batched=True, create_graph=True)
        assert grads.tolist() == [[2, 4]] * 3 and engine.statistics().finished == passes
        assert ag.autograd.grad(grads.sum(), x)[0].tolist() == [6, 6]


def test_a_blocking_form_refuses_an_async_function():
    with pytest.raises(TypeError, match="jacobian_async"):
        functional.jacobian(lambda x: asyncio.sleep(0), ag.ones(1))


async def test_the_rows_of_several_outputs_overlap():
    all_rows = asyncio.Barrier(4)

    class Doubled(ag.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        async def backward(ctx, grad):
            await all_rows.wait()
            return grad * 2

    def parts(x):
        y = Doubled.apply(x)
        return y[0], x.sum(), y[1], y[2:], ag.ones(())

    async with asyncio.timeout(PATIENCE):
        found = await functional.jacobian_async(parts, ag.ones(4))
    rows = (2 * ag.eye(4)).tolist()
    assert [each.tolist() for each in found] == [rows[0], [1] * 4, rows[1], rows[2:], [0] * 4]
