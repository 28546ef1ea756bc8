"""OpenTelemetry's GenAI spans, as OTLP JSON or from the console exporter."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from continuum.errors import InvalidRequest
from continuum.reporting.logs import messages, responses
from continuum.reporting.logs.reader import (
    Logged,
    Reader,
    as_text,
    call_of,
    image_part,
    parsed,
    result_of,
    seconds,
    text_part,
    tool_of,
    turn,
)
from continuum.wire.api import Json

_CALLS = ("chat", "text_completion", "completion", "generate_content")
_OTHER_SIGNALS = ("resourceMetrics", "resource_metrics", "resourceLogs", "resource_logs")
_OPTIONS = {"temperature": float, "top_p": float, "max_tokens": int, "seed": int}
_TYPED_PARTS = ("text", "image_url", "image", "tool_use", "tool_result", "thinking", "document")


def _value(typed: Json) -> Any:
    """OTLP names the type of each value, and writes integers as text."""
    if not typed:
        return None
    kind, value = next(iter(typed.items()))
    if kind.startswith("array"):
        return [_value(each) for each in value.get("values", ())]
    if kind.startswith("kvlist"):
        return _attributes(value.get("values"))
    return int(value) if kind.startswith("int") else value


def _attributes(listed: Any) -> Json:
    if isinstance(listed, dict):
        return listed
    return {each["key"]: _value(each.get("value") or {}) for each in listed or ()}


def _indexed(attributes: Json, prefix: str) -> list[Json]:
    """The fields of `prefix.0.`, `prefix.1.` and so on."""
    found: dict[int, Json] = {}
    for name, value in attributes.items():
        number, _, field = name.removeprefix(prefix + ".").partition(".")
        if name.startswith(prefix) and number.isdigit():
            found.setdefault(int(number), {})[field] = value
    if found and (max(found) - min(found) >= len(found) or min(found) > 1):
        raise InvalidRequest(
            f"some of the span's {prefix} attributes are missing; "
            "record with a higher OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"
        )
    return [found[number] for number in sorted(found)]


def _message(message: Json) -> list[Json]:
    if "parts" not in message:
        return messages.read_message(message)
    parts, calls, results = [], [], []
    for part in message["parts"]:
        match part["type"]:
            case "text":
                parts.append(text_part(part["content"] if "content" in part else part["text"]))
            case "tool_call":
                calls.append(call_of(part.get("id"), part["name"], part.get("arguments")))
            case "tool_call_response":
                result = part.get("response", part.get("result"))
                results.append(result_of(part.get("id"), _content(result)))
            case "blob" | "uri" | "file" | "image_url":
                parts.append(image_part(as_text(part.get("uri") or part.get("content") or part)))
            case kind if kind != "reasoning":
                parts.append(part)
    return turn(message["role"], parts, calls, results)


def _content(content: Any) -> Any:
    """A list of parts may have been written as text."""
    with suppress(ValueError):
        match parsed(content):
            case [{"type": kind}, *_] as parts if kind in _TYPED_PARTS:
                return parts
    return as_text("" if content is None else content)


def _indexed_message(fields: Json) -> list[Json]:
    message = {"role": fields.get("role", "user"), "content": _content(fields.get("content"))}
    if "tool_call_id" in fields:
        message["tool_call_id"] = fields["tool_call_id"]
    calls = [
        call_of(c.get("id"), c.get("name") or c["function.name"], _arguments(c))
        for c in _indexed(fields, "tool_calls")
    ]
    return messages.read_message(message | ({"tool_calls": calls} if calls else {}))


def _arguments(call: Json) -> Any:
    return call.get("arguments", call.get("function.arguments"))


def _prompt(attributes: Json) -> list[Json]:
    if whole := attributes.get("gen_ai.input.messages") or attributes.get("gen_ai.prompt"):
        prompt = [each for message in parsed(whole) for each in _message(parsed(message))]
    else:
        indexed = _indexed(attributes, "gen_ai.prompt")
        prompt = [each for fields in indexed for each in _indexed_message(fields)]
    system = attributes.get("gen_ai.system_instructions")
    if prompt and system:
        parts = _content(system)
        parts = [text_part(parts)] if isinstance(parts, str) else parts
        instructions = _message({"role": "system", "parts": parts})
        return prompt if prompt[:1] == instructions else instructions + prompt
    return prompt


def _tools(attributes: Json) -> list[Json]:
    if defined := attributes.get("gen_ai.tool.definitions"):
        return [responses.read_tool(messages.read_tool(parsed(t))) for t in parsed(defined)]
    return [
        tool_of(f["name"], f.get("description"), parsed(f.get("parameters", f.get("input_schema"))))
        for f in _indexed(attributes, "llm.request.functions")
    ]


class Spans(Reader):
    name = "OpenTelemetry GenAI spans"

    def claims(self, entry: Json) -> bool:
        names = ("spanId", "span_id", "context", "severity_number", "startTimeUnixNano")
        is_span = bool(entry.keys() & {"attributes", "name"}) and "messages" not in entry
        has_id = any(name in entry for name in names)
        return (is_span and has_id) or any(name in entry for name in _OTHER_SIGNALS)

    def read(self, entry: Json) -> Iterable[Logged]:
        attributes = _attributes(entry.get("attributes"))
        for event in entry.get("events") or ():
            attributes = _attributes(event.get("attributes")) | attributes
        if "openinference.span.kind" in attributes and "gen_ai.request.model" not in attributes:
            return self.skip("OpenInference spans, which have conventions of their own")
        operation = attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type")
        model = attributes.get("gen_ai.request.model") or attributes.get("gen_ai.response.model")
        # An agent's span repeats the messages of the calls within it.
        prompt = _prompt(attributes) if not operation or operation in _CALLS else []
        if not prompt and (operation in _CALLS or (model and not operation)):
            return self.skip(
                "calls recorded without their messages "
                "(see OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT)"
            )
        if not prompt:
            return self.skip("spans and records that are no calls to a model")
        if "error.type" in attributes:
            return self.skip("requests that failed")
        if entry.get("droppedAttributesCount"):
            self.reading.notes["Counted as recorded, though the span lost attributes"] += 1
        asked = {name: attributes.get(f"gen_ai.request.{name}") for name in _OPTIONS}
        options: Json = {n: _OPTIONS[n](value) for n, value in asked.items() if value is not None}
        if tools := _tools(attributes):
            options["tools"] = tools
        elif any(message.get("tool_calls") for message in prompt):
            self.reading.notes["Counted without their tools, which the spans do not define"] += 1
        times = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "timestamp")
        time = seconds(next(filter(None, map(entry.get, times)), None))
        counts = (attributes.get(f"gen_ai.usage.{n}_tokens") for n in ("input", "prompt"))
        return [Logged(prompt, options, model or "", time, int(next(filter(None, counts), 0)))]
