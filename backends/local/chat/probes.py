"""Learns what a template takes and what it ignores, by rendering messages with marks in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, get_args

from continuum.backends.local.chat.call_format import Call
from continuum.backends.local.chat.derive_calls import FUNCTIONS, IDS, KEYS, NAMES, PAIR, WORDS
from continuum.backends.local.chat.history import Ids, Spelling
from continuum.calls import Message

QUESTION, TEXT, THOUGHT, MARK = "ProbeQuestion", "ProbeText", "ProbeThought", "ProbeMark"
USER: Message = {"role": "user", "content": QUESTION}
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS.values()]
THINKING_SWITCHES = ("enable_thinking", "thinking")

_REASONING_SPELLINGS = ("reasoning_content", "reasoning", "tool_plan", "thought", "part")
_LONG_ID = "call_0123456789abcdef01234567"


def assistant(
    text: str = "", thought: str = "", calls: Sequence[Call] = (), ids: Sequence[str] = IDS
) -> Message:
    made = [
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, calls, strict=False)
    ]
    optional = {"reasoning_content": thought, "tool_calls": made}
    return {"role": "assistant", "content": text} | {k: v for k, v in optional.items() if v}


def result(call_id: str = IDS[0]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": MARK}


ONE_CALL: list[Call] = [(NAMES[0], PAIR)]


class Probes:
    def __init__(self, apply: Callable[..., str]) -> None:
        """`apply(messages, tools, add_generation_prompt, **variables)` renders."""
        self._apply = apply

    def render(
        self, messages: list[Message], tools: Any = TOOLS, prompts: bool = False, **variables: Any
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self._apply(messages, tools, prompts, **variables)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def turn(
        self, *messages: Message, spelling: Spelling | None = None, prompts: bool = False
    ) -> str:
        """What follows the user's words, with thinking on."""
        spelled = (spelling or self.spelling).spell([USER, *messages])
        variables = dict.fromkeys(self.switches, True)
        return self.render(spelled, self._tools, prompts, **variables).partition(QUESTION)[2]

    @cached_property
    def _tools(self) -> Any:
        return TOOLS if self.render([USER]) else None

    @cached_property
    def switches(self) -> list[str]:
        """The variables that turn thinking on and off."""

        def prompt(name: str, is_on: bool) -> str:
            return self.render([USER], self._tools, True, **{name: is_on})

        return [name for name in THINKING_SWITCHES if prompt(name, True) != prompt(name, False)]

    @cached_property
    def spelling(self) -> Spelling:
        found = self._call_spelling or self._plain_spelling
        if self._call_spelling:  # some write an empty text where the model would write none
            null = replace(found, no_content=None)
            empty, absent = (
                self.turn(assistant(calls=ONE_CALL), spelling=s) for s in (found, null)
            )
            is_shorter = len("".join(absent.split())) < len("".join(empty.split()))
            found = null if WORDS[0] in absent and is_shorter else found
        ways = (replace(found, reasoning=field) for field in _REASONING_SPELLINGS)
        found = next(filter(self._shows_thought, ways), found)
        if not self._call_spelling:
            return found
        two = self.turn(assistant(calls=[*ONE_CALL, (NAMES[1], {KEYS[0]: MARK})]), spelling=found)
        with_text, with_both = (
            WORDS[0] in self.turn(assistant(TEXT, thought, ONE_CALL), spelling=found)
            for thought in ("", THOUGHT)
        )
        return replace(
            found,
            has_many_calls=WORDS[0] in two and MARK in two,
            has_text_with_calls=with_text,
            has_both_with_calls=with_both,
        )

    @cached_property
    def _plain_spelling(self) -> Spelling:
        return Spelling(needs_reasoning=not self.turn(assistant(TEXT), spelling=Spelling()))

    def _shows_thought(self, spelling: Spelling) -> bool:
        turns = [assistant(TEXT, THOUGHT), assistant("", THOUGHT, ONE_CALL)]
        texts = (self.turn(each, spelling=spelling) for each in turns)
        # A template that knows nothing of parts may print them as they are.
        return any(
            THOUGHT in text and text.count('"type"') + text.count("'type'") < 2 for text in texts
        )

    @cached_property
    def _call_spelling(self) -> Spelling | None:
        for ids, no_content, is_json in product(get_args(Ids), ("", None), (False, True)):
            way = replace(
                self._plain_spelling, has_json_arguments=is_json, no_content=no_content, ids=ids
            )
            call = assistant(calls=ONE_CALL, ids=[_LONG_ID])
            text = self.turn(call, spelling=way)
            is_shown = NAMES[0] in text and WORDS[0] in text and str(PAIR) not in text
            if is_shown and self.turn(call, result(_LONG_ID), spelling=way, prompts=True):
                return way
        return None

    @cached_property
    def ignored(self) -> set[str]:
        def system(text: str) -> Message:
            return {"role": "system", "content": text}

        def shows(*messages: Message, marks: Sequence[str] = (MARK,)) -> bool:
            texts = (
                self.render(self.spelling.spell(messages), tools, True)
                for tools in (None, self._tools)
            )
            return all(mark in text for text in texts for mark in marks)

        loop = [system(TEXT), USER, assistant(calls=ONE_CALL), result()]
        exchange = self.turn(assistant(calls=ONE_CALL), result(), prompts=True)
        is_shown = {
            "system": shows(system(MARK), USER),
            "second system": shows(system(TEXT), system(MARK), USER, marks=(TEXT, MARK)),
            "system before a result": TEXT
            in self.render(self.spelling.spell(loop), self._tools, True),
            "late system": shows(
                system(THOUGHT), USER, assistant(TEXT), system(MARK), USER, marks=(THOUGHT, MARK)
            ),
            "tools": NAMES[0] in self.render([USER], prompts=True),
            "tool_calls": self._call_spelling is not None,
            "tool": MARK in exchange,
        }
        return {kind for kind, is_ in is_shown.items() if not is_}
