"""Remote calls and their gradients, against the same model run locally."""

import asyncio
import copy
import dataclasses
import gc
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.autograd import forward_ad, grad_async
from tests.helpers import PATIENCE, calling, grad_of, leaf

distributed = pytest.importorskip("distributed")

import psutil  # noqa: E402

from aiograd.distributed import WorkerLost, remote, replicate  # noqa: E402
from tests.distributed import helpers  # noqa: E402
from tests.distributed.helpers import (  # noqa: E402
    Applying,
    Counting,
    Scale,
    assert_same,
    grads_of,
    layers,
    reached,
    release,
    rows,
    scale_grad,
    until_usage,
)

pytestmark = pytest.mark.one_loop
cluster, client, workers = helpers.cluster, helpers.client, helpers.workers


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Box:
    content: object


class Holding(nn.Module):
    def __init__(self, before, inner):
        super().__init__()
        self.before, self.inner = before, inner

    async def forward(self, x):
        return await self.inner(self.before(x)) + await self.inner(x)


def test_the_cluster_listens_on_loopback_only(cluster):
    processes = [psutil.Process(), *(psutil.Process(nanny.pid) for nanny in cluster.workers.values())]
    listeners = [[c.laddr for c in each.net_connections() if c.status == psutil.CONN_LISTEN] for each in processes]
    assert all(listeners)
    assert {address.ip for each in listeners for address in each} == {"127.0.0.1"}


def test_a_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['distributed'] = None; import aiograd; aiograd.distributed"
    assert (
        "pip install '.[dask]'" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


async def test_gradients_equal_the_local_ones_and_accumulate(client):
    models = [layers() for _ in range(3)]
    head, first, second = copy.deepcopy(models[0]), await remote(models[1], client), await remote(models[2], client)
    assert first.worker != second.worker
    for x in (rows(5), rows(7)):
        await (await second(await first(head(x)))).pow(2).sum().backward_async()
        nn.Sequential(*models)(x).pow(2).sum().backward()
    for found, model in zip([grads_of(head), await first.grads(), await second.grads()], models):
        assert_same(found, grads_of(model))
    assert await first.usage() == await second.usage() == (0, 0, 0, 0)


async def test_remote_parameters_get_gradients_when_no_input_needs_any(client):
    stage = await remote(Scale(), client)
    await (await stage(ag.tensor([1.0, 4.0]))).sum().backward_async()
    assert await scale_grad(stage) == 5


async def test_tensors_and_plain_values_go_in_and_out_however_nested(client):
    def function(weight, items, box, *, scale):
        (a, (b, ids)), c = items["pair"], box.content
        assert a is items["again"]
        return {"y": [Pair(weight * a * scale, "text"), (Box(b * c),)], "ids": ids + 1, "unused": c * 3, "n": None}

    a, b, c = leaf(1, 2), leaf(3, 4), leaf(5, 6, device="cpu:1")
    stage = await remote(Applying(function), client)
    out = await stage({"pair": [a, (b, ag.tensor([7]))], "again": a}, Box(c), scale=10)
    pair, (box,) = out["y"]
    assert (pair.first.tolist(), pair.second, out["ids"].tolist(), out["n"]) == ([20, 40], "text", [8], None)
    await (pair.first + box.content).sum().backward_async()
    assert [grad_of(each).tolist() for each in (a, b, c)] == [[20, 20], [5, 6], [3, 4]]
    assert c.grad.device == c.device
    assert await scale_grad(stage) == 30


async def test_outputs_require_grad_only_where_they_would_locally(client):
    stage = await remote(Applying(lambda weight, x, y: (x * 2, y * 2, weight)), client)
    assert [each.requires_grad for each in await stage(leaf(1), ag.ones(1))] == [True, False, True]
    assert await (await remote(Applying(lambda weight, x: len(x)), client))(leaf(1, 2)) == 2


async def test_a_module_may_write_to_its_input(client):
    stage, x = await remote(nn.ReLU(inplace=True), client), leaf(-1, 2)
    await (await stage(x)).sum().backward_async()
    assert (x.tolist(), grad_of(x).tolist()) == ([-1, 2], [0, 1])
    careless = await remote(Applying(lambda weight, x: weight * x + x.mul_(2)), client)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        await (await careless(x)).sum().backward_async()


async def test_large_tensors_cross_whatever_their_layout(client):
    local, x, local_x = nn.Linear(400, 400).double(), rows(800, 400), rows(800, 400)
    stage = await remote(local, client)
    for view in (lambda x: x, lambda x: x[::2].t(), lambda x: x[0].expand(200, 400)):
        await (await stage(view(x))).sum().backward_async()
        local(view(local_x)).sum().backward()
    assert_same(x.grad, local_x.grad)
    assert_same(await stage.grads(), grads_of(local))


async def test_remote_modules_call_remote_modules(client, workers):
    before, inner, x, local_x = layers(), layers(), rows(4), rows(4)
    shared = await remote(inner, client, worker=workers[1])
    outer = await remote(Holding(before, shared), client, worker=workers[0])
    await ((await outer(x)) * (await shared(x))).sum().backward_async()
    ((inner(before(local_x)) + inner(local_x)) * inner(local_x)).sum().backward()
    assert_same(x.grad, local_x.grad)
    assert_same(await shared.grads(), grads_of(inner))
    assert_same(await outer.grads(), grads_of(Holding(before, None)))


async def test_a_module_keeps_alive_the_modules_that_it_holds(client):
    outer = await remote(Scale(inner=await remote(Scale(), client)), client)
    gc.collect()
    await remote(Scale(), client)  # by now the scheduler has heard of anything released before
    assert (await outer(leaf(1))).item() == 4
    assert await outer.run(lambda module: scale_grad(module.inner)) is None


@pytest.mark.parametrize("point", ["forward", "backward"])
async def test_micro_batches_overlap_in_a_pipeline(client, point):
    first, second = await remote(Scale(), client), await remote(Scale(point), client)

    async def micro_batch(value):
        await (await second(await first(leaf(value)))).sum().backward_async()

    batches = asyncio.gather(*map(micro_batch, range(8)))
    await second.run(reached, times=8)
    await second.run(release)
    await batches
    assert await scale_grad(first) == await scale_grad(second) == 2 * sum(range(8))


async def test_grad_and_inputs_leave_remote_grads_alone(client):
    inner = await remote(Scale(), client)
    stage, x, other = await remote(Scale(inner=inner), client), leaf(3), leaf(5)
    assert (await grad_async(await stage(x), [x]))[0].item() == 4
    assert x.grad is None
    await (await stage(x * other)).backward_async(inputs=[x])
    assert (x.grad.item(), other.grad) == (20, None)
    assert await scale_grad(stage) is await scale_grad(inner) is None


class Remembering(nn.Module):
    total = 0

    def forward(self, x):
        self.total = self.total + x
        return self.total


async def test_history_kept_between_calls_is_refused_and_not_dropped(client):
    stage, x = await remote(Remembering(), client), leaf(3)
    await stage(x)
    y = await stage(x)
    with pytest.raises(RuntimeError, match="input of another call"):
        await grad_async(y, [x], retain_graph=True)
    with pytest.raises(RuntimeError, match="input of another call"):
        await y.backward_async()
    assert x.grad is None


async def test_retain_graph_keeps_the_remote_graph(client):
    stage, x = await remote(Scale(), client), leaf(3)
    y = await stage(x)
    await y.backward_async(retain_graph=True)
    await y.backward_async()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        await y.backward_async()
    assert (x.grad.item(), await scale_grad(stage)) == (4, 6)


@pytest.mark.parametrize("mode", [ag.no_grad, ag.inference_mode])
async def test_a_call_without_grad_keeps_nothing(client, mode):
    stage = await remote(Applying(lambda weight, x: (weight * x, weight, ag.is_grad_enabled())), client)
    x = leaf(3)
    with mode():
        y, weight, recorded = await stage(x)
    assert (y.item(), y.requires_grad, weight.requires_grad, recorded) == (6, False, False, False)
    assert (await stage.usage()).graphs == 0


async def test_a_graph_is_released_when_its_output_is_dropped(client):
    inner = await remote(Scale(), client)
    stage = await remote(Scale(inner=inner), client)
    gc.disable()
    try:
        y = await stage(leaf(3)) * 2
        assert (await stage.usage()).graphs == (await inner.usage()).graphs == 1
        del y
        await until_usage(stage, graphs=0)
        await until_usage(inner, graphs=0)
    finally:
        gc.enable()


async def test_create_graph_and_forward_mode_are_refused(client):
    stage, x = await remote(Scale(), client), leaf(3)
    y = await stage(x)
    with pytest.raises(NotImplementedError, match="create_graph"):
        await grad_async(y, [x], create_graph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(leaf(1).detach(), leaf(1).detach())
        with pytest.raises(NotImplementedError, match="forward mode"):
            await stage(dual)
        with pytest.raises(NotImplementedError, match="forward mode"):
            await y.backward_async(dual)
    await y.backward_async()
    assert await scale_grad(stage) == 3


@pytest.mark.parametrize("elsewhere", [ag.offload, asyncio.to_thread])
async def test_a_blocking_pass_crosses_from_another_thread(client, elsewhere):
    stage, x = await remote(Scale(), client), leaf(3)
    y = await stage(x)
    with pytest.raises(RuntimeError, match="backward_async"):
        y.backward()
    await elsewhere(y.backward)
    assert (x.grad.item(), await scale_grad(stage)) == (2, 3)


@pytest.mark.parametrize("options", [{}, {"direct_to_workers": False}], ids=["direct", "through the scheduler"])
def test_a_synchronous_client_serves_loops_that_come_and_go(cluster, options):
    with distributed.Client(cluster.scheduler_address, **options) as client:
        stage, x = asyncio.run(remote(Scale(), client)), leaf(3)
        asyncio.run(stage(x)).backward()
        assert (x.grad.item(), asyncio.run(scale_grad(stage))) == (2, 3)
    with pytest.raises(RuntimeError, match="client is not running"):
        asyncio.run(stage(x))


async def test_a_remote_optimizer_follows_the_local_one(client):
    model, x = layers(), rows(6)
    stage = await remote(model, client)
    ours, theirs = optim.Adam(model.parameters(), lr=0.1), await stage.optimizer(optim.Adam, lr=0.1)
    for step in range(4):
        if step == 2:
            saved, theirs = await theirs.state_dict(), await stage.optimizer(optim.Adam)
            await theirs.load_state_dict(saved)
            await theirs.configure(lr=0.03)
            ours.param_groups[0]["lr"] = 0.03
        await model(x).pow(2).sum().backward_async()
        await (await stage(x)).pow(2).sum().backward_async()
        await asyncio.gather(ours.step_async(), theirs.step_async())
    assert_same(await stage.state_dict(), model.state_dict())
    await until_usage(stage, optimizers=1)
    for bad in ({"rate": 1}, {"lr": -1}):
        with pytest.raises(ValueError, match="lr"):
            await theirs.configure(**bad)
    assert (await theirs.state_dict())["param_groups"][0]["lr"] == 0.03


async def test_state_mode_and_grads_are_set_remotely(client):
    model, other = (nn.Sequential(layers(), nn.Dropout(1.0)) for _ in range(2))
    stage, x = await remote(model, client), rows(2)
    with pytest.raises(RuntimeError, match="Missing"):
        await stage.load_state_dict({})
    assert not any(await stage.load_state_dict(other.state_dict()))
    assert_same(await (await stage.eval())(x), other.eval()(x))
    y = await (await stage.train())(x)
    assert_same(y, ag.zeros_like(x))
    await y.sum().backward_async()
    await stage.zero_grad()
    assert set((await stage.grads()).values()) == {None}


async def test_closing_stops_calls_and_frees_the_actor(client):
    async with await remote(Scale("forward"), client) as stage:
        twin, running = pickle.loads(pickle.dumps(stage)), asyncio.create_task(stage(leaf(1)))
        await twin.run(reached)
    for call in (running, stage(leaf(1)), stage.state_dict()):
        with pytest.raises(RuntimeError, match="closed"):
            await call
    await stage.close()
    async with asyncio.timeout(PATIENCE):
        while any((await client.run(lambda dask_worker: len(dask_worker.state.actors))).values()):
            gc.collect()
    with pytest.raises(WorkerLost, match="no longer has it"):
        await twin(leaf(1))


async def test_a_dropped_module_lives_as_long_as_its_graphs(client):
    stage, x = await remote(Scale(), client), leaf(3)
    key, y = stage._link.locator.key, await stage(x)
    del stage
    for connection in [each for pool in client.rpc.available.values() for each in pool]:
        connection.abort()  # so that the pass opens one, which outlives it
    await y.backward_async()
    assert x.grad.item() == 2
    del y
    async with asyncio.timeout(PATIENCE):
        while any((await client.run(lambda dask_worker: key in dask_worker.state.actors)).values()):
            pass


def test_the_example_learns_on_a_given_scheduler(cluster):
    example = Path(__file__).parents[2] / "examples" / "pipeline.py"
    command = [sys.executable, example, "--steps", "30", "--scheduler", cluster.scheduler_address]
    assert float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1]) > 0.9


async def test_bad_arguments_are_refused(client):
    stage, loop = await remote(Applying(lambda weight, x: (each for each in x)), client), asyncio.get_running_loop()
    with pytest.raises(TypeError, match=r"nn\.Module"):
        await remote(Scale, client)
    with pytest.raises(TypeError, match="Client"):
        await remote(Scale(), None)
    with pytest.raises(ValueError, match=stage.worker):
        await remote(Scale(), client, worker="first")
    with pytest.raises(ValueError, match="expiry"):
        await remote(Scale(), client, expiry=0)
    with pytest.raises(TypeError, match="the Scale cannot be sent"):
        await remote(Scale(inner=loop), client)
    with pytest.raises(TypeError, match="the arguments cannot be sent"):
        await stage(loop)
    with pytest.raises(TypeError, match="the result cannot be sent"):
        await stage(leaf(1))
    with pytest.raises(TypeError, match="share its state"):
        copy.deepcopy(stage)


async def test_handles_say_what_to_use_instead(client):
    stage = await remote(Scale(), client)
    optimizer = await stage.optimizer(optim.SGD, lr=0.1)
    for handle, name, words in (
        (stage, "parameters", "optimizer"),
        (optimizer, "step", "step_async"),
        (stage, "weight", "run"),
    ):
        with pytest.raises(AttributeError, match=rf"has no '{name}'; use `await handle\.{words}\("):
            getattr(handle, name)
    for handle in (stage, optimizer):
        pending = handle.state_dict()
        with pytest.raises(TypeError, match="await it"):
            await handle.load_state_dict(pending)
        await handle.load_state_dict(await pending)


class BadShape(ValueError):
    def __init__(self, wanted, got):
        super().__init__(f"wanted {wanted}, got {got}")
        self.got = got


def explode(kind, *args):
    raise kind(*args)


@pytest.mark.parametrize("point", ["forward", "backward"])
async def test_an_exception_arrives_with_its_type_and_traceback_through_two_workers(client, point):
    def function(weight, x):
        return explode(BadShape, 1, 2) if point == "forward" else calling(lambda: explode(BadShape, 1, 2), x)

    inner = await remote(Applying(function), client)
    outer, x = await remote(Scale(inner=inner), client), leaf(3)
    with pytest.raises(BadShape) as caught:
        await (await outer(x)).backward_async()
    assert (str(caught.value), caught.value.got) == ("wanted 1, got 2", 2)
    assert "in explode" in str(caught.value.__cause__)
    assert f"raised in Applying on {inner.worker}" in caught.value.__notes__
    assert x.grad is await scale_grad(outer) is None
    assert await outer.usage() == await inner.usage() == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("function", "expected", "message"),
    [
        (lambda weight: explode(KeyError, "name"), KeyError, "name"),
        (lambda weight: explode(TimeoutError, "slow"), TimeoutError, "slow"),
        (lambda weight: explode(ValueError, (each for each in ())), ValueError, "generator"),
        (lambda weight: explode(SystemExit, 3), RuntimeError, "SystemExit"),
        (lambda weight: asyncio.to_thread(explode, asyncio.CancelledError), RuntimeError, "CancelledError"),
    ],
)
async def test_awkward_exceptions_are_neither_a_lost_worker_nor_a_cancel(client, function, expected, message):
    stage = await remote(Applying(function), client)
    with pytest.raises(expected, match=message) as caught:
        await stage()
    assert type(caught.value) is expected


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x, *, target):
        y = self.layers(x)
        return {"y": y, "loss": (y - target).pow(2).mean()}


@pytest.mark.parametrize("batch", [8, 7, 1])
@pytest.mark.parametrize("output", ["y", "loss"])
async def test_replicas_give_the_single_process_gradients(client, batch, output):
    model, target = WithLoss(), rows(batch, requires_grad=False).flip(1)
    single, x, single_x = copy.deepcopy(model), rows(batch), rows(batch)
    async with await replicate(model, client) as parallel:
        assert len({replica.worker for replica in parallel.replicas}) == 2
        optimizers = [optim.SGD(each.parameters(), lr=0.1) for each in (parallel, single)]
        for _ in range(2):
            found, expected = await parallel(x, target=target), single(single_x, target=target)
            assert_same(found, expected)
            await found[output].mean().backward_async()
            expected[output].mean().backward()
            assert_same(grads_of(model), grads_of(single))
            assert_same(x.grad, single_x.grad)
            await asyncio.gather(*(optimizer.step_async() for optimizer in optimizers))


async def test_the_first_replica_updates_the_buffers(client):
    model, single, x = nn.BatchNorm1d(3).double(), nn.BatchNorm1d(3).double(), rows(7)
    await (await replicate(model, client))(x)
    single(x[:4])
    assert_same(model.state_dict(), single.state_dict())


async def test_concurrent_calls_of_replicas_each_count_once(client):
    model, single, x = Counting(), Counting(), rows(7)
    parallel = await replicate(model, client)
    await asyncio.gather(*(parallel(x) for _ in range(20)))
    for _ in range(20):
        single(x[:4])
    assert model.norm.num_batches_tracked.item() == 20 and model.seen.item() == 80
    assert_same(model.state_dict(), single.state_dict())


async def test_replicas_refuse_what_cannot_be_split_or_joined(client):
    parallel = await replicate(Applying(lambda weight, function, *tensors: function(*tensors)), client)
    with pytest.raises(ValueError, match=r"\(4, 3\), \(5, 3\)"):
        await parallel(ag.add, rows(4), rows(5))
    with pytest.raises(ValueError, match="differ"):
        await parallel(len, rows(5))
    with pytest.raises(TypeError, match="averaged"):
        await parallel(lambda x: (x > 0).sum(), rows(5))
    with pytest.raises(BadShape):
        await parallel(lambda x: explode(BadShape, 3, 2) if len(x) == 2 else asyncio.Event().wait(), rows(5))
    assert [await replica.usage() for replica in parallel.replicas] == [(0, 0, 0, 0)] * 2
