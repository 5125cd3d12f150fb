"""Batches, bad examples, cancels, keys and limits."""

import asyncio
import gc
import math
import random
import uuid
import weakref

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.serving import Learner, _learner
from tests.helpers import Gate, needs_prompt_frees, turns
from tests.serving.models import counter, counts_of, learner_of, line, squared_error


def held_in_backward(model):
    gate = Gate()

    async def hook(grad):
        await gate()

    model.weight.register_hook(hook)
    return gate


def failures(outcomes):
    return {number: type(each) for number, each in enumerate(outcomes) if isinstance(each, BaseException)}


async def test_examples_that_arrive_together_make_one_step_on_their_mean():
    async with learner_of(line()) as learner:
        assert await asyncio.gather(*(learner.learn([1.0], float(y)) for y in range(4))) == [0, 1, 4, 9]
        assert (await learner.predict([2.0])).tolist() == [3]
        assert learner.statistics() == (1, 4, 0, 0, 3.5)


async def test_what_arrives_during_a_step_makes_the_next_up_to_max_batch():
    gate, sizes = held_in_backward(model := line()), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    async with learner_of(model, max_batch=3) as learner:
        calls = [asyncio.create_task(learner.learn([1.0], 1.0))]
        await gate.wait_reached()
        calls += [asyncio.create_task(learner.learn([1.0], 1.0)) for _ in range(5)]
        await turns(2)
        assert learner.statistics().waiting == 5
        gate.release.set()
        await asyncio.gather(*calls)
    assert sizes == [1, 3, 2]


async def test_a_step_waits_for_min_batch():
    async with learner_of(line(), min_batch=2) as learner:
        first = asyncio.create_task(learner.learn([1.0], 2.0))
        await learner.predict([1.0])
        assert not first.done() and learner.statistics().waiting == 1
        assert [await learner.learn([1.0], 4.0), await first] == [16, 4]


@pytest.mark.parametrize(
    "inputs, target, error",
    [
        ([math.nan], 3.0, ag.NonFiniteError),
        ([1.0], math.inf, ag.NonFiniteError),
        ([1.0, 2.0], 3.0, RuntimeError),
        (np.ones(1), 3.0, RuntimeError),
        ([1.0], [3.0, 3.0], RuntimeError),
        ("text", 3.0, TypeError),
        (None, 3.0, TypeError),
        ({"other": [1.0]}, 3.0, TypeError),
    ],
)
@pytest.mark.one_loop
async def test_a_bad_example_fails_alone_and_the_rest_make_one_step(inputs, target, error):
    async with learner_of(model := line()) as learner:
        calls = [learner.learn(inputs, target) if n in (0, 6) else learner.learn([1.0], 3.0) for n in range(11)]
        assert failures(await asyncio.gather(*calls, return_exceptions=True)) == {0: error, 6: error}
        assert learner.statistics()[:3] == (1, 9, 2)
    assert model.weight.item() == pytest.approx(3)


async def test_a_gradient_that_is_not_finite_is_refused_by_the_parameters_name():
    model = nn.Sequential(line())
    optimizer = optim.SGD(model.parameters(), lr=1)
    async with Learner(model, optimizer, lambda output, target: (output.squeeze(1) + target).sqrt()) as learner:
        bad, good = await asyncio.gather(learner.learn([1.0], 0.0), learner.learn([1.0], 1.0), return_exceptions=True)
    assert isinstance(bad, ag.NonFiniteError) and "'0.weight'" in str(bad)
    assert good == 1 and model[0].weight.item() == -0.5


async def test_an_index_out_of_range_fails_alone():
    async with counter(3) as learner:
        outcomes = await asyncio.gather(*(learner.learn(n, 1.0) for n in (0, 3, 2, -1, 2)), return_exceptions=True)
    assert failures(outcomes) == {1: IndexError, 3: IndexError} and counts_of(learner) == [1, 0, 2]


async def test_the_search_for_a_bad_example_leaves_no_trace_in_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=None), line())
    async with learner_of(model, min_batch=2) as learner:
        calls = [learner.learn([x], 0.0) for x in (1.0, math.nan, 2.0, 6.0, 3.0)]
        assert failures(await asyncio.gather(*calls, return_exceptions=True)) == {1: ag.NonFiniteError}
    assert model[0].running_mean.item() == 3 and model[0].num_batches_tracked.item() == 1


async def test_examples_that_only_cannot_be_stacked_are_learned_apart():
    class Total(nn.Linear):
        def forward(self, x):
            return super().forward(x.sum(1, keepdim=True))

    async with learner_of(Total(1, 1), rate=0) as learner:
        await asyncio.gather(*(learner.learn([1.0] * length, 0.0) for length in (1, 2, 1, 3)))
        assert learner.statistics()[1:3] == (4, 0)


async def test_tuples_are_arguments_dicts_are_keywords_and_outputs_keep_their_structure():
    class Pair(nn.Linear):
        def forward(self, x, scale):
            return {"value": super().forward(x) * scale[:, None], "scale": scale}

    model = Pair(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = optim.SGD(model.parameters(), lr=0)
    async with Learner(model, optimizer, lambda output, y: squared_error(output["value"], y)) as learner:
        calls = learner.learn(([2.0], 3.0), 0.0), learner.learn({"scale": 1.0, "x": [2.0]}, 0.0)
        assert await asyncio.gather(*calls) == [36, 4]
        row = await learner.predict(([2.0], 3.0))
    assert {name: each.tolist() for name, each in row.items()} == {"value": [6], "scale": 3}
    assert not row["value"].requires_grad


async def test_collate_makes_the_batch_for_learning_and_predicting():
    async with learner_of(
        line(1.0), rate=0, collate=lambda texts: ag.tensor([[len(t) * 1.0] for t in texts])
    ) as learner:
        assert await asyncio.gather(learner.learn("a", 0.0), learner.learn("abc", 0.0)) == [1, 9]
        assert (await learner.predict("ab")).item() == 2


async def test_an_async_model_is_awaited():
    class Later(nn.Module):
        async def forward(self, x):
            await asyncio.sleep(0)
            return x

    async with learner_of(nn.Sequential(Later(), line())) as learner:
        assert await learner.learn([1.0], 2.0) == 4
        assert (await learner.predict([1.0])).item() == 2


async def test_a_loss_that_is_not_one_for_each_row_says_so():
    model = line()
    async with Learner(model, optim.SGD(model.parameters(), lr=1), lambda out, y: out.mean()) as learner:
        with pytest.raises(RuntimeError, match="reduction='none'"):
            await learner.learn([1.0], 1.0)
    assert model.weight.item() == 0


async def test_max_norm_and_schedules_apply_to_each_step():
    optimizer = optim.SGD((model := line()).parameters(), lr=1)
    schedules = [optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
    async with Learner(model, optimizer, squared_error, max_norm=1, schedules=schedules) as learner:
        for _ in range(3):
            await learner.learn([1.0], 100.0)
    assert model.weight.item() == pytest.approx(1.75)


async def test_the_callers_modes_do_not_reach_the_step():
    with ag.no_grad(), ag.eval_mode():
        async with learner_of(model := line()) as learner:
            await learner.learn([1.0], 2.0)
    assert model.weight.item() == 2


async def test_predictions_do_not_wait_for_a_step_and_use_eval_mode():
    gate = held_in_backward(last := line(1.0))
    async with learner_of(nn.Sequential(nn.Dropout(0.5), last)) as learner:
        learning = asyncio.create_task(learner.learn([1.0], 0.0))
        await gate.wait_reached()
        outcomes = await asyncio.gather(*map(learner.predict, [[1.0], "text", [2.0]] * 5), return_exceptions=True)
        gate.release.set()
        assert await learning in (0, 4)
    assert [each.item() for each in outcomes[::3] + outcomes[2::3]] == [1] * 5 + [2] * 5
    assert set(failures(outcomes)) == set(range(1, 15, 3))


async def test_an_example_whose_caller_leaves_in_mid_step_teaches_nothing():
    gate = held_in_backward(model := line())
    async with learner_of(model) as learner:
        calls = [asyncio.create_task(learner.learn([1.0], y)) for y in (1000.0, 3.0, 3.0)]
        await gate.wait_reached()
        calls[0].cancel()
        gate.release.set()
        await asyncio.wait(calls)
        assert learner.statistics()[:3] == (1, 2, 0)
    assert calls[1].result() == 9 and model.weight.item() == pytest.approx(3)


async def test_a_step_ends_under_a_stream_of_cancels():
    async with learner_of(model := line()) as learner:
        calls = [asyncio.create_task(learner.learn([1.0], 3.0)) for _ in range(5)]
        leaving = calls[1:]

        async def replace_one(grad):
            leaving.append(asyncio.create_task(learner.learn([1.0], 1000.0)))
            leaving.pop(0).cancel()

        hook = model.weight.register_hook(replace_one)
        assert await calls[0] == 9 and model.weight.item() == 3
        hook.remove()
        for call in leaving:
            call.cancel()


@pytest.mark.parametrize("seed", range(2))
async def test_with_cancels_at_any_turn_and_retries_each_example_counts_once(seed):
    chance = random.Random(seed)

    async def insist(number):
        for _ in range(3):
            call = asyncio.create_task(learner.learn(number, 1.0, key=number))
            await turns(chance.randrange(40))
            call.cancel()
        await learner.learn(number, 1.0, key=number)

    async with counter(30, max_batch=4) as learner:
        await asyncio.gather(*map(insist, range(30)))
        assert learner.statistics().examples == 30
    assert counts_of(learner) == [1] * 30


@pytest.mark.parametrize("key", ["a", 0, uuid.UUID(int=7), b"\xff", ("user", np.int64(3))], ids=repr)
@pytest.mark.one_loop
async def test_a_repeated_key_counts_once_and_gets_the_first_answer(key):
    async with learner_of(model := line(), rate=0.25) as learner:
        losses = await asyncio.gather(*(learner.learn([1.0], 2.0, key=key) for _ in range(2)))
        assert [*losses, await learner.learn([1.0], 9.0, key=key)] == [4, 4, 4]
    assert model.weight.item() == 1


async def test_a_repeat_keeps_an_example_whose_first_caller_has_left():
    gate = held_in_backward(model := line())
    async with learner_of(model) as learner:
        first, second = (asyncio.create_task(learner.learn([1.0], 2.0, key="a")) for _ in range(2))
        await gate.wait_reached()
        first.cancel()
        gate.release.set()
        assert await second == 4 and learner.statistics().examples == 1


async def test_a_rejected_key_may_be_used_again_and_old_keys_are_forgotten(monkeypatch):
    monkeypatch.setattr(_learner, "MOST_KEYS", 2)
    async with counter(3) as learner:
        with pytest.raises(IndexError):
            await learner.learn(9, 1.0, key=0)
        for number in (0, 1, 2, 1, 0):
            await learner.learn(number, 1.0, key=number)
    assert counts_of(learner) == [2, 1, 1]


async def test_a_full_learner_refuses_at_once_and_those_who_leave_free_their_places():
    gate = held_in_backward(model := line())
    async with learner_of(model, max_waiting=2) as learner:
        running = asyncio.create_task(learner.learn([1.0], 1.0))
        await gate.wait_reached()
        waiting = [asyncio.create_task(learner.learn([1.0], 1.0, key="a")) for _ in range(2)]
        await turns(1)
        with pytest.raises(ag.Overloaded, match="max_waiting"):
            await learner.learn([1.0], 1.0)
        for call in waiting:
            call.cancel()
        await asyncio.wait(waiting)
        assert learner.statistics().waiting == 0
        gate.release.set()
        await asyncio.gather(running, learner.learn([1.0], 1.0), learner.learn([1.0], 1.0))


@needs_prompt_frees
async def test_no_example_is_kept_after_its_answer():
    gc.disable()
    try:
        async with learner_of(line()) as learner:
            example = np.ones(1, "f4")
            kept = weakref.ref(example)
            await learner.learn(example, 1.0, key="a")
            await learner.predict(example)
            del example
            await turns(3)
            assert kept() is None
    finally:
        gc.enable()


async def test_leaving_finishes_what_waits():
    async with counter(3, min_batch=5) as learner:
        calls = [asyncio.create_task(learner.learn(number, 1.0)) for number in range(3)]
        await turns(1)
    await asyncio.gather(*calls)
    assert counts_of(learner) == [1, 1, 1]
    with pytest.raises(RuntimeError, match="async with"):
        await learner.learn(0, 1.0)


async def test_leaving_with_an_error_cancels_what_runs_and_what_waits():
    gate = held_in_backward(model := line())
    with pytest.raises(KeyError):
        async with learner_of(model, max_batch=1) as learner:
            calls = [asyncio.create_task(learner.learn([1.0], 1.0)) for _ in range(2)]
            await gate.wait_reached()
            raise KeyError
    await asyncio.wait(calls)
    assert gate.left and all(call.cancelled() for call in calls) and model.weight.item() == 0


@pytest.mark.parametrize(
    "options, error",
    [
        ({"min_batch": 3, "max_batch": 2}, ValueError),
        ({"max_waiting": 0}, ValueError),
        ({"max_batch": 2.5}, ValueError),
        ({"checkpoint_seconds": 0}, ValueError),
        ({"max_norm": -1}, ValueError),
        ({"collate": 3}, TypeError),
    ],
)
def test_bad_settings_are_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        learner_of(line(), **options)
