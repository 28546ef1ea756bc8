"""A request with numbers in place of its masked values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import orjson

from continuum.keys import exact
from continuum.masks.patterns import (
    BUILT_IN,
    Masks,
    Span,
    apart,
    escaped,
    masks_of,
    places_of,
    stands_alone,
)
from continuum.masks.texts import Rewriter

_PROMPT_OPTIONS = (
    *("system", "instructions", "systemInstruction", "system_instruction"),
    *("tools", "toolConfig", "documents", "suffix", "date"),
)
"""The options that a model reads. The others are settings, such as an API's dated version."""
_MODELS_OWN = ("assistant", "model", "function_call", "custom_tool_call", "reasoning")
MIN_UNIQUE_CHARS = 8
"""A shorter value may be in a prompt by chance."""


class Masked(NamedTuple):
    body: bytes
    """JSON, in which a value is as in "⟨uuids 2⟩", and any "⟨" of the text's own is doubled."""
    values: dict[str, str]
    """Each value's mask, in order of appearance."""

    @property
    def keyed_body(self) -> bytes:
        """Unlike that of any request which spells its placeholders out."""
        return b"masked " + self.body

    def counts(self) -> dict[str, int]:
        return dict(Counter(self.values.values()))


class _Masking(Rewriter):
    def __init__(self, masks: Masks) -> None:
        self.values: dict[str, str] = {}
        self.ids: dict[str, str] = {}
        self.is_reply = False
        self._masks, self._placeholders = masks, dict[str, str]()
        self._quotes: dict[str, str] = {}
        """The value behind each text that its pattern would not find, as when a reply quotes it."""

    def text(self, text: str, field: str) -> str:
        spans, pieces, at = self._masks.spans(text), [], 0
        if self._quotes:
            spans = apart([*self._quoted(text), *spans])
        for start, end, mask in spans:
            pieces += [text[at:start].replace("⟨", "⟨⟨"), self._placeholder(text[start:end], mask)]
            at = end
        return "".join([*pieces, text[at:].replace("⟨", "⟨⟨")])

    def _quoted(self, text: str) -> list[Span]:
        return [
            Span(*place, "")
            for quote in self._quotes
            if quote in text and (self.is_reply or len(quote) >= MIN_UNIQUE_CHARS)
            for place in places_of(quote, text)
            if stands_alone(text, *place)
        ]

    def _placeholder(self, value: str, mask: str) -> str:
        value = self._quotes.get(value, value)
        if value not in self.values:
            self.values[value] = mask
            label = mask if mask in BUILT_IN else "pattern"
            self._placeholders[value] = f"⟨{label} {len(self.values)}⟩"
            for quote in () if mask in BUILT_IN else (value, *escaped(value)[:2]):
                if self._masks.spans(quote) != [(0, len(quote), mask)] or quote != value:
                    self._quotes.setdefault(quote, value)
        return self._placeholders[value]

    def id(self, id: str) -> str:
        """It only pairs a call with its result, so it is numbered apart, and put in no reply."""
        if not self._masks.spans(id):
            return id.replace("⟨", "⟨⟨")
        return self.ids.setdefault(id, f"⟨id {len(self.ids) + 1}⟩")

    def number(self, number: float) -> object:
        """As a reply quoted it. It is in an object, which no text can be taken for."""
        placeholder = self.is_reply and self._placeholders.get(str(number))
        return {"⟨number⟩": placeholder} if placeholder else number

    def message(self, message: Any) -> Any:
        self.is_reply = _is_reply(message)
        return self.rewritten(message)


def _is_reply(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role", message.get("type")) in _MODELS_OWN


def mask_request(masks: Masks, body: bytes) -> Masked | None:
    """`body` is a canonical request. None if it has nothing to mask."""
    request, masking = orjson.loads(body), _Masking(masks)
    options = request["options"]
    try:
        for name in filter(options.get, _PROMPT_OPTIONS):
            options[name] = masking.rewritten(options[name])
        for kind in request.keys() - {"options", "embedding"}:  # a vector is of the very text
            is_chat = kind == "messages" and isinstance(request[kind], list)
            prompt = request[kind]
            request[kind] = [*map(masking.message, prompt)] if is_chat else masking.message(prompt)
    except RecursionError:
        return None
    if not (masking.values or masking.ids):
        return None
    return Masked(exact(orjson.dumps(request)), masking.values)


def masked_body(names: Iterable[str], body: bytes) -> bytes:
    """To compare with another's, or to show."""
    masks = masks_of([*names])
    masked = masks and mask_request(masks, body)
    return masked.body if masked else body


def helpful_masks(body: bytes, other: bytes, in_use: Sequence[str] = ()) -> list[str]:
    """The built-in masks to add for two requests to share a key. Empty if none would do that."""

    def are_equal_under(names: list[str]) -> bool:
        return masked_body([*in_use, *names], body) == masked_body([*in_use, *names], other)

    needed = [name for name in BUILT_IN if name not in in_use]
    if not are_equal_under(needed):
        return []
    for name in list(needed):
        if are_equal_under(others := [each for each in needed if each != name]):
            needed = others
    return needed


class _WithoutIds(Rewriter):
    def text(self, text: str, field: str) -> str:
        return text

    def id(self, id: str) -> str:
        return ""


def without_replies(body: bytes) -> bytes:
    """What the program asked, less the model's turns: those repeat once the earlier calls hit."""
    request = orjson.loads(body)
    if isinstance(messages := request.get("messages"), list):
        asked = [message for message in messages if not _is_reply(message)]
        request["messages"] = _WithoutIds().rewritten(asked)
    return orjson.dumps(request)
