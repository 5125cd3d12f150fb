"""Many callers of one Learner, with cancels, retries, twins, poison and overload, beside predictions."""

import asyncio
import random
from collections import Counter

import numpy as np

import aiograd as ag
from tests.helpers import turns
from tests.soak.tally import NON_FINITE, ROWS, SOUND, Tally

AT_ONCE = 200
LIMITS = {"max_batch": 64, "max_waiting": 160}


class Callers:
    """`expected` is how often each example must have been applied."""

    def __init__(self, model, learner):
        self.model, self.learner = model, learner
        self.outcomes, self.expected = Counter(), np.zeros(ROWS, int)

    async def patiently(self, method, *args):
        while True:
            try:
                return await method(*args)
            except ag.Overloaded:
                self.outcomes["overloaded"] += 1
                await asyncio.sleep(0.02)

    def learn(self, number, key, feature=SOUND):
        return self.patiently(self.learner.learn, (number, np.float64(feature)), None, key)

    async def cancel_at_random(self, rng, number, key):
        """Returns whether the example had been applied at the moment of the cancel. If not, it never may be."""
        task = asyncio.create_task(self.learn(number, key))
        await asyncio.sleep(rng.random() ** 2 * 0.1)
        await turns(rng.randrange(4))
        was_applied = self.model.counts.weight[number].item() > 0.5
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or (task.result() is not None and was_applied)
        self.outcomes["cancelled too late" if was_applied else "cancelled"] += 1
        return was_applied

    async def poison(self, rng, number):
        bad = [*((number, each, ag.NonFiniteError) for each in NON_FINITE), (ROWS, SOUND, IndexError)]
        row, feature, error = rng.choice([*bad, ("text", SOUND, (TypeError, ValueError))])
        try:
            await self.learn(row, ("poison", number), feature)
        except error:
            self.outcomes["poison"] += 1
        else:
            raise AssertionError(f"{row, feature} was accepted")

    async def bring(self, rng, number, may_go_unkeyed):
        """Without `may_go_unkeyed`, the example has been learned afterwards, and may be brought again."""
        key = None if may_go_unkeyed and rng.random() < 0.3 else number
        if rng.random() < 0.004:
            await self.poison(rng, number)
        if rng.random() < 0.1:
            assert abs((await self.patiently(self.learner.predict, (0, SOUND))).item()) < 1e-4
            self.outcomes["predicted"] += 1
        if rng.random() < 0.05:
            self.expected[number] = await self.cancel_at_random(rng, number, key)
            if key is None:
                return
        if key is not None and rng.random() < 0.1:
            first, twin = await asyncio.gather(self.learn(number, key), self.learn(number, key))
            assert first == twin == await self.learn(number, key)
            self.outcomes["repeated"] += 1
        else:
            await self.learn(number, key)
        self.expected[number] = 1

    async def bring_all(self, numbers, seed, may_go_unkeyed):
        unsent = iter(numbers)

        async def caller():
            for number in unsent:
                await self.bring(random.Random(seed * 10**9 + number), number, may_go_unkeyed)

        await asyncio.gather(*(caller() for _ in range(AT_ONCE)))


async def soak(count, seed=0):
    model, tasks = Tally(), len(asyncio.all_tasks())
    async with model.learner(**LIMITS) as learner:
        callers = Callers(model, learner)
        await callers.bring_all(range(min(count, ROWS)), seed, may_go_unkeyed=True)
    counts, outcomes = learner.statistics(), callers.outcomes
    np.testing.assert_array_equal(model.checked_counts(counts.steps, counts.examples), callers.expected)
    assert (counts.rejected, counts.waiting, len(asyncio.all_tasks())) == (outcomes["poison"], 0, tasks)
    assert set(outcomes) >= {"cancelled", "poison", "predicted", "repeated", "overloaded"}, outcomes
    return {"examples": counts.examples, "steps": counts.steps, **outcomes}
