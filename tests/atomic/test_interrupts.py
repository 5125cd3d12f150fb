"""What Ctrl-C leaves behind, wherever it lands, must not spoil the work that follows it."""

import itertools
import sys

import pytest

import aiograd as ag
from aiograd._kernels import blocks
from tests.helpers import grad_of, leaf


def interrupted(action, place, within="aiograd"):
    """Run `action` with Ctrl-C at one of the places where it can land: a function's start, or a C call's end.

    False once `place` is beyond the last of them.
    """
    places = itertools.count()

    def profile(frame, event, callee):
        can_land = event == "call" or (event == "c_return" and callee.__name__ != "__enter__")
        if can_land and frame.f_globals["__name__"].startswith(within) and next(places) == place:
            raise KeyboardInterrupt

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(previous)
    return next(places) > place


def test_no_pass_is_left_running():
    for place in itertools.count():
        loss = (leaf(1.0) * 2).sum()
        with ag.Engine().use() as engine:
            if not interrupted(loss.backward, place):
                break
        assert engine.statistics().running == 0, place


def test_a_grad_can_be_added_to_after_an_interrupted_write():
    for place in itertools.count():
        x = leaf(1.0)
        x.grad = ag.zeros_like(x)
        if not interrupted(x.grad.zero_, place):
            break
        (x * 2).sum().backward()
        assert grad_of(x) == [2.0], place


@pytest.mark.parametrize("method", ["step", "step_async"])
async def test_a_parameter_can_be_stepped_after_an_interrupted_write(method):
    for place in itertools.count():
        x = leaf(0.0)
        x.grad = ag.ones_like(x)
        if not interrupted(x.detach().zero_, place):
            break
        stepping = getattr(ag.optim.SGD([x], lr=1.0), method)()
        if stepping is not None:
            await stepping
        assert x.item() == -1.0, place


def test_an_interrupted_write_fails_no_later_pass():
    for place in itertools.count():
        x = leaf(3.0)
        if not interrupted(lambda x=x: x.detach().mul_(1), place):
            break
        (x * x).sum().backward()
        assert grad_of(x) == [6.0], place


@pytest.mark.parametrize("reuses", [False, True])
def test_blocks_are_still_reused_and_none_is_wrongly_taken_for_kept(monkeypatch, reuses):
    def allocate():
        blocks.host_array((100_000,), ag.float32)

    for place in itertools.count():
        shelves = blocks._Shelves()
        monkeypatch.setattr(blocks, "_shelves", shelves)
        if reuses:
            allocate()
        if not interrupted(allocate, place):
            break
        assert not shelves.lock.locked(), place
        assert shelves.ids <= {id(block.memory) for shelf in shelves._by_capacity.values() for block in shelf}, place
