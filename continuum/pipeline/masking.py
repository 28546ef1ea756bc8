"""One call's dealings with its masks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from continuum.masks import Conflict, Masked, Masks, adapted, mask_request, with_values
from continuum.pipeline.call import Call
from continuum.stored import StoredReply

_BOUND_THINKING = "bound to a different conversation"
"""How Anthropic refuses thinking that it signed after another prompt."""
_THINKING = ("thinking", "redacted_thinking")


class Masking:
    def __init__(self, masks: Masks, masked: Masked) -> None:
        self._masks, self._masked = masks, masked
        self.keyed_body, self.counts = masked.keyed_body, masked.counts()
        self.conflict: Conflict | None = None
        self._outcome = ""
        self.has_dropped_thinking = False

    @classmethod
    def of(cls, call: Call) -> Self | None:
        """None for a call with nothing to mask, whose key is then as it is with no masks."""
        masked = call.mask and mask_request(call.mask, call.keyed_body)
        return cls(call.mask, masked) if call.mask and masked else None

    def to_store(self, payload: bytes) -> bytes:
        return with_values(payload, self._masked)

    def to_serve(self, entry: StoredReply) -> StoredReply | None:
        """With this request's values in its reply. None if they cannot be put there."""
        try:
            payload, num_changed, is_edited = adapted(entry.reply, self._masked, self._masks)
        except Conflict as conflict:
            self.conflict, self._outcome = conflict, str(conflict)
            return None
        self.conflict, self._outcome = None, f"{num_changed or 'none'} had changed"
        self._outcome += ", and the reply was given the new ones" * is_edited
        return entry._replace(reply=payload)

    def drops_thinking(self, status: int | None, message: str) -> bool:
        """Whether a call that was refused is to be sent again, with no thinking in its history.

        Earlier turns may have been hits, whose thinking was signed for other masked values.
        """
        if status != 400 or _BOUND_THINKING not in message or self.has_dropped_thinking:
            return False
        self.has_dropped_thinking = True
        return True

    def detail(self, is_found: bool) -> str:
        """For the memo's line in the step's record."""
        counts = ", ".join(f"{count} of {name}" for name, count in self.counts.items())
        notes = [f"masked: {counts or 'the ids of calls'}", self._outcome * is_found]
        dropped = "sent without earlier turns' thinking, which was signed for another prompt"
        return "; ".join(filter(None, [*notes, dropped * self.has_dropped_thinking]))


def without_thinking(messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """In Anthropic's shape, or in ours."""
    kept = []
    for message in messages:
        kept.append(message := {n: v for n, v in message.items() if n != "thinking_blocks"})
        if isinstance(blocks := message.get("content"), list):
            message["content"] = [block for block in blocks if block.get("type") not in _THINKING]
    return kept
