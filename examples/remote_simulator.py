"""Fit gravity and air drag through a simulator that sits behind HTTP.

Each evaluation of the loss makes 16 calls in its forward pass and 16 in its backward pass, and each set overlaps, so it
costs about two round trips. L-BFGS does the fit, and SGD then has to reach the same loss, to count the calls saved.
`--trace FILE` saves L-BFGS's last backward pass for Perfetto.
"""

import argparse
import asyncio
import math
import random
import time

import httpx
import loopback
from fastapi import FastAPI
from pydantic import BaseModel
from tqdm import tqdm

import aiograd as ag
from aiograd.diagnostics import Profiler

TRUE_GRAVITY, TRUE_DRAG = 9.81, 0.05
ANGLES = [math.radians(degrees) for degrees in range(5, 85, 5)]


# The server, which knows nothing of aiograd.


class Throw(BaseModel):
    angle: float
    gravity: float
    drag: float


def fly(angle, gravity, drag):
    """Where a ball thrown at 20 m/s is after two seconds."""
    x, y, vx, vy, dt = 0, 0, 20 * math.cos(angle), 20 * math.sin(angle), 0.04
    for _ in range(50):
        braking = drag * (vx * vx + vy * vy) ** 0.5
        vx, vy = vx - braking * vx * dt, vy - (gravity + braking * vy) * dt
        x, y = x + vx * dt, y + vy * dt
    return [x, y]


def simulator(latency=lambda: asyncio.sleep(random.uniform(0.03, 0.06))):
    """An app that awaits `latency()` in each call, in place of a distant machine."""
    app = FastAPI()

    @app.post("/position")
    async def position(throw: Throw):
        await latency()
        return fly(throw.angle, throw.gravity, throw.drag)

    @app.post("/derivatives")
    async def derivatives(throw: Throw):
        """Of the position, by gravity and by drag, with the complex-step method."""
        await latency()
        by_gravity = fly(throw.angle, throw.gravity + 1e-20j, throw.drag)
        by_drag = fly(throw.angle, throw.gravity, throw.drag + 1e-20j)
        return [[each.imag * 1e20 for each in row] for row in (by_gravity, by_drag)]

    return app


# The client, for which a remote call is an ordinary node.


async def call(client, path, throw):
    response = await client.post(path, json=throw)
    return ag.tensor(response.raise_for_status().json())


class Simulate(ag.autograd.Function):
    @staticmethod
    async def forward(ctx, constants, angle, client):
        gravity, drag = constants.tolist()
        ctx.client, ctx.throw = client, {"angle": angle, "gravity": gravity, "drag": drag}
        return await call(client, "/position", ctx.throw)

    @staticmethod
    async def backward(ctx, grad):
        return await call(ctx.client, "/derivatives", ctx.throw) @ grad, None, None


class Fit:
    """Two constants, from a poor guess, and a count of the remote calls that were made for them."""

    def __init__(self, client):
        self.client, self.calls = client, 0
        self.observed = ag.tensor([fly(angle, TRUE_GRAVITY, TRUE_DRAG) for angle in ANGLES])
        # Logarithms keep both positive.
        self.log_constants = ag.tensor([math.log(5.0), math.log(0.1)], requires_grad=True)

    async def post(self, path, json):
        self.calls += 1
        return await self.client.post(path, json=json)

    async def evaluate(self):
        """The loss, with its gradient in `.grad`."""
        self.log_constants.grad = None
        constants = self.log_constants.exp()
        positions = await asyncio.gather(*(Simulate.apply_async(constants, angle, self) for angle in ANGLES))
        loss = ((ag.stack(positions) - self.observed) ** 2).mean()
        with Profiler() as self.profiler:
            await loss.backward_async()
        self.loss = loss.item()
        return loss

    async def with_lbfgs(self):
        """One step is the whole search. Other tasks see the first guess until it ends, and a cancel leaves that."""
        optimizer = ag.optim.LBFGS([self.log_constants], tolerance_grad=1e-2, line_search_fn="strong_wolfe")
        await optimizer.step_async(self.evaluate)

    async def with_sgd(self, target, most_steps=100):
        optimizer = ag.optim.SGD([self.log_constants], lr=0.01, momentum=0.3)
        for _ in tqdm(range(most_steps), desc="SGD", unit="step", leave=False):
            if await self.evaluate() <= target:
                return
            await optimizer.step_async()


async def report(name, fit, fitting):
    start = time.perf_counter()
    await fitting
    seconds, (gravity, drag) = time.perf_counter() - start, fit.log_constants.exp().tolist()
    print(f"{name}: gravity {gravity:.3f}, drag {drag:.4f}, loss {fit.loss:.0e}; {fit.calls} calls in {seconds:.1f} s")


async def main(trace_path):
    print(f"The true gravity is {TRUE_GRAVITY}, and the true drag {TRUE_DRAG}.")
    async with loopback.serving(simulator()) as url, httpx.AsyncClient(base_url=url, trust_env=False) as client:
        lbfgs, sgd = Fit(client), Fit(client)
        await report("L-BFGS", lbfgs, lbfgs.with_lbfgs())
        await report("SGD", sgd, sgd.with_sgd(target=lbfgs.loss))
    print(f"L-BFGS saved {sgd.calls - lbfgs.calls} of {sgd.calls} remote calls.")
    timeline = lbfgs.profiler.timeline()
    calls = sum(each.end - each.start for each in timeline if each.awaited)
    whole = sum(each.end - each.start for each in timeline if each.track == "passes")
    print(f"\nIts last backward pass took {whole * 1e3:.0f} ms; the calls in it add up to {calls * 1e3:.0f} ms.")
    print(lbfgs.profiler.table(row_limit=4))
    if trace_path:
        lbfgs.profiler.export_chrome_trace(trace_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", metavar="FILE", help="where to write the trace, as JSON")
    loopback.run(main(parser.parse_args().trace))
