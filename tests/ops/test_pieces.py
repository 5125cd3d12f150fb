"""Kernels that cut up large arrays give what NumPy gives in one go, and take a cancel between two pieces."""

import functools

import numpy as np
import pytest

import aiograd
from aiograd._values import interrupt
from tests.ops.test_functional import StopsAtCheck
from tests.ops.trial import flatten, map_arrays

LONG = 1_100_000  # just over the most that any kernel takes whole
SOME = 150_000  # and so for those that sort or scatter


@functools.cache
def floats(*shape):
    """Whole numbers with many ties, whose sums are exact in any order."""
    return np.random.default_rng(0).integers(-8, 9, shape, np.int8).astype(np.float32)


def integers(low, high, *shape):
    return np.random.default_rng(high).integers(low, high, shape)


def stopped_at(check):
    return interrupt.watching(interrupt.Watch(StopsAtCheck(check), lambda: None))


def check(function, reference, *args):
    tensors = map_arrays(aiograd.from_numpy, args)
    with stopped_at(2), pytest.raises(aiograd.Cancelled):  # outside `offload`, only pieces check
        function(*tensors)
    with stopped_at(10**9):
        found = function(*tensors)
    for one, other in zip(flatten(found), flatten(reference(*args)), strict=True):
        assert one.shape == np.shape(other) and np.array_equal(one.detach().numpy(), other, equal_nan=True)


def lines(size):
    shapes = [((size,), 0), ((size // 4, 4), 0), ((size // 4, 4), 1), ((2, size // 10, 5), 1), ((2, size // 2), 0)]
    return pytest.mark.parametrize(("shape", "dim"), shapes, ids=str)


@lines(LONG)
@pytest.mark.parametrize("name", ["sum", "amax", "argmin", "any"])
def test_reductions(name, shape, dim):
    x = floats(*shape).copy()
    x.reshape(-1)[-7:-5] = -9, 9
    check(getattr(aiograd, name), getattr(np, name), x, dim)


def test_reductions_follow_memory_and_keep_dimensions():
    x = floats(110, 100, 101).transpose(2, 0, 1)[::-1]
    check(lambda x: x.sum((0, 2), True), lambda x: x.sum((0, 2), keepdims=True), x)
    check(lambda x: x.argmax(keepdim=True), lambda x: x.argmax(keepdims=True), x)
    check(lambda x: x.half().sum(), lambda x: x.sum().astype(np.float16), x)
    check(aiograd.prod, np.prod, np.where(x < 0, -1.0, 1.0))


def test_a_late_nan_wins():
    x = floats(LONG).copy()
    x[[-5, -3]] = np.nan
    check(lambda x: (x.argmax(), x.min()), lambda x: (LONG - 5, np.nan), x)


@lines(SOME)
def test_scans_carry_over_unrounded(shape, dim):
    x = floats(*shape) / 7
    wide = np.float64 if shape[dim] > 4 else np.float32
    check(aiograd.cumsum, lambda x, dim: x.cumsum(dim, wide).astype(x.dtype), x, dim)
    check(lambda x: x.cummin(dim).values, lambda x: np.minimum.accumulate(x, dim), x.cumsum(dim))


@lines(SOME)
def test_topk(shape, dim):
    x = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
    check(lambda x: x.topk(2, dim, False).indices, lambda x: x.argsort(dim).take([0, 1], dim), x)


@pytest.mark.parametrize("dim", [0, 1])
def test_sorts_of_many_lines(dim):
    x = floats(300, 400)
    check(lambda x: x.argsort(dim, True), lambda x: np.argsort(-x, dim, kind="stable"), x)
    check(lambda x: x.kthvalue(9, dim).indices, lambda x: np.argsort(x, dim, kind="stable").take(8, dim), x)


ALL = slice(None)
KEYS = {
    "a vector": ((999,), (integers(-999, 999, SOME),)),
    "short rows": ((999, 3), (integers(-999, 999, 300, 500),)),
    "wide rows": ((99, 16), (integers(-99, 99, SOME),)),
    "huge rows": ((3, LONG), (np.array([2, 0, 2]),)),
    "columns": ((400, 30), (ALL, integers(-30, 30, 500))),
    "the middle": ((20, 30, 20), (ALL, integers(0, 30, 20, 25))),
    "pairs": ((40, 30), (integers(0, 40, 500, 1), integers(-30, 30, 400))),
    "indices apart": ((9, 8, 7, 2), (integers(0, 9, 10_000), ALL, integers(0, 7, 10_000))),
    "a whole mask": ((500, 400), (floats(500, 400) > 0,)),
    "a mask of rows": ((3, 400, 100, 3), (ALL, floats(400, 100) > -7)),
}


def gradient(function, x, *rest):
    result = function(x := x.detach().requires_grad_(), *rest)
    (grad,) = result.grad_fn._backward(result._data, result.grad_fn._edges)  # a pass would put its own watch on
    return aiograd.from_numpy(grad)


def written(x, key, values, ufunc=None):
    result = x.copy()
    result.__setitem__(key, values) if ufunc is None else ufunc.at(result, key, values)
    return result


@pytest.mark.parametrize(("shape", "key"), KEYS.values(), ids=KEYS)
def test_indexing(shape, key):
    x = floats(*shape)
    check(lambda x, key: x[key], lambda x, key: x[key], x, key)
    check(
        lambda x, key: gradient(type(x).__getitem__, x, key), lambda x, key: written(0 * x, key, x[key], np.add), x, key
    )
    values, target = floats(*x[key].shape), aiograd.tensor(x)
    target[key] = aiograd.from_numpy(values)
    assert np.array_equal(target.numpy(), written(x, key, values))


@pytest.mark.parametrize(
    "key", [(np.append(np.zeros(SOME, int), 500),), (np.ones(501, bool),), (np.zeros(SOME, int), np.zeros(9, int))]
)
def test_a_bad_key_of_a_large_selection_raises_and_changes_nothing(key):
    x = aiograd.zeros(500, 400)
    for use in (
        lambda: x[key],
        lambda: x.__setitem__(key, 1),
        lambda: x.index_put(tuple(map(aiograd.tensor, key)), x[0, 0]),
    ):
        with pytest.raises(IndexError, match=r"out of bounds|did not match|broadcast"):
            use()
    assert not x.any() and not x._version


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dim", [0, 1])
def test_gather_and_scatter(dim, order):
    x, index, values = np.array(floats(450, 460), order=order), integers(0, 450, 400, 410), floats(400, 410)
    key = tuple(index if axis == dim else each for axis, each in enumerate(np.indices(index.shape)))
    check(aiograd.gather, lambda *_: x[key], x, dim, index)
    check(aiograd.scatter, lambda *_: written(x, key, values), x, dim, index, values)
    check(aiograd.scatter_add, lambda *_: written(x, key, values, np.add), x, dim, index, values)
    check(aiograd.scatter_reduce, lambda *_: written(x, key, values, np.minimum), x, dim, index, values, "amin")


def unique(x, dim=None):
    return np.unique(x, return_inverse=True, return_counts=True, axis=dim)


SQUARE = floats(1050, 1051)
TABLE = [*integers(0, 9, 20_000, 3).tolist(), [0, 0, 0.5]]
OTHERS = {
    "clone": (aiograd.clone, np.copy, SQUARE.T),
    "flip": (aiograd.flip, np.flip, SQUARE, (0, 1)),
    "roll": (aiograd.roll, np.roll, SQUARE, (5, -7, 1), (0, 1, 0)),
    "tril": (aiograd.tril, np.tril, SQUARE, -3),
    "triu": (aiograd.triu, np.triu, SQUARE, 3),
    "cat": (aiograd.cat, np.concatenate, [SQUARE, SQUARE[:0], SQUARE[:9], SQUARE, SQUARE[:0]], 0),
    "cat of columns": (aiograd.cat, np.concatenate, [SQUARE, SQUARE[:, :9]], 1),
    "stack": (aiograd.stack, np.stack, [SQUARE, -SQUARE], 2),
    "diag": (aiograd.diag, np.diag, SQUARE[0]),
    "outer where": (aiograd.where, np.where, SQUARE[:, :1] > 0, SQUARE[0], SQUARE[1]),
    "nonzero": (aiograd.nonzero, np.argwhere, floats(3, 300, 500)),
    "where": (aiograd.where, np.where, floats(2, SOME) > 0),
    "bincount": (aiograd.bincount, np.bincount, integers(0, 99, SOME), floats(SOME)),
    "repeat_interleave": (aiograd.repeat_interleave, np.repeat, floats(SOME), integers(0, 3, SOME)),
    "searchsorted": (aiograd.searchsorted, np.searchsorted, np.arange(-20.0, 20)[::2], floats(SOME)),
    "searchsorted of rows": (
        aiograd.searchsorted,
        lambda rows, values: (rows[:, None] < values[..., None]).sum(-1),
        np.sort(floats(3000, 9)),
        floats(3000, 7),
    ),
    "isin": (aiograd.isin, np.isin, floats(SOME), np.arange(-3, 40, 0.5, np.float32)),
    "isin of integers": (aiograd.isin, np.isin, integers(0, 99, 2 * SOME), np.arange(50)),
    "unique": (lambda x: x.unique(True, True, True), unique, floats(300, 500)),
    "unique integers": (lambda x: x.unique(return_counts=True), lambda x: unique(x)[::2], integers(0, 99, SOME)),
    "unique columns": (lambda x: x.unique(True, True, True, 1), lambda x: unique(x, 1), integers(0, 2, 18, 9000)),
    "masked_scatter": (
        aiograd.masked_scatter,
        lambda x, at, y: written(x, at, y[: at.sum()]),
        floats(SOME),
        floats(SOME) > 0,
        -floats(SOME),
    ),
    "a list": (lambda: aiograd.tensor(TABLE), lambda: np.array(TABLE)),
    "full": (lambda: aiograd.full((LONG,), 3), lambda: np.full(LONG, 3)),
    "arange": (lambda: aiograd.arange(5, 3 * LONG, 3), lambda: np.arange(5, 3 * LONG, 3)),
    "linspace": (lambda: aiograd.linspace(-1, 7, LONG, dtype=aiograd.float64), lambda: np.linspace(-1, 7, LONG)),
    "eye": (lambda: aiograd.eye(1700, 1600), lambda: np.eye(1700, 1600)),
    "triu_indices": (lambda: aiograd.triu_indices(400, 500, 2), lambda: np.stack(np.triu_indices(400, 2, 500))),
}


@pytest.mark.parametrize("case", OTHERS.values(), ids=OTHERS)
def test_others(case):
    check(*case)


@pytest.mark.parametrize("windows", [lambda x: x.unfold(0, 3, 1), lambda x: x.as_strided((len(x) - 2, 3), (1, 1))])
def test_gradients_of_overlapping_windows(windows):
    x = floats(LONG // 2)
    check(lambda x: gradient(windows, x), lambda x: x * np.convolve(np.ones(len(x) - 2), np.ones(3)), x)


def test_the_gradient_of_a_view_that_has_to_be_copied():
    node = aiograd.zeros(SQUARE.size, requires_grad=True).view(SQUARE.T.shape).grad_fn
    check(lambda: aiograd.from_numpy(node._backward(SQUARE.T, node._edges)[0]), SQUARE.T.ravel)


def test_large_tensors_that_do_not_fit_are_not_joined():
    with stopped_at(10**9), pytest.raises(RuntimeError, match=r"cat: .* must match"):
        aiograd.cat([aiograd.zeros(LONG, 2), aiograd.zeros(5, 3)])
    with stopped_at(10**9), pytest.raises(ValueError, match="ragged"):
        aiograd.tensor([[0]] * 2**16 + [[0, 0]])
