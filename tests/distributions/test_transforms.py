"""Transforms, and the constraints that they map onto."""

import copy
import math
import pickle

import pytest

import aiograd as ag
from aiograd import distributions as D
from aiograd.distributions import constraints as C
from tests.distributions.cases import NUMBERS, ROOT, TRANSFORMS


def t(values):
    return ag.tensor(values, dtype=ag.float64)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inverse_jacobian_shapes_and_copies(name):
    build, values = TRANSFORMS[name]
    transform, x = build(D, t), t(values)
    y = transform(x)
    assert transform.codomain.check(y).all() and transform(transform.inv(y)).allclose(y)
    assert transform.forward_shape(x.shape) == y.shape and transform.inverse_shape(y.shape) == x.shape
    assert transform.inv.inv is transform and transform.with_cache(1)(x).equal(y)
    for other in (pickle.loads(pickle.dumps(transform)), copy.deepcopy(transform)):
        assert other(x).equal(y) and (other == transform or name == "Cdf")
    if transform.bijective and x.numel() == y.numel():
        jacobian = ag.func.jacrev(transform)(x).reshape(x.numel(), -1)
        assert transform.log_abs_det_jacobian(x, y).sum().allclose(jacobian.slogdet()[1])
        assert transform.inv.log_abs_det_jacobian(y, x).allclose(-transform.log_abs_det_jacobian(x, y))


def test_a_cache_inverts_what_has_rounded_away():
    squashed = D.TransformedDistribution(D.Normal(30, 1), D.TanhTransform(cache_size=1))
    assert (action := squashed.sample()) == 1 and squashed.log_prob(action).isfinite()


def test_a_cache_drops_no_gradient():
    loc = ag.tensor(1.0, requires_grad=True)
    d = D.TransformedDistribution(D.Normal(0, 1), D.AffineTransform(loc, 1, cache_size=1))
    value = d.sample()
    assert ag.autograd.grad(d.log_prob(value), loc)[0].allclose(value - 1)


@pytest.mark.one_loop
async def test_a_cache_knows_of_steps_and_writes():
    weight, transform = ag.nn.Parameter(t(0.0)), D.ExpTransform(cache_size=1)
    assert transform(weight) is transform(weight)
    transform(weight).backward()
    await ag.optim.SGD([weight], lr=1).step_async()
    assert transform(weight).item() == pytest.approx(math.exp(-1))
    assert transform.inv(transform(t(0.0)).mul_(math.e)).item() == pytest.approx(1)


@pytest.mark.parametrize(
    "constraint",
    [
        *(C.real, C.real_vector, C.positive, C.nonnegative, C.unit_interval, C.simplex, C.less_than(-2)),
        *(C.interval(t([3.0, 4.0, 5.0]), 6), C.half_open_interval(-1, 0), C.independent(C.greater_than(9), 2)),
        *(C.cat([C.positive, C.less_than(0)], -1, [1, 2]), C.stack([C.positive, C.less_than(0)])),
    ],
    ids=repr,
)
def test_both_registries_map_onto_a_constraint(constraint):
    assert D.biject_to(constraint).bijective
    for registry in (D.biject_to, D.transform_to):
        assert constraint.check(registry(constraint)(t(NUMBERS))).all()
    assert not constraint.check(t(NUMBERS) * math.nan).any()


@pytest.mark.parametrize("constraint", [C.lower_cholesky, C.positive_definite, C.positive_semidefinite], ids=repr)
def test_matrices_have_a_transform_but_no_bijection(constraint):
    matrices = ag.cat([D.transform_to(constraint)(t(ROOT)), t(ROOT)[:1], -ag.eye(3)[None], t(ROOT)[:1] * math.nan])
    assert constraint.check(matrices).tolist() == [True, True, False, False, False]
    with pytest.raises(NotImplementedError):
        D.biject_to(constraint)


def test_a_dependent_constraint_cannot_be_checked():
    assert C.is_dependent(D.Uniform.support) and D.Categorical.support.is_discrete
    assert C.dependent(event_dim=1).event_dim == 1 and not C.is_dependent(D.Uniform(0, 1).support)
    with pytest.raises(ValueError, match="depends"):
        C.dependent.check(t(0.0))
