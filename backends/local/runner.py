"""The worker: turns the scheduler's chunks into one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.kernels.interface import Positions
from continuum.backends.local.models.decoder import Batch, Decoder, Run
from continuum.backends.local.rope import Rope
from continuum.context import GdnCachePlan, StateSpec
from continuum.tiers.host_pool import HostPool


class Chunk(NamedTuple):
    """The tokens that one sequence runs in a step."""

    tokens: list[int]
    start: int
    pages: list[int]
    state: int | None
    plan: GdnCachePlan
    num_logits: int
    """How many of the last tokens need their logits."""


class Runner:
    def __init__(self, decoder: Decoder, rope: Rope, spec: StateSpec, pool: HostPool) -> None:
        self._decoder, self._rope, self._pool = decoder, rope, pool
        self._pages = _by_layer(pool, False, spec.attention_layers, spec.page_layer_bytes)
        self._states = _by_layer(pool, True, spec.recurrent_layers, spec.checkpoint_layer_bytes)

    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        """The logits that the chunks need, in their order."""
        ids: list[int] = []
        spans, table, places, runs, logit_rows = [], list[int](), [], [], []
        for chunk in chunks:
            if chunk.state is not None:
                self._prepare_state(chunk.state, chunk)
                runs += _runs(len(ids), chunk.state, chunk)
            spans.append((len(ids), len(chunk.tokens), chunk.start, len(table)))
            places.append(np.arange(chunk.start, chunk.start + len(chunk.tokens), dtype=np.int32))
            ids += chunk.tokens
            table += chunk.pages
            logit_rows += range(len(ids) - chunk.num_logits, len(ids))
        kernels = self._decoder.kernels
        kernels.threads = threads
        cos, sin = map(kernels.array, self._rope.at(np.concatenate(places)))
        positions = Positions(np.array(spans, np.int32), np.array(table, np.int32), cos, sin)
        pages, states = kernels.array(self._pages), kernels.array(self._states)
        batch = Batch(np.array(ids, np.int32), positions, pages, states, runs, logit_rows)
        return self._decoder(batch)

    def _prepare_state(self, state: int, chunk: Chunk) -> None:
        for handle in chunk.plan.evict_keys:
            self._pool.discard(True, handle)
        if chunk.plan.restore_key is not None:
            self._pool.copy(True, chunk.plan.restore_key, state)
        elif chunk.start == 0:
            self._states[:, state] = 0


def _runs(first_row: int, state: int, chunk: Chunk) -> list[Run]:
    """A capture cuts the recurrence alone, so it costs no forward pass of its own."""
    ends: dict[int, int | None] = dict(chunk.plan.capture_points)
    ends.setdefault(len(chunk.tokens), None)
    starts = [0, *ends]
    return [
        Run(slice(first_row + start, first_row + end), state, ends[end])
        for start, end in zip(starts, ends, strict=False)
    ]


def _by_layer(pool: HostPool, is_state: bool, layers: int, layer_bytes: int) -> NDArray[np.float32]:
    """A view of the pool as [layer][handle][floats]."""
    shape = (layers, pool.counts[is_state], layer_bytes // 4)
    return np.ndarray(
        shape, np.float32, pool.regions[is_state], 0, (layer_bytes, pool.block_bytes[is_state], 4)
    )
