"""Each workload's time over PyTorch's: eager, captured, by hand in NumPy, and in HIPS autograd.

    python floor.py [--rounds N] [NAME ...]

It times as speed.py does: a process each, in turn, the best round's median, after checking the gradients.
"""

import argparse
import importlib
import pickle
import statistics
import subprocess
import sys
import time

import numpy as np
import speed
import workloads

PEERS = ("by_hand", "with_hips")


def measure(peer, name):
    make = getattr(importlib.import_module(peer), name, None)
    if make is None:
        return None
    gradients, times, end = make(), [], time.perf_counter() + 1.0
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        gradients()
        times.append(time.perf_counter() - start)
    for tensor in workloads.Data.made:  # as speed.py does before it compares
        tensor[...] = speed.other_values(tensor)
    return statistics.median(times[2:]), list(gradients())


def in_process(side, name):
    if side not in PEERS:
        return speed.in_process(side, name, argparse.Namespace(scale=1, adam=False, device="cpu", patience=240))
    command = [sys.executable, __file__, name, "--child", side]
    return pickle.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(name, rounds):
    sides = ("torch", "eager", "captured", *PEERS)
    runs = dict(zip(sides, zip(*([in_process(side, name) for side in sides] for _ in range(rounds)))))
    best = {side: min(run[0] for run in results) for side, results in runs.items() if results[0] is not None}
    for side in best:
        for ours, theirs in zip(runs[side][0][-1], runs["torch"][0][-1], strict=True):
            if not np.linalg.norm(ours - theirs) < 2e-3 * np.linalg.norm(theirs):
                sys.exit(f"{name}: the gradients of {side} differ from PyTorch's")
    ratios = "   ".join(f"{side} {best[side] / best['torch']:.2f}" for side in sides[1:] if side in best)
    print(f"{name:12} torch {best['torch'] * 1e3:7.2f} ms   {ratios}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="NAME", default=list(workloads.ALL))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.workloads:
        if options.child:
            sys.stdout.buffer.write(pickle.dumps(measure(options.child, name)))
        else:
            compare(name, options.rounds)
