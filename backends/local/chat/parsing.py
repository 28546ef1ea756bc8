"""Sorts a model's output, as it comes, into reasoning, text and tool calls."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Literal

from continuum.backends.local.chat.calls import BARE, TAGGED, CallFormat
from continuum.backends.local.chat.text import unsure_len
from continuum.calls import Delta
from continuum.keys import digest

THINK, END_THINK = "<think>", "</think>"

_State = Literal["start", "reasoning", "answer", "json", "text", "call"]


class OutputParser:
    """The deltas add up to the same reply wherever the output is cut into pieces.

    It reads `<think>` at the start and, if there are tools, calls in the first of `formats` that
    has markers, and in the first that has none. What does not parse stays text.
    """

    def __init__(
        self,
        prompt: str | None,
        tools: Sequence[dict[str, Any]],
        formats: Sequence[CallFormat] = (TAGGED, BARE),
        answer_is_json: bool = False,
    ) -> None:
        """With no chat prompt, everything is text. A JSON answer is not searched for tags."""
        self._marked = next(each for each in formats if each.opening)
        self._bare = next((each for each in formats if not each.opening), None)
        self._prompt, self._answer_is_json = prompt or "", answer_is_json
        self._functions = {t["function"]["name"]: t["function"] for t in tools if t.get("function")}
        self._state: _State = "start"
        if prompt is None:
            self._state = "text"
        elif prompt.rstrip().endswith(THINK):
            self._state = "reasoning"
        self._held = self._gap = ""
        self._has_thought = self._state == "reasoning"
        self.text = self.reasoning = ""
        self.tool_calls: list[dict[str, Any]] = []

    def push(self, piece: str, is_last: bool = False) -> list[Delta]:
        self._held += piece
        deltas: list[Delta] = []
        while getattr(self, f"_read_{self._state}")(deltas, is_last):
            pass
        return deltas

    # Each reader says whether it has moved on to another state.

    def _read_start(self, deltas: list[Delta], is_last: bool) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._state = start.removeprefix(THINK), "reasoning"
            self._has_thought = True
        elif is_last or not THINK.startswith(start):
            self._state = "answer"
        return self._state != "start"

    def _read_reasoning(self, deltas: list[Delta], is_last: bool) -> bool:
        self._held = self._held if self.reasoning else self._held.lstrip()
        sure, has_ended = self._take_until(END_THINK, is_last)
        if sure := (sure.rstrip() if is_last else sure):
            self.reasoning += sure
            deltas.append(Delta(reasoning=sure))
        self._state = "answer" if has_ended else "reasoning"
        return has_ended

    def _read_answer(self, deltas: list[Delta], is_last: bool) -> bool:
        self._held = self._held.lstrip() if self._has_thought else self._held
        if not self._held.strip() and not is_last:
            return False
        first = self._held.lstrip()[:1]
        self._answer_is_json &= first != self._marked.opening[0]
        self._state = "json" if self._functions and self._bare and first == "{" else "text"
        return True

    def _read_json(self, deltas: list[Delta], is_last: bool) -> bool:
        if is_last:
            call = self._bare.parse(self._held, self._functions) if self._bare else None
            if call and call[0] in self._functions:
                self._add_call(deltas, *call)
                self._held = ""
            self._state = "text"
        return is_last

    def _read_text(self, deltas: list[Delta], is_last: bool) -> bool:
        if not self._functions or self._answer_is_json:
            sure, self._held, has_call = self._held, "", False
        else:
            sure, has_call = self._take_until(self._marked.opening, is_last)
        if sure.strip() or not self.tool_calls:
            self._add_text(deltas, sure)
        self._state = "call" if has_call else "text"
        return has_call

    def _read_call(self, deltas: list[Delta], is_last: bool) -> bool:
        if (parts := self._marked.split(self._held, is_last)) is None:
            return False
        body, end, rest = parts
        if call := self._marked.parse(body, self._functions):
            self._add_call(deltas, *call)
        else:
            self._add_text(deltas, self._gap + self._marked.opening + body + end)
        self._held, self._state = rest, "text"
        return True

    def _take_until(self, marker: str, is_last: bool) -> tuple[str, bool]:
        """What is sure to come before the marker, less the white space just before it."""
        before, found, after = self._held.partition(marker)
        if found:
            self._held, self._gap = after, before[len(before.rstrip()) :]
            return before.rstrip(), True
        if not is_last:
            before = before[: len(before) - unsure_len(before, [marker])].rstrip()
        self._held = self._held[len(before) :]
        return before, False

    def _add_text(self, deltas: list[Delta], text: str) -> None:
        if text:
            self.text += text
            deltas.append(Delta(text=text))

    def _add_call(self, deltas: list[Delta], name: str, arguments: dict[str, Any]) -> None:
        # Not random: the id goes back into the history, which must be the same on a rerun.
        index, text = len(self.tool_calls), json.dumps(arguments, ensure_ascii=False)
        call_id = "call_" + digest(self._prompt, str(index), name, text).hex()[:24]
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
        self.tool_calls.append(call)
        deltas.append(Delta(tool_calls=({"index": index, **json.loads(json.dumps(call))},)))
