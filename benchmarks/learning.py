"""Online learning, aiograd beside the best that one writes by hand on PyTorch, both on uvloop.

    python learning.py                            every figure
    python learning.py examples=1x busy_turns=4   exit 1 if over PyTorch's figure, or over 4

examples      microseconds an example, with 64 callers that each bring one at a time; PyTorch has a hand-written
              batcher, a thread and fused Adam
examples_captured   the same, with capture=True
rows          ms for a SparseAdam step on 256 pairs from two tables of 1,000,000 x 16
rows_growth   that time with tables ten times larger, over that time
rows_memory   MB that such a step allocates at its peak, with the larger tables; PyTorch's allocations are not traced
busy_turns    turns of the loop that one small step takes while 100 tasks each work 1 ms a turn
"""

import asyncio
import importlib
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import uvloop

RANDOM = np.random.default_rng(0)


async def step(lib, optimizer, forward):
    if lib.__name__ == "torch":
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()
    else:
        async with lib.optim.transaction(optimizer):
            await forward().backward_async()


class Batcher:
    """What arrives during one step makes the next. It isolates no bad example and honours no cancel."""

    def __init__(self, lib, model, optimizer, loss):
        self.lib, self.model, self.optimizer, self.loss, self.queue = lib, model, optimizer, loss, asyncio.Queue()

    async def __aenter__(self):
        self.task = asyncio.create_task(self.serve())
        return self

    async def __aexit__(self, *error):
        self.task.cancel()

    async def learn(self, x, y):
        self.queue.put_nowait((x, y, future := asyncio.Future()))
        return await future

    async def serve(self):
        while True:
            batch = [await self.queue.get(), *(self.queue.get_nowait() for _ in range(self.queue.qsize()))]
            inputs, targets, futures = zip(*batch)
            for future, loss in zip(futures, await asyncio.to_thread(self.step, inputs, targets)):
                future.set_result(loss)

    def step(self, inputs, targets):
        self.optimizer.zero_grad()
        losses = self.loss(self.model(self.lib.from_numpy(np.stack(inputs))), self.lib.tensor(targets))
        losses.mean().backward()
        self.optimizer.step()
        return losses.tolist()


async def examples(lib, capture=False):
    nn, is_torch = lib.nn, lib.__name__ == "torch"
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = lib.optim.Adam(model.parameters(), **({"fused": True} if is_torch or capture else {}))
    parts, points, losses = (
        (model, optimizer, nn.CrossEntropyLoss(reduction="none")),
        RANDOM.random((640, 64), "f4"),
        [],
    )
    labels = points[:, :10].argmax(1).tolist()
    learner = Batcher(lib, *parts) if is_torch else lib.serving.Learner(*parts, capture=capture)

    async def caller(first, end):
        while time.perf_counter() < end:
            for number in range(first, first + 10):
                losses.append(await learner.learn(points[number], labels[number]))

    async with learner:
        for seconds in (3, 2):  # the first round warms up
            start, losses[:] = time.perf_counter(), []
            await asyncio.gather(*(caller(first, start + seconds) for first in range(0, 640, 10)))
    assert np.mean(losses[-640:]) < 1, "it has not learned"
    return (time.perf_counter() - start) / len(losses) * 1e6


async def examples_captured(lib):
    return await examples(lib, capture=True)


async def row_steps(lib, size):
    """Yields the seconds of each step."""
    users, items = (lib.nn.Embedding(size, 16, sparse=True) for _ in range(2))
    optimizer = lib.optim.SparseAdam([users.weight, items.weight])
    for pairs in RANDOM.integers(size, size=(600, 2, 256)):
        who, what = map(lib.tensor, pairs)
        start = time.perf_counter()
        await step(lib, optimizer, lambda: ((users(who) * items(what)).sum(1) - 1).square().mean())  # noqa: B023
        yield time.perf_counter() - start


async def rows(lib, size=1_000_000):
    return np.median([seconds async for seconds in row_steps(lib, size)][300:]) * 1e3


async def rows_growth(lib):
    return await rows(lib, 10_000_000) / await rows(lib)


async def rows_memory(lib):
    async for _ in row_steps(lib, 10_000_000):
        if not tracemalloc.is_tracing():  # the first step has made the optimizer's state
            tracemalloc.start()
    return tracemalloc.get_traced_memory()[1] / 1e6


async def busy_turns(lib):
    nn, turns, counts = lib.nn, 0, []
    model = nn.Sequential(nn.Linear(36, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer, x = lib.optim.Adam(model.parameters()), lib.randn(256, 36)

    def blocking_step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    async def busy(counts_turns):
        nonlocal turns
        while True:
            end = time.perf_counter() + 0.001
            while time.perf_counter() < end:
                pass
            turns += counts_turns
            await asyncio.sleep(0)

    blocking_step()
    tasks = [asyncio.create_task(busy(number == 0)) for number in range(100)]
    for _ in range(7):
        before = turns
        if lib.__name__ == "torch":
            await asyncio.to_thread(blocking_step)
        else:
            await step(lib, optimizer, lambda: model(x).square().mean())
        counts.append(turns - before)
    for task in tasks:
        task.cancel()
    return np.median(counts)


FIGURES = {f.__name__: f for f in (examples, examples_captured, rows, rows_growth, rows_memory, busy_turns)}


def best_of_two(library, name):
    command = [sys.executable, __file__, "--child", library, name]
    return min(float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) for _ in range(2))


def main(arguments):
    if arguments[:1] == ["--child"]:
        print(uvloop.run(FIGURES[arguments[2]](importlib.import_module(arguments[1]))))
        return
    over = []
    for name, _, bound in (entry.partition("=") for entry in arguments or FIGURES):
        ours, theirs = best_of_two("aiograd", name), best_of_two("torch", name)
        print(f"{name:18} aiograd {ours:8.2f}   torch {theirs:8.2f}   ratio {ours / theirs:.2f}", flush=True)
        if bound and (ours / theirs if bound.endswith("x") else ours) > float(bound.rstrip("x")):
            over.append(f"{name} {ours:.2f} (torch {theirs:.2f}) > {bound}")
    if over:
        sys.exit("over the bound: " + ", ".join(over))


if __name__ == "__main__":
    main(sys.argv[1:])
