"""Distributions on a GPU give what they give on the host."""

import pytest

import aiograd as ag
from tests.distributions.cases import built, leaves


@pytest.mark.parametrize(
    "name", ["Gamma", "Beta", "StudentT", "Poisson", "OneHot-probs", "MultivariateNormal-precision", "Mixture"]
)
def test_a_draw_and_its_log_prob(cupy, name):
    def outcome(device):
        ag.manual_seed(0)
        tensors = leaves(ag, name)
        d = built(ag, name, [each.to(device) for each in tensors])
        score = d.log_prob(d.rsample() if d.has_rsample else d.sample()).sum()
        assert score.device.type == device
        return score.cpu(), *ag.autograd.grad(score, tensors)

    assert all(one.allclose(other) for one, other in zip(outcome("cuda"), outcome("cpu"), strict=True))


def test_a_wrong_value_is_named(cupy):
    with pytest.raises(ValueError, match=r"scale .*\[-2\.\]"):
        ag.distributions.Normal(0, ag.tensor([1.0, -2.0], device="cuda"))
