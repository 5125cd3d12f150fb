"""Hooks on the outputs of an op that has several. The expected values are PyTorch's."""

import pytest

import aiograd as ag
from tests.helpers import grad_of, leaf


@pytest.fixture
def halves():
    """A leaf, its two halves, and what their hooks saw. The first half's hook doubles."""
    x, seen = leaf(1.0, 3.0), {}
    a, b = (x * 1).split(1)
    a.register_hook(lambda grad: seen.update(a=grad.item()) or grad * 2)
    b.register_hook(lambda grad: seen.update(b=None if grad is None else grad.item()))
    return x, a, b, seen


@pytest.mark.parametrize("create_graph", [False, True])
async def test_asking_for_one_output_calls_the_hooks_of_all_and_leaves_their_node_alone(halves, create_graph):
    x, a, b, seen = halves
    a.grad_fn.register_prehook(lambda grads: seen.update(node=True))
    (grad,) = await ag.autograd.grad_async((a * a + b * b).sum(), a, create_graph=create_graph)
    assert grad.item() == 4.0 and seen == {"a": 2.0, "b": 6.0}
    a.sum().backward()
    assert grad_of(x).tolist() == [2.0, 0.0]


def test_the_same_holds_for_backward_with_inputs(halves):
    x, a, b, seen = halves
    (a * a + b * b).sum().backward(inputs=[a])
    assert a.grad.item() == 4.0 and x.grad is None and seen == {"a": 2.0, "b": 6.0}


def test_asking_for_an_unused_output_calls_the_hooks_too(halves):
    _, a, b, seen = halves
    assert ag.autograd.grad((a * a).sum(), b, allow_unused=True) == (None,)
    assert seen == {"a": 2.0, "b": None}


def test_an_output_is_returned_as_it_arrived_if_the_pass_goes_on_below(halves):
    x, a, b, _ = halves
    of_a, of_x = ag.autograd.grad((a * a + b * b).sum(), [a, x])
    assert of_a.item() == 2.0 and of_x.tolist() == [4.0, 6.0]
