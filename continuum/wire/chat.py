"""OpenAI's chat completions and text completions, as compatible servers also speak them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import Api, Json, StreamError
from continuum.wire.merging import merge
from continuum.wire.parts import names_a_file
from continuum.wire.served.chat import ChatTranslation
from continuum.wire.sse import DONE, Events

_JOINED = ("text", "logprobs")
"""Of a choice's own fields, those that come piece by piece."""
_FAILURES = ("error", "abort")
FINISHED = frozenset(
    {"stop", "length", "tool_calls", "function_call", "content_filter", "model_length"}
    | {"eos", "eos_token", "end_turn", "endoftext", "stop_sequence", "max_tokens", "tool_use"}
    | {"complete", "finish", "stop_criteria_met", "tool_call"}
)
"""The reasons, in lower case, that OpenAI and other servers give for a reply that did not fail."""


def _text(content: object) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content if isinstance(content, str) else ""


def _reasoning(message: Json) -> str:
    return _text(message.get("reasoning_content") or message.get("reasoning"))


class ChunkAssembler:
    def __init__(self) -> None:
        self.response: Json = {"choices": []}
        self.has_ended = False
        self._choices: dict[int, Json] = {}
        self._given_indexes: dict[int, list[int | None]] = {}
        """For each choice, the `index` that the server gave to each of its tool calls."""

    def push(self, data: str) -> Delta:
        """Of the first choice."""
        if data.startswith(DONE):
            self._end()
            return Delta()
        first: Json = {}
        chunk = orjson.loads(data)
        if chunk.get("error"):
            raise StreamError(chunk)
        for piece in chunk.pop("choices", None) or ():
            index = piece.get("index") or 0
            if not (choice := self._choices.get(index)):
                choice = self._choices[index] = {"index": index}
                self.response["choices"].append(choice)
            if "delta" in piece or "text" not in piece:  # some servers send both
                said = piece.pop("delta", None) or {}
                pieces = said.pop("tool_calls") if said.get("tool_calls") else ()
                if (message := choice.get("message")) and message["role"]:
                    merge(message, said)
                else:
                    merge(choice, {"message": {"role": "assistant", **said}})
                if pieces:
                    said["tool_calls"] = [self._add_to_call(choice, one) for one in pieces]
            else:
                said = {"content": piece["text"]}
            if "text" in piece or piece.get("logprobs") is not None:
                merge(choice, {name: piece.pop(name) for name in _JOINED if name in piece})
            _update(choice, piece)
            if index == 0:
                first = said
        chunk.pop("obfuscation", None)
        _update(self.response, chunk)
        calls = tuple(first.get("tool_calls") or ())
        return Delta(_text(first.get("content")), _reasoning(first), calls)

    def _add_to_call(self, choice: Json, piece: Json) -> Json:
        """Returns the piece with its call's position as its `index`, which not all servers give."""
        calls = choice["message"]["tool_calls"] = choice["message"].get("tool_calls") or []
        indexes = self._given_indexes.setdefault(choice["index"], [])
        index, id = piece.pop("index", None), piece.get("id")
        fitting = [n for n, given in enumerate(indexes) if index in (None, given)]
        named = [n for n in fitting if id and calls[n].get("id") == id]
        position = (named or fitting or [len(calls)])[-1]
        is_certain = bool(named) and index is not None
        if not fitting or (not is_certain and _begins_another(calls[position], piece)):
            position = len(calls)
            calls.append({})
            indexes.append(index)
        merge(calls[position], piece)
        return {**piece, "index": position}

    def _end(self) -> None:
        self.has_ended = True
        self.response["choices"] = [choice for _, choice in sorted(self._choices.items())]
        if self.response.get("object") != "text_completion":
            self.response["object"] = "chat.completion"


def _begins_another(call: Json, piece: Json) -> bool:
    """It has another id, or names a function when the call's arguments are whole."""
    if call.get("id") and piece.get("id") and call["id"] != piece["id"]:
        return True
    held, new = call.get("function") or {}, piece.get("function") or {}
    if (
        new.get("name")
        and held.get("name")
        and (new["name"] != held["name"] or new.get("arguments"))
    ):
        with suppress(ValueError):
            return isinstance(orjson.loads(held.get("arguments") or ""), dict)
    return False


def _names_its_calls(choice: Json) -> bool:
    calls = (choice.get("message") or {}).get("tool_calls") or ()
    return all((call.get("function") or call.get("custom") or {}).get("name") for call in calls)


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


def _wants_usage(body: Json) -> bool:
    options = body.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


def _options(body: Json, prompt_field: str) -> Json:
    others = (prompt_field, "model", "stream", "stream_options")
    return {name: value for name, value in body.items() if value is not None and name not in others}


class Chat(Api):
    provider, route = "openai", "/chat/completions"
    framing, assembler, last_event = Events, ChunkAssembler, DONE

    def rests_on_state(self, body: Json) -> bool:
        messages = body.get("messages") or ()
        tools = (tool for holder in (body, *messages) for tool in holder.get("tools") or ())
        return (
            any(body.get(name) is not None for name in ("web_search_options", "data_sources"))
            or any(body.get(name) for name in ("plugins", "search_parameters", "enable_search"))
            or str(body.get("model")).endswith(":online")
            or any(tool.get("type", "function") not in ("function", "custom") for tool in tools)
            or any(message.get("audio") for message in messages)
            or names_a_file(messages)
        )

    def read_logged(self, entry: Json) -> tuple[object, Json] | None:
        is_batch_line = "messages" not in entry and isinstance(entry.get("body"), dict)
        body = entry["body"] if is_batch_line else entry
        return (body["messages"], _options(body, "messages")) if "messages" in body else None

    def translate(self, body: Json, model: str) -> ChatTranslation:
        return ChatTranslation(body, self.prompt_field, _wants_usage(body))

    def with_usage(self, body: Json) -> Json | None:
        given = body.get("stream_options") or {}
        if _wants_usage(body) or not isinstance(given, dict):
            return None
        return {**body, "stream_options": {**given, "include_usage": True}}

    def refuses_usage(self, status: int, content: bytes) -> bool:
        return status in (400, 422) and b"stream_options" in content

    def is_usage(self, data: str) -> bool:
        chunk = orjson.loads(data) if '"prompt_tokens"' in data else {}
        return bool(chunk.get("usage")) and not chunk.get("choices")

    def has_reason(self, response: Json) -> bool:
        choices = response["choices"]
        return bool(choices) and all(choice.get("finish_reason") for choice in choices)

    def read_reply(self, response: Json) -> Reply:
        first = response["choices"][0]
        if response.get("error") or any(
            c.get("finish_reason") in _FAILURES for c in response["choices"]
        ):
            raise ValueError("the response reports an error")
        message = first["message"] if "message" in first else {"content": first["text"]}
        carried = {n: message[n] for n in ("refusal", "reasoning_details") if message.get(n)}
        if message.get("reasoning") and not message.get("reasoning_content"):
            carried["reasoning"] = message["reasoning"]
        return Reply(
            text=_text(message.get("content")),
            reasoning=_reasoning(message) or None,
            tool_calls=message.get("tool_calls") or [],
            usage=_usage(response),
            finish_reason=first.get("finish_reason") or "unknown",
            message_fields=carried or None,
            raw=response,
        )

    def is_finished(self, response: Json) -> bool:
        return all(
            str(choice.get("finish_reason")).lower() in FINISHED and _names_its_calls(choice)
            for choice in response["choices"]
        )

    def render_stream(self, response: Json, body: Json) -> Iterator[object]:
        head = {name: value for name, value in response.items() if name not in ("choices", "usage")}
        if head.get("object") != "text_completion":
            head["object"] = "chat.completion.chunk"
        for position, choice in enumerate(response["choices"]):
            going = {"index": choice.get("index", position), "finish_reason": None}
            last = {name: value for name, value in choice.items() if name != "message"}
            if "message" in choice:
                for delta in _deltas(choice["message"]):
                    yield {**head, "choices": [{**going, "delta": delta}]}
                last["delta"] = {}
            yield {**head, "choices": [{**going, **last}]}
        if _wants_usage(body) and response.get("usage"):
            yield {**head, "choices": [], "usage": response["usage"]}
        yield DONE

    def as_hit(self, response: Json) -> Json:
        if not (usage := response.get("usage")):
            return response
        details = usage.get("prompt_tokens_details") or {}
        details = {**details, "cached_tokens": usage.get("prompt_tokens", 0)}
        return {**response, "usage": {**usage, "prompt_tokens_details": details}}


class Completions(Chat):
    route, kind, prompt_field = "/completions", "prompt", "prompt"


CHAT, COMPLETIONS = Chat(), Completions()
