"""`step_async`: all or nothing, every gradient exactly once, and no harm to passes in flight."""

import asyncio
import gc
import threading
import weakref

import anyio
import numpy as np
import pytest

import aiograd as ag
from aiograd import optim
from aiograd._values.routines import HEAVY
from aiograd.utils.checkpoint import checkpoint
from tests.helpers import PATIENCE, Blocker, Gate, awaiting, grad_of, leaf, turns, until

SIZES = pytest.mark.parametrize("size", [3, HEAVY + 1], ids=["on_loop", "on_thread"])


def weights(size, value=0.0):
    return ag.full((size,), value, dtype=ag.float64, requires_grad=True)


def value_of(tensor):
    """The one value that all elements have; 0 for a missing gradient."""
    if tensor is None:
        return 0
    array = tensor.detach().numpy()
    assert array.min() == array.max()
    return array.max()


class Observed(optim.SGD):
    """Calls `during()` each time that it starts to compute an update."""

    def __init__(self, parameters, during, **settings):
        super().__init__(parameters, **{"lr": 1.0, **settings})
        self.during = during

    def _rule(self, *args):
        self.during()
        return super()._rule(*args)


def once(action):
    pending = [action]
    return lambda: pending and pending.pop()()


async def blocked_step(**settings):
    """A step on `.grad` = 1 that is in the middle of computing."""
    w, blocker = weights(HEAVY + 1), Blocker()
    optimizer = Observed([w], once(blocker), **settings)
    w.grad = ag.ones_like(w)
    task = asyncio.create_task(optimizer.step_async())
    await blocker.wait_entered()
    return w, optimizer, blocker, task


@pytest.mark.parametrize("size", [3, 140_000], ids=["whole", "in_pieces"])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda p: optim.AdamW(p, amsgrad=True),
        lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
        lambda p: optim.NAdam(p, weight_decay=0.1),
        optim.RAdam,
        optim.Adamax,
        optim.Adadelta,
    ],
)
async def test_it_gives_the_same_bits_as_step(make, size):
    grads = np.random.default_rng(0).normal(size=(3, size))
    large, small = weights(size, 1.0), weights(3, 1.0)
    awaited, plain = make([large]), make([small])
    for grad in grads:
        await awaited.step_async([ag.tensor(grad)])
        small.grad = ag.tensor(grad[-3:])
        plain.step()
    assert large.tolist()[-3:] == small.tolist()
    for name, value in plain.state[small].items():
        assert awaited.state[large][name].flatten()[-3:].tolist() == value.flatten().tolist()


async def test_given_gradients_go_by_order_or_by_key_and_leave_grad_alone():
    a, b = leaf(0.0), leaf(0.0)
    a.grad = ag.ones_like(a) * 100
    optimizer = optim.SGD([{"params": [a]}, {"params": [b], "lr": 10}], lr=1)
    await optimizer.step_async(await ag.autograd.grad_async((a + 2 * b).sum(), [a, b]))
    await optimizer.step_async([None, ag.ones_like(b)])
    await optimizer.step_async({a: ag.ones_like(a), b: None})
    assert (a.item(), b.item(), a.grad.item(), b.grad) == (-2, -30, 100, None)


@pytest.mark.parametrize(
    ("grads", "error", "words"),
    [
        (lambda a, b: [a], ValueError, "1 gradients for 2 parameters"),
        (lambda a, b: a, TypeError, "sequence or a dict"),
        (lambda a, b: {"weight": a}, ValueError, "'weight' is not one of"),
        (lambda a, b: [a, np.ones(2)], TypeError, "must be a Tensor"),
        (lambda a, b: [a, a], RuntimeError, r"shape \(1,\) does not fit"),
        (lambda a, b: [a, b.to("cpu:1")], RuntimeError, "cpu:1"),
    ],
)
async def test_gradients_that_do_not_fit_change_nothing(grads, error, words):
    a, b = leaf(1.0), leaf(1.0, 1.0)
    optimizer = optim.Adam([a, b])
    with pytest.raises(error, match=words):
        await optimizer.step_async(grads(a, b))
    assert (a.tolist(), a._version, optimizer.state) == ([1], 0, {})


async def test_a_bad_priority_takes_no_gradient():
    w = leaf(0.0)
    w.grad = ag.ones_like(w)
    with pytest.raises(TypeError, match="priority"):
        await optim.SGD([w]).step_async(priority="high")
    assert grad_of(w) == 1


@pytest.mark.parametrize(("size", "on_loop"), [(3, True), (HEAVY + 1, False)])
async def test_only_a_cheap_step_computes_on_the_loop_and_every_step_yields(size, on_loop):
    w, threads, turned = weights(size), [], []
    optimizer = Observed([w], lambda: threads.append(threading.current_thread()))
    for grads in ([ag.ones_like(w)], None):
        asyncio.get_running_loop().call_soon(turned.append, True)
        await optimizer.step_async(grads)
        assert turned.pop()
    assert [thread is threading.current_thread() for thread in threads] == [on_loop]


@pytest.mark.parametrize("size", [3, HEAVY // 3], ids=["on_loop", "on_thread"])
@pytest.mark.parametrize("through_grad", [True, False])
async def test_every_gradient_of_300_handlers_is_applied_exactly_once(size, through_grad):
    w = weights(size)
    optimizer = optim.SGD([w], lr=1)

    async def handler(amount):
        loss = (w * amount).sum() + 0 * (w * w).sum()  # the second term saves the weights
        await turns(amount % 5)
        if through_grad:
            await loss.backward_async()
            await turns(amount % 3)
            await optimizer.step_async()
        else:
            await optimizer.step_async(await ag.autograd.grad_async(loss, [w]))

    await asyncio.gather(*map(handler, range(1, 301)))
    assert (value_of(w), w.grad) == (-sum(range(1, 301)), None)


@SIZES
async def test_a_cancel_at_any_turn_applies_all_or_gives_all_back(size):
    for delay in range(100_000):
        a, b = weights(size), weights(2)
        optimizer = optim.SGD([a, b], lr=1, momentum=0.5)
        taken = a.grad = ag.ones_like(a)
        b.grad = ag.ones_like(b)
        task = asyncio.create_task(optimizer.step_async())
        await turns(delay if delay < 12 else delay**2)
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            break
        assert (value_of(a), value_of(b), a._version, optimizer.state) == (0, 0, 0, {})
        assert a.grad is taken
        assert (value_of(a.grad), value_of(b.grad)) == (1, 1)
    assert delay > 1
    assert (value_of(a), value_of(b), a.grad, b.grad, len(optimizer.state)) == (-1, -1, None, None, 2)


@SIZES
async def test_cancels_among_queued_steps_lose_no_gradient(size):
    w, random = weights(size), np.random.default_rng(1)
    optimizer = optim.SGD([w], lr=1)
    tasks = []
    for _ in range(60):
        w.sum().backward()
        tasks.append(asyncio.create_task(optimizer.step_async(priority=int(random.integers(3)))))
        await turns(random.integers(3))
        tasks[-1 - random.integers(min(len(tasks), 8))].cancel()
    await asyncio.wait(tasks)
    assert {task.cancelled() or task.result() for task in tasks} == {True, None}
    assert value_of(w.grad) - value_of(w) == 60


async def test_a_cancelled_step_adds_to_gradients_that_came_meanwhile_however_often_it_is_cancelled():
    w, _, blocker, task = await blocked_step()
    assert w.grad is None
    (w * 10).sum().backward()
    newer = w.grad
    task.cancel()
    await turns(5)
    assert not task.done()  # not while it still computes
    blocker.release.set()
    while not task.done():
        task.cancel()
        await turns(1)
    assert task.cancelled()
    assert w.grad is newer
    assert (value_of(w), value_of(w.grad)) == (0, 11)


@SIZES
async def test_deadlines_of_asyncio_and_anyio_give_the_gradient_back(size):
    w = weights(size)
    w.grad = ag.ones_like(w)
    optimizer = optim.SGD([w], lr=1)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await optimizer.step_async()
    with anyio.move_on_after(0) as scope:
        await optimizer.step_async()
    assert scope.cancelled_caught
    assert (value_of(w), value_of(w.grad)) == (0, 1)


@SIZES
async def test_an_error_on_the_second_parameter_changes_neither(size):
    a, b, calls = weights(size), weights(size), iter([1, 0])
    optimizer = Observed([a, b], lambda: 1 / next(calls), momentum=0.9)
    (a + b).sum().backward()
    with pytest.raises(ZeroDivisionError):
        await optimizer.step_async()
    assert (value_of(a), value_of(b), value_of(a.grad), value_of(b.grad), optimizer.state) == (0, 0, 1, 1, {})


async def test_closing_the_engine_stops_queued_steps_and_gives_their_gradients_back():
    engine = ag.Engine()
    with engine.use():
        w, optimizer, blocker, first = await blocked_step()
        w.sum().backward()
        second = asyncio.create_task(optimizer.step_async())
    await until(lambda: w.grad is None)
    closing = asyncio.create_task(engine.aclose(cancel=True))
    await turns(3)
    blocker.release.set()
    await closing
    assert (value_of(w), value_of(w.grad)) == (0, 2)
    await asyncio.wait([first, second])
    assert first.cancelled() and second.cancelled()


async def test_waiting_steps_go_by_priority_then_by_arrival():
    w, optimizer, blocker, first = await blocked_step()
    order = []

    async def step(name, priority):
        await optimizer.step_async([ag.ones_like(w)], priority)
        order.append(name)

    tasks = [asyncio.create_task(step(*each)) for each in [("low", 0), ("also low", 0), ("high", 1)]]
    await turns(3)
    blocker.release.set()
    await asyncio.gather(first, *tasks)
    assert (order, value_of(w), w._version) == (["high", "low", "also low"], -4, 4)


async def test_graphs_and_views_keep_the_weights_of_their_forward_pass():
    w, x, gate = leaf(2.0, 3.0), leaf(1.0, 1.0), Gate()
    optimizer, view, before = optim.SGD([w], lr=1), w[1:], w.detach()
    in_flight = asyncio.create_task(awaiting(gate, (w * w * x).sum() + (view * view).sum()).backward_async())
    await gate.wait_reached()
    await optimizer.step_async([ag.ones_like(w)])
    with ag.no_grad():
        w.mul_(10)  # the new memory is nothing to the old graph
    gate.release.set()
    await in_flight
    assert (w.grad.tolist(), x.grad.tolist()) == ([4, 12], [4, 9])
    assert (w.tolist(), before.tolist(), view.tolist(), w._version) == ([10, 20], [2, 3], [3], 2)


class Product(ag.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, grad * x


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "product",
    [Product.apply, lambda x, w: checkpoint(lambda x: x * w.t(), x, use_reentrant=False)],
    ids=["function", "checkpoint"],
)
async def test_functions_and_checkpoints_keep_the_weights_of_their_forward_pass(product, create_graph):
    w, x = leaf(2.0), leaf(5.0)
    loss = product(x, w).sum()
    await optim.SGD([w], lr=1).step_async([ag.ones_like(w)])
    grads = await ag.autograd.grad_async(loss, [x, w], create_graph=create_graph)
    assert (w.item(), [grad.item() for grad in grads]) == (1, [2, 5])


async def test_a_later_write_in_place_is_noticed_by_graphs_on_the_new_weights():
    w = leaf(2.0)
    optimizer = optim.SGD([w], lr=1)
    await optimizer.step_async([ag.ones_like(w)])
    loss = (w * w).sum()
    w.grad = ag.ones_like(w)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@pytest.mark.parametrize(
    ("meddle", "expected"),
    [
        (lambda w, optimizer: w.detach().fill_(10), 9),
        (lambda w, optimizer: setattr(w, "data", ag.full_like(w, 20)), 19),
        (lambda w, optimizer: optimizer.state[w].update(momentum_buffer=ag.full_like(w, 4)), -3),
        (lambda w, optimizer: ((w * 2).sum().backward(), optimizer.step()), -4),
    ],
    ids=["write", "data", "state", "step"],
)
async def test_a_step_computes_again_if_what_it_read_has_moved(meddle, expected):
    w, optimizer, blocker, task = await blocked_step(momentum=0.5)
    meddle(w, optimizer)
    blocker.release.set()
    await task
    assert value_of(w) == expected


async def test_a_step_that_always_loses_the_race_still_ends():
    w, rivals = weights(HEAVY + 1), []

    def rival():
        if threading.current_thread() is not threading.main_thread():
            rivals.append(w.detach().add_(1))

    await Observed([w], rival).step_async([ag.full_like(w, 100)])
    assert len(rivals) > 1
    assert value_of(w) == len(rivals) - 100


async def test_a_gradient_that_is_written_to_meanwhile_is_refused():
    w, blocker = weights(HEAVY + 1), Blocker()
    grad = ag.ones_like(w)
    task = asyncio.create_task(Observed([w], blocker).step_async([grad]))
    await blocker.wait_entered()
    grad.zero_()
    blocker.release.set()
    with pytest.raises(RuntimeError, match="modified in place"):
        await task
    assert w._version == 0


@SIZES
def test_loops_in_several_threads_share_one_optimizer(size):
    w = weights(size)
    optimizer = optim.SGD([w], lr=1)

    async def handler():
        await (w.sum() + 0 * (w * w).sum()).backward_async()
        await optimizer.step_async()

    async def serve():
        await asyncio.gather(*(handler() for _ in range(15)))

    threads = [threading.Thread(target=asyncio.run, args=[serve()]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert (value_of(w), w.grad) == (-45, None)


def test_a_step_on_a_loop_that_stands_still_holds_up_no_other_loop():
    w = weights(3)
    optimizer, stalled = optim.SGD([w], lr=1), asyncio.new_event_loop()
    w.grad = ag.ones_like(w)
    task = stalled.create_task(optimizer.step_async())
    stalled.call_soon(stalled.stop)
    stalled.run_forever()
    assert not task.done() and w.grad is None
    asyncio.run(asyncio.wait_for(optimizer.step_async([ag.full_like(w, 10)]), PATIENCE))
    stalled.run_until_complete(task)
    stalled.close()
    assert value_of(w) == -11


async def test_a_step_that_is_dropped_unfinished_gives_its_gradient_back():
    w = weights(3)
    w.grad = ag.ones_like(w)
    optimizer = optim.SGD([w], lr=1)
    step = optimizer.step_async()
    step.send(None)
    assert w.grad is None
    step.close()  # what the collector does to the tasks of a closed loop
    assert value_of(w.grad) == 1
    await asyncio.wait_for(optimizer.step_async(), PATIENCE)
    assert value_of(w) == -1


@SIZES
async def test_old_weights_are_freed_without_the_collector(size):
    w = weights(size)
    old = weakref.ref(w._data)
    gc.disable()
    try:
        await optim.Adam([w]).step_async([ag.ones_like(w)])
        await until(lambda: old() is None)
    finally:
        gc.enable()


async def test_a_step_in_inference_mode_leaves_trainable_weights():
    w = leaf(3.0)
    optimizer = optim.SGD([w], lr=1, momentum=0.5)
    with ag.inference_mode():
        await optimizer.step_async([ag.ones_like(w)])
    (w * w).sum().backward()
    optimizer.step()
    assert w.item() == 2 - (0.5 + 4)


async def test_an_optimizer_with_its_own_step_is_refused():
    class Halving(optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].detach().div_(2)

    w = leaf(2.0)
    w.grad = ag.ones_like(w)
    with pytest.raises(NotImplementedError, match="offload"):
        await Halving([w]).step_async()
    assert (w.item(), w.grad.item()) == (2, 1)


async def test_a_cancel_does_not_cut_an_offloaded_step_in_half():
    a, b, blocker = weights(HEAVY + 1), weights(HEAVY + 1), Blocker()
    optimizer = Observed([a, b], once(blocker))
    (a + b).sum().backward()
    task = asyncio.create_task(ag.offload(optimizer.step))
    await blocker.wait_entered()
    task.cancel()
    blocker.release.set()
    await asyncio.wait([task])
    assert (task.cancelled(), value_of(a), value_of(b)) == (True, -1, -1)
