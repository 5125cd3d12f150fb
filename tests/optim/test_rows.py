"""A step on a sparse gradient costs its rows, and whoever must see the table as it was still does."""

import asyncio
import copy
import tracemalloc

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim
from tests.helpers import Gate, needs_prompt_frees

pytestmark = pytest.mark.one_loop
for_kinds = pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.SparseAdam])


def table_of(rows=4, width=2, **options):
    return nn.Embedding.from_pretrained(ag.ones(rows, width), freeze=False, sparse=True, **options)


def column(tensor):
    return tensor[:, 0].tolist()


async def transaction(table, optimizer, rows):
    async with optim.transaction(optimizer, max_norm=1e6):
        await table(ag.tensor(rows)).sum().backward_async()


async def step_async(table, optimizer, rows):
    await table(ag.tensor(rows)).sum().backward_async()
    await optimizer.step_async()


async def step(table, optimizer, rows):
    table(ag.tensor(rows)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


for_ways = pytest.mark.parametrize("way", [transaction, step_async, step])


async def peak_of(awaitable):
    tracemalloc.start()
    try:
        await awaitable
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def addresses(table, optimizer):
    tensors = [table.weight, *optimizer.state.get(table.weight, {}).values()]
    return [each.data_ptr() for each in tensors if each.ndim]


@needs_prompt_frees
@for_ways
@for_kinds
async def test_a_step_does_not_allocate_the_table(kind, way):
    table = table_of(100_000, 4)
    optimizer = kind(table.parameters(), lr=0.5)
    await way(table, optimizer, [1])
    before, places = column(table(ag.arange(4))), addresses(table, optimizer)
    assert await peak_of(way(table, optimizer, [2, 3, 3])) < 100_000
    assert [a != b for a, b in zip(before, column(table(ag.arange(4))))] == [False, False, True, True]
    assert addresses(table, optimizer) == places


@needs_prompt_frees
@pytest.mark.parametrize("mode", [ag.enable_grad, ag.no_grad, ag.inference_mode])
async def test_lookups_under_a_snapshot_copy_no_table(mode):
    table, gate = table_of(100_000, 16), Gate()
    optimizer, bag = optim.SGD(table.parameters(), lr=1), nn.functional.embedding_bag

    async def read():
        with ag.snapshot(), mode():
            await gate()
            return (
                column(table(ag.arange(4))),
                table(ag.tensor(2))[0].item(),
                column(bag(ag.tensor([[1, 2]]), table.weight)),
            )

    async def main():
        reader = asyncio.create_task(read())
        await gate.wait_reached()
        for rows in [1, 2], [2, 3], [2]:
            await transaction(table, optimizer, rows)
        gate.release.set()
        assert await reader == ([1] * 4, 1, [1])

    assert await peak_of(main()) < 2_000_000
    assert column(table(ag.arange(4))) == [1, 0, -2, 0]


@needs_prompt_frees
async def test_holders_that_have_let_go_cost_no_copy(tmp_path):
    table = table_of()
    optimizer = optim.Adagrad(table.parameters())
    places = addresses(table, optimizer)
    ag.save([table.state_dict(), optimizer.state_dict()], tmp_path / "state")
    copy.deepcopy(table), table.weight.detach().numpy(), table.weight[0]
    ag.autograd.grad(table.weight.square().sum(), table.weight)
    waiting = table(ag.tensor([0]))
    await transaction(table, optimizer, [0])
    assert addresses(table, optimizer) == places and column(waiting) == [1]


@for_ways
async def test_a_snapshot_keeps_the_whole_table_through_more_rows_than_it_has(way):
    table = table_of()
    optimizer = optim.SGD(table.parameters(), lr=1)
    with ag.snapshot():
        for number in range(8):
            await way(table, optimizer, [number % 3, 3])
            assert column(table(ag.arange(4))) == [1] * 4
        assert column(table.weight) == [1] * 4
        (table(ag.tensor([3])) @ table.weight.T).sum().backward()
    assert (column(table.weight), column(table.weight.grad)) == ([-2, -2, -1, -7], [1, 1, 1, 5])


@pytest.mark.parametrize("then", ["load", "assign"])
async def test_a_snapshot_that_keeps_rows_outlives_the_tables_memory(then):
    table = table_of()
    optimizer = optim.SGD(table.parameters(), lr=1)
    with ag.snapshot():
        await transaction(table, optimizer, [1])
        if then == "load":
            await table.load_state_dict_async({"weight": ag.full((4, 2), 5.0)})
        else:
            table.weight.data = ag.ones(4, 2)
        await transaction(table, optimizer, [2])
        assert column(table(ag.arange(4))) == column(table.weight) == [1] * 4


@pytest.mark.parametrize(
    "hold",
    [
        lambda table: table.state_dict()["weight"],
        lambda table: table.weight.data,
        lambda table: table.weight[:],
        lambda table: table.weight.detach().numpy(),
    ],
)
async def test_whoever_holds_the_memory_keeps_the_old_rows(hold):
    table = table_of()
    optimizer = optim.SGD(table.parameters(), lr=1)
    for before in [1, 1, 1, 1], [1, 0, 1, 1]:
        held = hold(table)
        await transaction(table, optimizer, [1])
        assert column(held) == before
    assert column(table.weight) == [1, -1, 1, 1]


@pytest.mark.parametrize("writeable", [True, False])
async def test_the_array_that_a_table_was_made_from_stays_as_it_was(writeable):
    array = np.ones((4, 2), np.float32)
    array.flags.writeable = writeable
    table = nn.Embedding.from_pretrained(ag.from_numpy(array), freeze=False, sparse=True)
    await transaction(table, optim.SGD(table.parameters(), lr=1), [1])
    assert (column(array), column(table.weight)) == ([1] * 4, [1, 0, 1, 1])


async def test_a_graph_that_saved_the_table_uses_the_old_rows():
    table, x = table_of(), ag.ones(4, 2, requires_grad=True)
    loss = (x * table.weight).sum()
    await transaction(table, optim.SGD(table.parameters(), lr=1), [1, 1])
    assert column(ag.autograd.grad(loss, x)[0]) == [1] * 4


async def test_a_save_in_flight_has_the_rows_of_one_step(tmp_path):
    table, ends = table_of(300_000, 4), [0, 299_999]
    optimizer = optim.Adagrad(table.parameters(), lr=1)
    saving = asyncio.create_task(ag.save_async([table.state_dict(), optimizer.state_dict()], tmp_path / "state"))
    while not saving.done():
        await transaction(table, optimizer, ends)
    await saving
    weights, state = ag.load(tmp_path / "state")
    assert weights["weight"].eq(1).all() and not state["state"][0]["sum"].any()


@for_ways
async def test_a_state_dict_of_the_optimizer_stays_as_it_was(way):
    table = table_of()
    optimizer = optim.Adagrad(table.parameters())
    saved = optimizer.state_dict()["state"][0]
    await way(table, optimizer, [1])
    assert (saved["step"].item(), column(saved["sum"])) == (0, [0] * 4)


async def test_under_a_snapshot_the_optimizers_state_is_still_that_of_one_step():
    table = table_of()
    optimizer = optim.Adagrad(table.parameters())
    with ag.snapshot():
        await transaction(table, optimizer, [1])
        saved = optimizer.state_dict()["state"][0]
    assert (saved["step"].item(), column(saved["sum"])) == (1, [0, 1, 0, 0])


@for_ways
async def test_tied_tables_stay_tied(way):
    table = table_of()
    twin = nn.Parameter(table.weight.detach())
    await way(table, optim.SGD([table.weight, twin], lr=1), [1])
    assert column(table.weight) == column(twin) == [1, 0, 1, 1] and twin.data_ptr() == table.weight.data_ptr()


@pytest.mark.parametrize("way", [transaction, step_async])
async def test_concurrent_steps_each_count_once(way):
    table = table_of(width=3000)
    optimizer = optim.SGD(table.parameters(), lr=1)
    await asyncio.gather(*(way(table, optimizer, [0, 1 + number % 2] * 8) for number in range(30)))
    assert column(table.weight) == [-239, -119, -119, 1]


@for_kinds
async def test_a_gradient_with_no_rows_moves_nothing(kind):
    table = table_of(padding_idx=0)
    await transaction(table, kind(table.parameters()), [0])
    assert column(table.weight) == [1] * 4


@for_ways
@pytest.mark.parametrize(
    ("make", "sparse", "words"),
    [
        (optim.Adam, True, "Adam needs dense gradients"),
        (optim.RMSprop, True, "RMSprop needs dense gradients"),
        (optim.SparseAdam, False, "SparseAdam needs sparse gradients"),
        (lambda weights: optim.SGD(weights, weight_decay=0.1), True, "weight_decay=0.1 would change every row"),
        (lambda weights: optim.Adagrad(weights, weight_decay=0.1), True, "weight_decay=0.1 would change every row"),
    ],
)
async def test_an_optimizer_refuses_the_wrong_kind_of_gradient_and_loses_nothing(make, sparse, words, way):
    table = table_of()
    table.sparse = sparse
    with pytest.raises(RuntimeError, match=words):
        await way(table, make(table.parameters()), [1])
    assert column(table.weight) == [1] * 4
    assert way is transaction or column(table.weight.grad.to_dense()) == [0, 1, 0, 0]
