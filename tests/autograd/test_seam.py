"""What interpreters see, and what code that is pinned to its first reads may and may not count on."""

import asyncio
import pickle
import traceback

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd._values.interpreters import Interpreter
from aiograd._values.mode import interpreting
from aiograd.library import custom_op
from aiograd.nn import functional as F
from aiograd.utils.checkpoint import checkpoint
from tests.helpers import Gate, calling, leaf


class Log(Interpreter):
    def __init__(self, events, label=""):
        for kind in ("op", "write", "draw", "function", "custom_op", "read"):
            setattr(self, kind, lambda proceed, *args, kind=kind: (events.append(label + kind), proceed(*args))[1])


def stepped(method):
    def step(x):
        weight = nn.Parameter(x)
        weight.grad = x.detach()
        result = getattr(optim.SGD([weight]), method)()
        return result and asyncio.run(result)

    return step


EVENTS = {
    "op": [ag.exp, ag.detach, lambda x: x.data, lambda x: x[0], lambda x: ag.cat([x, x]), lambda x: np.sin(x)],
    "write": [
        *(ag.Tensor.zero_, ag.Tensor.exp_, ag.Tensor.t_, stepped("step"), stepped("step_async")),
        lambda x: x.__setitem__(0, 1),
        lambda x: setattr(x, "data", ag.ones(1)),
        lambda x: nn.Linear(1, 1, False).load_state_dict({"weight": x[None]}),
        ag.autograd.graph.increment_version,
    ],
    "draw": [ag.rand_like, F.dropout, lambda x: ag.randperm(3)],
    "function": [lambda x: calling(print, x)],
    "custom_op": [custom_op("negative", np.negative)],
    "read": [float, bool, repr, pickle.dumps, np.asarray, np.from_dlpack, np.angle, ag.Tensor.tolist, ag.Tensor.numpy],
}


@pytest.mark.parametrize(("kind", "call"), [(kind, call) for kind in EVENTS for call in EVENTS[kind]])
def test_every_event_goes_through_the_stack_newest_first(kind, call):
    events, x = [], ag.ones(1)
    with interpreting(Log(events, "old "), Log(events, "new ")):
        call(x)
    assert events[events.index(f"new {kind}") + 1] == f"old {kind}"


def test_a_traceback_shows_generated_code():
    with pytest.raises(RuntimeError, match="broadcast") as caught:
        ag.ones(2) * ag.ones(3)
    assert "raise op.kernel_error" in "".join(traceback.format_exception(caught.value))


def land_a_step(weight):
    """From 2 to 5, by another task."""
    asyncio.run(optim.SGD([weight], lr=1).step_async([ag.full_like(weight, -3)]))


def test_a_backward_that_reads_the_weight_again_gets_that_of_its_forward():
    weight, x = nn.Parameter(ag.tensor([2.0])), ag.ones(1, requires_grad=True)

    class Keeping(ag.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * weight)
        backward = staticmethod(lambda ctx, grad: grad * weight)

    y = Keeping.apply(x)
    land_a_step(weight)
    y.backward()
    assert (x.grad.item(), weight.item()) == (2, 5)


def test_a_backward_sees_what_was_assigned_to_data():
    total = ag.zeros(1)

    class Counting(ag.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + total)

        @staticmethod
        def backward(ctx, grad):
            total.data = total.data + 1
            return grad

    Counting.apply(Counting.apply(ag.ones(1, requires_grad=True))).backward()
    assert total.item() == 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("limit", [lambda w: w.clamp_(max=1), lambda w: setattr(w, "data", w.data.clamp(max=1))])
def test_running_a_checkpoint_again_does_not_undo_a_step(reentrant, limit):
    weight, x = nn.Parameter(ag.tensor([2.0])), ag.ones(1, requires_grad=True)

    def body(x):
        with ag.no_grad():
            limit(weight)
        return x * (weight + 0).square()

    y = checkpoint(body, x, use_reentrant=reentrant)
    land_a_step(weight)
    y.backward()
    assert (y.item(), x.grad.item(), weight.item()) == (1, 1, 4)


async def test_a_task_that_a_forward_started_does_not_keep_old_weights():
    weight, gate, tasks = nn.Parameter(ag.tensor([2.0])), Gate(), []

    async def later():
        await gate()
        return weight.item()

    class Starting(ag.autograd.Function):
        @staticmethod
        async def forward(ctx, weight):
            tasks.append(asyncio.create_task(later()))
            return weight * 1

    kept = await Starting.apply_async(weight)
    await optim.SGD([weight], lr=1).step_async([ag.tensor([-3.0])])
    gate.release.set()
    assert (await tasks[0], kept.item()) == (5, 2)


async def test_a_task_that_a_pack_hook_started_reads_what_the_kernel_used():
    weight, x, gate = nn.Parameter(ag.tensor([2.0], dtype=ag.float64)), leaf(1.0), Gate()

    async def store(tensor):
        await gate()
        return tensor.clone()

    async def fetch(task):
        return await task

    with ag.autograd.graph.saved_tensors_hooks(lambda tensor: asyncio.ensure_future(store(tensor)), fetch):
        y = x * weight
    await optim.SGD([weight], lr=1).step_async([ag.tensor([-3.0])])
    gate.release.set()
    await y.backward_async()
    assert x.grad.item() == 2
