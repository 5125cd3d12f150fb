"""`Learner(capture=True)` learns what a plain one does."""

import asyncio
import math

import pytest

import aiograd as ag
from aiograd import nn
from aiograd.serving import Learner

pytestmark = pytest.mark.one_loop


def learner_of(capture, loss=None):
    ag.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Dropout(0.2), nn.Linear(20, 2))
    loss = loss or nn.CrossEntropyLoss(reduction="none")
    return Learner(model, ag.optim.Adagrad(model.parameters(), eps=0.1), loss, max_norm=5, capture=capture)


def example(number):
    return [math.sin(number), math.cos(number), number % 3], number % 2


async def test_it_learns_the_same_and_rejects_the_same():
    outcomes = []
    for learner in map(learner_of, (True, False)):
        async with learner:
            losses = []
            for size in [2, 5, 9] * 5:
                losses += await asyncio.gather(*(learner.learn(*example(size + each)) for each in range(size)))
                losses += (await learner.predict(example(size)[0])).tolist()
            bad = [([math.nan, 0.0, 0.0], 0), ([0.0, 0.0, 0.0], 7), ([1.0], 0)]
            calls = [learner.learn(*each) for each in [*map(example, range(5)), *bad]]
            errors = [type(each) for each in await asyncio.gather(*calls, return_exceptions=True)]
        outcomes.append((losses, errors, learner.capture_statistics()))
    (losses, errors, calls), (expected, expected_errors, nothing) = outcomes
    assert losses == pytest.approx(expected, abs=1e-3) and calls.replays >= 9 and nothing is None
    assert errors == expected_errors == [float] * 5 + [ag.NonFiniteError, IndexError, RuntimeError]


async def test_a_loss_that_is_awaited_still_works():
    async def loss(output, target):
        return nn.functional.cross_entropy(output, target, reduction="none")

    async with learner_of(True, loss) as learner:
        for _ in range(4):
            await asyncio.gather(*(learner.learn(*example(each)) for each in range(2)))
    assert learner.statistics().steps == 4 and not learner.capture_statistics().replays


def test_further_sizes_of_batch_need_no_further_kernels():
    jit = pytest.importorskip("aiograd._capture.native.jit")
    captured, counts = learner_of(True)._teacher.caller.captured, []
    for sizes in range(2, 26), (31, 64, 77, 100, 255):
        for size in sizes:
            captured._warm_up((size, ag.zeros(size, dtype=ag.int64), ag.randn(size, 3)), {})
        counts.append(len(jit._addresses))
    assert counts[1] - counts[0] <= 4 and captured.statistics().programs == 29


async def test_a_loss_may_anneal_by_the_count_of_steps():
    def loss(output, target):
        return output * 0 + learner.statistics().steps // 4

    model = nn.Linear(3, 1)
    learner = Learner(model, ag.optim.SGD(model.parameters()), loss, capture=True)
    async with learner:
        assert [await learner.learn([1.0, 2.0, 3.0], 0) for _ in range(6)] == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("capture", [False, True])
async def test_a_collate_may_pack_its_batch(capture):
    class Last(nn.GRU):
        def forward(self, sequences):
            return super().forward(sequences)[1][0]

    def collate(rows):
        return nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)

    model, rows = Last(2, 1), [ag.randn(length, 2) for length in (1, 3, 2)]
    expected = [model(row).item() for row in rows]
    learner = Learner(model, ag.optim.SGD(model.parameters()), lambda y, _: y, collate=collate, capture=capture)
    async with learner:
        assert await asyncio.gather(*(learner.learn(row, 0) for row in rows)) == pytest.approx(expected, abs=1e-6)
