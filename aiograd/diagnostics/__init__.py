"""Seeing what the engine does: statistics, instruments, a profiler and pictures of graphs.

OpenTelemetry spans and metrics are in `aiograd.diagnostics.otel`, which needs the extra `otel`.
"""

from aiograd._backward import Progress
from aiograd._scheduler import DeviceStatistics, Instrument, NodeRun, PassInfo, Statistics, WorkRun
from aiograd.diagnostics._graph_text import to_dot, to_mermaid
from aiograd.diagnostics._profiler import OpTotals, Profiler
from aiograd.diagnostics._timeline import Interval

__all__ = [
    "DeviceStatistics",
    "Instrument",
    "Interval",
    "NodeRun",
    "OpTotals",
    "PassInfo",
    "Profiler",
    "Progress",
    "Statistics",
    "WorkRun",
    "to_dot",
    "to_mermaid",
]
