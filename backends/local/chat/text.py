"""From generated tokens to text, in whole characters and up to a stop string."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any


class Detokenizer:
    """A token's text may depend on the one before, and a character may span several tokens."""

    def __init__(self, tokenizer: Any, silent_ids: Collection[int]) -> None:
        self._tokenizer, self._silent_ids = tokenizer, silent_ids
        self._ids: list[int] = []
        self._context = 0
        """Where the ids begin that are decoded again, as context for the new ones."""
        self._done = 0

    def push(self, token: int) -> str:
        if self._tokenizer is None or token in self._silent_ids:
            return ""
        self._ids.append(token)
        text = self._new_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._done = self._done, len(self._ids)
        return text

    def flush(self) -> str:
        """What is left at the end: bytes that never became a character."""
        return self._new_text() if self._done < len(self._ids) else ""

    def _new_text(self) -> str:
        before, after = (
            self._tokenizer.decode(self._ids[self._context : end], skip_special_tokens=False)
            for end in (self._done, len(self._ids))
        )
        return str(after[len(before) :])


def unsure_len(text: str, markers: Sequence[str]) -> int:
    """How many of the last characters could still grow into a marker."""
    longest = min(len(text), max(map(len, markers), default=1) - 1)
    return next(
        (n for n in range(longest, 0, -1) if any(m.startswith(text[-n:]) for m in markers)), 0
    )


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.has_stopped = False

    def push(self, text: str, is_last: bool = False) -> str:
        """The text that is now sure to come before any stop string."""
        if self.has_stopped:
            return ""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        sure = len(text) - (0 if is_last else unsure_len(text, self._stops))
        self._held = text[sure:]
        return text[:sure]
