"""Recorded intervals, laid out in rows and written in Chrome's trace event format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

PASSES_TRACK = "passes"
OTHER_TRACK = "offloads and steps"
_CATEGORIES = {PASSES_TRACK: "pass", OTHER_TRACK: "work"}


class Interval(NamedTuple):
    """A node's run, a whole pass, an `offload` call or a step. Times are seconds since the profiler started."""

    name: str
    track: str  # a device's name, "passes", or "offloads and steps"
    start: float
    end: float
    pass_id: int  # 0 for what is no part of a pass
    awaited: bool  # it waited for async user code
    completed: bool
    row: int = 0  # within the track; intervals in one row never overlap


def in_rows(intervals: Iterable[Interval]) -> list[Interval]:
    """In order of start, each in the first row of its track that is free."""
    busy: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    free: defaultdict[str, list[int]] = defaultdict(list)
    placed = []
    for interval in sorted(intervals, key=lambda each: (each.start, each.end)):
        busy_rows, free_rows = busy[interval.track], free[interval.track]
        while busy_rows and busy_rows[0][0] <= interval.start:
            heappush(free_rows, heappop(busy_rows)[1])
        row = heappop(free_rows) if free_rows else len(busy_rows)
        heappush(busy_rows, (interval.end, row))
        placed.append(interval._replace(row=row))
    return placed


def chrome_events(intervals: Sequence[Interval]) -> list[dict[str, Any]]:
    """Each track is a process and each row a thread, because viewers let one thread's slices nest but not overlap."""
    tracks = sorted(
        {each.track for each in intervals}, key=lambda track: (track != PASSES_TRACK, track != OTHER_TRACK, track)
    )
    pids = {track: pid for pid, track in enumerate(tracks, start=1)}
    rows = sorted({(pids[each.track], each.row) for each in intervals})
    tids = {row: tid for tid, row in enumerate(rows, start=len(pids) + 1)}  # Perfetto wants these unique in the trace
    events: list[dict[str, Any]] = []
    for track, pid in pids.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": track}})
        events.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}})
    for (pid, row), tid in tids.items():
        events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": f"row {row:03}"}})
    for each in intervals:
        pid = pids[each.track]
        events.append(
            {
                "ph": "X",
                "name": each.name,
                "cat": _CATEGORIES.get(each.track, "async node" if each.awaited else "node"),
                "pid": pid,
                "tid": tids[pid, each.row],
                "ts": round(each.start * 1e6, 3),
                "dur": round((each.end - each.start) * 1e6, 3),
                "args": {"pass": each.pass_id, "completed": each.completed},
            }
        )
    return events
