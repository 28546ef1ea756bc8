"""Spans and metrics in OpenTelemetry's GenAI conventions. It needs the `otel` extra."""

from __future__ import annotations

import json
from contextvars import Token
from typing import Any

from opentelemetry import context, metrics, trace

from continuum.calls import Reply, Request, ReuseStepRecord, TierLookup
from continuum.metrics.observer import NodeEvent, ReuseObserver, RunEvent

_REQUEST_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "seed")
_PROVIDERS = {"hf": "huggingface"}


class OpenTelemetryObserver(ReuseObserver):
    """A span for each graph run, LLM call and tool. Their text only if `capture_content`."""

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        *,
        capture_content: bool = False,
    ) -> None:
        self._captures_content = capture_content
        self._tracer = trace.get_tracer("continuum", tracer_provider=tracer_provider)
        meter = metrics.get_meter("continuum", meter_provider=meter_provider)
        self._duration = meter.create_histogram("gen_ai.client.operation.duration", "s")
        self._usage = meter.create_histogram("gen_ai.client.token.usage", "{token}")
        self._lookups = meter.create_counter("continuum.lookups", "{lookup}", "Checks of a tier")
        self._saved = meter.create_counter(
            "continuum.tokens.saved", "{token}", "Prompt tokens reused"
        )
        self._cost = meter.create_counter("continuum.cost", "USD", "What calls cost")
        self._cost_saved = meter.create_counter("continuum.cost.saved", "USD", "What reuse spared")
        self._discount = meter.create_up_down_counter(
            "continuum.cost.cache_discount", "USD", "What providers' own caches took off"
        )
        self._unpriced = meter.create_counter("continuum.calls.unpriced", "{call}")
        self._runs: dict[str, tuple[trace.Span, Token[context.Context]]] = {}

    def on_run_start(self, event: RunEvent) -> None:
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "continuum.run": event.run_id or event.id,
        }
        span = self._tracer.start_span("invoke_workflow", attributes=attributes)
        self._runs[event.id] = span, context.attach(trace.set_span_in_context(span))

    def on_run_end(self, event: RunEvent) -> None:
        span, token = self._runs.pop(event.id)
        context.detach(token)
        _mark_failure(span, event.error)
        span.end()

    def on_lookup(self, step: ReuseStepRecord, lookup: TierLookup) -> None:
        self._lookups.add(
            1, {"continuum.tier": lookup.tier.value, "continuum.reason": lookup.reason.value}
        )

    def on_reply(self, request: Request, reply: Reply) -> None:
        step, provider = reply.step, reply.step.model.partition(":")[0]
        operation = "chat" if request.prompt is None else "text_completion"
        common = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": request.model,
            "continuum.served_by": step.served_by,
        }
        self._duration.record(step.seconds, common)
        self._saved.add(step.tokens_saved, {**common, "continuum.tier": step.tier})
        if step.served_by == "backend":  # a stored reply uses no tokens
            self._usage.record(step.total_tokens, {**common, "gen_ai.token.type": "input"})
            self._usage.record(step.output_tokens, {**common, "gen_ai.token.type": "output"})
        attributes: dict[str, Any] = {
            **common,
            **{
                f"gen_ai.request.{n}": request.options[n]
                for n in _REQUEST_OPTIONS
                if n in request.options
            },
            "gen_ai.response.finish_reasons": [reply.finish_reason],
            "gen_ai.usage.input_tokens": step.total_tokens,
            "gen_ai.usage.output_tokens": step.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": step.tokens_saved,
            "continuum.step.id": step.id,
            "continuum.step.name": step.node_name,
            "continuum.tier": step.tier,
            **{f"continuum.lookup.{lookup.tier}": lookup.reason.value for lookup in step.lookups},
        }
        if step.call_site:
            attributes["continuum.call_site"] = step.call_site
        if step.cost is None:
            self._unpriced.add(1, common)
        for instrument, name, dollars in (
            (self._cost, "continuum.cost", step.cost),
            (self._cost_saved, "continuum.cost.saved", step.cost_saved),
            (self._discount, "continuum.cost.cache_discount", step.cache_discount),
        ):
            if dollars is not None:
                instrument.add(dollars, common)
                attributes[name] = dollars
        if self._captures_content:
            output = _message(reply.message) | {"finish_reason": reply.finish_reason}
            attributes["gen_ai.input.messages"] = json.dumps(list(map(_message, request.messages)))
            attributes["gen_ai.output.messages"] = json.dumps([output])
        self._span(f"{operation} {request.model}", trace.SpanKind.CLIENT, attributes, step)

    def on_node(self, event: NodeEvent) -> None:
        if event.kind == "tool":
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": event.name}
            self._span(f"execute_tool {event.name}", trace.SpanKind.INTERNAL, attributes, event)
        elif event.error:
            attributes = {"continuum.step.name": event.name}
            self._span(f"{event.kind} {event.name}", trace.SpanKind.INTERNAL, attributes, event)

    def _span(
        self,
        name: str,
        kind: trace.SpanKind,
        attributes: dict[str, Any],
        ended: NodeEvent | ReuseStepRecord,
    ) -> None:
        start_ns = int(ended.started_at * 1e9)
        span = self._tracer.start_span(name, kind=kind, attributes=attributes, start_time=start_ns)
        _mark_failure(span, getattr(ended, "error", None))
        span.end(start_ns + int(ended.seconds * 1e9))


def _mark_failure(span: trace.Span, error: BaseException | None) -> None:
    """Only the type: a message may quote the prompt."""
    if error is not None:
        span.set_attribute("error.type", type(error).__name__)
        span.set_status(trace.StatusCode.ERROR)


def _message(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content") or []
    if message.get("role") == "tool":
        parts = [
            {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": content}
        ]
    elif isinstance(content, str):
        parts = [{"type": "text", "content": content}]
    else:
        parts = [
            {"type": "text", "content": p["text"]} if "text" in p else {"type": p.get("type")}
            for p in content
        ]
    for call in message.get("tool_calls") or ():
        parts.append({"type": "tool_call", "id": call.get("id"), **call.get("function", {})})
    return {"role": message.get("role"), "parts": parts}
