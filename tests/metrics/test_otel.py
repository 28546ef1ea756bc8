import json

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from continuum import Graph, MemoTable, NodeError, Session
from continuum.metrics.otel import OpenTelemetryObserver
from tests.support.sessions import ECHO, Echo


def observe(**settings):
    spans, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    session, g = Session("s", Echo().backends, prices="1e6,0"), Graph()
    session.set_memo_table(MemoTable())
    session.set_observer(OpenTelemetryObserver(tracers, MeterProvider([reader]), **settings))
    g.output(
        g.tool(
            "divide",
            lambda reply, n: 1 / n,
            g.llm("ask", "a private question", model=ECHO, max_tokens=9),
            g.input("n"),
        )
    )
    session.run(g, {"n": 1})
    with pytest.raises(NodeError):
        session.run(g, {"n": 0})
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return spans.get_finished_spans(), {
        metric.name: metric.data.data_points for metric in scope.metrics
    }


def test_spans_nest_under_their_run_and_hold_no_text():
    spans, _ = observe()
    assert [span.name for span in spans] == [
        "chat echo",
        "execute_tool divide",
        "invoke_workflow",
    ] * 2
    miss, _, run, hit, failed, _ = spans
    assert (
        miss.parent.span_id == run.context.span_id
        and run.start_time <= miss.start_time <= miss.end_time
    )
    expected = {
        "gen_ai.provider.name": "fn",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.usage.input_tokens": 3,
    }
    assert expected.items() <= miss.attributes.items()
    assert [s.attributes["gen_ai.usage.cache_read.input_tokens"] for s in (miss, hit)] == [0, 3]
    assert (hit.attributes["continuum.tier"], failed.attributes["error.type"]) == (
        "memo",
        "NodeError",
    )
    assert not any("private" in span.to_json() for span in spans)


def test_text_is_captured_on_request():
    spans, _ = observe(capture_content=True)
    asked = json.loads(spans[0].attributes["gen_ai.input.messages"])
    assert asked == [{"role": "user", "parts": [{"type": "text", "content": "a private question"}]}]
    assert "a private question #1" in spans[3].attributes["gen_ai.output.messages"]


def test_counters_add_up():
    _, points = observe()
    for kind, count in (("input", 3), ("output", 4)):
        [total] = points[f"gen_ai.client.inference.usage.{kind}_tokens"]
        [sizes] = points[f"gen_ai.client.inference.operation.{kind}_tokens"]
        assert total.value == sizes.sum == count
    assert sum(point.value for point in points["continuum.tokens.saved"]) == 3
    memo = [p for p in points["continuum.lookups"] if p.attributes["continuum.tier"] == "memo"]
    assert {p.attributes["continuum.reason"]: p.value for p in memo} == {"first_seen": 1, "hit": 1}
    assert sum(point.count for point in points["gen_ai.client.inference.duration"]) == 2


def test_money_is_on_spans_and_in_counters():
    spans, points = observe()
    for name, dollars in {
        "cost": [3, 0],
        "cost.saved": [0, 3],
        "cost.cache_discount": [0, 0],
    }.items():
        assert [span.attributes[f"continuum.{name}"] for span in spans[::3]] == dollars
        assert sum(point.value for point in points[f"continuum.{name}"]) == sum(dollars)
