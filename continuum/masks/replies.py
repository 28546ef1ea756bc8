"""Puts a request's own masked values where a stored reply quotes those that it was made for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from continuum.calls import MASKED_VALUES
from continuum.masks.noise import parts_of
from continuum.masks.patterns import Masks, Span, apart, escaped, places_of, stands_alone
from continuum.masks.requests import Masked
from continuum.masks.texts import Rewriter
from continuum.wire.api import EVENTS, Json

_JSON_FIELDS = ("arguments", "partial_json", "input")
_OF_THE_TEXT = ("logprobs", "logprobsResult", "token_ids", "annotations", "audio")
"""These describe the text as the model wrote it, and cannot be made for another."""
_PIECES = (
    *("text", "content", "partial_json", "arguments", "input", "generation", "outputText"),
    *("completion", "reasoning", "reasoning_content"),
)
"""The fields whose text a stream gives piece by piece."""
_MIN_CUT_CHARS = 4

Edit = tuple[int, int, str]


class Conflict(Exception):
    """The stored reply cannot be made right for this request, for the reason given."""


class Adapted(NamedTuple):
    payload: bytes
    num_changed: int
    """How many of the values are not those that the reply was made for."""
    is_edited: bool


def with_values(payload: bytes, masked: Masked) -> bytes:
    """A reply's JSON as it is stored: with the values that it was made for."""
    return b'%s,"%s":%s}' % (payload[:-1], MASKED_VALUES.encode(), orjson.dumps([*masked.values]))


def adapted(payload: bytes, masked: Masked, masks: Masks) -> Adapted:
    """`payload` is from `with_values`, for a request with the same key. Raises `Conflict`."""
    reply = orjson.loads(payload)
    pairs = list(zip(reply.pop(MASKED_VALUES), masked.values, strict=True))
    if not (changed := [old for old, new in pairs if old != new]):
        return Adapted(payload, 0, False)
    substitution = _Substitution(masks, _replacements(pairs, masked.values))
    if reply["finish_reason"] == "length":
        _check_ending(reply, changed)
    raw = reply["raw"] or {}
    raw.pop("context", None)  # Ollama's token ids of the old prompt
    events = raw.pop(EVENTS, None)
    edited = substitution.rewritten(reply)
    if events is not None:
        edited["raw"][EVENTS] = substitution.in_stream(events)
    if substitution.has_edited:
        if field := next(_fields_of_the_text(reply), None):
            raise Conflict(f"it quotes a value that has changed, and has {field} of that text")
        edited["tokens"] = None
    return Adapted(orjson.dumps(edited), len(changed), substitution.has_edited)


class _Replacement(NamedTuple):
    text: str | None
    """None where there is no telling."""
    mask: str


def _replacements(pairs: list[tuple[str, str]], masks: dict[str, str]) -> dict[str, _Replacement]:
    """Values that have not changed are here too: they may have a changed one within them."""
    found: dict[str, _Replacement] = {}
    for old, new in pairs:
        theirs, parts = _forms(masks[new], new), dict[str, str | None]()
        for part, text in _forms(masks[new], old).items():
            parts.setdefault(text, theirs.get(part))
        for text, other in parts.items():
            if found.setdefault(text, _Replacement(other, masks[new])).text != other:
                found[text] = _Replacement(None, masks[new])
    found |= {old: _Replacement(new, masks[new]) for old, new in pairs}
    # A reply that made up what is now one of the values would make two things look like one.
    return {new: _Replacement(None, masks[new]) for _, new in pairs} | found


def _forms(mask: str, value: str) -> dict[str, str]:
    forms = parts_of(mask, value) | {"unescaped": value}
    if "\\" in value:  # it may have been found within JSON
        with suppress(ValueError):
            forms["unescaped"] = orjson.loads(f'"{value}"')
    return forms


def _check_ending(reply: Json, changed: list[str]) -> None:
    calls = ((call.get("function") or {}).get("arguments") for call in reply["tool_calls"][-1:])
    for text in (reply["text"], *calls):
        for old in changed:
            starts = tuple(old[:length] for length in range(_MIN_CUT_CHARS, len(old)))
            if isinstance(text, str) and text.endswith(starts):
                raise Conflict("it was cut short within a value that has changed")


def _fields_of_the_text(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _fields_of_the_text(item)
    elif isinstance(value, dict):
        yield from filter(value.get, _OF_THE_TEXT)
        for name in value.keys() - {"input", "args", "arguments"}:
            yield from _fields_of_the_text(value[name])


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        return text.lstrip().startswith(("{", "[")) and orjson.loads(text) is not None
    return False


class _Substitution(Rewriter):
    """All values are replaced in one pass, so two that have changed places stay two."""

    def __init__(self, masks: Masks, replacements: dict[str, _Replacement]) -> None:
        self._masks, self._replacements, self.has_edited = masks, replacements, False
        self._edits: dict[tuple[str, bool], list[Edit]] = {}
        """A provider's own response repeats the reply's texts."""

    def text(self, text: str, field: str) -> str:
        return _applied([text], self._edits_of(text, field))[0]

    def number(self, number: float) -> object:
        if (found := self._replacements.get(old := str(number))) is None or found.text == old:
            return number
        with suppress(ValueError):
            if type(new := orjson.loads(found.text or "")) in (int, float):
                self.has_edited = True
                return new
        raise Conflict(f"it has {old} as a number, for which this request has none")

    def in_stream(self, events: list[Json]) -> list[Json]:
        """A value may lie across several events, so their pieces are edited as one text."""
        streams = defaultdict[tuple[object, ...], list[tuple[Json, str]]](list)
        edited = _Outside(self).rewritten(events)
        for event in edited:
            for path, holder, field in _pieces(event, ()):
                streams[path].append((holder, field))
        for places in streams.values():
            pieces = [holder[field] for holder, field in places]
            edits = self._edits_of("".join(pieces), places[0][1])
            for (holder, field), piece in zip(places, _applied(pieces, edits), strict=True):
                holder[field] = piece
        return list(edited)

    def _edits_of(self, text: str, field: str) -> list[Edit]:
        is_whole_json = _is_json(text)
        key = text, is_whole_json or (field in _JSON_FIELDS and text.startswith("{"))
        if (edits := self._edits.get(key)) is None:
            edits = self._edits[key] = self._find(*key)
            if edits and is_whole_json and not _is_json(_applied([text], edits)[0]):
                raise Conflict("this request's values do not fit into its JSON")
        self.has_edited |= bool(edits)
        return edits

    def _find(self, text: str, is_json: bool) -> list[Edit]:
        present: dict[str, _Replacement] = {}
        for old, (new, mask) in self._replacements.items():
            for form, spelled in enumerate(escaped(old) if is_json else [old]):
                if spelled in text:
                    theirs = escaped(new)[form] if is_json and new is not None else new
                    present.setdefault(spelled, _Replacement(theirs, mask))
        own = self._masks.spans(text) if present else []
        quotes = (Span(*at, present[old].mask) for old in present for at in places_of(old, text))
        edits = []
        for start, end, _ in apart(quote for quote in quotes if _is_quote(text, quote, own)):
            if (new := present[old := text[start:end]].text) is None:
                raise Conflict(f"it has {old!r:.80}, which could mean either of two values now")
            if new != old:
                edits.append((start, end, new))
        return edits


def _is_quote(text: str, quote: Span, matches: list[Span]) -> bool:
    """A longer match of its own mask is another value, unless that is a date with a time."""
    for start, end, mask in matches:
        if mask == quote.mask and start <= quote.start and quote.end <= end:
            if (start, end) == quote[:2]:
                return True
            if mask != "timestamps":
                return False
    return stands_alone(text, quote.start, quote.end)


def _pieces(value: Any, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], Json, str]]:
    """Each piece of a text, under a path that the other pieces of that text have too."""
    if isinstance(value, list):
        for item in value:
            yield from _pieces(item, path)
    elif isinstance(value, dict):
        path += tuple(str(value.get(n) or 0) for n in ("index", "contentBlockIndex", "thought"))
        for field, inner in value.items():
            if isinstance(inner, str) and field in _PIECES:
                yield (*path, field), value, field
            elif field not in ("args", "input", "arguments"):
                yield from _pieces(inner, (*path, field))


class _Outside(Rewriter):
    """Substitutes in all of an event but its pieces, and thinking, which a later event signs."""

    def __init__(self, substitution: _Substitution) -> None:
        self._substitution = substitution

    def text(self, text: str, field: str) -> str:
        is_left = field in _PIECES or field == "thinking"
        return text if is_left else self._substitution.text(text, field)

    def number(self, number: float) -> object:
        return self._substitution.number(number)


def _applied(pieces: list[str], edits: list[Edit]) -> list[str]:
    """The edits are of the joined pieces. A new value goes into the piece where the old began."""
    edited, offset = [], 0
    for piece in pieces:
        parts, at = [], 0
        for start, end, new in edits:
            if start - offset < len(piece) and end > offset:
                if start >= offset:
                    parts += [piece[at : start - offset], new]
                at = end - offset
        edited.append("".join([*parts, piece[at:]]))
        offset += len(piece)
    return edited
