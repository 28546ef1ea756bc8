"""The runners for `transformers` models. They run a step's sequences one after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from continuum.backends.local.runners.kernels import prepare_state
from continuum.backends.local.runners.protocol import Chunk, Runner
from continuum.backends.local.runners.transformers.forward import Cache, Forward
from continuum.backends.local.runners.transformers.layout import Layout
from continuum.concurrency import ForkSafe
from continuum.context import PAGE_TOKENS
from continuum.context.spec import pages_for
from continuum.tiers.host_pool import HostPool


class Model(NamedTuple):
    forward: Forward
    turn: ForkSafe
    """Held for a step: a model may keep things in its modules, and several engines may share it."""
    layout: Layout | None
    """None if its state cannot be reused."""
    resumes_with: int | None
    """How many tokens at once it takes rightly after a cache: None is any number, and 0 none."""
    rescales_at: int | None = None
    """The length past which its RoPE depends on the length."""
    rescales_once: bool = False

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        """With nothing else to hold, pages still index the checkpoints, or hold the token ids."""
        row_floats, floats = (
            (self.layout.row_floats, self.layout.state_floats) if self.layout else (0, 0)
        )
        return 1, 4 * PAGE_TOKENS * max(row_floats, 1), int(floats > 0), 4 * floats

    def advance(
        self, tokens: Sequence[int], start: int, cache: Cache, num_logits: int
    ) -> tuple[torch.Tensor, Cache]:
        if start == 0 or self.resumes_with is None:
            return self.forward(tokens, start, cache, num_logits)
        rows = []
        for offset, token in enumerate(tokens):
            is_needed = offset >= len(tokens) - num_logits
            logits, cache = self.forward([token], start + offset, cache, int(is_needed))
            rows.append(logits)
        return torch.cat(rows), cache


def _blocks(pool: HostPool, is_state: bool) -> torch.Tensor:
    """A view of the pool as [handle][floats]: it has one layer at most."""
    return torch.from_numpy(pool.by_layer(is_state)).flatten(0, 1)


class PooledRunner(Runner):
    """State lives in the pool alone: a cache is made from it for each chunk, and written back."""

    def __init__(self, model: Model, pool: HostPool) -> None:
        assert model.layout
        self._model, self._layout, self._pool = model, model.layout, pool
        self._pages = _blocks(pool, False).unflatten(1, (PAGE_TOKENS, -1))
        self._states = _blocks(pool, True)
        self._gathered = torch.empty(0)

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        with self._model.turn.lock:
            return torch.cat([rows for chunk in chunks for rows in self._run(chunk)]).numpy()

    def _run(self, chunk: Chunk) -> list[torch.Tensor]:
        prepare_state(self._pool, chunk)
        state = torch.empty(0) if chunk.state is None else self._states[chunk.state]
        cache = None
        if chunk.start:
            pages = self._gather(chunk.pages[: pages_for(chunk.start)])
            cache = self._layout.read(pages, state, chunk.start)
        # Only the state after a pass can be seen, so each capture ends one.
        logits, first_needed = [], len(chunk.tokens) - chunk.num_logits
        for done, end, save_to in chunk.segments():
            new = range(chunk.start + done, chunk.start + end)
            num_logits = max(0, end - max(done, first_needed))
            rows, cache = self._model.advance(chunk.tokens[done:end], new.start, cache, num_logits)
            self._layout.write(cache, self._pages, chunk.pages, state, new)
            if save_to is not None:
                self._states[save_to] = state
            logits.append(rows)
        return logits

    def _gather(self, table: list[int]) -> torch.Tensor:
        """Into one buffer: fresh memory at each step would cost more than the copy does."""
        if len(self._gathered) < len(table):
            self._gathered = torch.empty(2 * len(table), *self._pages.shape[1:])
        out = self._gathered[: len(table)]
        return torch.index_select(self._pages, 0, torch.tensor(table), out=out)


class PrivateRunner(Runner):
    """For state that cannot be reused. Pages hold only the token ids.

    A prompt runs in one pass, as in `generate`. The model's own cache then lasts from step to step,
    if it can be trusted that far; if not, each token runs the whole sequence again.
    """

    def __init__(self, model: Model, pool: HostPool) -> None:
        self._model = model
        self._ids = _blocks(pool, False).view(torch.int32)
        self._caches: dict[int, tuple[int, Cache]] = {}
        """By a sequence's first page, with how many tokens each has seen."""

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        # A sequence that decodes is in every step, so the others' caches are of no more use.
        known, self._caches, logits = self._caches, {}, []
        for chunk in chunks:
            new = range(chunk.start, chunk.start + len(chunk.tokens))
            where = [chunk.pages[at // PAGE_TOKENS] for at in new], [at % PAGE_TOKENS for at in new]
            self._ids[where] = torch.tensor(chunk.tokens, dtype=torch.int32)
            if chunk.num_logits:
                with self._model.turn.lock:
                    logits.append(self._run(chunk, new, *known.pop(chunk.pages[0], (0, None))))
        return torch.cat(logits).numpy() if logits else np.empty((0, 0), np.float32)

    def _run(self, chunk: Chunk, new: range, seen: int, cache: Cache) -> torch.Tensor:
        model, limit = self._model, self._model.rescales_at
        if limit is not None and new.stop >= limit and not model.rescales_once:
            model.forward([0])  # a short pass makes it forget the longest sequence so far
        is_stale = limit is not None and model.rescales_once and new.start <= limit < new.stop
        if cache is None or seen != new.start or is_stale:
            tokens = self._ids[chunk.pages].flatten()[: new.stop].tolist()
            logits, cache = model.forward(tokens, 0, None, chunk.num_logits)
        else:
            logits, cache = model.advance(chunk.tokens, new.start, cache, chunk.num_logits)
        if model.resumes_with != 0:
            self._caches[chunk.pages[0]] = (new.stop, cache)
        return logits
