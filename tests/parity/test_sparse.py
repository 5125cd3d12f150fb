"""Row-sparse gradients, and the optimizers that take them, against PyTorch."""

import asyncio
import warnings

import numpy as np
import pytest
import torch

import aiograd

ROWS, WIDTH = 12, 3
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-2, "maximize": True}),
    ("SparseAdam", {}),
    ("SparseAdam", {"betas": (0.5, 0.8), "eps": 1e-2, "maximize": True}),
]
PLAIN = [each for each in OPTIMIZERS if not each[1]]
for_ways = pytest.mark.parametrize("way", ["step", "step_async", "transaction"])


@pytest.fixture(autouse=True)
def torch_may_warn_and_has_one_thread():
    """Its sparse ops wake all threads for a few rows, which takes most of the time on a busy machine."""
    warnings.filterwarnings("ignore", category=UserWarning)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def table_of(lib, rows=ROWS, dtype="float64"):
    return lib.tensor(np.random.default_rng(0).normal(size=(rows, WIDTH)).astype(dtype), requires_grad=True)


def look_up(lib, table, indices, **options):
    return lib.nn.functional.embedding(lib.tensor(indices), table, sparse=True, **options)


# Each yields the losses of one step, for a pass each.


def repeats(lib, table, indices):
    yield look_up(lib, table, indices).sin().sum()


def padded(lib, table, indices):
    yield look_up(lib, table, indices, padding_idx=2).sin().sum()
    yield look_up(lib, table, [2], padding_idx=2).sum()


def several_passes(lib, table, indices):
    for part in indices:
        yield (look_up(lib, table, part) * look_up(lib, table, part[::-1].copy())).sin().sum()


def limited(lib, table, indices):
    yield look_up(lib, table, indices, max_norm=1.5).sin().sum()


def bagged(lib, table, indices):
    bag, offsets = lib.nn.functional.embedding_bag, lib.tensor([0, 0, 4])
    flat, weights = lib.tensor(indices.ravel()), lib.linspace(1, 2, indices.size, dtype=table.dtype)
    yield bag(lib.tensor(indices), table, sparse=True, padding_idx=2).sin().sum()
    yield bag(flat, table, offsets, mode="sum", sparse=True, per_sample_weights=weights).sin().sum()


def hooked(lib, table, indices):
    handle = table.register_hook(lambda grad: grad.coalesce() * 0.5 if grad.is_sparse else None)
    yield from repeats(lib, table, indices)
    handle.remove()


def also_dense(lib, table, indices):
    yield (look_up(lib, table, indices) @ table.T).sin().sum()


def dense_after_sparse(lib, table, indices):
    yield from repeats(lib, table, indices)
    yield table.sin().sum()
    yield from repeats(lib, table, indices)


class Run:
    def __init__(self, lib, name, settings, losses=repeats, dtype="float64"):
        self.lib, self.losses, self.table = lib, losses, table_of(lib, dtype=dtype)
        self.optimizer = getattr(lib.optim, name)([self.table], lr=0.05, **settings)

    def passes(self, number):
        for loss in self.losses(self.lib, self.table, np.random.default_rng(number).integers(0, ROWS, (2, 3))):
            loss.backward()

    async def step(self, number, way="step", max_norm=None, set_to_none=True):
        if way == "transaction":
            async with aiograd.optim.transaction(self.optimizer, max_norm=max_norm):
                return self.passes(number)
        self.optimizer.zero_grad(set_to_none)
        self.passes(number)
        if way == "step_async":
            return await self.optimizer.step_async(max_norm=max_norm)
        if max_norm is not None and self.lib is aiograd:
            aiograd.nn.utils.clip_grad_norm_([self.table], max_norm)
        elif max_norm is not None:  # PyTorch's helper takes no sparse gradient
            self.table.grad.mul_(min(1, max_norm / (self.table.grad.to_dense().norm().item() + 1e-6)))
        self.optimizer.step()


def dense(tensor):
    return tensor.detach().to_dense().numpy()


def follow(ours, theirs, way, steps=12, tolerance=1e-9, **options):
    async def main():
        for number in range(steps):
            await ours.step(number, way, **options)
            await theirs.step(number, **options)
            np.testing.assert_allclose(dense(ours.table), dense(theirs.table), atol=tolerance, rtol=0, strict=True)

    asyncio.run(main())
    own, expected = (run.optimizer.state_dict()["state"].get(0, {}) for run in (ours, theirs))
    assert own.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(dense(own[name]), dense(torch.as_tensor(value)), atol=tolerance, rtol=tolerance)


def runs(*args, **options):
    return Run(aiograd, *args, **options), Run(torch, *args, **options)


@for_ways
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_40_steps(name, settings, dtype, tolerance, way):
    follow(*runs(name, settings, dtype=dtype), way, 40, tolerance)


@for_ways
@pytest.mark.parametrize("losses", [padded, several_passes, limited, bagged, hooked])
@pytest.mark.parametrize(("name", "settings"), PLAIN)
def test_each_source_of_rows(name, settings, losses, way):
    follow(*runs(name, settings, losses), way)


@for_ways
@pytest.mark.parametrize("losses", [also_dense, dense_after_sparse])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
def test_a_table_that_is_also_used_whole(name, losses, way):
    follow(*runs(name, {}, losses), way)


@for_ways
@pytest.mark.parametrize("options", [{"max_norm": 2.5}, {"set_to_none": False}], ids=str)
@pytest.mark.parametrize(("name", "settings"), PLAIN)
def test_clipping_and_zeroing(name, settings, options, way):
    follow(*runs(name, settings, several_passes), way, **options)


@pytest.mark.parametrize(("source", "target"), [(torch, aiograd), (aiograd, torch)], ids=["from_torch", "to_torch"])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS[4:])
def test_the_other_library_resumes_from_a_state_dict(name, settings, source, target):
    first, second = Run(source, name, settings), Run(target, name, {})
    for number in range(5):
        asyncio.run(first.step(number))
    second.table.detach().copy_(target.tensor(dense(first.table)))
    state = first.optimizer.state_dict()
    entries = {
        key: value if type(value) is int else target.tensor(dense(value)) for key, value in state["state"][0].items()
    }
    second.optimizer.load_state_dict({**state, "state": {0: entries}})
    # PyTorch's SparseAdam computes its bias correction in the dtype of the step count, which is float32 here.
    follow(*((first, second) if source is aiograd else (second, first)), "step", tolerance=1e-5)


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad,
        lambda grad: grad * 2 + grad,
        lambda grad: -grad.clone() / 4,
        lambda grad: grad.detach().float(),
        lambda grad: grad.mul_(3).add_(grad.clone(), alpha=2),
        lambda grad: grad.zero_(),
        lambda grad: grad.to_dense().cos() + grad,
        lambda grad: grad.to_dense().cos().add_(grad, alpha=-0.5),
        lambda grad: grad.coalesce().indices(),
        lambda grad: grad.coalesce().values(),
        lambda grad: grad._indices(),
        lambda grad: grad._values(),
        lambda grad: grad.norm(),
    ],
)
def test_what_a_sparse_gradient_offers(use):
    def result(lib):
        table = table_of(lib)
        (grad,) = lib.autograd.grad(look_up(lib, table, [[7, 1, 7], [2, 0, 1]], padding_idx=2).sin().sum(), table)
        assert (grad.is_sparse, grad.is_coalesced(), grad._nnz(), table.grad) == (True, False, 5, None)
        return use(grad)

    ours, theirs = result(aiograd), result(torch)
    assert ours.is_sparse == theirs.is_sparse
    np.testing.assert_allclose(dense(ours), dense(theirs), 1e-6, strict=True)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": -1}, {"include_last_offset": True}, {"max_norm": 1.0}], ids=str
)
def test_the_rows_of_a_bags_gradient(mode, options):
    def results(lib):
        bag = lib.nn.EmbeddingBag.from_pretrained(table_of(lib).detach(), False, mode=mode, sparse=True, **options)
        output = bag(lib.tensor([11, 4, 4, 11, 0, 5]), lib.tensor([0, 1, 1, 6]))
        output.sin().sum().backward()
        grad = bag.weight.grad.coalesce()
        return output, grad.indices(), grad.values(), bag.weight

    for ours, theirs in zip(results(aiograd), results(torch)):
        np.testing.assert_allclose(dense(ours), dense(theirs), 1e-9, strict=True)
