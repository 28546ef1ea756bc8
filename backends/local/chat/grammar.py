"""Keeps a reply within a grammar, by llguidance. A mask depends only on the tokens before it."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from continuum.backends.local.chat.calls import TAGGED, CallFormat
from continuum.backends.local.chat.json_rules import LIMITS, cause_of, json_rule
from continuum.backends.local.chat.parsing import END_THINK, THINK
from continuum.backends.local.engine.sampler import Logits
from continuum.errors import InvalidRequest, describe

_ANY = "/(?s:.*)/"


@dataclass(frozen=True, slots=True)
class Form:
    """What a reply may be: a thought, if the model has them, and then an answer or calls."""

    thought: Literal["none", "optional", "begun"]
    answer: Literal["none", "text", "json"]
    schema: Any
    """Of a JSON answer."""
    functions: Mapping[str, Any]
    """The schema of the arguments of each one that may be called."""
    many_calls: bool
    call_format: CallFormat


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
        rules = {"start": self._start(form), "GAP": r"/[ \n]{1,4}/"}
        if form.answer == "json":
            rules["answer"] = json_rule(form.schema, "response_format")
        elif form.answer == "text":
            opening = form.call_format.opening
            unlike_bare_call = "" if opening else r" & ~/(?s:\s*\{.*)/"
            text = _text_without(opening or TAGGED.opening) + unlike_bare_call
            rules |= {"answer": "TEXT", "TEXT": text}
        if form.thought != "none":
            rules |= self._text_until("thought", END_THINK)
        if form.functions:
            rules |= self._calls(form)
        lark = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise InvalidRequest(
                f"the reply's grammar cannot be built: {cause_of(matcher.get_error())}"
            )
        return Constraint(matcher)

    def _start(self, form: Form) -> str:
        thought = {
            "none": "",
            "optional": f"({self._marker(THINK)} thought GAP?)?",
            "begun": "thought GAP?",
        }
        bodies = ["answer"] * (form.answer != "none") + ["calls"] * bool(form.functions)
        return f"{thought[form.thought]} ({' | '.join(bodies)})"

    def _calls(self, form: Form) -> dict[str, str]:
        rules, calls, style = {}, [], form.call_format
        for n, (name, schema) in enumerate(form.functions.items()):
            rules[f"arguments_{n}"] = json_rule(schema, f"the parameters of the tool {name!r}")
            calls.append(style.rule(name, f"arguments_{n}"))
        rules["call"] = " | ".join(calls)
        if not style.opening:
            return rules | {"calls": "call"}
        first = tag = self._marker(style.opening)
        if form.answer == "text":
            rules |= self._text_until(first := "lead", style.opening)
        rules["tagged"] = f"call {self._marker(style.closing)}"
        return rules | {"calls": f"{first} tagged" + rf' ("\n" {tag} tagged)*' * form.many_calls}

    def _marker(self, marker: str) -> str:
        """A marker may be a token that no text spells."""
        vocabulary, token = self._vocabulary, self._tokenizer.token_to_id(marker)
        is_special = token is not None and vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_special else json.dumps(marker)

    def _text_until(self, name: str, marker: str) -> dict[str, str]:
        """The rules for any text up to and with the first such marker."""
        if (spelled := self._marker(marker)).startswith('"'):
            return {f"{name}[lazy]": f"{_ANY} {spelled}"}
        return {name: f"{name.upper()} {spelled}", name.upper(): _text_without(marker)}


def _text_without(marker: str) -> str:
    escaped = re.escape(marker).replace("/", r"\/")
    return f"{_ANY} & ~/(?s:.*{escaped}.*)/"
