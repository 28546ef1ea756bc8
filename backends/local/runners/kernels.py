"""Turns the scheduler's chunks into one forward pass on the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.kernels.interface import Array, Positions
from continuum.backends.local.models.decoder import Batch, Decoder, DraftRun, Run
from continuum.backends.local.models.rope import Rope
from continuum.backends.local.runners.protocol import Chunk, Runner
from continuum.context import ContextCacheRequest


class Memory(Protocol):
    """What a runner needs of a pool."""

    def by_layer(self, is_state: bool) -> Array:
        """[layer][handle][floats]"""

    def copy(self, is_state: bool, source: int, destination: int) -> None: ...

    def discard(self, is_state: bool, handle: int) -> None: ...


class KernelRunner(Runner):
    def __init__(self, decoder: Decoder, rope: Rope, pool: Memory) -> None:
        self._decoder, self._rope, self._pool = decoder, rope, pool
        self._pages, self._states = pool.by_layer(False), pool.by_layer(True)
        self._replays: dict[int, list[Callable[[int], None]]] = {}

    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        for chunk in chunks:
            prepare_state(self._pool, chunk)
        self._decoder.kernels.threads = threads
        batch = self._batch(chunks)
        self._replays = {run.state: run.replays for run in batch.draft_runs}
        return self._forward(batch)

    def settle(self, request: ContextCacheRequest, chunk: Chunk, num_accepted: int) -> None:
        if num_accepted and chunk.state is not None:
            for replay in self._replays.pop(chunk.state):
                replay(num_accepted)

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        ids: list[int] = []
        spans, table, features, logit_rows = [], list[int](), [], list[int]()
        runs, draft_runs = [], []
        for chunk in chunks:
            first, end = len(ids), len(ids) + len(chunk.tokens)
            if chunk.state is not None:
                # A capture cuts the recurrence alone, so it costs no forward pass of its own.
                for start, stop, save_to in chunk.segments():
                    runs.append(Run(slice(first + start, first + stop), chunk.state, save_to))
                if chunk.num_drafts:
                    draft_runs.append(DraftRun(slice(end - chunk.num_drafts, end), chunk.state, []))
            spans.append((first, len(chunk.tokens), chunk.start, len(table)))
            features += [(first + offset, rows) for offset, rows in chunk.features]
            ids += chunk.tokens
            table += chunk.pages
            logit_rows += range(end - chunk.num_logits, end)
        cos, sin = self._rope.at(rope_places(chunks))
        at = Positions(np.array(spans, np.int32), np.array(table, np.int32), cos, sin)
        memory = (self._pages, self._states)
        return Batch(
            np.array(ids, np.int32), at, *memory, runs, logit_rows, features, draft_runs=draft_runs
        )

    def _forward(self, batch: Batch) -> NDArray[np.float32]:
        """A device's runner has its own way from the host's arrays to the kernels'."""
        return self._decoder(self._for_kernels(batch))

    def _for_kernels(self, batch: Batch) -> Batch:
        array, at = self._decoder.kernels.array, batch.positions
        at = at._replace(cos=array(at.cos), sin=array(at.sin))
        return replace(batch, positions=at, pages=array(batch.pages), states=array(batch.states))


def prepare_state(pool: Memory, chunk: Chunk) -> None:
    """Obeys the plan as far as the pass. A new state must not carry another's leftovers."""
    if chunk.state is None:
        return
    for handle in chunk.plan.evict_keys:
        pool.discard(True, handle)
    if chunk.plan.restore_key is not None:
        pool.copy(True, chunk.plan.restore_key, chunk.state)
    elif chunk.start == 0:
        pool.by_layer(True)[:, chunk.state] = 0


def rope_places(chunks: Sequence[Chunk]) -> NDArray[np.int32]:
    places = [
        np.arange(c.start, c.start + len(c.tokens), dtype=np.int32)
        if c.places is None
        else c.places
        for c in chunks
    ]
    if any(each.ndim == 2 for each in places):
        places = [np.broadcast_to(each, (3, each.shape[-1])) for each in places]
    return np.concatenate(places, axis=-1)
