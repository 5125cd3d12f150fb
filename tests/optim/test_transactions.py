"""A transaction changes weights, optimizer state, statistics and schedules together, or none of them."""

import asyncio
import contextlib
import copy
import itertools
import math

import pytest
from numpy.testing import assert_allclose

import aiograd as ag
from aiograd import nn, optim
from aiograd.optim import lr_scheduler
from aiograd.utils.checkpoint import checkpoint
from tests.atomic.test_interrupts import interrupted
from tests.helpers import Gate, turns

pytestmark = pytest.mark.one_loop
COMMITTING = "aiograd.optim", "aiograd._atomic", "aiograd._tensor.new_values"


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, ag.Tensor) else copy.deepcopy(value)


class Training:
    """A sparse table and dense layers, with an optimizer each, batch norm and a schedule."""

    def __init__(self, width=3):
        ag.manual_seed(0)
        self.table = nn.Embedding(9, 2, sparse=True)
        self.layers = nn.Sequential(nn.Linear(2, width, bias=False), nn.BatchNorm1d(width), nn.Linear(width, 1))
        self.parameters = [self.table.weight, *self.layers.parameters()]
        self.optimizers = optim.Adagrad([self.table.weight], 0.1), optim.Adam(self.layers.named_parameters(), 0.1)
        self.schedule = lr_scheduler.ExponentialLR(self.optimizers[1], 0.5)

    def loss(self, scale=1.0, run=lambda layers, x: layers(x)):
        return (run(self.layers, self.table(ag.tensor([1, 5, 5, 7])) * scale)[:, 0] - ag.arange(4)).square().mean()

    def transaction(self, **options):
        return optim.transaction(*self.optimizers, schedules=[self.schedule], **options)

    async def step(self, **options):
        async with self.transaction():
            await self.loss(**options).backward_async()

    def state(self):
        assert all(each.grad is None for each in self.parameters)
        return [plain(part.state_dict()) for part in (self.table, self.layers, *self.optimizers, self.schedule)]


def scalar():
    w = nn.Parameter(ag.zeros(()))
    return w, optim.SGD([w], lr=1)


def assert_same_weights(ours, other):
    assert_allclose(ours.table.weight.tolist(), other.table.weight.tolist(), 1e-4)
    for name, value in other.layers.state_dict().items():
        assert_allclose(ours.layers.state_dict()[name].numpy(), value.numpy(), 1e-4, 1e-6, err_msg=name)


@pytest.mark.parametrize("clipped_by_hand", [False, True])
async def test_it_is_the_ordinary_step(clipped_by_hand):
    ours, other = Training(), Training()
    for _ in range(3):
        async with ours.transaction(max_norm=None if clipped_by_hand else 0.1) as step:
            await (await ag.offload(ours.loss)).backward_async()
            ours.loss(2.0).backward()
            norm = nn.utils.clip_grad_norm_(ours.parameters, 0.1).item() if clipped_by_hand else None
        other.loss().backward()
        other.loss(2.0).backward()
        assert (norm or step.grad_norm) == pytest.approx(nn.utils.clip_grad_norm_(other.parameters, 0.1).item(), 1e-4)
        for optimizer in other.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        other.schedule.step()
    assert_same_weights(ours, other)
    assert ours.state()[-1] == other.state()[-1] and ours.layers[1].num_batches_tracked.item() == 6


@pytest.mark.parametrize("reentrant", [False, True])
async def test_a_checkpointed_block_makes_the_same_step_as_outside_a_transaction(reentrant):
    def run(layers, x):
        return checkpoint(layers, x, use_reentrant=reentrant)

    ours, other = Training(), Training()
    before = ours.state()
    with pytest.raises(KeyError):
        async with ours.transaction():
            await ours.loss(run=run).backward_async()
            raise KeyError
    assert ours.state() == before
    await ours.step(run=run)
    other.loss(run=run).backward()
    for optimizer in other.optimizers:
        await optimizer.step_async()
    assert_same_weights(ours, other)


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("fault", ["error", "timeout", "nan", "overflow", "nan gradient", "schedule"])
async def test_one_that_does_not_finish_changes_nothing(fault, stepped):
    training = Training()
    if stepped:
        await training.step()
    if fault == "schedule":
        training.schedule = lr_scheduler.LambdaLR(training.optimizers[1], lambda epoch: {0: 1}[epoch])
    before = training.state()
    expected = {"error": KeyError, "schedule": KeyError, "timeout": TimeoutError}.get(fault, ag.NonFiniteError)
    with pytest.raises(expected):
        async with asyncio.timeout(None) as deadline, training.transaction() as step:
            loss = await ag.offload(training.loss, {"nan": math.nan, "overflow": 1e30}.get(fault, 1.0))
            await (loss * (math.inf if fault == "nan gradient" else 1)).backward_async()
            if fault == "error":
                raise KeyError
            if fault == "timeout":
                deadline.reschedule(0)
                await asyncio.Event().wait()
    assert training.state() == before and math.isnan(step.grad_norm)


async def test_the_error_names_the_parameter_or_the_statistic():
    training = Training()
    with pytest.raises(ag.NonFiniteError, match=r"parameter '2.bias' \(shape \(1,\)\)"):
        async with training.transaction():
            (training.layers[2].bias * math.nan).sum().backward()
    with pytest.raises(ag.NonFiniteError, match="statistics for the batch_norm"):
        async with training.transaction():
            training.loss(math.nan)


@pytest.mark.parametrize("width", [3, 20_000])
async def test_a_cancel_at_any_turn_means_that_nothing_was_applied(width):
    for count in itertools.count():
        training = Training(width)
        table, layers = copy.deepcopy((training.table, training.layers))
        task = asyncio.create_task(training.step())
        await turns(count if width == 3 else int(1.7**count))
        task.cancel()
        await asyncio.wait([task])
        changed = [not ag.equal(a, b) for a, b in zip(training.parameters, [table.weight, *layers.parameters()])]
        changed += training.layers[1].num_batches_tracked.item(), training.schedule.last_epoch
        changed += (
            bool(training.optimizers[1].state),
            training.optimizers[0].state[training.table.weight]["step"].item(),
        )
        assert set(changed) == {not task.cancelled()}
        assert ag.current_engine().statistics().steps == 0
        if not task.cancelled():
            break
    assert count > 2


def test_ctrl_c_anywhere_in_the_commit_leaves_all_of_the_step_or_none():
    def outcome(place):
        training, loop = Training(), asyncio.new_event_loop()
        engine, gate = ag.Engine(), Gate()

        async def step():
            with engine.use():
                async with training.transaction():
                    training.loss().backward()
                    await gate()

        with contextlib.closing(loop):
            task = loop.create_task(step())
            loop.run_until_complete(gate.reached.wait())
            gate.release.set()
            was_hit = interrupted(lambda: loop.run_until_complete(task), place, COMMITTING)
            if not task.done():
                task.cancel()
                loop.run_until_complete(asyncio.wait([task]))
            assert task.cancelled() or type(task.exception()) in (type(None), KeyboardInterrupt)
        return was_hit and training.state()

    before, after = Training().state(), Training()
    asyncio.run(after.step())
    states = list(itertools.takewhile(bool, map(outcome, itertools.count(0, 31))))
    states += filter(None, map(outcome, range(31 * len(states) - 80, 31 * len(states))))  # around the publishing
    assert {[before, after.state()].index(state) for state in states} == {0, 1}


async def test_concurrent_ones_each_count_once():
    norm, (w, optimizer) = nn.BatchNorm1d(2, momentum=None, affine=False), scalar()
    schedule = lr_scheduler.ExponentialLR(optimizer, 1)

    async def request(number):
        async with optim.transaction(optimizer, schedules=[schedule]):
            await ag.offload(norm, ag.full((4, 2), float(number)))
            await (w * -1).backward_async()
            if number % 2:
                raise KeyError

    await asyncio.gather(*map(request, range(100)), return_exceptions=True)
    assert (w.item(), norm.num_batches_tracked.item(), schedule.last_epoch) == (50, 50, 50)
    assert_allclose(norm.running_mean.numpy(), 49, 1e-4)


async def test_a_stale_one_uses_the_weights_of_its_start_and_says_how_stale():
    (w, optimizer), gate = scalar(), Gate()

    async def slow():
        async with optim.transaction(optimizer) as step:
            await gate()
            await (w - 3).square().backward_async()
        return step

    task = asyncio.create_task(slow())
    await gate.wait_reached()
    async with optim.transaction(optimizer) as quick:
        await (w * -10).backward_async()
    await optimizer.step_async([ag.tensor(-100.0)])
    gate.release.set()
    step = await task
    assert (quick.staleness, step.staleness, step.grad_norm, w.item()) == (0, 2, 6, 116)


async def test_an_inner_one_commits_alone_and_leaves_the_outer_its_gradients():
    (a, first), (b, second) = scalar(), scalar()
    for fails, expected in (True, (0, -2)), (False, (-1, -4)):
        with contextlib.suppress(KeyError):
            async with optim.transaction(first):
                async with optim.transaction(second):
                    await (a + 2 * b).backward_async()
                if fails:
                    raise KeyError
        assert (a.item(), b.item()) == expected and a.grad is b.grad is None


async def test_other_leaves_get_their_grad_and_an_earlier_grad_is_left_alone():
    (w, optimizer), x = scalar(), ag.ones((), requires_grad=True)
    w.grad = ag.tensor(100.0)
    async with optim.transaction(optimizer):
        await asyncio.gather(*((w + x).backward_async() for _ in range(3)))
        assert ag.autograd.grad(w * 7, w)[0].item() == 7
    assert (w.item(), w.grad.item(), x.grad.item()) == (-3, 100, 3)


async def test_a_pass_that_outlives_the_block_fails_and_a_later_one_is_ordinary():
    (w, optimizer), gate = scalar(), Gate()

    async def hold(grad):
        await gate()

    async def later():
        await gate.release.wait()
        await (w * 5).backward_async()

    async with optim.transaction(optimizer):
        (loss := w * 1).register_hook(hold)
        late, ordinary = loss.start_backward(), asyncio.create_task(later())
        await gate.wait_reached()
    gate.release.set()
    with pytest.raises(RuntimeError, match="transaction in which this pass started has ended"):
        await late
    await ordinary
    assert (w.item(), w.grad.item()) == (0, 5)


async def test_tied_weights_step_once_and_stay_tied():
    first = nn.Parameter(ag.ones(2, 2))
    second = nn.Parameter(first.detach().T)
    async with optim.transaction(optim.SGD([first], lr=1), optim.SGD([second], lr=10)):
        await (first[0, 1] * 2 + first[0, 1] + second[0, 1]).backward_async()
    assert first.tolist() == second.T.tolist() == [[1, -2], [-9, 1]]
    assert first.data_ptr() == second.data_ptr()


async def test_one_past_the_limit_is_refused_before_its_forward_pass():
    (w, optimizer), go, entered = scalar(), asyncio.Event(), []

    async def request():
        async with optim.transaction(optimizer):
            entered.append(1)
            await go.wait()
            await (w * -1).backward_async()

    async with ag.Engine(max_steps=3) as engine:
        tasks = [asyncio.create_task(request()) for _ in range(5)]
        await asyncio.wait(tasks[3:])
        assert engine.statistics().steps == 3
        w.grad = ag.ones(())
        with pytest.raises(ag.Overloaded, match="max_steps"):
            await optimizer.step_async()
        go.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert engine.statistics().steps == 0
    assert [type(outcome) for outcome in outcomes] == [type(None)] * 3 + [ag.Overloaded] * 2
    assert (len(entered), w.item(), w.grad.item()) == (3, 3, 1)


class OwnStep(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda w, sgd: optim.transaction(), TypeError, "at least one"),
        (lambda w, sgd: optim.transaction([sgd]), TypeError, r"\*optimizers"),
        (lambda w, sgd: optim.transaction(sgd, optim.Adam([w])), ValueError, "two of the optimizers"),
        (lambda w, sgd: optim.transaction(OwnStep([w])), NotImplementedError, "OwnStep has a step"),
        (lambda w, sgd: optim.transaction(optim.LBFGS([w])), NotImplementedError, r"step_async\(closure\)"),
        (lambda w, sgd: optim.transaction(sgd, max_norm=math.nan), ValueError, "max_norm"),
        (lambda w, sgd: optim.transaction(sgd, schedules=[lr_scheduler.ReduceLROnPlateau(sgd)]), TypeError, "yourself"),
        (
            lambda w, sgd: optim.transaction(optim.Adam([w]), schedules=[lr_scheduler.StepLR(sgd, 1)]),
            ValueError,
            "another optimizer",
        ),
    ],
)
def test_what_cannot_be_all_or_nothing_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make(*scalar())


@pytest.mark.parametrize("kind", [optim.NAdam, optim.RAdam, optim.Adamax, optim.Adadelta])
async def test_other_rules_make_their_ordinary_step(kind):
    ours, other = (kind([scalar()[0]]) for _ in range(2))
    (w,), (v,) = ours.param_groups[0]["params"], other.param_groups[0]["params"]
    for _ in range(7):
        async with optim.transaction(ours):
            await w.exp().backward_async()
        await other.step_async([v.detach().exp()])
    assert w.item() == v.item() < 0
    assert plain(ours.state_dict()) == plain(other.state_dict())


async def test_one_object_makes_one_step():
    w, optimizer = scalar()
    async with optim.transaction(optimizer) as step:
        pass
    assert (w.item(), step.grad_norm) == (0, 0)
    with pytest.raises(RuntimeError, match="already been entered"):
        await step.__aenter__()


# The same guard, on `step_async`.


@pytest.mark.parametrize(("max_norm", "expected"), [(1, [-0.6, -0.8]), (9, [-3, -4]), (0, [0, 0])])
async def test_step_async_clips_jointly_and_leaves_the_gradients_as_they_are(max_norm, expected):
    weights, grads = [scalar()[0], scalar()[0]], [ag.tensor(3.0), ag.tensor(4.0)]
    await optim.SGD(weights, lr=1).step_async(grads, max_norm=max_norm)
    assert [each.item() for each in weights] == pytest.approx(expected, 1e-5)
    assert [each.item() for each in grads] == [3, 4]


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize("size", [2, 300_000])
async def test_step_async_refuses_a_nonfinite_gradient_and_gives_the_grads_back(bad, size):
    weights = [nn.Parameter(ag.zeros(size)) for _ in range(2)]
    optimizer, grads = optim.Adam(weights), [ag.ones(size), ag.ones(size)]
    weights[0].grad, weights[1].grad = grads
    grads[1][-1] = bad
    with pytest.raises(ag.NonFiniteError, match="parameter 1 of group 0 of Adam"):
        await optimizer.step_async(max_norm=1, error_if_nonfinite=True)
    assert not optimizer.state and all(w.grad is grad and not w.any() for w, grad in zip(weights, grads))
