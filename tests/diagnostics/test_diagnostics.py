"""The profiler, OpenTelemetry spans and graph rendering."""

import asyncio
import contextlib
import gc
import importlib
import itertools
import json
import re
import sys
import threading

import pytest

import aiograd as ag
from aiograd.diagnostics import Profiler, to_dot, to_mermaid
from aiograd.serving import Learner
from tests.helpers import PATIENCE, Gate, awaiting, calling, chain, leaf, until

AWKWARD_NAME = 'a"];\\N <b>&amp;`x` __y__ #35;'


def calls_by_op(profiler):
    return {(each.name, each.device): each.calls for each in profiler.totals()}


def overlapping(x, count):
    """A loss whose async nodes finish only once all of them have started."""
    barrier = asyncio.Barrier(count)
    return sum(awaiting(barrier.wait, x).sum() for _ in range(count))


def named(name, x):
    methods = {"forward": staticmethod(lambda ctx, x: x * 1.0), "backward": staticmethod(lambda ctx, grad: grad)}
    return type(name, (ag.autograd.Function,), methods).apply(x)


def trace_of(profiler, tmp_path):
    """The slices by track name."""
    profiler.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    return {name: [each for each in events if each["ph"] == "X" and each["pid"] == pid] for name, pid in tracks.items()}


async def test_the_profiler_counts_awaited_and_blocking_passes_inside_its_block_only():
    x = leaf(1.0)
    chain(x, 7).backward()
    with Profiler() as profiler:
        await chain(x, 3).backward_async()
        chain(x, 2).backward()
    chain(x, 7).backward()
    assert calls_by_op(profiler) == {("MulBackward0", "cpu"): 5, ("AccumulateGrad", "cpu"): 2}
    assert [each.name for each in profiler.timeline() if each.track == "passes"] == ["backward_async", "backward"]
    assert x.grad.item() == 4


def test_totals_and_the_table_agree_with_the_timeline():
    with Profiler() as profiler:
        named("two\nlines", chain(leaf(1.0), 4)).backward()
    totals = profiler.totals()
    for op in totals:
        times = [each.end - each.start for each in profiler.timeline() if each.name == op.name]
        assert (op.total_seconds, op.max_seconds) == pytest.approx((sum(times), max(times)), abs=1e-7)
    assert totals == sorted(totals, key=lambda op: op.total_seconds, reverse=True)
    header, *rows = profiler.table().splitlines()
    assert header.split()[:3] == ["op", "device", "calls"] and len(rows) == 3
    assert [row.split()[2:4] for row in rows] == [[str(op.calls), f"{op.total_seconds * 1e3:.3f}"] for op in totals]
    assert profiler.table(row_limit=1).endswith("\nand 2 more")


async def test_the_trace_has_a_track_per_device_and_a_row_per_overlapping_node(tmp_path):
    with Profiler() as profiler:
        await named(AWKWARD_NAME, overlapping(leaf(1.0).to("cpu:1"), 5)).backward_async()
    tracks = trace_of(profiler, tmp_path)
    assert list(tracks) == ["passes", "cpu", "cpu:1"]
    assert len({each["tid"] for each in tracks["cpu:1"] if each["cat"] == "async node"}) == 5
    assert tracks["cpu:1"][0]["name"] == AWKWARD_NAME + "Backward"
    for first, second in itertools.combinations(tracks["cpu:1"], 2):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] + 0.002
    (whole,) = tracks["passes"]
    assert all(whole["ts"] <= each["ts"] <= whole["ts"] + whole["dur"] for each in tracks["cpu"] + tracks["cpu:1"])


async def test_nodes_that_overlap_on_threads_get_rows_too_and_rows_are_reused():
    barrier = threading.Barrier(2, timeout=PATIENCE)
    with Profiler() as profiler:
        await asyncio.gather(*(calling(barrier.wait, leaf(1.0)).backward_async() for _ in range(2)))
        await chain(leaf(1.0), 3).backward_async()
    assert [each.row for each in profiler.timeline() if each.name == "MulBackward0"] == [0, 0, 0]
    assert len({each.row for each in profiler.timeline() if each.name == "CallingBackward"}) == 2


async def test_a_cancelled_pass_and_its_node_show_as_incomplete():
    gate = Gate()
    with Profiler() as profiler:
        task = awaiting(gate, leaf(1.0)).start_backward()
        await gate.wait_reached()
        task.cancel()
        await asyncio.wait([task])
    shown = {(each.name, each.completed) for each in profiler.timeline()}
    assert shown == {("start_backward (cancelled)", False), ("AwaitingBackward", False)}


async def test_a_pass_that_outlives_the_block_adds_nothing_more(caplog):
    gate = Gate()
    with Profiler() as profiler:
        task = chain(awaiting(gate, leaf(1.0)), 2).start_backward()
        await gate.wait_reached()
    gate.release.set()
    await task
    assert [each.name for each in profiler.timeline()] == ["MulBackward0"] * 2
    assert calls_by_op(profiler) == {("MulBackward0", "cpu"): 2} and not caplog.records


async def test_the_timeline_shows_forward_passes_and_steps_beside_backward_nodes(tmp_path):
    model = ag.nn.Linear(2, 1)
    optimizer = ag.optim.Adam(model.parameters())

    def forward(value):
        return model(ag.full((3, 2), value)).sum()

    with Profiler() as profiler:
        await (await ag.offload(forward, 1.0)).backward_async()
        await optimizer.step_async()
        with pytest.raises(ag.NonFiniteError):
            async with ag.optim.transaction(optimizer):
                await (await ag.offload(forward, float("nan"))).backward_async()
        with pytest.raises(RuntimeError):
            await ag.offload(model, ag.ones(5))
        await model.load_state_dict_async(model.state_dict())
    shown = [each for each in profiler.timeline() if each.track != "cpu"]
    assert [(each.name, each.completed) for each in shown] == [
        *[("offload forward", True), ("backward_async", True), ("Adam.step_async", True)],
        *[("offload forward", True), ("backward_async", True), ("transaction", False)],
        *[("offload Linear", False), ("Linear.load_state_dict_async", True)],
    ]
    assert all(first.start < first.end <= second.start for first, second in itertools.pairwise(shown))
    tracks = trace_of(profiler, tmp_path)
    assert list(tracks) == ["passes", "offloads and steps", "cpu"]
    assert [each["cat"] for each in tracks["offloads and steps"]] == ["work"] * 6


async def test_an_offload_that_is_cancelled_shows_once_as_incomplete():
    started = threading.Event()

    def spin():
        started.set()
        while True:
            ag.check_cancelled()

    with Profiler() as profiler:
        task = asyncio.create_task(ag.offload(spin))
        await until(started.is_set)
        task.cancel()
        await asyncio.wait([task])
    assert [(each.name, each.completed) for each in profiler.timeline()] == [("offload spin", False)]


def learner_of(model):
    return Learner(model, ag.optim.SGD(model.parameters(), lr=0.1), lambda output, target: target + 0 * output[:, 0])


async def test_a_learner_that_already_runs_shows_in_the_timeline():
    async with learner_of(ag.nn.Linear(1, 1)) as learner:
        with Profiler() as profiler:
            await learner.learn([1.0], 2.0)
            await learner.predict([1.0])
    names = [each.name for each in profiler.timeline() if each.track != "cpu"]
    assert re.fullmatch(r"offload \w*forward,backward_async,transaction,offload \w*predict", ",".join(names))


def test_the_timeline_is_bounded_and_the_totals_are_not():
    with Profiler(max_intervals=10) as profiler:
        chain(leaf(1.0), 100).backward()
    assert (len(profiler.timeline()), profiler.dropped) == (10, 92)
    assert calls_by_op(profiler)["MulBackward0", "cpu"] == 100


def test_a_profiler_sees_only_its_own_engine():
    engine = ag.Engine()
    with Profiler(engine) as profiler:
        chain(leaf(1.0), 5).backward()
        with engine.use():
            chain(leaf(1.0), 2).backward()
    assert calls_by_op(profiler)["MulBackward0", "cpu"] == 2


def test_profiler_misuse():
    with pytest.raises(TypeError, match="got 'cpu'"):
        Profiler("cpu")
    with pytest.raises(ValueError, match=r"max_intervals .* got -1"):
        Profiler(max_intervals=-1)
    with Profiler() as profiler, pytest.raises(RuntimeError, match="make a new Profiler"), profiler:
        pass


@pytest.fixture
def otel():
    pytest.importorskip("opentelemetry.sdk")
    return importlib.import_module("aiograd.diagnostics.otel")


@pytest.fixture
def traced(otel, caplog):
    """A block on a traced engine. It gets a tracer, and a list that holds the spans once it has ended."""
    sdk, export, memory = (
        importlib.import_module(f"opentelemetry.sdk.trace{name}")
        for name in ("", ".export", ".export.in_memory_span_exporter")
    )

    @contextlib.contextmanager
    def block(**options):
        provider, exporter = sdk.TracerProvider(shutdown_on_exit=False), memory.InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        spans = []
        with ag.Engine().use() as engine:
            engine.add_instrument(otel.Tracing(provider, **{"min_node_seconds": float("inf"), **options}))
            yield provider.get_tracer("test"), spans
        spans += exporter.get_finished_spans()
        assert not caplog.records

    return block


def ancestry(spans):
    """Each span as the path of names that leads to it."""
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return span.name if span.parent is None else f"{path(by_id[span.parent.span_id])}/{span.name}"

    return sorted(map(path, spans))


async def test_concurrent_passes_get_spans_under_their_own_requests(traced):
    barrier = asyncio.Barrier(2)

    async def request(name):
        with tracer.start_as_current_span(name):
            await chain(awaiting(barrier.wait, leaf(1.0)), 3).backward_async()

    with traced() as (tracer, spans):
        await asyncio.gather(request("a"), request("b"))
    below = ["", "/aiograd.backward_async", "/aiograd.backward_async/AwaitingBackward"]
    assert ancestry(spans) == [name + rest for name in "ab" for rest in below]
    node, whole, _ = (span for span in spans if span.context.trace_id == spans[0].context.trace_id)
    assert whole.start_time <= node.start_time < node.end_time <= whole.end_time
    assert (whole.attributes["aiograd.pass.outcome"], whole.attributes["aiograd.pass.nodes"]) == ("finished", 5)


def test_a_nested_pass_goes_under_its_outer_pass_or_the_users_own_span(traced):
    def nested():
        leaf(1.0).backward()
        with tracer.start_as_current_span("own"):
            leaf(1.0).backward()

    with traced() as (tracer, spans), tracer.start_as_current_span("request"):
        calling(nested, leaf(1.0)).backward()
    outer = "request/aiograd.backward"
    assert ancestry(spans) == [
        "request",
        outer,
        f"{outer}/aiograd.backward",
        "request/own",
        "request/own/aiograd.backward",
    ]


async def test_a_failed_pass_is_an_error_and_a_cancelled_one_is_not(traced):
    gate = Gate()
    with traced(max_node_spans=0) as (_, spans):
        with pytest.raises(ZeroDivisionError):
            await calling(lambda: 1 / 0, leaf(1.0)).backward_async()
        task = awaiting(gate, leaf(1.0)).start_backward()
        await gate.wait_reached()
        task.cancel()
        await asyncio.wait([task])
    outcomes = [(span.attributes["aiograd.pass.outcome"], span.status.is_ok) for span in spans]
    assert outcomes == [("failed", False), ("cancelled", True)]
    assert spans[0].events[0].attributes["exception.type"] == "ZeroDivisionError"


def test_node_spans_are_capped(traced):
    with traced(min_node_seconds=0, max_node_spans=4) as (_, spans):
        chain(leaf(1.0), 9).backward()
    assert len(spans) == 5 and spans[-1].attributes["aiograd.pass.dropped_node_spans"] == 6


@pytest.fixture
def measured(otel, caplog):
    """`Metrics`, and a function that collects their values, by name and attribute values."""
    sdk, export = (importlib.import_module(f"opentelemetry.sdk.metrics{name}") for name in ("", ".export"))
    reader = export.InMemoryMetricReader()

    def collect():
        data = reader.get_metrics_data()
        assert not caplog.records
        return {
            (metric.name.removeprefix("aiograd."), *point.attributes.values()): point.value
            for metric in (data.resource_metrics[0].scope_metrics[0].metrics if data else ())
            for point in metric.data.data_points
        }

    return otel.Metrics(sdk.MeterProvider([reader], shutdown_on_exit=False)), collect


async def test_metrics_report_a_learner_and_its_engine_as_they_are_now(measured):
    (metrics, collect), gate, model = measured, Gate(), ag.nn.Linear(1, 1)
    model.weight.register_hook(lambda grad: gate())
    async with ag.Engine() as engine, learner_of(model) as learner:
        metrics.watch(engine)
        metrics.watch(learner, "line")
        calls = [asyncio.create_task(learner.learn([1.0], 2.0))]
        await gate.wait_reached()
        calls += [asyncio.create_task(learner.learn([1.0], target)) for target in (4.0, 6.0)]
        await until(lambda: learner.statistics().waiting == 2)
        during = await asyncio.to_thread(collect)
        gate.release.set()
        await asyncio.gather(*calls)
        with pytest.raises(ag.NonFiniteError):
            await learner.learn([1.0], float("nan"))
        after = collect()
    expected = {
        ("learner.steps", "line"): (0, 2),
        ("learner.examples", "line"): (0, 3),
        ("learner.rejected", "line"): (0, 1),
        ("learner.waiting", "line"): (2, 0),
        ("learner.loss", "line"): (None, 4.0),
        ("engine.steps.active", "default"): (1, 0),
        ("engine.passes.active", "default", "running"): (1, 0),
        ("engine.passes.active", "default", "waiting"): (0, 0),
        ("engine.passes.ended", "default", "finished"): (0, 2),
        ("engine.passes.ended", "default", "failed"): (0, 0),
        ("engine.passes.ended", "default", "cancelled"): (0, 0),
        ("engine.device.queue", "default", "cpu"): (0, 0),
    }
    assert {key: (during.get(key), after.get(key)) for key in expected} == expected
    assert after.keys() - expected.keys() == {busy := ("engine.device.busy", "default", "cpu")} and after[busy] > 0


def test_metrics_keep_nothing_alive_and_refuse_what_they_cannot_report(otel, measured):
    (metrics, collect), first, second = measured, ag.Engine(), ag.Engine()
    metrics.watch(second)
    metrics.watch(first)  # which takes the name over
    metrics.watch(second, "second")
    assert {key[1] for key in collect()} == {"default", "second"}
    del first
    gc.collect()
    assert {key[1] for key in collect()} == {"second"}
    with pytest.raises(TypeError, match="an Engine or a Learner, got 'cpu'"):
        metrics.watch("cpu")
    with pytest.raises(TypeError, match="name must be a string, got None"):
        metrics.watch(second, None)
    with pytest.raises(TypeError, match="MeterProvider or None, got 'mine'"):
        otel.Metrics("mine")


def test_tracing_misuse(otel):
    with pytest.raises(ValueError, match=r"min_node_seconds .* got nan"):
        otel.Tracing(min_node_seconds=float("nan"))
    with pytest.raises(TypeError, match="TracerProvider or None, got 'mine'"):
        otel.Tracing("mine")


def test_without_opentelemetry_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "aiograd.diagnostics.otel", raising=False)
    with pytest.raises(ImportError, match=re.escape("pip install '.[otel]'")):
        importlib.import_module("aiograd.diagnostics.otel")


def test_a_diamond_in_both_languages():
    x = leaf(1.0, 2.0)
    loss = (x * x.tanh()).sum()
    assert to_dot(loss, {"x": x}).splitlines() == [
        "digraph {",
        "  node [shape=box];",
        r'  n0 [label="SumBackward0\nfloat64 ()"];',
        r'  n1 [label="MulBackward0\nfloat64 (2,)"];',
        r'  n2 [label="x\nfloat64 (2,)", shape=ellipse];',
        r'  n3 [label="TanhBackward0\nfloat64 (2,)"];',
        *("  n1 -> n0;", "  n2 -> n1;", "  n3 -> n1;", "  n2 -> n3;"),
        "}",
    ]
    assert to_mermaid(loss.grad_fn, [("loss", loss)]).splitlines() == [
        "flowchart TD",
        '  n0["loss<br>SumBackward0<br>float64 ()"]',
        '  n1["MulBackward0<br>float64 (2,)"]',
        '  n2(["AccumulateGrad<br>float64 (2,)"])',
        '  n3["TanhBackward0<br>float64 (2,)"]',
        *("  n1 --> n0", "  n2 --> n1", "  n3 --> n1", "  n2 --> n3"),
    ]


def test_several_roots_outputs_and_devices():
    class Pair(ag.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.name = "not the node's name"
            return x * 1.0, x * 2.0

    first, second = Pair.apply(leaf(1.0, device="cpu:1"))
    text = to_dot([first + second, first], {"frozen": ag.ones(1)})
    labels = re.findall(r'label="(\w+).*on cpu:1"', text)
    assert labels == ["AddBackward0", "PairBackward", "AccumulateGrad"] and text.count("->") == 2


def test_names_stay_text():
    x = leaf(1.0)
    loss, names = named(AWKWARD_NAME, x), {"two\nlines": x}
    dot = to_dot(loss, names)
    assert r'label="a\"];\\N <b>&amp;amp;`x` __y__ #35;Backward\n' in dot and r"'two\\nlines'" in dot
    escaped = re.findall(r'"(.*?)<br>', to_mermaid(loss, names))
    assert not re.search(r"[^A-Za-z0-9 ]", re.sub(r"#\d+;", "", "".join(escaped)))
    decoded = [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) for label in escaped]
    assert decoded == [AWKWARD_NAME + "Backward", r"'two\nlines'"]


@pytest.mark.parametrize("render", [to_dot, to_mermaid])
def test_a_deep_graph_is_drawn_up_to_the_limit_and_no_further(render):
    bottom = chain(leaf(1.0), 1)
    loss = chain(bottom, 4_998)
    assert render(loss, max_nodes=5_000).count("->") == 4_999
    with pytest.raises(ValueError, match="more than 4999 nodes; raise max_nodes"):
        render(loss, max_nodes=4_999)
    bottom.grad_fn._edges = None  # a walk that went this far would raise TypeError
    with pytest.raises(ValueError, match=f"{render.__name__}: the graph has more than"):
        render(loss)


def test_rendering_misuse():
    with pytest.raises(RuntimeError, match=r"to_dot: the tensor of shape \(2,\) does not require grad"):
        to_dot(ag.ones(2))
    with pytest.raises(TypeError, match=r"to_mermaid: expected a Tensor.* got None"):
        to_mermaid(leaf(1.0).grad_fn)
    with pytest.raises(TypeError, match="named_parameters"):
        to_dot(leaf(1.0), [leaf(1.0, 2.0)])


def test_mermaid_is_given_no_more_than_it_draws():
    def joined(edges):
        leaves = [ag.ones(1, requires_grad=True) for _ in range(25)]
        return [ag.cat(leaves[: edges - start]) for start in range(0, edges, 25)]

    assert to_mermaid(joined(500)).count("-->") == 500
    with pytest.raises(ValueError, match="501 edges, over the limit of 500; use to_dot"):
        to_mermaid(joined(501))
    assert to_mermaid(joined(501), max_nodes=300).count("-->") == 501
    x = leaf(1.0)
    with pytest.raises(ValueError, match="characters, over the limit of 50000"):
        to_mermaid(x, {"x" * 50_000: x})
