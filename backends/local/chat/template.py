"""Renders messages with the model's chat template, and never drops what the template ignores."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from continuum.backends.local.chat.calls import FORMATS, TAGGED, CallFormat
from continuum.calls import Message
from continuum.errors import InvalidRequest, describe, warn

TOOLS_PREAMBLE = (
    "You may call these functions:\n<tools>\n{tools}\n</tools>\n"
    "To call one, reply with:\n"
    '<tool_call>\n{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)
_MARK = "mark7f3a"


class ChatTemplate:
    def __init__(self, tokenizer: Any, model_name: str, image_marker: str | None = None) -> None:
        """`image_marker` is the text that stands for an image, if the model reads them."""
        self._tokenizer, self._model_name = tokenizer, model_name
        self._image_marker = image_marker
        self._has_warned = False

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, quiet: bool = False
    ) -> str:
        """The prompt for the assistant's next turn."""
        if not self._tokenizer.chat_template:
            raise InvalidRequest(
                f"{self._model_name} has no chat template in Jinja; use generate, or give one with "
                "LocalBackend(chat_template=...) or --chat-template"
            )
        variables = options.get("chat_template_kwargs", {})
        reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys()
        if not isinstance(variables, dict) or variables.keys() & {*reserved, "messages"}:
            raise InvalidRequest(
                "chat_template_kwargs must be a dict of the template's own variables"
            )
        plain = [_plain(m, index, self._image_marker) for index, m in enumerate(messages)]
        tools = options.get("tools")
        used = {message["role"] for message in plain}
        used |= {"tool_calls" for message in plain if message.get("tool_calls")}
        if inline := self._ignored & (used | {"tools", "system"} if tools else used):
            plain, tools = _inlined(plain, tools, inline)
            if not self._has_warned and not quiet:
                self._has_warned = True
                warn(
                    f"the chat template of {self._model_name} ignores "
                    f"{', '.join(sorted(self._ignored))}; they are rendered inline instead"
                )
        try:
            return self._apply(plain, tools, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(
                f"the chat template refused the messages: {describe(error)}"
            ) from error

    def mentions(self, marker: str) -> bool:
        source = self._tokenizer.chat_template or ""
        return marker in ("".join(source.values()) if isinstance(source, dict) else source)

    @property
    def call_format(self) -> CallFormat:
        """The one that the prompt teaches."""
        if "tools" in self._ignored:
            return TAGGED
        return next(each for each in FORMATS if self.mentions(each.opening))

    def _apply(self, messages: list[Message], tools: Any = None, **variables: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **variables
        )
        return text

    @cached_property
    def _ignored(self) -> set[str]:
        """Found by rendering each kind of input with a mark in it."""

        def tool(name: str) -> dict[str, Any]:
            schema = {"type": "object", "properties": {}, "required": []}
            return {
                "type": "function",
                "function": {"name": name, "description": "", "parameters": schema},
            }

        def exchange(name: str, result: str) -> list[Message]:
            call = {
                "id": "a1b2c3d4e",
                "type": "function",
                "function": {"name": name, "arguments": {}},
            }
            called = {"role": "assistant", "content": "", "tool_calls": [call]}
            return [user, called, {"role": "tool", "tool_call_id": call["id"], "content": result}]

        user: Message = {"role": "user", "content": "Hello"}
        trials = {
            "system": ([{"role": "system", "content": _MARK}, user], None),
            "tools": ([user], [tool(_MARK)]),
            "tool_calls": (exchange(_MARK, "done"), None),
            "tool": (exchange("f", _MARK), None),
        }
        return {kind for kind, trial in trials.items() if not self._shows_mark(*trial)}

    def _shows_mark(self, messages: list[Message], tools: Any) -> bool:
        try:
            return _MARK in self._apply(messages, tools)
        except Exception:
            return False


def _joined(parts: list[dict[str, Any]], index: int, image_marker: str | None) -> str:
    text, was_text = "", False
    for part in parts:
        if is_text := part["type"] == "text":
            text += "\n" * was_text + part["text"]
        elif part["type"] == "image_url" and image_marker:
            text += image_marker
        else:
            raise InvalidRequest(
                f"messages[{index}] has a part of type {part['type']!r}; this model reads only "
                + ("text and image_url parts" if image_marker else "text")
            )
        was_text = is_text
    return text


def _plain(message: Message, index: int, image_marker: str | None) -> Message:
    """As templates expect it: the content one string, and a call's arguments an object."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = _joined(content, index, image_marker)
    role = "system" if message["role"] == "developer" else message["role"]
    plain = {name: value for name, value in message.items() if value not in (None, [])}
    plain |= {"role": role, "content": content}
    if calls := plain.get("tool_calls"):
        if not all(call.get("function") for call in calls):
            raise InvalidRequest(f"messages[{index}] calls a tool that is not a function")
        plain["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in calls]
    return plain


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"] or "{}")}
    except (ValueError, RecursionError):
        return {"name": function["name"], "arguments": function["arguments"]}


def _inlined(messages: list[Message], tools: Any, kinds: set[str]) -> tuple[list[Message], Any]:
    def joined(*texts: str) -> str:
        return "\n\n".join(filter(None, texts))

    if "tools" in kinds:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        content = joined(system, TOOLS_PREAMBLE.format(tools=listed))
        messages, tools = [{"role": "system", "content": content}, *messages], None
    result: list[Message] = []
    was_moved = False
    for message in messages:
        role = message["role"]
        if "tool_calls" in kinds and "tool_calls" in message:
            calls = (
                json.dumps(c["function"], ensure_ascii=False) for c in message.pop("tool_calls")
            )
            tagged = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
            message["content"] = "\n".join(filter(None, (message["content"], tagged)))
        if role in kinds:
            tagged = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": tagged if role == "tool" else message["content"]}
        if was_moved and message["role"] == "user":  # such templates want the roles to alternate
            result[-1]["content"] = joined(result[-1]["content"], message["content"])
        else:
            result.append(message)
        was_moved = role in kinds
    return result, tools
