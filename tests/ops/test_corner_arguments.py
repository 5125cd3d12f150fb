"""Arguments at the limit of what an op takes, and just past it."""

import math

import numpy as np
import pytest

import aiograd
from aiograd import ones, tensor
from aiograd.nn import functional


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_a_quantile_that_falls_on_an_element_is_that_element(interpolation):
    x = aiograd.arange(11.0)
    assert x.quantile(tensor([0.1, 0.3, 0.7, 0.9]), interpolation=interpolation).tolist() == [1, 3, 7, 9]
    assert aiograd.arange(101.0).quantile(0.29, interpolation=interpolation).item() == 29


@pytest.mark.parametrize("product", [aiograd.prod, lambda x: x.cumprod(0)[-1]])
def test_the_gradient_of_a_subnormal_product_has_all_its_digits(product):
    x = tensor([1e-30, 1e-14], requires_grad=True)
    product(x).backward()
    np.testing.assert_allclose(x.grad.numpy(), [1e-14, 1e-30], rtol=1e-6)


def test_logcumsumexp_gives_its_gradient_to_an_infinite_term():
    x = tensor([1, math.inf, 2], requires_grad=True)
    x.logcumsumexp(0).sum().backward()
    assert x.grad.tolist() == [1, 2, 0]


def test_an_empty_vector_stays_in_the_graph_of_cat():
    start = aiograd.zeros(0, requires_grad=True)
    joined = aiograd.cat([start, ones(2, 3)], -1)
    joined.sum().backward()
    assert (joined.shape, start.grad.shape) == ((2, 3), (0,))


def test_negative_zero_keeps_its_sign():
    assert tensor([0.0, -0.0]).digamma().tolist() == [-math.inf, math.inf]
    assert functional.pad(ones(1), (1, 0), value=-0.0).signbit().tolist() == [True, False]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ones(2).uniform_(0, math.inf), RuntimeError, "uniform_: .* 0.0 to inf"),
        (lambda: ones(2).half().uniform_(-6e4, 6e4), RuntimeError, "too wide for float16"),
        (lambda: aiograd.repeat_interleave(tensor([1, 2]), output_size=7), RuntimeError, "7, but .* add up to 3"),
        (lambda: aiograd.repeat_interleave([1, 2], 2), TypeError, "repeat_interleave: input"),
        (lambda: aiograd.bucketize(ones(2, 2), ones(2, 2)), RuntimeError, r"bucketize: .* \(2, 2\)"),
        (lambda: aiograd.searchsorted(ones(2), 1, sorter=tensor([0])), RuntimeError, r"\(2,\), got \(1,\)"),
        (lambda: aiograd.bincount(tensor([1, -4])), RuntimeError, "bincount: the least value, -4"),
        (lambda: aiograd.zeros(2, size=(3,)), TypeError, "zeros: got both"),
        (lambda: aiograd.zeros_like(ones(2), shape=3), TypeError, "zeros_like: unexpected keyword 'shape'"),
        (lambda: ~ones(2), TypeError, "bitwise_not: float32 .* logical_not"),
        (lambda: aiograd.digamma(1.0), TypeError, "digamma: input"),
        (lambda: ones(2, 3).logdet(), RuntimeError, "logdet: input must be a square"),
        (lambda: aiograd.linalg.matrix_power(ones(2, 2).long(), -1), RuntimeError, "matrix_power: .* int64"),
        (lambda: functional.avg_pool2d(ones(1, 2, 2), 2, divisor_override=2.5), TypeError, "divisor_override .* 2.5"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_a_matrix_of_one_zero_does_not_hide_what_is_not_finite(odd):
    column, zero = tensor([[odd], [1.0]]), aiograd.zeros(1, 1)
    for result in (column @ zero, zero @ column.T, functional.linear(column, zero)):
        np.testing.assert_array_equal(result.view(-1).numpy(), [math.nan, 0])


@pytest.mark.parametrize(
    ("function", "value", "slope"),
    [
        (lambda x: functional.leaky_relu(x, 2.0**17), -128, math.inf),
        (lambda x: functional.softplus(-x, 2.0**17), 2.0**-10, -1),
        (lambda x: functional.huber_loss(x * 1024, x.new_zeros(1), delta=2.0**17), 0.5, -1024),
    ],
)
def test_an_option_is_not_rounded_to_float16(function, value, slope):
    x = tensor([-(2.0**-10)], dtype=aiograd.float16, requires_grad=True)
    result = function(x)
    result.backward()
    assert (result.dtype, result.item(), x.grad.item()) == (aiograd.float16, value, slope)


def test_nan_to_num_keeps_the_extremes_of_float16():
    assert tensor([math.inf, math.nan]).half().nan_to_num(0.1).tolist() == [65504, float(np.float16(0.1))]


def test_a_line_of_nan_does_not_spoil_the_gradient_of_the_share():
    share = aiograd.tensor(0.25, requires_grad=True)
    found = aiograd.nanquantile(aiograd.tensor([[np.nan] * 3, [1, np.nan, 5]]), share, 1)
    found[1].backward()
    assert found[0].isnan() and found[1] == 2 and share.grad == 4
