"""Far more large examples than a Learner can take. What it holds is set by `max_waiting`, and not by the flood."""

import asyncio
import tracemalloc
from collections import Counter

import numpy as np

import aiograd as ag
from aiograd import nn
from aiograd.serving import Learner

WIDTH, MAX_BATCH, BURST = 25_000, 4, 100
EXAMPLE_BYTES = 4 * WIDTH
# In examples: the batch, its stacked copies, the step's arrays, and a burst's tasks.
BESIDE_THE_WAITING = 50


async def soak(count, max_waiting):
    model, outcomes, tasks = nn.Linear(WIDTH, 1), Counter(), set()
    optimizer = ag.optim.SGD(model.parameters(), lr=0)

    async def offer(number):
        try:
            await learner.learn(np.ones(WIDTH, np.float32), None, key=number if number % 2 else None)
            outcomes["learned"] += 1
        except ag.Overloaded:
            outcomes["refused"] += 1

    async with Learner(model, optimizer, lambda output, _: output, MAX_BATCH, max_waiting=max_waiting) as learner:
        await offer(0)  # whatever the first step imports is not the flood's
        tracemalloc.start()
        try:
            for number in range(count):
                tasks.add(task := asyncio.create_task(offer(number)))
                task.add_done_callback(tasks.discard)
                if number % BURST == 0:
                    await asyncio.sleep(0)
                    assert learner.statistics().waiting <= max_waiting + MAX_BATCH
                    # Those who give up must leave nothing behind, as their places go to others.
                    outcomes["cancelled"] += sum(each.cancel() for each in [t for t in tasks if not t.done()][:10])
            await asyncio.gather(*tasks, return_exceptions=True)
            peak = tracemalloc.get_traced_memory()[1] / EXAMPLE_BYTES
        finally:
            tracemalloc.stop()
    assert outcomes["refused"] > count / 2 and outcomes["cancelled"] > max_waiting, outcomes
    assert max_waiting <= peak <= max_waiting + BESIDE_THE_WAITING, peak
    return {**outcomes, "peak memory, in examples": round(peak)}
