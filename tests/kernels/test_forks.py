"""A fork and a call of BLAS never overlap. Each scenario runs in a process of its own, since the fault is a hang."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import aiograd

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")


def run(script):
    """Limits on BLAS's threads, which Dask sets, would hide the hang."""
    hides = ("_NUM_THREADS", "OPENBLAS_CORETYPE")
    environment = {name: value for name, value in os.environ.items() if not name.endswith(hides)}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=20)
    assert (done.returncode, done.stderr) == (0, "")


TRAINING = """
import asyncio, multiprocessing, threading, uvloop, aiograd as ag
from aiograd.nn import functional as F

w, images = ag.randn(600, 600, requires_grad=True), ag.randn(4, 32, 30, 30)
LOSSES = [
    lambda: w @ w,
    lambda: w.double().flatten() @ w.double().flatten(),
    lambda: w.half() @ w.half(),
    lambda: F.conv2d(images, w.flatten()[: 64 * 32 * 9].view(64, 32, 3, 3)),
    lambda: F.scaled_dot_product_attention(w, w, w),
    lambda: ag.linalg.inv(w[:300, :300]),
]

def fork():
    child = multiprocessing.get_context("fork").Process(target=lambda: w @ w)
    child.start()
    child.join()
    assert child.exitcode == 0

async def main():
    for loss in LOSSES:
        started = asyncio.Event()

        async def train():
            while True:
                result = await ag.offload(loss)
                started.set()
                await result.sum().backward_async()

        training = asyncio.create_task(train())
        await started.wait()
        for _ in range(2):
            await asyncio.sleep(0.002)
            fork()
            assert await (await asyncio.create_subprocess_exec("true")).wait() == 0
        training.cancel()
        await asyncio.wait([training])
    await ag.offload(fork)

uvloop.run(main())
"""


@needs_fork
def test_forks_and_subprocesses_during_training_do_not_hang():
    pytest.importorskip("uvloop")
    run(TRAINING)


ORDERS = """
import os, signal, threading, time
from aiograd._atomic import LOCK
from aiograd._kernels import forks
from aiograd._kernels.forks import between_forks

def until(condition):
    while not condition():
        time.sleep(0.001)

def start(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    return thread

def fork():
    if (child := os.fork()) == 0:
        seen = [*log]
        start(between_forks, int).join()
        if (grandchild := os.fork()) == 0:
            os._exit(0)
        os.waitpid(grandchild, 0)
        os._exit(seen != expected)
    assert os.waitpid(child, 0)[1] == 0, "the child saw another order"

def call_in_flight(meanwhile):
    "A call that ends only after a fork has begun to wait for it."
    began = threading.Event()

    def call():
        began.set()
        until(lambda: forks._forks)
        meanwhile()
        log.append("call")

    log.clear()
    thread = start(between_forks, call)
    began.wait()
    return thread

log, expected = [], ["call"]

# A fork waits for a call in flight, and a new call waits for the fork.
later, polling, sleep = [], threading.Event(), time.sleep

def another_call():
    time.sleep = lambda seconds: (polling.set(), sleep(seconds))
    later.append(start(between_forks, log.append, "later"))
    polling.wait()
    time.sleep = sleep

call_in_flight(another_call)
fork()
later[0].join()
assert log == ["call", "later"]

# As from a finalizer: a call in flight takes LOCK, and makes another call.
def finalizer():
    with LOCK:
        between_forks(int)
    between_forks(int)

call_in_flight(finalizer)
fork()

# A thread that holds LOCK starts a call after the fork has begun.
def under_lock():
    with LOCK:
        locked.set()
        until(lambda: forks._forks)
        between_forks(log.append, "call")

log.clear()
locked = threading.Event()
start(under_lock)
locked.wait()
fork()

# A fork under LOCK, and two forks at once.
call_in_flight(int)
with LOCK:
    fork()
second = []
call_in_flight(lambda: second.append(start(fork)))
fork()
second[0].join()

# Another hook of the same fork makes a call, and a call forks.
hooked = [int]
os.register_at_fork(after_in_parent=lambda: hooked and between_forks(hooked.pop()))
between_forks(fork)
assert not hooked

# Ctrl-C neither ends the wait nor gets lost.
def interrupt():
    while not handled.wait(0.05):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

def handler(*_):
    handled.set()
    raise KeyboardInterrupt

handled = threading.Event()
signal.signal(signal.SIGINT, handler)
call_in_flight(interrupt)
try:
    if (child := os.fork()) == 0:
        os._exit(log != expected)
    until(lambda: False)
except KeyboardInterrupt:
    assert os.wait()[1] == 0 and not forks._forks
"""


@needs_fork
def test_no_order_of_calls_forks_and_the_lock_goes_wrong():
    run(ORDERS)


def test_kernels_and_rules_reach_blas_only_through_the_guard():
    """On arrays, `@` and a direct call of `np.linalg` would pass it by. `norm` along an axis is a plain sum."""
    ops, found = Path(aiograd.__file__).parent / "_ops", []
    for path in [*ops.glob("linalg/*.py"), *ops.glob("nn/*.py"), ops / "products.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
            is_direct = re.fullmatch(r"np\.(matmul|dot|linalg\.(?!norm)\w+)", called)
            if is_direct or isinstance(getattr(node, "op", None), ast.MatMult):
                found.append(f"{path.name}:{node.lineno}")
    assert not found
