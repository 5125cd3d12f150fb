"""L-BFGS: one algorithm for both steps, points that only the closure sees, and all or nothing."""

import asyncio
import contextlib
import copy
import gc
import itertools
import math
import threading
import weakref

import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.utils.checkpoint import checkpoint
from tests.helpers import Gate, leaf, turns, unrelated_thread, until

pytestmark = pytest.mark.one_loop
WOLFE = {"line_search_fn": "strong_wolfe"}
METHODS = pytest.mark.parametrize("method", ["step", "step_async"])


async def step(optimizer, method, closure):
    return optimizer.step(closure) if method == "step" else await optimizer.step_async(closure)


def closure_for(optimizer, loss_of):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        return loss

    return closure


def plain(value):
    if isinstance(value, dict | list):
        return {key: plain(item) for key, item in (value.items() if isinstance(value, dict) else enumerate(value))}
    return value.tolist() if isinstance(value, ag.Tensor) else value


def in_another_thread(function):
    results = []
    (thread := unrelated_thread(lambda: results.append(function()))).start()
    thread.join()
    return results[0]


class Bowl:
    """Its minimum is at 3. The closure awaits `pause()` in its second call, the first at a new point."""

    def __init__(self, pause=None, size=2):
        self.w, self.pause, self.calls = nn.Parameter(ag.zeros(size, dtype=ag.float64)), pause, 0
        self.optimizer = optim.LBFGS([self.w], **WOLFE)

    async def closure(self):
        self.optimizer.zero_grad()
        loss = (self.w - 3).square().sum()
        await loss.backward_async()
        self.calls += 1
        if self.calls == 2 and self.pause is not None:
            await self.pause()
        return loss

    def start(self):
        return asyncio.create_task(self.optimizer.step_async(self.closure))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", ag.tensor(0))

    def forward(self, x):
        self.calls += 1
        return x


class Network:
    """With statistics, a buffer of its own, and a leaf that is not the optimizer's."""

    def __init__(self):
        ag.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), Counting(), nn.Linear(3, 1)).double()
        self.x = ag.randn(5, 2, dtype=ag.float64, requires_grad=True)
        self.optimizer = optim.LBFGS(self.model.parameters(), max_iter=3, **WOLFE)

    def closure(self):
        self.model.zero_grad()
        (loss := (self.model(self.x)[:, 0] - ag.arange(5)).square().mean()).backward()
        return loss

    def state(self):
        return plain([self.model.state_dict(), self.optimizer.state_dict()])

    def grads(self):
        return plain([each.grad for each in (self.x, *self.model.parameters())])


@METHODS
@pytest.mark.parametrize("settings", [{}, WOLFE])
@pytest.mark.parametrize("dtype", [ag.float32, ag.float64])
async def test_it_finds_a_minimum_with_parameters_of_any_shape(method, settings, dtype):
    weights = [nn.Parameter(ag.zeros(shape, dtype=dtype)) for shape in [(), (0, 2), (3,)]]
    weights.append(nn.Parameter(ag.zeros(2, 3, dtype=dtype).T))
    table, unused = nn.Embedding(3, 1, sparse=True), nn.Parameter(ag.ones(1))
    optimizer, target = optim.LBFGS([*weights, table.weight, unused], **settings), ag.arange(6).reshape(3, 2)

    def loss():
        return (weights[0] - 1) ** 2 + (weights[3] - target).square().sum() + (table(ag.tensor([1])) - 2).square().sum()

    first = loss().item()
    assert (await step(optimizer, method, closure_for(optimizer, loss))).item() == first
    assert loss().item() < 1e-6 and unused.item() == 1 and {each.dtype for each in weights} == {dtype}


async def test_both_steps_give_the_same_bits_and_resume_from_a_file(tmp_path):
    ours, other = Network(), Network()
    for _ in range(2):
        await ours.optimizer.step_async(ours.closure)
        other.optimizer.step(other.closure)
        assert ours.state() == other.state()
        ag.save(ours.optimizer.state_dict(), tmp_path / "state")
        ours.optimizer = optim.LBFGS(ours.model.parameters())
        ours.optimizer.load_state_dict(ag.load(tmp_path / "state"))
    assert ours.model[1].num_batches_tracked.item() == ours.model[2].calls.item() > 4
    assert ours.x.grad.allclose(other.x.grad) and ours.model[0].weight.grad is None


async def test_only_the_closure_and_what_it_starts_see_the_points():
    w, points, outside = nn.Parameter(ag.zeros(())), [], []
    optimizer, asked, answered = optim.LBFGS([w], **WOLFE), asyncio.Queue(), asyncio.Queue()

    async def onlooker():
        while True:
            await asked.get()
            answered.put_nowait((w.item(), w.grad))

    async def read():
        return w.item()

    class Square(ag.autograd.Function):
        @staticmethod
        async def forward(ctx, x):
            points[-1].append(x.item())
            return (x - 3) ** 2

        @staticmethod
        async def backward(ctx, grad):
            return 2 * (w - 3) * grad

    async def closure():
        with ag.snapshot():
            points.append([w.item(), await ag.offload(w.item), await asyncio.create_task(read())])
        await (loss := await Square.apply_async(w)).backward_async()
        assert w.grad.item() == 2 * (w.item() - 3)
        asked.put_nowait(None)
        outside.extend([await answered.get(), in_another_thread(lambda: (w.item(), w.grad))])
        return loss

    looking = asyncio.create_task(onlooker())
    await optimizer.step_async(closure)
    looking.cancel()
    assert [set(each) for each in points] == [{0}, {1}, {3}] and set(outside) == {(0, None)} and w.item() == 3


@pytest.mark.parametrize("through", [ag.capture, lambda f: lambda: checkpoint(f, use_reentrant=False)])
async def test_captured_and_checkpointed_code_sees_the_points(through):
    w = nn.Parameter(ag.zeros(2, dtype=ag.float64))
    optimizer = optim.LBFGS([w], **WOLFE)
    await optimizer.step_async(closure_for(optimizer, through(lambda: (w.exp() - 3 * w).sum())))
    assert w.tolist() == pytest.approx([math.log(3)] * 2, abs=1e-4)


@METHODS
async def test_a_closure_may_assign_the_gradient_and_write_to_the_weights(method):
    w, seen = nn.Parameter(ag.full((2,), 9.0)), []

    def closure():
        with ag.no_grad():
            w.clamp_(max=5)
        w.data = w.data.clamp(min=-5)
        seen.append(w.tolist())
        w.grad = 2 * (w.detach() - 3)
        return float((w.detach() - 3).square().sum())

    assert await step(optim.LBFGS([w]), method, closure) == 8
    assert seen[0] == [5, 5] and w.tolist() == pytest.approx([3, 3])


@METHODS
async def test_a_view_from_before_the_step_sees_the_points(method):
    w = nn.Parameter(ag.zeros(3, 2).T)
    optimizer, row = optim.LBFGS([w], **WOLFE), w[1]
    await step(optimizer, method, closure_for(optimizer, lambda: (row - ag.arange(3)).square().sum() + w[0, 0] ** 2))
    assert w.flatten().tolist() == pytest.approx([0, 0, 0, 0, 1, 2], abs=1e-5)


@METHODS
async def test_tied_parameters_stay_tied(method):
    a = nn.Parameter(ag.zeros(2, 2))
    b = nn.Parameter(a.T)
    optimizer, target = optim.LBFGS([a], **WOLFE), ag.arange(4.0).reshape(2, 2)

    def loss():
        assert b.T.equal(a)
        return (a - target).square().sum()

    await step(optimizer, method, closure_for(optimizer, loss))
    assert a.allclose(target, atol=1e-5) and b.data_ptr() == a.data_ptr()


async def test_an_optimizer_inside_the_closure_sees_its_own_steps():
    w = leaf(0.0)

    async def closure():
        inner = optim.SGD([v := leaf(0.0)], lr=0.25)
        for _ in range(2):
            await (v - 4).square().sum().backward_async()
            await inner.step_async()
        (loss := (w - v.detach()).square().sum()).backward()
        return loss

    await optim.LBFGS([w]).step_async(closure)
    assert w.item() == pytest.approx(3)


@pytest.mark.parametrize("stepped", [False, True])
async def test_an_error_in_any_call_changes_nothing(stepped):
    network = Network()
    if stepped:
        network.optimizer.step(network.closure)
    before = network.state(), network.grads()
    for bad in range(3):
        calls = itertools.count()

        def closure():
            loss = network.closure()
            return {}["missing"] if next(calls) == bad else loss  # noqa: B023

        with pytest.raises(KeyError, match="missing"):
            await network.optimizer.step_async(closure)
        assert (network.state(), network.grads()) == before


async def test_a_cancel_at_any_turn_changes_nothing():
    for count in itertools.count():
        bowl = Bowl()
        bowl.w.grad = ag.ones_like(bowl.w)
        task = bowl.start()
        await turns(count)
        task.cancel()
        await asyncio.wait([task])
        assert bowl.w.grad.tolist() == [1, 1]
        if not task.cancelled():
            break
        assert bowl.w.tolist() == [0, 0] and not bowl.optimizer.state
    assert count > 3 and bowl.w.tolist() == pytest.approx([3, 3])
    assert ag.current_engine().statistics().steps == 0


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_failing_step_puts_the_weights_back(error):
    w = leaf(0.0)
    optimizer = optim.LBFGS([w])

    def loss():
        if w.item():
            raise error
        return (w - 3).square().sum()

    with pytest.raises(error):
        optimizer.step(closure_for(optimizer, loss))
    assert w.item() == 0 and not optimizer.state


@pytest.mark.parametrize("size", [2, 50_000])
async def test_another_tasks_gradient_is_neither_used_nor_lost(size):
    bowl = Bowl(gate := Gate(), size)
    task = bowl.start()
    await gate.wait_reached()
    (loss := (100 * bowl.w + bowl.w.square()).sum()).backward(retain_graph=True)
    gate.release.set()
    await task
    loss.backward()
    assert bowl.w.allclose(ag.full_like(bowl.w, 3)) and bowl.w.grad.unique().tolist() == [200]


@pytest.mark.parametrize("how", ["step", "step_async", "data"])
async def test_another_tasks_step_stands_and_the_search_says_so(how):
    bowl = Bowl(gate := Gate())
    task = bowl.start()
    await gate.wait_reached()
    other, bowl.w.grad = optim.SGD([bowl.w], lr=1), ag.ones_like(bowl.w)
    bowl.w.data.sub_(1) if how == "data" else other.step() if how == "step" else await other.step_async()
    gate.release.set()
    with pytest.raises(RuntimeError, match="changed from outside"):
        await task
    assert (bowl.w.tolist(), bowl.calls) == ([-1, -1], 2) and not bowl.optimizer.state
    await bowl.start()
    assert bowl.w.tolist() == pytest.approx([3, 3])


async def test_the_loss_stays_the_same_while_other_weights_are_stepped():
    w, target = leaf(0.0), leaf(3.0)
    other = optim.SGD([target], lr=1)

    def closure():
        (loss := (w - target.detach()).square().sum()).backward()
        in_another_thread(lambda: (setattr(target, "grad", ag.ones_like(target)), other.step()))
        return loss

    await optim.LBFGS([w]).step_async(closure)
    assert w.item() == pytest.approx(3) and target.item() < 3


async def test_a_state_that_is_loaded_meanwhile_stands():
    source, bowl = Bowl(), Bowl(gate := Gate())
    await source.start()
    task = bowl.start()
    await gate.wait_reached()
    bowl.optimizer.load_state_dict(source.optimizer.state_dict())
    gate.release.set()
    with pytest.raises(RuntimeError, match="state was changed"):
        await task
    assert bowl.w.tolist() == [0, 0] and plain(bowl.optimizer.state_dict()) == plain(source.optimizer.state_dict())


def test_a_blocking_step_tells_of_another_threads_step():
    w = leaf(0.0)
    optimizer, other = optim.LBFGS([w]), optim.SGD([w], lr=1)
    closure = closure_for(optimizer, lambda: (w - 3).square().sum())
    with pytest.raises(RuntimeError, match="another thread"):
        optimizer.step(lambda: (closure(), in_another_thread(other.step))[0])
    assert w.item() == 6


async def test_steps_of_one_optimizer_take_turns():
    bowl = Bowl()
    losses = await asyncio.gather(bowl.start(), bowl.start())
    assert [each.item() for each in losses] == pytest.approx([18, 0])
    assert bowl.optimizer.state[bowl.w]["func_evals"] == bowl.calls


async def test_a_plain_closure_runs_off_the_loop_with_grad_on():
    w, threads = leaf(0.0), set()
    optimizer = optim.LBFGS([w])
    closure = closure_for(optimizer, lambda: threads.add(threading.get_ident()) or (w - 3).square().sum())
    with ag.no_grad(), ag.snapshot():
        await optimizer.step_async(closure)
        assert w.item() == 0
    assert w.item() == pytest.approx(3) and threading.get_ident() not in threads


async def test_a_task_that_outlives_the_step_gets_the_real_weights():
    async def late():
        await gate()
        bowl.w.sum().backward()
        return bowl.w.tolist()

    async def start_late():
        tasks.append(asyncio.create_task(late()))

    bowl, gate, tasks = Bowl(start_late), Gate(), []
    await bowl.start()
    gate.release.set()
    assert await tasks[0] == bowl.w.tolist() and bowl.w.grad.tolist() == [1, 1]


@METHODS
@pytest.mark.parametrize(("start", "settings", "finds"), [(5, WOLFE, True), (5, {}, False), (-1, WOLFE, False)])
async def test_only_a_line_search_can_back_away_from_nan(method, start, settings, finds):
    w = leaf(float(start))
    optimizer = optim.LBFGS([w], lr=10, max_eval=200, **settings)
    with contextlib.nullcontext() if finds else pytest.raises(ag.NonFiniteError, match="nothing was applied"):
        await step(optimizer, method, closure_for(optimizer, lambda: (w - w.log()).sum()))
    assert w.item() == pytest.approx(1 if finds else start, abs=1e-3) and bool(optimizer.state) == finds


@METHODS
async def test_a_step_keeps_nothing_of_its_closure(method):
    w = leaf(0.0)
    optimizer = optim.LBFGS([w])
    closure = closure_for(optimizer, lambda: (w - 3).square().sum())
    gc.disable()
    try:
        left = [weakref.ref(closure), weakref.ref(await step(optimizer, method, closure))]
        del closure
        await until(lambda: all(each() is None for each in left))
    finally:
        gc.enable()


async def test_what_cannot_work_is_refused():
    bowl = Bowl()
    w, optimizer = bowl.w, bowl.optimizer
    for action, error, words in [
        (lambda: optim.LBFGS([{"params": [w]}, {"params": [leaf(0.0)]}]), ValueError, "one group"),
        (lambda: optim.LBFGS([{"params": [w], "fused": True}]), ValueError, "cannot be fused"),
        (lambda: optim.LBFGS([w], lr=-1), ValueError, "lr"),
        (lambda: optim.LBFGS([w], history_size=0), ValueError, "history_size"),
        (lambda: optim.LBFGS([w], line_search_fn="armijo").step(w.sum), RuntimeError, "armijo"),
        (lambda: optimizer.step(bowl.closure), TypeError, "step_async"),
        (lambda: optimizer.step(lambda: bowl.closure()), TypeError, "step_async"),
        (lambda: optimizer.step(bowl.closure()), TypeError, "uncalled"),
        (lambda: optimizer.step(lambda: None), TypeError, "return the loss"),
        (lambda: optimizer.step(lambda: w * 2), TypeError, r"shape \(2,\)"),
        (lambda: ag.serving.Learner(nn.Linear(1, 1), optimizer, nn.MSELoss()), NotImplementedError, "step_async"),
    ]:
        with pytest.raises(error, match=words):
            action()
    with ag.snapshot(), pytest.raises(RuntimeError, match="inside a snapshot"):
        optimizer.step(w.sum)
    with pytest.raises(RuntimeError, match="same parameters"):
        await optimizer.step_async(lambda: optimizer.step_async(bowl.closure))
    await bowl.start()
    (smaller := optim.LBFGS([leaf(0.0)])).load_state_dict(copy.deepcopy(optimizer).state_dict())
    with pytest.raises(ValueError, match="for 2 weights"):
        smaller.step(w.sum)
