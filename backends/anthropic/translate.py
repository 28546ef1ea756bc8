"""An OpenAI-style request as a Messages request. What has no equal there is refused by name."""

from __future__ import annotations

import re
from typing import Any

import orjson

from continuum.calls import Message, Request
from continuum.errors import InvalidRequest
from continuum.wire.api import MALFORMED, Json
from continuum.wire.messages import THINKING

DEFAULT_MAX_TOKENS = 4096
EMPTY_TURN = "(empty)"
"""Stands for a user's turn that has only white space, which Anthropic refuses."""

_NEUTRAL: Json = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
_NEUTRAL |= {"logprobs": False, "top_logprobs": 0, "store": False}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_TAKES_NO_TEMPERATURE = re.compile(r"claude-[a-z]+-(4-[7-9]\b|[5-9])")
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,(.*)", re.DOTALL)


def translate(request: Request) -> Json:
    """Unknown options, such as `thinking`, go as they are. Tools and blocks are copies."""
    if request.prompt is not None:
        raise InvalidRequest("Anthropic has no raw completions: use chat in place of generate")
    body: Json = {**request.options, "model": request.model}
    body.pop("continue_final_message", None)  # it always does
    for name, neutral in _NEUTRAL.items():
        if body.pop(name, neutral) != neutral:
            raise InvalidRequest(f"Anthropic implements {name!r} only as {neutral!r}")
    for what, step in _STEPS.items():
        try:
            step(body)
        except InvalidRequest:
            raise
        except MALFORMED as error:
            raise InvalidRequest(f"{what} cannot be sent to Anthropic: {error!r:.120}") from None
    system, body["messages"] = _conversation(request.messages)
    if system := [*_blocks(body.pop("system", None), "system"), *system]:
        body["system"] = system
    return body


def _reasoning(body: Json) -> None:
    if (effort := body.pop("reasoning_effort", None)) == "none":
        body.setdefault("thinking", {"type": "disabled"})
    elif effort:
        body.setdefault("thinking", {"type": "adaptive"})
        _configure_output(body, effort="low" if effort == "minimal" else effort)


def _sampling(body: Json) -> None:
    thinking = body.get("thinking", {"type": "disabled"})
    limit = DEFAULT_MAX_TOKENS + thinking.get("budget_tokens", 0)
    body["max_tokens"] = body.pop("max_completion_tokens", body.get("max_tokens", limit))
    body.pop("seed", None)  # it still names the draw
    is_fixed = thinking["type"] != "disabled" or _TAKES_NO_TEMPERATURE.search(body["model"])
    if body.get("temperature") == 0:
        # Anthropic refuses the two together, and top_p does nothing to a greedy choice.
        body.pop("temperature" if is_fixed else "top_p", None)
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := body.pop("user", None):
        body["metadata"] = {"user_id": user, **body.get("metadata", {})}


def _format(body: Json) -> None:
    wanted = body.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_schema":
        schema = wanted["json_schema"]["schema"]
        _configure_output(body, format={"type": "json_schema", "schema": schema})
    elif wanted["type"] != "text":
        raise InvalidRequest("Anthropic implements 'response_format' only with a json_schema")


def _configure_output(body: Json, **settings: object) -> None:
    body["output_config"] = {**settings, **body.get("output_config", {})}


def _tools(body: Json) -> None:
    if tools := [_tool(tool) for tool in body.pop("tools", ())]:
        body["tools"] = tools
    choice = body.pop("tool_choice", None)
    if isinstance(choice, str):
        choice = {"type": _TOOL_CHOICES[choice]}
    elif choice and choice["type"] == "function":
        choice = {"type": "tool", "name": choice["function"]["name"]}
    if not body.pop("parallel_tool_calls", True) and tools and choice != {"type": "none"}:
        choice = {**(choice or {"type": "auto"}), "disable_parallel_tool_use": True}
    if choice:
        body["tool_choice"] = choice


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return dict(tool)
    function = {name: value for name, value in tool["function"].items() if value is not None}
    schema = function.pop("parameters", None) or {"type": "object", "properties": {}}
    return {**function, "input_schema": schema, **_marker(tool)}


_STEPS = {
    "reasoning_effort": _reasoning,
    "thinking": _sampling,
    "response_format": _format,
    "tools or tool_choice": _tools,
}


def _marker(given: Json) -> Json:
    return {"cache_control": given["cache_control"]} if given.get("cache_control") else {}


def _conversation(messages: list[Message]) -> tuple[list[Json], list[Json]]:
    system: list[Json] = []
    turns: list[Json] = []
    for index, message in enumerate(messages):
        role, where = message["role"], f"messages[{index}]"
        try:
            blocks = _blocks(message.get("content"), where)
            if role in ("system", "developer") and not turns:
                system += blocks
                continue
            if role == "tool":
                result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
                blocks = [result | {"content": blocks}]
            elif role == "assistant":
                blocks = _said(message, blocks, where)
        except InvalidRequest:
            raise
        except MALFORMED as error:
            raise InvalidRequest(f"{where} cannot be sent to Anthropic: {error!r:.120}") from None
        if blocks:
            blocks[-1] |= _marker(message)
        if blocks or role == "user":
            # A later instruction keeps its place, so that the prefix before it stays cached.
            role = "assistant" if role == "assistant" else "user"
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += blocks
    turns = turns or [{"role": "user", "content": []}]
    for turn in turns:
        if turn["role"] == "user":  # results must come before any text, such as an instruction
            turn["content"].sort(key=lambda block: block["type"] != "tool_result")
            turn["content"] = turn["content"] or [{"type": "text", "text": EMPTY_TURN}]
    if turns[-1]["role"] == "assistant" and (last := turns[-1]["content"][-1])["type"] == "text":
        last["text"] = last["text"].rstrip()  # a reply that is begun must not end in white space
    return system, turns


def _said(message: Message, texts: list[Json], where: str) -> list[Json]:
    """The reply's own blocks in their order, unless the caller has edited its message."""
    thinking = [*map(dict, message.get("thinking_blocks") or ())]
    calls = [_tool_use(call) for call in message.get("tool_calls") or ()]
    own = message.get("content_blocks") or []
    own_calls = [(b["id"], b["name"], b["input"]) for b in own if b["type"] == "tool_use"]
    is_unedited = (
        [block for block in own if block["type"] in THINKING] == thinking
        and own_calls == [(call["id"], call["name"], call["input"]) for call in calls]
        and "".join(b["text"] for b in own if b["type"] == "text") == (message.get("content") or "")
    )
    return _blocks(own, where) if own and is_unedited else [*thinking, *texts, *calls]


def _tool_use(call: Json) -> Json:
    function = call["function"]
    given = orjson.loads(function["arguments"] or "{}")
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": given}


def _blocks(content: Any, where: str) -> list[Json]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
    if not all(isinstance(part, dict) and "type" in part for part in parts):
        raise InvalidRequest(f"{where} must be text or a list of parts")
    blocks: list[Json] = []
    for part in parts:
        if part["type"] != "text" or part["text"].strip():
            blocks.append(_block(part))
        elif blocks and blocks[-1]["type"] == "text":  # white space alone is refused
            blocks[-1] |= {"text": blocks[-1]["text"] + part["text"], **_marker(part)}
    return blocks


def _block(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"type": "image", "source": _source(part["image_url"]["url"]), **_marker(part)}
    if part["type"] == "file":
        return {"type": "document", "source": _source(part["file"]["file_data"]), **_marker(part)}
    return dict(part)


def _source(url: str) -> Json:
    if inline := _DATA_URL.fullmatch(url):
        return {"type": "base64", "media_type": inline[1], "data": inline[2]}
    return {"type": "url", "url": url}
