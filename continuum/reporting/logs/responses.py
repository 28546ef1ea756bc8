"""OpenAI's Responses."""

from __future__ import annotations

from typing import Any

from continuum.reporting.logs.reader import (
    Reading,
    as_text,
    call_of,
    given,
    image_part,
    join_replies,
    keyword,
    result_of,
    text_part,
    tool_of,
)
from continuum.wire.api import Json

_SIGNS = ("model", "instructions", "previous_response_id", "tools", "max_output_tokens")
_NO_OPTIONS = ("input", "instructions", "previous_response_id", "store", "include", "text")


def is_responses(body: Json) -> bool:
    """Data sets have an `input` too."""
    match body.get("input"):
        case [{"role": _} | {"type": _}, *_]:
            return True
        case str() | []:
            return "instruction" not in body and any(name in body for name in _SIGNS)
    return False


def _part(part: Json) -> Json:
    match part["type"]:
        case "input_text" | "output_text" | "text":
            return text_part(part["text"])
        case "refusal":
            return text_part(part["refusal"])
        case "input_image":
            return image_part(part.get("image_url") or part["file_id"])
        case "input_file":
            return {"type": "file", "file": given(part, "type")}
    return part


def _content(content: Any) -> Any:
    return list(map(_part, content)) if isinstance(content, list) else as_text(content or "")


def read_item(item: Json) -> list[Json]:
    kind = keyword(item.get("type") or "message")
    if kind == "message":
        own = given(item, "type", "id", "status", "phase")
        return [own | {"role": item["role"], "content": _content(item.get("content"))}]
    if kind == "reasoning":
        return []
    if kind.endswith("_output"):
        return [result_of(item.get("call_id"), _content(item.get("output")))]
    if kind.endswith("_call"):
        fields = (item.get(name) for name in ("arguments", "input", "action", "operation"))
        call = call_of(
            item.get("call_id"), item.get("name") or kind, next(filter(None, fields), {})
        )
        return [{"role": "assistant", "content": "", "tool_calls": [call]}]
    return [{"role": "user", "content": [given(item, "encrypted_content")]}]


def read_tool(tool: Json) -> Json:
    if tool.get("type", "function") != "function" or "function" in tool:
        return tool
    return tool_of(tool["name"], tool.get("description"), tool.get("parameters"))


def read_responses(body: Json, response: Json, reading: Reading) -> tuple[list[Json], Json]:
    """A child gets its parent's input and output, but not its instructions."""
    items = body.get("input") or []
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    own = [message for item in items for message in read_item(item)]
    parent = body.get("previous_response_id")
    is_orphan = parent and not reading.responses.get(parent)
    refers = any(item.get("type") == "item_reference" for item in items)
    if is_orphan or refers or body.get("conversation") or body.get("prompt"):
        reading.notes["Counted without the earlier turns or prompt that the provider holds"] += 1
    messages = join_replies([*reading.responses.messages(parent), *own])
    if response.get("id") and isinstance(response.get("output"), list):
        said = [message for item in response["output"] for message in read_item(item)]
        reading.responses.put(response["id"], parent, own + said)

    options = given(body, *_NO_OPTIONS)
    if "max_output_tokens" in options:
        options["max_tokens"] = options.pop("max_output_tokens")
    if "tools" in options:
        options["tools"] = list(map(read_tool, options["tools"]))
    match options.get("tool_choice"):
        case {"type": "function", "name": name}:
            options["tool_choice"] = {"type": "function", "function": {"name": name}}
    match body.get("text"):
        case {"format": {"type": "json_schema", **schema}}:
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        case {"format": {"type": "json_object"} as plain}:
            options["response_format"] = plain
    if instructions := body.get("instructions"):
        messages.insert(0, {"role": "system", "content": instructions})
    return messages, options
