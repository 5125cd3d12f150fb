"""An instrument that keeps totals by op and the most recent intervals."""

from __future__ import annotations

import json
import os
from collections import deque
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, Self

from aiograd._atomic import LOCK
from aiograd._scheduler import Engine, Instrument, NodeRun, PassInfo, WorkRun, current_engine
from aiograd.diagnostics._arguments import check_limit
from aiograd.diagnostics._timeline import OTHER_TRACK, PASSES_TRACK, Interval, chrome_events, in_rows


class OpTotals(NamedTuple):
    """All runs of one kind of node on one device. Runs that overlap each count in full."""

    name: str
    device: str
    calls: int
    total_seconds: float
    max_seconds: float


class Profiler(Instrument):
    """Records the passes, `offload` calls and steps that any task or thread starts on an engine in a `with` block.

    Args:
        engine: by default, the one that is current when the block is entered.
        max_intervals: how many of the most recent intervals the timeline keeps. The totals count every node.
    """

    def __init__(self, engine: Engine | None = None, *, max_intervals: int = 100_000) -> None:
        if engine is not None and not isinstance(engine, Engine):
            raise TypeError(f"Profiler: engine must be an aiograd.Engine or None, got {engine!r}")
        check_limit("Profiler", "max_intervals", max_intervals)
        self._engine = engine
        self._origin: float | None = None
        self._recording = False
        self._pass_starts: dict[int, float] = {}
        self._totals: dict[tuple[str, str], OpTotals] = {}
        self._intervals: deque[Interval] = deque(maxlen=max_intervals)
        self._recorded = 0

    def __enter__(self) -> Self:
        if self._origin is not None:
            raise RuntimeError("Profiler: this one has already been entered; make a new Profiler for each block")
        self._origin, self._recording = perf_counter(), True
        self._engine = self._engine or current_engine()
        self._engine.add_instrument(self)
        return self

    def __exit__(self, *details: object) -> None:
        assert self._engine is not None
        self._engine.remove_instrument(self)
        with LOCK:
            self._recording = False  # passes in flight go on reporting

    def pass_started(self, info: PassInfo) -> None:
        with LOCK:
            self._pass_starts[info.id] = perf_counter()

    def node_finished(self, info: PassInfo, node: NodeRun) -> None:
        device, seconds = str(node.device), node.end - node.start
        with LOCK:
            if self._recording:
                key = node.name, device
                calls, total, longest = self._totals[key][2:] if key in self._totals else (0, 0.0, 0.0)
                self._totals[key] = OpTotals(*key, calls + 1, total + seconds, max(longest, seconds))
                self._record(Interval(node.name, device, node.start, node.end, info.id, node.awaited, node.completed))

    def pass_finished(self, info: PassInfo, outcome: str, error: BaseException | None) -> None:
        with LOCK:
            start, finished = self._pass_starts.pop(info.id), outcome == "finished"
            if self._recording:
                name = info.op if finished else f"{info.op} ({outcome})"
                self._record(Interval(name, PASSES_TRACK, start, perf_counter(), info.id, False, finished))

    def work_finished(self, work: WorkRun) -> None:
        with LOCK:
            if self._recording:
                self._record(Interval(work.name, OTHER_TRACK, work.start, work.end, 0, False, work.completed))

    def _record(self, interval: Interval) -> None:
        self._intervals.append(interval)
        self._recorded += 1

    @property
    def dropped(self) -> int:
        """How many of the oldest intervals have left the timeline because of `max_intervals`."""
        with LOCK:
            return self._recorded - len(self._intervals)

    def totals(self) -> list[OpTotals]:
        """An entry for each kind of node and device, the costliest first."""
        with LOCK:
            totals = list(self._totals.values())
        return sorted(totals, key=lambda each: -each.total_seconds)

    def table(self, row_limit: int = 20) -> str:
        """The first `row_limit` of `totals()`, as text."""
        check_limit("Profiler.table", "row_limit", row_limit)
        totals = self.totals()
        rows = [("op", "device", "calls", "total ms", "mean ms", "max ms")]
        for name, device, calls, total, longest in totals[:row_limit]:
            total_ms, mean_ms, max_ms = (f"{seconds * 1e3:.3f}" for seconds in (total, total / calls, longest))
            rows.append((name if name.isprintable() else repr(name), device, str(calls), total_ms, mean_ms, max_ms))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>", widths)) for row in rows]
        if len(totals) > row_limit:
            lines.append(f"and {len(totals) - row_limit} more")
        return "\n".join(lines)

    def timeline(self) -> list[Interval]:
        """The kept intervals in order of start, with those that overlap on a track in different rows."""
        with LOCK:
            intervals = list(self._intervals)
        origin = self._origin or 0.0
        return in_rows(each._replace(start=each.start - origin, end=each.end - origin) for each in intervals)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline as JSON for Perfetto or chrome://tracing, with a track for each device."""
        trace = {"traceEvents": chrome_events(self.timeline()), "otherData": {"dropped_intervals": self.dropped}}
        with Path(path).open("w", encoding="utf-8") as file:
            json.dump(trace, file)
