"""`load_state_dict_async` publishes as a step does."""

import asyncio
import itertools

import pytest

import aiograd as ag
from aiograd import nn, optim
from tests.helpers import turns

pytestmark = pytest.mark.one_loop


def model_of(value, width=1):
    model = nn.Sequential(nn.Linear(1, width), nn.BatchNorm1d(width))
    model.load_state_dict({name: ag.full_like(each, value) for name, each in model.state_dict().items()})
    return model


def values_in(model):
    return {value for each in model.state_dict().values() for value in each.unique().tolist()}


async def test_a_pass_in_flight_keeps_its_weights_and_the_optimizer_its_parameters():
    model, x = model_of(2), ag.ones(1, 1, requires_grad=True)
    optimizer, y = optim.SGD(model.parameters(), lr=1), model[0](x).sum()
    assert not any(await model.load_state_dict_async(model_of(7).state_dict()))
    await y.backward_async()
    assert (x.grad.item(), values_in(model)) == (2, {7})
    await optimizer.step_async()
    assert model[0].weight.item() == 6


async def test_values_are_copied_and_converted_and_may_be_the_models_own():
    model, source = model_of(2), ag.full((1, 1), 5, dtype=ag.float64)
    result = await model.load_state_dict_async({"0.weight": source, "0.bias": source[0].long(), "x": source}, False)
    source.zero_()
    assert result.unexpected_keys == ["x"] and "1.weight" in result.missing_keys
    await model.load_state_dict_async({"0.bias": model[1].bias, "1.bias": model[0].bias}, strict=False)
    assert [each.item() for each in model.parameters()] == [5, 2, 2, 5]
    assert all(each.dtype == ag.float32 and each.is_leaf and each.requires_grad for each in model.parameters())


async def test_a_state_that_does_not_fit_changes_nothing():
    model = model_of(2)
    with pytest.raises(RuntimeError, match=r"(?s)load_state_dict_async.*size mismatch for '1.bias'"):
        await model.load_state_dict_async({**model_of(7).state_dict(), "1.bias": ag.ones(3)})
    assert values_in(model) == {2}


async def test_a_cancel_at_any_turn_means_that_nothing_was_loaded():
    state = model_of(7, 1000).state_dict()
    for count in itertools.count():
        task = asyncio.create_task((model := model_of(2, 1000)).load_state_dict_async(state))
        await turns(int(1.5**count))
        task.cancel()
        await asyncio.wait([task])
        assert values_in(model) == ({2} if task.cancelled() else {7})
        if not task.cancelled():
            break
    assert count


async def test_tied_weights_stay_tied():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    model[1].weight, model[2].weight = model[0].weight, nn.Parameter(model[0].weight.detach().T)
    new = ag.arange(4.0).view(2, 2)
    await model.load_state_dict_async({"0.weight": new, "1.weight": new, "2.weight": new.T})
    assert model[1].weight.tolist() == model[2].weight.T.tolist() == new.tolist()
    assert model[0].weight.data_ptr() == model[2].weight.data_ptr()


async def test_a_source_that_a_step_lands_on_gives_the_weights_of_one_moment():
    source = nn.Embedding.from_pretrained(ag.ones(4, 1), freeze=False, sparse=True)
    model, optimizer = nn.Embedding(4, 1), optim.SGD(source.parameters(), lr=1)
    source(ag.arange(4)).sum().backward()
    await asyncio.gather(model.load_state_dict_async(source.state_dict(keep_vars=True)), optimizer.step_async())
    assert (values_in(model), values_in(source)) == ({1}, {0})
