"""`session.trim`: counts a history's tokens for its model, and cuts it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import orjson

from continuum.calls import Request
from continuum.concurrency import Cancellation
from continuum.errors import InvalidRequest
from continuum.keys import canonical_request, digest
from continuum.masks import Masks
from continuum.masks.texts import Rewriter
from continuum.pieces import MEDIA_TOKENS, PIECE
from continuum.pipeline.call import Call
from continuum.pipeline.inputs import inline_images
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.step import make_context
from continuum.protocols import EngineBackend
from continuum.sizes import check_count
from continuum.trimming import Count, History, trimmed
from continuum.unordered import SEPARATOR, check_part, replace_parts

T = TypeVar("T")

MARGIN = 1.05
"""The estimate is up to 4% under OpenAI's count."""
MESSAGE_TOKENS = 4
MAX_REMEMBERED = 16_384
_MEDIA_FIELDS = (
    *("image_url", "input_audio", "file", "video_url", "file_data", "file_id"),
    *("inline_data", "inlineData", "fileData", "image"),
)
_UNREAD = frozenset(
    {"role", "type", "id", "call_id", "tool_call_id", "tool_use_id", "status", "cache_control"}
    | {"signature", "encrypted_content", "thoughtSignature", "thought_signature"}
    | {"thinking_blocks", "content_blocks", "reasoning_details"}  # copies of its other fields
)
_READ_OPTIONS = ("tools", "system", "instructions", "response_format")


def trim(
    runtime: Runtime,
    messages: Sequence[T],
    max_tokens: int,
    call: Call,
    count: Callable[[list[T]], int] | None,
) -> list[T]:
    """`call` has the model and the options. A model with no backend's prefix is estimated."""
    check_count(max_tokens, "max_tokens")
    if not isinstance(messages, list | tuple):
        raise InvalidRequest(f"messages must be a list, not {messages!r:.80}")
    if count is not None and not callable(count):
        raise InvalidRequest(f"count must be a function of messages, not {count!r:.80}")
    plain = _StandIns(call.mask).rewritten(_plain(messages)) if call.mask else _plain(messages)

    def own_count(places: list[int]) -> int:
        assert count
        return check_count(count([messages[at] for at in places]), "what count returns", 0)

    counter = own_count if count else _counter(runtime, call, plain)
    return [messages[at] for at in trimmed(History(plain), counter, max_tokens)] if plain else []


class _StandIns(Rewriter):
    """A masked value takes a token for each byte, the most that it can, and so moves no cut."""

    def __init__(self, masks: Masks) -> None:
        self._masks = masks

    def text(self, text: str, field: str) -> str:
        for start, end, _ in reversed(self._masks.spans(text)):
            stand_in = "0a0a0a0a" * math.ceil(len(text[start:end].encode()) / 8)
            text = text[:start] + stand_in + text[end:]
        return text


def _plain(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """As JSON. An unordered part is sorted, so that its order moves no cut."""
    plain = orjson.loads(canonical_request("messages", inline_images(messages), {}))["messages"]
    for index, message in enumerate(plain):
        if not isinstance(message, dict):
            raise InvalidRequest(f"messages[{index}] should be an object, not {message!r:.80}")
    joined: list[dict[str, Any]] = replace_parts(
        plain, lambda part: part.get("separator", SEPARATOR).join(sorted(check_part(part)["texts"]))
    )
    return joined


def _counter(runtime: Runtime, call: Call, messages: list[dict[str, Any]]) -> Count:
    options = orjson.loads(call.body)["options"]
    backend = runtime.models.backends.resolve(call.model)[0] if ":" in call.model else None
    keys = [digest(orjson.dumps(message)) for message in messages]
    if not isinstance(backend, EngineBackend):
        fixed = MESSAGE_TOKENS + _estimate([*map(options.get, _READ_OPTIONS)])
        sizes = [
            MESSAGE_TOKENS + _remembered(runtime, key, _estimate, message)
            for key, message in zip(keys, messages, strict=True)
        ]
        return lambda places: math.ceil(MARGIN * (fixed + sum(sizes[at] for at in places)))
    identity = runtime.models.resolve(call.model, runtime.replays_only)[1]
    context = make_context(runtime, call, identity, Cancellation())
    whole = replace(call, body=orjson.dumps({"messages": messages, "options": options})).request()

    def count_exactly(places: list[int]) -> int:
        chosen = [messages[at] for at in places]
        if all(message["role"] in ("system", "developer") for message in chosen):
            chosen.append({"role": "user", "content": ""})  # a template may need one
        request: Request = replace(whole, messages=chosen)
        return backend.count_tokens(request, context)

    def count(places: list[int]) -> int:
        key = digest(identity, call.body, b"".join(keys[at] for at in places))
        return _remembered(runtime, key, count_exactly, places)

    return count


def _remembered(runtime: Runtime, key: bytes, count: Callable[[T], int], what: T) -> int:
    """Each call goes through the whole history again."""
    if (size := runtime.token_counts.get(key)) is None:
        if len(runtime.token_counts) >= MAX_REMEMBERED:
            runtime.token_counts.clear()
        size = runtime.token_counts[key] = count(what)
    return size


def _estimate(value: Any, is_data: bool = False) -> int:
    """Within `is_data`, the arguments of a call or a schema, the model reads the names too."""
    if isinstance(value, list):
        return sum(_estimate(item, is_data) + is_data for item in value)
    if not isinstance(value, dict):
        return 0 if value is None else len(PIECE.findall(str(value)))
    if is_data:
        return sum(_estimate(name) + _estimate(item, True) + 2 for name, item in value.items())
    source = value.get("source")
    is_attached = isinstance(source, dict) and source.get("type") in ("base64", "url", "file")
    if is_attached or any(map(value.get, _MEDIA_FIELDS)):
        return MEDIA_TOKENS
    data = ("input", "args", "response", "parameters", "input_schema", "json_schema")
    return sum(_estimate(item, name in data) for name, item in value.items() if name not in _UNREAD)
