"""A cluster of worker processes, and modules and gates for it. The workers import this file too."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter, defaultdict

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import aiograd as ag
from aiograd import nn
from aiograd.distributed._route import Route
from tests.helpers import PATIENCE, Gate, awaiting, until

_OPTIONS = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
_OPTIONS |= {"threads_per_worker": 1, "silence_logs": logging.CRITICAL}


@contextlib.contextmanager
def local_cluster(n_workers):
    """On a loop of its own, so that tests can share it."""
    # Otherwise the cluster gives up a nanny whose worker is missing 15 s after an earlier test killed one.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, LocalCluster(n_workers=n_workers, **_OPTIONS) as cluster:
        yield cluster


def cluster_on_this_loop():
    """It starts quickly, and a test can see into its workers. Messages still cross sockets."""
    return LocalCluster(n_workers=2, processes=False, asynchronous=True, **_OPTIONS)


@pytest.fixture
def messages(monkeypatch):
    """Each request that has been answered, with its reply."""
    seen, execute = [], Route.execute

    async def watched(route, locator, request):
        seen.append((request, reply := await execute(route, locator, request)))
        return reply

    monkeypatch.setattr(Route, "execute", watched)
    return seen


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2) as started:
        yield started


@pytest.fixture
async def client(cluster):
    async with Client(cluster.scheduler_address, asynchronous=True) as connected:
        yield connected


@pytest.fixture
async def workers(client):
    return sorted(await client.nthreads())


def rows(count, width=3, requires_grad=True):
    return ag.tensor(np.random.default_rng(count).normal(size=(count, width)), requires_grad=requires_grad)


def layers(width=3):
    return nn.Sequential(nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, width)).double()


class Counting(nn.Module):
    """Changes its buffers in every way: by a layer, in place, through a view and by assignment."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3).double()
        for name in ("seen", "average", "marks", "last"):
            self.register_buffer(name, ag.zeros(() if name == "seen" else 3, dtype=ag.float64))

    def forward(self, x):
        with ag.no_grad():
            self.seen += len(x)
            self.average.mul_(0.9).add_(x.mean(0), alpha=0.1)
            self.marks[1:].fill_(1)
            self.last = x[-1].clone()
        return self.norm(x)


def grads_of(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_same(found, expected):
    """Compare tensors, or dicts of them. A missing gradient on both sides is a mistake in the test."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_same(found[name], expected[name])
    else:
        np.testing.assert_allclose(found.numpy(force=True), expected.numpy(force=True), rtol=1e-10, atol=1e-12)


async def scale_grad(stage):
    grad = (await stage.grads())["weight"]
    return None if grad is None else grad.item()


async def until_usage(stage, **expected):
    async with asyncio.timeout(PATIENCE):
        while not expected.items() <= (await stage.usage())._asdict().items():
            await asyncio.sleep(0.01)


class Scale(nn.Module):
    """`weight * x`. It stops at the gate named `stop_at`: "forward", "backward", "prepare" or "commit"."""

    def __init__(self, stop_at=None, inner=None):
        super().__init__()
        self.weight = nn.Parameter(ag.tensor(2.0, dtype=ag.float64))
        self.stop_at, self.inner = stop_at, inner

    async def pause(self, point):
        if point == self.stop_at:
            _arrivals[self] += 1
            await _gates[self]()

    async def forward(self, x):
        async def in_backward():
            if self.stop_at in ("prepare", "commit"):
                ag.autograd.join_pass(self, lambda: Pausing(self))
            await self.pause("backward")

        await self.pause("forward")
        x = self.weight * awaiting(in_backward, x)
        return x if self.inner is None else await self.inner(x)


# Beside the modules, which then stay picklable.
_gates, _arrivals = defaultdict(Gate), Counter()


class Pausing:
    def __init__(self, module):
        self.module = module

    async def prepare(self):
        await self.module.pause("prepare")

    async def commit(self):
        await self.module.pause("commit")

    async def abort(self):
        pass


async def reached(module, times=1):
    await until(lambda: _arrivals[module] >= times)


async def release(module):
    _gates[module].release.set()


async def has_left(module):
    return _gates[module].left


class Spinning(nn.Module):
    """A plain `def forward` that computes until it is stopped."""

    started, ended = threading.Event(), threading.Event()

    def forward(self, x):
        try:
            self.started.set()
            while True:
                x.detach() * 1.0
        finally:
            self.ended.set()


class Applying(nn.Module):
    """A module with one weight, whose forward is `function(weight, ...)`."""

    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(ag.tensor(2.0, dtype=ag.float64))
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self.weight, *args, **kwargs)
