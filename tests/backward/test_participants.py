"""Parties that join a pass's commit, and transactions, which are the other side of that."""

import asyncio
import threading

import anyio
import pytest

import aiograd as ag
from aiograd.autograd import grad_async, join_pass
from aiograd.autograd._transaction import Transaction, pass_options
from aiograd.utils.checkpoint import checkpoint
from tests.helpers import PATIENCE, Gate, awaiting, calling, grad_of, leaf


class Party:
    """Notes each step that it has finished. `actions` are awaited in the steps that they name."""

    def __init__(self, **actions):
        self.actions, self.steps = actions, []

    async def take(self, step):
        if step in self.actions:
            await self.actions[step]()
        self.steps.append(step)

    async def prepare(self):
        await self.take("prepare")

    async def commit(self):
        await self.take("commit")

    async def abort(self):
        await self.take("abort")

    def joining(self, x):
        return calling(lambda: join_pass(self, lambda: self), x)


async def fail():
    raise ZeroDivisionError


@pytest.fixture(params=["awaited", "offloaded", "blocking"])
def backward(request):
    return {
        "awaited": lambda y: y.backward_async(),
        "offloaded": lambda y: ag.offload(y.backward),
        "blocking": lambda y: asyncio.to_thread(y.backward),
    }[request.param]


async def test_prepare_comes_before_the_local_commit_and_commit_before_the_hooks(backward):
    x, seen = leaf(1), []

    async def look():
        seen.append(x.grad is not None)

    party = Party(prepare=look, commit=look)
    x.register_post_accumulate_grad_hook(lambda _: seen.append(list(party.steps)))
    await backward(party.joining(party.joining(x)))
    assert seen == [False, True, ["prepare", "commit"]]


async def test_a_failed_node_aborts(backward):
    x, party = leaf(1), Party()
    with pytest.raises(ZeroDivisionError):
        await backward(party.joining(awaiting(fail, x)))
    assert (party.steps, x.grad) == (["abort"], None)


async def test_a_failed_prepare_aborts_all(backward):
    x, ready, unready = leaf(1), Party(), Party(prepare=fail)
    with pytest.raises(ZeroDivisionError):
        await backward(ready.joining(unready.joining(x)))
    assert (ready.steps, unready.steps, x.grad) == (["prepare", "abort"], ["abort"], None)


async def test_a_failed_local_commit_aborts(backward):
    x = leaf(1)

    async def resize():
        x.data = ag.zeros(2, dtype=x.dtype)

    party = Party(prepare=resize)
    with pytest.raises(RuntimeError, match="now takes shape"):
        await backward(party.joining(x))
    assert (party.steps, x.grad) == (["prepare", "abort"], None)


async def test_a_failed_commit_keeps_no_other_from_committing(backward):
    x, parties = leaf(1), [Party(commit=fail), Party(), Party(commit=fail)]
    with pytest.raises(ZeroDivisionError, match="another participant's commit failed"):
        await backward(sum(party.joining(x) for party in parties))
    assert [party.steps for party in parties] == [["prepare"], ["prepare", "commit"], ["prepare"]]
    assert grad_of(x) == 3


async def test_a_failed_abort_is_a_note_on_the_first_error(backward):
    with pytest.raises(IndexError, match="ZeroDivisionError"):
        await backward(Party(abort=fail).joining(calling([].pop, leaf(1))))


@pytest.mark.parametrize("step", ["prepare", "commit"])
async def test_somebody_elses_cancel_is_an_error(backward, step):
    async def await_a_cancelled_future():
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    with pytest.raises(RuntimeError, match="cancelled by something other than"):
        await backward(Party(**{step: await_a_cancelled_future}).joining(leaf(1)))


@pytest.mark.parametrize("backward", ["awaited", "offloaded"], indirect=True)
@pytest.mark.parametrize("stage", ["node", "prepare"])
async def test_a_cancel_before_the_commit_aborts(backward, stage):
    x, gate = leaf(1), Gate()
    party = Party(**{stage: gate})
    task = asyncio.create_task(backward(party.joining(awaiting(gate, x) if stage == "node" else x)))
    await gate.wait_reached()
    task.cancel()
    await asyncio.wait([task], timeout=PATIENCE)
    assert (task.cancelled(), gate.left, party.steps, x.grad) == (True, True, ["abort"], None)


@pytest.mark.parametrize("backward", ["awaited", "offloaded"], indirect=True)
@pytest.mark.parametrize("step", ["commit", "abort"])
async def test_cancels_wait_for_the_outcome_to_be_told_and_are_not_lost(backward, step):
    x, gate = leaf(1), Gate()
    party = Party(**{step: gate})
    task = asyncio.create_task(backward(party.joining(x if step == "commit" else awaiting(fail, x))))
    await gate.wait_reached()
    for _ in range(5):
        task.cancel()
        await asyncio.sleep(0)
    assert not (task.done() or gate.left)
    gate.release.set()
    await asyncio.wait([task], timeout=PATIENCE)
    assert (task.cancelled(), party.steps[-1], x.grad is not None) == (True, step, step == "commit")


async def test_a_cancelled_anyio_scope_does_not_reach_the_abort():
    async def leave():
        scope.cancel()
        await asyncio.Event().wait()

    party = Party(prepare=leave, abort=lambda: ag.offload(ag.ones, 1))
    with anyio.CancelScope() as scope:
        await party.joining(leaf(1)).backward_async()
    assert (scope.cancelled_caught, party.steps) == (True, ["abort"])


def test_a_blocking_pass_needs_no_loop_and_leaves_none():
    party = Party()
    party.joining(leaf(1)).backward()
    assert party.steps == ["prepare", "commit"]
    assert "aiograd private loop" not in [thread.name for thread in threading.enumerate()]


async def test_a_blocking_pass_on_the_loop_is_refused_with_nothing_committed():
    x = leaf(1)
    with pytest.raises(RuntimeError, match="backward_async"):
        Party().joining(x).backward()
    assert x.grad is None


async def test_a_checkpoint_shares_the_outer_participants():
    party = Party()
    await party.joining(checkpoint(party.joining, leaf(1), use_reentrant=True)).backward_async()
    assert party.steps == ["prepare", "commit"]


async def test_a_node_can_tell_how_its_pass_was_called():
    x, seen = leaf(1), []
    y = calling(lambda: seen.append(pass_options()), x)
    await grad_async(y, [x], retain_graph=True)
    await y.backward_async(priority=3)
    assert seen == [(False, True, True, False, 0), (True, False, False, False, 3)]
    with pytest.raises(RuntimeError, match="no backward pass is running"):
        join_pass("key", Party)


async def test_a_transaction_commits_its_passes_together_and_once():
    weight, x, party, transaction = leaf(2), leaf(3), Party(), Transaction()
    assert transaction.is_empty
    for _ in range(2):
        (returned,) = await transaction.backward([party.joining(weight * x)], [None], returning=[x])
    await transaction.prepare()
    assert (returned.item(), weight.grad, party.steps, transaction.is_empty) == (2, None, ["prepare"], False)
    with pytest.raises(RuntimeError, match="is prepared"):
        await transaction.backward([weight * x], [None])
    await transaction.commit()
    await transaction.commit()
    assert (grad_of(weight), x.grad, party.steps, transaction.committed) == (6, None, ["prepare", "commit"], True)


async def test_a_transaction_with_a_failed_pass_can_only_be_aborted():
    weight, party, transaction = leaf(2), Party(), Transaction()
    await transaction.backward([weight * 3], [None])
    with pytest.raises(ZeroDivisionError):
        await transaction.backward([party.joining(awaiting(fail, weight))], [None])
    for step in (transaction.prepare, transaction.commit):
        with pytest.raises(RuntimeError, match="did not finish"):
            await step()
    await transaction.abort()
    with pytest.raises(RuntimeError, match="is over"):
        await transaction.commit()
    assert (weight.grad, party.steps) == (None, ["abort"])


@pytest.mark.parametrize("succeeds", [True, False])
async def test_a_transaction_joins_a_pass_and_shares_its_outcome(succeeds):
    weight, x = leaf(2), leaf(1)
    y = weight * 3

    async def stage():
        await join_pass("key", Transaction).backward([y], [None])

    await asyncio.gather(awaiting(stage, x if succeeds else awaiting(fail, x)).backward_async(), return_exceptions=True)
    assert grad_of(weight) == (3 if succeeds else None)
