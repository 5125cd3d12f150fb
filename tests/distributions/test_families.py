"""What holds for every family."""

import copy
import pickle

import numpy as np
import pytest

import aiograd as ag
from tests.distributions.cases import FAMILIES, built, leaves

for_families = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(autouse=True)
def seeded():
    ag.manual_seed(0)


def plain(name, dtype="float64"):
    return built(ag, name, [each.detach() for each in leaves(ag, name, dtype)])


def agrees_on_average(draws, expected):
    draws = draws.numpy()
    return (abs(draws.mean(0) - expected.numpy()) <= 5 * draws.std(0) / len(draws) ** 0.5 + 1e-9).all()


@for_families
def test_draws_have_the_moments_and_the_entropy(name):
    d = plain(name)
    draws = d.sample((3000,))
    assert draws.shape == (3000, *d.batch_shape, *d.event_shape) and d.support.check(draws).all()
    if name.startswith("Categorical"):
        assert agrees_on_average(ag.nn.functional.one_hot(draws, 3), d.probs)
    elif not name.startswith("Transformed"):
        assert agrees_on_average(draws, d.mean) and agrees_on_average((draws - d.mean) ** 2, d.variance)
    if not name.startswith(("Transformed", "Mixture", "Poisson")):
        assert agrees_on_average(-d.log_prob(draws), d.entropy())


@for_families
def test_log_prob_has_the_right_gradient(name):
    value = plain(name).sample((2,))
    assert ag.autograd.gradcheck(lambda *tensors: built(ag, name, tensors).log_prob(value), leaves(ag, name))


@for_families
def test_float32_stays_and_expanding_and_copying_change_nothing(name):
    d = plain(name, "float32")
    value = d.sample()
    expected = d.log_prob(value)
    assert expected.dtype == ag.float32 and expected.shape == d.batch_shape
    assert value.dtype == (ag.int64 if name.startswith("Categorical") else ag.float32)
    assert d.sample((0,)).shape == (0, *value.shape) and d.log_prob(d.sample((0,))).shape == (0, *d.batch_shape)
    for other in (pickle.loads(pickle.dumps(d)), copy.deepcopy(d)):
        assert other.log_prob(value).equal(expected) and repr(other) == repr(d)
    wide = d.expand((4, *d.batch_shape))
    assert type(wide) is type(d) and wide.sample((2,)).shape == (2, 4, *value.shape)
    assert wide.log_prob(value).shape == wide.batch_shape and wide.log_prob(value).allclose(expected, atol=1e-5)


@for_families
def test_log_prob_works_under_vmap_and_grad(name):
    tensors, values = leaves(ag, name), plain(name).sample((2,))

    def total(tensors, value):
        return built(ag, name, tensors).log_prob(value).sum()

    expected = ag.autograd.grad(total(tensors, values[1]), tensors)
    stacked = [ag.stack([each, each]).detach() for each in tensors]
    found = ag.func.vmap(ag.func.grad(total))(stacked, values)
    assert all(rows[1].allclose(each) for rows, each in zip(found, expected, strict=True))


@for_families
def test_a_captured_draw_and_its_log_prob_are_the_eager_ones(name):
    tensors = leaves(ag, name)

    def score(*tensors):
        d = built(ag, name, tensors)
        return d.log_prob(d.rsample() if d.has_rsample else d.sample()).sum()

    def outcome(function):
        ag.manual_seed(1)
        return (result := function(*tensors)), *ag.autograd.grad(result, tensors)

    with ag.Engine(deterministic=True).use():
        fast = ag.capture(score)
        fast(*tensors), fast(*tensors)
        assert all(one.allclose(other) for one, other in zip(outcome(fast), outcome(score), strict=True))
    assert fast.statistics().replays == 1, fast.statistics()


@pytest.mark.parametrize("name", ["Gamma", "Dirichlet", "StudentT", "Poisson", "Categorical-probs", "Mixture"])
def test_vmap_decides_whether_examples_share_a_draw(name):
    stacked = [ag.stack([each, each]).detach() for each in leaves(ag, name)]
    for randomness in ("same", "different"):
        first, second = ag.func.vmap(lambda x: built(ag, name, x).sample((20,)), randomness=randomness)(stacked)
        assert first.equal(second) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        ag.func.vmap(lambda x: built(ag, name, x).sample())(stacked)


def test_a_checkpoint_draws_the_same_again():
    (a,), grads = leaves(ag, "Chi2"), []
    for call in (lambda f, x: f(x), lambda f, x: ag.utils.checkpoint.checkpoint(f, x, use_reentrant=False)):
        ag.manual_seed(2)
        grads += ag.autograd.grad(call(lambda x: ag.distributions.Gamma(x, 1).rsample().square(), a).sum(), a)
    assert np.array_equal(*grads)
