"""Score-function gradients, against exact expectations; and rewards that have to be waited for."""

import asyncio
import runpy
from pathlib import Path

import numpy as np
import pytest

import aiograd as ag
from aiograd import stochastic
from tests.helpers import Gate, awaiting, leaf


@pytest.fixture(autouse=True)
def seeded():
    ag.manual_seed(0)


def weights_of(sample, probabilities):
    """Weights under which the drawn outcomes have exactly their true probabilities."""
    drawn = sample.detach().long().numpy()
    return np.array(probabilities)[drawn] / np.bincount(drawn)[drawn], drawn


def test_bernoulli_gives_the_gradient_of_the_expected_reward():
    p, rewards = leaf(0.3), np.array([2.0, 7.0])
    sample = stochastic.bernoulli(p.expand(50))
    weights, drawn = weights_of(sample, [0.7, 0.3])
    sample.reinforce(weights * rewards[drawn])
    sample.backward()
    assert p.grad.item() == pytest.approx(-(7 - 2))


def test_categorical_gives_the_gradient_of_the_expected_reward():
    scores, rewards = leaf(1, 2, 5), ag.tensor([3.0, -1.0, 4.0], dtype=ag.float64)
    (expected,) = ag.autograd.grad(-(scores / scores.sum() * rewards).sum(), scores)
    sample = stochastic.categorical(scores.expand(200, 3))
    weights, drawn = weights_of(sample, [1 / 8, 2 / 8, 5 / 8])
    sample.reinforce(weights * rewards.numpy()[drawn])
    sample.backward()
    assert sample.dtype == ag.int64 and scores.grad.tolist() == pytest.approx(expected.tolist())


def test_normal_approaches_the_gradient_of_the_expected_reward():
    mean, std, count = leaf(1.5), leaf(0.5), 400_000
    sample = stochastic.normal(mean.expand(count), std)
    sample.reinforce((sample.detach() ** 2 - 2.5) / count)  # E[x * x] = mean ** 2 + std ** 2
    sample.backward()
    assert [mean.grad.item(), std.grad.item()] == pytest.approx([-3, -1], abs=0.05)


def test_draws_follow_their_probabilities():
    assert stochastic.bernoulli(ag.tensor([0.0, 0.25, 1.0]).expand(20_000, 3)).mean(0).tolist() == pytest.approx(
        [0, 0.25, 1], abs=0.01
    )
    drawn = stochastic.categorical(ag.tensor([0.0, 1.0, 3.0, 0.0]).expand(20_000, 4)).numpy()
    assert np.bincount(drawn, minlength=4) / 20_000 == pytest.approx([0, 0.25, 0.75, 0], abs=0.01)


def test_the_score_is_differentiable():
    mean = leaf(1)
    sample = stochastic.normal(mean, 2.0)
    sample.reinforce(3)
    (first,) = ag.autograd.grad(sample, mean, create_graph=True)
    assert first.item() == pytest.approx(-3 * (sample.item() - 1) / 4)
    assert ag.autograd.grad(first, mean)[0].item() == pytest.approx(3 / 4)


def test_certain_outcomes_and_scalars():
    p, scores = leaf(0, 1), leaf(0, 2)
    samples = [stochastic.bernoulli(p), stochastic.categorical(scores), stochastic.bernoulli(p[1])]
    for sample in samples:
        sample.reinforce(1)
    ag.autograd.backward(samples)
    assert (p.grad.tolist(), scores.grad.tolist()) == ([1, -2], [0.5, 0])


async def test_a_sample_starts_without_waiting_for_its_gradient():
    mean, gate, arrived = leaf(1), Gate(), asyncio.Event()

    async def note():
        arrived.set()

    sample = stochastic.normal(awaiting(note, mean))
    sample.reinforce(2)
    w = leaf(1)
    task = (awaiting(gate, sample * w) * 100).start_backward()
    await gate.wait_reached()
    await arrived.wait()
    gate.release.set()
    await task
    assert (mean.grad.item(), w.grad.item()) == pytest.approx((-2 * (sample.item() - 1), 100 * sample.item()))


def test_one_sample_leads_to_an_earlier_one():
    mean = leaf(1)
    first = stochastic.normal(mean)
    second = stochastic.normal(first + mean)
    first.reinforce(2)
    second.reinforce(3)
    second.backward()
    assert mean.grad.item() == pytest.approx(-2 * (first.item() - 1) - 3 * (second.item() - first.item() - 1))


async def test_a_reward_is_awaited_once_and_survives_a_cancel():
    p, gate, calls = leaf(1), Gate(), []

    async def click():
        calls.append(ag.is_grad_enabled())
        await gate()
        return ag.ones(1) * 5

    sample = stochastic.bernoulli(p)
    sample.reinforce(click())
    task = sample.start_backward()
    await gate.wait_reached()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert p.grad is None and not gate.left
    retries = [sample.start_backward(retain_graph=True) for _ in range(2)]
    gate.release.set()
    await asyncio.gather(*retries)
    sample.backward()  # nothing is left to await
    assert (p.grad.item(), calls) == (-15, [True])


async def test_a_future_of_another_loop_is_a_reward():
    p, click, reached = leaf(1), asyncio.Future(), asyncio.Event()
    sample, loop = stochastic.bernoulli(p), asyncio.get_running_loop()
    sample.reinforce(click)
    sample.grad_fn.register_prehook(lambda grads: loop.call_soon_threadsafe(reached.set) and None)
    with pytest.raises(RuntimeError, match="backward_async"):
        sample.backward()
    blocking = asyncio.create_task(asyncio.to_thread(sample.backward))
    await reached.wait()
    click.set_result(2)
    await blocking
    assert p.grad.item() == -2


@pytest.mark.parametrize(
    ("settle", "error"),
    [
        (lambda click: click.set_exception(KeyError()), KeyError),
        (lambda click: click.set_result("high"), TypeError),
        (lambda click: click.cancel(), RuntimeError),
    ],
)
async def test_a_reward_that_fails_fails_the_pass(settle, error):
    p, click = leaf(1), asyncio.Future()
    sample = stochastic.bernoulli(p)
    sample.reinforce(click)
    task = sample.start_backward()
    settle(click)
    with pytest.raises(error):
        await task
    assert p.grad is None


def test_misuse():
    p = leaf(0.5, 0.5) * 1
    sample = stochastic.bernoulli(p)
    with pytest.raises(RuntimeError, match="no reward"):
        sample.backward(retain_graph=True)
    with pytest.raises(ValueError, match="shape"):
        sample.reinforce(ag.ones(3))
    sample.reinforce(1)
    with pytest.raises(RuntimeError, match="already has a reward"):
        sample.reinforce(1)
    p.mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        sample.backward()
    with pytest.raises(RuntimeError, match="no history"):
        stochastic.bernoulli(p.detach()).reinforce(1)
    for draw, word in ((stochastic.bernoulli, "from 0 to 1"), (stochastic.categorical, "non-negative")):
        with pytest.raises(RuntimeError, match=word):
            draw(-p)
    with pytest.raises(RuntimeError, match="positive"):
        stochastic.normal(p, 0)


@pytest.mark.one_loop
async def test_the_bandit_example_learns_the_best_arm():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bandit.py"))
    policy = await example["train"](rounds=25)
    assert np.argmax(policy) == np.argmax(example["CLICK_RATES"]) and max(policy) > 0.7
