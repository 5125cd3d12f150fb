"""Priorities, pausing, watching, and the Engine's limits."""

import asyncio
import contextvars
import logging
import threading

import numpy as np
import pytest

import aiograd as ag
from aiograd._scheduler.instruments import Instrument
from tests.helpers import PATIENCE, Blocker, Gate, awaiting, calling, chain, grad_of, leaf, turns, until


async def test_higher_priority_finishes_first():
    finished, losses = [], {priority: chain(leaf(1.0), 3_000).sum() for priority in (0, -1, 5, 1)}

    async def run(priority):
        await losses[priority].backward_async(priority=priority)
        finished.append(priority)

    await asyncio.gather(*map(run, losses))
    assert finished == [5, 1, 0, -1]


@pytest.mark.parametrize("priority", [0, 1000])
async def test_a_stream_of_other_passes_starves_no_pass(priority):
    busy = chain(leaf(1.0), 1_500).sum()
    slow = chain(leaf(1.0), 1_500).sum().start_backward()

    async def stream():
        while not slow.done():
            await busy.backward_async(retain_graph=True, priority=priority)

    async with asyncio.timeout(PATIENCE):
        await asyncio.gather(*(stream() for _ in range(4)))
    assert slow.committed


async def test_a_paused_pass_runs_nothing_holds_no_thread_and_does_not_commit():
    x, blocker, later = leaf(1.0), Blocker(), []
    with ag.Engine(user_threads_per_device=1).use():
        task = calling(blocker, calling(lambda: later.append(1), x)).sum().start_backward()
        await blocker.wait_entered()
        task.pause()
        blocker.release.set()
        assert await ag.offload(lambda: "the thread is free") == "the thread is free"
    await turns(20)
    assert not later and not task.done() and "paused" in repr(task)
    task.resume()
    await task
    assert later == [1] and grad_of(x) == [1.0]


@pytest.mark.parametrize("size", [2, 200_000])
async def test_a_pause_at_any_turn_holds_the_commit_back_and_can_be_cancelled(size):
    for count in range(12):
        x = ag.ones(size, requires_grad=True)
        task = x.sum().start_backward()
        await turns(count)
        if not task.done():
            task.pause()
            await turns(20)
            assert x.grad is None and not task.done()
            task.cancel() if count % 2 else task.resume()
            await asyncio.wait([task], timeout=PATIENCE)
            assert task.done() and task.committed == (count % 2 == 0)


async def test_watch_reports_rising_progress_to_the_end():
    task = chain(leaf(1.0), 5_000).sum().start_backward()
    first, second = await asyncio.gather(*(collect(task.watch()) for _ in range(2)))
    assert len(first) > 3 and first == sorted(first) and first[-1] == second[-1] == (5_002, 5_002)
    assert await collect(task.watch()) == [(5_002, 5_002)]


async def collect(iterator):
    return [item async for item in iterator]


async def test_progress_and_repr_are_right_while_a_node_blocks():
    blocker, gate, x = Blocker(), Gate(), leaf(1.0)
    task = (calling(blocker, x) + awaiting(gate, x)).sum().start_backward()
    await blocker.wait_entered()
    await gate.wait_reached()
    assert repr(task) == "<GraphTask running 2/5 nodes waiting on AwaitingBackward, CallingBackward>"
    blocker.release.set()
    gate.release.set()
    await task
    assert repr(task) == "<GraphTask finished 5/5 nodes committed=True>"


async def test_passes_beyond_the_limits_wait_and_then_are_refused_at_once():
    x, gate, order = leaf(1.0), Gate(), []
    with ag.Engine(max_passes=1, max_waiting=3).use() as engine:
        running = awaiting(gate, x).sum().start_backward()
        waiting = [calling(lambda n=n: order.append(n), x).sum().start_backward(priority=n) for n in range(3)]
        loss = (x * x).sum()
        with pytest.raises(ag.Overloaded, match="max_waiting"):
            await loss.backward_async()
        await gate.wait_reached()
        assert (engine.statistics().running, engine.statistics().waiting) == (1, 3) and "queued" in repr(waiting[0])
        waiting[1].cancel()
        await asyncio.wait([waiting[1]])
        gate.release.set()
        await asyncio.gather(running, waiting[0], waiting[2])
        await loss.backward_async()
    counts = engine.statistics()
    assert order == [2, 0] and grad_of(x) == [5.0]
    assert (counts.running, counts.waiting, counts.finished, counts.failed, counts.cancelled) == (0, 0, 4, 0, 1)
    assert counts.devices["cpu"].busy_seconds > 0


async def test_nested_passes_are_exempt_from_admission():
    inner = leaf(1.0)

    @ag.enable_grad()
    async def nested():
        await inner.sum().backward_async()

    with ag.Engine(max_passes=1, max_waiting=0).use():
        await awaiting(nested, leaf(1.0)).sum().backward_async()
    assert grad_of(inner) == [1.0]


async def test_async_nodes_in_flight_are_capped():
    x, in_flight, peaks = leaf(1.0), [], []

    async def call():
        in_flight.append(1)
        await turns(30)
        peaks.append(len(in_flight))
        in_flight.pop()

    with ag.Engine(max_async_nodes=3).use():
        await sum(awaiting(call, x) for _ in range(10)).sum().backward_async()
    assert max(peaks) == 3 and grad_of(x) == [10.0]


async def test_a_deterministic_engine_gives_the_same_bits_in_any_completion_order():
    async def gradient(delays):
        x = leaf(1.0)
        parts = [awaiting(lambda n=n: turns(15 * n), x) * weight for n, weight in zip(delays, (1e16, 1.0, -1e16))]
        await sum(parts).sum().backward_async()
        return grad_of(x)[0]

    orders = [(0, 1, 2), (0, 2, 1), (2, 0, 1)]
    assert len({await gradient(order) for order in orders}) > 1
    with ag.Engine(deterministic=True).use():
        assert len({await gradient(order) for order in orders}) == 1


async def test_aclose_drains_or_cancels_and_then_refuses():
    for cancel in (False, True):
        gate, engine = Gate(), ag.Engine()
        with engine.use():
            task = awaiting(gate, leaf(1.0)).sum().start_backward()
            await gate.wait_reached()
            closing = asyncio.create_task(engine.aclose(cancel=cancel))
            await turns(1)
            with pytest.raises(RuntimeError, match="closed"):
                await leaf(1.0).sum().backward_async()
        if not cancel:
            await turns(20)
            assert not closing.done()
            gate.release.set()
        await closing
        assert task.done() and gate.left and task.committed != cancel


async def test_an_installed_engine_serves_other_contexts_until_closed():
    default, before = ag.current_engine(), set(threading.enumerate())
    async with ag.Engine() as engine:
        request = calling(lambda: None, leaf(1.0)).sum().backward_async()
        await asyncio.create_task(request, context=contextvars.Context())
        assert engine.statistics().finished == 1
    assert ag.current_engine() is default
    await until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(
    "setting",
    [
        {"threads_per_device": 0},
        {"max_passes": 0},
        {"max_waiting": 3},
        {"slice_seconds": np.nan},
        {"max_async_nodes": 1.5},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ag.Engine(**setting)


async def test_a_failing_instrument_is_logged_and_spoils_nothing(caplog):
    class Broken(Instrument):
        def node_finished(self, info, node):
            raise KeyError(node.name)

    x = leaf(1.0)
    with ag.Engine().use() as engine, caplog.at_level(logging.ERROR, "aiograd"):
        engine.add_instrument(Broken())
        await x.sum().backward_async()
    assert grad_of(x) == [1.0] and "SumBackward0" in caplog.text
