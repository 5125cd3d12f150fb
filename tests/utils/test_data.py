"""Datasets, samplers and the loader under plain `for`."""

import threading

import pytest

import aiograd as ag
from aiograd.utils import data
from aiograd.utils.data import DataLoader
from tests.helpers import PATIENCE, Blocker, run_program


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "aiograd-loader"]


def join_loader_threads():
    for thread in loader_threads():
        thread.join(PATIENCE)
    assert not loader_threads()


def listed(loader):
    return [batch.tolist() for batch in loader]


class Calling(data.Dataset):
    def __init__(self, function, length=8):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Range(data.IterableDataset):
    def __init__(self, start, end):
        self.start, self.end = start, end

    def __iter__(self):
        return iter(range(self.start, self.end))


def failing_at(bad, error):
    def sample(index):
        if index == bad:
            raise error
        return index

    return sample


def test_it_loads_on_first_use_and_a_stuck_worker_does_not_hold_up_the_exit():
    program = """
        import sys, threading, aiograd as ag
        print(hasattr(ag.utils, "checkpoint"), "aiograd.utils.data" in sys.modules)
        never = threading.Event()
        loader = ag.utils.data.DataLoader([0], num_workers=1, timeout=0.01, collate_fn=lambda _: never.wait())
        try:
            next(iter(loader))
        except RuntimeError as error:
            print("timed out" in str(error))
    """
    assert run_program(program).split() == ["True", "False", "True"]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_an_error_comes_at_its_batch_and_the_epoch_can_go_on(workers):
    error = TimeoutError("mine")
    batches = iter(DataLoader(Calling(failing_at(3, error)), 2, num_workers=workers))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(TimeoutError) as caught:
        next(batches)
    assert caught.value is error and not loader_threads()
    assert listed(batches) == [[4, 5], [6, 7]] and not listed(batches) and not loader_threads()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_stop_iteration_of_the_dataset_is_not_the_end(workers, batch_size):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Calling(failing_at(3, StopIteration())), batch_size, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_of_the_sampler_comes_in_its_place(workers):
    batches = iter(DataLoader(range(8), sampler=map(failing_at(2, KeyError()), range(8)), num_workers=workers))
    assert [next(batches).item(), next(batches).item()] == [0, 1]
    with pytest.raises(KeyError):
        next(batches)
    assert not list(batches)


def test_break_ends_the_threads_and_prefetch_is_bounded():
    seen = []
    for _ in DataLoader(Calling(lambda index: seen.append(index) or index, 1000), num_workers=2, prefetch_factor=3):
        break
    assert not loader_threads() and max(seen) <= 6


def test_batches_may_come_as_they_get_ready():
    blocker = Blocker()
    batches = iter(DataLoader(Calling(lambda at: at or blocker() or 0, 6), None, num_workers=2, in_order=False))
    assert [next(batches) for _ in range(4)] == [1, 3, 4, 5]
    blocker.release.set()
    assert list(batches) == [0, 2]


def test_a_timeout_loses_no_batch():
    blocker = Blocker()
    loader = DataLoader(Calling(lambda at: at or blocker() or 0, 3), None, num_workers=1, timeout=0.01)
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    loader.timeout = 0
    blocker.release.set()
    assert list(batches) == [0, 1, 2]
    join_loader_threads()


def test_each_worker_shards_its_own_copy():
    def shard(worker):
        info = data.get_worker_info()
        assert (info.id, info.num_workers) == (worker, 2)
        for part in info.dataset.datasets:
            part.start, part.end = part.start + 2 * worker, part.start + 2 * worker + 2

    chain = Range(0, 4) + Range(10, 14)
    assert listed(DataLoader(chain, 2, num_workers=2, worker_init_fn=shard)) == [[0, 1], [2, 3], [10, 11], [12, 13]]
    assert list(chain) == [0, 1, 2, 3, 10, 11, 12, 13] and data.get_worker_info() is None


def test_an_error_of_worker_init_fn_arrives():
    with pytest.raises(KeyError):
        list(DataLoader(range(4), num_workers=2, worker_init_fn=failing_at(1, KeyError())))
    assert not loader_threads()


def test_a_subclass_of_subset_keeps_its_getitem():
    class Doubled(data.Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert listed(DataLoader(Doubled(range(5), [4, 1]), 2)) == [[8, 2]]


def test_random_samplers():
    generator = ag.Generator().manual_seed(0)
    drawn = list(data.RandomSampler(range(5), num_samples=12, generator=generator))
    assert len(drawn) == 12 and sorted(drawn[:5]) == sorted(drawn[5:10]) == [0, 1, 2, 3, 4]
    assert set(data.RandomSampler(range(3), True, 5000, generator)) == {0, 1, 2}
    assert sorted(data.SubsetRandomSampler([7, 3, 9], generator)) == [3, 7, 9]
    assert sorted(data.WeightedRandomSampler([1, 0, 5], 2, False, generator)) == [0, 2]
    weighted = list(data.WeightedRandomSampler([1, 0, 9], 1000, generator=generator))
    assert 1 not in weighted and 850 < weighted.count(2) < 950


def test_random_split_deals_every_sample_once_by_its_seed():
    first, second = (data.random_split(range(11), [0.3, 0.3, 0.4], ag.Generator().manual_seed(1)) for _ in range(2))
    assert [part.indices for part in first] == [part.indices for part in second]
    assert sorted(data.ConcatDataset(first)) == list(range(11))


def test_gradients_flow_through_a_batch():
    x = ag.ones(4, 2, requires_grad=True)
    sum(batch.sum() for (batch,) in DataLoader(data.TensorDataset(x), 3, num_workers=1)).backward()
    assert x.grad.tolist() == [[1, 1]] * 4
