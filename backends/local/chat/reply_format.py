"""How a model writes a whole reply, found by comparing the turns that its template renders."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from continuum.backends.local.chat.calls import TAGGED, Call, CallFormat
from continuum.backends.local.chat.derive_calls import (
    NAMES,
    PAIR,
    WORDS,
    call_start,
    derive_calls,
    with_slots,
)
from continuum.backends.local.chat.markers import Markers, leading_space, trailing_space
from continuum.backends.local.chat.probes import (
    ONE_CALL,
    TEXT,
    THOUGHT,
    USER,
    Probes,
    assistant,
    result,
)


class Span(NamedTuple):
    opening: str = ""
    closing: str = ""


_NOTHING = Span()
USUAL_THOUGHTS = (Span("<think>", "</think>"), Span("[THINK]", "[/THINK]"))
CONSTRAIN = "<|constrain|>"
"""gpt-oss may put it before the type of a message, which its template does not show."""


@dataclass(frozen=True)
class ReplyFormat:
    """A thought, then text, then calls, of which each may be missing."""

    calls: CallFormat = TAGGED
    thought: Span | None = None
    text: Span = _NOTHING
    before_calls: str = ""
    """Between text and the opening of calls."""
    ends: tuple[str, ...] = ()
    """Of a turn. One that has calls may end in its own way."""
    primer: str = ""
    """The end of the prompt, if that is already the start of each opening."""
    channel: Span | None = None
    """If a reply is several messages: what ends the header of one, and what ends its body."""
    calls_follow_text: bool = False
    """Even if there is none: its opening always comes first."""
    may_skip_thought: bool = False
    """By its closing alone."""
    starts_as_after_thought: bool = False
    """Where a thought is a message, its closing is also how every prompt ends."""
    is_understood: bool = True
    """False if the template writes calls, and it is not known how."""

    @property
    def thoughts(self) -> list[Span]:
        return [*filter(None, [self.thought]), *USUAL_THOUGHTS]

    @property
    def sample(self) -> str:
        """Text with all its markers in it, but for those of calls."""
        spans = (*self.thoughts, self.text)
        return " ".join([*(marker for span in spans for marker in span), self.before_calls])


class Derivation:
    def __init__(self, probes: Probes, markers: Markers, source: str) -> None:
        self._probes, self._markers, self._source = probes, markers, source
        self._has_calls = "tool_calls" not in probes.ignored
        self._answer = probes.turn(assistant(TEXT))
        self._call = with_slots(probes.turn(assistant(calls=ONE_CALL))) if self._has_calls else ""
        self._primer = ""

    def reply_format(self, otherwise: CallFormat) -> ReplyFormat:
        found = ReplyFormat(otherwise, self._mentioned_thought())
        if TEXT not in self._answer:
            return replace(found, is_understood=not self._has_calls)
        with suppress(ValueError):
            found = self._without_calls(otherwise)
        if self._has_calls:
            with suppress(ValueError):
                return self._with_calls(found)
        return replace(found, is_understood=not self._has_calls)

    def _without_calls(self, calls: CallFormat) -> ReplyFormat:
        opening = self._opening(self._answer.partition(TEXT)[0])
        tail = self._answer.partition(TEXT)[2]
        closing = self._less_end(tail) if self._has_calls or opening.strip() else ""
        closing = closing or leading_space(tail)
        if not opening and not trailing_space(self._probes.render([USER], None, prompts=True)):
            opening = trailing_space(self._head)
        found = ReplyFormat(calls, self._thought, Span(opening, closing), primer=self._primer)
        if self._thought and self._answer[len(self._head) :].startswith(self._thought.closing):
            found = replace(found, may_skip_thought=True)
        if self._thought and self._head.rstrip().endswith(self._thought.closing):
            found = replace(found, starts_as_after_thought=True)
        return replace(found, channel=self._channel(found))

    def _channel(self, found: ReplyFormat) -> Span | None:
        """Thought, text and calls are messages if one marker ends the header of each."""
        if found.thought is None or found.primer:
            return None
        text, opening, closing = map(self._markers.find, (found.text.opening, *found.thought))
        has_header = text and text[-1:] == opening[-1:] and text[-1] not in closing
        is_shared = has_header and (text[-1] in self._call or not self._has_calls)
        return Span(text[-1], closing[0]) if is_shared and len(closing) > 1 else None

    def _with_calls(self, found: ReplyFormat) -> ReplyFormat:
        header_end = found.channel.opening if found.channel else ""
        calls = derive_calls(self.write, self._markers, header_end)
        with_text = with_slots(self._probes.turn(assistant(TEXT, calls=ONE_CALL)))
        gap = with_text[: call_start(with_text)].partition(TEXT)[2].rstrip()
        before = (
            gap.removesuffix(calls.opening.strip()) if gap.endswith(calls.opening.strip()) else ""
        )
        before *= not any(end in before for end in self._ends)
        follow_text = bool(self._text_opening) and self._opening(self._call).startswith(
            self._text_opening
        )
        return replace(
            found, calls=calls, calls_follow_text=follow_text, before_calls=before, ends=self._ends
        )

    def write(self, calls: Sequence[Call]) -> str:
        """The model's own part of a turn with these calls."""
        if len(calls) > 1 and not self._probes.spelling.has_many_calls:
            raise ValueError("one call at most")
        if not (text := self._probes.turn(assistant(calls=calls))):
            raise ValueError("the template refuses")
        return self._less_end(self._opening(text).removeprefix(self._text_opening))

    @cached_property
    def _text_opening(self) -> str:
        opening = self._opening(self._answer.partition(TEXT)[0])
        return opening if self._markers.find(opening) else ""

    @cached_property
    def _thinking(self) -> tuple[str, str, str]:
        """Before a thought, from it to the text or call, and that same opening with no thought."""
        if THOUGHT in (text := self._probes.turn(assistant(TEXT, THOUGHT))).partition(TEXT)[0]:
            before, _, gap = text.partition(TEXT)[0].partition(THOUGHT)
            return before, gap, self._answer.partition(TEXT)[0]
        text = with_slots(self._probes.turn(assistant("", THOUGHT, ONE_CALL)))
        if self._has_calls and THOUGHT in text.partition(WORDS[0])[0]:
            before, _, gap = text[: call_start(text)].partition(THOUGHT)
            return before, gap, self._call[: call_start(self._call)]
        return "", "", ""

    @cached_property
    def _head(self) -> str:
        """What stands between the user's words and anything that the model writes."""
        earlier = self._probes.turn(assistant(TEXT), USER)
        starts = [text.partition(TEXT)[0] for text in (self._answer, earlier) if TEXT in text]
        prompt = self._probes.turn(prompts=True)
        rest = starts[0][len(self._markers.common_start(prompt, starts[0])) :]
        # A prompt may put a last instruction before the turn.
        has_more = rest.strip() and prompt.endswith(rest)
        starts += [self._thinking[0], "" if has_more else prompt]
        if not self._has_calls:
            return self._markers.common_start(*filter(None, starts))
        before_call = self._call[: call_start(self._call)]
        head = self._markers.common_start(before_call, *filter(None, starts))
        if not before_call[len(head) :].strip() and (second := self._second_opening):
            # The prompt itself opens the first call, or else the text.
            self._primer = self._markers.common_end(head, second).lstrip()
            if markers := self._markers.find(self._primer):
                self._primer = self._primer[self._primer.rindex(markers[-1]) :]
        return head.removesuffix(self._primer)

    @cached_property
    def _two_calls(self) -> str:
        if not self._probes.spelling.has_many_calls:
            return self._call
        return with_slots(self._probes.turn(assistant(calls=[(name, PAIR) for name in NAMES])))

    @property
    def _second_opening(self) -> str:
        rest = self._two_calls.partition(WORDS[1])[2]
        return rest[: call_start(rest)] if WORDS[0] in rest else ""

    @cached_property
    def _thought(self) -> Span | None:
        head, (before, gap, plain) = self._head, self._thinking
        opening, plain = before[len(head) :].strip(), plain[len(head) :].strip()
        opening = opening or self._prompted_opening(gap)
        gap = gap.strip()
        if not (opening and gap):
            return self._mentioned_thought()
        if plain == gap or plain.removeprefix(opening).strip() == gap:  # an empty one is written
            closing = self._markers.through(gap, len(self._markers.find(opening)) or 1)
        else:
            closing = gap.removesuffix(plain)
        return Span(opening, closing.strip()) if closing.strip() else self._mentioned_thought()

    def _prompted_opening(self, gap: str) -> str:
        """Of a thought that the history does not open, or that every turn opens."""
        head = self._head.rstrip()
        if (own := self._probes.turn(prompts=True)[len(self._head) :].strip()) not in gap:
            return own
        markers = self._markers.find(head)
        if not (markers and head.endswith(markers[-1])):
            return ""
        last = re.escape(markers[-1])
        named = re.search(rf"{re.escape(markers[-2:][0])}(\w+{last})$", head)
        return named[0] if named and named[1] in gap else markers[-1]

    def _mentioned_thought(self) -> Span | None:
        closings = re.findall(r"</[\w:|]*think\w*>|\[/THINK\]", self._source)
        return Span(closings[0].replace("/", "", 1), closings[0]) if closings else None

    def _opening(self, turn: str) -> str:
        """Less the head, and an empty thought."""
        text = turn[len(self._head) :]
        for marker in self._thought or ():
            if text.lstrip().startswith(marker):
                text = text.lstrip().removeprefix(marker).lstrip()
        return text

    @cached_property
    def _ends(self) -> tuple[str, ...]:
        find, after_text = self._markers.find, self._answer.partition(TEXT)[2]
        two = self._two_calls[len(self._head) :]
        inner, _, after_calls = two.rpartition(WORDS[1])
        inside = {
            *find(inner + "".join(self._thought or ())),
            *find(self._answer[len(self._head) :].partition(TEXT)[0]),
        }
        shared = self._markers.common_end(after_text, after_calls) if two else after_text
        if outside := [marker for marker in find(shared) if marker not in inside]:
            return (outside[0] if two else outside[-1],)
        if shared.strip() and not find(shared):
            return (shared.strip(),)
        if after_text.strip():
            lasts = [*find(after_text)[-1:], *find(after_calls)[-1:]]
        else:  # the next turn's start ends this one
            nexts = [self._probes.turn(assistant(TEXT), USER).partition(TEXT)[2]]
            if self._has_calls:
                answered = with_slots(self._probes.turn(assistant(calls=ONE_CALL), result()))
                nexts.append(answered.removeprefix(self._call))
            lasts = [m for text in nexts for m in find(text)[:1] if text.lstrip().startswith(m)]
        return tuple(dict.fromkeys(marker for marker in lasts if marker not in inside))

    def _less_end(self, text: str) -> str:
        after_values = max(text.rfind(mark) for mark in (*WORDS, *NAMES))
        ends = re.compile("|".join(map(re.escape, self._ends)) or "(?!)")
        found = ends.search(text, max(after_values, 0))
        return (text[: found.start()] if found else text).rstrip()
