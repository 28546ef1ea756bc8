"""OpenAI's chat completions and text completions, as compatible servers also speak them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.dialect import Dialect, Json, StreamError, event, names_a_file

DONE = "[DONE]"
_LABELS = frozenset({"role", "id", "type", "name", "format"})
"""Some servers repeat these in every chunk, where other strings come piece by piece."""
_JOINED = ("text", "logprobs")
"""Of a choice's own fields, those that come piece by piece."""
_FAILURES = ("error", "abort")


def _merge(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        held = whole.get(name)
        if isinstance(value, str) and held is not None:
            if name not in _LABELS or not held or (name == "name" and value != held):
                whole[name] = held + value
        elif isinstance(value, list):
            whole[name] = held if isinstance(held, list) else []
            _merge_items(whole[name], value)
        elif held is None:
            whole[name] = copy.deepcopy(value) if isinstance(value, dict) else value
        elif isinstance(value, dict):
            _merge(held, value)
        elif value is not None:
            whole[name] = value


def _merge_items(items: list[Any], pieces: list[Any]) -> None:
    for piece in pieces:
        index = piece.get("index") if isinstance(piece, dict) else None
        earlier = (item for item in reversed(items) if item.get("index") == index)
        held = None if index is None else next(earlier, None)
        if held is None or any(_differs(held, piece, name) for name in ("id", "type")):
            items.append(copy.deepcopy(piece))
        else:
            _merge(held, piece)


def _differs(held: Json, piece: Json, name: str) -> bool:
    return bool(held.get(name) and piece.get(name) and held[name] != piece[name])


def _text(content: object) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content if isinstance(content, str) else ""


def _reasoning(message: Json) -> str:
    return _text(message.get("reasoning_content") or message.get("reasoning"))


class ChunkAssembler:
    """A chunk comes for each token, and all but its delta mostly repeats the one before."""

    def __init__(self) -> None:
        self.response: Json = {"choices": []}
        self.has_ended = False
        self._choices: dict[int, Json] = {}
        self._last_chunk: Json | None = None
        self._last_piece: Json | None = None

    def push(self, data: str) -> Delta:
        said = self.add(data)
        calls = tuple(said.get("tool_calls") or ())
        return Delta(_text(said.get("content")), _reasoning(said), calls)

    def add(self, data: str) -> Json:
        """Returns the first choice's delta."""
        first: Json = {}
        if data.startswith(DONE):
            self._end()
            return first
        chunk = orjson.loads(data)
        if chunk.get("error"):
            raise StreamError(chunk)
        for piece in chunk.pop("choices", None) or ():
            index = piece.get("index") or 0
            choice = self._choices.get(index) or self._choices.setdefault(index, {"index": index})
            if "delta" in piece or "text" not in piece:  # some servers send both
                said = piece.pop("delta", None) or {}
                if (message := choice.get("message")) and message["role"]:
                    _merge(message, said)
                else:
                    _merge(choice, {"message": {"role": "assistant", **said}})
            else:
                said = {"content": piece["text"]}
            if "text" in piece or piece.get("logprobs") is not None:
                _merge(choice, {name: piece.pop(name) for name in _JOINED if name in piece})
            if piece != self._last_piece:
                self._last_piece = piece
                _update(choice, piece)
            if index == 0:
                first = said
        chunk.pop("obfuscation", None)
        if chunk != self._last_chunk:
            self._last_chunk = chunk
            _update(self.response, chunk)
        return first

    def _end(self) -> None:
        self.has_ended = True
        self.response["choices"] = [choice for _, choice in sorted(self._choices.items())]
        if self.response.get("object") != "text_completion":
            self.response["object"] = "chat.completion"
        for choice in self._choices.values():
            if not choice.get("finish_reason"):
                raise ValueError("the stream ended with no finish_reason")
            for call in choice.get("message", {}).get("tool_calls") or ():
                call.pop("index", None)


def _update(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        if value or not whole.get(name):
            whole[name] = value


def _usage(response: Json) -> Json:
    given = response.get("usage") or {}
    details = given.get("prompt_tokens_details") or {}
    cached = (
        details.get("cached_tokens")
        or given.get("prompt_cache_hit_tokens")  # DeepSeek
        or (response.get("timings") or {}).get("cache_n")  # llama.cpp
        or 0
    )
    counts = int(given.get("prompt_tokens") or 0), int(given.get("completion_tokens") or 0)
    details = {**details, "cached_tokens": int(cached)}
    return {**given, **usage_of(*counts), "prompt_tokens_details": details}


def reply_of(response: Json) -> Reply:
    first = response["choices"][0]
    if response.get("error") or any(
        c.get("finish_reason") in _FAILURES for c in response["choices"]
    ):
        raise ValueError("the response reports an error")
    message = first["message"] if "message" in first else {"content": first["text"]}
    carried = {n: message[n] for n in ("refusal", "reasoning_details") if message.get(n)}
    return Reply(
        text=_text(message.get("content")),
        reasoning=_reasoning(message) or None,
        tool_calls=message.get("tool_calls") or [],
        usage=_usage(response),
        finish_reason=first.get("finish_reason") or "stop",
        message_fields=carried or None,
        raw=response,
    )


def wants_usage(request: Json) -> bool:
    options = request.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


def _deltas(message: Json) -> list[Json]:
    """As OpenAI sends them: the role first, and no text or tool call with it."""
    opening = dict(message)
    rest: list[Json] = []
    if isinstance(text := message.get("content"), str) and text:
        opening["content"] = ""
        rest.append({"content": text})
    if message.get("tool_calls"):
        calls = enumerate(opening.pop("tool_calls"))
        rest += [{"tool_calls": [{**call, "index": index}]} for index, call in calls]
    return [opening, *rest]


def replay(response: Json, request: Json) -> Iterator[bytes]:
    head = {name: value for name, value in response.items() if name not in ("choices", "usage")}
    if head.get("object") != "text_completion":
        head["object"] = "chat.completion.chunk"
    for position, choice in enumerate(response["choices"]):
        going = {"index": choice.get("index", position), "finish_reason": None}
        last = {name: value for name, value in choice.items() if name != "message"}
        if "message" in choice:
            for delta in _deltas(choice["message"]):
                yield event({**head, "choices": [{**going, "delta": delta}]})
            last["delta"] = {}
        yield event({**head, "choices": [{**going, **last}]})
    if wants_usage(request) and response.get("usage"):
        yield event({**head, "choices": [], "usage": response["usage"]})
    yield event(DONE)


def as_hit(usage: Json) -> Json:
    """The usage of a reply for which no token of the prompt was computed."""
    details = usage.get("prompt_tokens_details") or {}
    cached = usage.get("prompt_tokens", 0)
    return {**usage, "prompt_tokens_details": {**details, "cached_tokens": cached}}


def _rests_on_state(request: Json) -> bool:
    messages = request.get("messages") or ()
    return (
        any(request.get(name) is not None for name in ("web_search_options", "data_sources"))
        or any(
            tool.get("type") not in ("function", "custom") for tool in request.get("tools") or ()
        )
        or any(message.get("audio") for message in messages)
        or names_a_file(messages)
    )


CHAT = Dialect(
    "openai",
    "/chat/completions",
    "messages",
    ChunkAssembler,
    reply_of,
    replay,
    _rests_on_state,
    usage_is_optional=True,
    signs_of_end=(DONE.encode(),),
)
COMPLETIONS = replace(CHAT, route="/completions", prompt_field="prompt")
