"""A Responses request as a chat."""

from __future__ import annotations

from typing import Any

import orjson

from continuum.wire.api import Json, Refusal
from continuum.wire.parts import tool_call
from continuum.wire.served.chat import logprob_options
from continuum.wire.served.reading import (
    add_text,
    assistant_turn,
    content_of,
    expect,
    function_tool,
    image_part,
    objects,
    options_of,
    reading,
    refuse_tool,
    text_part,
)

_TRANSLATED = (
    *("input", "instructions", "max_output_tokens", "reasoning", "text", "top_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls", "include", "previous_response_id"),
)
_OF_OPENAI = ("background", "conversation", "prompt")
_UNUSED = (
    *("store", "metadata", "client_metadata", "user", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("truncation", "max_tool_calls", "context_management", "storage_routing"),
)
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""The parameters of the function that stands for a custom tool."""


def items_of(body: Json) -> list[Json]:
    with reading("input"):
        given = body["input"]
        return [{"role": "user", "content": given}] if isinstance(given, str) else objects(given)


def read_chat(body: Json) -> tuple[list[Json], Json]:
    """The messages and the options."""
    for name in _OF_OPENAI:
        if body.get(name):
            raise Refusal(400, f"{name} rests on state at OpenAI, and cannot be served", name)
    options = options_of(body, (*_TRANSLATED, *_OF_OPENAI, *_UNUSED)) | _tools(body)
    if (limit := body.get("max_output_tokens")) is not None:
        if type(limit) is not int or (limit < 1 and limit != -1):
            message = "max_output_tokens must be at least 1, or -1 for no limit"
            raise Refusal(400, message, "max_output_tokens")
        options["max_tokens"] = limit
    with reading("reasoning"):
        if effort := expect(body.get("reasoning") or {}, dict).get("effort"):
            options["reasoning_effort"] = effort
    with reading("text"):
        wanted = dict(expect(expect(body.get("text") or {}, dict).get("format") or {}, dict))
        if wanted and (kind := wanted.pop("type")) != "text":
            options["response_format"] = {"type": kind} | ({kind: wanted} if wanted else {})
    with reading("include"):
        is_scored = "message.output_text.logprobs" in expect(body.get("include") or [], list)
    options |= logprob_options(is_scored, body.get("top_logprobs") or 0, "top_logprobs")

    with reading("instructions"):
        system = expect(body.get("instructions") or "", str)
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for index, item in enumerate(items_of(body)):
        with reading(f"input[{index}]"):
            _add_item(messages, item)
    if not messages:
        raise Refusal(400, "input is empty", "input")
    return messages, options


def _tools(body: Json) -> Json:
    with reading("tools"):
        given = objects(body.get("tools") or [])
    tools = []
    for index, tool in enumerate(given):
        if tool.get("type") not in ("function", "custom"):
            raise refuse_tool(tool, f"tools[{index}]")
        with reading(f"tools[{index}]"):
            tools.append(_function(tool))
    with reading("tool_choice"):
        match choice := body.get("tool_choice") or "auto":
            case {"type": "function" | "custom", "name": name}:
                choice = {"type": "function", "function": {"name": name}}
            case {"type": "allowed_tools", "mode": mode, "tools": allowed}:
                names = [tool["name"] for tool in objects(allowed)]
                choice, tools = mode, [tool for tool in tools if tool["function"]["name"] in names]
            case _ if choice not in ("auto", "none", "required"):
                raise ValueError("it must be auto, none, required, a function or allowed_tools")
    options: Json = {"tools": tools} if tools else {}
    if choice != "auto" and (tools or choice != "none"):
        options["tool_choice"] = choice
    if tools and body.get("parallel_tool_calls") not in (None, True):
        options["parallel_tool_calls"] = body["parallel_tool_calls"]
    return options


def _function(tool: Json) -> Json:
    if tool["type"] == "function":
        return function_tool(tool, tool.get("parameters"))
    grammar = expect(tool.get("format") or {}, dict).get("definition")
    told = (tool.get("description"), grammar and f"The input follows this grammar:\n{grammar}")
    return function_tool(tool | {"description": "\n".join(filter(None, told))}, _FREE_TEXT)


def _add_item(messages: list[Json], item: Json) -> None:
    match item.get("type") or "message":
        case "message" if item["role"] == "assistant":
            for part in _parts(item["content"]):
                add_text(assistant_turn(messages), "content", part["text"])
        case "message" if item["role"] in ("user", "system", "developer"):
            messages.append({"role": item["role"], "content": content_of(_parts(item["content"]))})
        case "message":
            raise ValueError("its role must be user, assistant, system or developer")
        case "reasoning":
            for part in objects(item.get("content") or item.get("summary") or []):
                add_text(assistant_turn(messages), "reasoning_content", part["text"])
        case "function_call" | "custom_tool_call" as kind:
            is_custom = kind == "custom_tool_call"
            given = (
                orjson.dumps({"input": item["input"]}).decode() if is_custom else item["arguments"]
            )
            call = tool_call(item["call_id"], item["name"], expect(given, str))
            assistant_turn(messages).setdefault("tool_calls", []).append(call)
        case "function_call_output" | "custom_tool_call_output":
            content = content_of(_parts(item["output"]))
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
        case other:
            raise ValueError(f"a served model cannot read an item of type {other!r:.80}")


def _parts(content: Any) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else [*map(_part, objects(content))]


def _part(part: Json) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "text"}:
            return text_part(part["text"])
        case {"type": "refusal"}:
            return text_part(part["refusal"])
        case {"type": "input_image", "image_url": str(url)}:
            return image_part(url)
    raise ValueError(f"a served model cannot read this part of type {part['type']!r:.80}")
