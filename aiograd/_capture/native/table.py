"""Runs of kernels: each is one call through ctypes, and short enough for a cancel to wait for it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from aiograd._capture.native.driver import BOARD_WORDS, DISMISSED, Driver
from aiograd._capture.native.jit import Launch, Place, address_of, ensure_compiled
from aiograd._capture.native.memory_plan import ALIGNMENT
from aiograd._capture.program import Detour, Slots
from aiograd._scheduler import Engine
from aiograd._values.devices import CPU
from aiograd._values.dtypes import int64
from aiograd._values.interrupt import check_cancelled
from aiograd._values.memory import address
from aiograd._values.routines import HEAVY

# All in about nanoseconds of one thread.
COST_PER_RUN = 4_000_000
_WORTH_A_HELPER = 200_000  # of a run; waking a thread takes a third of that
_COST_PER_PIECE = 3_000
_MOST_PIECES = 16

_POINTER = ctypes.c_void_p
_LEAD_TYPES = (ctypes.c_int32, _POINTER, ctypes.c_int64, ctypes.py_object, _POINTER, _POINTER)


@cache
def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _yield_address() -> int | None:
    """Of the system's function that lets another thread have this core."""
    function = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, _POINTER).value


@cache
def _drivers() -> tuple[Callable[..., int], Callable[..., int], Callable[..., None]]:
    """The leader with the GIL and without, and the helper."""
    ensure_compiled([Driver(True), Driver(False)])
    lead, help = address_of(Driver(True)), address_of(Driver(False))
    helper = ctypes.CFUNCTYPE(None, _POINTER, _POINTER)(help)
    return ctypes.PYFUNCTYPE(*_LEAD_TYPES)(lead), ctypes.CFUNCTYPE(*_LEAD_TYPES)(lead), helper


def functions_in(launch: Launch) -> list[Any]:
    return [launch.kernel, *[word for word in launch.words if hasattr(word, "source")]]


def _packed(launch: Launch) -> list[int]:
    words: list[int] = []
    for word in launch.words:
        if type(word) is Place:
            slot, start = word.buffer.slot, word.buffer.offset
            words += (slot, 0, word.offset) if start is None else (slot, ALIGNMENT - 1, start + word.offset)
        else:
            words.append(word if isinstance(word, int) else address_of(word))
    return words


class _Team:
    """The helpers of one call. They wait between its runs, since waking a thread takes as long as a small product."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.board = (ctypes.c_int64 * BOARD_WORDS)()
        self._present: list[None] = []

    def fill(self) -> None:
        for _ in range(min(self.engine.threads_per_device, cores()) - 1 - len(self._present)):
            self._present.append(None)
            if not self.engine._help_out(CPU, self._help):
                self._present.pop()

    def _help(self) -> None:
        _drivers()[2](self.board, _yield_address())
        self._present.pop()


class Run:
    """Some launches, each for a range of its items. It raises `Detour` if one of them finds a check broken.

    The last slot has the engine, or the team that an earlier run has got from it.
    """

    keeps_helpers = False  # for the next run

    def __init__(self, ranges: Sequence[tuple[Launch, int, int]]) -> None:
        words, entries, self.cost, shared = [], [], 0.0, 0.0  # type: ignore[var-annotated]
        for launch, start, stop in ranges:
            check_cancelled()
            cost = launch.cost * (stop - start) / launch.items
            pieces = 1 if launch.is_ordered else max(1, min(stop - start, int(cost // _COST_PER_PIECE), _MOST_PIECES))
            entries.append([address_of(launch.kernel), 8 * len(words), start, stop, pieces])
            words += _packed(launch)
            self.cost += cost
            shared += cost * (pieces > 1)
        self._words, self._entries = np.array(words, int64), np.array(entries, int64)
        self._entries[:, 1] += address(self._words)
        self.is_shared = shared > _WORTH_A_HELPER
        with_gil, without_gil, _ = _drivers()
        # Whoever lets go of the GIL may wait 5 ms to get it back.
        lead = without_gil if self.cost > HEAVY else with_gil
        self._lead = partial(lead, _POINTER(address(self._entries)), ctypes.c_int64(len(entries)))

    def __call__(self, slots: Slots) -> None:
        if self._with_helpers(slots) if self.is_shared else self._lead(slots, None, None):
            raise Detour

    def _with_helpers(self, slots: Slots) -> int:
        if type(team := slots[-1]) is not _Team:
            team = slots[-1] = _Team(team)
        team.fill()
        failed = self._lead(slots, team.board, _yield_address())
        if failed or not self.keeps_helpers:
            team.board[DISMISSED], slots[-1] = 1, team.engine
        return failed
