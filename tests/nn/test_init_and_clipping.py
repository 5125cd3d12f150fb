"""Initial weights and gradient clipping."""

import math

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn
from aiograd.nn import init
from aiograd.nn.utils import clip_grad_norm_, clip_grad_value_
from tests.helpers import leaf


@pytest.fixture(autouse=True)
def seeded():
    ag.manual_seed(0)


def weight():
    """With fan_in 100 and fan_out 400."""
    return ag.empty(100, 25, 2, 2, requires_grad=True)


@pytest.mark.parametrize(
    ("make", "variance", "is_uniform"),
    [
        (lambda: init.xavier_uniform_(weight(), 2), 8 / 500, True),
        (lambda: init.xavier_normal_(weight()), 2 / 500, False),
        (lambda: init.kaiming_uniform_(weight(), a=1), 1 / 100, True),
        (lambda: init.kaiming_normal_(weight(), mode="FAN_OUT", nonlinearity="relu"), 2 / 400, False),
        (lambda: nn.Linear(100, 200).weight, 1 / 300, True),
        (lambda: nn.Conv2d(50, 100, 2, groups=2).weight, 1 / 300, True),
        (lambda: nn.GRU(30, 100).weight_ih_l0, 1 / 300, True),
        (lambda: nn.MultiheadAttention(50, 2).in_proj_weight, 2 / 200, True),
        (lambda: nn.Embedding(100, 100).weight, 1, False),
    ],
)
def test_spread(make, variance, is_uniform):
    values = make().detach().numpy()
    assert (values**2).mean() == pytest.approx(variance, rel=0.05)
    assert (abs(values).max() <= 1.0001 * math.sqrt(3 * variance)) == is_uniform


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (0, 1), (-0.001, 0), (1, 9), (-30, -6), (-1, math.inf)])
def test_a_truncated_normal_has_the_right_mean_and_spread_also_far_in_the_tail(low, high):
    values = (init.trunc_normal_(ag.empty(20_000).double(), 5, 2, 5 + 2 * low, 5 + 2 * high).numpy() - 5) / 2
    grid = np.linspace(low, min(high, 10), 100_001)
    density = np.exp(-(grid**2) / 2)
    mean = np.average(grid, weights=density)
    spread = math.sqrt(np.average((grid - mean) ** 2, weights=density))
    assert low <= values.min() and values.max() <= high
    assert (values.mean(), values.std()) == pytest.approx((mean, spread), abs=0.04 * spread)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 2, 3)])
def test_orthogonal(shape):
    matrix = init.orthogonal_(ag.empty(shape), gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


def test_constants_and_refusals():
    assert init.eye_(nn.Linear(3, 2).weight).tolist() == [[1, 0, 0], [0, 1, 0]]
    assert init.constant_(leaf(0.0), 3).item() == 3
    for call in (lambda: init.xavier_normal_(ag.ones(3)), lambda: init.kaiming_normal_(weight(), mode="fan")):
        with pytest.raises(ValueError):
            call()
    with pytest.raises(TypeError, match="orthogonal_: tensor must be a Tensor"):
        init.orthogonal_([[1.0]])


def with_grads(*grads):
    parameters = [leaf(*grad) for grad in grads]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    return [*parameters, leaf(1.0)]


@pytest.mark.parametrize(("limit", "order", "norm"), [(1, 2, 13), (20, 2, 13), (1, 1, 19), (1, math.inf, 12)])
def test_clipping_the_joint_norm(limit, order, norm):
    a, b, _ = parameters = with_grads([3, -4], [12])
    assert clip_grad_norm_(iter(parameters), limit, order).item() == pytest.approx(norm)
    assert a.grad.tolist() + b.grad.tolist() == pytest.approx(np.array([3, -4, 12]) * min(1, limit / norm))


def test_clipping_values_and_norms_that_are_not_finite():
    a, _ = with_grads([-3, 0.5, math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(a, 1, error_if_nonfinite=True)
    clip_grad_value_(a, 1)
    assert (a.grad.tolist(), clip_grad_norm_([], 1).item()) == ([-1, 0.5, 1], 0)
