"""The semantic tier: which earlier reply, if any, answers a question."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from continuum.calls import Reason
from continuum.concurrency import ForkSafe
from continuum.errors import describe
from continuum.keys import digest
from continuum.metrics.totals import CacheTierStats
from continuum.scope import Scope
from continuum.sizes import check_count, parse_size
from continuum.stored import StoredReply
from continuum.tiers.question import Outcome, Question
from continuum.tiers.semantic.embeddings import EmbeddingProvider, unit_vectors
from continuum.tiers.semantic.verifier import EntailmentVerifier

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
        from continuum.store.questions import QuestionRows
        from continuum.store.store import Store
        from continuum.tiers.semantic.search import Search

        super().__init__()
        self.max_entries = check_count(max_entries, "max_entries")
        self.threshold, self.mode, self.store = threshold, mode, store
        memory_bytes = parse_size(memory, "memory")
        self._rows = QuestionRows(store or Store(None, memory_bytes * 7 // 8))
        self._search = Search(self._rows, memory_bytes if store else memory_bytes // 8)
        self._verifier = EntailmentVerifier()

    def _embed(self, question: Question, embedder: EmbeddingProvider) -> tuple[bytes, Any]:
        [vector] = unit_vectors(embedder.embed([question.text]), 1)
        return question.scope + digest(embedder.identity, str(len(vector)))[:8], vector

    def lookup(
        self,
        question: Question,
        embedder: EmbeddingProvider,
        is_usable: Callable[[StoredReply], Reason | None],
    ) -> Outcome:
        """Never raises. `is_usable` gives None, or why an entry (expired, refused) is barred."""
        try:
            scope, vector = notes = self._embed(question, embedder)
            miss = Outcome(Reason.FIRST_SEEN)
            for similarity, near in self._search.nearest(scope, vector, self.threshold)[0][:3]:
                if barred := is_usable(near.entry):
                    miss = Outcome(barred)
                elif (verdict := self._verifier(near.text, question.text)) is True:
                    reason = Reason.SHADOW if self.mode == "shadow" else Reason.HIT
                    return Outcome(reason, f"like {near.text!r}", near.entry, similarity, notes)
                else:
                    miss = Outcome(Reason.VETO, str(verdict), None, similarity)
            return replace(miss, notes=notes)
        except Exception as error:
            return Outcome(Reason.UNAVAILABLE, describe(error))

    def learn(
        self,
        question: Question,
        embedder: EmbeddingProvider,
        outcome: Outcome | None,
        entry: StoredReply,
    ) -> Outcome | None:
        from continuum.store.questions import StoredQuestion
        from continuum.tiers.semantic.search import pack

        try:
            scope, vector = (outcome and outcome.notes) or self._embed(question, embedder)
        except Exception:
            self.forget(entry.key)
            return None
        row = StoredQuestion(scope, question.text, pack(vector), b"", entry)
        self._rows.put([row], self.max_entries, set())
        return None

    def forget(self, key: bytes) -> None:
        self._rows.remove(Scope("key", key.hex()))

    def drop(self, scope: Scope) -> int:
        if scope.kind != "key":
            self._search.clear()
        return 0 if self.store else self._rows.remove(scope)

    def merge(self, source: SemanticCacheIndex) -> None:
        news = (row for row in source._rows if self._rows.is_news(row.entry))
        while batch := list(islice(news, 256)):
            self._rows.put(batch, self.max_entries, set())

    def stats(self) -> CacheTierStats:
        count, size_bytes = self._rows.totals()
        return CacheTierStats("semantic", count, self.max_entries, size_bytes)
