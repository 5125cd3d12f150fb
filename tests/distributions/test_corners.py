"""Impossible outcomes, bad input, subclasses, and weights that change under a distribution."""

import math

import pytest

import aiograd as ag
from aiograd import distributions as D
from aiograd._ops.random import poisson
from aiograd.distributions import constraints, kl
from aiograd.distributions.utils import broadcast_all, lazy_property

t, INF = ag.tensor, math.inf


def test_a_masked_logit_is_never_drawn_and_spoils_no_gradient():
    logits = t([0.5, -INF, 1.0], requires_grad=True)
    d, without = D.Categorical(logits=logits), D.Categorical(logits=logits[::2])
    assert 1 not in d.sample((300,)) and d.log_prob(t(1)) == -INF
    found = d.entropy() + d.log_prob(t(2)) + D.kl_divergence(d, D.Categorical(logits=2 * logits))
    expected = without.entropy() + without.log_prob(t(1))
    expected = expected + D.kl_divergence(without, D.Categorical(logits=2 * logits[::2]))
    assert found.allclose(expected)
    assert ag.autograd.grad(found, logits)[0].allclose(ag.autograd.grad(expected, logits)[0], atol=1e-6)
    assert D.kl_divergence(D.Categorical(ag.ones(3)), d) == INF


def test_certain_outcomes():
    logits = t([-INF, INF], requires_grad=True)
    certain = D.Bernoulli(logits=logits)
    assert certain.log_prob(t([[0], [1]])).tolist() == [[0, -INF], [-INF, 0]]
    assert certain.entropy().tolist() == [0, 0] == ag.autograd.grad(certain.entropy().sum(), logits)[0].tolist()
    assert D.Bernoulli(t([0.0, 1.0])).sample((50,)).mean(0).tolist() == [0, 1]
    found = D.kl_divergence(D.Bernoulli(t([0.0, 1, 0, 0.5])), D.Bernoulli(t([0.0, 1, 1, 0])))
    assert found.tolist() == [0, 0, INF, INF]
    rate = t(0.0, requires_grad=True)
    assert ag.autograd.grad(D.Poisson(rate).log_prob(t(0)), rate)[0] == -1
    assert D.kl_divergence(D.Poisson(rate), D.Poisson(2)) == 2


def test_enumerated_outcomes_have_all_the_probability():
    for d in (D.Bernoulli(t([0.2, 0.9])), D.Categorical(ag.ones(2, 3)), D.OneHotCategorical(logits=ag.eye(2, 4))):
        assert d.log_prob(d.enumerate_support()).exp().sum(0).allclose(ag.ones(2))
        assert d.enumerate_support(expand=False).shape[1] == 1


def test_a_straight_through_draw_has_the_gradient_of_the_probabilities():
    logits = t([0.0, 1.0], requires_grad=True)
    draw = D.OneHotCategoricalStraightThrough(logits=logits).rsample()
    assert sorted(draw.tolist()) == [0, 1]
    assert ag.autograd.grad(draw[0], logits)[0].allclose(ag.autograd.grad(logits.softmax(0)[0], logits)[0])


def test_a_uniform_draw_stays_below_the_open_end():
    assert D.Uniform(2.0**23, 2.0**23 + 1).sample((50,)).max() == 2**23


def test_poisson_follows_its_generator_and_refuses_bad_rates():
    first, second = (poisson(ag.full((20,), 50.0), ag.Generator().manual_seed(3)) for _ in range(2))
    assert first.equal(second) and first.dtype == ag.float32 and 40 < first.mean() < 60
    with pytest.raises(RuntimeError, match=r"poisson: rates .* from -1\.0"):
        poisson(t([-1.0]))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: D.Normal(0, t([1.0, -2.0])), r"Normal: scale \(shape \(2,\)\) .*lower_bound=0.0.* \[-2\.\]"),
        (lambda: D.Normal(ag.full((9,), math.nan), 1), r"loc .*\[nan, nan, nan, nan\] and 5 more"),
        (lambda: D.Normal([0.0], 1), "got list"),
        (lambda: D.LogNormal(0, 0), "LogNormal: scale"),
        (lambda: D.Chi2(-3), r"Chi2: df .*-3"),
        (lambda: D.Beta(1, 0), "concentration0"),
        (lambda: D.Uniform(2, 1), r"low .*upper_bound=1.0"),
        (lambda: D.Dirichlet(t([[1.0, 1.0], [1.0, 0.0]])), r"\[\[1\., 0\.\]\]"),
        (lambda: D.Bernoulli(), "neither"),
        (lambda: D.Categorical(t([1.0]), t([1.0])), "both"),
        (lambda: D.Categorical(t([-1.0, -3.0])), "probs"),
        (lambda: D.Categorical(logits=t([-INF, -INF])), "logits"),
        (lambda: D.Categorical(t([1.0, 1.0])).log_prob(t([0, 2])), r"the value .*\[2\]"),
        (lambda: D.Poisson(1).log_prob(t(0.5)), r"0\.5"),
        (lambda: D.Normal(0, 1).log_prob(1.0), "must be a tensor"),
        (lambda: D.Normal(ag.zeros(2), 1).log_prob(ag.zeros(3)), r"\(3,\).*\(2,\)"),
        (lambda: D.Dirichlet(ag.ones(2)).log_prob(t(1.0)), "event shape"),
        (lambda: D.MultivariateNormal(ag.zeros(2), t([[[1.0, 0], [0, 1]], [[1, 2], [2, 1]]])), r"\[\[\[1\., 2"),
        (lambda: D.MultivariateNormal(ag.zeros(2), scale_tril=ag.ones(2, 2)), "scale_tril"),
        (lambda: D.MultivariateNormal(ag.zeros(3), ag.eye(2)), r"\(3,\) and \(2, 2\)"),
        (lambda: D.Independent(D.Normal(0, 1), 1), "from 0 to 0"),
        (lambda: D.MixtureSameFamily(D.Categorical(ag.ones(2)), D.Normal(ag.zeros(3), 1)), "same size"),
        (lambda: D.TransformedDistribution(D.Normal(0, 1), D.SoftmaxTransform()), "1 or more dimensions"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_validation_can_be_turned_off():
    assert D.Exponential(1, validate_args=False).expand((2,)).log_prob(t(-1.0)).tolist() == [1, 1]
    D.Distribution.set_default_validate_args(False)
    try:
        assert D.Normal(0, -1).scale == -1
        with pytest.raises(ValueError, match="scale"):
            D.Normal(0, -1, validate_args=True)
    finally:
        D.Distribution.set_default_validate_args(True)


@pytest.mark.one_loop
async def test_validation_holds_under_vmap_and_in_a_replay():
    def score(scale):
        return D.Normal(0, scale).log_prob(t(1.0)) + D.Gamma(scale, 1).rsample() + D.Poisson(scale).sample()

    with pytest.raises(ValueError, match=r"scale .*\[-3\.\]"):
        ag.func.vmap(score)(t([1.0, -3.0]))
    fast = ag.capture(score)
    await fast.warm_up(t(1.0))
    ag.manual_seed(0)
    replayed = fast(t(2.0))
    ag.manual_seed(0)
    assert replayed.allclose(score(t(2.0))) and fast.statistics().replays == 1
    with pytest.raises(ValueError, match=r"scale .*\[-3\.\]"):
        fast(t(-3.0))


@pytest.mark.one_loop
@pytest.mark.parametrize(
    "build", [lambda w: D.Normal(ag.zeros(2), w), lambda w: D.Bernoulli(w).expand((2,)), lambda w: D.LogNormal(w, 1)]
)
async def test_a_distribution_follows_the_steps_of_its_weight(build):
    weight = ag.nn.Parameter(t(0.3))
    kept, optimizer = build(weight), ag.optim.SGD([weight], lr=0.001)
    with ag.no_grad():
        kept.log_prob(t(1.0))
    for _ in range(2):
        (expected,) = ag.autograd.grad(build(weight).log_prob(t(1.0)).sum(), weight)
        await kept.log_prob(t(1.0)).sum().backward_async()
        assert weight.grad.equal(expected)
        await optimizer.step_async()
        optimizer.zero_grad()


def test_repr():
    assert repr(D.Normal(0, 1)) == "Normal(loc: 0.0, scale: 1.0)"
    assert (
        repr(D.Independent(D.Bernoulli(logits=ag.ones(2)), 1)) == "Independent(Bernoulli(logits: aiograd.Size([2])), 1)"
    )


class Rayleigh(D.Distribution):
    arg_constraints = {"scale": constraints.positive, "square": constraints.positive}
    support = constraints.positive

    def __init__(self, scale, validate_args=None):
        (self.scale,) = broadcast_all(scale)
        super().__init__(self.scale.shape, validate_args=validate_args)

    @lazy_property
    def square(self):
        return self.scale**2

    def rsample(self, sample_shape=()):
        return self.scale * (-2 * ag.rand(self._extended_shape(sample_shape)).log()).sqrt()

    def log_prob(self, value):
        self._validate_sample(value)
        return (value / self.square).log() - value**2 / (2 * self.square)


def test_a_subclass_gets_validation_sampling_and_a_lazy_property_with_history():
    d = Rayleigh(t([1.0, 2.0], requires_grad=True))
    assert repr(d) == "Rayleigh(scale: aiograd.Size([2]))" and not d.sample((3,)).requires_grad
    with ag.no_grad():
        square = d.square
    assert d.square is square and d.log_prob(t(1.0)).requires_grad
    with pytest.raises(ValueError, match="Rayleigh: the value"):
        d.log_prob(t(-1.0))
    with pytest.raises(ValueError, match="Rayleigh: scale"):
        Rayleigh(0)
    with pytest.warns(UserWarning, match="arg_constraints"):
        D.Distribution()


class Standard(D.Normal):
    def __init__(self):
        super().__init__(0, 1)


def test_a_subclass_with_its_own_init_must_define_expand():
    with pytest.raises(NotImplementedError, match="define expand"):
        Standard().expand((2,))
    assert D.Normal.expand(Standard(), (2,), _instance=Standard.__new__(Standard)).loc.shape == (2,)


def test_the_most_specific_divergence_is_used(monkeypatch):
    monkeypatch.setattr(kl, "_formulas", dict(kl._formulas))
    assert D.kl_divergence(Standard(), Standard()) == 0
    D.register_kl(Standard, D.Normal)(lambda p, q: 1)
    assert D.kl_divergence(Standard(), Standard()) == 1
    D.register_kl(D.Normal, Standard)(lambda p, q: 2)
    with pytest.warns(RuntimeWarning, match=r"register_kl\(Standard, Standard\)"):
        assert D.kl_divergence(Standard(), Standard()) == 1
    with pytest.raises(NotImplementedError, match="from Standard to Rayleigh"):
        D.kl_divergence(Standard(), Rayleigh(1))


def test_float16_parameters_are_summed_and_clamped_in_float32():
    assert D.Categorical(ag.ones(5000, dtype=ag.float16)).entropy().item() == pytest.approx(math.log(5000), 2e-3)
    shares = D.Dirichlet(ag.full((4,), 30_000, dtype=ag.float16))
    assert shares.mean.tolist() == shares.mode.tolist() == [0.25] * 4 and shares.mean.dtype == ag.float16
    assert D.Dirichlet(ag.full((2,), 100, dtype=ag.float16)).variance[0].item() == pytest.approx(0.25 / 201, 2e-3)
