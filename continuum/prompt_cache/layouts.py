"""For each API with cache breakpoints: the order of its prompt, and what a mark looks like."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import orjson

from continuum.wire.api import Api, Json
from continuum.wire.bedrock import InvokeMessages
from continuum.wire.chat import CHAT
from continuum.wire.converse import CONVERSE
from continuum.wire.messages import Messages
from continuum.wire.responses import RESPONSES

_HAS_OPENAI_BREAKPOINTS = re.compile(r"\bgpt-(5\.([6-9]|\d\d)|[6-9])")
_OWN_MARKS = re.compile(
    rb'"(cache_control|cachePoint|prompt_cache_breakpoint)":\{'
    rb'|"prompt_cache_options":\{[^}]*"mode":"explicit"'
)


class Section(NamedTuple):
    """`holder[field]` is a list of blocks, or a text that stands for one."""

    role: str
    holder: Json
    field: str


def _fields(holder: Json, *names: str) -> str:
    return orjson.dumps([holder.get(name) for name in names]).decode()


class Layout:
    """That of Anthropic's Messages."""

    max_marks = 4
    text_fields: Json = {"type": "text"}  # noqa: RUF012
    mark: Json = {"cache_control": {"type": "ephemeral"}}  # noqa: RUF012
    markable: tuple[str, ...] = ("text", "image", "document", "tool_use", "tool_result")

    def sections(self, body: Json) -> Iterator[Section | str]:
        """In the order in which the model reads them. A string is what no mark can stand in."""
        yield Section("tools", body, "tools")
        yield Section("system", body, "system")
        # Changing these drops the cached messages, but not what is before them.
        yield _fields(body, "tool_choice", "thinking", "output_config")
        for turn in body["messages"]:
            yield Section(turn["role"], turn, "content")

    def is_text(self, block: Json) -> bool:
        return block == {**self.text_fields, "text": block.get("text", "")}

    def may_mark(self, role: str, block: Json) -> bool:
        if role == "tools":
            return not block.get("defer_loading")
        return block.get("type") in self.markable and bool(block.get("text", "-").strip())

    def marked(self, block: Json) -> list[Json]:
        return [block | self.mark]


class ConverseLayout(Layout):
    text_fields: Json = {}  # noqa: RUF012

    def sections(self, body: Json) -> Iterator[Section | str]:
        tools = body.get("toolConfig") or {}
        yield Section("tools", tools, "tools")
        yield Section("system", body, "system")
        yield _fields(tools, "toolChoice") + _fields(body, "additionalModelRequestFields")
        for turn in body["messages"]:
            yield Section(turn["role"], turn, "content")

    def may_mark(self, role: str, block: Json) -> bool:
        return "reasoningContent" not in block

    def marked(self, block: Json) -> list[Json]:
        return [block, {"cachePoint": {"type": "default"}}]


class RoutedLayout(Layout):
    """Anthropic's models in chat completions, as OpenRouter has them."""

    markable = ("text",)

    def sections(self, body: Json) -> Iterator[Section | str]:
        yield _fields(body, "tools", "response_format")
        for message in body["messages"]:
            yield Section(_fields(message, "role", "name", "tool_call_id"), message, "content")
            if message.get("tool_calls"):
                yield _fields(message, "tool_calls")


class ChatLayout(RoutedLayout):
    max_marks = 3  # OpenAI sets a fourth itself, at the end
    mark: Json = {"prompt_cache_breakpoint": {"mode": "explicit"}}  # noqa: RUF012


class ResponsesLayout(ChatLayout):
    text_fields: Json = {"type": "input_text"}  # noqa: RUF012
    markable = ("input_text",)

    def sections(self, body: Json) -> Iterator[Section | str]:
        yield _fields(body, "tools", "text", "instructions", "previous_response_id")
        if isinstance(body["input"], str):
            body["input"] = [{"role": "user", "content": body["input"]}]
        for item in body["input"]:
            if item.get("role") in ("system", "developer", "user") and "content" in item:
                yield Section(item["role"], item, "content")
            elif item.get("type") == "function_call_output":
                yield Section(_fields(item, "call_id"), item, "output")
            else:
                yield orjson.dumps(item).decode()


def layout_of(api: Api, model: str) -> Layout | None:
    """None for a model that has no breakpoints."""
    if isinstance(api, Messages | InvokeMessages):
        return Layout()
    if api is CONVERSE and "claude" in model:
        return ConverseLayout()
    if api is CHAT and model.startswith("anthropic/"):
        return RoutedLayout()
    if api in (CHAT, RESPONSES) and _HAS_OPENAI_BREAKPOINTS.search(model):
        return ChatLayout() if api is CHAT else ResponsesLayout()
    return None


def has_own_marks(body: Json) -> bool:
    return bool(_OWN_MARKS.search(orjson.dumps(body)))
