"""Fit gravity and air drag through a simulator that sits behind HTTP.

Each step makes 16 calls in its forward pass and 16 in its backward pass, and each set overlaps, so a step costs about
two round trips. `--trace FILE` saves the last backward pass for Perfetto.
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


async def fit(client, steps):
    """The fitted gravity and drag, and a profile of the last backward pass."""
    observed = ag.tensor([fly(angle, TRUE_GRAVITY, TRUE_DRAG) for angle in ANGLES])
    log_constants = ag.tensor([math.log(5.0), math.log(0.1)], requires_grad=True)  # logarithms keep both positive
    optimizer = ag.optim.SGD([log_constants], lr=0.01, momentum=0.3)
    with tqdm(range(steps), desc="fitting", unit="step") as bar:
        for _ in bar:
            constants = log_constants.exp()
            positions = await asyncio.gather(*(Simulate.apply_async(constants, angle, client) for angle in ANGLES))
            loss = ((ag.stack(positions) - observed) ** 2).mean()
            with Profiler() as profiler:
                await loss.backward_async()
            await optimizer.step_async()
            bar.set_postfix(loss=loss.item())
    return log_constants.exp().tolist(), profiler


async def main(trace_path, steps=15):
    async with loopback.serving(simulator()) as url, httpx.AsyncClient(base_url=url, trust_env=False) as client:
        start = time.perf_counter()
        (gravity, drag), profiler = await fit(client, steps)
        seconds = time.perf_counter() - start
    print(f"gravity {gravity:.3f} (true {TRUE_GRAVITY}), drag {drag:.4f} (true {TRUE_DRAG})")
    print(f"{2 * len(ANGLES) * steps} calls in {seconds:.1f} s")
    calls = sum(each.end - each.start for each in profiler.timeline() if each.awaited)
    whole = sum(each.end - each.start for each in profiler.timeline() if each.track == "passes")
    print(f"\nThe last backward pass took {whole * 1e3:.0f} ms; its calls add up to {calls * 1e3:.0f} ms.")
    print(profiler.table(row_limit=4))
    if trace_path:
        profiler.export_chrome_trace(trace_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", metavar="FILE", help="where to write the trace, as JSON")
    loopback.run(main(parser.parse_args().trace))
