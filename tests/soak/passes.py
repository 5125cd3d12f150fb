"""Many passes at once on shared leaves and several devices, with random cancels, pauses and errors."""

import asyncio
import gc
import random
import sys
import threading
from collections import Counter

import numpy as np

import aiograd as ag
from tests.helpers import HAS_GIL, turns

AT_ONCE = 300
SIZES = (4, 4, 4, 64, 64, 160_000)
DEVICES = ("cpu", "cpu:1", "cpu:2")


class Planted(Exception):
    pass


class Step(ag.autograd.Function):
    @staticmethod
    def forward(ctx, x, fails, delay):
        ctx.fails, ctx.delay = fails, delay
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if ctx.fails:
            raise Planted
        return grad * 1, None, None


class AsyncStep(Step):
    @staticmethod
    async def backward(ctx, grad):
        await turns(ctx.delay)
        return Step.backward(ctx, grad)


async def one_pass(rng, leaves, expected):
    """Small integer weights keep every sum exact."""
    weights = {at: rng.randint(1, 4) for at in rng.sample(range(len(leaves) - (rng.random() < 0.9)), 2)}
    loss = 0
    for at, weight in weights.items():
        part = leaves[at].sum().to(rng.choice(DEVICES)) * weight
        for _ in range(rng.randrange(3)):
            part = rng.choice([Step, AsyncStep]).apply(part * 1, rng.random() < 0.04, rng.randrange(4))
        loss = loss + part.to("cpu")
    direct, priority = rng.random() < 0.5, rng.randrange(3)
    task = asyncio.create_task(loss.backward_async(priority=priority)) if direct else loss.start_backward()
    await turns(rng.randrange(2 ** rng.randrange(9)))
    if not direct and rng.random() < 0.3:
        task.pause()
        await turns(rng.randrange(8))
        task.resume()
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        task.cancel()
        await turns(1)
    await asyncio.wait([task])
    if task.cancelled():
        return "cancelled"
    if task.exception() is not None:
        assert isinstance(task.exception(), Planted), task.exception()
        return "failed"
    for at, weight in weights.items():
        expected[at] += weight
    return "finished"


async def soak(passes, seed=0):
    leaves = [ag.zeros(size, dtype=ag.float64, requires_grad=True) for size in SIZES]
    expected, outcomes, blocks = Counter(), Counter(), []
    threads, tasks = set(threading.enumerate()), len(asyncio.all_tasks())

    async def client(numbers):
        for number in numbers:
            outcome = await one_pass(random.Random(seed * 10**9 + number), leaves, expected)
            outcomes[outcome] += 1

    for quarter in range(4):
        async with ag.Engine() as engine:
            numbers = iter(range(quarter * passes // 4, (quarter + 1) * passes // 4))
            await asyncio.gather(*(client(numbers) for _ in range(AT_ONCE)))
        assert engine.statistics().running == 0
        for thread in set(threading.enumerate()) - threads:
            thread.join(20)
        await turns(3)
        gc.collect()
        # Without the GIL, the allocator's count includes the pages that ended threads left behind.
        blocks.append(sys.getallocatedblocks() if HAS_GIL else len(gc.get_objects()))

    for at, x in enumerate(leaves):
        np.testing.assert_array_equal(0 if x.grad is None else x.grad.numpy(), expected[at])
    assert set(outcomes) == {"finished", "failed", "cancelled"}, outcomes
    assert set(threading.enumerate()) <= threads and len(asyncio.all_tasks()) == tasks
    assert blocks[-1] - blocks[1] < 1_000, blocks  # a leak of two objects a pass shows even in the short run
    return dict(outcomes), blocks
