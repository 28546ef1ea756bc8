"""Anthropic's Messages. What is already in OpenAI's form, as gateways mix them, stays so."""

from __future__ import annotations

from typing import Any

from continuum.reporting.logs.reader import (
    call_of,
    given,
    image_part,
    result_of,
    text_part,
    tool_of,
    turn,
)
from continuum.wire.api import Json

_FIELDS = ("system", "stop_sequences", "anthropic_version")
_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def is_messages(body: Json) -> bool:
    """With none of these signs, a request reads the same in both forms."""
    blocks = (b for message in _objects(body["messages"]) for b in _objects(message.get("content")))
    return (
        any(body.get(name) is not None for name in _FIELDS)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _BLOCKS or "source" in block for block in blocks)
    )


def _part(block: Json) -> Json:
    match block:
        case {"type": "text"}:
            return text_part(block["text"])
        case {"type": "image", "source": {"media_type": kind, "data": data}}:
            return image_part(f"data:{kind};base64,{data}")
        case {"type": "image", "source": {"url": url}}:
            return image_part(url)
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return text_part(text)
        case {"type": "document", "source": source} if source["type"] != "content":
            return {"type": "file", "file": source}
    return block


def _content(content: Any) -> Any:
    return list(map(_part, content)) if isinstance(content, list) else content


def read_message(message: Json) -> list[Json]:
    if not isinstance(message.get("content"), list):
        return [message]
    parts, calls, results, thought = [], [*(message.get("tool_calls") or ())], [], ""
    for block in message["content"]:
        match block["type"]:
            case "tool_use":
                calls.append(call_of(block.get("id"), block["name"], block.get("input")))
            case "tool_result":
                content = _content(block.get("content") or "")
                results.append(result_of(block.get("tool_use_id"), content))
            case "thinking" | "redacted_thinking":
                thought += block.get("thinking") or ""
            case _:
                parts.append(_part(block))
    *others, last = turn(message["role"], parts, calls, results)
    return [*others, message | last | ({"reasoning_content": thought} if thought else {})]


def read_tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        return tool
    return tool_of(tool["name"], tool.get("description"), tool["input_schema"])


def read_messages(body: Json) -> tuple[list[Json], Json]:
    options = given(body, "messages", "system", "anthropic_version")
    if "stop_sequences" in options:
        options["stop"] = options.pop("stop_sequences")
    if "tools" in options:
        options["tools"] = list(map(read_tool, options["tools"]))
    match options.get("tool_choice"):
        case {"type": "tool", "name": name}:
            options["tool_choice"] = {"type": "function", "function": {"name": name}}
        case {"type": kind} if kind in _CHOICES:
            options["tool_choice"] = _CHOICES[kind]
    system = [{"role": "system", "content": _content(body["system"])}] if body.get("system") else []
    return system + [each for m in body["messages"] for each in read_message(m)], options
