"""Step hooks fire once around every kind of step."""

import asyncio
import copy
import pickle

import pytest

import aiograd as ag
from aiograd import nn, optim
from tests.helpers import leaf

pytestmark = pytest.mark.one_loop


class Own(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @ag.no_grad()
    def step(self, closure=None):
        for w in self.param_groups[0]["params"]:
            w.sub_(w.grad)

    async def step_async(self):
        await ag.offload(self.step)


class Derived(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def watched(kind=optim.SGD):
    w, events = leaf(0.0), []
    optimizer, w.grad = kind([w], lr=1), ag.ones_like(w)
    handles = [
        optimizer.register_step_pre_hook(lambda *given: events.append(("pre", w.item(), *given))),
        optimizer.register_step_post_hook(lambda *given: events.append(("post", w.item(), *given))),
    ]
    return w, optimizer, events, handles


@pytest.mark.parametrize(
    ("kind", "method"),
    [(optim.SGD, "step"), (optim.SGD, "step_async"), (Own, "step"), (Own, "step_async"), (Derived, "step")],
)
async def test_they_fire_once_until_removed(kind, method):
    _, optimizer, events, handles = watched(kind)
    for _ in range(2):
        optimizer.step() if method == "step" else await optimizer.step_async()
        assert events == [("pre", 0, optimizer, (optimizer,), {}), ("post", -1, optimizer, (optimizer,), {})]
        for handle in handles:
            handle.remove()


async def test_they_fire_once_for_a_whole_search():
    w, optimizer, events, _ = watched(optim.LBFGS)

    def closure():
        optimizer.zero_grad()
        (loss := (w - 3).square().sum()).backward()
        return loss

    await optimizer.step_async(closure)
    optimizer.step(closure=closure)
    assert [event[:2] for event in events] == [("pre", 0), ("post", 3), ("pre", 3), ("post", 3)]
    assert events[0][3:] == ((optimizer, closure), {}) and events[3][3:] == ((optimizer,), {"closure": closure})


async def test_a_pre_hook_may_replace_the_arguments():
    w, optimizer, _, _ = watched()
    with optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7})):
        assert optimizer.step() == 7
    with optimizer.register_step_pre_hook(lambda *_: 7), pytest.raises(RuntimeError, match="returned a int"):
        await optimizer.step_async()
    assert (w.item(), w.grad.item()) == (-1, 1)


async def test_in_a_transaction_a_pre_hook_finds_the_gathered_gradients():
    w, optimizer, events, _ = watched()

    async def halve(*_):
        await asyncio.sleep(0)
        w.grad = w.grad / 2

    optimizer.register_step_pre_hook(halve)
    async with optim.transaction(optimizer):
        (8 * w).sum().backward()
        assert not events
    assert [event[:2] for event in events] == [("pre", 0), ("post", -4)] and w.grad.item() == 1
    with pytest.raises(TypeError, match="is async"):
        optimizer.step()
    assert len(events) == 2


@pytest.mark.parametrize(("when", "expected"), [("block", 0), ("pre", 0), ("post", -1)])
async def test_an_error_stops_the_step_unless_that_has_been_made(when, expected):
    w, optimizer, events, _ = watched()
    if when != "block":
        getattr(optimizer, f"register_step_{when}_hook")(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        async with optim.transaction(optimizer):
            w.sum().backward()
            1 / (when != "block")
    assert (w.item(), len(events)) == (expected, ["block", "pre", "post"].index(when))
    assert hasattr(caught.value, "__notes__") == (when == "post")
    assert ag.current_engine().statistics().steps == 0


async def test_a_learner_counts_a_step_whose_post_hook_raises():
    model, reported = nn.Linear(1, 1), []
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: 1 / 0)
    loop = asyncio.get_running_loop()
    handler = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: reported.append(type(context["exception"])))
    try:
        async with ag.serving.Learner(model, optimizer, nn.MSELoss(reduction="none")) as learner:
            await asyncio.gather(*(learner.learn([1.0], [2.0]) for _ in range(2)))
    finally:
        loop.set_exception_handler(handler)
    assert learner.statistics().examples == 2 and reported == [ZeroDivisionError] * learner.statistics().steps


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copies_have_no_hooks(duplicate):
    _, optimizer, events, _ = watched()
    other = duplicate(optimizer)
    other.step()
    assert not events and vars(other).keys() == vars(optimizer).keys() - {"_step_hooks"} | {"_steps_landed"}
