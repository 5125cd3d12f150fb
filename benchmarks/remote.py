"""What a remote call costs, on two local Dask worker processes.

    python remote.py                             every figure
    python remote.py call=1.5 pipeline=0.65      exit 1 if a ratio is over its bound

call, call_1mb   a remote call's forward and backward, with a 64-byte or a 1 MB tensor, over the four bare actor calls
                 that they need: two that carry the array there and back, and an empty prepare and commit
                 (medians of rounds that alternate between the two)
pipeline         8 micro-batches at once through 2 stages, forward and backward, over the same one after another;
                 a stage waits 20 ms each way and serves one micro-batch at a time, so the ideal is 9/16
"""

import asyncio
import logging
import sys
import time

import numpy as np
from distributed import Client, LocalCluster

import aiograd
from aiograd import nn
from aiograd.distributed import remote


class Echo:
    async def echo(self, value=None):
        return value


class PassingOn(nn.Module):
    """Computes nothing, like `Echo`, but has a parameter, so that there is something to commit."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(aiograd.ones(()))

    def forward(self, x):
        return x, self.weight


class Waiting(PassingOn):
    device = None

    async def wait(self, _grad=None):
        self.device = self.device or asyncio.Lock()
        async with self.device:
            await asyncio.sleep(0.02)

    async def forward(self, x):
        await self.wait()
        y = x * self.weight
        y.register_hook(self.wait)
        return y


async def medians(first, second, rounds):
    times = np.empty((rounds + 1, 2))
    for row in times:
        for column, function in enumerate((first, second)):
            start = time.perf_counter()
            await function()
            row[column] = time.perf_counter() - start
    return np.median(times[1:], axis=0) * 1e3


async def call(client, size=16):
    stage, x, grad = await remote(PassingOn(), client), aiograd.ones(size, requires_grad=True), aiograd.ones(size)
    actor, array = await client.submit(Echo, actor=True, workers=[stage.worker], pure=False), grad.numpy()

    async def ours():
        x.grad = None
        await aiograd.autograd.backward_async(await stage(x), [grad, None])

    async def bare():
        for args in ([array], [array], [], []):
            await actor.echo(*args)

    return await medians(ours, bare, rounds=300)


async def call_1mb(client):
    return await call(client, size=2**18)


async def pipeline(client):
    first, second = [await remote(Waiting(), client, worker=worker) for worker in await client.nthreads()]

    async def micro_batch():
        await (await second(await first(aiograd.ones(16)))).sum().backward_async()

    async def serial():
        for _ in range(8):
            await micro_batch()

    return await medians(lambda: asyncio.gather(*(micro_batch() for _ in range(8))), serial, rounds=5)


FIGURES = {"call": (call, "bare"), "call_1mb": (call_1mb, "bare"), "pipeline": (pipeline, "serial")}


async def main(bounds):
    over, options = [], {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    async with (
        LocalCluster(n_workers=2, threads_per_worker=1, asynchronous=True, **options) as cluster,
        Client(cluster, asynchronous=True, direct_to_workers=True) as client,
    ):
        for name, bound in bounds.items():
            figure, baseline = FIGURES[name]
            ours, theirs = await figure(client)
            print(
                f"{name:9} aiograd {ours:7.2f} ms   {baseline:6} {theirs:7.2f} ms   ratio {ours / theirs:.2f}",
                flush=True,
            )
            if bound and ours / theirs > float(bound.rstrip("x")):
                over.append(f"{name} {ours / theirs:.2f} > {bound}")
    return "over the bound: " + ", ".join(over) if over else None


if __name__ == "__main__":
    chosen = dict(entry.partition("=")[::2] for entry in sys.argv[1:] or FIGURES)
    if unknown := chosen.keys() - FIGURES.keys():
        sys.exit(f"no such figure: {', '.join(sorted(unknown))}; choose among {', '.join(FIGURES)}")
    sys.exit(asyncio.run(main(chosen)))
