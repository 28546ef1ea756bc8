"""Messages in OpenAI's form, spelled as a template takes them. What it ignores is put inline."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from continuum.backends.local.chat.derive_calls import Write
from continuum.calls import Message
from continuum.errors import InvalidRequest
from continuum.keys import digest

Ids = Literal["any", "nine", "named"]


@dataclass(frozen=True, slots=True)
class Spelling:
    has_json_arguments: bool = False
    """As text, and not as a mapping."""
    no_content: str | None = ""
    ids: Ids = "any"
    """Mistral's have nine letters and digits; Kimi's are all that names the function."""
    has_text_with_calls: bool = True
    has_both_with_calls: bool = True
    """Text and reasoning."""
    has_many_calls: bool = True
    reasoning: str = "reasoning_content"
    """Its field, or "part" for a part of the content."""
    needs_reasoning: bool = False

    def spell(self, messages: Sequence[Message]) -> list[Message]:
        calls: dict[Any, tuple[str, Any]] = {}
        spelled, num_calls = [], 0
        for message in messages if self.has_many_calls else _one_call_each(messages):
            message = dict(message)
            if made := message.get("tool_calls"):
                message["tool_calls"] = [self._call(c, num_calls + n) for n, c in enumerate(made)]
                num_calls += len(made)
                for old, new in zip(made, message["tool_calls"], strict=True):
                    calls[old.get("id")] = new["function"]["name"], new["id"]
                self._fit_text(message)
            elif message["role"] == "tool":
                given = message.get("tool_call_id")
                name, message["tool_call_id"] = calls.get(given) or ("", self._id(given, "", 0))
                message = {"name": name} | message if name else message
            spelled.append(self._with_reasoning(message))
        return spelled

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self.has_json_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": name, "arguments": arguments}
        call_id = self._id(call.get("id"), name, index)
        return {**call, "id": call_id, "type": "function", "function": function}

    def _id(self, given: Any, name: str, index: int) -> str:
        if self.ids == "named" and name:
            return f"functions.{name}:{index}"
        text = str(given or "")
        if self.ids == "nine" and not re.fullmatch("[a-zA-Z0-9]{9}", text):
            return digest(ascii(text)).hex()[:9]
        return text

    def _fit_text(self, message: Message) -> None:
        text = message["content"] if self.has_text_with_calls else ""
        if text and not self.has_both_with_calls and (thought := message.get("reasoning_content")):
            message["reasoning_content"], text = _paragraphs(thought, text), ""
        message["content"] = text or self.no_content

    def _with_reasoning(self, message: Message) -> Message:
        if not (thought := message.get("reasoning_content")):
            is_needed = self.needs_reasoning and message["role"] == "assistant"
            return message | {"reasoning_content": ""} if is_needed else message
        if self.reasoning != "part":
            return message | {self.reasoning: thought}
        parts = [{"type": "thinking", "thinking": thought}]
        return message | {"content": [*parts, {"type": "text", "text": message["content"] or ""}]}


def _one_call_each(messages: Sequence[Message]) -> list[Message]:
    """A turn with several calls becomes a turn for each, followed by its result."""
    result: list[Message] = []
    rest = deque(messages)
    while rest:
        message, answers = rest.popleft(), []
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        while rest and rest[0]["role"] == "tool":
            answers.append(rest.popleft())
        for call in calls:
            result.append(message | {"tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if own := next((a for a in answers if a.get("tool_call_id") == call.get("id")), None):
                answers.remove(own)
                result.append(own)
        result += answers
    return result


def plain(message: Message, index: int, image_marker: str | None) -> Message:
    """As most templates expect it: the content one string, and a call's arguments an object."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = _joined(content, index, image_marker)
    role = "system" if message["role"] == "developer" else message["role"]
    result = {name: value for name, value in message.items() if value not in (None, [])}
    result |= {"role": role, "content": content}
    if isinstance(thought := result.get("reasoning"), str):
        result.setdefault("reasoning_content", thought)
    if calls := result.get("tool_calls"):
        if not all(call.get("function") for call in calls):
            raise InvalidRequest(f"messages[{index}] calls a tool that is not a function")
        result["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in calls]
    return result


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


def _parsed(function: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"name": function["name"], "arguments": json.loads(function["arguments"] or "{}")}
    except (ValueError, RecursionError):
        return {"name": function["name"], "arguments": function["arguments"]}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def num_system(messages: Sequence[Message]) -> int:
    """At the start."""
    return next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))


def one_system(messages: list[Message], addition: str = "") -> list[Message]:
    """With the system messages at the start joined."""
    count = num_system(messages)
    content = _paragraphs(*(message["content"] for message in messages[:count]), addition)
    return [{"role": "system", "content": content}, *messages[count:]]


def system_in_question(messages: list[Message]) -> list[Message]:
    """Where Mistral-Nemo's template puts it, but only while that question is the last message."""
    count = num_system(messages)
    rest = messages[count:]
    if not (count and (asked := [n for n, m in enumerate(rest) if m["role"] == "user"])):
        return messages
    texts = (message["content"] for message in (*messages[:count], rest[asked[-1]]))
    rest[asked[-1]] = rest[asked[-1]] | {"content": _paragraphs(*texts)}
    return rest


def inlined(messages: list[Message], kinds: Collection[str], write: Write) -> list[Message]:
    result: list[Message] = []
    was_moved, start = False, num_system(messages)
    for index, message in enumerate(messages):
        role = message["role"]
        if "tool_calls" in kinds and "tool_calls" in message:
            made = [call["function"] for call in message.pop("tool_calls")]
            written = write([(each["name"], each["arguments"]) for each in made])
            message["content"] = "\n".join(filter(None, (message["content"], written)))
        is_late = role == "system" and index >= start and "late system" in kinds
        if is_moved := role in kinds or is_late:
            text = message["content"]
            if role == "tool":
                # A small model copies any tags around it, and unless told, makes its call again.
                text = f"The function returned:\n{text}"
                if index + 1 == len(messages) or messages[index + 1]["role"] == "assistant":
                    text += "\nNow reply to the user."
            message = {"role": "user", "content": text}
        follows_user = bool(result) and result[-1]["role"] == message["role"] == "user"
        if follows_user and (was_moved or is_moved):  # such templates want the roles to alternate
            result[-1]["content"] = _paragraphs(result[-1]["content"], message["content"])
        else:
            result.append(message)
        was_moved = is_moved
    return result


def described(tool: dict[str, Any]) -> dict[str, Any]:
    """With all that OpenAI lets a tool leave out, and some templates do not."""

    def whole(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        branches = schema.get("anyOf") or schema.get("oneOf") or [{}]
        kinds = (each.get("type") for each in branches if isinstance(each, dict))
        kinds = schema["type"] if isinstance(schema.get("type"), list) else kinds
        otherwise = "string" if "enum" in schema else "object"
        kind = next((each for each in kinds if each not in (None, "null")), otherwise)
        schema = {"description": ""} | schema
        schema["type"] = schema["type"] if isinstance(schema.get("type"), str) else kind
        if isinstance(named := schema.get("properties"), dict):
            schema["properties"] = {key: whole(value) for key, value in named.items()}
        return schema | ({"items": whole(schema["items"])} if "items" in schema else {})

    if not isinstance(function := tool.get("function"), dict):
        return tool
    parameters = whole({"properties": {}, "required": []} | (function.get("parameters") or {}))
    function = function | {
        "description": function.get("description") or "",
        "parameters": parameters,
    }
    return {"type": "function"} | tool | {"function": function}
