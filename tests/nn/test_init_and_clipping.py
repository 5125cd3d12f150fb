"""Initial weights, gradient clipping, and parameters as one vector."""

import math

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn
from aiograd.nn import init
from aiograd.nn.utils import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
    parameters_to_vector,
    vector_to_parameters,
)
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


@pytest.mark.parametrize(("limit", "order", "norm"), [(1, 2, 13), (20, 2, 13), (1, "inf", 12)])
def test_clipping_in_two_calls(limit, order, norm):
    a, b, _ = parameters = with_grads([3, -4], [12])
    total = get_total_norm(iter([a.grad, b.grad, ag.ones(0)]), order)
    clip_grads_with_norm_(iter(parameters), limit, total)
    assert total.item() == pytest.approx(norm)
    assert a.grad.tolist() + b.grad.tolist() == pytest.approx(np.array([3, -4, 12]) * min(1, limit / norm))


def test_the_total_norm_is_of_the_tensors_themselves():
    total = get_total_norm(leaf(3, 4))
    assert (total.item(), total.requires_grad, get_total_norm([]).item()) == (5, False, 0)
    with pytest.raises(RuntimeError, match=r"get_total_norm.*non-finite \(nan\)"):
        get_total_norm([leaf(math.nan)], error_if_nonfinite=True)


CLIPS = pytest.mark.parametrize(
    "clip",
    [
        lambda given: clip_grad_norm_(given, 1),
        lambda given: clip_grad_value_(given, 1),
        lambda given: clip_grads_with_norm_(given, 1, ag.tensor(5.0)),
    ],
)


@CLIPS
def test_clipping_gradients_in_place_of_parameters_warns_at_the_call(clip):
    w = leaf(3, 4)
    grads = ag.autograd.grad((w * w).sum(), [w])
    for given in (grads, grads[0], {"w": grads[0]}):
        with pytest.warns(UserWarning, match=r"nothing was clipped.*clamp") as caught:
            clip(given)
        assert [each.filename for each in caught] == [__file__]
    assert grads[0].tolist() == [6, 8]


def test_the_norm_of_a_dict_is_that_of_its_values():
    w, unused = leaf(3, 4), leaf(1)
    assert get_total_norm({w: ag.tensor([0.0, 2.0]), unused: None}).item() == 2
    assert get_total_norm({"w": w}).item() == 5
    for guard in (get_total_norm, lambda grads, **options: clip_grad_norm_(grads, 1, **options)):
        with pytest.raises(RuntimeError, match="non-finite"):
            guard({w: ag.tensor([np.nan, 0.0])}, error_if_nonfinite=True)


@CLIPS
def test_clipping_takes_the_values_of_a_dict(clip):
    listed, named, keyed = leaf(0, 0), leaf(0, 0), leaf(0, 0)
    listed.grad, named.grad, keyed.grad, grad = (ag.tensor([3.0, 4.0], dtype=ag.float64) for _ in range(4))
    for given in [listed], {"w": named}, {keyed: grad}:
        clip(given)
    assert named.grad.tolist() == grad.tolist() == listed.grad.tolist() != [3, 4]
    assert keyed.grad.tolist() == [3, 4]


@CLIPS
def test_parameters_without_gradients_are_no_cause_to_warn(clip):
    for given in ([], [leaf(1.0), ag.ones(1)], nn.Linear(1, 1).requires_grad_(False).parameters()):
        clip(given)


def test_parameters_go_to_a_vector_and_back():
    parameters = [nn.Parameter(ag.tensor([[1.0, 2.0], [3.0, 4.0]]).T), nn.Parameter(ag.tensor(5.0))]
    vector = parameters_to_vector(iter(parameters))
    (vector * vector).sum().backward()
    assert (vector.tolist(), parameters[1].grad.item()) == ([1, 3, 2, 4, 5], 10)
    vector_to_parameters(-vector, iter(parameters))
    assert [each.tolist() for each in parameters] == [[[-1, -3], [-2, -4]], -5]
    assert all(each.is_leaf and each.requires_grad for each in parameters)


@pytest.mark.parametrize(
    ("vector", "words"),
    [(ag.zeros(2), r"\(3,\), got \(2,\)"), (ag.zeros(3, 1), "shape"), (ag.zeros(3).long(), "int64")],
)
def test_a_vector_that_does_not_fit_changes_nothing(vector, words):
    parameters = [ag.ones(2), leaf(1.0)]
    with pytest.raises(RuntimeError, match=words):
        vector_to_parameters(vector, parameters)
    assert [each.tolist() for each in parameters] == [[1, 1], [1]]


def test_a_vector_needs_parameters_on_one_device():
    with pytest.raises(TypeError, match="cpu and cpu:1"):
        parameters_to_vector([leaf(1.0), leaf(1.0, device="cpu:1")])
    with pytest.raises(ValueError, match="empty"):
        parameters_to_vector([])
