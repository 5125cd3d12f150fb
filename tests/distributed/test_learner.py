"""One Learner for many clients: names, calls, its end, and local copies. The workers share the test's loop."""

import asyncio
import contextlib
import logging
import threading

import numpy as np
import pytest

import aiograd as ag
from aiograd import nn, optim
from aiograd.serving import Learner
from tests.helpers import PATIENCE, Gate, until

pytest.importorskip("distributed")

from distributed import Client

from aiograd.distributed import WorkerLost, remote_learner
from aiograd.distributed._learner_host import LearnerHost
from aiograd.distributed._link import Link
from aiograd.distributed._route import Route
from tests.distributed import helpers

pytestmark = pytest.mark.one_loop
messages = helpers.messages
ROWS = 5_000
made = []  # the Learners that workers have made


class Counter(nn.Module):
    """Each step adds 1 to `steps`, and 1 in all to the rows that it uses. It waits at `gate`, if there is one."""

    gate = None

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(ag.zeros(ROWS, 1, dtype=ag.float64), freeze=False, sparse=True)
        self.steps = nn.Parameter(ag.zeros((), dtype=ag.float64))
        self.register_buffer("note", ag.zeros(2))

    async def forward(self, rows):
        if self.training and self.gate is not None:
            await self.gate()
        return self.table(rows)[:, 0] + self.steps


def maker(**options):
    def make():
        return make_here(**options)

    return make


def make_here(**options):
    model = Counter()
    made.append(Learner(model, optim.SGD(model.parameters(), lr=1), lambda output, target: target - output, **options))
    return made[-1]


@pytest.fixture
async def cluster():
    made.clear()
    async with helpers.cluster_on_this_loop() as started:
        yield started


@pytest.fixture
async def clients(cluster):
    address = cluster.scheduler_address
    async with Client(address, asynchronous=True) as first, Client(address, asynchronous=True) as second:
        yield first, second


def shut_gate():
    made[-1].model.gate = Gate()
    return made[-1].model.gate


def host_in(cluster):
    (host,) = (each for worker in cluster.workers.values() for each in worker.state.actors.values())
    assert isinstance(host, LearnerHost)
    return host


def start(*calls):
    return [asyncio.create_task(call) for call in calls]


async def test_clients_that_race_get_one_learner_which_outlives_them(cluster, clients, messages, caplog):
    first, second = await asyncio.gather(*(remote_learner("m", client, maker()) for client in clients))
    assert len(made) == 1 and first.worker == second.worker
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    assert await first.learn(7, 5.0) == 5.0
    assert await second.learn(7, 5.0) == 3.0
    assert (await first.predict(7)).item() == 4.0

    messages.clear()
    await asyncio.gather(*(each.learn(row, 0.0) for each in (first, second) for row in range(100)))
    assert [len(request.args[2]) for request, _ in messages if request.method == "send"] == [100, 100]
    assert await second.statistics() == made[0].statistics() and made[0].statistics().examples == 202
    assert made[0].statistics().steps <= 4

    for client in clients:
        await client.close()
    async with Client(cluster.scheduler_address, asynchronous=True) as late:
        assert (await (await remote_learner("m", late)).statistics()).examples == 202
    host_in(cluster)  # the loser's has been freed


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


async def test_a_bad_call_fails_alone_with_its_own_exception(clients):
    learner = await remote_learner("m", clients[0], maker())
    bad = [(ROWS, 0.0), (1, float("nan")), (threading.Lock(), 0.0), (Unreadable(), 0.0), (1, 0.0, 1.5)]
    calls = [learner.learn(1, 2.0), *(learner.learn(*each) for each in bad), learner.learn(2, 3.0)]
    first, *errors, last = await asyncio.gather(*calls, return_exceptions=True)
    assert (first, last) == (2.0, 3.0)
    assert list(map(type, errors)) == [IndexError, ag.NonFiniteError, TypeError, ValueError, TypeError]
    assert "cannot be sent" in str(errors[2]) and learner.worker in errors[0].__notes__[-1]
    assert (await learner.statistics())[:3] == (1, 2, 2)
    good, error = await asyncio.gather(learner.predict(1), learner.predict(ROWS), return_exceptions=True)
    assert good.item() == 1.5 and isinstance(error, IndexError)


async def test_cancels_and_keys_mean_what_they_do_locally(clients):
    first, second = [await remote_learner("m", client, maker()) for client in clients]
    gate = shut_gate()
    unsent, in_step, shared, kept = start(*(first.learn(row, 9.0, key=row) for row in range(4)))
    await asyncio.sleep(0)
    unsent.cancel()
    await gate.wait_reached()
    repeat, waiting = start(second.learn(2, -1.0, key=2), second.learn(4, 9.0))
    await until(lambda: made[0].statistics().waiting == 1)
    assert (await second.predict(0)).item() == 0  # it does not wait for the step
    for task in in_step, shared, waiting:
        task.cancel()
    await asyncio.wait([unsent, in_step, shared, waiting])
    gate.release.set()
    assert await asyncio.gather(kept, repeat) == [9.0, 9.0]
    assert all(task.cancelled() for task in (unsent, in_step, shared, waiting))
    assert await second.learn(3, -1.0, key=np.int64(3)) == 9.0
    assert made[0].model.table.weight[:5, 0].tolist() == [0, 0, 0.5, 0.5, 0]
    assert await second.learn(1, 9.0, key=1) == 8.0  # a cancelled key is still free


async def test_overload_is_refused_and_neither_side_keeps_what_it_refused(cluster, clients, messages):
    first, second = [await remote_learner("m", client, maker(max_batch=2, max_waiting=3)) for client in clients]
    gate = shut_gate()
    accepted = start(first.learn(0, 0.0), first.learn(1, 0.0))
    await gate.wait_reached()
    accepted += start(*(first.learn(row, 0.0) for row in range(3)))
    await until(lambda: made[0].statistics().waiting == 3)
    refused = await asyncio.gather(*(each.learn(0, 0.0) for each in (first, second) * 100), return_exceptions=True)
    assert {type(error) for error in refused} == {ag.Overloaded}
    assert sum(len(request.args[2]) for request, _ in messages if request.method == "send") == 10
    assert [(len(each.tasks), len(each.replies)) for each in host_in(cluster)._sessions.values()] == [(5, 0), (0, 0)]
    assert (await first.predict(0)).item() == 0
    gate.release.set()
    await asyncio.gather(*accepted)
    await second.learn(0, 0.0)
    assert made[0].statistics().examples == 6


@pytest.mark.parametrize("how", ["closes its handle", "vanishes"])
async def test_the_calls_of_a_client_that_leaves_teach_nothing(cluster, clients, how):
    leaving, staying = [await remote_learner("m", client, maker(), expiry=0.4) for client in clients]
    gate = shut_gate()
    (call,) = start(leaving.learn(1, 0.0))
    await gate.wait_reached()
    if how == "vanishes":
        await clients[0].close()
        await until(lambda: not host_in(cluster)._sessions)
    else:
        await leaving.close()
        await leaving.close()
        with pytest.raises(RuntimeError, match="closed; connect again with `remote_learner`"):
            await leaving.learn(1, 0.0)
    with pytest.raises(RuntimeError, match=r"closed during this call|client is not running"):
        await call
    gate.release.set()
    await staying.learn(2, 0.0)
    assert made[0].model.table.weight[:3, 0].tolist() == [0, 0, 1]


async def test_a_broken_connection_neither_replaces_the_learner_nor_ends_the_handle(clients, monkeypatch):
    learner, execute, breaks = await remote_learner("m", clients[0], maker()), Route.execute, {"started", "receive"}

    async def breaking(route, locator, request):
        reply = await execute(route, locator, request)
        if request.method in breaks:
            breaks.remove(request.method)
            raise ConnectionResetError
        return reply

    monkeypatch.setattr(Route, "execute", breaking)
    await remote_learner("m", clients[1], maker())
    with pytest.raises(WorkerLost, match="connection"):
        await learner.learn(1, 4.0, key="a")
    assert await learner.learn(1, 4.0, key="a") == 4.0
    assert len(made) == 1 and made[0].statistics().examples == 1


async def test_stop_answers_what_waits_and_frees_the_name(clients, tmp_path, monkeypatch):
    pytest.importorskip("filelock")
    make = maker(checkpoint=tmp_path / "learner", min_batch=2)
    first, second = [await remote_learner("m", client, make) for client in clients]
    ask = Link.ask

    async def slow_to_fetch(link, method, *args):
        if method == "receive":
            await until((tmp_path / "learner").exists)
            await asyncio.wait([stopping], timeout=0.1)
        return await ask(link, method, *args)

    with monkeypatch.context() as patch:
        patch.setattr(Link, "ask", slow_to_fetch)
        (waiting,) = start(second.learn(1, 4.0, key="a"))
        await until(lambda: made[0].statistics().waiting == 1)
        (stopping,) = start(first.stop())
        assert await asyncio.gather(waiting, stopping) == [4.0, None]
    with pytest.raises(LookupError, match="no Learner named 'm'"):
        await remote_learner("m", clients[0])

    successor = await remote_learner("m", clients[0], make)
    with contextlib.suppress(WorkerLost):
        await second.stop()  # which is not the successor's handle
    assert await (await remote_learner("m", clients[1])).learn(1, 0.0, key="a") == 4.0
    assert (await successor.predict(1)).item() == 2


async def test_a_worker_that_closes_saves_its_learner(cluster, clients, tmp_path):
    pytest.importorskip("filelock")
    make = maker(checkpoint=tmp_path / "learner")
    learner = await remote_learner("m", clients[0], make)
    await learner.learn(1, 0.0)
    (closing,) = start(next(each for each in cluster.workers.values() if each.address == learner.worker).close())
    await until(lambda: made[0]._loop is None)
    with pytest.raises(WorkerLost):
        await learner.learn(1, 0.0)
    successor = await remote_learner("m", clients[1], make)
    assert successor.worker != learner.worker and (await successor.predict(1)).item() == 2
    await closing


async def test_misuse_and_a_failed_make_leave_the_name_free(clients):
    client = clients[0]
    with pytest.raises(ZeroDivisionError):
        await remote_learner("m", client, lambda: 1 / 0)
    with pytest.raises(TypeError, match=r"must return a serving\.Learner, got a Counter"):
        await remote_learner("m", client, Counter)
    with pytest.raises(TypeError, match="a function that makes the Learner"):
        await remote_learner("m", client, make_here())
    with pytest.raises(ValueError, match="cannot use the workers"):
        await remote_learner("m", client, maker(), worker="elsewhere")
    with pytest.raises(LookupError, match="pass `make`"):
        await remote_learner("m", client)
    learner = await remote_learner("m", client, maker())
    with pytest.raises(RuntimeError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, learner.predict(0))
    with pytest.raises(RuntimeError, match="does not fit"):
        await learner.follow(nn.Linear(1, 1)).__aenter__()
    with pytest.raises(RuntimeError, match="inside `async with"):
        await learner.follow(Counter()).predict(0)


async def test_only_what_has_changed_travels_to_a_local_copy(clients, messages):
    learner, model = await remote_learner("m", clients[0], maker()), Counter()
    source = made[0].model

    async def travelled():
        """The tensors' names, with the number of rows if not all."""
        asked = "changes", (local._updated_at,)
        await local.update()
        assert all(each.equal(source.state_dict()[name]) for name, each in model.state_dict().items())
        assert local.steps == made[0].statistics().steps
        changes = next(reply.value[2] for request, reply in messages if request[:2] == asked)
        return {name: data[0][1][0] if type(data) is tuple else "all" for name, (_, _, data) in changes.items()}

    async with learner.follow(model, seconds=1e6) as local, learner.follow(Counter(), seconds=0) as other:
        assert await travelled() == {}
        await asyncio.gather(learner.learn(3, 0.0), learner.learn(4, 0.0))
        assert await travelled() == {"table.weight": 2, "steps": "all"}
        assert (await local.predict(3)).item() == 1.5

        for _ in range(20):  # far behind: more row writes than the table has rows, while another copy keeps up
            await asyncio.gather(*(made[0].learn(row, 0.0) for row in range(256)))
        assert await travelled() == {"table.weight": 256, "steps": "all"}
        await until(lambda: other.steps == local.steps)

        held = source.state_dict()  # so that the step moves the table
        await learner.learn(9, 0.0)
        assert await travelled() == {"table.weight": 1, "steps": "all"}

        await source.load_state_dict_async(held)
        await learner.learn(9, 0.0)
        assert await travelled() == {"table.weight": "all", "steps": "all", "note": "all"}

        await learner.learn(9, 0.0)
        with ag.no_grad():
            source.table.weight[11] = 5.0
        await learner.learn(9, 0.0)
        assert await travelled() == {"table.weight": "all", "steps": "all"}

        for value in 1.0, 2.0:
            source.note = ag.full((2,), value)
            assert await travelled() == {"note": "all"}
        source.note.data = ag.ones(2)
        assert await travelled() == {"note": "all"}
        source.note.add_(1)
        assert await travelled() == {"note": "all"}


async def test_a_local_copy_is_always_of_one_step_and_tells_when_it_is_cut_off(clients):
    learner, model, seen = await remote_learner("m", clients[0], maker()), Counter(), set()

    async def teach():
        for row in range(10**6):
            await made[0].learn(row % 50, 0.0)

    async with learner.follow(model, seconds=0) as local, asyncio.timeout(PATIENCE):
        (teaching,) = start(teach())
        while len(seen) < 20:
            assert model.table.weight.sum().item() == model.steps.item() == local.steps
            seen.add(local.steps)
            await asyncio.sleep(0)
        teaching.cancel()
        await asyncio.wait([teaching])
        await learner.stop()
        with pytest.raises(RuntimeError, match=r"stopped|lost"):
            while True:
                await local.predict(0)


class Labelled(nn.Linear):
    """It has state that is no weight."""

    label = None

    def get_extra_state(self):
        return self.label

    def set_extra_state(self, state):
        self.label = state


def make_labelled():
    model = nn.Sequential(Labelled(1, 1))
    model[0].label = {"version": 1}
    made.append(Learner(model, optim.SGD(model.parameters(), lr=0.1), nn.MSELoss(reduction="none")))
    return made[-1]


async def test_a_local_copy_follows_extra_state(clients):
    learner, model = await remote_learner("m", clients[0], make_labelled), nn.Sequential(Labelled(1, 1))
    source = made[0].model
    async with learner.follow(model, seconds=1e6) as local:
        assert model[0].label == {"version": 1}
        source[0].label["version"] = 2
        await learner.learn([1.0], [5.0])
        await local.update()
        assert model[0].label == {"version": 2} and model[0].weight.equal(source[0].weight)

        source[0].label = ag.tensor([3.0])
        await local.update()
        assert (kept := model[0].label).tolist() == [3.0]
        await local.update()
        assert model[0].label is kept
