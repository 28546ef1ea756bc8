"""The body of a request to any API: on its own, beside its response, or within another format."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from continuum.errors import InvalidRequest
from continuum.reporting.logs.converse import is_converse, read_converse
from continuum.reporting.logs.gemini import read_gemini
from continuum.reporting.logs.messages import is_messages, read_messages
from continuum.reporting.logs.reader import (
    Logged,
    Reader,
    Reading,
    call_of,
    check,
    given,
    parsed,
    seconds,
)
from continuum.reporting.logs.responses import is_responses, read_responses
from continuum.wire import registry, responses
from continuum.wire.api import Api, Json
from continuum.wire.converse import CONVERSE
from continuum.wire.parts import parts_of

CHAT, MESSAGES, RESPONSES = "chat completions", "Anthropic Messages", "Responses"
_GEMINI, _CONVERSE, _COMPLETIONS = "Gemini", "Bedrock Converse", "completions"

TEXT_KINDS = ("messages", "prompt")

_TIMES = ("timestamp", "created_at", "created", "start_time", "time", "ts")
_NO_OPTIONS = (
    *("model", "stream", "stream_options", "response", "output", "usage", "response_id"),
    *("api_key", "auth_token", "base_url", "extra_headers", "extra_query", "headers", "timeout"),
)
_OTHER_TEXTS = ("system_prompt", "system_instruction", "instructions", "preamble", "documents")
_COUNT = re.compile(r"\d{1,12}(\.0+)?")
_DURATION = re.compile(r"(\d+)([mh])")
_RETENTIONS = {"in_memory": "5m", "24h": "30m"}
"""Each is an upper limit; these are the usual lifetimes under it."""


def api_at(url: str) -> tuple[Api | None, str]:
    """The API, if it makes text, and the model, if the path names it."""
    path = unquote(urlsplit(url).path)
    api = registry.find(path)
    if api and api.kind not in TEXT_KINDS:
        return None, ""
    found = api and api.match(path)
    deployment = re.search(r"/deployments/([^/]+)/", path)
    return api, (found and found.groupdict().get("model")) or (deployment[1] if deployment else "")


def form_of(body: Json, api: Api | None = None) -> str | None:
    if body.get("messages") is not None:
        is_converses = api is CONVERSE or is_converse(body)
        return _CONVERSE if is_converses else MESSAGES if is_messages(body) else CHAT
    if api is responses.RESPONSES or (not api and is_responses(body)):
        return RESPONSES
    if isinstance(body.get("contents"), list | dict):
        return _GEMINI
    if isinstance(body.get("prompt"), str) and api:
        return _COMPLETIONS
    return next((a.provider for a in registry.APIS if a.read_logged(body)), None)


def _current(message: Any) -> Any:
    """Without the spellings of the older function calling, and of Ollama."""
    match message:
        case {"role": "function"}:
            return message | {"role": "tool"}
        case {"function_call": {"name": name, **call}}:
            calls = [call_of(None, name, call.get("arguments"))]
            return given(message, "function_call") | {"tool_calls": calls}
        case {"tool_calls": [{"function": {"arguments": dict()}}, *_] as calls}:
            functions = ((call.get("id"), call["function"]) for call in calls)
            calls = [call_of(id, f["name"], f["arguments"]) for id, f in functions]
            return message | {"tool_calls": calls}
    return message


def _read_chat(body: Json) -> tuple[list[Json], Json]:
    messages, options = next(filter(None, (api.read_logged(body) for api in registry.APIS)))
    if not isinstance(messages, list):
        raise InvalidRequest("a request needs 'messages', a list")
    if "functions" in options:
        options["tools"] = [{"type": "function", "function": f} for f in options.pop("functions")]
    return list(map(_current, messages)), options


def _lifetime_seconds(body: Json) -> float:
    """The longest that the request asks for anywhere."""
    parts = parts_of([body, *(body.get("tools") or ()), *(body.get("messages") or ())])
    marks = [part.get("cache_control") for part in (*parts, *parts_of(body.get("system")))]
    asked = [m.get("ttl") for m in (*marks, body.get("prompt_cache_options")) if type(m) is dict]
    asked.append(_RETENTIONS.get(str(body.get("prompt_cache_retention"))))
    found = (_DURATION.fullmatch(str(ttl)) for ttl in asked if ttl)
    return max((int(t[1]) * {"m": 60, "h": 3600}[t[2]] for t in found if t), default=0)


def prompt_tokens(usage: object) -> int:
    """Anthropic's count leaves out what its cache read and wrote; the others' do not."""
    if not isinstance(usage, dict):
        return 0
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    whole = usage.get("prompt_tokens") or usage.get("promptTokenCount")
    counts: list[Any] = [whole] if whole else [usage.get(name) for name in names]
    return sum(int(float(count)) for count in counts if _COUNT.fullmatch(str(count)))


def read_body(
    body: Json, reading: Reading, response: object = None, api: Api | None = None, **known: Any
) -> Logged:
    """`known` has the fields of `Logged` that the log gives apart from the body."""
    reply = response if isinstance(response, dict) else {}
    form = form_of(body, api)
    if form is None:
        raise InvalidRequest(
            f"a request needs 'messages' or 'input', and has {sorted(body)!r:.200}"
        )
    if form == MESSAGES:
        messages, options = read_messages(body)
    elif form == RESPONSES:
        messages, options = read_responses(body, reply, reading)
    elif form == _GEMINI:
        messages, options = read_gemini(body)
    elif form == _CONVERSE:
        messages, options = read_converse(body)
    elif form == _COMPLETIONS:
        asked = [{"role": "user", "content": body["prompt"]}]
        messages, options = read_messages(given(body, "prompt") | {"messages": asked})
    else:
        messages, options = _read_chat(body)
    for name in (name for name in _OTHER_TEXTS if options.get(name)):
        reading.notes[f"Counted without {name!r}, which is no field of {form}"] += 1
    if options.get("max_tokens") == 0:  # it was sent to warm the provider's cache
        del options["max_tokens"]
    logged = Logged(
        messages,
        given(options, *_NO_OPTIONS),
        str(body.get("model") or body.get("modelId") or "").strip(),
        seconds(reply.get("created") or reply.get("created_at")),
        prompt_tokens(reply.get("usage") or reply.get("usageMetadata")),
        _lifetime_seconds(body),
    )
    return logged._replace(**{name: value for name, value in known.items() if value})


def _is_response(entry: Json) -> bool:
    is_message = entry.get("type") == "message" and "stop_reason" in entry
    is_openais = entry.get("object") in ("response", "chat.completion")
    return (is_message or is_openais) and not entry.keys() & {"input", "messages"}


def _unwrapped(holder: Any) -> Any:
    """A log may keep a request or a response as text, and with its address or its status."""
    while isinstance(holder, dict) and not holder.keys() & {"messages", "input", "contents"}:
        if (inner := holder.get("body") or holder.get("request")) is None:
            break
        holder = inner
        with suppress(ValueError):
            holder = parsed(inner)
    return holder


class Bodies(Reader):
    """A request is held back for one entry, which may be its response."""

    name = f"{CHAT}, {MESSAGES}, {RESPONSES}, {_GEMINI} and {_CONVERSE} requests"
    holds_back = True

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._held: tuple[Json, Logged] | None = None

    def claims(self, entry: Json) -> bool:
        return _is_response(entry) or self.name_for(entry) is not None

    def name_for(self, entry: Json) -> str | None:
        body = _unwrapped(entry)
        return form_of(body) if isinstance(body, dict) else None

    def read(self, entry: Json) -> Iterator[Logged]:
        if _is_response(entry):
            if held := self._held:
                self._held = None
                yield read_body(held[0], self.reading, entry, time=held[1].time)
            else:
                self.skip("responses that follow no request")
            return
        body, time = _unwrapped(entry), 0.0
        for name in (name for name in _TIMES if entry.get(name)):
            try:
                time = time or seconds(entry[name])
                body = given(body, name)
            except InvalidRequest:
                self.reading.notes[f"Taken to have no time, since {name!r} is no ISO date"] += 1
        if "messages" not in body and "embed" in str(body.get("model")):
            self.skip("requests that ask for no text, such as embeddings")
            return
        response = _unwrapped(entry.get("response"))
        if response is None and entry.keys() & {"output", "usage"}:
            response = given(entry, *_TIMES) | {"id": entry.get("response_id") or entry.get("id")}
        logged = read_body(body, self.reading, response, time=time)
        check(logged)
        yield from self.finish()
        self._held = body, logged

    def finish(self) -> Iterable[Logged]:
        held, self._held = self._held, None
        return [held[1]] if held else ()
