"""Paths and roundings that the op table's small arguments do not reach."""

import math

import numpy as np
import pytest

import aiograd
import aiograd.nn.functional as F
from aiograd import tensor


def tied_values(*shape):
    values = np.random.default_rng(0).integers(0, 6, shape).astype(float)
    return np.where(values == 5, math.nan, values)


@pytest.mark.parametrize("dim", range(3))
def test_a_large_gather_with_an_index_smaller_than_its_input(dim):
    source = np.random.default_rng(0)
    values, index = source.standard_normal((13, 14, 15)), source.integers(0, 13, (10, 11, 12))
    key = tuple(index if axis == dim else each for axis, each in enumerate(np.indices(index.shape)))
    x, counts = tensor(values, requires_grad=True), np.zeros(values.shape)
    np.add.at(counts, key, 1)
    result = x.gather(dim, tensor(index))
    result.sum().backward()
    assert result.tolist() == values[key].tolist()
    assert x.grad.tolist() == counts.tolist()


def test_take_along_dim_counts_from_the_end_of_each_row():
    x = aiograd.arange(2000.0).view(-1, 1).repeat(1, 2).requires_grad_()
    result = x.take_along_dim(aiograd.full((2000, 1), -1), 1)
    result.backward(result.detach())
    assert result.view(-1).tolist() == x.grad[:, 1].tolist() == list(range(2000))


def test_a_scattered_product_needs_no_table_of_places_by_repeats():
    count = 300_001
    factors = aiograd.ones(count)
    factors[7], factors[-1] = 0, 3
    factors.requires_grad_()
    result = aiograd.full((count,), 2.0).scatter_reduce(0, aiograd.ones(count).long(), factors, "prod")
    result.sum().backward()
    assert result[:3].tolist() == [2, 0, 2]
    assert factors.grad[7].item() == factors.grad.sum().item() == 6


def scattered(x, how):
    return x.new_zeros(1, 2).scatter_reduce(0, aiograd.zeros_like(x).long(), x, how, include_self=False)


@pytest.mark.parametrize(
    "reduce", [lambda x: x.amax(0), lambda x: scattered(x, "amin"), lambda x: scattered(x, "mean")]
)
def test_float16_counts_past_2048(reduce):
    x = aiograd.ones(4096, 2, dtype=aiograd.float16, requires_grad=True)
    result = reduce(x)
    result.sum().backward()
    assert (result.dtype, result.view(-1).tolist()) == (aiograd.float16, [1, 1])
    assert x.grad.unique().tolist() == [1 / 4096]


def test_a_scattered_mean_counts_past_its_dtype():
    x = aiograd.zeros(257, 2, dtype=aiograd.uint8)
    x[0] = 200
    assert scattered(x, "mean").tolist() == [[0, 0]]


@pytest.mark.parametrize("dim", [0, 1])
def test_kthvalue_breaks_ties_as_a_stable_sort(dim):
    values = tied_values(30, 30)
    found = [tensor(values).kthvalue(k + 1, dim).indices for k in range(30)]
    assert aiograd.stack(found, dim).tolist() == np.argsort(values, dim, kind="stable").tolist()


def test_logcumsumexp_keeps_the_late_terms_of_a_long_run():
    x = aiograd.zeros(100_000, requires_grad=True)
    last = x.logcumsumexp(0)[-1]
    last.backward()
    assert last.item() == pytest.approx(math.log(100_000), rel=1e-7)
    np.testing.assert_allclose(x.grad.numpy(), 1e-5, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erfinv_is_accurate_to_the_dtype(dtype):
    eps = np.finfo(dtype).eps
    x = np.concatenate([np.geomspace(1e-30, 0.5, 5000), 1 - np.geomspace(eps, 0.5, 5000)]).astype(dtype)
    for value, root in zip(x.tolist(), tensor(x).erfinv().tolist()):
        miss = math.erf(root) - value if value < 0.5 else (1 - value) - math.erfc(root)
        assert abs(miss) * math.exp(root * root) * math.sqrt(math.pi) / 2 <= 4 * eps * root


@pytest.mark.parametrize("function", [aiograd.lgamma, aiograd.digamma])
def test_gamma_functions_give_the_same_in_pieces(function):
    x = aiograd.linspace(-9, 30, 70_000, dtype=aiograd.float64)
    np.testing.assert_allclose(function(x).numpy(), aiograd.cat([function(part) for part in x.split(9999)]).numpy())


@pytest.mark.parametrize(("dtype", "low"), [(aiograd.float16, 1), (aiograd.float32, 10_000), (aiograd.float64, 2**45)])
def test_uniform_never_reaches_its_upper_end(dtype, low):
    x = aiograd.empty(100_000, dtype=dtype).uniform_(low, low + 1, generator=aiograd.Generator().manual_seed(0))
    assert low <= x.min().item() < x.max().item() < low + 1
    assert x.uniform_(3, 3).unique().tolist() == [3]


def bias_gradient(g):
    bias = g.new_zeros(g.shape[1]).requires_grad_()
    return aiograd.autograd.grad(aiograd.zeros_like(g) + bias, bias, g)[0]


COLUMN_SUMS = {
    "sum": lambda x: x.sum(0),
    "sum of two dimensions": lambda x: x.view(1000, -1, 2).sum((0, 1)),
    "mean": lambda x: x.mean(0) * len(x),
    "cumsum": lambda x: x.cumsum(0)[-1],
    "norm": lambda x: x.sqrt().norm(dim=0) ** 2,
    "var": lambda x: aiograd.cat([x.sqrt(), -x.sqrt()]).var(0) * len(x),
    "logsumexp": lambda x: aiograd.cat([x[:1] * 0, x.log()]).logsumexp(0).exp() - 1,
    "softmax": lambda x: 1 / aiograd.cat([x[:1] * 0, x.log()]).softmax(0)[0] - 1,
    "gradient of a bias": bias_gradient,
}


@pytest.mark.parametrize("name", COLUMN_SUMS)
def test_float32_sums_down_long_columns_keep_their_digits(name):
    assert COLUMN_SUMS[name](aiograd.full((200_000, 2), 0.1)).tolist() == pytest.approx([20_000] * 2, rel=5e-5)


def test_batch_norm_centres_a_long_batch():
    x = tensor(np.random.default_rng(0).random((400_000, 2), np.float32) + 100)
    result = F.batch_norm(x, None, None, training=True, eps=1e-12).double()
    assert result.mean(0).tolist() == pytest.approx([0, 0], abs=1e-3)
    assert result.std(0).tolist() == pytest.approx([1, 1], abs=1e-4)


def test_a_float16_bias_gets_the_gradient_of_every_row():
    assert bias_gradient(aiograd.ones(4096, 2).half()).tolist() == [4096, 4096]


@pytest.mark.parametrize(("reduce", "slope"), [(aiograd.mean, 1), (aiograd.var, 2)])
def test_a_scaled_float16_loss_is_shared_out_exactly_among_many(reduce, slope):
    x = tensor(np.resize(np.float16([1, -1]), 1_000_000), requires_grad=True)
    reduce(x).backward(tensor(10_000.0).half())
    assert x.grad[0].item() == pytest.approx(slope / 100, rel=1e-3)


def test_float16_dropout_takes_a_scale_that_float16_cannot_hold():
    x = aiograd.full((1_000_000,), 2.0**-10, dtype=aiograd.float16, requires_grad=True)
    aiograd.manual_seed(0)
    result = F.dropout(x, 1 - 2.0**-17)
    result.backward(x.detach())
    assert result.unique().tolist() == x.grad.unique().tolist() == [0, 128]
