"""A Messages request as a chat."""

from __future__ import annotations

import re
from typing import Any

import orjson

from continuum.calls import is_local
from continuum.wire.api import Json, Refusal
from continuum.wire.parts import tool_call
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
    *("messages", "system", "tools", "tool_choice", "stop_sequences"),
    *("thinking", "output_config", "output_format"),
)
_UNUSED = (
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
    *("context_management", "anthropic_version", "container", "mcp_servers", "thread"),
    *("billing_policy", "fallbacks", "fallback_credit_token", "user_profile_id", "workspace_id"),
    *("resumption", "server_timeout_minutes"),
)
NO_THREAD = "thread_not_found"
"""On this code, Anthropic's SDKs send the whole history again."""
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_EFFORTS = {4096: "low", 16384: "medium"}  # for a budget below so many tokens
_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)+\s*")
"""Claude Code's. It differs in each request, and would leave no prefix to reuse."""


def read_chat(body: Json, model: str) -> tuple[list[Json], Json]:
    """The messages and the options."""
    for name in ("container", "mcp_servers"):
        if body.get(name):
            raise Refusal(400, f"{name} is run by Anthropic, and cannot be served", name)
    with reading("thread"):
        if body.get("thread") and expect(body["thread"], dict)["type"] != "create":
            message = "this server keeps no threads; send the whole history"
            raise Refusal(404, message, "thread", NO_THREAD)
    options = options_of(body, (*_TRANSLATED, *_UNUSED)) | _tools(body) | _output(body, model)
    if body.get("stop_sequences"):
        options["stop"] = body["stop_sequences"]
    messages = _messages(body)
    if messages and (last := messages[-1])["role"] == "assistant" and "tool_calls" not in last:
        if last["content"]:
            options["continue_final_message"] = True
        else:
            messages.pop()
    return messages, options


def wants_thinking(body: Json) -> bool:
    with reading("thinking"):
        return bool(body.get("thinking")) and expect(body["thinking"], dict)["type"] != "disabled"


def _output(body: Json, model: str) -> Json:
    options: Json = {}
    with reading("output_config"):
        config = expect(body.get("output_config") or {}, dict)
        if wanted := config.get("format") or body.get("output_format"):
            described = {"name": "output", "schema": expect(wanted, dict)["schema"]}
            options["response_format"] = {"type": "json_schema", "json_schema": described}
    if wants_thinking(body):
        with reading("thinking"):
            budget = expect(body["thinking"].get("budget_tokens") or max(_EFFORTS), int)
        effort = next((name for limit, name in _EFFORTS.items() if budget < limit), "high")
        effort = config.get("effort") or effort
        options["reasoning_effort"] = effort if effort in ("low", "medium") else "high"
    elif is_local(model):  # a hosted model that cannot think would refuse it
        options["reasoning_effort"] = "none"
    return options


def _tools(body: Json) -> Json:
    options: Json = {}
    with reading("tools"):
        tools = objects(body.get("tools") or [])
    for index, tool in enumerate(tools):
        if tool.get("type") not in (None, "custom"):
            raise refuse_tool(tool, f"tools[{index}]")
        with reading(f"tools[{index}]"):
            options.setdefault("tools", []).append(function_tool(tool, tool["input_schema"]))
    with reading("tool_choice"):
        choice = expect(body.get("tool_choice") or {"type": "auto"}, dict)
        if (kind := choice["type"]) == "tool":
            options["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
        elif kind not in _TOOL_CHOICES:
            raise ValueError("its type must be auto, any, tool or none")
        elif kind == "any" or (kind == "none" and tools):
            options["tool_choice"] = _TOOL_CHOICES[kind]
    if tools and choice.get("disable_parallel_tool_use"):
        options["parallel_tool_calls"] = False
    return options


def _messages(body: Json) -> list[Json]:
    with reading("system"):
        texts = (block["text"] for block in _blocks(body.get("system") or []))
        system = "\n".join(filter(None, (_BILLING_STAMP.sub("", text) for text in texts)))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    with reading("messages"):
        if not (turns := objects(body["messages"])):
            raise ValueError("it is empty")
    for index, turn in enumerate(turns):
        with reading(f"messages[{index}]"):
            role, blocks = turn["role"], _blocks(turn["content"])
            if role == "assistant":
                _add_reply(assistant_turn(messages), blocks)
            elif role in ("user", "system"):
                _add_input(messages, role, blocks)
            else:
                raise ValueError("its role must be user, assistant or system")
    return messages


def _add_reply(turn: Json, blocks: list[Json]) -> None:
    for block in blocks:
        match block["type"]:
            case "text":
                add_text(turn, "content", block["text"])
            case "thinking":
                add_text(turn, "reasoning_content", block["thinking"])
            case "tool_use":
                arguments = orjson.dumps(expect(block["input"], dict)).decode()
                call = tool_call(block["id"], block["name"], arguments)
                turn.setdefault("tool_calls", []).append(call)
            case "redacted_thinking":  # only Anthropic can read it
                pass
            case other:
                raise ValueError(f"a served model cannot read a block of type {other!r:.80}")


def _add_input(messages: list[Json], role: str, blocks: list[Json]) -> None:
    """Turns of one role that follow each other are one turn, as at Anthropic."""
    results = [block for block in blocks if block["type"] == "tool_result"]
    for result in results:
        parts = [*map(_part, _blocks(result.get("content") or []))]
        if result.get("is_error"):
            parts.insert(0, text_part("The tool failed."))
        answer = {"tool_call_id": result["tool_use_id"], "content": content_of(parts)}
        messages.append({"role": "tool", **answer})
    parts = [_part(block) for block in blocks if block["type"] != "tool_result"]
    if parts or not results:
        if messages and messages[-1]["role"] == role:
            parts = [*_blocks(messages.pop()["content"]), *parts]
        messages.append({"role": role, "content": content_of(parts)})


def _blocks(content: Any) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else objects(content)


def _part(block: Json) -> Json:
    match block["type"], block.get("source"):
        case "text", _:
            return text_part(block["text"])
        case "image", {"type": "base64", "media_type": kind, "data": data}:
            return image_part(f"data:{kind};base64,{data}")
        case "image", {"type": "url", "url": url}:
            return image_part(url)
        case "document", {"type": "text", "data": text}:
            heading = (block.get("title"), block.get("context"))
            return text_part("\n".join(filter(None, (*heading, text))))
    raise ValueError(f"a served model cannot read this block of type {block['type']!r:.80}")
