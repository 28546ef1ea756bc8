"""Sorts a model's output, as it comes, into reasoning, text and tool calls."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal

from continuum.backends.local.chat.calls import OTHERS, Call, CallFormat
from continuum.backends.local.chat.reply_format import ReplyFormat, Span
from continuum.backends.local.chat.text import unsure_len
from continuum.calls import Delta
from continuum.keys import digest

Begun = Literal["nothing", "thought", "answer", "text"]
"""How far the prompt has taken the reply. "answer" is after a thought; "text" is within text."""

_State = Literal[
    "start", "header", "reasoning", "thought_call", "answer", "bare", "text", "call", "end"
]


def begun_by(prompt: str, style: ReplyFormat) -> Begun:
    end = prompt[-200:].rstrip()
    if any(end.endswith(thought.opening) for thought in style.thoughts):
        return "thought"
    if (opening := style.text.opening.strip()) and end.endswith(opening):
        return "text"
    if style.thought and style.starts_as_after_thought:
        return "answer" if end.endswith("".join(style.thought)) else "nothing"
    return "answer" if any(end.endswith(each.closing) for each in style.thoughts) else "nothing"


class ReplyParts:
    """What a parser has found so far."""

    def __init__(self, prompt: str | None) -> None:
        self._prompt = prompt or ""
        self._deltas: list[Delta] = []
        self.text = self.reasoning = ""
        self.tool_calls: list[dict[str, Any]] = []

    def push(self, piece: str, is_last: bool = False) -> list[Delta]:
        self._take(piece, is_last)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _take(self, piece: str, is_last: bool) -> None:
        self._add_text(piece)

    def _add_text(self, text: str) -> None:
        if text:
            self.text += text
            self._deltas.append(Delta(text=text))

    def _add_reasoning(self, text: str) -> None:
        if text:
            self.reasoning += text
            self._deltas.append(Delta(reasoning=text))

    def _add_calls(self, calls: Sequence[Call]) -> None:
        for name, arguments in calls:
            # Not random: the id goes back into the history, which must be the same on a rerun.
            index, text = len(self.tool_calls), json.dumps(arguments, ensure_ascii=False)
            call_id = "call_" + digest(self._prompt, str(index), name, text).hex()[:24]
            function = {"name": name, "arguments": text}
            self.tool_calls.append(
                call := {"id": call_id, "type": "function", "function": function}
            )
            self._deltas.append(
                Delta(tool_calls=({"index": index, **call, "function": {**function}},))
            )


class OutputParser(ReplyParts):
    """The deltas add up to the same reply wherever the output is cut into pieces.

    Calls in the model's own format are given as each ends, and those in one of the `others` at the
    end of the reply. What does not parse stays text.
    """

    def __init__(
        self,
        prompt: str | None,
        tools: Sequence[dict[str, Any]],
        style: ReplyFormat | None = None,
        *,
        begun: Begun | None = None,
        others: Sequence[CallFormat] | None = OTHERS,
        answer_is_json: bool = False,
    ) -> None:
        """With no chat prompt, everything is text. A JSON answer is not searched for markers.

        `others` is None under a grammar: then only what the grammar held to be a call is one.
        """
        super().__init__(prompt)
        self._style = style = style or ReplyFormat()
        self._answer_is_json, self._is_free = answer_is_json, others is not None
        self._functions = {t["function"]["name"]: t["function"] for t in tools if t.get("function")}
        formats = list(dict.fromkeys([style.calls, *(others or ())])) if self._functions else []
        self._marked = [each for each in formats if each.trigger]
        self._bare = [each for each in formats if not each.trigger]
        self._triggers = {each.trigger for each in self._marked}
        self._dropped = self._wrappers() if prompt is not None else set()
        begun = begun or ("text" if prompt is None else begun_by(prompt, style))
        states: dict[Begun, _State] = {"thought": "reasoning", "text": "text"}
        self._state: _State = states.get(begun, "header" if style.channel else "start")
        self._held = style.primer if self._state == "start" and begun == "nothing" else ""
        self._gap = ""
        self._closings = [each.closing for each in style.thoughts]
        self._strips = begun != "nothing" or style.text.opening[:1].isspace()
        self._is_after_marker = False

    def _wrappers(self) -> set[str]:
        """Fixed text around the answer's own. A plain word counts only at the start."""
        style = self._style
        around = (*style.text, style.before_calls, *style.ends)
        return {each.strip() for each in around if re.search(r"[^\w\s:]", each)}

    def _take(self, piece: str, is_last: bool) -> None:
        self._held += piece
        while getattr(self, f"_read_{self._state}")(is_last):
            pass

    # Each reader says whether there may be more for it, or for another, to do.

    def _read_start(self, is_last: bool) -> bool:
        start, thoughts = self._held.lstrip(), self._style.thoughts
        if not is_last and any(m.startswith(start) for thought in thoughts for m in thought):
            return False
        self._state = "answer"
        for thought in thoughts:
            if start.startswith(thought.opening):
                self._begin_thought(thought, start.removeprefix(thought.opening))
                break
            if start.startswith(thought.closing):
                self._held, self._strips = start.removeprefix(thought.closing), True
                break
        return True

    def _begin_thought(self, thought: Span, rest: str) -> None:
        self._held, self._state, self._strips = rest, "reasoning", True
        self._closings = [thought.closing]

    def _read_header(self, is_last: bool) -> bool:
        style = self._style
        assert style.channel and style.thought
        header, end, body = self._held.partition(style.channel.opening)
        if not end:
            if is_last and not (self.text or self.reasoning or self.tool_calls):
                self._add_text(self._held)
            return False
        trigger = style.calls.trigger
        _, addressed, name = header.partition(trigger) if self._marked else ("", "", "")
        is_offered = re.split(r"[\s<]", name)[0] in self._functions
        if not is_offered and style.thought.opening.removesuffix(end) in header:
            self._begin_thought(style.thought, body)
        elif is_offered or (addressed and trigger not in style.text.opening):
            self._held, self._state = addressed + name + end + body, "call"
        else:
            self._held, self._state = body, "text"
        return True

    def _read_reasoning(self, is_last: bool) -> bool:
        self._held = self._held if self.reasoning else self._held.lstrip()
        channel = self._style.channel
        closings = [channel.closing] if channel else self._closings
        calls = self._triggers if self._is_free and not channel else ()
        sure, marker = self._take_until([*closings, *calls], is_last)
        self._add_reasoning(sure.rstrip() if is_last else sure)
        if marker in closings:
            self._state = "header" if channel else "answer"
        elif marker:
            self._held, self._state = marker + self._held, "thought_call"
        return bool(marker)

    def _read_thought_call(self, is_last: bool) -> bool:
        """A call within a thought is a real one if nothing is said after it."""
        closing = "|".join(map(re.escape, self._closings))
        if not re.search(rf"(?:{closing})\s*\S", self._held):
            if not is_last:
                return False
            if found := self._final_calls():
                self._add_calls(found)
                self._held = ""
                return False
        trigger = max((t for t in self._triggers if self._held.startswith(t)), key=len)
        self._add_reasoning(self._gap * bool(self.reasoning) + trigger)
        self._held, self._state = self._held[len(trigger) :], "reasoning"
        return True

    def _final_calls(self) -> list[Call]:
        calls, rest = list[Call](), self._held
        while found := self._calls_in(rest, self._marked, is_last=True):
            calls, rest = calls + found[0], rest[found[1] :].lstrip()
        is_whole = rest.strip() in ("", *self._closings) or rest.startswith(self._style.ends)
        return calls if is_whole else []

    def _read_answer(self, is_last: bool) -> bool:
        self._held = self._held.lstrip() if self._strips else self._held
        start, opening = self._held.lstrip(), self._style.text.opening.lstrip()
        firsts = [first for each in self._bare for first in each.starts(self._functions)]
        awaited = (" ", opening, *firsts, *(self._triggers if self._answer_is_json else ()))
        if not is_last and any(each.startswith(start) and each != start for each in awaited):
            return False
        if opening.strip() and start.startswith(opening):
            self._held, self._state = start.removeprefix(opening), "text"
        else:
            self._state = "bare" if start.startswith(tuple(firsts)) else "text"
            self._answer_is_json &= not start.startswith(tuple(self._triggers))
        return True

    def _read_bare(self, is_last: bool) -> bool:
        """With no marker to show it, a call is the whole answer, and is of a tool on offer."""
        if not is_last:
            return False
        if found := self._calls_in(self._held, self._bare, is_last):
            rest = self._held[found[1] :].strip("; \n")
            is_whole = not rest or rest.startswith(tuple(self._dropped))
            if is_whole and all(name in self._functions for name, _ in found[0]):
                self._add_calls(found[0])
                self._held = ""
        self._state = "text"
        return True

    def _read_text(self, is_last: bool) -> bool:
        channel = self._style.channel
        markers = (
            [*self._dropped, *self._triggers]
            if not channel
            else [channel.closing, *self._style.ends]
        )
        if self._answer_is_json or not (markers or self._style.text.closing):
            self._add_text(self._held)
            self._held = ""
            return False
        sure, marker = self._take_until(markers, is_last)
        trims = self.tool_calls or self._is_after_marker or self._style.text.closing[:1].isspace()
        self._add_text(sure.rstrip() if trims else sure)
        self._is_after_marker |= marker in self._dropped
        if marker in self._style.ends:
            self._state = "end"
        elif channel and marker:
            self._state = "header"
        elif marker in self._triggers:
            self._held, self._state = marker + self._held, "call"
        return bool(marker)

    def _read_call(self, is_last: bool) -> bool:
        own = [each for each in self._marked if each is self._style.calls]
        if found := self._calls_in(self._held, self._marked if is_last else own, is_last):
            self._add_calls(found[0])
            self._held = self._held[found[1] :]
        elif is_last:
            trigger = max((t for t in self._triggers if self._held.startswith(t)), key=len)
            if trigger in self._dropped:
                self._is_after_marker = True
            else:
                self._add_text(self._gap + trigger)
            self._held = self._held[len(trigger) :]
        else:
            return False
        self._state = "text"
        return True

    def _read_end(self, is_last: bool) -> bool:
        self._held = ""
        return False

    def _calls_in(
        self, text: str, formats: Sequence[CallFormat], is_last: bool
    ) -> tuple[list[Call], int] | None:
        fitting = (each for each in formats if text.startswith(each.trigger))
        return next(filter(None, (f.read(text, self._functions, is_last) for f in fitting)), None)

    def _take_until(self, markers: Collection[str], is_last: bool) -> tuple[str, str]:
        """What is sure to come before the first marker, less the white space just before that."""
        held = self._held
        num_sure = len(held) - (0 if is_last else unsure_len(held, list(markers)))
        places = ((held.find(marker), -len(marker), marker) for marker in markers)
        if found := min((place for place in places if 0 <= place[0] < num_sure), default=None):
            before, marker = held[: found[0]], found[2]
            self._held, self._gap = held[found[0] + len(marker) :], before[len(before.rstrip()) :]
            return before.rstrip(), marker
        before = held if is_last else held[:num_sure].rstrip()
        self._held = held[len(before) :]
        return before, ""
