"""Spans and metrics in OpenTelemetry's GenAI conventions. It needs the `otel` extra."""

from __future__ import annotations

import json
from contextvars import Token
from typing import Any

from opentelemetry import context, metrics, trace

from continuum.calls import Reply, Request, ReuseStepRecord, TierLookup
from continuum.errors import BackendError, Rejected
from continuum.metrics.observer import FailureEvent, NodeEvent, ReuseObserver, RunEvent

_REQUEST_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "seed")
_PROVIDERS = {"hf": "huggingface", "gemini": "gcp.gen_ai", "bedrock": "aws.bedrock"}
_PROVIDERS |= {"mistral": "mistral_ai"}
_INFERENCE = "gen_ai.client.inference"
_TOTALS = ("input_tokens", "output_tokens")
_SHARES = {
    "cache_read.input_tokens": ("prompt_tokens_details", "cached_tokens"),
    "cache_write.input_tokens": ("prompt_tokens_details", "cache_write_tokens"),
    "reasoning.output_tokens": ("completion_tokens_details", "reasoning_tokens"),
}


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
        self._duration = meter.create_histogram(f"{_INFERENCE}.duration", "s")
        self._usage = {
            name: meter.create_counter(f"{_INFERENCE}.usage.{name}", "{token}")
            for name in (*_TOTALS, *_SHARES)
        }
        self._sizes = {
            name: meter.create_histogram(f"{_INFERENCE}.operation.{name}", "{token}")
            for name in _TOTALS
        }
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
        step = reply.step
        name, common = _operation(step.model, is_chat=request.prompt is None)
        common["continuum.served_by"] = step.served_by
        self._duration.record(step.seconds, common)
        self._saved.add(step.tokens_saved, {**common, "continuum.tier": step.tier})
        if step.served_by == "backend":  # a stored reply uses no tokens
            self._count_tokens(reply, common)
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
        for instrument, attribute, dollars in (
            (self._cost, "continuum.cost", step.cost),
            (self._cost_saved, "continuum.cost.saved", step.cost_saved),
            (self._discount, "continuum.cost.cache_discount", step.cache_discount),
        ):
            if dollars is not None:
                instrument.add(dollars, common)
                attributes[attribute] = dollars
        if self._captures_content:
            output = _message(reply.message) | {"finish_reason": reply.finish_reason}
            attributes["gen_ai.input.messages"] = json.dumps(list(map(_message, request.messages)))
            attributes["gen_ai.output.messages"] = json.dumps([output])
        self._span(name, trace.SpanKind.CLIENT, attributes, step)

    def _count_tokens(self, reply: Reply, common: dict[str, str]) -> None:
        counts = {
            "input_tokens": reply.step.total_tokens,
            "output_tokens": reply.step.output_tokens,
        }
        for name, count in counts.items():
            self._sizes[name].record(count, common)
        for name, (details, field) in _SHARES.items():
            if count := (reply.usage.get(details) or {}).get(field, 0):
                counts[name] = count
        for name, count in counts.items():
            self._usage[name].add(count, {**common, "gen_ai.token.modality": "unknown"})

    def on_failure(self, event: FailureEvent) -> None:
        name, common = _operation(event.model, event.is_chat)
        self._duration.record(event.seconds, {**common, "error.type": _error_type(event.error)})
        self._span(
            name, trace.SpanKind.CLIENT, {**common, "continuum.step.name": event.name}, event
        )

    def on_node(self, event: NodeEvent) -> None:
        if event.kind == "tool":
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": event.name}
            self._span(f"execute_tool {event.name}", trace.SpanKind.INTERNAL, attributes, event)
        elif event.error and (event.kind != "llm" or isinstance(event.error, Rejected)):
            attributes = {"continuum.step.name": event.name}
            self._span(f"{event.kind} {event.name}", trace.SpanKind.INTERNAL, attributes, event)

    def _span(
        self,
        name: str,
        kind: trace.SpanKind,
        attributes: dict[str, Any],
        ended: NodeEvent | FailureEvent | ReuseStepRecord,
    ) -> None:
        start_ns = int(ended.started_at * 1e9)
        span = self._tracer.start_span(name, kind=kind, attributes=attributes, start_time=start_ns)
        _mark_failure(span, getattr(ended, "error", None))
        span.end(start_ns + int(ended.seconds * 1e9))


def _operation(model: str, is_chat: bool) -> tuple[str, dict[str, str]]:
    """A call's span's name, and the attributes that its metrics have too."""
    provider, _, name = model.partition(":")
    operation = "chat" if is_chat else "text_completion"
    return f"{operation} {name}", {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": name,
    }


def _error_type(error: BaseException) -> str:
    """The provider's status, or the class. Not the message, which may quote the prompt."""
    status = error.status if isinstance(error, BackendError) else None
    return str(status or type(error).__name__)


def _mark_failure(span: trace.Span, error: BaseException | None) -> None:
    if error is not None:
        span.set_attribute("error.type", _error_type(error))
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
