"""`snapshot` and `eval_mode`: what one task sees while others step and train."""

import asyncio
import copy
import io
import pickle
import weakref

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.nn import functional as F
from aiograd.utils.checkpoint import checkpoint
from tests.helpers import Blocker, Gate, needs_prompt_frees

pytestmark = pytest.mark.one_loop
OLD = [[1, 2], [3, 4]]


def layer():
    made = nn.Linear(2, 2, bias=False)
    made.load_state_dict({"weight": ag.tensor(OLD)})
    return made


async def step_async(model):
    await optim.SGD(model.parameters(), lr=1).step_async([ag.full((2, 2), -10.0)])


async def step(model):
    model.weight.grad = ag.full((2, 2), -10.0)
    optim.SGD(model.parameters(), lr=1).step()
    model.zero_grad()


async def transaction(model):
    async with optim.transaction(optim.SGD(model.parameters(), lr=1)):
        await (model.weight.sum() * -10).backward_async()


async def load(model):
    model.load_state_dict({"weight": ag.tensor(OLD) + 10})


async def load_async(model):
    await model.load_state_dict_async({"weight": ag.tensor(OLD) + 10})


for_writers = pytest.mark.parametrize("write", [step_async, step, transaction, load, load_async])


def saved_and_loaded(model):
    ag.save(model.state_dict(keep_vars=True), file := io.BytesIO())
    return ag.load(io.BytesIO(file.getvalue()))["weight"]


READERS = [
    lambda model: model.weight,
    lambda model: model(ag.eye(2)).T,
    lambda model: model.weight.double(),
    lambda model: model.weight.data,
    lambda model: model.weight.detach().numpy(),
    lambda model: ag.cat([model.weight[:1], model.weight[1:]]),
    lambda model: ag.zeros(2, 2).copy_(model.weight),
    lambda model: ag.tensor(model.weight),
    lambda model: model.state_dict()["weight"],
    lambda model: copy.deepcopy(model).weight,
    lambda model: pickle.loads(pickle.dumps(model)).weight,
    lambda model: nn.utils.parameters_to_vector(model.parameters()).view(2, 2),
    ag.inference_mode()(lambda model: model.weight * 1),
    saved_and_loaded,
]


@for_writers
async def test_every_way_to_read_sees_the_old_weights_until_the_block_ends(write):
    model = layer()
    with ag.snapshot():
        await write(model)
        assert [read(model).tolist() for read in READERS] == [OLD] * len(READERS)
    assert [read(model).tolist() for read in READERS] == [[[11, 12], [13, 14]]] * len(READERS)


@for_writers
@pytest.mark.parametrize("mode", [ag.enable_grad, ag.no_grad, ag.inference_mode])
async def test_a_view_that_was_taken_before_the_step_keeps_the_old_weights(write, mode):
    model = layer()
    with ag.snapshot():
        with mode():
            turned, row = model.weight.T, model.weight[1]
        await write(model)
        with mode():
            assert ((turned * 1).T.tolist(), row.tolist(), turned[1].sum().item()) == (OLD, [3, 4], 6)


@for_writers
@pytest.mark.parametrize("reentrant", [None, False, True])
async def test_gradients_are_those_of_the_old_weights_and_reach_the_parameter(write, reentrant):
    model, x = layer(), ag.ones(2, requires_grad=True)

    def forward(x):
        return model(x) @ model.weight.T

    with ag.snapshot():
        await write(model)
        y = forward(x) if reentrant is None else checkpoint(forward, x, use_reentrant=reentrant)
    await y.sum().backward_async()
    assert (y.tolist(), x.grad.tolist(), model.weight.grad.tolist()) == ([17, 37], [22, 32], [[7, 11], [9, 13]])


async def test_offloaded_code_reads_its_callers_snapshot_and_other_tasks_do_not():
    model, blocker = layer(), Blocker()

    def forward():
        first = model.weight * 1
        blocker()
        return first.tolist(), model.weight.tolist()

    async def request():
        with ag.snapshot():
            return await ag.offload(forward)

    task = asyncio.create_task(request())
    await blocker.wait_entered()
    await step_async(model)
    assert model.weight[0, 0].item() == 11
    blocker.release.set()
    assert await task == (OLD, OLD)


async def test_snapshots_of_different_ages_each_keep_their_own():
    model, gates = layer(), [Gate() for _ in range(3)]

    async def read(gate):
        with ag.snapshot():
            await gate()
            return model.weight[0, 0].item()

    tasks = []
    for gate, write in zip(gates, [step, step_async, step]):
        tasks.append(asyncio.create_task(read(gate)))
        await gate.wait_reached()
        await write(model)
    for gate in gates:
        gate.release.set()
    assert await asyncio.gather(*tasks) == [1, 11, 21]


async def test_a_snapshot_inside_another_reads_the_outer_version():
    model, other = layer(), layer()
    with ag.snapshot():
        await step_async(model)
        with ag.snapshot():
            await step(other)
            assert model.weight.tolist() == other.weight.tolist() == OLD
        assert model.weight.tolist() == other.weight.tolist() == OLD


async def test_a_task_that_outlives_its_creators_snapshot_keeps_only_its_own():
    model, gate = layer(), Gate()

    async def background():
        with ag.snapshot():
            await gate()
            inside = model.weight[0, 0].item()
        return inside, model.weight[0, 0].item()

    with ag.snapshot():
        task = asyncio.create_task(background())
        await gate.wait_reached()
    await step_async(model)
    gate.release.set()
    assert await task == (1, 11)


async def test_statistics_are_hidden_too_and_the_blocks_own_batches_all_count():
    norm = nn.BatchNorm1d(1, momentum=None)
    with ag.snapshot():
        for start in 0.0, 4.0:
            norm(ag.tensor([[start], [start + 2]]))
        with ag.eval_mode():
            assert norm(ag.ones(1, 1)).item() == pytest.approx(1, 1e-4)
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (3, 2)


@for_writers
async def test_max_norm_holds_for_rows_that_a_step_has_replaced(write):
    model = layer()
    with ag.snapshot():
        await write(model)
        rows = F.embedding(ag.tensor([[1, 0]]), model.weight, max_norm=2.5)
    np.testing.assert_allclose(rows.tolist(), [[[1.5, 2], [1, 2]]], 1e-6)
    rows.sum().backward()
    assert model.weight.grad.tolist() == [[1, 1], [1, 1]]


@needs_prompt_frees
async def test_the_old_weights_are_freed_when_the_block_ends_even_by_an_error():
    model = layer()
    old = weakref.ref(model.weight._data)
    with pytest.raises(KeyError), ag.snapshot():
        await step_async(model)
        assert old() is not None
        raise KeyError
    assert old() is None


def test_one_snapshot_object_serves_one_block_at_a_time():
    block = ag.snapshot()
    for _ in range(2):
        with block, pytest.raises(RuntimeError, match="already in use"):
            block.__enter__()


async def test_eval_mode_belongs_to_its_task_and_what_that_offloads():
    dropout, gate = nn.Dropout(0.5), Gate()

    @ag.eval_mode()
    async def predict():
        await gate()
        return dropout.training, (await ag.offload(dropout, ag.ones(100))).sum().item()

    task = asyncio.create_task(predict())
    await gate.wait_reached()
    assert dropout.training and (dropout(ag.ones(100)) == 0).any()
    gate.release.set()
    assert await task == (False, 100)


def test_eval_mode_changes_no_module_nor_its_copies():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout().eval())
    with ag.eval_mode():
        assert model(ag.ones(1, 2)).requires_grad
        copies = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert [[layer.training for layer in each] for each in copies] == [[True, False]] * 3
    assert model[0].num_batches_tracked.item() == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_in_the_mode_of_its_forward_pass(reentrant):
    dropout, x = nn.Dropout(0.5), ag.ones(50, requires_grad=True)
    with ag.eval_mode():
        y = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == [2] * 50
    x.grad, y = None, checkpoint(lambda x: dropout(x).square(), x, use_reentrant=reentrant)
    with ag.eval_mode():
        y.sum().backward()
    assert x.grad.tolist() == (2 * y).tolist()
