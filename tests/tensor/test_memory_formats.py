import pytest

import aiograd as ag
from aiograd import nn

LAST = {"memory_format": ag.channels_last}


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.contiguous(**LAST),
        lambda x: x.clone(**LAST),
        lambda x: x.to(ag.float64, **LAST),
        lambda x: x.to(**LAST).clone(),
    ],
)
def test_channels_last_keeps_values_and_gradients(make):
    x = ag.randn(2, 3, 4, 5, requires_grad=True)
    y = make(x)
    assert y.stride() == (60, 1, 15, 3) and y.is_contiguous(**LAST) and not y.is_contiguous()
    assert y.contiguous(**LAST) is y and y.clone(memory_format=ag.contiguous_format).is_contiguous()
    y.mul_(2).sum().backward()
    assert y.tolist() == (2 * x).tolist() and (x.grad == 2).all()


def test_factories_and_modules_take_it():
    x = ag.empty(2, 3, 4, 5, requires_grad=True, **LAST)
    assert x.is_leaf and ag.zeros_like(x, memory_format=ag.preserve_format).stride() == x.stride() == (60, 1, 15, 3)
    assert nn.Conv2d(2, 3, 2).to(**LAST).weight.is_contiguous(**LAST)
    with pytest.raises(RuntimeError, match="needs 4 dimensions"):
        ag.ones(2).contiguous(**LAST)
    with pytest.raises(TypeError, match="memory_format"):
        ag.ones(2).clone(memory_format="channels_last")
