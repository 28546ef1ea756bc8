"""One call's dealings with the semantic tier."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from continuum.calls import Reason, Request
from continuum.pipeline.call import Call
from continuum.pipeline.runtime import Runtime
from continuum.stored import StoredReply
from continuum.tiers.question import Outcome, Question, question_of
from continuum.tiers.semantic import EmbeddingProvider, SemanticCacheIndex


@dataclass(frozen=True, slots=True)
class Similar:
    index: SemanticCacheIndex
    embedder: EmbeddingProvider
    call: Call
    identity: str

    @classmethod
    def attached(cls, runtime: Runtime, call: Call, identity: str) -> Self | None:
        if runtime.semantic is None or runtime.embedder is None:
            return None
        return cls(runtime.semantic, runtime.embedder, call, identity)

    def _question(self, request: Request) -> Question | Outcome:
        if not self.call.semantic:
            return Outcome(Reason.POLICY, "semantic=False")
        question = question_of(request, self.identity, self.call.namespace, self.call.frame)
        return Outcome(Reason.NOT_APPLICABLE, question) if isinstance(question, str) else question

    def look_up(
        self, request: Request, why_unusable: Callable[[StoredReply], Reason | None]
    ) -> Outcome:
        if isinstance(question := self._question(request), Outcome):
            return question
        return self.index.lookup(question, self.embedder, why_unusable)

    def learn(
        self, request: Request, entry: StoredReply, outcome: Outcome | None
    ) -> Outcome | None:
        question = self._question(request)
        if isinstance(question, Outcome):
            self.index.forget(entry.key)  # an earlier reply to this request has been superseded
            return None
        return self.index.learn(question, self.embedder, outcome, entry)
