"""The semantic tier: which earlier reply, if any, answers a question."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from continuum.batches import batched
from continuum.calls import Reason
from continuum.concurrency import ForkSafe
from continuum.errors import InvalidRequest, describe
from continuum.extras import require
from continuum.keys import digest
from continuum.metrics.totals import CacheTierStats
from continuum.scope import Scope
from continuum.sizes import check_count, parse_size
from continuum.stored import StoredReply
from continuum.tiers.question import Outcome, Question, answer_of
from continuum.tiers.semantic.embeddings import EmbeddingProvider, unit_vectors
from continuum.tiers.semantic.paraphrase import ParaphraseVerifier
from continuum.tiers.semantic.verifier import Verifier

if TYPE_CHECKING:
    from continuum.store.store import Store
    from continuum.tiers.semantic.embeddings import Vectors
    from continuum.tiers.semantic.judges import Ballot, Usable

DEFAULT_THRESHOLD = 0.82
MODES = ("verify", "consensus", "shadow")


def _is_number(value: object, above: float, up_to: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and above < value <= up_to


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "mode": (lambda mode: mode in MODES, f"one of {', '.join(MODES)}"),
    "threshold": (lambda value: _is_number(value, 0, 1), "a similarity above 0 and at most 1"),
    "max_error": (lambda value: _is_number(value, 0, 0.5), "a share above 0 and at most 0.5"),
    "ttl": (lambda ttl: ttl is None or _is_number(ttl, 0, 1e12), "a number of seconds, or None"),
    "verifier": (callable, "a function of the stored question and the new one"),
}


@dataclass(frozen=True)
class ShadowReport:
    """Of the lookups made in shadow mode, since this index was made."""

    lookups: int = 0
    would_serve: int = 0
    matched: int = 0
    """Those of `would_serve` for which the backend gave the same text."""


class _Notes(NamedTuple):
    scope: bytes
    """The question's, followed by a digest of the embedder."""
    vector: Vectors
    ballot: Ballot | None = None


class SemanticCacheIndex(ForkSafe):
    """Questions and their replies, in a store or in `memory` of its own."""

    mode: str
    threshold: float
    max_error: float
    ttl: float | None
    verifier: Verifier

    def __init__(
        self,
        max_entries: int = 100_000,
        threshold: float = DEFAULT_THRESHOLD,
        *,
        mode: str = "verify",
        verifier: Verifier | None = None,
        max_error: float = 0.01,
        ttl: float | None = None,
        memory: int | str = "256MB",
        store: Store | None = None,
    ) -> None:
        require("the semantic tier", "semantic", "faiss", "numpy")
        from continuum.store.rows.questions import QuestionRows
        from continuum.store.store import Store
        from continuum.tiers.semantic.consensus import Calibrations
        from continuum.tiers.semantic.search import Search

        super().__init__()
        self.max_entries, self.store = check_count(max_entries, "max_entries"), store
        verifier = ParaphraseVerifier() if verifier is None else verifier
        self.configure(
            mode=mode, threshold=threshold, max_error=max_error, ttl=ttl, verifier=verifier
        )
        memory_bytes = parse_size(memory, "memory")
        row_bytes = None if store else max(1, memory_bytes * 13 // 16)
        self._rows = QuestionRows(store or Store(None), max_entries, row_bytes)
        self._calibrations = Calibrations(self._rows, memory_bytes // 16)
        self._search = Search(self._rows, memory_bytes * 15 // 16 - (row_bytes or 0))
        self._shadow = ShadowReport()

    def configure(self, **settings: Any) -> None:
        """Changes any of `mode`, `threshold`, `verifier`, `max_error` and `ttl`."""
        for name, value in settings.items():
            if name not in _RULES:
                raise InvalidRequest(f"{name!r} is not a setting; they are {', '.join(_RULES)}")
            if not _RULES[name][0](value):
                raise InvalidRequest(f"{name} must be {_RULES[name][1]}, not {value!r:.80}")
        vars(self).update(settings)

    def lookup(self, question: Question, embedder: EmbeddingProvider, is_usable: Usable) -> Outcome:
        """Never raises. `is_usable` gives None, or why an entry (expired, refused) is barred."""
        try:
            notes = _embed(question, embedder)
        except Exception as error:
            return Outcome(Reason.UNAVAILABLE, f"the embedder failed: {describe(error)}")
        try:
            outcome, ballot = self._judge(question, notes, is_usable)
        except Exception as error:
            outcome, ballot = Outcome(Reason.UNAVAILABLE, describe(error)), None
        if outcome.source:
            self._rows.count_use(outcome.source.key)
        if self.mode == "shadow":
            self._count_shadow("lookups")
            outcome = replace(outcome, reason=Reason.SHADOW) if outcome.source else outcome
        return replace(outcome, notes=notes._replace(ballot=ballot))

    def _judge(
        self, question: Question, notes: _Notes, is_usable: Usable
    ) -> tuple[Outcome, Ballot | None]:
        from continuum.tiers.semantic import consensus, judges

        votes = self.mode == "consensus"
        floor = consensus.MIN_SIMILARITY if votes else self.threshold
        neighbours, num_damaged, is_empty = self._search.nearest(notes.scope, notes.vector, floor)
        if not neighbours:
            miss = Outcome(Reason.DAMAGED if num_damaged else Reason.FIRST_SEEN)
            if is_empty and not num_damaged and self._rows.has_scope(question.scope):
                miss = Outcome(Reason.MODEL_CHANGED, "another embedder made the stored vectors")
            return miss, judges.Ballot() if votes else None
        if not votes:
            return judges.by_verifier(question.text, neighbours, is_usable, self.verifier), None
        calibration = self._calibrations.of(notes.scope)
        is_due = partial(self._calibrations.is_check_due, notes.scope, question.text)
        return judges.by_vote(neighbours, is_usable, calibration, self.max_error, is_due)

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
        answer = answer_of(entry)
        try:
            notes = outcome.notes if outcome else _embed(question, embedder)
        except Exception:
            notes = None
        if notes is None or (answer is None and notes.ballot is None):
            self.forget(entry.key)  # an earlier reply to this request has been superseded
        else:
            self._put(question, notes, entry, answer)
        if outcome is None or outcome.reason is not Reason.SHADOW or outcome.source is None:
            return None
        self._count_shadow("would_serve")
        if matched := answer == answer_of(outcome.source):
            self._count_shadow("matched")
        verdict = "it matched the backend's" if matched else "it differed from the backend's"
        return replace(outcome, detail=f"{outcome.detail}; {verdict}")

    def _put(
        self, question: Question, notes: _Notes, entry: StoredReply, answer: str | None
    ) -> None:
        from continuum.store.rows.questions import StoredQuestion
        from continuum.tiers.semantic.search import pack

        if answer is None:
            entry = entry._replace(reply=b"")  # never served, but it votes against its neighbours
        if self.ttl is not None and not entry.has_expired(entry.created_at + self.ttl, None):
            entry = entry._replace(expires_at=entry.created_at + self.ttl)
        evidence = notes.ballot.settled_by(answer).to_json() if notes.ballot else b""
        row = StoredQuestion(notes.scope, question.text, pack(notes.vector), evidence, entry)
        self._rows.put([row])

    def _count_shadow(self, name: str) -> None:
        with self.lock:
            self._shadow = replace(self._shadow, **{name: getattr(self._shadow, name) + 1})

    def shadow_report(self) -> ShadowReport:
        return self._shadow

    def forget(self, key: bytes) -> None:
        """Removes the entry of this memo key, if there is one, from memory and the store."""
        self._rows.remove(Scope("key", key.hex()))

    def drop(self, scope: Scope) -> int:
        """Drops from memory what the scope covers (the store's rows are deleted for it)."""
        if scope.kind != "key":  # one sketch without its row is harmless, and goes when found
            self._search.clear()
            self._calibrations.clear()
        return 0 if self.store else self._rows.remove(scope)

    def merge(self, source: SemanticCacheIndex) -> None:
        """Adds all of another's entries, from its memory or store, without embedding anything."""
        news = (row for row in source._rows if self._rows.is_news(row.entry))
        for batch in batched(news, 256):
            self._rows.put(batch)

    def size(self) -> int:
        return self.stats().entries

    def stats(self) -> CacheTierStats:
        count, size_bytes = self._rows.totals()
        return CacheTierStats("semantic", count, self.max_entries, size_bytes)


def _embed(question: Question, embedder: EmbeddingProvider) -> _Notes:
    [vector] = unit_vectors(embedder.embed([question.text]), 1)
    return _Notes(question.scope + digest(embedder.identity, str(len(vector)))[:8], vector)
