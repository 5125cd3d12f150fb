"""Hundreds of passes that are called in one turn of the loop."""

import asyncio
import gc
import weakref

import anyio
import pytest

import aiograd as ag
from tests.helpers import Gate, awaiting, grad_of, leaf, turns

MANY = 200


@pytest.fixture
def engine():
    with ag.Engine().use() as engine:
        yield engine


async def crowd(x, count=MANY):
    """Tasks that have all made their call."""
    tasks = [asyncio.create_task((x * 1).sum().backward_async()) for _ in range(count)]
    await turns(1)
    return tasks


async def test_all_count_as_running_at_once(engine):
    x = leaf(1.0)
    tasks = await crowd(x)
    assert engine.statistics().running + engine.statistics().finished == MANY
    await asyncio.gather(*tasks)
    assert grad_of(x).tolist() == [MANY] and engine.statistics()[:5] == (0, 0, MANY, 0, 0)


async def test_each_gets_its_own_result_or_error(engine):
    x = leaf(1.0)
    losses = [(x * factor * x).sum() for factor in range(MANY)]
    losses[-1].backward()
    *results, error = await asyncio.gather(*(ag.autograd.grad_async(y, x) for y in losses), return_exceptions=True)
    assert [grad.item() for (grad,) in results] == [2 * factor for factor in range(MANY - 1)]
    assert isinstance(error, RuntimeError) and "freed" in str(error)


@pytest.mark.parametrize("after_turns", range(6))
async def test_cancelling_some_holds_up_no_other(engine, after_turns):
    x = leaf(1.0)
    tasks = await crowd(x)
    await turns(after_turns)
    for task in tasks[16:-10]:
        task.cancel()
    await asyncio.wait(tasks)
    cancelled = sum(task.cancelled() for task in tasks)
    assert cancelled > MANY / 2 and grad_of(x).tolist() == [MANY - cancelled]
    assert engine.statistics()[:5] == (0, 0, MANY - cancelled, 0, cancelled)


async def test_a_pass_cancelled_in_line_lets_go_of_its_graph(engine):
    tasks, x = await crowd(leaf(1.0)), leaf(1.0)
    losses = [(x * 2).sum()]
    node = weakref.ref(losses[0].grad_fn)
    with anyio.CancelScope() as scope:
        scope.cancel()
        try:
            await losses.pop().backward_async()
        except asyncio.CancelledError:
            gc.collect()
            assert node() is None
            raise
    assert scope.cancelled_caught and x.grad is None
    await asyncio.gather(*tasks)


async def test_closing_the_engine_waits_for_those_in_line(engine):
    x = leaf(1.0)
    tasks = await crowd(x)
    await engine.aclose()
    assert grad_of(x).tolist() == [MANY]
    await asyncio.gather(*tasks)


@pytest.mark.parametrize("after_turns", range(4))
async def test_closing_the_engine_can_cancel_those_in_line(engine, after_turns):
    gate, x = Gate(), leaf(1.0)
    tasks = [asyncio.create_task(awaiting(gate, x).sum().backward_async()) for _ in range(MANY)]
    await turns(1 + after_turns)
    await engine.aclose(cancel=True)
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks) and x.grad is None
    assert engine.statistics()[:5] == (0, 0, 0, 0, MANY)


async def test_limits_admit_and_refuse_in_the_order_of_the_calls():
    gate, x = Gate(), leaf(1.0)
    with ag.Engine(max_passes=60, max_waiting=100).use() as engine:
        tasks = [asyncio.create_task(awaiting(gate, x).sum().backward_async()) for _ in range(MANY)]
    await turns(1)
    assert all(isinstance(task.exception(), ag.Overloaded) for task in tasks[160:])
    for _ in range(30):
        assert engine.statistics()[:2] == (60, 100)
        await turns(1)
    gate.release.set()
    await asyncio.gather(*tasks[:160])
    assert grad_of(x).tolist() == [160] and engine.statistics()[:5] == (0, 0, 160, 0, 0)


async def test_a_priority_overtakes_the_crowd(engine):
    tasks = await crowd(leaf(1.0), 5 * MANY)
    await leaf(1.0).sum().backward_async(priority=1)
    assert sum(task.done() for task in tasks) < MANY
    await asyncio.gather(*tasks)


@pytest.mark.parametrize("priority", ["low", float("nan"), None])
async def test_a_bad_priority_is_refused_in_a_crowd_too(engine, priority):
    tasks = await crowd(leaf(1.0))
    with pytest.raises(TypeError, match="priority must be a number"):
        await leaf(1.0).sum().backward_async(priority=priority)
    await asyncio.gather(*tasks)


async def test_a_write_to_the_gradient_of_a_pass_in_line_is_noticed(engine):
    x, gradient = leaf(1.0), ag.ones(1, dtype=ag.float64)
    tasks = [asyncio.create_task((x * 2).backward_async(gradient)) for _ in range(MANY)]
    await turns(1)
    gradient.add_(1)
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert "modified" in str(outcomes[-1])


def test_a_loop_that_is_closed_under_a_crowd_leaves_nothing_running(engine):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # it would report the tasks as destroyed while pending
    tasks = loop.run_until_complete(crowd(leaf(1.0)))
    loop.close()
    assert not tasks[-1].done() and engine.statistics().running == 0
