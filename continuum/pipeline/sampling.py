"""Tells a user, once, that wrapping has stored nothing because every call was sampled."""

from __future__ import annotations

from continuum.errors import advise

ENOUGH_CALLS = 3
"""After so many it does not wait for the session's end, which may be far off."""


class SampledCalls:
    def __init__(self) -> None:
        self._count, self._is_settled = 0, False

    def note(self, is_unstored_sample: bool) -> None:
        """For each wrapped call that has its reply."""
        self._count += 1
        self._is_settled |= not is_unstored_sample
        if self._count >= ENOUGH_CALLS:
            self.tell()

    def tell(self) -> None:
        was_settled, self._is_settled = self._is_settled, True
        if self._count and not was_settled:
            advise(
                "no wrapped call has been stored: each was sampled, as a call with no temperature "
                "is. Open the session with sampled='replay' (for `continuum serve`, --sampled "
                "same), or give temperature=0"
            )
