"""OpenTelemetry spans for passes and their notable nodes, and metrics of engines and Learners."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiograd._atomic import LOCK
from aiograd._scheduler import Engine, Instrument, NodeRun, PassInfo, Statistics
from aiograd.diagnostics._arguments import check_limit
from aiograd.serving import Learner

try:
    from opentelemetry import metrics, trace
except ImportError as missing:
    raise ModuleNotFoundError(
        "aiograd.diagnostics.otel needs OpenTelemetry; in aiograd's source directory, run: pip install '.[otel]'",
        name="opentelemetry",
    ) from missing

__all__ = ["Metrics", "Tracing"]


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
            opened = self._open.get(info.id)
            if opened is None:
                return
            opened.nodes += 1
            opened.notable_nodes += is_notable
            if not is_notable or opened.notable_nodes > self._max_node_spans:
                return
        span = self._tracer.start_span(
            node.name,
            trace.set_span_in_context(opened.span),
            attributes={
                "aiograd.node.device": str(node.device),
                "aiograd.node.awaited": node.awaited,
                "aiograd.node.completed": node.completed,
            },
            start_time=opened.timestamp(node.start),
        )
        span.end(opened.timestamp(node.end))

    def pass_finished(self, info: PassInfo, outcome: str, error: BaseException | None) -> None:
        with LOCK:
            opened = self._open.pop(info.id, None)
        if opened is None:
            return
        opened.span.set_attributes(
            {
                "aiograd.pass.outcome": outcome,
                "aiograd.pass.nodes": opened.nodes,
                "aiograd.pass.dropped_node_spans": max(0, opened.notable_nodes - self._max_node_spans),
            }
        )
        if outcome == "failed" and error is not None:
            opened.span.record_exception(error)
            opened.span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        opened.span.end(opened.timestamp(time.perf_counter()))


def _devices(figure: str) -> Callable[[Statistics], Iterable[tuple[Any, dict[str, str]]]]:
    return lambda load: [(getattr(each, figure), {"aiograd.device": name}) for name, each in load.devices.items()]


def _by(attribute: str, *figures: str) -> Callable[[Any], Iterable[tuple[Any, dict[str, str]]]]:
    return lambda counts: [(getattr(counts, figure), {attribute: figure} if attribute else {}) for figure in figures]


# Name, kind, unit, description, and the values with their attributes.
_OF_ENGINES = [
    ("passes.active", "up_down_counter", "{pass}", "Passes in flight", _by("aiograd.state", "running", "waiting")),
    (
        "passes.ended",
        "counter",
        "{pass}",
        "Passes that have ended",
        _by("aiograd.outcome", "finished", "failed", "cancelled"),
    ),
    ("steps.active", "up_down_counter", "{step}", "Transactions and awaited steps in flight", _by("", "steps")),
    ("device.queue", "up_down_counter", "{task}", "Backward tasks queued", _devices("queue_depth")),
    ("device.busy", "counter", "s", "Time that the device has worked", _devices("busy_seconds")),
]
_OF_LEARNERS = [
    ("steps", "counter", "{step}", "Steps applied", _by("", "steps")),
    ("examples", "counter", "{example}", "Examples learned", _by("", "examples")),
    ("rejected", "counter", "{example}", "Bad examples", _by("", "rejected")),
    ("waiting", "up_down_counter", "{example}", "Examples that wait for a step", _by("", "waiting")),
    ("loss", "gauge", "1", "The recent mean loss", _by("", "loss")),
]


class Metrics:
    """Reports the `statistics()` of engines and Learners whenever metrics are collected, so they cost nothing between.

    Make one for each provider.

    Args:
        meter_provider: by default, the global one.
    """

    def __init__(self, meter_provider: metrics.MeterProvider | None = None) -> None:
        if meter_provider is not None and not isinstance(meter_provider, metrics.MeterProvider):
            raise TypeError(f"Metrics: meter_provider must be a MeterProvider or None, got {meter_provider!r}")
        meter = metrics.get_meter("aiograd", meter_provider=meter_provider)
        self._watched: dict[str, weakref.WeakValueDictionary[str, Any]] = {}
        for subject, table in ("engine", _OF_ENGINES), ("learner", _OF_LEARNERS):
            self._watched[subject] = weakref.WeakValueDictionary()
            for name, kind, unit, description, values in table:
                create = getattr(meter, f"create_observable_{kind}")
                create(f"aiograd.{subject}.{name}", [partial(self._observe, subject, values)], unit, description)

    def watch(self, subject: Engine | Learner, name: str = "default") -> None:
        """Report it, for as long as it exists, with `name` as the attribute `aiograd.engine` or `aiograd.learner`.

        It takes the place of an earlier one of its kind and name.
        """
        if not isinstance(subject, Engine | Learner):
            raise TypeError(f"Metrics.watch: expected an Engine or a Learner, got {subject!r}")
        if not isinstance(name, str):
            raise TypeError(f"Metrics.watch: name must be a string, got {name!r}")
        with LOCK:
            self._watched["engine" if isinstance(subject, Engine) else "learner"][name] = subject

    def _observe(self, subject: str, values: Callable[[Any], Any], _: object) -> Iterator[metrics.Observation]:
        with LOCK:
            watched = list(self._watched[subject].items())
        for name, each in watched:
            for value, attributes in values(each.statistics()):
                if value is not None:
                    yield metrics.Observation(value, {f"aiograd.{subject}": name, **attributes})
