"""Train a two-stage model on Dask workers, with micro-batches that overlap in a pipeline.

python examples/pipeline.py                                  on two local worker processes
python examples/pipeline.py --scheduler tcp://host:8786      on your cluster, which needs aiograd installed
"""

import argparse
import asyncio
import contextlib
import logging
import math

import numpy as np
from distributed import Client, LocalCluster

import aiograd
from aiograd import nn, optim
from aiograd.distributed import remote

CLASSES, BATCH, MICRO_BATCHES = 3, 256, 4


def spirals(count, rng):
    """Points on interleaved spiral arms, labelled by arm."""
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.1, 1, size=count)
    angle = 2 * math.pi * labels / CLASSES + 4 * radius + rng.normal(scale=0.15, size=count)
    points = 2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return aiograd.tensor(points, dtype=aiograd.float32), aiograd.tensor(labels)


async def train(client, steps):
    aiograd.manual_seed(0)
    rng = np.random.default_rng(0)
    first = await remote(nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()), client)
    second = await remote(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)), client)
    optimizers = [await stage.optimizer(optim.Adam, lr=0.01) for stage in (first, second)]
    print(f"stages on {first.worker} and {second.worker}")

    async def micro_batch_loss(points, labels):
        return nn.functional.cross_entropy(await second(await first(points)), labels)

    for step in range(1, steps + 1):
        points, labels = spirals(BATCH, rng)
        # While the second stage works on one micro-batch, the first has the next.
        losses = await asyncio.gather(*map(micro_batch_loss, points.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES)))
        loss = aiograd.stack(losses).mean()
        # The micro-batches overlap on the way back too. As one pass, their gradients count together or not at all.
        await loss.backward_async()
        await asyncio.gather(*(optimizer.step_async() for optimizer in optimizers))
        if step % 10 == 0:
            print(f"step {step:4}  loss {loss.item():.4f}")

    points, labels = spirals(1000, rng)
    with aiograd.no_grad():
        predicted = (await second(await first(points))).argmax(1)
    print(f"accuracy on new points: {(predicted == labels).float().mean().item():.3f}")


async def main(scheduler, steps):
    async with contextlib.AsyncExitStack() as stack:
        if scheduler is None:
            # A Dask cluster runs whatever its clients send, so every port stays on loopback.
            ports = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            cluster = LocalCluster(
                n_workers=2, threads_per_worker=1, silence_logs=logging.ERROR, asynchronous=True, **ports
            )
            scheduler = await stack.enter_async_context(cluster)
        await train(await stack.enter_async_context(Client(scheduler, asynchronous=True)), steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a running Dask scheduler (default: start one here)")
    parser.add_argument("--steps", type=int, default=60, help="optimizer steps (default: %(default)s)")
    asyncio.run(main(**vars(parser.parse_args())))
