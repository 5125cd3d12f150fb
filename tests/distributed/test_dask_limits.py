"""Dask's pool of connections, its idle timeout, and calls that go through the scheduler."""

import asyncio
import contextlib

import pytest

from tests.helpers import PATIENCE, leaf, until

pytest.importorskip("distributed")

from distributed import Client

from aiograd.distributed import WorkerLost, remote
from aiograd.distributed._link import Link
from tests.distributed import helpers
from tests.distributed.helpers import Scale, cluster_on_this_loop, reached, release

pytestmark = pytest.mark.one_loop
messages = helpers.messages
LIMIT = 4
both_routes = pytest.mark.parametrize("direct", [True, False])


@contextlib.asynccontextmanager
async def connected(direct=True, limit=LIMIT):
    async with (
        cluster_on_this_loop() as cluster,
        Client(cluster, asynchronous=True, connection_limit=limit, direct_to_workers=direct) as client,
        asyncio.timeout(3 * PATIENCE),
    ):
        yield cluster, client


def module_of(cluster, stage):
    worker = next(each for each in cluster.workers.values() if each.address == stage.worker)
    return worker.state.actors[stage._link.locator.key]._module


@both_routes
async def test_only_calls_wait_for_a_full_pool(direct, messages):
    def count(method):
        return sum(request.method == method for request, _ in messages)

    async with connected(direct) as (cluster, client):
        stage = await remote(Scale("forward"), client)
        calls = [asyncio.create_task(stage(leaf(1))) for _ in range(LIMIT + 3)]
        await reached(module_of(cluster, stage), LIMIT)
        assert stage.worker in await stage._link.route.workers()
        stage._link._renew()
        await until(lambda: count("renew"))
        for call, cancels in ((calls.pop(), 0), (calls.pop(0), 1)):  # one that was never sent needs no message
            call.cancel()
            await asyncio.wait([call])
            assert call.cancelled() and count("cancel") == cancels
        await reached(module_of(cluster, stage), LIMIT + 1)
        assert (await stage.usage()).calls == LIMIT
        await stage.close()
        assert all("closed" in str(error) for error in await asyncio.gather(*calls, return_exceptions=True))
        assert not stage._link.route.sent


async def test_the_calls_of_a_worker_leave_room_for_its_heartbeats():
    async with connected(limit=512) as (cluster, client):
        worker = cluster.workers[0]
        inner = await remote(Scale("forward"), client, worker=worker.address)
        middle = await remote(Scale(inner=inner), client, worker=worker.address)
        outer = await remote(Scale(inner=middle), client, worker=worker.address)
        worker.rpc.collect()
        worker.rpc.limit, worker.rpc.semaphore = LIMIT, asyncio.Semaphore(LIMIT - worker.rpc.open)
        calls = asyncio.gather(*(outer(leaf(1)) for _ in range(LIMIT)))
        await reached(module_of(cluster, inner), LIMIT)
        await worker.heartbeat()
        await release(module_of(cluster, inner))
        assert [each.item() for each in await calls] == [8] * LIMIT


async def test_calls_keep_the_scheduler_from_idling_and_an_unused_module_does_not():
    async with connected() as (cluster, client):
        scheduler = cluster.scheduler
        scheduler.periodic_callbacks["idle-timeout"].stop()  # so that only calls change `idle_since`
        scheduler.idle_timeout = 0.04
        stage = await remote(Scale("forward"), client)
        call = asyncio.create_task(stage(leaf(1)))
        for _ in range(3):
            scheduler.idle_since = 1.0
            await until(lambda: scheduler.idle_since is None)
        await release(module_of(cluster, stage))
        await call
        activity = stage._link.route._activity
        await until(lambda: not activity._is_reporting)
        await stage._link.ask("renew", [])
        assert not activity._is_reporting
        scheduler.idle_since = 1.0
        await stage(leaf(1))
        await until(lambda: scheduler.idle_since is None)


@both_routes
async def test_an_actor_that_has_gone_is_lost(direct):
    async with connected(direct) as (_, client):
        link = (await remote(Scale(), client))._link
        with pytest.raises(WorkerLost, match="no longer has it"):
            await Link(link.locator._replace(key="gone"), link.route).ask("usage")
