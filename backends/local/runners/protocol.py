"""What the engine asks of whatever computes a model."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.state_kind import Maker, StateKind
from continuum.context import ContextCacheRequest, GdnCachePlan, Pool, StateSpec
from continuum.tiers.host_pool import HostPool

if TYPE_CHECKING:
    from continuum.backends.local.chat.vision import Vision
    from continuum.backends.local.engine.drafts import Costs


class Chunk(NamedTuple):
    """The tokens that one sequence runs in a step."""

    tokens: list[int]
    start: int
    pages: list[int]
    state: int | None
    plan: GdnCachePlan
    num_logits: int
    """How many of the last tokens need their logits."""
    places: NDArray[np.int32] | None = None
    """For RoPE, [time, row, column][token], if images make that differ from a token's position."""
    features: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """(first token of the chunk, the rows that take the place of embeddings from there on)"""
    num_drafts: int = 0
    """How many of the last tokens are guesses, which the logits before them will judge."""

    @property
    def drafts(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.num_drafts :]

    def segments(self) -> list[tuple[int, int, int | None]]:
        """The tokens before the drafts, cut at each capture: (start, end, where to save)."""
        ends: dict[int, int | None] = dict(self.plan.capture_points)
        ends.setdefault(len(self.tokens) - self.num_drafts, None)
        return [(start, end, ends[end]) for start, end in pairwise([0, *ends])]


class Runner(Protocol):
    """A step is `guess` for the chunks that ask a draft head, `run`, and `settle` for each."""

    def guess(self, request: ContextCacheRequest, chunk: Chunk) -> Chunk:
        """Replaces each token of a decode chunk but the first with the head's guess at it."""
        return chunk

    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        """The logits that the chunks need, in their order."""

    def settle(self, request: ContextCacheRequest, chunk: Chunk, num_accepted: int) -> None:
        """Makes the state cover just the drafts that were accepted. Pages need nothing for that."""
        return


class Executor(Protocol):
    """A model before its weights are read. It makes a pool and a runner for each cache."""

    vocab_size: int
    context_tokens: int
    eos_ids: frozenset[int]
    vision: Vision | None = None
    draft_costs: Costs | None = None
    """None if its runners take no drafts."""
    known_state_kind: StateKind | None = None
    """None while it would take the weights to find out."""
    long_rope_after: int | None = None
    """The length past which a sequence's state is of another kind."""

    def state_kind(self) -> StateKind:
        assert self.known_state_kind
        return self.known_state_kind

    def kind_for(self, num_tokens: int) -> StateKind:
        is_long = self.long_rope_after is not None and num_tokens > self.long_rope_after
        kind = self.state_kind()
        return kind._replace(maker=Maker.KERNELS_LONG_ROPE) if is_long else kind

    def make_pool(self, spec: StateSpec, max_bytes: int) -> Pool:
        return HostPool(spec, max_bytes)

    def make_runner(self, spec: StateSpec, pool: Pool) -> Runner: ...
