"""A draw moves with its parameters as a quantile does. SciPy's CDFs say how that is."""

import numpy as np
import pytest
from scipy import special, stats

import aiograd as ag
from aiograd import distributions as D

CONCENTRATIONS = [0.003, 0.05, 0.7, 1.0, 3.0, 40.0, 2e3, 1e5]


def leaf(value, count=40):
    ag.manual_seed(0)
    return ag.full((count,), value, dtype=ag.float64, requires_grad=True)


def quantile_slope(family, at, x, step):
    """By the smaller tail, which has the more digits."""

    def change(tail):
        return sum(
            weight * getattr(family(at + k * step), tail)(x) for k, weight in {-2: 1, -1: -8, 1: 8, 2: -1}.items()
        )

    return np.where(family(at).cdf(x) < 0.5, -change("cdf"), change("sf")) / (12 * step * family(at).pdf(x))


def step_for(a):
    return 1e-3 * min(a, a**0.5)


@pytest.mark.parametrize("a", CONCENTRATIONS)
def test_gamma(a):
    x = D.Gamma(concentration := leaf(a), 2.0).rsample()
    (found,), x = ag.autograd.grad(x.sum(), concentration), x.detach().numpy()
    expected = quantile_slope(lambda a: stats.gamma(a, scale=0.5), a, x[x > 1e-200], step_for(a))
    np.testing.assert_allclose(found.numpy()[x > 1e-200], expected, rtol=1e-6)


@pytest.mark.parametrize("b", [0.05, 1.0, 30.0, 1e5])
@pytest.mark.parametrize("a", CONCENTRATIONS)
def test_beta(a, b):
    x = D.Beta(*(leaves := [leaf(a), leaf(b)])).rsample()
    found, x = ag.autograd.grad(x.sum(), leaves), x.detach().numpy()
    inside = (x > 1e-200) & (x < 1 - 1e-9)
    by_a = quantile_slope(lambda a: stats.beta(a, b), a, x[inside], step_for(a))
    by_b = quantile_slope(lambda b: stats.beta(a, b), b, x[inside], step_for(b))
    assert inside.any() and all(each.isfinite().all() for each in found)
    np.testing.assert_allclose([each.numpy()[inside] for each in found], [by_a, by_b], rtol=1e-5)


@pytest.mark.parametrize("df", [0.3, 1.0, 5.0, 300.0])
def test_student_t(df):
    x = D.StudentT(degrees := leaf(df)).rsample()
    (found,) = ag.autograd.grad(x.sum(), degrees)
    np.testing.assert_allclose(found, quantile_slope(stats.t, df, x.detach().numpy(), 1e-3 * df), rtol=1e-5)


@pytest.mark.parametrize("scale", [0.01, 1.0, 1e4])
def test_dirichlet_draws_have_the_gradient_of_the_mean_on_average(scale):
    a = (leaf(scale, 3000)[:, None] * ag.tensor([1.0, 2.0, 5.0])).detach().requires_grad_()
    d, weights = D.Dirichlet(a), ag.tensor([1.0, -2.0, 0.5])
    found, expected = (ag.autograd.grad((x * weights).sum(), a)[0].numpy() for x in (d.rsample(), d.mean))
    assert (abs(found.mean(0) - expected[0]) < 4 * found.std(0) / 3000**0.5).all()


@pytest.mark.parametrize("a", CONCENTRATIONS)
def test_the_gamma_cdf(a):
    x = stats.gamma(a).ppf([1e-30, 1e-6, 0.2, 0.5, 0.9, 0.999, 1 - 1e-9])
    x = np.array([0, *x[x > 1e-300], a, a + 1, a + 1.001, np.inf])
    np.testing.assert_allclose(D.Gamma(leaf(a, 1).detach(), 1).cdf(ag.tensor(x)), special.gammainc(a, x), rtol=1e-8)


@pytest.mark.parametrize("values", [([0.4, 3.0], 1.5, [[0.2], [4.0]]), (2.0, 0.5, 1.0)])
def test_the_gamma_cdf_has_a_gradient_for_everything(values):
    tensors = [ag.tensor(x, dtype=ag.float64, requires_grad=True) for x in values]
    assert ag.autograd.gradcheck(lambda a, rate, x: D.Gamma(a, rate).cdf(x), tensors, check_forward_ad=True)


@pytest.mark.parametrize("family", [D.Gamma, D.Beta, D.StudentT])
def test_a_single_number_is_a_batch_of_one(family):
    def gradient(pick):
        a = leaf(2.0, 1)
        return ag.autograd.grad(family(pick(a), 3).rsample().sum(), a)[0]

    assert gradient(lambda a: a[0]).allclose(gradient(lambda a: a))


def test_tiny_concentrations_in_float32_give_finite_densities():
    ag.manual_seed(0)
    for d in (D.Gamma(1e-4, 10), D.Beta(1e-4, 1e-4), D.Dirichlet(ag.full((4,), 1e-4))):
        assert d.log_prob(d.sample((200,))).isfinite().all()
    assert 0.4 < D.Beta(1e-4, 1e-4).sample((1000,)).mean() < 0.6


def test_forward_mode_agrees_and_a_second_derivative_is_refused():
    def draw(a):
        ag.manual_seed(0)
        return D.Gamma(a, 1).rsample()

    a = leaf(2.0, 3)
    (first,) = ag.autograd.grad(draw(a).sum(), a, create_graph=True)
    assert ag.func.jvp(draw, (a.detach(),), (ag.ones_like(a),))[1].allclose(first)
    with pytest.raises(NotImplementedError, match="has no derivative"):
        first.sum().backward()
