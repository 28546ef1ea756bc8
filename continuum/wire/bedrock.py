"""Bedrock's InvokeModel, which takes each model's own body, and what its APIs share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.keys import digest
from continuum.wire.api import EVENTS, Api, Asked, Json, Refusal
from continuum.wire.chat import FINISHED
from continuum.wire.eventstream import Frames, as_chunk, read_chunk
from continuum.wire.messages import MESSAGES, MessageAssembler

_METRICS = "amazon-bedrock-invocationMetrics"
_GUARDRAIL_TRACE = "x-amzn-bedrock-trace"
_PROMPTS = ("messages", "prompt", "inputText", "message")
_REASONS = ("stop_reason", "stopReason", "finish_reason", "completionReason")
_TEXTS = ("text", "generation", "outputText", "completion", "content")


def values_named(value: object, *names: str) -> Iterator[Any]:
    """At any depth, and not null."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if name in names and inner is not None:
                yield inner
            yield from values_named(inner, *names)
    elif isinstance(value, list):
        for inner in value:
            yield from values_named(inner, *names)


class Bedrock(Api):
    provider, framing = "bedrock", Frames
    field_pattern = ".+"  # an ARN has slashes
    unkeyed = frozenset({"amz-sdk-invocation-id", "amz-sdk-request", "x-amzn-bedrock-accept"})

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        asked = super().read_request(url, headers := list(headers), body)
        for name, value in headers:
            if name.lower() == _GUARDRAIL_TRACE:  # unlike other traces, it adds to the reply
                asked.options["<http>"]["headers"][_GUARDRAIL_TRACE] = digest(value).hex()[:32]
        return asked

    def streams(self, url: str, body: Json) -> bool:
        return urlsplit(url).path.endswith("-stream")

    def rests_on_state(self, body: Json) -> bool:
        tools = body.get("toolConfig", {}).get("tools", ())
        return any("systemTool" in tool for tool in tools) or any(
            values_named(body.get("messages"), "s3Location")
        )

    def render_error(self, refusal: Refusal) -> Json:
        return {"message": str(refusal)}


class Invoke(Bedrock):
    route = "/model/{model}/invoke"
    other_routes = ("/model/{model}/invoke-with-response-stream",)

    def rests_on_state(self, body: Json) -> bool:
        is_anthropic = "anthropic_version" in body
        return MESSAGES.rests_on_state(body) if is_anthropic else super().rests_on_state(body)

    def hit_headers(self, reply: Reply) -> dict[str, str]:
        """LangChain reads its counts from them."""
        read, written = self._counts(reply)
        return {
            "x-amzn-bedrock-content-type": "application/json",
            "x-amzn-bedrock-input-token-count": str(read),
            "x-amzn-bedrock-output-token-count": str(written),
        }

    def _counts(self, reply: Reply) -> tuple[int, int]:
        usage, details = reply.usage, reply.usage["prompt_tokens_details"]
        cached = details["cached_tokens"] + details.get("cache_write_tokens", 0)
        return usage["prompt_tokens"] - cached, usage["completion_tokens"]


class ChunkedMessageAssembler(MessageAssembler):
    def push(self, data: Any) -> Delta:
        delta = super().push(text := read_chunk(data))
        if self.has_ended and (metrics := orjson.loads(text).get(_METRICS)):
            self.response[_METRICS] = metrics
        return delta


class InvokeMessages(Invoke):
    """Anthropic's models, whose bodies are those of Messages."""

    assembler = ChunkedMessageAssembler

    def match(self, path: str) -> re.Match[str] | None:
        found = super().match(path)
        return found if found and re.search("anthropic|claude", found["model"]) else None

    def is_finished(self, response: Json) -> bool:
        return MESSAGES.is_finished(response)

    def has_reason(self, response: Json) -> bool:
        return MESSAGES.has_reason(response)

    def read_reply(self, response: Json) -> Reply:
        return MESSAGES.read_reply(response)

    def render_reply(self, response: Json) -> bytes:
        return MESSAGES.render_reply(_message(response))

    def render_stream(self, response: Json, body: Json) -> Iterator[Json]:
        *events, last = MESSAGES.render_stream(_message(response), body)
        read, written = self._counts(self.read_reply(response))
        counts = {"inputTokenCount": read, "outputTokenCount": written}
        metrics = response.get(_METRICS) or counts | {"invocationLatency": 0, "firstByteLatency": 0}
        return map(as_chunk, [*events, last | {_METRICS: metrics}])


def _message(response: Json) -> Json:
    return {name: value for name, value in response.items() if name != _METRICS}


class ChunkKeeper:
    """Bedrock adds its metrics to the last chunk of any model."""

    def __init__(self) -> None:
        self.response: Json = {EVENTS: []}
        self.has_ended = False

    def push(self, data: bytes) -> Delta:
        self.response[EVENTS].append(chunk := orjson.loads(read_chunk(data)))
        self.has_ended = _METRICS in chunk
        return Delta()


class InvokeAny(Invoke):
    """A model of text whose format is not known. Its stream and its plain reply are two entries."""

    kind, prompt_field, assembler = "prompt", "<prompt>", ChunkKeeper
    sampling_fields = ("inferenceConfig", "textGenerationConfig", "")

    def match(self, path: str) -> re.Match[str] | None:
        found = super().match(path)
        return None if found and "embed" in found["model"] else found

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        rest = dict(body)
        field = next(filter(rest.get, _PROMPTS), "prompt")
        prompt = rest.pop(field)
        rest["<prompt>"] = prompt if isinstance(prompt, str) else orjson.dumps(prompt).decode()
        asked = super().read_request(url, headers, rest)
        asked.options["<http>"] |= {"field": field, "streams": self.streams(url, body)}
        return asked

    def read_reply(self, response: Json) -> Reply:
        reasons = [str(reason).lower() for reason in values_named(response, *_REASONS) if reason]
        if not reasons or not FINISHED.issuperset(reasons):
            raise ValueError("the response gives no reason for its end that means it is finished")

        def count(*names: str) -> int:
            return max(map(int, values_named(response, *names)), default=0)

        read = count(
            *("inputTokenCount", "inputTokens", "input_tokens", "prompt_tokens"),
            *("prompt_token_count", "inputTextTokenCount"),
        )
        written = count(
            *("outputTokenCount", "outputTokens", "output_tokens", "completion_tokens"),
            *("generation_token_count", "tokenCount"),
        )
        # Nova's input leaves these out.
        cached, kept = (count(f"cache{kind}InputTokenCount") for kind in ("Read", "Write"))
        usage = usage_of(read + cached + kept, written, cached)
        usage["prompt_tokens_details"]["cache_write_tokens"] = kept
        return Reply(
            text="".join(text for text in values_named(response, *_TEXTS) if isinstance(text, str)),
            usage=usage,
            finish_reason="length" if reasons[-1] in ("length", "max_tokens") else "stop",
            raw=response,
        )

    def render_stream(self, response: Json, body: Json) -> Iterator[Json]:
        return map(as_chunk, response[EVENTS])


INVOKE_MESSAGES, INVOKE_ANY = InvokeMessages(), InvokeAny()
