"""What a commit does to `.grad`: its identity, its memory, and its sum under contention."""

import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiograd as ag
from aiograd._backward.commit import Commit
from tests.helpers import Gate, awaiting, calling, grad_of, leaf, until

SIZES = pytest.mark.parametrize("size", [3, 300, 300_000])


@SIZES
async def test_grads_share_no_memory_with_each_other_or_the_given_gradient(size):
    a, b, given = ag.ones(size, requires_grad=True), ag.ones(size, requires_grad=True), ag.ones(size, 1)
    for _ in range(2):
        await (a.view(size, 1) + b.view(size, 1)).backward_async(given)
    assert set(grad_of(a)) == set(grad_of(b)) == {2.0} and set(given.numpy().ravel()) == {1.0}
    results = await ag.autograd.grad_async(a + b, [a, b], given.view(size))
    arrays = [each.numpy() for each in (a.grad, b.grad, given, *results)]
    assert not any(np.shares_memory(p, q) for at, p in enumerate(arrays) for q in arrays[:at])
    assert all(array.flags.writeable for array in arrays)


@SIZES
async def test_a_gradient_that_user_code_kept_is_not_taken_over_or_added_to(size):
    x, kept = ag.ones(size, requires_grad=True), []
    y = x * 1.0
    y.register_hook(kept.append)
    x.register_hook(kept.append)
    await ((y + x) * ag.full((size,), 2.0)).sum().backward_async()
    x.grad.zero_()
    assert [set(each.numpy()) for each in kept] == [{2.0}, {4.0}]


@SIZES
@pytest.mark.parametrize("see", [lambda grad: grad.numpy(), lambda grad: grad[1:], ag.detach, lambda grad: grad.data])
async def test_grad_keeps_its_identity_and_whoever_sees_its_memory_sees_the_sum(size, see):
    x = ag.ones(size, requires_grad=True)
    await x.sum().backward_async()
    grad, seen = x.grad, see(x.grad)
    await x.sum().backward_async()
    assert x.grad is grad and grad._version == 1 and float(seen[-1]) == 2.0


@SIZES
async def test_assigned_grads_may_be_parts_of_one_buffer_or_the_same_tensor(size):
    a, b, c, d = (ag.ones(size, requires_grad=True) for _ in range(4))
    flat = ag.zeros(2 * size)
    a.grad, b.grad = flat[:size], flat[size:]
    c.grad = d.grad = ag.zeros(size)
    await (a + 2 * b + 3 * c + 4 * d).sum().backward_async()
    assert (flat[0].item(), flat[-1].item(), set(grad_of(c))) == (1.0, 2.0, {7.0})


@SIZES
async def test_one_leafs_grad_may_be_given_to_another(size):
    a, b = ag.ones(size, requires_grad=True), ag.ones(size, requires_grad=True)
    await a.sum().backward_async()
    b.grad = a.grad
    await (2 * a + 4 * b).sum().backward_async()
    assert set(grad_of(a)) == {7.0}


async def test_a_grad_set_during_the_pass_is_the_one_added_to():
    x, gate = leaf(1.0), Gate()
    x.grad = ag.tensor(np.array([100.0]))
    task = (awaiting(gate, leaf(1.0)) + x).sum().start_backward()
    await gate.wait_reached()
    x.grad = ag.tensor(np.array([10.0]))
    gate.release.set()
    await task
    assert grad_of(x) == [11.0]


@pytest.mark.parametrize("meddle", [lambda x: x.grad.add_(10), lambda x: setattr(x, "grad", x.grad + 10)])
async def test_a_grad_that_moves_after_the_sum_was_prepared_is_summed_again(monkeypatch, meddle):
    x, prepare, meddled = ag.ones(300_000, requires_grad=True), Commit.prepare, []
    await x.sum().backward_async()

    def prepare_then_meddle(self):
        yield from prepare(self)
        if not meddled:
            meddled.append(meddle(x))

    monkeypatch.setattr(Commit, "prepare", prepare_then_meddle)
    await x.sum().backward_async()
    assert meddled and set(grad_of(x)) == {12.0}


async def test_large_sums_are_done_off_the_loop_and_once_each(monkeypatch):
    x, prepare, threads = ag.ones(300_000, requires_grad=True), Commit._prepare, []
    monkeypatch.setattr(Commit, "_prepare", lambda *args: (threads.append(threading.current_thread()), prepare(*args)))
    await asyncio.gather(*(x.sum().backward_async() for _ in range(30)))
    assert len(threads) == 30 and threading.current_thread() not in threads and set(grad_of(x)) == {30.0}


@pytest.mark.parametrize("size", [300, 300_000])
@pytest.mark.parametrize("blocking", [False, True])
async def test_memory_error_in_the_commit_changes_nothing(monkeypatch, size, blocking):
    leaves, prepare, calls = [ag.ones(size, requires_grad=True) for _ in range(3)], Commit._prepare, []
    await sum(leaves).sum().backward_async()

    def run_out(*args):
        calls.append(1)
        if len(calls) == 3:
            raise MemoryError
        prepare(*args)

    monkeypatch.setattr(Commit, "_prepare", run_out)
    with pytest.raises(MemoryError):
        sum(leaves).sum().backward() if blocking else await sum(leaves).sum().backward_async()
    assert [set(grad_of(x)) for x in leaves] == [{1.0}] * 3


async def test_memory_error_in_a_node_changes_nothing():
    x = leaf(1.0)
    with pytest.raises(MemoryError):
        await (calling(lambda: np.empty(1 << 56), x) + x).sum().backward_async()
    assert x.grad is None


async def test_a_grad_that_cannot_be_written_fails_the_whole_commit():
    a, b = leaf(1.0, 1.0), leaf(1.0, 1.0)
    b.grad = ag.from_numpy(np.broadcast_to(0.0, 2))
    with pytest.raises(RuntimeError, match="read-only"):
        await (a + b).sum().backward_async()
    b.grad = ag.zeros(1, dtype=ag.float64).expand(2)
    with pytest.raises(RuntimeError, match="expanded"):
        await (a + b).sum().backward_async()
    assert a.grad is None


async def test_a_write_to_the_given_gradient_during_the_pass_is_an_error():
    x, gate, given = leaf(1.0), Gate(), ag.ones(1, dtype=ag.float64)
    task = awaiting(gate, x).start_backward(given)
    await gate.wait_reached()
    given.mul_(5)
    gate.release.set()
    with pytest.raises(RuntimeError, match="modified"):
        await task
    assert x.grad is None


async def test_an_error_in_a_callback_leaves_the_gradients_whole():
    x = leaf(1.0)
    task = calling(lambda: ag.autograd.queue_callback(lambda: 1 / 0), x).sum().start_backward()
    with pytest.raises(ZeroDivisionError):
        await task
    assert task.committed and grad_of(x) == [1.0]


async def test_a_cancel_during_a_callback_unwinds_it_and_drops_the_rest():
    x, gate, later = leaf(1.0), Gate(), []
    queue = ag.autograd.queue_callback
    task = calling(lambda: (queue(gate), queue(lambda: later.append(1))), x).sum().start_backward()
    await gate.wait_reached()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and task.committed and gate.left and not later and grad_of(x) == [1.0]


@SIZES
async def test_loops_and_blocking_threads_on_shared_leaves_add_up_exactly(size):
    leaves = [ag.ones(size, requires_grad=True) for _ in range(2)]

    async def many():
        await asyncio.gather(*((leaves[0] + leaves[1]).sum().backward_async() for _ in range(15)))

    def blocking():
        for _ in range(15):
            (leaves[0] + leaves[1]).sum().backward()

    threads = [threading.Thread(target=target) for target in (blocking, *[lambda: asyncio.run(many())] * 2)]
    for thread in threads:
        thread.start()
    await many()
    await until(lambda: not any(thread.is_alive() for thread in threads))
    for x in leaves:
        assert_array_equal(grad_of(x), np.full(size, 60.0))


async def test_a_grad_left_over_from_another_shape_fails_the_whole_commit():
    a, b = leaf(1.0, 1.0), leaf(1.0, 1.0)
    await (a + b).sum().backward_async()
    exported = [a.grad.numpy(), b.grad.numpy()]
    b.data = ag.ones(3, dtype=ag.float64)
    with pytest.raises(RuntimeError, match=r"shape \(3,\) cannot be added"):
        await (b.sum() + a.sum()).backward_async()
    await a.sum().backward_async()
    assert [array.tolist() for array in exported] == [[2.0, 2.0], [1.0, 1.0]]


async def test_a_first_grad_is_laid_out_like_its_tensor():
    by_columns, by_rows = ag.ones(2, 3).t().requires_grad_(), ag.ones(2, 3, requires_grad=True)
    await (by_columns * ag.ones(3, 2) + by_rows.t() * 2).sum().backward_async()
    assert (by_columns.grad.stride(), by_rows.grad.stride()) == ((1, 3), (3, 1))


@SIZES
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_grad_that_is_the_given_gradient_counts_as_it_was_before_the_commit(size, which, is_exported):
    a, b = leaves = [ag.ones(size, requires_grad=True) for _ in range(2)]
    (a + b).sum().backward()
    exported = [each.grad.numpy() for each in leaves if is_exported]
    (a + b).backward(leaves[which].grad)
    assert all(set(array) == {2.0} for array in (grad_of(a), grad_of(b), *exported))


def test_a_pass_that_commits_during_a_step_counts_for_every_parameter():
    a, b = leaf(0.0), leaf(0.0)
    (a + b).sum().backward()
    late = [(a + b).sum()]

    class Overtaken(ag.optim.SGD):
        def _update(self, *args):
            update = super()._update(*args)
            while late:
                late.pop().backward()
            return update

    Overtaken([a, b], lr=1.0).step()
    assert a.item() == b.item() == -2.0
