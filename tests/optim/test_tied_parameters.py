"""Parameters on one memory. The expected values are those of updating each in place in turn, as PyTorch does."""

import copy

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim


def by_assigning_data(encoder):
    decoder = nn.Parameter(ag.zeros(3, 2))
    decoder.data = encoder.data.T
    return decoder


TIES = pytest.mark.parametrize(
    "tie", [lambda encoder: nn.Parameter(encoder.T), lambda encoder: nn.Parameter(encoder.data.T), by_assigning_data]
)
METHODS = pytest.mark.parametrize("method", ["step", "step_async"])


async def step(optimizer, method):
    if (pending := getattr(optimizer, method)()) is not None:
        await pending


def start():
    return np.arange(6, dtype=np.float32).reshape(2, 3)


async def assert_both_apply(encoder, decoder, method):
    optimizer, expected = optim.SGD([encoder, decoder], lr=0.5, weight_decay=0.5), start()
    for _ in range(3):
        encoder.grad, decoder.grad = ag.ones(2, 3), ag.tensor(start().T)
        await step(optimizer, method)
        for grad in (1, start()):
            expected -= 0.5 * (grad + 0.5 * expected)
        assert encoder.tolist() == decoder.T.tolist() == expected.tolist()
        assert encoder.data_ptr() == decoder.data_ptr()


@TIES
@METHODS
@pytest.mark.parametrize("copied", [False, True])
async def test_both_updates_apply_and_the_tie_stays(tie, method, copied):
    encoder = nn.Parameter(ag.tensor(start()))
    pair = encoder, tie(encoder)
    await assert_both_apply(*(copy.deepcopy(pair) if copied else pair), method)


@METHODS
async def test_a_tie_through_numpy_counts_too(method):
    array = start()
    await assert_both_apply(nn.Parameter(ag.from_numpy(array)), nn.Parameter(ag.from_numpy(array.T)), method)


@TIES
@pytest.mark.parametrize("tied_after_a_step", [False, True])
async def test_a_parameter_that_the_optimizer_does_not_have_stays_tied(tie, tied_after_a_step):
    encoder = nn.Parameter(ag.ones(2, 3) if tied_after_a_step else ag.zeros(2, 3))
    if tied_after_a_step:
        await optim.SGD([encoder], lr=1).step_async([ag.ones(2, 3)])
    decoder = tie(encoder)
    for parameter in (encoder, decoder, encoder):
        await optim.SGD([parameter], lr=1).step_async([ag.ones_like(parameter)])
    assert encoder.tolist() == decoder.T.tolist() == [[-3] * 3] * 2


async def test_overlapping_parts_move_together_and_a_graph_keeps_the_old_values():
    flat, x = ag.zeros(6) + 1, ag.ones(3, requires_grad=True)
    left, right, apart = nn.Parameter(flat[:3]), nn.Parameter(flat[2:5]), nn.Parameter(flat[5:])
    loss = (x * right).sum()
    await optim.SGD([left, right, apart], lr=1).step_async([ag.ones(3), 2 * ag.ones(3), 4 * ag.ones(1)])
    assert (left.tolist(), right.tolist(), apart.tolist()) == ([0, 0, -2], [-2, -1, -1], [-3])
    assert ag.autograd.grad(loss, x)[0].tolist() == [1, 1, 1]


async def test_a_write_to_one_is_noticed_by_a_graph_that_saved_the_other():
    encoder, x = nn.Parameter(ag.ones(2, 3)), ag.ones(2, requires_grad=True)
    decoder = nn.Parameter(encoder.T)
    await optim.SGD([encoder], lr=1).step_async([ag.ones(2, 3)])
    loss = (decoder @ x).sum()
    encoder.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()
