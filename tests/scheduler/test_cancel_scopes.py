"""An anyio scope swallows its own cancel. Any other must get past it, whichever came first (promise 6)."""

import asyncio
from types import SimpleNamespace

import anyio
import pytest

import aiograd as ag
from aiograd._scheduler import run_to_end
from tests.helpers import Blocker, calling, leaf, turns


def stepping(blocker, _):
    class Slow(ag.optim.SGD):
        def _update(self, *args):
            blocker()
            return super()._update(*args)

    weight = ag.ones(100_000, requires_grad=True)
    weight.grad = ag.ones(100_000)
    return Slow([weight]).step_async()


def saving(blocker, fixtures):
    fixtures.monkeypatch.setattr(pytest.importorskip("safetensors.numpy"), "save_file", lambda *_: blocker())
    return ag.save_async({}, fixtures.tmp_path / "state")


async def aborting(blocker, _):
    async def nothing():
        pass

    def join_and_fail():
        ag.autograd.join_pass(0, lambda: SimpleNamespace(prepare=nothing, abort=lambda: asyncio.to_thread(blocker)))
        raise KeyError

    await calling(join_and_fail, leaf(1.0)).sum().backward_async()


async def applying(blocker, _):
    class Slow(ag.autograd.Function):
        forward = staticmethod(lambda ctx, x: (blocker(), x)[1])

    await Slow.apply_async(leaf(1.0))


async def closing(blocker, _):
    with ag.Engine().use() as engine:
        work = asyncio.ensure_future(ag.offload(blocker))
    await turns(1)
    try:
        await engine.aclose()
    finally:
        work.cancel()


CALLS = {
    "offload": lambda blocker, _: ag.offload(blocker),
    "backward_async": lambda blocker, _: calling(blocker, leaf(1.0)).sum().backward_async(),
    "start_backward": lambda blocker, _: calling(blocker, leaf(1.0)).sum().start_backward(),
    "run_to_end": lambda blocker, _: run_to_end(asyncio.to_thread(blocker)),
    **{call.__name__: call for call in (stepping, saving, aborting, applying, closing)},
}


@pytest.mark.parametrize("cancels", [["scope"], ["scope", "task"], ["task", "scope"]], ids="-then-".join)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_a_scope_swallows_only_its_own_cancel(call, cancels, monkeypatch, tmp_path):
    blocker, scopes = Blocker(), []

    async def request():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await call(blocker, SimpleNamespace(monkeypatch=monkeypatch, tmp_path=tmp_path))
        return scope.cancelled_caught

    task = asyncio.create_task(request())
    await blocker.wait_entered()
    for which in cancels:
        (task if which == "task" else scopes[0]).cancel()
        await turns(10)
    blocker.release.set()
    await asyncio.wait([task])
    assert blocker.left and (task.cancelled() if "task" in cancels else task.result())


async def test_a_cancel_keeps_the_error_as_its_context_inside_a_callers_handler():
    blocker, caught = Blocker(), []

    async def request():
        try:
            raise LookupError
        except LookupError:
            try:
                await aborting(blocker, None)
            except asyncio.CancelledError as cancel:
                caught.append(type(cancel.__context__))

    task = asyncio.create_task(request())
    await blocker.wait_entered()
    task.cancel()
    await turns(2)
    blocker.release.set()
    await task
    assert caught == [KeyError]
