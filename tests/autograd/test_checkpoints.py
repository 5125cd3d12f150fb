"""Checkpoints among other tasks: their draws, their updates to the weights, and cancels."""

import asyncio
import threading
import weakref

import pytest

import aiograd as ag
from aiograd.utils.checkpoint import checkpoint
from tests.autograd.test_async_user_code import Store
from tests.helpers import PATIENCE, awaiting, leaf, unrelated_thread, until

both_kinds = pytest.mark.parametrize("reentrant", [False, True])


def draw_elsewhere():
    drawn = []
    thread = unrelated_thread(lambda: drawn.append(ag.rand(1).item()))
    thread.start()
    thread.join()
    return drawn[0]


@both_kinds
@pytest.mark.parametrize("depth", [1, 2])
async def test_draws_are_replayed_while_others_draw(reentrant, depth):
    x, others = leaf(1, 1), []

    def noisy(x, depth):
        x = x * ag.rand(2, dtype=ag.float64)
        others.append(draw_elsewhere())
        x = checkpoint(noisy, x, depth - 1, use_reentrant=reentrant) if depth > 1 else x
        return x * ag.rand(2, dtype=ag.float64)

    y = checkpoint(noisy, x, depth, use_reentrant=reentrant)
    forward_draws, position = len(others), ag.default_generator.get_state()
    await y.sum().backward_async()
    assert x.grad.tolist() == pytest.approx(y.tolist())
    ag.default_generator.set_state(position)
    assert others[forward_draws:] == [ag.rand(1).item() for _ in others[forward_draws:]] != []


@both_kinds
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("update", ["data", "step_async"])
async def test_recomputation_uses_the_weights_of_the_forward_pass(reentrant, depth, update):
    x, w, passed = leaf(1, 2), ag.nn.Parameter(ag.tensor([3.0, 4.0], dtype=ag.float64)), leaf(5, 6)

    def block(x, passed, depth):
        if depth > 1:
            return checkpoint(block, x * 1, passed, depth - 1, use_reentrant=reentrant)
        return x * w * w[:] * passed

    y = checkpoint(block, x, passed, depth, use_reentrant=reentrant).sum()
    if update == "data":
        w.data, passed.data = w.data - 1, passed.data - 1
    else:
        await ag.optim.SGD([w, passed], lr=1).step_async([ag.ones_like(w)] * 2)
    await y.backward_async()
    assert w.tolist() == [2, 3]
    assert [each.grad.tolist() for each in (x, w, passed)] == [[45, 96], [30, 96], [9, 32]]


@both_kinds
def test_a_weight_written_in_place_is_an_error(reentrant):
    x, w = leaf(1), leaf(3)
    y = checkpoint(lambda x: (x + w).sin(), x, use_reentrant=reentrant)
    with ag.no_grad():
        w -= 1
    with pytest.raises(RuntimeError, match="modified"):
        y.backward()
    assert x.grad is None and w.grad is None


@both_kinds
async def test_a_cancel_during_recomputation_commits_nothing(reentrant):
    x, first, second = leaf(1), leaf(2), leaf(3)
    recomputing, release, runs = threading.Event(), threading.Event(), []

    def stalling(x):
        runs.append("began")
        if runs.count("began") == 2:
            recomputing.set()
            release.wait(PATIENCE)
        y = x * first
        runs.append("went on")
        return y * y

    y = checkpoint(stalling, x, use_reentrant=reentrant)
    y = checkpoint(lambda y: y * second, y, use_reentrant=reentrant)
    task = y.start_backward(retain_graph=True)
    await until(recomputing.is_set)
    task.cancel()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert runs == ["began", "went on", "began"]
    assert [each.grad for each in (x, first, second)] == [None] * 3
    await y.backward_async()
    assert [each.grad.item() for each in (x, first, second)] == [24, 12, 4]


@both_kinds
async def test_async_nodes_inside(reentrant):
    x, loops = leaf(2), []

    async def note():
        loops.append(asyncio.get_running_loop())

    await checkpoint(lambda x: awaiting(note, x * x) * x, x, use_reentrant=reentrant).backward_async()
    assert (x.grad.item(), loops) == (12, [asyncio.get_running_loop()])


@both_kinds
@pytest.mark.parametrize("depth", [1, 2])
async def test_inputs_wait_in_an_async_store(reentrant, depth):
    def cube(x, depth):
        return checkpoint(cube, x * 1, depth - 1, use_reentrant=reentrant) if depth > 1 else x * x * x

    x, store = leaf(2), Store()
    inner = x * 1
    memory = weakref.ref(inner._data)
    with store.hooks():
        y = checkpoint(cube, inner, depth, use_reentrant=reentrant)
    del inner
    assert memory() is None
    await y.backward_async()
    assert (x.grad.item(), store.fetched) == (12, 1)


@both_kinds
def test_what_is_in_between_is_not_kept(reentrant):
    def block(x):
        between = x.exp()
        memories.append(weakref.ref(between._data))
        return between.sin()

    memories = []
    y = checkpoint(block, leaf(1), use_reentrant=reentrant)
    assert [each() for each in memories] == [None]
    y.backward()
    assert [each() for each in memories] == [None, None]


@both_kinds
async def test_overlapping_passes_share_a_checkpoint(reentrant):
    x = leaf(2)
    y = checkpoint(lambda x: awaiting(lambda: asyncio.sleep(0), x * x) * x, x, use_reentrant=reentrant)
    await asyncio.gather(*(y.backward_async(retain_graph=True) for _ in range(4)))
    assert x.grad.item() == 48


def test_an_async_function_is_refused():
    with pytest.raises(TypeError, match="must be a def"):
        checkpoint(asyncio.sleep, 0)
