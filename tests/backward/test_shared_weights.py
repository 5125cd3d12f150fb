"""A weight that is used many times gets its gradient from stacked products. Whole numbers make the sums exact."""

import asyncio

import numpy as np
import pytest

import aiograd as ag
from aiograd._ops.core.shared_weights import _StackedProducts
from aiograd.nn.functional import linear
from tests.helpers import calling

OUTPUTS, INPUTS = 300, 200
# Each is `samples @ weight.T`, for a weight that is stored as it is or transposed.
FORMS = {
    "linear": (False, linear),
    "linear on a batch": (False, lambda x, weight: linear(x[None], weight)[0]),
    "on the right": (True, lambda x, weight: x @ weight),
    "on the left": (False, lambda x, weight: (weight @ x.T).T),
    "times vectors": (False, lambda x, weight: ag.stack([weight @ row for row in x])),
    "vectors times": (True, lambda x, weight: ag.stack([row @ weight for row in x])),
}


@pytest.fixture
def stacked(monkeypatch):
    """The number of rows in each stacked product."""
    rows, compute = [], _StackedProducts.compute

    def counting(self, by_columns):
        rows.append(self._rows)
        return compute(self, by_columns)

    monkeypatch.setattr(_StackedProducts, "compute", counting)
    return rows


def whole_numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def uses(weight, batches, form=linear, between=lambda loss: loss):
    """A loss that uses the weight once for each batch size, its inputs, and the gradient of the weight."""
    rng, loss, inputs, expected = np.random.default_rng(0), 0, [], 0
    for batch in batches:
        x, g = whole_numbers(rng, batch, INPUTS), whole_numbers(rng, batch, OUTPUTS)
        inputs.append(ag.tensor(x))
        loss = between(loss + (form(inputs[-1], weight) * ag.tensor(g)).sum())
        expected = expected + g.T @ x
    return loss, inputs, expected


def new_weight():
    return ag.ones(OUTPUTS, INPUTS, requires_grad=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batches", [[3, 3], [2] * 70, [50, 1, 20, 0, 59, 200, 7, 1, 4]], ids=["two", "many", "uneven"])
async def test_every_use_counts_once(form, batches, stacked):
    transposed, function = FORMS[form]
    weight = ag.ones((INPUTS, OUTPUTS) if transposed else (OUTPUTS, INPUTS), requires_grad=True)
    loss, _, expected = uses(weight, [batch or int("vectors" in form) for batch in batches], function)
    await loss.backward_async()
    assert stacked
    assert np.array_equal(weight.grad.numpy(), expected.T if transposed else expected)


def test_grad_and_blocking_calls_stack_too_and_can_be_repeated(stacked):
    weight = new_weight()
    loss, _, expected = uses(weight, [4] * 5)
    assert np.array_equal(ag.autograd.grad(loss, weight, retain_graph=True)[0].numpy(), expected)
    loss.backward()
    assert np.array_equal(weight.grad.numpy(), expected) and stacked == [16, 16]
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()


async def test_a_computed_weight_passes_the_whole_sum_on(stacked):
    stored = ag.ones(INPUTS, OUTPUTS, requires_grad=True)
    loss, _, expected = uses((stored * 2).T, [4] * 5)
    await loss.backward_async()
    assert np.array_equal(stored.grad.numpy(), 2 * expected.T) and stacked == [16]


async def test_what_was_put_off_is_added_before_user_code_takes_over(stacked):
    weight, steps = new_weight(), iter(range(8))
    loss, _, expected = uses(weight, [4] * 8, between=lambda loss: calling(list, loss) if next(steps) == 3 else loss)
    await loss.backward_async()
    assert np.array_equal(weight.grad.numpy(), expected) and stacked


async def test_a_write_to_an_input_is_noticed_whether_or_not_its_product_is_put_off():
    for spoiled in range(3):
        weight = new_weight()
        loss, inputs, _ = uses(weight, [4] * 3)
        inputs[spoiled].add_(1)
        with pytest.raises(RuntimeError, match="modified"):
            await loss.backward_async()
        assert weight.grad is None


async def test_a_write_after_the_node_has_run_changes_nothing(monkeypatch):
    weight, compute = new_weight(), _StackedProducts.compute
    loss, inputs, expected = uses(weight, [4] * 3)

    def after_writes(self, by_columns):
        for x in inputs:
            x.zero_()
        return compute(self, by_columns)

    monkeypatch.setattr(_StackedProducts, "compute", after_writes)
    await loss.backward_async()
    assert np.array_equal(weight.grad.numpy(), expected) and not inputs[0].any()


async def test_a_cancel_with_products_put_off_leaves_nothing_and_allows_a_retry(monkeypatch):
    weight, add = new_weight(), _StackedProducts.add
    loss, _, expected = uses(weight, [16] * 20)  # only the stacked product needs a thread

    def cancelling(self, left, right):
        task.cancel()
        return add(self, left, right)

    with monkeypatch.context() as patch:
        patch.setattr(_StackedProducts, "add", cancelling)
        task = asyncio.create_task(loss.backward_async(retain_graph=True))
        await asyncio.wait([task])
    assert task.cancelled() and weight.grad is None
    await loss.backward_async()
    assert np.array_equal(weight.grad.numpy(), expected)


async def test_a_deterministic_engine_gives_the_same_bits_with_and_without_a_plan():
    ag.manual_seed(0)
    weight = new_weight()
    loss = sum((linear(ag.randn(4, INPUTS), weight) * ag.randn(4, OUTPUTS)).sum() for _ in range(9))
    async with ag.Engine(deterministic=True):
        (direct,) = await ag.autograd.grad_async(loss, weight, retain_graph=True)
        (planned,) = await ag.autograd.start_grad(loss, weight)
    assert ag.equal(direct, planned)


@pytest.mark.parametrize("shape", [(50_000, 4), (4, 50_000), (2000, 64)])
def test_a_stack_is_never_much_larger_than_its_weight(shape, stacked):
    weight = ag.ones(shape, requires_grad=True)
    sum(linear(ag.ones(1, shape[1]), weight).sum() for _ in range(250)).backward()
    assert (weight.grad == 250).all() and sum(stacked) == 249
    assert max(stacked) * sum(shape) <= 3 * weight.numel()
