"""Reads a client's request. What is wrong with it is refused by the name of its field."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from continuum.wire.api import MALFORMED, Json, Refusal

T = TypeVar("T")
_KINDS = {str: "text", list: "a list", dict: "an object", int: "an integer"}


@contextmanager
def reading(field: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed: {error}"
        raise Refusal(400, f"{field} {problem:.300}", field) from None


def expect(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{_KINDS[kind]} should stand in place of {value!r:.80}")
    return value


def objects(value: Any) -> list[Json]:
    return [expect(each, dict) for each in expect(value, list)]


def options_of(body: Json, others: Collection[str]) -> Json:
    """With the providers' default, so a request with no temperature is sampled."""
    others = {*others, "model", "stream", "stream_options"}
    given = {name: value for name, value in body.items() if value is not None}
    return {"temperature": 1} | {name: given[name] for name in given if name not in others}


def function_tool(tool: Json, parameters: object) -> Json:
    function = {"name": tool["name"], "description": tool.get("description")}
    function |= {"parameters": parameters, "strict": tool.get("strict") or None}
    return {"type": "function", "function": {n: v for n, v in function.items() if v is not None}}


def refuse_tool(tool: Json, field: str) -> Refusal:
    return Refusal(
        400,
        f"{field} has the type {tool.get('type')!r:.80}; a served model takes only tools that "
        "the request describes and the client runs",
        field,
    )


def content_of(parts: list[Json]) -> str | list[Json]:
    """One text is spelled as a chat would spell it, so that the APIs share their replies."""
    if len(parts) > 1 or (parts and parts[0]["type"] != "text"):
        return parts
    return parts[0]["text"] if parts else ""


def text_part(text: object) -> Json:
    return {"type": "text", "text": expect(text, str)}


def image_part(url: object) -> Json:
    return {"type": "image_url", "image_url": {"url": expect(url, str)}}


def assistant_turn(messages: list[Json]) -> Json:
    """The last message, or a new one. A turn's thoughts, texts and calls arrive one by one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def add_text(turn: Json, field: str, text: object) -> None:
    if expect(text, str):
        turn[field] = f"{turn.get(field, '')}{text}"
