"""Gemini's generateContent, whose fields have two spellings."""

from __future__ import annotations

from typing import Any

from pydantic.alias_generators import to_camel, to_snake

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


def _camel(fields: Json) -> Json:
    return {to_camel(name) if "_" in name else name: v for name, v in given(fields).items()}


def _turn(content: Any, role: str | None = None) -> list[Json]:
    content = {"parts": [{"text": content}]} if isinstance(content, str) else content
    parts, calls, results = [], [], []
    for part in map(_camel, content["parts"]):
        if call := part.get("functionCall"):
            calls.append(call_of(call.get("id"), call["name"], call.get("args")))
        elif result := part.get("functionResponse"):
            results.append(result_of(result.get("id"), as_text(result.get("response"))))
        elif media := part.get("inlineData") or part.get("fileData"):
            parts.append({"type": "file", "file": media})
        elif not part.get("thought"):
            parts.append(text_part(part["text"] if "text" in part else as_text(part)))
    role = role or ("assistant" if content.get("role") == "model" else "user")
    return turn(role, parts, calls, results)


def _tools(tool: Json) -> list[Json]:
    if "functionDeclarations" not in tool:
        return [{"type": to_snake(name)} for name in tool]
    return [
        tool_of(f["name"], f.get("description"), f.get("parameters", f.get("parametersJsonSchema")))
        for f in map(_camel, tool["functionDeclarations"])
    ]


def read_gemini(body: Json) -> tuple[list[Json], Json]:
    options = _camel(body)
    contents, system = options.pop("contents"), options.pop("systemInstruction", None)
    messages = _turn(system, "system") if system else []
    for content in contents if isinstance(contents, list) else [contents]:
        messages += _turn(content)
    if "tools" in options:
        options["tools"] = [each for tool in options["tools"] for each in _tools(_camel(tool))]
    options["temperature"] = options.get("generationConfig", {}).get("temperature")
    return messages, options
