"""Prompts, replies and which came from which: for recall, and for forgetting what was derived."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from continuum.batches import batched
from continuum.calls import Reply, Request, ReuseStepRecord
from continuum.concurrency import Worker
from continuum.keys import digest
from continuum.metrics.totals import CacheTierStats
from continuum.scope import Origin
from continuum.sizes import check_count, parse_size
from continuum.stored import StoredReply
from continuum.tiers.semantic import EmbeddingProvider

if TYPE_CHECKING:
    from continuum.store.store import Store

PROMPT_CHARS = 2000
"""Of a prompt's last user turn, this much of the end is kept."""
_BATCH = 256


@dataclass(frozen=True)
class Memory:
    """An earlier result. In a prompt's slot it reads as its prompt and reply."""

    prompt: str
    text: str
    similarity: float
    step_id: str
    key: str

    def __str__(self) -> str:
        return f"Q: {self.prompt}\nA: {self.text}"


class MemoryGraphStore:
    """The newest `max_entries` replies of all namespaces, in a store or in `memory` of its own."""

    def __init__(
        self, max_entries: int = 10_000, memory: int | str = "256MB", *, store: Store | None = None
    ) -> None:
        from continuum.store.rows.memories import MemoryRows
        from continuum.store.store import Store

        self.max_entries = check_count(max_entries, "max_entries")
        self.store = store or Store(None, parse_size(memory, "memory"))
        self._rows = MemoryRows(self.store, self.max_entries)
        self._writer = Worker("continuum-memory-writer", 1024)

    def add(
        self, entry: StoredReply, request: Request, reply: Reply, sources: Collection[bytes]
    ) -> None:
        """A new reply. It came from `sources`, and from the earlier replies in its history."""
        turns = [(m.get("role"), _text(m.get("content"))) for m in request.messages]
        said = {
            digest(entry.namespace, text) for role, text in turns if role == "assistant" and text
        }
        prompt = next((text for role, text in reversed(turns) if role == "user"), "")
        parents = {*sources, *self._rows.keys_of_replies(said)}
        row = {name: getattr(entry, name) for name in StoredReply._fields[:6]}
        row |= {
            "prompt": prompt[-PROMPT_CHARS:],
            "reply": reply.text,
            "reply_digest": digest(entry.namespace, reply.text),
        }
        self._rows.put([_with_vector(row, "", b"")])
        self._rows.link(entry.key, parents, entry.namespace, entry.model)

    def link(
        self,
        key: bytes,
        sources: Collection[bytes],
        namespace: str,
        model: str,
        origin: Origin | None = None,
    ) -> None:
        """Edges alone, written behind the call: for a hit, and for a reply that is not kept."""
        if sources:
            write = partial(self._rows.link, key, sources, namespace, model)
            self._writer.submit(partial(origin.run, write) if origin else write, tuple)

    def sources(self, step: ReuseStepRecord) -> set[str]:
        """The keys of the replies that went directly into this step."""
        self.flush()
        return {key.hex() for key in self._rows.parents(bytes.fromhex(step.key))}

    def derived(self, step: ReuseStepRecord) -> dict[str, str]:
        """Every reply that came from this step's, at any remove: its key, and its step's id."""
        self.flush()
        found, newest = set[bytes](), {bytes.fromhex(step.key)}
        while newest := self._rows.children(newest) - found:
            found |= newest
        step_ids = {row["key"]: row["step_id"] for row in self._rows.get(found)}
        return {key.hex(): step_ids.get(key, "") for key in found}

    def recall(
        self, query: str, embedder: EmbeddingProvider, namespace: str = "", k: int = 5
    ) -> list[Memory]:
        """The `k` results nearest in meaning, the nearest first."""
        [wanted] = embedder.embed([query])
        scored = ((float(v @ wanted), row) for row, v in self._vectors(namespace, embedder))
        return [
            Memory(row["prompt"], row["reply"], similarity, row["step_id"], row["key"].hex())
            for similarity, row in heapq.nlargest(k, scored, key=lambda pair: pair[0])
        ]

    def _vectors(self, namespace: str, embedder: EmbeddingProvider) -> Iterator[tuple[Any, Any]]:
        """Entries are embedded at their first recall, so that calls do not pay for it."""
        import numpy as np

        now = self.store.clock()
        rows = (r for r in self._rows.of_namespace(namespace) if (r["expires_at"] or now + 1) > now)
        for batch in batched(rows, _BATCH):
            known = [row for row in batch if row["embedder"] == embedder.identity]
            yield from ((row, np.frombuffer(row["vector"], "<f4")) for row in known)
            if new := [row for row in batch if row["embedder"] != embedder.identity]:
                vectors = embedder.embed([f"{row['prompt']}\n{row['reply']}" for row in new])
                pairs = list(zip(new, vectors, strict=True))
                packed = ((row, vector.astype("<f4").tobytes()) for row, vector in pairs)
                self._rows.update([_with_vector(row, embedder.identity, v) for row, v in packed])
                yield from pairs

    def merge(self, source: MemoryGraphStore) -> None:
        source.flush()
        self._rows.copy_from(source._rows)

    def flush(self) -> None:
        self._writer.flush()

    def size(self) -> int:
        return self.stats().entries

    def stats(self) -> CacheTierStats:
        count, size_bytes = self._rows.totals()
        return CacheTierStats("memory_graph", count, self.max_entries, size_bytes)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _with_vector(row: Any, embedder: str, vector: bytes) -> dict[str, Any]:
    size_bytes = len(row["prompt"]) + len(row["reply"]) + len(vector) + 300
    return {**row, "embedder": embedder, "vector": vector, "size_bytes": size_bytes}
