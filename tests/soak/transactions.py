"""Many transactions at once on one model, with cancels, errors, poison, overload and retries, beside saves."""

import asyncio
import io
import random
from collections import Counter

import numpy as np

import aiograd as ag
from tests.helpers import turns
from tests.soak.passes import Planted
from tests.soak.tally import NON_FINITE, ROWS, SOUND, Tally, whole

AT_ONCE, MAX_STEPS, BATCH = 40, 36, 3


async def attempt(rng, model, numbers):
    fault = rng.choices([None, "poison", "error", "cancel"], [12, 2, 1, 5])[0]
    features = ag.tensor(
        [SOUND] * (BATCH - 1) + [rng.choice(NON_FINITE) if fault == "poison" else SOUND], dtype=ag.float64
    )

    async def step():
        async with ag.optim.transaction(*model.optimizers, schedules=[model.schedule], priority=rng.randrange(3)):
            assert whole(model.steps * 1) == model.norm.num_batches_tracked.clone().item()
            inputs = ag.tensor(numbers), features
            losses = await ag.offload(model, *inputs) if rng.random() < 0.5 else model(*inputs)
            await losses.mean().backward_async()
            if fault == "error":
                raise Planted

    task = asyncio.create_task(step())
    if fault == "cancel":
        await turns(rng.randrange(2 ** rng.randrange(11)))
        for _ in range(rng.randint(1, 2)):
            task.cancel()
            await turns(1)
    await asyncio.wait([task])
    if task.cancelled():
        assert fault == "cancel"
        return "cancelled"
    if isinstance(task.exception(), ag.Overloaded):
        await asyncio.sleep(0.05)
        return "overloaded"
    if fault in ("poison", "error"):
        assert isinstance(task.exception(), ag.NonFiniteError if fault == "poison" else Planted), task.exception()
        return fault
    task.result()
    return "applied"


async def check_a_save(model):
    file = io.BytesIO()
    await ag.save_async(model.state_dict(), file)
    file.seek(0)
    saved = ag.load(file)
    steps = saved["norm.num_batches_tracked"].item()
    assert whole(saved["steps"]) == steps
    assert whole(saved["counts.weight"]).sum() == whole(saved["examples"]) == steps * BATCH


async def soak(count, seed=0):
    model, outcomes, expected = Tally(), Counter(), np.zeros(ROWS, int)
    unsent = iter(range(count))

    async def client():
        for number in unsent:
            rng = random.Random(seed * 10**9 + number)
            numbers = rng.sample(range(count), BATCH)  # so that steps in flight share rows
            while (outcome := await attempt(rng, model, [each % ROWS for each in numbers])) != "applied":
                outcomes[outcome] += 1
            outcomes["applied"] += 1
            np.add.at(expected, np.array(numbers) % ROWS, 1)
            if number % 100 == 0:
                await check_a_save(model)
                outcomes["saves"] += 1

    async with ag.Engine(max_steps=MAX_STEPS) as engine:
        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    np.testing.assert_array_equal(model.checked_counts(count, count * BATCH), expected)
    assert engine.statistics().steps == 0 and all(each.grad is None for each in model.parameters())
    assert set(outcomes) == {"applied", "cancelled", "overloaded", "poison", "error", "saves"}, outcomes
    return dict(outcomes)
