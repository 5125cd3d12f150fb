"""Cancels, failed passes, and workers and clients that die."""

import asyncio
import os
import pickle
import signal
import sys

import pytest

import aiograd as ag
from aiograd.serving import Learner
from tests.helpers import PATIENCE, Gate, awaiting, calling, leaf, until

pytest.importorskip("distributed")

from aiograd.distributed import PartialCommit, WorkerLost, remote, remote_learner
from aiograd.distributed._link import Lease
from aiograd.distributed._route import Route
from tests.distributed import helpers
from tests.distributed.helpers import Scale, Spinning, has_left, reached, release, scale_grad, until_usage

pytestmark = pytest.mark.one_loop
cluster, client = helpers.cluster, helpers.client
NOTHING = (0, 0, 0, 0)


@pytest.fixture
async def workers(client):
    await client.wait_for_workers(2, timeout=3 * PATIENCE)  # a nanny replaces each worker that is killed
    return sorted(await client.nthreads())


async def pid_of(stage):
    return await stage.run(lambda module: os.getpid())


async def kill(stage, client):
    os.kill(await pid_of(stage), signal.SIGKILL)
    async with asyncio.timeout(PATIENCE):
        while stage.worker in await client.nthreads():
            await asyncio.sleep(0.01)


async def train(stage, x):
    await (await stage(x)).backward_async()


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize("point", ["forward", "backward", "prepare"])
async def test_cancel_stops_the_work_two_workers_away_and_commits_nothing(client, point):
    inner = await remote(Scale(point), client)
    outer, x = await remote(Scale(inner=inner), client), leaf(3)
    task = asyncio.create_task(train(outer, x))
    await inner.run(reached)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)
    assert task.cancelled()
    assert await inner.run(has_left)
    assert await outer.usage() == await inner.usage() == NOTHING
    assert x.grad is await scale_grad(outer) is await scale_grad(inner) is None


async def test_cancel_stops_a_plain_forward(client):
    stage = await remote(Spinning(), client)
    task = asyncio.create_task(stage(leaf(1)))
    assert await stage.run(lambda module: asyncio.to_thread(module.started.wait, PATIENCE))
    task.cancel()
    await asyncio.wait([task])
    assert await stage.run(lambda module: module.ended.is_set())


async def test_a_cancel_that_overtakes_its_call_keeps_it_from_running(client):
    link = (await remote(Scale(), client))._link
    lease = Lease(link)
    await link.ask("cancel", lease.id)
    with pytest.raises(RuntimeError, match="dropped the call"):
        await link.make(lease, "make_optimizer", pickle.dumps((list, (), {})))


async def test_a_cancelled_pass_can_be_run_again_if_it_retained_the_graph(client):
    stage, x = await remote(Scale("backward"), client), leaf(3)
    y = await stage(x)
    task = y.start_backward(retain_graph=True)
    await stage.run(reached)
    task.cancel()
    await asyncio.wait([task])
    await stage.run(release)
    await y.backward_async()
    assert (x.grad.item(), await scale_grad(stage)) == (2, 3)


async def test_a_cancel_during_the_commit_leaves_all_gradients_whole(client):
    stage, x = await remote(Scale("commit"), client), leaf(3)
    task = (await stage(x)).start_backward()
    await stage.run(reached)
    task.cancel()
    await stage.run(release)
    await asyncio.wait([task])
    assert (task.committed, x.grad.item(), await scale_grad(stage)) == (True, 2, 3)


async def test_passes_are_staged_apart_until_each_has_succeeded(client):
    inner = await remote(Scale(), client)
    stage, gates = await remote(Scale(inner=inner), client), [Gate(), Gate()]
    failing = (await stage(awaiting(gates[0], calling(fail, leaf(100))))).start_backward()
    succeeding = (await stage(awaiting(gates[1], leaf(3)))).start_backward()
    for gate in gates:
        await gate.wait_reached()
    assert ((await inner.usage()).transactions, await scale_grad(stage)) == (2, None)
    for gate in gates:
        gate.release.set()
    await succeeding
    with pytest.raises(ZeroDivisionError):
        await failing
    assert await scale_grad(stage) == await scale_grad(inner) == 6
    assert await stage.usage() == await inner.usage() == NOTHING


async def test_a_gradient_that_no_longer_fits_fails_the_pass_before_anything_commits(client):
    good, changed, x = await remote(Scale(), client), await remote(Scale(), client), leaf(3)

    async def convert():
        await changed.run(lambda module: module.float() and None)

    with pytest.raises(RuntimeError, match="run the forward pass again"):
        await (await good(await changed(awaiting(convert, x)))).backward_async()
    assert x.grad is await scale_grad(good) is None


async def test_a_pass_that_has_lost_some_staged_gradients_does_not_commit_the_rest(client):
    stage, x = await remote(Scale(), client), leaf(3)
    first = await stage(x)
    graphs = set(stage._link._leased)

    async def expire():
        await stage._link.ask("release", list(stage._link._leased - graphs))

    with pytest.raises(RuntimeError, match="dropped the staged gradients"):
        await (await stage(awaiting(expire, first))).backward_async()
    assert x.grad is await scale_grad(stage) is None


async def test_a_commit_that_is_sent_twice_counts_once(client, monkeypatch):
    stage, execute, commits = await remote(Scale(), client), Route.execute, []

    async def losing_the_first_answer(route, locator, request):
        reply = await execute(route, locator, request)
        if request.method == "commit":
            commits.append(request)
            if len(commits) == 1:
                raise ConnectionResetError
        return reply

    monkeypatch.setattr(Route, "execute", losing_the_first_answer)
    await train(stage, leaf(3))
    assert (len(commits), await scale_grad(stage)) == (2, 3)


async def test_a_remote_hook_that_fails_after_the_commit_leaves_the_gradients_whole(client):
    stage, x = await remote(Scale(), client), leaf(3)
    await stage.run(lambda module: module.weight.register_post_accumulate_grad_hook(lambda _: fail()) and None)
    with pytest.raises(ZeroDivisionError):
        await train(stage, x)
    assert (x.grad.item(), await scale_grad(stage)) == (2, 3)


async def test_a_module_closed_between_prepare_and_commit_is_named(client, workers):
    slow = await remote(Scale("prepare"), client, worker=workers[0])
    closed = await remote(Scale("prepare"), client, worker=workers[1])
    task = (await slow(await closed(leaf(3)))).start_backward()
    await closed.run(reached)
    await closed.run(release)
    await until_usage(closed, calls=0)
    await pickle.loads(pickle.dumps(closed)).close()
    await slow.run(release)
    with pytest.raises(PartialCommit) as caught:
        await task
    assert (caught.value.committed, caught.value.failed, caught.value.unknown) == ((workers[0],), (workers[1],), ())


DOOMED_CLIENT = """
import asyncio, pickle, sys
import aiograd as ag
from distributed import Client

class NeverReady:
    async def prepare(self):
        print("preparing", flush=True)
        await asyncio.Event().wait()

async def main():
    async with Client(sys.argv[1], asynchronous=True):
        stage, x = pickle.loads(bytes.fromhex(sys.argv[2])), ag.ones(1, requires_grad=True)
        x.register_hook(lambda grad: ag.autograd.join_pass("key", NeverReady) and None)
        unused = await stage(x)
        await (await stage(x)).backward_async()

asyncio.run(main())
"""


async def test_what_a_dead_client_left_expires_and_a_live_one_keeps_its_graph(cluster, client):
    stage = await remote(Scale(), client, expiry=2)
    older = await stage(leaf(3))
    arguments = ["-c", DOOMED_CLIENT, cluster.scheduler_address, pickle.dumps(stage).hex()]
    doomed = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.PIPE)
    try:
        assert await asyncio.wait_for(doomed.stdout.readline(), 3 * PATIENCE) == b"preparing\n"
        await until_usage(stage, calls=0, graphs=2, transactions=1)
    finally:
        doomed.kill()
        await doomed.communicate()
    await until_usage(stage, graphs=1, transactions=0)
    await older.backward_async()
    assert await scale_grad(stage) == 3


@pytest.mark.parametrize("point", ["forward", "backward", "prepare"])
async def test_a_worker_killed_before_the_commit_fails_the_pass(client, workers, point):
    doomed = await remote(Scale(point), client, worker=workers[0])
    idle = await remote(Scale(), client, worker=workers[0])
    survivor, x = await remote(Scale(inner=doomed), client, worker=workers[1]), leaf(3)
    tasks = [asyncio.create_task(train(stage, x)) for stage in (doomed, survivor)]
    await doomed.run(reached, times=2)
    await kill(doomed, client)
    async with asyncio.timeout(PATIENCE):  # less than Dask's own 30 s of attempts to connect
        for call in (*tasks, idle(x), doomed.state_dict()):
            with pytest.raises(WorkerLost) as caught:
                await call
            assert caught.value.worker == workers[0]
        await doomed.close()
    assert x.grad is await scale_grad(survivor) is None
    await until_usage(survivor, graphs=0, transactions=0)


async def test_a_worker_killed_in_the_commit_is_named_and_all_others_commit(client, workers):
    behind = await remote(Scale(), client, worker=workers[1])
    doomed, x = await remote(Scale("commit", inner=behind), client, worker=workers[0]), leaf(3)
    task = (await doomed(x)).start_backward()
    await doomed.run(reached)
    await kill(doomed, client)
    with pytest.raises(PartialCommit, match=f"committed: Scale on {workers[1]}") as caught:
        await asyncio.wait_for(task, PATIENCE)
    assert (caught.value.committed, caught.value.failed, caught.value.unknown) == ((workers[1],), (), (workers[0],))
    assert isinstance(caught.value.__cause__, WorkerLost)
    assert (task.committed, x.grad.item(), await scale_grad(behind)) == (True, 4, 6)


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs a signal that freezes a process")
async def test_a_frozen_worker_is_lost_once_the_scheduler_gives_it_up(client):
    stage = await remote(Scale("forward"), client)
    task, pid = asyncio.create_task(stage(ag.ones(1))), await pid_of(stage)
    await stage.run(reached)
    os.kill(pid, signal.SIGSTOP)
    try:
        await client.scheduler.unregister(address=stage.worker, stimulus_id="test")
        with pytest.raises(WorkerLost, match="left the cluster"):
            await asyncio.wait_for(task, PATIENCE)
    finally:
        os.kill(pid, signal.SIGKILL)


OTHER_PROCESS = """
import asyncio, sys
from distributed import Client
from aiograd.distributed import remote_learner

async def main():
    async with await remote_learner("line", client) as learner:
        print(await learner.learn(1.0, 10.0, key="first"))

with Client(sys.argv[1]) as client:
    asyncio.run(main())
"""


async def test_a_learner_serves_another_process_and_resumes_after_its_worker_is_killed(client, workers, tmp_path):
    pytest.importorskip("filelock")
    path = tmp_path / "learner"

    def make():
        model = Scale()
        optimizer = ag.optim.SGD(model.parameters(), lr=1)

        async def loss(output, target):
            if target.item() < 0:
                (tmp_path / "stuck").touch()
                await asyncio.Event().wait()
            return target - output

        return Learner(model, optimizer, loss, checkpoint=path, checkpoint_seconds=0.01)

    learner = await remote_learner("line", client, make)
    command = [sys.executable, "-c", OTHER_PROCESS, client.scheduler.address]
    other = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    assert (await other.communicate())[0].strip() == b"8.0"
    await until(path.exists)

    async with learner.follow(Scale(), seconds=0.01) as local, asyncio.timeout(PATIENCE):
        assert (await local.predict(1.0)).item() == 3
        waiting = asyncio.create_task(learner.learn(1.0, -1.0))
        await until((tmp_path / "stuck").exists)
        os.kill((await client.run(os.getpid))[learner.worker], signal.SIGKILL)
        for call in waiting, learner.learn(1.0, 1.0), learner.predict(1.0), learner.statistics():
            with pytest.raises(WorkerLost, match="resumes from the checkpoint"):
                await call
        with pytest.raises(WorkerLost):
            while True:
                await local.predict(1.0)
    with pytest.raises(WorkerLost):
        await remote_learner("line", client)

    successor = await remote_learner("line", client, make)
    assert await successor.learn(1.0, 10.0, key="first") == 8.0
    assert await successor.learn(1.0, 10.0, key="second") == 7.0
    assert (await successor.statistics()).examples == 2
    await successor.stop()
