"""What is freed when, and that old pickles still load."""

import gc
import pickle
import weakref
from pathlib import Path

import pytest

import aiograd as ag
from aiograd.autograd import forward_ad, graph
from aiograd.utils.checkpoint import checkpoint
from tests.autograd.scenario import function
from tests.helpers import calling, chain, leaf, needs_prompt_frees


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def with_ctx_attribute(x, y):
    custom = function(ag, lambda ctx, y: y * 1).apply(y)
    custom.grad_fn.input, custom.grad_fn.output = y, custom


def with_saved_hooks(x, y):
    with graph.saved_tensors_hooks(lambda tensor: (tensor, y), lambda kept: kept[0]):
        y.sin_()


def with_grad(x, y):
    (y * y).sum().backward(create_graph=True)
    x.grad.owner = y


def with_a_port(x, y):
    part = y.unbind()[0]
    part.register_hook(lambda grad: part)


CYCLES = {
    "leaf hook": lambda x, y: x.register_hook(lambda grad: y),
    "tensor hook": lambda x, y: y.register_hook(lambda grad: y),
    "pre-hook": lambda x, y: y.grad_fn.register_prehook(lambda grads: y),
    "post-hook": lambda x, y: y.grad_fn.register_hook(lambda *grads: y),
    "post-accumulate hook": lambda x, y: x.register_post_accumulate_grad_hook(lambda x: y),
    "multi-grad hook": lambda x, y: graph.register_multi_grad_hook((x, y), lambda grads: y),
    "attribute": lambda x, y: setattr(x, "result", y),
    "metadata": lambda x, y: y.grad_fn.metadata.update(result=y),
    "ctx": with_ctx_attribute,
    "saved-tensor hooks": with_saved_hooks,
    "grad": with_grad,
    "one of several outputs": with_a_port,
}


@pytest.mark.parametrize("tie", CYCLES.values(), ids=CYCLES)
def test_a_cycle_is_collected(tie, no_collector):
    x = leaf(1, 2)
    y = x * 2
    handle, references = tie(x, y), [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert references[1]() is not None
    gc.collect(0)
    assert [each() for each in references] == [None, None]
    del handle


def retained(x):
    y = x.exp()
    y.retain_grad()
    return y


def written(x):
    y = x * 1
    y[:1].sin_()
    return y.tanh_()


def packed(x):
    with graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        return x.exp().sin()


def saving_its_output(ctx, x):
    y = x.exp()
    ctx.save_for_backward(y)
    return y, x * 2


SavingItsOutput = function(ag, saving_its_output, lambda ctx, g, h: g * ctx.saved_tensors[0])


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(x, x.detach() * 2).exp()).tangent


def watched(x):
    y = x * 2
    graph.register_multi_grad_hook((x, y), len)
    return y


def sampled(x):
    sample = ag.stochastic.normal(x)
    sample.reinforce(1)
    return sample


GRAPHS = [
    retained,
    written,
    packed,
    dual,
    watched,
    sampled,
    lambda x: retained(x).split(1)[0],
    lambda x: SavingItsOutput.apply(x)[0],
    lambda x: ag.autograd.grad(x.exp().sum(), x, create_graph=True)[0],
    lambda x: checkpoint(written, x * 1, use_reentrant=False),
    lambda x: checkpoint(written, x * 1, use_reentrant=True),
]


@pytest.mark.parametrize("run_pass", [False, True])
@pytest.mark.parametrize("build", GRAPHS, ids=range(len(GRAPHS)))
def test_a_graph_dies_without_the_collector(build, run_pass, no_collector):
    x = leaf(1, 2)
    y = build(x)
    if run_pass:
        y.sum().backward()
    references = [weakref.ref(each) for each in (x, y, y.grad_fn)]
    del x, y
    assert [each() for each in references] == [None] * 3


@pytest.mark.parametrize("retain_graph", [False, True])
@needs_prompt_frees
async def test_saved_tensors_are_freed_as_the_pass_goes(retain_graph, no_collector):
    alive = []
    y = calling(lambda: alive.extend(each() is not None for each in memories), leaf(1, 2))
    memories = []
    for step in (ag.exp, lambda y: SavingItsOutput.apply(y)[0], ag.tanh):
        y = step(y)
        memories.append(weakref.ref(y._data))
    y = y.sum()
    await y.backward_async(retain_graph=retain_graph)
    assert alive == [retain_graph] * 3


def test_a_deep_graph_of_every_kind_of_node_is_freed(no_collector):
    y = x = leaf(1, 2)
    for _ in range(2_000):
        y = chain(SavingItsOutput.apply(y * 0)[0].split(2)[0], 2)
        y[:1].mul_(2)
    reference = weakref.ref(x)
    del x, y
    assert reference() is None


def test_a_pickle_of_format_1_loads():
    tensor = pickle.loads(Path(__file__).with_name("tensor_format_1.pickle").read_bytes())
    assert (tensor.tolist(), tensor.dtype, tensor.label) == ([[1, 2], [3, 4]], ag.float32, "kept")
    (tensor * tensor).sum().backward()
    assert tensor.grad.tolist() == [[2, 4], [6, 8]]


def test_swapping_moves_hooks_and_retained_gradients():
    x, log = leaf(1), []
    a, b = x * 2, leaf(5)
    a.retain_grad()
    b.register_hook(lambda grad: log.append(grad.item()))
    ag.utils.swap_tensors(a, b)
    (a * 7 + b * 3).backward()
    assert (log, a.grad.item(), b.grad.item(), x.grad.item()) == ([7], 7, 3, 6)
