"""Layers beside PyTorch's, forward plus backward in float32, each side in a process of its own, in turns.

    python layers.py [NAME ...]

A name selects the cases that start with it. The two sides must agree before a time is shown.
"""

import importlib
import pickle
import statistics
import subprocess
import sys
import time

import numpy as np
from child_process import environment_for_child

# By name: the function, the shapes of its tensors, and its keywords.
CASES = {
    "conv_transpose2d_k4s2": (
        "conv_transpose2d",
        [(16, 32, 32, 32), (32, 32, 4, 4), (32,)],
        {"stride": 2, "padding": 1},
    ),
    "conv_transpose2d_k2s2": ("conv_transpose2d", [(32, 64, 32, 32), (64, 32, 2, 2), (32,)], {"stride": 2}),
    "conv_transpose2d_k3s2": ("conv_transpose2d", [(16, 32, 32, 32), (32, 16, 3, 3), (16,)], {"stride": 2}),
    "conv_transpose2d_k3s1": ("conv_transpose2d", [(8, 16, 32, 32), (16, 16, 3, 3), (16,)], {"padding": 1}),
    "conv_transpose2d_full": ("conv_transpose2d", [(8, 16, 32, 32), (16, 32, 3, 3), (32,)], {}),
    "conv3d_16": ("conv3d", [(8, 16, 16, 16, 16), (16, 16, 3, 3, 3), (16,)], {"padding": 1}),
    "conv3d_32": ("conv3d", [(8, 32, 16, 16, 16), (32, 32, 3, 3, 3), (32,)], {"padding": 1}),
    "conv3d_valid": ("conv3d", [(8, 16, 16, 16, 16), (32, 16, 3, 3, 3), (32,)], {}),
    "conv3d_stride2": ("conv3d", [(8, 16, 16, 16, 16), (32, 16, 3, 3, 3), (32,)], {"stride": 2, "padding": 1}),
    "interpolate_nearest": ("interpolate", [(16, 32, 32, 32)], {"scale_factor": 2}),
    "interpolate_bilinear": ("interpolate", [(16, 32, 32, 32)], {"scale_factor": 2, "mode": "bilinear"}),
    "interpolate_trilinear": ("interpolate", [(8, 16, 16, 16, 16)], {"scale_factor": 2, "mode": "trilinear"}),
}


def step_of(lib, name):
    """A function that runs the case, and gives the gradient of its input."""
    function, shapes, options = CASES[name]
    layer, source = getattr(lib.nn.functional, function), np.random.default_rng(0)
    leaves = [lib.tensor(source.standard_normal(shape, np.float32), requires_grad=True) for shape in shapes]
    upstream = lib.tensor(source.standard_normal(tuple(layer(*leaves, **options).shape), np.float32))
    return lambda: lib.autograd.grad(layer(*leaves, **options), leaves, upstream)[0]


def measure(library, name):
    step, times, end = step_of(importlib.import_module(library), name), [], time.perf_counter() + 1
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), step().numpy()


def in_process(library, name):
    command = [sys.executable, __file__, "--child", library, name]
    return pickle.loads(subprocess.check_output(command, env=environment_for_child()))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.stdout.buffer.write(pickle.dumps(measure(*sys.argv[2:])))
        sys.exit()
    for name in (name for name in CASES if name.startswith(tuple(sys.argv[1:]) or "")):
        rounds = [[in_process(library, name) for library in ("aiograd", "torch")] for _ in range(3)]
        ours, theirs = (min(side, key=lambda result: result[0]) for side in zip(*rounds))
        np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5 * np.abs(theirs[1]).max())
        cells = [f"{side} {result[0] * 1e3:8.3f} ms" for side, result in (("aiograd", ours), ("torch", theirs))]
        print(f"{name:22} {'   '.join(cells)}   time ratio {ours[0] / theirs[0]:.2f}", flush=True)
