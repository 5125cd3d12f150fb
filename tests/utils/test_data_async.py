"""The loader under `async for`."""

import asyncio
import gc
import threading
from contextlib import aclosing

import anyio
import pytest

import aiograd as ag
from aiograd.utils import data
from aiograd.utils.data import DataLoader
from tests.helpers import PATIENCE, Blocker, Gate, turns, until
from tests.utils.test_data import Calling, Range, failing_at, listed, loader_threads


@pytest.fixture(autouse=True)
def young_objects_only():
    """So that collecting, which reports coroutines that were never awaited, is quick."""
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


async def nothing_is_left():
    await until(lambda: not loader_threads() and len(asyncio.all_tasks()) == 1)


async def gathered(loader):
    return [batch.tolist() async for batch in loader]


class Awaited(Calling):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        result = self.function(index)
        return await result if asyncio.iscoroutine(result) else result


class Stream(data.IterableDataset):
    def __init__(self, length, function=int):
        self.length, self.function, self.tasks = length, function, []

    async def __aiter__(self):
        worker = data.get_worker_info()
        first = asyncio.current_task()
        try:
            for index in range(worker.id, self.length, worker.num_workers) if worker else range(self.length):
                await asyncio.sleep(0)
                yield self.function(index)
        finally:
            await asyncio.sleep(0)
            self.tasks.append(first is asyncio.current_task())


async def test_a_seed_gives_one_order_however_it_is_loaded():
    orders = []
    for workers in (0, 1, 3):
        for dataset, is_async in ((range(11), False), (range(11), True), (Awaited(int, 11), True)):
            ag.manual_seed(3)
            loader = DataLoader(dataset, 3, shuffle=True, num_workers=workers)
            orders.append([await gathered(loader) if is_async else listed(loader) for _ in range(2)])
    assert all(order == orders[0] for order in orders) and orders[0][0] != orders[0][1]
    assert not loader_threads() and len(asyncio.all_tasks()) == 1


async def test_def_code_stays_off_the_loop():
    threads = set()

    def noting(value):
        threads.add(threading.current_thread())
        return value

    class Noting(data.IterableDataset):
        def __iter__(self):
            return map(noting, range(2))

    for dataset in (
        Calling(noting, 4),
        Calling(noting, 2) + Awaited(int, 2),
        Noting() + Stream(2),
        Noting() + Noting(),
    ):
        assert [len(each) async for each in DataLoader(dataset, 4, collate_fn=noting)] == [4]
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dataset: dataset,
        lambda dataset: data.random_split(dataset, [1.0])[0],
        lambda dataset: data.ConcatDataset([data.Subset(dataset, range(5)), data.Subset(dataset, range(5, 24))]),
        lambda dataset: data.StackDataset(range(24), data.StackDataset(a=dataset)),
        lambda dataset: data.ConcatDataset([data.StackDataset(dataset, range(24))]),
    ],
)
async def test_samples_overlap_up_to_the_limit(wrap):
    waiting, release = [], asyncio.Event()

    async def sample(index):
        waiting.append(index)
        await release.wait()
        return index

    dataset = wrap(Awaited(sample, 24))
    task = asyncio.create_task(anext(aiter(DataLoader(dataset, 8, max_in_flight=5, collate_fn=list))))
    await until(lambda: len(waiting) >= 5)
    await turns(20)
    assert len(waiting) == 5
    release.set()
    assert await task == [await dataset[index] for index in range(8)]
    await nothing_is_left()
    for workers in (0, 2):
        with pytest.raises(TypeError, match="async for"):
            list(DataLoader(dataset, 8, num_workers=workers))


async def test_an_async_getitems_gets_whole_batches():
    class Table(Calling):
        async def __getitems__(self, indices):
            return [(index, len(indices)) for index in indices]

    dataset = data.StackDataset(data.Subset(Table(None), [5, 6, 7]), Awaited(int, 3))
    batches = [batch async for batch in DataLoader(dataset, 2, collate_fn=list)]
    assert batches == [[((5, 2), 0), ((6, 2), 1)], [((7, 1), 2)]]


@pytest.mark.parametrize("make", [Calling, Awaited, lambda function: Stream(8, function)])
async def test_an_error_comes_as_itself_at_its_batch(make):
    error, found = TimeoutError("mine"), []
    with pytest.raises(TimeoutError) as caught:
        async for batch in DataLoader(make(failing_at(5, error)), 2):
            found += batch.tolist()
    assert caught.value is error and error.__context__ is None and found == [0, 1, 2, 3]
    assert not loader_threads() and len(asyncio.all_tasks()) == 1


@pytest.mark.parametrize("make", [Calling, Awaited, lambda function: Stream(8, function)])
async def test_a_cancel_that_is_not_the_consumers_is_an_error(make):
    with pytest.raises(RuntimeError, match="cancelled by something other"):
        await gathered(DataLoader(make(failing_at(1, asyncio.CancelledError())), 2))


@pytest.mark.parametrize("way", ["break", "raise", "cancel in body", "cancel in wait", "scope", "timeout", "aclose"])
async def test_leaving_stops_the_prefetching(way):
    gate = Gate()
    loader = DataLoader(Awaited(lambda index: gate() if index > 3 else index, 1000), 4, max_in_flight=2)

    async def consume():
        with anyio.CancelScope() as scope:
            async for _ in loader:
                await gate.wait_reached()
                if way == "break":
                    break
                if way == "raise":
                    raise KeyError
                if way == "scope":
                    scope.cancel()
                elif way == "timeout":
                    loader.timeout = 0.001
                else:
                    asyncio.current_task().cancel()
                if way == "cancel in body":
                    await asyncio.sleep(0)

    if way == "aclose":
        async with aclosing(aiter(loader)) as batches:
            await anext(batches)
            await gate.wait_reached()
    else:
        (outcome,) = await asyncio.gather(consume(), return_exceptions=True)
        expected = {"raise": KeyError, "timeout": RuntimeError, "break": type(None), "scope": type(None)}
        assert isinstance(outcome, expected.get(way, asyncio.CancelledError))
    assert gate.left or way in ("break", "raise", "cancel in body")
    await nothing_is_left()
    assert gate.left


async def test_a_cancel_does_not_wait_for_a_blocked_thread_whose_coroutines_are_closed():
    blocker = Blocker()
    task = asyncio.create_task(gathered(DataLoader(Awaited(int, 2) + Calling(lambda _: blocker(), 2), 3)))
    await blocker.wait_entered()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and not blocker.left
    blocker.release.set()
    await nothing_is_left()


async def test_prefetch_runs_ahead_by_a_bound():
    seen = []
    async with aclosing(aiter(DataLoader(Calling(lambda at: seen.append(at) or at, 100), 2))) as batches:
        await anext(batches)
        await until(lambda: len(seen) == 6)
        await turns(20)
    assert seen == list(range(6))


async def test_streams():
    stream = Stream(7)
    assert await gathered(DataLoader(stream, 2, num_workers=2)) == [[0, 2], [1, 3], [4, 6], [5]]
    assert await gathered(DataLoader(Stream(5), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert await gathered(DataLoader(Range(7, 10) + Stream(2), 2)) == [[7, 8], [9, 0], [1]]
    assert [each async for each in DataLoader(Stream(3), None)] == [0, 1, 2]
    assert stream.tasks == [True, True]
    with pytest.raises(TypeError, match="async for"):
        list(DataLoader(stream))
    async for _ in DataLoader(endless := Stream(10**9), num_workers=2):
        break
    await nothing_is_left()
    assert endless.tasks and all(endless.tasks)


async def test_tasks_share_a_loader_and_keep_their_modes():
    def sample(_):
        return ag.is_grad_enabled()

    async def epoch(loader, grad):
        with ag.set_grad_enabled(grad):
            return [(batch.all().item(), ag.is_grad_enabled()) async for batch in loader]

    for dataset in (Calling(sample), Awaited(sample), Stream(8, sample)):
        loader = DataLoader(dataset, 2, num_workers=2)
        async with asyncio.timeout(PATIENCE):
            found = await asyncio.gather(epoch(loader, False), epoch(loader, True))
        assert found == [[(False, False)] * 4, [(True, True)] * 4]
