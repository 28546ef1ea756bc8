"""Collects the rules of a grammar in llguidance's Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from continuum.backends.local.chat.markers import ID, INDEX, NAME

ANY = "/(?s:.*)/"
_SLOT_RULES = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(*markers: str) -> str:
    """A terminal for any text that has none of them."""
    return " & ".join([ANY, *(f"~({ANY} {quoted(each)} {ANY})" for each in markers if each)])


class Lark:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """The special tokens are those that no text spells."""
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, prefix: str = "r", attribute: str = "") -> str:
        """A name for it."""
        if (name := self._names.get((prefix, body))) is None:
            name = self._names[prefix, body] = f"{prefix}{len(self._names)}"
            self.define(name + attribute, body or '""')
        return name

    def reserve(self) -> str:
        """A name to be defined later, for a rule that contains itself."""
        name = f"r{len(self._names)}"
        self._names["", name] = name
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, "T")

    def has_token(self, marker: str) -> bool:
        return marker in self._special_ids

    def letters(self, text: str) -> str:
        """One by one: the lexer never backs up, so no fixed text may be the start of another."""
        return " ".join(map(quoted, text))

    def fixed(self, text: str, name: str = "") -> str:
        """A template's text, with its markers and slots."""
        slots, parts = {**_SLOT_RULES, NAME: self.letters(name)}, []
        for n, part in enumerate(self._special.split(text)):
            if n % 2:
                parts.append(f"<[{self._special_ids[part]}]>")
            else:
                parts += [slots.get(letter) or quoted(letter) for letter in part]
        return self.rule(" ".join(parts)) if parts else ""

    def then(self, terminal: str, closing: str) -> str:
        """Text that cannot contain the closing, and the closing."""
        plain = self._special.split(closing)[0]
        first = self.terminal(f"({terminal}) {quoted(plain) if plain else ''}")
        return f"{first} {self.fixed(closing[len(plain) :])}"

    def until(self, closing: str) -> str:
        """Any text, up to and with the first such closing."""
        plain, *rest = self._special.split(closing)
        if not plain:
            return self.then(without(rest[0]), closing)
        lazy = self.rule(f"{ANY} {quoted(plain)}", "lazy", "[lazy]")
        return f"{lazy} {self.fixed(''.join(rest))}"
