"""Fields and headers that a session leaves out of its keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from typing import Any

from continuum.errors import InvalidRequest

_HEADER = "header:"


def names_of(ignore: object) -> tuple[str, ...]:
    names = (ignore,) if isinstance(ignore, str) else ignore
    names = tuple(names) if isinstance(names, Iterable) else (None,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidRequest(f"ignore must be names of fields or headers, not {ignore!r:.80}")
    if needed := {"model", "messages", "prompt", "input", "contents"}.intersection(names):
        raise InvalidRequest(f"ignore cannot have {min(needed)!r}, which is what a call asks")
    return tuple(filter(None, names))


class Ignored:
    """A name is a top-level field's, a query field's or a header's, and may have `*` in it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._is_field = _any_of(name for name in names if not name.startswith(_HEADER))
        self._is_header = _any_of(name.removeprefix(_HEADER).lower() for name in names)

    def without(self, options: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in options.items() if not self._is_field(name)}
        if http := options.get("<http>"):
            kept["<http>"] = http = dict(http)
            for part, is_ignored in (("headers", self._is_header), ("query", self._is_field)):
                if part in http:
                    http[part] = {n: v for n, v in http[part].items() if not is_ignored(n)}
        return kept


def _any_of(patterns: Iterable[str]) -> Any:
    return re.compile("|".join(map(translate, patterns)) or "(?!)").match
