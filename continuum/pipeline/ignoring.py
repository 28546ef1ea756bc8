"""Fields, headers and ids that a session leaves out of its keys."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import translate
from typing import Any

import orjson

from continuum.errors import InvalidRequest
from continuum.keys import exact
from continuum.masks.texts import Rewriter

_HEADER = "header:"
_RANDOM_ID = r"(?:[a-z]+[_-]){0,3}[0-9a-f]{8,32}(?:-[0-9a-f]{4,12}){0,4}"
"""A UUID, or some of its digits. The ids of OpenAI's, Anthropic's and Bedrock's calls differ."""
_IS_RANDOM_ID = re.compile(_RANDOM_ID).fullmatch
_HAS_RANDOM_ID = re.compile(f'(?:call_id|use_id|UseId)":"{_RANDOM_ID}"'.encode()).search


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

    def without_call_ids(self, body: bytes) -> bytes:
        """A canonical request, with numbers for the ids that a framework gave its tool calls."""
        if not (self._is_field("tool_call_id") and _HAS_RANDOM_ID(body)):
            return body
        request, ids = orjson.loads(body), _CallIds()
        with suppress(RecursionError, KeyError):
            ids.rewritten(request["messages"])  # to count them
            ids.number_pairs()
            return exact(orjson.dumps(request | {"messages": ids.rewritten(request["messages"])}))
        return body


class _CallIds(Rewriter):
    def __init__(self) -> None:
        self._counts, self._numbers = Counter[str](), dict[str, str]()

    def number_pairs(self) -> None:
        """An id that is in a request only once may name a call that the provider keeps."""
        pairs = (id for id, count in self._counts.items() if count > 1 and _IS_RANDOM_ID(id))
        self._numbers = {id: f"<call {number}>" for number, id in enumerate(pairs, start=1)}

    def text(self, text: str, field: str) -> str:
        return text

    def id(self, id: str) -> str:
        self._counts[id] += 1
        return self._numbers.get(id, id)


def _any_of(patterns: Iterable[str]) -> Any:
    return re.compile("|".join(map(translate, patterns)) or "(?!)").match
