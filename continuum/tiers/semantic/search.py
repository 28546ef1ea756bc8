"""Finds the stored questions nearest to a vector.

Memory holds only a sketch of each: 512 bits, each the side of a fixed plane on which its vector
lies, so that the share of bits in which two sketches differ estimates their angle. FAISS scans a
scope's sketches, and the few that are near are read from the store and compared exactly. So a row
that any process has deleted can never be served, and nothing has to be trained or rebuilt.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import shake_128
from typing import TYPE_CHECKING, NamedTuple

import faiss
import numpy as np

from continuum.concurrency import ForkSafe

if TYPE_CHECKING:
    from continuum.store.rows.questions import QuestionRows, StoredQuestion
    from continuum.tiers.semantic.embeddings import Vectors

SKETCH_BITS = 512
SKETCH_BYTES = SKETCH_BITS // 8
NUM_CANDIDATES = 32
ENTRY_BYTES = 2 * (SKETCH_BYTES + 8)
"""A sketch and its id, in arrays that grow by doubling."""
SCOPE_BYTES = 1500
_MARGIN_BITS = 2.25 * math.sqrt(SKETCH_BITS)  # at least 4.5 standard deviations


class Neighbour(NamedTuple):
    similarity: float
    question: StoredQuestion


class Neighbours(NamedTuple):
    nearest_first: list[Neighbour]
    num_damaged: int
    is_scope_empty: bool


@lru_cache(maxsize=4)
def _planes(num_dimensions: int) -> Vectors:
    """From a hash, as sketches are stored and a random generator may change with its library."""
    noise = shake_128(b"continuum sketch").digest(SKETCH_BITS * num_dimensions)
    return np.frombuffer(noise, np.uint8).reshape(SKETCH_BITS, -1).astype(np.float32) - 127.5


def pack(vector: Vectors) -> bytes:
    """As stored: the sketch, then the vector in half precision."""
    # einsum, since a matrix product would wake BLAS threads to compete with the models'.
    sides = np.einsum("ij,j->i", _planes(len(vector)), vector) > 0
    return np.packbits(sides).tobytes() + vector.astype("<f2").tobytes()


def _cosine(packed: bytes, vector: Vectors) -> float:
    stored = np.frombuffer(packed, "<f2", offset=SKETCH_BYTES).astype(np.float32)
    return min(1.0, float(stored @ vector) / math.sqrt(stored @ stored))


@contextmanager
def _one_thread() -> Iterator[None]:
    """One query has no work for a second thread, which would spin, and hang a forked child."""
    num_threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(num_threads)


class _Sketches:
    """Those of one scope, oldest first."""

    def __init__(self) -> None:
        self.index = faiss.IndexBinaryIDMap(faiss.IndexBinaryFlat(SKETCH_BITS))
        self.last_id = 0

    @property
    def size_bytes(self) -> int:
        return SCOPE_BYTES + int(self.index.ntotal) * ENTRY_BYTES

    def keep_newest(self, count: int) -> None:
        if (excess := self.index.ntotal - count) > 0:
            last = self.index.id_map.at(excess - 1)
            self.index.remove_ids(faiss.IDSelectorRange(0, last + 1))

    def near(self, sketch: bytes, min_similarity: float) -> list[int]:
        radius = SKETCH_BITS * math.acos(min_similarity) / math.pi + _MARGIN_BITS
        [distances], [ids] = self.index.search(
            np.frombuffer(sketch, np.uint8)[None], NUM_CANDIDATES
        )
        return [int(number) for number in ids[distances <= radius]]


class Search(ForkSafe):
    """A scope's sketches are read at its first lookup; the least recently used scopes go."""

    def __init__(self, rows: QuestionRows, memory_bytes: int) -> None:
        super().__init__(lock_rank=2)
        self._rows, self._memory_bytes = rows, memory_bytes
        self._max_sketches = max(0, memory_bytes - SCOPE_BYTES) // ENTRY_BYTES
        self._scopes: OrderedDict[bytes, _Sketches] = OrderedDict()
        self.held_bytes = 0

    def nearest(self, scope: bytes, vector: Vectors, min_similarity: float) -> Neighbours:
        sketch, num_damaged = pack(vector)[:SKETCH_BYTES], 0
        with self.lock, _one_thread():
            sketches = self._take(scope)
            while True:
                ids = sketches.near(sketch, min_similarity)
                found = self._rows.get(scope, ids) if ids else {}
                sound = {number: row for number, row in found.items() if row}
                num_damaged += len(found) - len(sound)
                if len(sound) == len(ids):
                    break
                sketches.index.remove_ids(np.array(list(set(ids) - set(sound)), np.int64))
            is_empty = not sketches.index.ntotal
            if not is_empty:
                self._keep(scope, sketches)
        scored = [Neighbour(_cosine(row.vector, vector), row) for row in sound.values()]
        near = [neighbour for neighbour in scored if neighbour.similarity >= min_similarity]
        near.sort(key=lambda n: (-n.similarity, -n.question.entry.created_at))
        return Neighbours(near, num_damaged, is_empty)

    def _take(self, scope: bytes) -> _Sketches:
        """Takes a scope out of the books, and adds the rows that any process has written since."""
        sketches = self._scopes.pop(scope, None)
        self.held_bytes -= sketches.size_bytes if sketches else 0
        sketches = sketches or _Sketches()
        for rows in self._rows.heads(scope, sketches.last_id, SKETCH_BYTES):
            sketches.last_id = rows[-1]["id"]
            whole = [
                r for r in rows if isinstance(r["head"], bytes) and len(r["head"]) == SKETCH_BYTES
            ]
            codes = np.frombuffer(b"".join(row["head"] for row in whole), np.uint8)
            ids = np.array([row["id"] for row in whole], np.int64)
            sketches.index.add_with_ids(codes.reshape(-1, SKETCH_BYTES), ids)
            if sketches.size_bytes > self._memory_bytes:
                sketches.keep_newest(self._max_sketches * 15 // 16)
        return sketches

    def _keep(self, scope: bytes, sketches: _Sketches) -> None:
        self._scopes[scope] = sketches
        self.held_bytes += sketches.size_bytes
        while self.held_bytes > self._memory_bytes:
            self.held_bytes -= self._scopes.popitem(last=False)[1].size_bytes

    def clear(self) -> None:
        with self.lock:
            self._scopes.clear()
            self.held_bytes = 0
