"""`aiograd.capture`, seen from outside: whatever happens, the results are those of the eager call."""

import asyncio
import copy

import pytest
from numpy.testing import assert_allclose

import aiograd as ag
from aiograd import nn, optim

F = nn.functional
pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.one_loop]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def close(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert_allclose(got.detach().numpy(), wanted.detach().numpy(), 1e-4, 1e-5)


async def captured(function, *args):
    fast = ag.capture(function)
    await fast.warm_up(*args)
    return fast


async def check(fast, function, leaves, *args):
    got, wanted = fast(*args), function(*args)
    close(got, wanted)
    upstream = ag.randn_like(wanted)
    for pair in zip(*[await ag.autograd.grad_async(y, leaves, upstream) for y in (got, wanted)]):
        close(*pair)


async def test_a_replay_runs_no_python_and_is_one_node():
    w, calls = ag.randn(4, requires_grad=True), []

    def function(x):
        calls.append(1)
        for _ in range(50):
            x = ag.tanh(x * w)
        return x.sum()

    fast = await captured(function, ag.randn(4))
    calls.clear()
    task = fast(ag.randn(4)).start_backward()
    await task
    assert not calls and task.progress.total <= 3 and fast.statistics().replays == 1
    await check(fast, function, [w], ag.randn(4))


async def test_new_inputs_shapes_labels_and_weights_are_seen():
    model = mlp()
    leaves, optimizer = list(model.parameters()), optim.SGD(model.parameters(), lr=1)

    def loss(x, y):
        return F.cross_entropy(model(x), y)

    fast = await captured(loss, ag.randn(3, 4), ag.tensor([0, 1, 2]))
    for labels in [[2, 2, 0], [1, -100, 0], [1], [0, 1, 2, 0, 1]] * 4:
        await check(fast, loss, leaves, ag.randn(len(labels), 4), ag.tensor(labels))
        await optimizer.step_async([ag.randn_like(p) / 10 for p in leaves])
    assert fast.statistics().replays >= 8
    with pytest.raises(IndexError):
        fast(ag.randn(3, 4), ag.tensor([0, 1, 3]))


@pytest.mark.parametrize(
    "body",
    [
        lambda x, i: x[i] * 2,
        lambda x, i: x[x > i].square().sum(),
        lambda x, i: x.exp() if x.sum() > i else x.sin(),
        lambda x, i: x * i.item(),
        lambda x, i: x * ag.from_numpy(x.detach().numpy().copy()),
        lambda x, i: (x * (ag.arange(3) != i)).prod() + x.cumprod(0),
        lambda x, i: x.clone().index_fill_(0, i[None], 5).add_(x),
    ],
    ids=["index", "mask", "branch", "item", "numpy", "zeros", "writes"],
)
async def test_nothing_that_depends_on_values_is_baked_in(body):
    fast = await captured(body, ag.ones(3, requires_grad=True), ag.tensor(0))
    for index in [0, 2, 1] * 3:
        x = ag.randn(3, requires_grad=True)
        await check(fast, body, [x], x, ag.tensor(index))


async def test_a_changed_attribute_layer_flag_or_closure_is_seen():
    model, scale = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)), 1.0

    def function(x):
        return model(x) * scale

    x = ag.randn(5, 4, requires_grad=True)
    fast = await captured(function, x)
    model[1].negative_slope = 0.5
    await check(fast, function, [x], x)
    model[0] = nn.Linear(4, 4).requires_grad_(False)
    await check(fast, function, [x], x)
    await fast.warm_up(x)
    scale = 3.0
    model[0].requires_grad_()
    await check(fast, function, [x, model[0].weight], x)
    with ag.no_grad():
        assert not fast(x).requires_grad


async def test_dropout_draws_anew_and_batch_norm_keeps_count():
    dropout, x = nn.Dropout(0.5), ag.ones(200, requires_grad=True)
    fast = await captured(dropout, x)
    first, second = fast(x), fast(x)
    assert first.tolist() != second.tolist() and fast.statistics().replays == 2
    close((await ag.autograd.grad_async(first.sum(), x))[0], first)
    dropout.eval()
    close(fast(x), x)

    norm = nn.BatchNorm1d(4)
    twin, fast = copy.deepcopy(norm), await captured(norm, ag.randn(6, 4))  # warming up teaches it nothing
    for x in ag.randn(5, 6, 4):
        close(fast(x), twin(x))
    assert fast.statistics().replays == 5
    for name, buffer in twin.named_buffers():
        close(getattr(norm, name), buffer)


async def test_calls_in_flight_share_nothing_and_keep_their_weights():
    model = mlp()
    leaves, inputs = list(model.parameters()), [ag.randn(2, 4) for _ in range(30)]
    fast = await captured(model, inputs[0])
    got = await asyncio.gather(*(ag.offload(fast, x) for x in inputs))
    wanted = [model(x) for x in inputs]
    await optim.SGD(leaves, lr=1).step_async([ag.ones_like(p) for p in leaves])
    grads = await asyncio.gather(*(ag.autograd.grad_async(y.square().sum(), leaves) for y in got + wanted))
    for number in range(30):
        close(got[number], wanted[number])
        for pair in zip(grads[number], grads[30 + number]):
            close(*pair)


async def test_the_node_behaves_like_any_other():
    x = ag.tensor([2.0], requires_grad=True)
    fast = await captured(lambda x: (x * x * x).sum(), x)
    (slope,) = await ag.autograd.grad_async(fast(x), x, create_graph=True)
    assert (await ag.autograd.grad_async(slope, x))[0].item() == 12
    y = fast(x)
    await y.backward_async(retain_graph=True)
    await y.backward_async()
    assert x.grad.item() == 24
    with pytest.raises(RuntimeError, match="retain_graph"):
        await y.backward_async()
    inner = x * 1
    y = fast(inner)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="modified"):
        await y.backward_async()


async def test_user_code_inside_still_runs():
    seen, x = [], ag.ones(2, requires_grad=True)

    class Doubled(ag.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)

        @staticmethod
        async def backward(ctx, grad):
            return grad * 2

    def function(x):
        y = Doubled.apply(x.exp())
        y.register_hook(seen.append)
        return y.sum()

    fast = await captured(function, x)
    seen.clear()
    await check(fast, function, [x], x)
    assert len(seen) == 2


async def test_a_cancel_lands_inside_the_node():
    w, x = ag.randn(200, 200, requires_grad=True), ag.randn(200, 200)

    def function(h):
        for _ in range(300):
            h = ag.tanh(h @ w / 15)
        return h.sum()

    task = (await captured(function, x))(x).start_backward()
    for _ in range(5):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and w.grad is None
