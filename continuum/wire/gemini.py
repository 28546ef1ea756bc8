"""Gemini's generateContent, at Google AI and at Vertex. Fields may be in camel or snake case."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import EVENTS, Api, Asked, Json, Refusal, StreamError
from continuum.wire.parts import CallNumbers, tool_call
from continuum.wire.sse import Events

_END = "[END]"
_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY")
_FINISH_REASONS = {"STOP": "stop", "MAX_TOKENS": "length"}
_FINISH_REASONS |= dict.fromkeys(_FILTERS, "content_filter")
_CLIENT_TOOLS = {"functionDeclarations", "function_declarations", "computerUse", "computer_use"}
_CALL_PARTS = ("functionCall", "function_call", "functionResponse", "function_response")
_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND"}
_STATUSES |= {429: "RESOURCE_EXHAUSTED", 500: "INTERNAL", 502: "UNAVAILABLE", 504: "UNAVAILABLE"}


class EventsToTheEnd(Events):
    """No event is marked as the last, and counts may follow a finish reason. So this adds one."""

    def feed(self, chunk: bytes) -> list[tuple[bytes, str]]:
        # An error comes as bare JSON, which has no data and must not be skipped.
        events = [
            (raw, data or ("{" if raw.lstrip().startswith(b"{") else ""))
            for raw, data in super().feed(chunk)
        ]
        return events if chunk else [*events, (b"", _END)]


class CandidateAssembler:
    """It keeps the events too: the SDK's chats make a turn of history out of each."""

    def __init__(self) -> None:
        self.response: Json = {EVENTS: []}
        self.has_ended = False
        self._candidates: dict[int, Json] = {}

    def push(self, data: str) -> Delta:
        if data == _END:
            self.has_ended = True
            return Delta()
        chunk = orjson.loads(data)
        if chunk.get("error"):
            raise StreamError(chunk)
        self.response[EVENTS].append(orjson.loads(data))
        for piece in chunk.pop("candidates", ()):
            whole = self._candidates.setdefault(piece.get("index", 0), {})
            if content := piece.pop("content", None):
                held = whole.setdefault("content", {})
                for part in content.pop("parts", ()):
                    _add_part(held.setdefault("parts", []), part)
                held.update(content)
            for name in ("citationMetadata", "logprobsResult"):
                for field, more in piece.pop(name, {}).items():
                    held = whole.setdefault(name, {})
                    held[field] = held[field] + more if field in held else more
            whole.update(piece)
        self.response.update(chunk, candidates=[one for _, one in sorted(self._candidates.items())])
        return Delta()


def _add_part(parts: list[Json], part: Json) -> None:
    """A signature ends the text that it signs."""
    last = parts[-1] if parts else {}
    is_open = "text" in last and last.keys() <= {"text", "thought"}
    if is_open and "text" in part and last.get("thought") == part.get("thought"):
        last.update(part, text=last["text"] + part["text"])
    elif part != {"text": ""} or not parts:
        parts.append(part)


def _listed(value: Any) -> list[Any]:
    """One item may stand for a list of one."""
    return value if isinstance(value, list) else [value] if value else []


def _names_a_file(holder: Json) -> bool:
    return any(
        part.get("fileData")
        or part.get("file_data")
        or _names_a_file(part.get("functionResponse") or part.get("function_response") or {})
        for part in _listed(holder.get("parts"))
    )


def _numbered(content: Json, numbers: CallNumbers) -> Json:
    parts = [
        part | {name: numbers.put_in(part[name]) for name in _CALL_PARTS if part.get(name)}
        for part in _listed(content.get("parts"))
    ]
    return content | {"parts": parts}


class Gemini(Api):
    provider, prompt_field = "gemini", "contents"
    route = "/{model}:generateContent"
    other_routes = ("/{model}:streamGenerateContent",)
    framing, assembler = EventsToTheEnd, CandidateAssembler
    sampling_fields = ("generationConfig", "generation_config")
    unkeyed = frozenset({"alt", "x-goog-api-client", "x-goog-user-project", "x-server-timeout"})

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        form = parse_qs(urlsplit(url).query).get("alt", ["json"])[-1]
        if form != ("sse" if self.streams(url, body) else "json"):
            raise ValueError(f"the reply is asked for as {form}")
        numbers = CallNumbers()
        contents = [_numbered(content, numbers) for content in _listed(body["contents"])]
        return super().read_request(url, headers, body | {"contents": contents})

    def streams(self, url: str, body: Json) -> bool:
        return unquote(urlsplit(url).path).endswith(":streamGenerateContent")

    def rests_on_state(self, body: Json) -> bool:
        tools = (name for tool in _listed(body.get("tools")) for name in tool)
        system = body.get("systemInstruction") or body.get("system_instruction") or {}
        return (
            bool(body.get("cachedContent") or body.get("cached_content"))
            or not _CLIENT_TOOLS.issuperset(tools)
            or any(map(_names_a_file, [system, *_listed(body.get("contents"))]))
        )

    def has_reason(self, response: Json) -> bool:
        candidates = response.get("candidates", ())
        return bool(candidates) and all(one.get("finishReason") for one in candidates)

    def is_finished(self, response: Json) -> bool:
        return all(one.get("finishReason") in _FINISH_REASONS for one in response["candidates"])

    def read_reply(self, response: Json) -> Reply:
        given = str(response["candidates"][0]["finishReason"])
        reason = _FINISH_REASONS.get(given, given)
        parts = response["candidates"][0].get("content", {}).get("parts", ())
        made = (part["functionCall"] for part in parts if part.get("functionCall", {}).get("name"))
        calls = [
            tool_call(
                call.get("id") or f"call_{number}",
                call["name"],
                orjson.dumps(call.get("args", {})).decode(),
            )
            for number, call in enumerate(made)
        ]
        counts = response.get("usageMetadata", {})
        return Reply(
            text="".join(part.get("text", "") for part in parts if not part.get("thought")),
            reasoning="".join(p.get("text", "") for p in parts if p.get("thought")) or None,
            tool_calls=calls,
            usage=usage_of(
                counts.get("promptTokenCount", 0),
                counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0),
                counts.get("cachedContentTokenCount", 0),
            ),
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            raw=response,
        )

    def render_reply(self, response: Json) -> bytes:
        return orjson.dumps({name: value for name, value in response.items() if name != EVENTS})

    def render_stream(self, response: Json, body: Json) -> list[Json]:
        return response.get(EVENTS) or [response]

    def render_error(self, refusal: Refusal) -> Json:
        status = _STATUSES.get(refusal.status, "INVALID_ARGUMENT")
        return {"error": {"code": refusal.status, "message": str(refusal), "status": status}}


GEMINI = Gemini()
