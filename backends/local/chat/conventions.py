"""What is learnt of a template under one setting of its variables, which may change any of it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property

from continuum.backends.local.chat.call_format import DerivedCalls
from continuum.backends.local.chat.calls import BARE, FORMATS, TAGGED, WRITERS, CallFormat
from continuum.backends.local.chat.derive_calls import Write
from continuum.backends.local.chat.markers import Markers
from continuum.backends.local.chat.probes import Probes
from continuum.backends.local.chat.reply_format import Derivation, ReplyFormat

_TAGGED_EXAMPLE = '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'


class Conventions:
    def __init__(
        self, apply: Callable[..., str], source: str, tokens: Collection[str], markers: Markers
    ) -> None:
        """`tokens` are the tokenizer's added ones."""
        self.probes = Probes(apply)
        self._source, self._tokens, self._markers = source, tokens, markers

    @cached_property
    def reply_format(self) -> ReplyFormat:
        found = self._derivation.reply_format(self._usual_calls)
        # One that was written by hand comes before what can be derived.
        added = (each for each in FORMATS if not isinstance(each, DerivedCalls))
        own = next((each for each in added if each.opening and each.opening in self._source), None)
        return replace(found, calls=own, is_understood=True) if own else found

    @property
    def write_inline(self) -> Write:
        """For the calls of a history, if the template ignores them."""
        return WRITERS.get(self._usual_calls, WRITERS[TAGGED])

    @cached_property
    def example(self) -> str:
        """A call to show the model, if the template ignores tools."""
        if "tool_calls" in self.probes.ignored or not self.reply_format.is_understood:
            return _TAGGED_EXAMPLE
        return self._derivation.write([("function_name", {"parameter": "value"})]).strip()

    @cached_property
    def _derivation(self) -> Derivation:
        return Derivation(self.probes, self._markers, self._source)

    @cached_property
    def _usual_calls(self) -> CallFormat:
        """For a template that does not show how they are written."""
        if "tools" in self.probes.ignored:
            return TAGGED
        known = (f for f in WRITERS if f.trigger in self._source or f.trigger in self._tokens)
        return next(known, BARE)
