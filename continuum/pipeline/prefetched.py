"""What prefetches have put in a provider's cache, until a call uses it."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from continuum.concurrency import ForkSafe
from continuum.keys import digest

MAX_UNUSED = 64


class _Unused(NamedTuple):
    size_bytes: int
    key: bytes
    tokens: range


class Prefetched(ForkSafe):
    """An `owner` is a model and a namespace, and `start` is how canonical requests begin."""

    def __init__(self) -> None:
        super().__init__()
        self._unused: deque[_Unused] = deque(maxlen=MAX_UNUSED)

    def add(self, owner: tuple[str, str], start: bytes, tokens: range) -> None:
        with self.lock:
            self._unused.append(_Unused(len(start), digest(*owner, start), tokens))

    def use(self, owner: tuple[str, str], body: bytes, skipped: int) -> int:
        """How many of a request's first `skipped` tokens were prefetched, and so are no saving."""
        with self.lock:
            used = [u for u in self._unused if digest(*owner, body[: u.size_bytes]) == u.key]
            for each in used:
                self._unused.remove(each)
        return len({token for each in used for token in each.tokens if token < skipped})
