"""Small graphs and gates that the engine tests share."""

import asyncio
import contextvars
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

import aiograd as ag

PATIENCE = 20  # seconds; reached only when a promise is broken

HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
needs_prompt_frees = pytest.mark.skipif(
    not HAS_GIL, reason="without the GIL, an object that another thread drops is freed later"
)


def unrelated_thread(target, *args):
    """With a context of its own, which free-threaded Python does not give a thread by default."""
    return threading.Thread(target=contextvars.Context().run, args=[target, *args])


def leaf(*values, **options):
    return ag.tensor(np.array(values, dtype=np.float64), requires_grad=True, **options)


def grad_of(tensor):
    return None if tensor.grad is None else tensor.grad.detach().numpy().copy()


def calling(action, x):
    """Identity on x; its plain `def backward` calls action()."""

    class Calling(ag.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1.0

        @staticmethod
        def backward(ctx, grad):
            action()
            return grad

    return Calling.apply(x)


def awaiting(action, x):
    """Identity on x; its `async def backward` awaits action()."""

    class Awaiting(ag.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1.0

        @staticmethod
        async def backward(ctx, grad):
            await action()
            return grad

    return Awaiting.apply(x)


def chain(x, length):
    for _ in range(length):
        x = x * 1.0
    return x


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.001)


class Gate:
    """An awaited step that stays open until released, and notes whether it was unwound."""

    def __init__(self):
        self.reached, self.release, self.left = asyncio.Event(), asyncio.Event(), False

    async def __call__(self):
        self.reached.set()
        try:
            await self.release.wait()
        finally:
            self.left = True

    async def wait_reached(self):
        await asyncio.wait_for(self.reached.wait(), PATIENCE)


class Blocker:
    """A `def` step that holds its thread until released."""

    def __init__(self):
        self.entered, self.release, self.left = threading.Event(), threading.Event(), False

    def __call__(self):
        self.entered.set()
        assert self.release.wait(PATIENCE)
        self.left = True

    async def wait_entered(self):
        await until(self.entered.is_set)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def run_program(source):
    """Run a program in a process of its own, and return what it printed."""
    command = [sys.executable, "-W", "error", "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
