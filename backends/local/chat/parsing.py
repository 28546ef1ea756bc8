"""Sorts a model's output, as it comes, into reasoning, text and tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

import orjson

from continuum.backends.local.chat.text import unsure_len
from continuum.calls import Delta
from continuum.keys import digest

THINK, END_THINK, CALL, END_CALL = MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

_XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_JSON_TO_END_CALL = re.compile(rf'\s*\{{(?:"(?:[^"\\]|\\.)*+"|[^"])*?(?={END_CALL})', re.DOTALL)

_State = Literal["start", "reasoning", "answer", "json", "text", "call"]


class OutputParser:
    """The deltas add up to the same reply wherever the output is cut into pieces.

    It reads `<think>` at the start and, if there are tools, `<tool_call>` with JSON (Hermes, Qwen3)
    or XML (Qwen3.5), or a reply that is one JSON call (Llama 3). What does not parse stays text.
    """

    def __init__(
        self,
        prompt: str | None,
        tools: Sequence[dict[str, Any]],
        *,
        reads_bare_call: bool = True,
        answer_is_json: bool = False,
    ) -> None:
        """With no chat prompt, everything is text. A JSON answer is not searched for tags."""
        self._reads_bare_call, self._answer_is_json = reads_bare_call, answer_is_json
        self._prompt = prompt or ""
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
            self._held, self._state, self._has_thought = (
                start.removeprefix(THINK),
                "reasoning",
                True,
            )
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
        self._answer_is_json &= first != "<"
        may_call = self._functions and self._reads_bare_call
        self._state = "json" if may_call and first == "{" else "text"
        return True

    def _read_json(self, deltas: list[Delta], is_last: bool) -> bool:
        if is_last:
            call = self._parse(self._held)
            if call and call[0] in self._functions:
                self._add_call(deltas, *call)
                self._held = ""
            self._state = "text"
        return is_last

    def _read_text(self, deltas: list[Delta], is_last: bool) -> bool:
        if not self._functions or self._answer_is_json:
            sure, self._held, has_call = self._held, "", False
        else:
            sure, has_call = self._take_until(CALL, is_last)
        if sure.strip() or not self.tool_calls:
            self._add_text(deltas, sure)
        self._state = "call" if has_call else "text"
        return has_call

    def _read_call(self, deltas: list[Delta], is_last: bool) -> bool:
        body, end, rest = self._held.partition(END_CALL)
        if end and body.lstrip().startswith("{"):
            # The first closing tag may stand inside one of the call's strings.
            if (whole := _JSON_TO_END_CALL.match(self._held)) is None and not is_last:
                return False
            if whole and self._parse(whole[0]):
                body, rest = whole[0], self._held[whole.end() + len(END_CALL) :]
        if not end and not is_last:
            return False
        if call := self._parse(body):
            self._add_call(deltas, *call)
        else:
            self._add_text(deltas, self._gap + CALL + body + end)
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

    def _parse(self, body: str) -> tuple[str, dict[str, Any]] | None:
        if xml := _XML_CALL.fullmatch(body):
            name, pairs = xml[1].strip(), _XML_PARAMETER.findall(xml[2])
            return name, {key: self._typed(name, key, value) for key, value in pairs}
        call = _json_or(body, None)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _json_or(arguments, None) if isinstance(arguments, str) else arguments
        return (call["name"], arguments) if isinstance(arguments, dict) else None

    def _typed(self, function: str, parameter: str, value: str) -> Any:
        """XML has only text; the tool's schema says which values are meant as JSON."""
        try:
            kinds = self._functions[function]["parameters"]["properties"][parameter].get("type", ())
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
