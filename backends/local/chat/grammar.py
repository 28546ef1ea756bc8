"""Keeps a reply within a grammar, by llguidance. A mask depends only on the tokens before it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from continuum.backends.local.chat.argument_rules import arguments_rule
from continuum.backends.local.chat.call_format import DerivedCalls, Layout
from continuum.backends.local.chat.calls import TAGGED
from continuum.backends.local.chat.json_rules import LIMITS, cause_of, json_rule
from continuum.backends.local.chat.lark import ANY, Lark, quoted, without
from continuum.backends.local.chat.markers import NAME
from continuum.backends.local.chat.parsing import Begun
from continuum.backends.local.chat.reply_format import CONSTRAIN, USUAL_THOUGHTS, ReplyFormat
from continuum.backends.local.engine.sampler import Logits
from continuum.errors import InvalidRequest, describe


@dataclass(frozen=True, slots=True)
class Form:
    """What a reply may be: a thought, if the model has them, and then an answer or calls."""

    begun: Begun
    answer: Literal["none", "text", "json"]
    schema: Any
    """Of a JSON answer."""
    functions: Mapping[str, Any]
    """The schema of the arguments of each one that may be called."""
    many_calls: bool
    style: ReplyFormat


class Constraint:
    """One reply's place in its grammar. Each `mask` is followed by `completes`, or by the end."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: Logits) -> Logits:
        """A copy in which the tokens that cannot come next are impossible."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        return np.where(allowed, logits, np.float32(-np.inf))

    def completes(self, token: int) -> bool:
        """Takes the token, and says whether nothing may follow it."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        matcher = self._matcher
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            cause = cause_of(matcher.get_error())
            if not cause or cause.startswith("NoExtension"):
                cause = "no text can satisfy it"
            raise InvalidRequest(f"the reply's grammar cannot go on: {cause}")


class Grammars:
    """For one tokenizer."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_ids = sorted(each for each in eos_ids if 0 <= each < vocab_size)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        if self._tokenizer is None or not self._eos_ids:
            raise InvalidRequest("constrained output needs a tokenizer with an end-of-text token")
        size = max(self._vocab_size, self._tokenizer.get_vocab_size())
        try:
            return LLTokenizer(self._tokenizer.to_str(), size, self._eos_ids)
        except ValueError as error:
            raise InvalidRequest(
                f"constrained output cannot use this model's tokenizer: {describe(error)}"
            ) from error

    def constraint(self, form: Form) -> Constraint:
        """Raises `Inexpressible` if a tool's schema cannot be spelled in the format of calls."""
        vocabulary, style = self._vocabulary, form.style
        sample = style.sample + style.calls.sample + CONSTRAIN
        special_ids = {text: token for text, token in self._special_ids.items() if text in sample}
        lark = _Reply(Lark(special_ids), form).grammar()
        matcher = LLMatcher(vocabulary, lark, log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise InvalidRequest(
                f"the reply's grammar cannot be built: {cause_of(matcher.get_error())}"
            )
        return Constraint(matcher)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {t.content: i for i, t in added.items() if self._vocabulary.is_special_token(i)}


class _Reply:
    def __init__(self, lark: Lark, form: Form) -> None:
        self._lark, self._form, self._style = lark, form, form.style

    def grammar(self) -> str:
        lark, form, style = self._lark, self._form, self._style
        lark.define("GAP", r"/[ \n]{1,4}/")
        calls = lark.rule(self._calls()) if form.functions else ""
        body = self._body(calls, "")
        if form.begun == "thought":
            closing = (style.thought or USUAL_THOUGHTS[0]).closing
            start = f"{lark.until(closing)} GAP? {body}"
        elif form.begun == "nothing":
            start = self._body(calls, style.primer)
            if thought := style.thought:
                opening = lark.fixed(thought.opening.removeprefix(style.primer))
                start += f" | GAP? {opening} {lark.until(thought.closing)} GAP? {body}"
                start += f" | {lark.fixed(thought.closing)} GAP? {body}" * style.may_skip_thought
        else:
            start = body
        lark.define("start", start)
        return str(lark)

    def _opening(self, text: str) -> str:
        """A model is used to the white space that its template puts first."""
        allows_gap = (
            text[:1].isspace() or self._style.text.opening.isspace() or self._form.begun == "answer"
        )
        return f"{'GAP? ' * allows_gap}{self._lark.fixed(text.lstrip())}"

    def _body(self, calls: str, primer: str) -> str:
        """`primer` is the start of the openings that the prompt has already written."""
        lark, form, style, ways = self._lark, self._form, self._style, []
        is_open, opening = form.begun == "text", style.calls.opening
        text = "" if is_open else self._opening(style.text.opening.removeprefix(primer))
        after_text = style.before_calls if style.before_calls.strip() else ""
        if form.answer == "json":
            ways.append(f"{text} {lark.rule(json_rule(form.schema, 'response_format'))}")
        elif form.answer == "text":
            closing = lark.fixed(style.text.closing.strip())
            ways.append(f"{text} {self._text()} {closing}{'?' * bool(closing)}")
        if not calls:
            return lark.rule(" | ".join(ways))
        if is_open:
            ways.append(f"{self._opening(after_text + opening)} {calls}")
        elif style.calls_follow_text:
            ways.append(f"{text} {lark.fixed(opening)} {calls}")
        else:
            ways.append(f"{self._opening(opening.removeprefix(primer))} {calls}")
        if form.answer == "text" and style.calls.trigger and not style.channel:
            ways.append(f"{text} {self._lead((after_text + opening).lstrip())} {calls}")
        if style.channel and isinstance(style.calls, DerivedCalls):
            ways += self._channel_first(style.calls.layout)
        return lark.rule(" | ".join(ways))

    def _lead(self, opening: str) -> str:
        """Text, and then the opening, of which it can have no part that shows a call."""
        trigger = self._style.calls.trigger
        end = opening.index(trigger) + len(trigger)
        return f"{self._lark.until(opening[:end])} {self._lark.fixed(opening[end:])}"

    def _text(self) -> str:
        calls, style = self._style.calls, self._style
        if style.channel:
            return self._lark.terminal(without(style.channel.closing))
        text = without(calls.trigger or TAGGED.trigger)
        if self._form.functions and not calls.trigger:
            starts = calls.starts(self._form.functions)
            text += f" & ~(/\\s*/ ({' | '.join(map(quoted, starts))}) {ANY})"
        return self._lark.terminal(text)

    def _calls(self) -> str:
        """From the end of the opening."""
        lark, style = self._lark, self._style.calls
        each = (style.call_rule(lark, *function) for function in self._form.functions.items())
        call, more = lark.rule(" | ".join(each)), ""
        if self._form.many_calls and style.separator is not None:
            more = f"({lark.fixed(style.separator)} {call})*"
        return f"{call} {more} {lark.fixed(style.closing)}"

    def _channel_first(self, layout: Layout) -> list[str]:
        """gpt-oss names the channel before the function, and its template does so after it."""
        lark, end = self._lark, layout.header_end
        between, _, rest = layout.head.removeprefix(NAME).partition(end)
        channel, _, kind = between.partition(" ")
        if not (end and channel):
            return []
        constrain = lark.fixed(CONSTRAIN)
        kind = f'(" " {constrain}? {lark.fixed(kind)})?' if kind else ""
        return [
            f"{lark.fixed(channel + layout.opening + NAME, name)} {kind} "
            f"{lark.fixed(end + rest, name)} {arguments_rule(lark, layout.arguments, name, schema)}"
            for name, schema in self._form.functions.items()
        ]
