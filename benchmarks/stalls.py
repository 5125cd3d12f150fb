"""How long each op, at a large size, holds up the event loop and a cancel.

    python stalls.py                    every case; exit 1 if one is over a bound, or an op has no case
    python stalls.py cumsum 'linalg.*'  only the cases whose op or whole label matches one of these patterns
    python stalls.py --file nn          only those of stall_cases_nn.py

For the offloaded forward and the awaited backward of each case, in ms:

work     all of it
stall    the longest turn of the loop
cancel   the longest stretch in which a thread did not look for a cancel, which is the most that a cancel can take

Time that goes to other processes is left out, and a case that is over a bound gets a second try.

Each `stall_cases_*.py` beside this file has a list `CASES`, and a dict `EXEMPT` of the ops that need none, with why.

    op("cumsum", floats(8_000_000), 0)
    op("sort", floats(8_000_000)).uncut("one sort")
    job("save", lambda: ag.save_async(state, path))
"""

import argparse
import asyncio
import functools
import gc
import importlib
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

import aiograd as ag
from aiograd._scheduler import Work

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
table = importlib.import_module("tests.ops.table")


@dataclass(frozen=True)
class Operand:
    """A tensor that is made only when its case runs. A float one requires grad, unless it is `constant`."""

    label: str
    make: Callable[[], np.ndarray]
    grad: bool = True

    def __repr__(self):
        return self.label


@functools.cache
def _noise():
    return np.random.default_rng(0).random(1_000_003, np.float32)


def _label(dtype, shape):
    return f"{np.dtype(dtype)}[{','.join(map(str, shape))}]"


def floats(*shape, dtype=np.float32, low=-1.0, high=1.0):
    return Operand(_label(dtype, shape), lambda: np.resize((low + (high - low) * _noise()).astype(dtype), shape))


def integers(low, high, *shape, dtype=np.int64):
    return Operand(_label(dtype, shape), lambda: np.random.default_rng(0).integers(low, high, shape, dtype))


def mask(*shape):
    return Operand(_label(bool, shape), lambda: np.resize(_noise() < 0.5, shape))


def constant(operand):
    return replace(operand, grad=False)


def _made(value):
    if isinstance(value, Operand):
        array = value.make()
        return ag.from_numpy(array).requires_grad_(value.grad and array.dtype.kind == "f")
    if isinstance(value, dict):
        return {key: _made(item) for key, item in value.items()}
    return type(value)(map(_made, value)) if isinstance(value, list | tuple) else value


def _differentiable(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _differentiable(item)]
    return [value] if isinstance(value, ag.Tensor) and value.requires_grad else []


@dataclass(frozen=True)
class Case:
    name: str
    label: str
    run: Callable  # awaited with `measure`, which it awaits for each of its phases
    why_uncut: str = ""
    may_stall: bool = False

    def uncut(self, why):
        """Known to be over a bound, and not to be cuttable."""
        return replace(self, why_uncut=why, may_stall=True)

    def uncancellable(self, why):
        """`uncut`, but the loop must stay alive."""
        return replace(self, why_uncut=why)


def op(name, /, *args, function=None, **kwargs):
    """A call of the op that has this name in the op table, or of `function` in its place."""

    async def run(measure):
        given, named = _made(args), _made(kwargs)
        result = await measure("forward", ag.offload(function or table.resolve(ag, name), *given, **named))
        outputs, leaves = _differentiable(result), _differentiable([given, *named.values()])
        if outputs and leaves:
            upstream = [_made(constant(floats(*output.shape, dtype=output.dtype))) for output in outputs]
            await measure("backward", ag.autograd.grad_async(outputs, leaves, upstream, allow_unused=True))

    shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return Case(name, f"{name}({', '.join(shown)})", run)


def job(name, start, each_turn=None):
    """Any work. `start()` prepares it, which is not timed, and gives the awaitable. The loop calls `each_turn()`."""
    return Case(name, name, lambda measure: measure("job", start(), each_turn))


class Looks:
    """Times each device thread's stretches between two looks at whether its work is to go on."""

    def __init__(self):
        self.last = {thread: _cpu_time(thread) for thread in threading.enumerate()[1:]}
        self.longest = 0.0
        Work.stopped, Work.halted = self._flag("stopped"), self._flag("halted")

    def _flag(self, name):
        def look(work):
            if (thread := threading.current_thread()) is not threading.main_thread():
                now = time.thread_time()
                self.longest = max(self.longest, now - self.last.get(thread, 0))
                self.last[thread] = now
            return vars(work).get(name, False)

        return property(look, lambda work, value: vars(work).update({name: value}))

    def longest_stretch(self):
        unfinished = [_cpu_time(thread) - last for thread, last in self.last.items() if thread.is_alive()]
        return max([self.longest, *unfinished])


def _cpu_time(thread):
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def _loop_time():
    """The wall clock, less the time that this thread has spent waiting for a core."""
    return time.perf_counter() - int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


async def timed(awaitable, each_turn):
    """The result, and (work, stall, cancel) in ms."""
    looks = Looks()
    task, start, stall = asyncio.ensure_future(awaitable), time.process_time(), 0.0
    while not task.done():
        wall, cpu = _loop_time(), time.process_time()
        if each_turn is not None:
            each_turn()
        await asyncio.sleep(0.001)
        # The second is the smaller when whoever holds the GIL has to wait for a core.
        stall = max(stall, min(_loop_time() - wall, time.process_time() - cpu))
    return task.result(), 1e3 * np.array([time.process_time() - start, stall, looks.longest_stretch()])


async def is_within(case, bounds):
    figures = {}

    async def measure(phase, awaitable, each_turn=None):
        result, found = await timed(awaitable, each_turn)
        figures[phase] = np.minimum(found, figures.get(phase, math.inf))
        return result

    allowed = (math.inf if case.may_stall else bounds[0], math.inf if case.why_uncut else bounds[1])
    for _ in range(2):
        await case.run(measure)
        gc.collect(0)
        worst = np.max([found[1:] for found in figures.values()], 0)
        if passes := all(worst <= allowed):
            break
    verdict = "ok" if all(worst <= bounds) else "uncut" if passes else "OVER"
    columns = ["{:5.0f} {:5.0f} {:6.0f}".format(*found) for found in figures.values()]
    print(f"{verdict:5} {' | '.join(columns):39}  {case.label}  {case.why_uncut}".rstrip(), flush=True)
    return passes


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--file", default="*")
    parser.add_argument("--stall", type=float, default=15, help="the bound in ms")
    parser.add_argument("--cancel", type=float, default=30, help="the bound in ms")
    options = parser.parse_args()
    files = [importlib.import_module(path.stem) for path in sorted(HERE.glob(f"stall_cases_{options.file}.py"))]
    cases, missing = [case for file in files for case in file.CASES], set()
    if options.patterns:
        names = lambda case: (case.name, case.name.rpartition(".")[2], case.label)  # noqa: E731
        cases = [case for case in cases if any(fnmatchcase(n, p) for n in names(case) for p in options.patterns)]
    elif options.file == "*":
        covered = {case.name for case in cases}.union(*(file.EXEMPT for file in files))
        missing = {row.name for row in table.all_rows().values()} - covered
    if not cases:
        parser.error("no case matches")
    gc.disable()  # its pauses are not an op's
    await timed(ag.offload(int), None)  # starts a thread
    print("       work stall cancel |  work stall cancel")
    over = [case.label for case in cases if not await is_within(case, (options.stall, options.cancel))]
    print(f"{len(over)} of {len(cases)} cases are over a bound")
    if missing:
        print("These ops have no case, and are not exempt:", ", ".join(sorted(missing)))
    return bool(over or missing)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
