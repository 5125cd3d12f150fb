"""Where the time of a captured step goes: each native kernel and Python call, timed in its place on one thread.

    python instructions.py transformer

Equal instructions are added up. A product's rate is in multiply-adds a nanosecond, beside that of NumPy's BLAS on one
thread for the same shapes, which is the floor for hand-written code.
"""

import ast
import re
import statistics
import sys
import time
from collections import defaultdict

import numpy as np
import uvloop
import workloads

import aiograd
from aiograd._capture.native import executable, table

seconds = defaultdict(float)
counts = defaultdict(int)


def timed(label, run, *args):
    start = time.perf_counter()
    run(*args)
    seconds[label] += time.perf_counter() - start


class TimedRun:
    is_shared = False

    def __init__(self, ranges):
        self.runs = [(each[0].label, table.Run([each])) for each in ranges]
        self.cost = sum(run.cost for _, run in self.runs)
        for launch, start, _ in ranges:
            counts[launch.label] += not start

    def __call__(self, slots):
        for label, run in self.runs:
            timed(label, run, slots)


def blas_seconds(label):
    a, b = (np.ones(ast.literal_eval(shape), "f") for shape in re.findall(r"\[.*?\]", label))
    out, times = a @ b, []
    for _ in range(9):
        start = time.perf_counter()
        np.matmul(a, b, out)
        times.append(time.perf_counter() - start)
    return min(times), a.size * b.shape[-1]


async def main(name):
    executable.Run, call = TimedRun, executable._call
    executable._call = lambda statement, *args: timed(f"call {statement.name}", call, statement, *args)
    forward, parameters = workloads.ALL[name](aiograd)
    fast, rounds, end = aiograd.capture(forward), [], time.perf_counter() + 3
    await fast.warm_up()
    with aiograd.Engine(threads_per_device=1).use(), aiograd.blas_threads(1):
        while len(rounds) < 9 or time.perf_counter() < end:
            seconds.clear()
            for parameter in parameters:
                parameter.grad = None
            start = time.perf_counter()
            await fast().backward_async()
            rounds.append({**seconds, "all else": time.perf_counter() - start - sum(seconds.values())})
        medians = {label: statistics.median(each[label] for each in rounds) for label in rounds[0]}
        print(f"{sum(medians.values()) * 1e3:9.3f} ms in all")
        for label in sorted(medians, key=medians.get, reverse=True)[:30]:
            rates = ""
            if label.startswith("product"):
                floor, work = blas_seconds(label)
                rates = f"   rate {work * counts[label] / medians[label] / 1e9:.1f}, BLAS {work / floor / 1e9:.1f}"
            print(f"{medians[label] * 1e3:9.3f} ms {counts[label] or '':4} {label[:70]}{rates}")


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
