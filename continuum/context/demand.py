"""What an engine hands to a `ContextCacheRequest`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from continuum.context.media import MediaItem
from continuum.policy import ReusePolicy


@dataclass(frozen=True, slots=True)
class CacheDemand:
    """What a request asks of the cache. The sequences are by slot, and may be left empty."""

    namespace: str = ""
    policy: ReusePolicy = field(default_factory=ReusePolicy)
    resume_points: Sequence[Collection[int]] = ()
    """Positions at which later requests are expected to part from the prompt."""
    media: Sequence[Sequence[MediaItem]] = ()


@dataclass(slots=True)
class DecodeContext:
    """The engine's side of the slots. A history is the prompt, then the tokens sampled so far."""

    histories: list[list[int]]
    finished: set[int] = field(default_factory=set)
    """The slots whose replies have ended normally."""


class HiddenRows(Protocol):
    """A model's last hidden states, a row for each token. A recurrent state has room for one."""

    def save(self, row: int, handle: int) -> None: ...

    def load(self, handle: int, row: int) -> None: ...
