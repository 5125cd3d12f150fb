"""A Learner that saves all the time, in a process that is killed in the middle of a save, again and again.

Each life brings all examples from the first, by key. So a checkpoint whose keys are not those of its weights shows
as an example that counts twice, or never.
"""

import asyncio
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from tests.helpers import PATIENCE
from tests.soak.learning import AT_ONCE, LIMITS, Callers
from tests.soak.tally import ROWS, SOUND, Tally

BALLAST = 4_000_000  # numbers that make a save long enough for steps to land in the middle of it


async def live(path, seed):
    model = Tally(BALLAST)
    async with model.learner(checkpoint=path, checkpoint_seconds=0.01, **LIMITS) as learner:
        callers, start = Callers(model, learner), max(learner.statistics().examples - 4 * AT_ONCE, 0)
        for number in range(start):
            await callers.learn(number, number)
        print("learning", flush=True)
        await callers.bring_all(range(start, ROWS), seed, may_go_unkeyed=False)


async def checked_examples(path):
    """How many a Learner finds in a copy of the checkpoint."""
    model = Tally(BALLAST)
    with tempfile.TemporaryDirectory() as folder:
        async with model.learner(checkpoint=shutil.copy(path, folder)) as learner:
            counts = learner.statistics()
    assert model.checked_counts(counts.steps, counts.examples).max() <= 1
    return counts.examples


async def kill_in_a_save(path, rng, outcomes):
    """Returns how many examples the checkpoint has afterwards."""

    def is_saving():
        return any(path.parent.glob("*.tmp"))

    command = sys.executable, "-m", "tests.soak.crashes", str(path), str(rng.randrange(1_000))
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        async with asyncio.timeout(3 * PATIENCE):
            assert await process.stdout.readline(), "the Learner did not start"
            assert not is_saving(), "the last crash's draft is still there"
            seen = set()
            while len(seen) < 4:
                await asyncio.sleep(rng.uniform(0, 0.2))
                assert process.returncode is None, "the Learner has ended"
                if path.exists():
                    seen.add(await checked_examples(path))
            while not is_saving():
                await asyncio.sleep(0.001)
            await asyncio.sleep(rng.choice([0, 0, 0.002, 0.01]))
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
    outcomes.update({"kills": 1, "saves cut short": is_saving(), "checkpoints checked": len(seen) + 1})
    examples = await checked_examples(path)
    assert examples >= max(seen)
    return examples


async def soak(kills, seed=0):
    rng, outcomes, saved = random.Random(seed), Counter(), [0]
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "tally"), Tally(BALLAST)
        for _ in range(kills):
            saved.append(await kill_in_a_save(path, rng, outcomes))
        assert saved == sorted(set(saved)) and outcomes["saves cut short"], (saved, outcomes)
        async with model.learner(checkpoint=path, max_waiting=ROWS) as learner:
            end = int(np.flatnonzero(model.counts.weight.detach().numpy())[-1]) + 1
            await asyncio.gather(*(learner.learn((number, np.float64(SOUND)), None, number) for number in range(end)))
    np.testing.assert_array_equal(model.checked_counts(learner.statistics().steps, end), np.arange(ROWS) < end)
    return {"examples": end, **outcomes}


if __name__ == "__main__":
    asyncio.run(live(sys.argv[1], int(sys.argv[2])))
