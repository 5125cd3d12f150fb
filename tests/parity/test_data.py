"""`utils.data` gives PyTorch's batches and errors."""

import collections
import inspect

import numpy as np
import pytest
import torch

import aiograd
from tests.parity.test_sequences import outcome

EXPRESSIONS = """
collate([(1, 2.0, True, "a", b"b"), (3, 4.0, False, "c", b"d")])
collate([np.float32(1), np.float32(2)]), collate([np.int8(1)]), collate([np.bool_(True)]), collate([np.float64(1)])
collate([np.ones((2, 1), np.uint8)] * 3), collate([np.array(1)] * 2), collate([1, 2.5]), collate([np.str_("a")])
collate([Point(1, {"x": x, "y": [1.0, "a"]})] * 2)
collate([collections.OrderedDict(b=1, a=2)] * 2), collate([collections.defaultdict(list, a=1)]), collate([range(2)] * 2)
collate([np.array(["a"])] * 2)
collate([None])
collate([[1], [1, 2]])
collate([x, x.T])
collate([])
D.default_convert((1, np.float32(1), np.ones(1), None, range(2), "a", Point(np.ones(1, int), {"a": np.int8(1)})))
list(Loader(D.TensorDataset(x, x[:, 0].long()), 2))
list(Loader(D.TensorDataset(x), 2, drop_last=True))
list(Loader(np.ones((2, 2)), None))
list(Loader(x, None, sampler=[[2, 0], [1]]))
list(Loader(x, batch_sampler=[[2, 0], [1]], collate_fn=len))
list(Loader({"a": 1, "b": 2}, 2, sampler="bab"))
list(Loader(D.StackDataset(a=x, b=D.Subset(Batched(), [4, 0, 2])), 2))
list(Loader(D.StackDataset(x, "abc"), 2))
list(Loader(D.Subset(x, [1]) + x, 3))
list(Loader(Sharded() + Sharded(), 4)), list(Loader(Sharded(), None)), list(Loader([]))
list(Loader(Sharded(), 2, num_workers=2))
list(Loader(Sharded(), 2, num_workers=2, drop_last=True))
[len(Loader(each, size, drop_last=drop)) for each in (x, Sharded()) for size in (2, 7) for drop in (False, True)]
[(each.batch_size, each.drop_last, each.prefetch_factor) for each in (Loader(x, batch_sampler=[]), Loader(x, 2))]
Loader(x, 0)
Loader(x, True)
Loader(x, None, drop_last=True)
Loader(x, num_workers=-1)
Loader(x, timeout=-1)
Loader(x, prefetch_factor=2)
Loader(x, persistent_workers=True)
Loader(x, shuffle=True, sampler=[0])
Loader(x, 2, batch_sampler=[[0]])
Loader(Sharded(), shuffle=True)
Loader(Sharded(), sampler=[0])
Loader([], shuffle=True)
list(Loader(x, timeout=1))
setattr(Loader(x), "batch_size", 2)
list(D.BatchSampler(D.SequentialSampler(range(5)), 2, False)), len(D.BatchSampler(range(5), 2, True))
D.BatchSampler(range(5), 2, 1)
D.RandomSampler(x, replacement=1)
D.RandomSampler(x, num_samples=0)
D.WeightedRandomSampler([[1.0]], 1)
list(D.WeightedRandomSampler([0, 1], 3)), D.WeightedRandomSampler([0, 1], 3).weights
D.TensorDataset(x, x.T)
D.StackDataset(x, x.T)
D.StackDataset(x, a=x)
D.ConcatDataset([])
D.ConcatDataset([Sharded()])
[D.ConcatDataset([[], [1, 2], [], [3]])[at] for at in range(-3, 3)]
D.ConcatDataset([x])[-4]
D.ConcatDataset([x])[3]
list(D.ChainDataset([x]))
D.Subset(x, [2, 0])[[0, 1]]
[[len(part) for part in D.random_split(range(11), each)] for each in ([0.3, 0.3, 0.4], [0.5, 0.5], [4, 7], [1])]
D.random_split(x, [1, 1])
D.random_split(x, [1.5, -0.5])
D.Dataset()[0]
D.get_worker_info()
""".strip().splitlines()


def names(lib):
    data = lib.utils.data

    class Sharded(data.IterableDataset):
        def __len__(self):
            return 9

        def __iter__(self):
            worker = data.get_worker_info()
            return iter([range(2), range(2, 9)][worker.id] if worker else range(9))

    class Batched(data.Dataset):
        def __len__(self):
            return 5

        def __getitems__(self, indices):
            return [10 * index + len(indices) for index in indices]

    return {
        "np": np, "collections": collections, "Point": collections.namedtuple("Point", "a b"), "D": data,
        "Loader": data.DataLoader, "collate": data.default_collate, "Sharded": Sharded, "Batched": Batched,
        "x": lib.arange(6.0).reshape(3, 2),
    }  # fmt: skip


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_same_result_or_error(expression):
    assert outcome(expression, names(aiograd)) == outcome(expression, names(torch))


def test_the_loader_has_pytorchs_arguments():
    ours, theirs = (inspect.signature(lib.utils.data.DataLoader.__init__).parameters for lib in (aiograd, torch))
    assert [(name, each.default, each.kind) for name, each in ours.items() if name != "max_in_flight"] == [
        (name, each.default, each.kind) for name, each in theirs.items()
    ]
