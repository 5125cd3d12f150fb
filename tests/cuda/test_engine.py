"""Passes on GPUs: where gradients end up, and which thread launches and waits."""

import asyncio
import itertools
import sys
import threading

import numpy as np
import pytest

import aiograd as ag
from aiograd.utils.checkpoint import checkpoint
from tests.cuda.stand_in import gpus
from tests.helpers import Blocker, awaiting, calling, chain, leaf

DEVICES = ("cpu", "cuda:0", "cuda:1")


def values(tensor):
    return tensor.tolist()


def leaves_on(devices):
    return [leaf(1, 2, device=device) for device in devices]


def product_of(leaves, home):
    """Each leaf is used twice, so that its device has gradients to add up."""
    parts = [(each * each + each).to(home) for each in leaves]
    return (parts[0] * parts[1] * parts[2]).sum()


PRODUCT_GRAD = [12, 180]  # (2x + 1) * (x * x + x) ** 2


def on_this_thread(events):
    return [event for event in events if event.thread is threading.current_thread()]


def unfinished(events):
    """The GPUs on which something was launched after the last wait."""
    return {gpu for gpu, kind in {event.gpu: event.kind for event in events}.items() if kind == "launch"}


def test_to_moves_values_there_and_gradients_back(cupy, gpu):
    x = leaf(1, 2)
    there = x.to(gpu)
    there.retain_grad()
    assert isinstance(there._data, cupy.ndarray)
    (there * there).cpu().sum().backward()
    assert (x.grad.device, x.grad.numpy().tolist()) == (x.device, [2, 4])
    assert (there.grad.device, values(there.grad)) == (gpu, [2, 4])


def test_to_is_differentiable_twice(gpu):
    x = leaf(1, 2)
    (slope,) = ag.autograd.grad((x.to(gpu) ** 3).sum(), x, create_graph=True)
    (curvature,) = ag.autograd.grad(slope.sum(), x)
    assert [each.detach().numpy().tolist() for each in (slope, curvature)] == [[3, 12], [6, 12]]


def test_a_number_on_the_host_goes_with_a_gpu(gpu):
    scale, x = ag.tensor(3.0, dtype=ag.float64, requires_grad=True), leaf(1, 2, device=gpu)
    (scale * x).sum().backward()
    assert (scale.grad.numpy().item(), values(x.grad)) == (3, [3, 3])


def test_other_mixtures_are_refused(fake_cupy):
    for one, other in itertools.permutations(DEVICES, 2):
        with pytest.raises(RuntimeError, match="different devices"):
            ag.ones(2, device=one) + ag.ones(2, device=other)


def test_a_copy_between_gpus_is_ordered_with_both(fake_cupy):
    x = ag.ones(2, device="cuda:0")
    with gpus.recording() as events:
        x.to("cuda:1")
    assert [event[:2] for event in events] == [("wait", 0), ("launch", 1), ("wait", 1)]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("home", DEVICES)
def test_a_blocking_pass_spans_the_host_and_two_gpus(fake_cupy, home, create_graph):
    leaves = leaves_on(DEVICES)
    with gpus.recording() as events:
        for _ in range(2):
            product_of(leaves, home).backward(create_graph=create_graph)
    assert on_this_thread(events) == events
    assert not unfinished(events)
    for each in leaves:
        assert (each.grad.device, values(each.grad / 2)) == (each.device, PRODUCT_GRAD)
    assert [each.grad._data.device.id for each in leaves[1:]] == [0, 1]


def hooked(leaves, home):
    for each in leaves:
        each.register_hook(lambda grad: grad * 1)
    loss = product_of(leaves, home)
    loss.retain_grad()
    return calling(lambda: None, loss)


def in_checkpoints(leaves, home):
    halves = [checkpoint(lambda *given: product_of(given, home) / 4, *leaves, use_reentrant=r) for r in (True, False)]
    return sum(halves) + product_of(leaves, home) / 2


@pytest.mark.parametrize("build", [product_of, hooked, in_checkpoints])
@pytest.mark.parametrize("home", DEVICES)
async def test_an_awaited_pass_leaves_the_gpus_to_other_threads(fake_cupy, home, build):
    leaves = leaves_on(DEVICES)
    for passes in (1, 2):  # the second adds to the first's gradients
        loss = build(leaves, home)
        with gpus.recording() as events:
            await loss.backward_async()
        assert {event.gpu for event in events if event.kind == "launch"} == {0, 1}
        assert not on_this_thread(events)
        assert not unfinished(events)
        assert [values(each.grad / passes) for each in leaves] == [PRODUCT_GRAD] * 3


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("home", DEVICES)
async def test_grad_async_leaves_the_gpus_to_other_threads(fake_cupy, home, create_graph):
    leaves = leaves_on(DEVICES)
    roots = [product_of(leaves, device) / 2 for device in (home, "cuda:1")]
    with gpus.recording() as events:
        grads = await ag.autograd.grad_async(roots, leaves, create_graph=create_graph)
    assert not on_this_thread(events)
    assert [(grad.device, values(grad)) for grad in grads] == [(each.device, PRODUCT_GRAD) for each in leaves]


async def test_anomaly_mode_and_node_hooks_leave_the_gpus_to_other_threads(fake_cupy):
    x = leaf(1, 2, device="cuda:1")
    with ag.autograd.set_detect_anomaly(True):
        moved = x.cpu()
        moved.grad_fn.register_hook(lambda inputs, outputs: None)
        loss = moved.sum()
        with gpus.recording() as events:
            await loss.backward_async()
    assert not on_this_thread(events)
    assert values(x.grad) == [1, 1]


async def test_an_async_node_gets_finished_gradients(fake_cupy):
    x, seen = leaf(1, 2, device="cuda:1"), []

    async def look():
        seen.append(unfinished(events))

    loss = (awaiting(look, x) * 3).sum()
    with gpus.recording() as events:
        await loss.backward_async()
    assert (seen, values(x.grad)) == ([set()], [3, 3])


async def test_a_grad_that_others_can_see_is_added_to_in_place(fake_cupy):
    """The one launch that the loop makes: the commit cannot be left to another thread. Nothing waits for it."""
    x = leaf(1, 2, device="cuda:1")
    x.grad = ag.zeros_like(x)
    view, loss = x.grad[:1], (x * 3).sum()
    with gpus.recording() as events:
        await loss.backward_async()
    assert [(event.kind, event.what) for event in on_this_thread(events)] == [("launch", "add")]
    assert values(view) == [3]


@pytest.mark.parametrize("awaited", [False, True])
async def test_a_fault_that_only_the_last_wait_reports_commits_nothing(fake_cupy, awaited):
    async def run(x):
        loss = (x * 3).sum()
        await loss.backward_async() if awaited else loss.backward()

    def fail_after_the_sum(event):
        if event.kind == "wait" and "add" in launched:
            raise RuntimeError("illegal address")
        launched.append(event.what)

    x, launched = leaf(1, 2, device="cuda:1"), []
    await run(x)
    with gpus.listening(fail_after_the_sum), pytest.raises(RuntimeError, match="illegal address"):
        await run(x)
    assert values(x.grad) == [3, 3]


async def test_launches_between_waits_are_bounded(fake_cupy):
    loss = chain(leaf(1, 2, device="cuda:1"), 2_000).sum()
    with gpus.recording() as events:
        await loss.backward_async()
    runs = [len(list(run)) for kind, run in itertools.groupby(event.kind for event in events) if kind == "launch"]
    assert sum(runs) >= 2_000
    assert max(runs) < 250  # a stretch is 250 µs, and no launch takes less than 1 µs


async def test_a_cancel_stops_the_launches_and_outlasts_them(fake_cupy):
    x, blocker, launches = leaf(1, 2, device="cuda:1"), Blocker(), itertools.count()
    loss = chain(x, 1_000).sum()

    def block_early(event):
        if event.kind == "launch" and next(launches) == 100:
            blocker()

    with gpus.recording() as events, gpus.listening(block_early):
        task = loss.start_backward()
        await blocker.wait_entered()
        task.cancel()
        blocker.release.set()
        await asyncio.wait([task])
    assert task.cancelled()
    assert x.grad is None
    assert next(launches) < 130
    assert not unfinished(events)


async def test_offload_makes_the_gpu_current_and_waits_for_it(fake_cupy):
    x = ag.ones(2, device="cuda:1")
    with gpus.recording() as events:
        current, doubled = await ag.offload(lambda: (gpus.current(), x * 2), device="cuda:1")
    assert not on_this_thread(events)
    assert not unfinished(events)
    assert (current, values(doubled)) == (1, [2, 2])


async def test_many_passes_add_up(gpu):
    x = leaf(1, 2, device=gpu)
    await asyncio.gather(*((x * x).sum().backward_async() for _ in range(20)))
    assert values(x.grad) == [40, 80]


def test_synchronize_waits_for_the_gpu_that_it_names(fake_cupy):
    with gpus.recording() as events:
        ag.cuda.synchronize("cuda:1")
    assert [event[:2] for event in events] == [("wait", 1)]
    with pytest.raises(ValueError, match="not a CUDA device"):
        ag.cuda.synchronize("cpu")


ASKING_FOR_A_GPU = {
    "factory": lambda device: ag.zeros(2, device=device),
    "to": lambda device: ag.zeros(2).to(device),
    "module": lambda device: ag.nn.Linear(2, 2).to(device),
    "synchronize": lambda device: ag.cuda.synchronize(device),
    "offload": lambda device: asyncio.run(ag.offload(np.zeros, 2, device=device)),
}


@pytest.mark.parametrize("ask", ASKING_FOR_A_GPU.values(), ids=ASKING_FOR_A_GPU)
def test_errors_say_what_is_missing(fake_cupy, monkeypatch, ask):
    def without_driver():
        raise RuntimeError("no driver")

    assert (ag.cuda.is_available(), ag.cuda.device_count()) == (True, 2)
    with pytest.raises(RuntimeError, match="no GPU for device cuda:2; this machine has 2"):
        ask("cuda:2")
    for count, problem in ((lambda: 0, "finds no GPU"), (without_driver, r"no GPU is usable \(no driver\)")):
        monkeypatch.setattr(fake_cupy.cuda.runtime, "getDeviceCount", count)
        with pytest.raises(RuntimeError, match=problem):
            ask("cuda")
        assert not ag.cuda.is_available()
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="needs CuPy"):
        ask("cuda")
    assert (ag.cuda.is_available(), ag.cuda.device_count()) == (False, 0)
