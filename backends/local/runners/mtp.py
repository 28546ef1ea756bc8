"""The runner of a model with a draft head.

The head's position i needs the token at i + 1, so its keys and values are kept one place on, at
i + 1. A page then depends on no token beyond it, and can be shared like any other. What a
checkpoint of length L still lacks is the hidden row at L - 1, and that is saved with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.kernels.interface import Array
from continuum.backends.local.models.architecture import Architecture
from continuum.backends.local.models.decoder import Batch, Decoder
from continuum.backends.local.models.mtp import MtpHead
from continuum.backends.local.runners.kernels import KernelRunner, Memory
from continuum.backends.local.runners.protocol import Chunk
from continuum.context import ContextCacheRequest


def state_shape(arch: Architecture) -> tuple[int, int, int, int]:
    """The model's, with one more attention layer, and room for a hidden row after each state."""
    layers, page_bytes, recurrent_layers, state_bytes = arch.state_shape
    return layers + 1, page_bytes, recurrent_layers, state_bytes + 4 * arch.hidden_size


@dataclass(frozen=True, slots=True)
class _HiddenRows:
    rows: Array
    saved: Array
    """[handle][hidden_size]"""

    def save(self, row: int, handle: int) -> None:
        self.saved[handle] = self.rows[row]

    def load(self, handle: int, row: int) -> None:
        self.rows[row] = self.saved[handle]


class MtpRunner(KernelRunner):
    def __init__(self, decoder: Decoder, head: MtpHead, arch: Architecture, pool: Memory) -> None:
        super().__init__(decoder, arch.rope, pool)
        self._head, self._kernels, self._size = head, decoder.kernels, arch.hidden_size
        self._saved = self._kernels.array(self._states[0, :, -self._size :])
        self._hidden = self._kernels.empty(0, self._size)
        self._first_rows: dict[int | None, int] = {}

    def guess(self, request: ContextCacheRequest, chunk: Chunk) -> Chunk:
        hidden, tokens = self._with_boundary(request, 0).rows, list(chunk.tokens)
        for at in range(len(tokens) - 1):
            attended = self._attend(chunk._replace(tokens=tokens), at, at + 1, hidden)
            hidden = self._head.finish(attended)
            tokens[at + 1] = int(self._kernels.to_numpy(self._decoder.project(hidden)).argmax())
        return chunk._replace(tokens=tokens)

    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        first_rows = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        self._first_rows = dict(zip((chunk.state for chunk in chunks), first_rows, strict=False))
        return super().run(chunks, threads)

    def _forward(self, batch: Batch) -> NDArray[np.float32]:
        self._hidden = self._decoder.hidden(self._for_kernels(batch))
        return self._kernels.to_numpy(self._decoder.project(self._hidden[batch.logit_rows]))

    def settle(self, request: ContextCacheRequest, chunk: Chunk, num_accepted: int) -> None:
        """Also brings the head up to the model, over the tokens that were kept."""
        super().settle(request, chunk, num_accepted)
        num_kept = len(chunk.tokens) - chunk.num_drafts + num_accepted
        hidden, first = self._with_boundary(request, num_kept), self._first_rows[chunk.state]
        hidden.rows[1:] = self._hidden[first : first + num_kept]
        self._attend(chunk, 0, num_kept, hidden.rows[:-1])
        for count in sorted({*dict(chunk.plan.capture_points), num_kept}):
            request.publish_hybrid_mtp_endpoint(0, chunk.start + count, hidden, count)

    def _with_boundary(self, request: ContextCacheRequest, num_rows: int) -> _HiddenRows:
        hidden = _HiddenRows(self._kernels.empty(1 + num_rows, self._size), self._saved)
        request.restore_hybrid_mtp_boundary_hidden(0, hidden, 0)
        return hidden

    def _attend(self, chunk: Chunk, first: int, end: int, hidden_before: Array) -> Array:
        places = None if chunk.places is None else chunk.places[:, first:end]
        tokens, start = chunk.tokens[first:end], chunk.start + first
        piece = Chunk(tokens, start, chunk.pages, None, chunk.plan, 0, places)
        batch = self._for_kernels(self._batch([piece]))
        return self._head.attend(self._decoder.embed(batch), hidden_before, batch)
