"""Modules, optimizers and saved state on a GPU, against the same on the host."""

import asyncio
import copy
import threading

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim
from benchmarks import workloads
from tests.cuda.stand_in import gpus
from tests.ops.trial import assert_all_close, flatten, to_array


def assert_same(found, expected, device, tolerance=1e-9):
    found, expected = list(found), list(expected)
    assert {each.device for each in found} == {device}
    assert_all_close(list(map(to_array, found)), list(map(to_array, expected)), tolerance, same_dtype=True)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"), 2)


MODULES = {
    "dense": (
        lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(), nn.LayerNorm(5)),
        (3, 4),
    ),
    "convolution": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(4, momentum=None),
            nn.MaxPool2d(2),
            nn.GroupNorm(2, 4),
            nn.AdaptiveAvgPool2d(2),
        ),
        (2, 2, 6, 6),
    ),
    "lstm": (lambda: nn.LSTM(4, 3, 2, dropout=0.5, bidirectional=True), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 3), (3, 2, 4)),
    "cell": (lambda: nn.LSTMCell(4, 3), (2, 4)),
    "encoder": (encoder, (3, 2, 4)),
}


@pytest.mark.parametrize(("make", "shape"), MODULES.values(), ids=MODULES)
def test_module(make, shape, gpu):
    def train_then_evaluate(device):
        ag.manual_seed(0)
        module, x = make().to(device, ag.float64), ag.randn(shape, dtype=ag.float64, device=device)
        outputs = flatten(module(x))
        sum((each * ag.randn_like(each)).sum() for each in outputs).backward()
        return [*outputs, *(each.grad for each in module.parameters()), *module.buffers(), *flatten(module.eval()(x))]

    assert_same(train_then_evaluate(gpu), train_then_evaluate("cpu"), gpu)


def test_attention_with_masks(gpu):
    def attend(device):
        ag.manual_seed(0)
        module, x = nn.MultiheadAttention(4, 2).to(device), ag.randn(3, 2, 4, device=device)
        hidden = ag.ones(3, 3, dtype=ag.bool, device=device).triu(1)
        return module(x, x, x, key_padding_mask=hidden[1:], attn_mask=hidden)

    assert_same(attend(gpu), attend("cpu"), gpu, 1e-5)


@pytest.mark.parametrize(
    "name", ["xavier_uniform_", "kaiming_normal_", "trunc_normal_", "orthogonal_", "eye_", "ones_"]
)
def test_initialisers(name, gpu):
    def filled(device):
        ag.manual_seed(0)
        return [getattr(nn.init, name)(ag.empty(3, 4, device=device))]

    assert_same(filled(gpu), filled("cpu"), gpu, 1e-6)


OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda parameters: optim.Adam(parameters, 0.1, amsgrad=True),
    "adamw": lambda parameters: optim.AdamW(parameters, 0.1),
    "rmsprop": lambda parameters: optim.RMSprop(parameters, 0.1, momentum=0.5, centered=True),
}


def parameters_on(*devices):
    return [nn.Parameter(ag.tensor([1.0, -2.0], dtype=ag.float64, device=device)) for device in devices]


def add_gradients(parameters):
    sum((each**4).sum().cpu() for each in parameters).backward()


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
async def test_optimizer(make, gpu):
    async def train(device):
        parameters = parameters_on(device)
        optimizer = make(parameters)
        for _ in range(2):
            add_gradients(parameters)
            nn.utils.clip_grad_norm_(parameters, 5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            add_gradients(parameters)
            nn.utils.clip_grad_value_(parameters, 3)
            await optimizer.step_async()
            saved, optimizer = optimizer.state_dict(), make(parameters)
            optimizer.load_state_dict(saved)
        return parameters

    assert_same(await train(gpu), await train("cpu"), gpu)


async def test_step_async_leaves_the_gpus_to_other_threads_and_waits_once(fake_cupy):
    parameters = parameters_on("cpu", "cuda:0", "cuda:1", "cuda:1")
    optimizer = optim.Adam(parameters, 0.5)
    add_gradients(parameters)
    with gpus.recording() as events:
        await optimizer.step_async()
    assert threading.current_thread() not in {event.thread for event in events}
    assert {event[:2] for event in events[-2:]} == {("wait", 0), ("wait", 1)}
    assert {event.kind for event in events[:-2]} == {"launch"}
    np.testing.assert_allclose([each.tolist() for each in parameters], [[0.5, -1.5]] * 4)


async def test_a_cancelled_step_adds_its_gradients_back_off_the_loop(fake_cupy):
    (parameter,) = parameters_on("cuda:1")
    add_gradients([parameter])
    step = asyncio.ensure_future(optim.SGD([parameter], 1).step_async())
    while parameter.grad is not None:
        await asyncio.sleep(0)
    add_gradients([parameter])
    with gpus.recording() as events:
        step.cancel()
        await asyncio.wait([step])
    assert threading.current_thread() not in {event.thread for event in events}
    assert (parameter.tolist(), parameter.grad.tolist()) == ([1, -2], [8, -64])


def test_modules_move_with_their_gradients_and_load_from_anywhere(gpu):
    on_host = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    on_host(ag.randn(3, 2)).square().sum().backward()
    moved = copy.deepcopy(on_host).to(gpu)
    assert_same([each.grad for each in moved.parameters()], [each.grad for each in on_host.parameters()], gpu)
    assert_same(copy.deepcopy(moved).state_dict().values(), on_host.state_dict().values(), gpu)
    nn.init.ones_(on_host[0].weight)
    moved.load_state_dict(on_host.state_dict())
    assert_same(moved.state_dict().values(), on_host.state_dict().values(), gpu)
    assert_same(moved.cpu().state_dict().values(), on_host.state_dict().values(), ag.device("cpu"))


async def test_save_and_load(gpu, tmp_path):
    weight = ag.randn(3, 2, device=gpu)
    state, path = {"weight": weight, "tied": weight, "transposed": weight.T, "count": weight.argmax()}, tmp_path / "a"
    ag.save(state, path)
    assert_same(ag.load(path, map_location=gpu).values(), state.values(), gpu)
    with gpus.recording() as events:
        await ag.save_async(state, path)
        loaded = await ag.load_async(path, map_location=gpu)
    assert threading.current_thread() not in {event.thread for event in events if event.kind == "wait"}
    assert_same(loaded.values(), state.values(), gpu)
    assert_same(ag.load(path, map_location="cpu").values(), state.values(), ag.device("cpu"))


@pytest.mark.parametrize(("name", "scale"), [("mlp_wide", 1 / 64), ("transformer", 1 / 8), ("cnn", 1 / 16)])
def test_benchmark_workload(name, scale, gpu):
    """At sizes where the host takes its paths for large arrays."""

    def gradients(device):
        forward, parameters = workloads.ALL[name](ag, scale, device)
        forward().backward()
        return [each.grad for each in parameters]

    assert_same(gradients(gpu), gradients("cpu"), gpu, 1e-4)


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adagrad])
async def test_transactions_under_a_snapshot_and_an_awaited_load(gpu, kind):
    host = nn.Sequential(nn.EmbeddingBag(5, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)).double()
    ours, first = copy.deepcopy(host).to(gpu), copy.deepcopy(host.state_dict())
    for model, device in (host, "cpu"), (ours, gpu):
        optimizer, bags = kind(model.parameters(), lr=0.1), ag.tensor([[0, 1], [4, 4], [2, 1]], device=device)
        with ag.snapshot():
            for _ in range(2):
                async with optim.transaction(optimizer, max_norm=0.1):
                    await model(bags).sin().sum().backward_async()
            assert_same(model.state_dict().values(), first.values(), ag.device(device))
    assert_same(ours.state_dict().values(), host.state_dict().values(), gpu, 1e-6)
    with pytest.raises(ag.NonFiniteError):
        async with optim.transaction(optimizer):
            await (ours(bags).sum() / 0).backward_async()
    assert_same(ours.state_dict().values(), host.state_dict().values(), gpu, 1e-6)
    await ours.load_state_dict_async(first)
    assert_same(ours.state_dict().values(), first.values(), gpu)


def test_sparse_gradients_are_refused(gpu):
    table = nn.Embedding(3, 2, sparse=True)
    table(ag.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="to_dense"):
        table.to(gpu)
    assert table.weight.device == table.weight.grad.device == ag.device("cpu")
    table.zero_grad()
    with pytest.raises(NotImplementedError, match="pass sparse=False"):
        table.to(gpu)(ag.tensor([1], device=gpu))


def test_a_captured_model_replays_in_numpy(gpu):
    def gradients(device):
        ag.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).to(device)
        fast = ag.capture(lambda x: (model(x) * ag.arange(4.0, device=device)).square().sum())
        for _ in range(4):
            fast(ag.randn(5, 3, device=device)).backward()
        assert fast.statistics().replays == 2
        return [*(each.grad for each in model.parameters()), *model.buffers()]

    with ag.Engine(deterministic=True).use():
        assert_same(gradients(gpu), gradients("cpu"), gpu, 1e-4)
