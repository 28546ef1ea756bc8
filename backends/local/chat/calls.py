"""The ways in which models write tool calls: how each is read, and how a grammar spells it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import orjson

Call = tuple[str, dict[str, Any]]
"""A function's name and its arguments."""

_XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class CallFormat:
    """Llama 3's, a reply that is one JSON call. With markers, calls may stand anywhere in text."""

    opening = closing = ""
    arguments_key = "parameters"

    def split(self, text: str, is_last: bool) -> tuple[str, str, str] | None:
        """The text after an opening as body, closing and rest; None until that can be told."""
        parts = text.partition(self.closing)
        return parts if parts[1] or is_last else None

    def parse(self, body: str, functions: Mapping[str, Any]) -> Call | None:
        call = _json_or(body, None)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _json_or(arguments, None) if isinstance(arguments, str) else arguments
        return (call["name"], arguments) if isinstance(arguments, dict) else None

    def rule(self, name: str, arguments_rule: str) -> str:
        """A call's body, in llguidance's Lark."""
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f'{json.dumps(head, ensure_ascii=False)} {arguments_rule} "}}"'


class TaggedCalls(CallFormat):
    """JSON (Hermes, Qwen3) or XML (Qwen3.5) between tags."""

    opening, closing, arguments_key = "<tool_call>", "</tool_call>", "arguments"
    _json_to_closing = re.compile(rf'\s*\{{(?:"(?:[^"\\]|\\.)*+"|[^"])*?(?={closing})', re.DOTALL)

    def split(self, text: str, is_last: bool) -> tuple[str, str, str] | None:
        if self.closing in text and text.lstrip().startswith("{"):
            # The first closing tag may stand inside one of the call's strings.
            if (whole := self._json_to_closing.match(text)) is None and not is_last:
                return None
            if whole and self.parse(whole[0], {}):
                return whole[0], self.closing, text[whole.end() + len(self.closing) :]
        return super().split(text, is_last)

    def parse(self, body: str, functions: Mapping[str, Any]) -> Call | None:
        if not (xml := _XML_CALL.fullmatch(body)):
            return super().parse(body, functions)
        name, pairs = xml[1].strip(), _XML_PARAMETER.findall(xml[2])
        return name, {key: _typed(functions.get(name), key, value) for key, value in pairs}

    def rule(self, name: str, arguments_rule: str) -> str:
        return rf'"\n" {super().rule(name, arguments_rule)} "\n"'


TAGGED, BARE = FORMATS = [TaggedCalls(), CallFormat()]
"""A model's is the first whose opening its template mentions."""


def _typed(function: Any, parameter: str, value: str) -> Any:
    """XML has only text; the tool's schema says which values are meant as JSON."""
    try:
        kinds = function["parameters"]["properties"][parameter].get("type", ())
    except (AttributeError, KeyError, TypeError):
        return value
    if "string" in kinds:
        return value
    return {"True": True, "False": False}.get(value.strip(), _json_or(value, value))


def _json_or(text: str, otherwise: Any) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return otherwise
