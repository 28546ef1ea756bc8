"""The shapes that a call's arguments take: JSON, keys and values between fixed text, or XML.

Each reads from the end of the call's head to the end of the call, and raises ValueError if the text
is not, or not yet, that. What it reads before the reply has ended it would also read afterwards.
"""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from continuum.backends.local.chat.markers import (
    KEY,
    is_start_of,
    leading_space,
    loosely,
    match,
    trailing_space,
)
from continuum.backends.local.chat.values import (
    ABSENT,
    alternatives,
    kind_of,
    member,
    read_json,
    read_literal,
    typed,
    whole_literal,
)

_UNESCAPED = re.compile(r"\n|\b[A-Za-z]:\\[^\\]")
"""A line break or a Windows path, as no one who escapes would write them."""


class Read(NamedTuple):
    name: Any
    arguments: Any
    end: int


def past(fixed: str, text: str, at: int) -> int:
    if (end := match(fixed, text, at)) is None:
        raise ValueError(f"expected {fixed}")
    return end


def _parameters(functions: Mapping[str, Any], name: str) -> dict[str, Any]:
    schema = functions.get(name, {}).get("parameters")
    return schema if isinstance(schema, dict) else {}


@dataclass(frozen=True)
class Json:
    """An object, alone or inside another that names the function."""

    before: str
    after: str
    """The outer object's text around the arguments."""
    name_path: tuple[str, ...] | None
    """None if the name is the key of the arguments, or stands outside."""
    path: tuple[str, ...]
    last: str
    is_compact: bool

    def read(
        self, text: str, at: int, name: str, functions: Mapping[str, Any], is_last: bool
    ) -> Read:
        value, at = read_json(text, at)
        if self.path and isinstance(value, dict):
            if self.name_path is None and not name and len(value) == 1:
                [(name, value)] = value.items()
            else:
                name = _at(value, self.name_path or ("name",), name)
                usual = value.get("arguments", value.get("parameters", {}))
                value = _at(value, self.path, usual)
        value = whole_literal(value) if isinstance(value, str) else value
        is_cut = is_last and is_start_of(self.last, text[at:])
        return Read(name, value, len(text) if is_cut else past(self.last, text, at))


def _at(value: Any, path: tuple[str, ...], otherwise: Any) -> Any:
    for key in path:
        if not isinstance(value, dict) or key not in value:
            return otherwise
        value = value[key]
    return value


@dataclass(frozen=True)
class Pairs:
    """`first` key `middle` value `between` key `middle` value `last`, or else `empty`."""

    first: str
    middles: Mapping[str, str]
    """By the value's type. Where they differ, they tell a string from the rest."""
    between: str
    last: str
    empty: str
    stop: str
    """What `between` and `last` both begin with, up to the end of a marker."""
    least: str
    """The start of `last` that is enough at the end of the reply."""
    quote: str = ""
    """With one, values are literals; without, they are text that the schema types."""
    is_verbatim: bool = False
    """Whether the template leaves a quoted string unescaped. Its model may still escape one."""
    guard: tuple[str, str] = ("", "")
    """Around a string that has markup in it, as CDATA is."""
    escapes_markup: bool = False
    constants: tuple[str, str, str] = ("true", "false", "null")
    is_sorted: bool = False

    @property
    def own_quote(self) -> str:
        """One that JSON and Python do not have. Nothing is escaped inside it."""
        return "" if self.quote in "\"'" else self.quote

    @cached_property
    def _key(self) -> re.Pattern[str]:
        others = sorted({*self.middles.values()} - {self.middles["string"]}, key=len, reverse=True)
        string, *rest = (
            f"{loosely(each)}(?:{re.escape(trailing_space(each))})?"
            for each in (self.middles["string"], *others)
        )
        return re.compile(f"{loosely(KEY)}(?:(?P<other>{'|'.join(rest) or '(?!)'})|{string})")

    @cached_property
    def _ends(self) -> dict[bool, re.Pattern[str]]:
        """What follows a value, before and at the end of the reply."""
        key = self._key.pattern.replace("?P<other>", "?:")
        more, whole = f"{loosely(self.between)}(?={key})", loosely(self.last)
        lasts = {False: whole, True: rf"{whole}|{loosely(self.least)}\s*\Z"}
        return {flag: re.compile(f"(?P<last>{last})|{more}") for flag, last in lasts.items()}

    def read(
        self, text: str, at: int, name: str, functions: Mapping[str, Any], is_last: bool
    ) -> Read:
        if (end := match(self.empty, text, at)) is not None:
            return Read(name, {}, end)
        schema, arguments, at = _parameters(functions, name), {}, past(self.first, text, at)
        while key := self._key.match(text, at):
            if self.quote:
                value, after = self._literal(text, key.end(), is_last)
            else:
                value, after = self._text(text, key.end(), is_last)
                value = self._typed(value, key, schema)
            if value is not ABSENT:
                arguments[key[1].strip()] = value
            if after["last"] is not None:
                return Read(name, arguments, after.end())
            at = after.end()
        raise ValueError("expected a key")

    def _literal(self, text: str, at: int, is_last: bool) -> tuple[Any, re.Match[str]]:
        try:
            value, end = read_literal(text, at, self.own_quote)
            if follows := self._ends[is_last].match(text, end):
                written = text[at:end].strip()[1:-1]
                is_plain = isinstance(value, str) and not self.own_quote and self.is_verbatim
                return written if is_plain and _UNESCAPED.search(written) else value, follows
        except ValueError:
            pass
        quote = self.own_quote or text[at : at + 1] * text.startswith(("'", '"'), at)
        if not (is_last and quote and text.startswith(quote, at)):
            raise ValueError("expected a value")
        # A string with a quote in it that was not escaped.
        end, after = self._until(quote, text, at := at + len(quote), is_last)
        return text[at:end], after

    def _until(self, closing: str, text: str, at: int, is_last: bool) -> tuple[int, re.Match[str]]:
        """The first closing that a key or the call's end follows; any other is part of a value."""
        end = text.index(closing, at)
        while not (after := self._ends[is_last].match(text, end + len(closing))):
            end = text.index(closing, end + 1)
        return end, after

    def _text(self, text: str, at: int, is_last: bool) -> tuple[str, re.Match[str]]:
        opening, closing = self.guard
        if opening and text.startswith(opening, at):
            end, follows = self._until(closing, text, at := at + len(opening), is_last)
            return text[at:end], follows
        end = text.index(sign := self.stop.strip()[:1] or self.stop, at)
        while not (after := self._ends[is_last].match(text, end)):
            end = text.index(sign, end + 1)
        value = text[at:end].removesuffix(leading_space(self.stop))
        return html.unescape(value) if self.escapes_markup else value, after

    def _typed(self, text: str, key: re.Match[str], parameters: Mapping[str, Any]) -> Any:
        schema, is_required = member(parameters, key[1].strip(), parameters)
        if self.middles["string"] == self.middles["integer"]:
            return typed(text, schema, parameters, is_required)
        if key["other"] is None:
            return text
        value = whole_literal(text)
        return typed(text, schema, parameters, is_required) if value is ABSENT else value


@dataclass(frozen=True)
class Elements:
    """Each key is a tag's name, and lists and objects are tags within it."""

    first: str
    opening: str
    closing: str
    item: str
    """The name of the tags in a list."""
    last: str

    def read(
        self, text: str, at: int, name: str, functions: Mapping[str, Any], is_last: bool
    ) -> Read:
        children, at = self._children(text, past(self.first, text, at))
        schema = _parameters(functions, name)
        return Read(name, self._object(children, schema, schema), past(self.last, text, at))

    def _children(self, text: str, at: int) -> tuple[list[tuple[str, Any]], int]:
        children, opening = [], re.compile(loosely(self.opening))
        while (found := opening.match(text, at)) and not found[1].startswith("/"):
            closing = self.closing.replace(KEY, found[1])
            content: Any
            try:
                content, at = self._children(text, found.end())
                at = past(closing, text, at)
            except ValueError:
                content = None
            if not content:
                at = text.index(closing, found.end())
                content, at = text[found.end() : at], at + len(closing)
                if opening.match(content) and self.opening.partition(KEY)[0] != "<":
                    raise ValueError("a tag is still open")
            children.append((found[1], content))
        return children, at

    def _object(self, children: Any, schema: Any, root: Mapping[str, Any]) -> dict[str, Any]:
        fields = {k: self._value(v, *member(schema, k, root), root) for k, v in children}
        return {key: value for key, value in fields.items() if value is not ABSENT}

    def _value(self, content: Any, schema: Any, is_required: bool, root: Mapping[str, Any]) -> Any:
        allowed = alternatives(schema, root)
        kinds = set(map(kind_of, allowed))
        if content == "" and "string" not in kinds and kinds & {"array", "object"}:
            return [] if "array" in kinds else {}
        if isinstance(content, str):
            return typed(content, schema or {}, root, is_required)
        if kinds != {"object"} and all(key == self.item for key, _ in content):
            items = {"anyOf": [each["items"] for each in allowed if "items" in each] or [{}]}
            return [self._value(each, items, True, root) for _, each in content]
        return self._object(content, schema, root)


Arguments = Json | Pairs | Elements
