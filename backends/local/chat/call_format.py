"""How a model writes tool calls. One description reads them, and spells them in a grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from continuum.backends.local.chat.argument_rules import arguments_rule
from continuum.backends.local.chat.arguments import Arguments, Json
from continuum.backends.local.chat.json_rules import json_rule
from continuum.backends.local.chat.lark import Lark
from continuum.backends.local.chat.markers import (
    ID,
    NAME,
    SLOTS,
    atoms,
    is_start_of,
    loosely,
    match,
)
from continuum.backends.local.chat.values import is_json, whole_literal
from continuum.wire.schemas import Schema

Call = tuple[str, dict[str, Any]]
"""A function's name and its arguments."""


class CallFormat:
    """Calls between two markers. A subclass gives those, and may change `parse` and `rule`."""

    opening = closing = ""
    arguments_key = "parameters"

    @property
    def trigger(self) -> str:
        """The start of the opening that shows a call; empty if a call has to begin the answer."""
        return self.opening

    @property
    def separator(self) -> str | None:
        """Between two calls; None if a reply has only one."""
        return f"{self.closing}\n{self.opening}" if self.opening else None

    @property
    def sample(self) -> str:
        """Text with all its markers in it."""
        return self.opening + self.closing

    def read(
        self, text: str, functions: Mapping[str, Any], is_last: bool
    ) -> tuple[list[Call], int] | None:
        """The calls that the text begins with, and their end. Later text cannot change them."""
        if (parts := self.split(text[len(self.opening) :], is_last)) is None:
            return None
        call = self.parse(parts[0], functions)
        return ([call], len(text) - len(parts[2])) if call else None

    def split(self, text: str, is_last: bool) -> tuple[str, str, str] | None:
        """The text after an opening as body, closing and rest; None until that can be told."""
        parts = text.partition(self.closing) if self.closing else (text, "", "")
        return parts if parts[1] or is_last else None

    def parse(self, body: str, functions: Mapping[str, Any]) -> Call | None:
        if not isinstance(call := whole_literal(body), dict):
            return None
        arguments = call.get("arguments", call.get(self.arguments_key, {}))
        return checked(call.get("name"), arguments)

    def rule(self, name: str, arguments_rule: str) -> str:
        """A call's body, in llguidance's Lark."""
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f'{json.dumps(head, ensure_ascii=False)} {arguments_rule} "}}"'

    def starts(self, functions: Mapping[str, Any]) -> list[str]:
        """With no trigger: how an answer begins that may be a call."""
        return ["{"]

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        as_json = json_rule(schema, f"the parameters of the tool {name!r}")
        return self.rule(name, lark.rule(as_json))


def checked(name: Any, arguments: Any) -> Call | None:
    is_call = name and isinstance(name, str) and isinstance(arguments, dict)
    return (name, arguments) if is_call and is_json([name, arguments]) else None


@dataclass(frozen=True)
class Layout:
    """`opening` call (`separator` call)* `closing`, where a call is `head` and its arguments."""

    opening: str
    trigger: str
    head: str
    arguments: Arguments
    separator: str | None
    closing: str
    sample: str
    header_end: str = ""
    """In a format of channels: the marker up to which the head may have anything after the name."""


class DerivedCalls(CallFormat):
    """A format that was found by comparing calls as a template writes them."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.opening, self.closing = layout, layout.opening, layout.closing

    @property
    def trigger(self) -> str:
        return self.layout.trigger

    @property
    def separator(self) -> str | None:
        return self.layout.separator

    @property
    def sample(self) -> str:
        return self.layout.sample

    @cached_property
    def _last_atom(self) -> str:
        ending = atoms(self.layout.arguments.last + self.closing)
        return next((atom for atom in reversed(ending) if atom not in SLOTS), "}")

    @cached_property
    def _head(self) -> re.Pattern[str]:
        head, end = self.layout.head, self.layout.header_end
        if end:
            return re.compile(
                rf"{loosely(NAME)}.{{0,80}}?{re.escape(end)}{loosely(head.partition(end)[2])}"
            )
        # A model may leave out an id that follows the name.
        if found := re.fullmatch(f"(.*{NAME})([^{NAME}]*{ID})(.*)", head, re.DOTALL):
            return re.compile("{}(?:{})?{}".format(*map(loosely, found.groups())))
        return re.compile(loosely(head))

    def read(
        self, text: str, functions: Mapping[str, Any], is_last: bool
    ) -> tuple[list[Call], int] | None:
        if not is_last and self._last_atom not in text:  # a long call is not read for each token
            return None
        calls, end, at = [], 0, match(self.opening, text, 0)
        separator = self.separator
        stands_alone = self.trigger and (separator or "").split() == self.opening.split()
        while at is not None and (found := self._read_one(text, at, functions, is_last)):
            calls.append(found[0])
            end = found[1]
            if self.closing.strip():
                if (closed := match(self.closing, text, end)) is not None:
                    return calls, closed
            elif stands_alone:
                return calls, end
            # Where a template has one call at most, a model may still list several.
            at = match(separator, text, end) if separator else match(";", text, end) or end
        if not (calls and is_last):
            return None
        return calls, len(text) if is_start_of(self.closing, text[end:]) else end

    def _read_one(
        self, text: str, at: int, functions: Mapping[str, Any], is_last: bool
    ) -> tuple[Call, int] | None:
        if not (head := self._head.match(text, at)):
            return None
        name = head[head.lastindex] if head.lastindex else ""
        try:
            found = self.layout.arguments.read(text, head.end(), name, functions, is_last)
        except (ValueError, RecursionError):
            return None
        call = checked(found.name, found.arguments)
        return (call, found.end) if call else None

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        layout = self.layout
        arguments = arguments_rule(lark, layout.arguments, name, schema)
        return f"{lark.fixed(layout.head, name)} {arguments}"

    def starts(self, functions: Mapping[str, Any]) -> list[str]:
        layout = self.layout
        is_json_first = isinstance(layout.arguments, Json) and not layout.head
        firsts = ["{"] if is_json_first else list(functions)
        return [self.opening.strip()[:1]] if self.opening.strip() else firsts
