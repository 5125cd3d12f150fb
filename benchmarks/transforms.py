"""Function transforms beside `torch.func`, each side in a process of its own, after checking that they agree.

    python transforms.py

per_example   256 per-example gradients of mlp_small's model
jacobian      the Jacobian of a 64-128-128-64 MLP at one input, by reverse mode
waiting       a 16-row Jacobian through a Function whose backward waits 50 ms, over 50 ms; PyTorch's blocks
"""

import asyncio
import importlib
import itertools
import pickle
import statistics
import subprocess
import sys
import time

import numpy as np
import speed
import workloads
from child_process import environment_for_child


def mlp(lib, data, widths):
    weights = [(data.parameter(b, a).detach(), data.parameter(b).detach()) for a, b in itertools.pairwise(widths)]

    def forward(weights, h):
        for layer in weights[:-1]:
            h = lib.relu(lib.nn.functional.linear(h, *layer))
        return lib.nn.functional.linear(h, *weights[-1])

    return weights, forward


def per_example(lib):
    data = workloads.Data(lib)
    (weights, forward), xs, labels = mlp(lib, data, [64, 128, 128, 10]), data.input(256, 64), data.labels(10, 256)

    def loss(weights, x, label):
        return lib.nn.functional.cross_entropy(forward(weights, x[None]), label[None])

    gradients = lib.func.vmap(lib.func.grad(loss), (None, 0, 0))
    return lambda: gradients(weights, xs, labels)[0][0]


def jacobian(lib):
    data = workloads.Data(lib)
    (weights, forward), x = mlp(lib, data, [64, 128, 128, 64]), data.input(64)
    by_input = lib.func.jacrev(forward, 1)
    return lambda: by_input(weights, x)


def waiting(lib):
    async def wait(ctx, grad):
        await asyncio.sleep(0.05)
        return grad * 2

    class Remote(lib.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(wait if lib.__name__ == "aiograd" else lambda ctx, grad: time.sleep(0.05) or grad * 2)

    if lib.__name__ == "torch":
        return lambda: lib.autograd.functional.jacobian(Remote.apply, lib.ones(16))
    loop = asyncio.new_event_loop()
    return lambda: loop.run_until_complete(lib.autograd.functional.jacobian_async(Remote.apply, lib.ones(16)))


def measure(library, name):
    compute = globals()[name](importlib.import_module(library))
    before, times, end = speed.peak_mb(), [], time.perf_counter() + 1.5
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        compute()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), speed.peak_mb() - before, compute().numpy()


def in_process(library, name):
    command = [sys.executable, __file__, "--child", library, name]
    return pickle.loads(subprocess.check_output(command, env=environment_for_child()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.stdout.buffer.write(pickle.dumps(measure(*sys.argv[2:])))
        sys.exit()
    for name in sys.argv[1:] or ["per_example", "jacobian", "waiting"]:
        rounds = [[in_process(library, name) for library in ("aiograd", "torch")] for _ in range(3)]
        ours, theirs = (min(side, key=lambda result: result[0]) for side in zip(*rounds))
        np.testing.assert_allclose(ours[2], theirs[2], atol=1e-4)
        cells = [f"{side} {r[0] * 1e3:8.3f} ms +{r[1]:3.0f} MB" for side, r in (("aiograd", ours), ("torch", theirs))]
        waits = f"   waits {ours[0] / 0.05:.2f}" * (name == "waiting")
        print(f"{name:12} {'   '.join(cells)}   time ratio {ours[0] / theirs[0]:.2f}{waits}", flush=True)
