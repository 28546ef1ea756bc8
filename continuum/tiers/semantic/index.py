"""The interface that the pipeline calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from continuum.calls import Reason
from continuum.concurrency import ForkSafe
from continuum.metrics.totals import CacheTierStats
from continuum.scope import Scope
from continuum.stored import StoredReply
from continuum.tiers.question import Outcome, Question
from continuum.tiers.semantic.embeddings import EmbeddingProvider

if TYPE_CHECKING:
    from continuum.store.store import Store


class SemanticCacheIndex(ForkSafe):
    def __init__(
        self,
        max_entries: int = 100_000,
        threshold: float = 0.9,
        *,
        mode: str = "verify",
        memory: int | str = "256MB",
        store: Store | None = None,
    ) -> None:
        """`mode` is "verify", "consensus" or "shadow"."""
        super().__init__()
        self.max_entries, self.store = max_entries, store

    def lookup(
        self,
        question: Question,
        embedder: EmbeddingProvider,
        is_usable: Callable[[StoredReply], Reason | None],
    ) -> Outcome:
        """Never raises. `is_usable` gives None, or why an entry (expired, refused) is barred."""
        raise NotImplementedError

    def learn(
        self,
        question: Question,
        embedder: EmbeddingProvider,
        outcome: Outcome | None,
        entry: StoredReply,
    ) -> Outcome | None:
        """The backend has answered; `outcome` is None if there was no lookup (a refresh).

        Never raises. Returns the outcome to record: in shadow mode it says whether it matched.
        """
        raise NotImplementedError

    def forget(self, key: bytes) -> None:
        """Removes the entry of this memo key, if there is one, from memory and the store."""
        raise NotImplementedError

    def drop(self, scope: Scope) -> int:
        """Drops from memory what the scope covers (the store's rows are deleted for it)."""
        raise NotImplementedError

    def merge(self, source: SemanticCacheIndex) -> None:
        """Adds all of another's entries, from its memory or store, without embedding anything."""
        raise NotImplementedError

    def stats(self) -> CacheTierStats:
        raise NotImplementedError
