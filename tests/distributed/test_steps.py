"""Row-sparse gradients, eval mode and transactions, across remote calls."""

import asyncio
import copy
import pickle

import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.serving import Learner

pytest.importorskip("distributed")

from distributed import Client

from aiograd.distributed import remote, replicate
from tests.distributed import helpers
from tests.distributed.helpers import Applying, assert_same, layers, rows

pytestmark = pytest.mark.one_loop
messages = helpers.messages
BATCHES = [[1, 7, 7], [7, 300, 2]]


@pytest.fixture
async def client():
    async with helpers.cluster_on_this_loop() as cluster, Client(cluster, asynchronous=True) as connected:
        yield connected


def table():
    return nn.Embedding(5_000, 4, sparse=True).double()


def assert_same_rows(found, expected):
    assert found.is_sparse and found.coalesce().indices().equal(expected.coalesce().indices())
    assert_same(found.coalesce().values(), expected.coalesce().values())


async def two_passes(module):
    for batch in BATCHES:
        output = module(ag.tensor(batch))
        await (output if isinstance(output, ag.Tensor) else await output).pow(2).sum().backward_async()


@pytest.mark.parametrize("kind", [optim.SparseAdam, optim.Adagrad])
async def test_a_remote_table_adds_up_rows_and_steps_on_them(client, kind):
    local = table()
    stage = await remote(local, client)
    here, there = kind(local.parameters(), lr=0.1), await stage.optimizer(kind, lr=0.1)
    for _ in range(2):
        await asyncio.gather(two_passes(local), two_passes(stage))
        assert_same_rows((await stage.grads())["weight"], local.weight.grad)
        await asyncio.gather(here.step_async(), there.step_async())
        await there.load_state_dict(await there.state_dict())
    assert_same(await stage.state_dict(), local.state_dict())


async def test_the_gradient_of_a_table_that_is_sent_comes_back_as_rows(client, messages):
    local, replicated, sent = (copy.deepcopy(each) for each in [table()] * 3)
    look_up = await remote(Applying(lambda _, *args: nn.functional.embedding(*args, sparse=True)), client)
    await two_passes(local)
    await two_passes(await replicate(replicated, client))
    await two_passes(lambda indices: look_up(indices, sent.weight))
    assert_same_rows(replicated.weight.grad, local.weight.grad)
    assert_same_rows(sent.weight.grad, local.weight.grad)
    assert max(len(pickle.dumps(each, 5)) for each in messages if each[0].method == "backward") < 1_000


async def test_the_gradient_of_a_table_that_is_received_is_dense_since_that_is_no_leaf(client):
    class Handing(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = local

        def forward(self):
            return self.table.weight

    async def look_up(indices):
        return nn.functional.embedding(indices, await stage(), sparse=True)

    local = table()
    stage = await remote(Handing(), client)
    await two_passes(local)
    await two_passes(look_up)
    assert_same((await stage.grads())["table.weight"], local.weight.grad.to_dense())


async def test_eval_mode_reaches_remote_modules_for_its_own_task_only(client):
    inner = await remote(nn.Dropout(1.0), client)
    outer = await remote(Applying(lambda _, x: inner(x)), client)
    parallel = await replicate(nn.Dropout(1.0), client)

    async def evaluated(module):
        with ag.eval_mode():
            return await module(ag.ones(2))

    for module in inner, outer, parallel:
        outputs = await asyncio.gather(evaluated(module), module(ag.ones(2)))
        assert [each.tolist() for each in outputs] == [[1, 1], [0, 0]]


async def test_a_transaction_steps_through_a_remote_module_whose_own_gradients_go_to_its_grad(client):
    first, second = layers(), layers()
    own, stage = copy.deepcopy(first), await remote(second, client)
    second(first(rows(5))).sum().backward()
    optim.SGD(first.parameters(), lr=0.1).step()
    optimizer = optim.SGD(own.parameters(), lr=0.1)
    async with optim.transaction(optimizer):
        await (await stage(own(rows(5)))).sum().backward_async()
    assert_same(own.state_dict(), first.state_dict())
    assert_same(await stage.grads(), helpers.grads_of(second))
    with pytest.raises(TypeError, match="got a RemoteOptimizer"):
        optim.transaction(optimizer, await stage.optimizer(optim.SGD, lr=0.1))


async def test_a_transaction_over_replicas_reads_its_snapshot_and_is_all_or_nothing(client):
    model = nn.Sequential(table(), nn.BatchNorm1d(4).double(), nn.Linear(4, 1).double())
    twin, batch = copy.deepcopy(model), ag.tensor([1, 7, 8, 300])
    parallel = await replicate(model, client, workers=list(await client.nthreads())[:1])

    async def step(module, forward, scale=1.0, meanwhile=False):
        optimizer = optim.SGD(module.parameters(), lr=0.1)
        async with optim.transaction(optimizer):
            if meanwhile:
                await optimizer.step_async({each: ag.ones_like(each) for each in module.parameters()})
            await ((await forward(batch)).pow(3).sum() * scale).backward_async()

    with pytest.raises(ag.NonFiniteError):
        await step(model, parallel, scale=float("nan"))
    assert_same(model.state_dict(), twin.state_dict())
    for meanwhile in False, True:
        await step(model, parallel, meanwhile=meanwhile)
        await step(twin, lambda x: ag.offload(twin, x), meanwhile=meanwhile)
        assert_same(model.state_dict(), twin.state_dict())
    assert model[1].num_batches_tracked.item() == 2 and model[0].weight.grad is None


async def test_a_learner_can_learn_through_replicas(client):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    parallel, optimizer = await replicate(model, client), optim.SGD(model.parameters(), lr=1)
    async with Learner(parallel, optimizer, lambda output, target: target - output[:, 0]) as learner:
        calls = [learner.learn([x], 0.0) for x in (1.0, float("nan"), 3.0)]
        assert isinstance((await asyncio.gather(*calls, return_exceptions=True))[1], ag.NonFiniteError)
        assert (await learner.predict([1.0])).item() == 2


async def test_replicas_see_the_points_that_lbfgs_tries(client):
    local = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()
    x = ag.randn(6, 2, dtype=ag.float64)

    async def fitted(model, call):
        optimizer = optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        async def closure():
            optimizer.zero_grad()
            loss = (await call(x) - x[:, :1].sin()).square().mean()
            await loss.backward_async()
            return loss

        await optimizer.step_async(closure)
        return nn.utils.parameters_to_vector(model.parameters()).tolist()

    async with await replicate(copy.deepcopy(local), client) as parallel:
        assert await fitted(parallel, parallel) == pytest.approx(await fitted(local, lambda x: ag.offload(local, x)))
