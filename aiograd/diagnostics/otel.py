"""OpenTelemetry spans for passes and their notable nodes."""

from __future__ import annotations

import time
from dataclasses import dataclass

from aiograd._atomic import LOCK
from aiograd._scheduler import Instrument, NodeRun, PassInfo
from aiograd.diagnostics._arguments import check_limit

try:
    from opentelemetry import trace
except ImportError as missing:
    raise ModuleNotFoundError(
        "aiograd.diagnostics.otel needs OpenTelemetry; in aiograd's source directory, run: pip install '.[otel]'",
        name="opentelemetry",
    ) from missing

__all__ = ["Tracing"]


@dataclass(slots=True)
class _OpenPass:
    """What is kept from a pass's start until its span ends."""

    span: trace.Span
    callers_span: trace.Span
    epoch_offset_ns: int
    nodes: int = 0
    notable_nodes: int = 0

    def timestamp(self, perf_counter_seconds: float) -> int:
        return self.epoch_offset_ns + round(perf_counter_seconds * 1e9)


class Tracing(Instrument):
    """Gives each pass a span under the span that was current when it started. Add it with `Engine.add_instrument`.

    Args:
        tracer_provider: by default, the global one.
        min_node_seconds: a node gets a span of its own if it takes this long, awaits, or does not complete.
        max_node_spans: the most node spans for one pass.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        *,
        min_node_seconds: float = 1e-3,
        max_node_spans: int = 128,
    ) -> None:
        if not isinstance(min_node_seconds, int | float) or not min_node_seconds >= 0:
            raise ValueError(f"Tracing: min_node_seconds must be a number of at least 0, got {min_node_seconds!r}")
        check_limit("Tracing", "max_node_spans", max_node_spans)
        if tracer_provider is not None and not isinstance(tracer_provider, trace.TracerProvider):
            raise TypeError(f"Tracing: tracer_provider must be a TracerProvider or None, got {tracer_provider!r}")
        self._tracer = trace.get_tracer("aiograd", tracer_provider=tracer_provider)
        self._min_node_seconds = min_node_seconds
        self._max_node_spans = max_node_spans
        self._open: dict[int | None, _OpenPass] = {}

    def pass_started(self, info: PassInfo) -> None:
        parent = callers_span = trace.get_current_span()
        with LOCK:
            outer = self._open.get(info.parent_id)
        # A pass's user code still sees the request's span as current, unless it has opened one itself.
        if outer is not None and outer.callers_span is callers_span:
            parent = outer.span
        now = time.time_ns()
        offset = now - time.perf_counter_ns()
        attributes = {"aiograd.pass.id": info.id, "aiograd.pass.priority": info.priority}
        context = trace.set_span_in_context(parent)
        span = self._tracer.start_span(f"aiograd.{info.op}", context, attributes=attributes, start_time=now)
        if span.is_recording():
            with LOCK:
                self._open[info.id] = _OpenPass(span, callers_span, offset)

    def node_finished(self, info: PassInfo, node: NodeRun) -> None:
        is_notable = node.awaited or not node.completed or node.end - node.start >= self._min_node_seconds
        with LOCK:
            run = self._open.get(info.id)
            if run is None:
                return
            run.nodes += 1
            run.notable_nodes += is_notable
            if not is_notable or run.notable_nodes > self._max_node_spans:
                return
        span = self._tracer.start_span(
            node.name,
            trace.set_span_in_context(run.span),
            attributes={
                "aiograd.node.device": str(node.device),
                "aiograd.node.awaited": node.awaited,
                "aiograd.node.completed": node.completed,
            },
            start_time=run.timestamp(node.start),
        )
        span.end(run.timestamp(node.end))

    def pass_finished(self, info: PassInfo, outcome: str, error: BaseException | None) -> None:
        with LOCK:
            run = self._open.pop(info.id, None)
        if run is None:
            return
        run.span.set_attributes(
            {
                "aiograd.pass.outcome": outcome,
                "aiograd.pass.nodes": run.nodes,
                "aiograd.pass.dropped_node_spans": max(0, run.notable_nodes - self._max_node_spans),
            }
        )
        if outcome == "failed" and error is not None:
            run.span.record_exception(error)
            run.span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        run.span.end(run.timestamp(time.perf_counter()))
