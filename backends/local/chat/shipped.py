"""Reads a reply with `transformers`, by the `response_template` that a checkpoint ships."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from continuum.backends.local.chat.call_format import checked
from continuum.backends.local.chat.parsing import ReplyParts
from continuum.backends.local.chat.values import whole_literal

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class ShippedParser(ReplyParts):
    """From where the schema does not fit, the rest of the reply is text."""

    def __init__(self, prompt: str, tools: Sequence[dict[str, Any]], schema: Any) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__(prompt)
        self._parser: Any = ResponseParser(schema, prefix=prompt, tools=list(tools))
        self._has_tools = bool(tools)
        self._unread = ""
        """One character at a time goes in, so that a failure loses nothing before it."""
        self._spaces = dict.fromkeys(("content", *_REASONING_FIELDS), "")

    def _take(self, piece: str, is_last: bool) -> None:
        if self._parser is None:
            return self._add_text(piece)
        at = 0
        try:
            for at, letter in enumerate(piece, 1):  # noqa: B007 (a failure needs it)
                self._unread += letter
                self._hear(self._parser.feed(letter))
            if is_last:
                self._hear(self._parser.finalize()[1])
        except Exception:  # its parsers and transforms have no common error
            self._parser = None
            self._add_text(self._unread + piece[at:])

    def _hear(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            field, kind = event["field"], event["type"]
            if field in self._spaces and kind == "region_chunk":
                self._unread = self._unread.partition(event["text"])[2]
                self._add_words(field, event["text"])
            elif field == "tool_calls" and kind == "region_close":
                self._add_value(event["value"])
                self._unread = ""
            elif kind == "region_close" and field != "content":
                self._unread = ""

    def _add_words(self, field: str, text: str) -> None:
        """With no white space at either end of the field."""
        is_text = field == "content"
        text = self._spaces[field] + text
        text = text if (self.text if is_text else self.reasoning) else text.lstrip()
        self._spaces[field] = text[len(text.rstrip()) :]
        (self._add_text if is_text else self._add_reasoning)(text.rstrip())

    def _add_value(self, value: Any) -> None:
        calls = []
        for each in value if isinstance(value, list) else [value]:
            function = each.get("function", each)
            arguments = function.get("arguments", {})
            arguments = whole_literal(arguments) if isinstance(arguments, str) else arguments
            if not (self._has_tools and (call := checked(function.get("name"), arguments))):
                raise ValueError("not a call")
            calls.append(call)
        self._add_calls(calls)
