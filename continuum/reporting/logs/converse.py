"""Bedrock's Converse, whose blocks have a field in place of a type."""

from __future__ import annotations

from continuum.reporting.logs.reader import (
    as_text,
    call_of,
    given,
    result_of,
    text_part,
    tool_of,
    turn,
)
from continuum.wire.api import Json


def is_converse(body: Json) -> bool:
    match body["messages"]:
        case [{"content": [dict(block), *_]}, *_] if "type" not in block:
            return any(name in body for name in ("modelId", "inferenceConfig", "toolConfig"))
    return False


def _part(block: Json) -> Json:
    if block.keys() & {"image", "document", "video", "audio"}:
        return {"type": "file", "file": block}
    return text_part(as_text(block.get("text", block.get("json", block))))


def _turn(role: str, blocks: list[Json]) -> list[Json]:
    parts, calls, results = [], [], []
    for block in blocks:
        if call := block.get("toolUse"):
            calls.append(call_of(call["toolUseId"], call["name"], call.get("input")))
        elif result := block.get("toolResult"):
            results.append(result_of(result["toolUseId"], list(map(_part, result["content"]))))
        elif not block.keys() & {"cachePoint", "reasoningContent"}:
            parts.append(_part(block))
    return turn(role, parts, calls, results)


def read_converse(body: Json) -> tuple[list[Json], Json]:
    messages = _turn("system", body["system"]) if body.get("system") else []
    for message in body["messages"]:
        messages += _turn(message["role"], message["content"])
    options = given(body, "messages", "system", "toolConfig", "modelId")
    tools = (body.get("toolConfig") or {}).get("tools", ())
    if specs := [tool["toolSpec"] for tool in tools if "toolSpec" in tool]:
        options["tools"] = [
            tool_of(spec["name"], spec.get("description"), spec["inputSchema"]["json"])
            for spec in specs
        ]
    options["temperature"] = options.get("inferenceConfig", {}).get("temperature")
    return messages, options
