"""What a user is told who passes on an awaitable in place of its result."""

import io
import pickle

import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR
from tests.helpers import leaf


async def test_a_coroutine_or_a_task_is_to_be_awaited():
    w = leaf(1.0)
    optimizer = optim.SGD([w])
    holders = [nn.Linear(1, 1), optimizer, StepLR(optimizer, 1), LambdaLR(optimizer, abs)]
    calls = [holder.load_state_dict for holder in holders]
    calls += [ReduceLROnPlateau(optimizer).step, nn.utils.get_total_norm, lambda it: ag.save([it], io.BytesIO())]
    for pending in (ag.autograd.grad_async(w.sum(), [w]), ag.autograd.start_grad(w.sum(), [w])):
        for call in calls:
            with pytest.raises(TypeError, match=f"is a {type(pending).__name__}; await it"):
                call(pending)
        with pytest.raises(TypeError, match=r"SGD\.step_async: grads is a .*await it"):
            await optimizer.step_async(pending)
        assert (await pending)[0].item() == 1


def test_pythons_own_messages_name_tensor():
    with pytest.warns(RuntimeWarning, match=r"'Tensor\.backward_async' was never awaited"):
        leaf(1.0).backward_async()
    with pytest.raises(TypeError, match=r"^Tensor\.cpu\(\)"):
        leaf(1.0).cpu(1, 2)
    assert pickle.loads(pickle.dumps(ag.Tensor.backward)) is ag.Tensor.backward
