"""Host memory for pages and recurrent states."""

from __future__ import annotations

import mmap
import sys
from typing import Any

from continuum.context import StateSpec
from continuum.errors import InvalidRequest
from continuum.sizes import format_size

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13


class HostPool:
    """Address space for the whole budget, of which only the blocks in use take memory."""

    def __init__(self, spec: StateSpec, max_bytes: int) -> None:
        self.spec, self._sizes = spec, (spec.page_bytes, spec.checkpoint_bytes)
        # Whole pages of the system's, so that each block can be given back by itself.
        page_bytes, state_bytes = (
            -(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in self._sizes
        )
        self.block_bytes = (page_bytes, state_bytes)
        self.counts = tuple(max_bytes // size if size else 0 for size in self.block_bytes)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        try:
            self.regions = tuple(
                mmap.mmap(-1, max(1, count * stride), flags)
                for count, stride in zip(self.counts, self.block_bytes, strict=True)
            )
        except (OSError, OverflowError) as error:
            raise InvalidRequest(
                f"a memory budget of {format_size(max_bytes)} cannot be mapped: {error}"
            ) from error

    def by_layer(self, is_state: bool) -> Any:
        """The pool as a NumPy array of [layer][handle][floats]."""
        import numpy as np

        layers = self.spec.recurrent_layers if is_state else self.spec.attention_layers
        layer_bytes = self._sizes[is_state] // max(1, layers)
        shape = (layers, self.counts[is_state], layer_bytes // 4)
        strides = (layer_bytes, self.block_bytes[is_state], 4)
        return np.ndarray(shape, np.float32, self.regions[is_state], 0, strides)

    def _span(self, is_state: bool, handle: int) -> slice:
        start = handle * self.block_bytes[is_state]
        return slice(start, start + self._sizes[is_state])

    def copy(self, is_state: bool, source: int, destination: int) -> None:
        stride = self.block_bytes[is_state]
        self.regions[is_state].move(destination * stride, source * stride, self._sizes[is_state])

    def read(self, is_state: bool, handle: int) -> bytes:
        return self.regions[is_state][self._span(is_state, handle)]

    def write(self, is_state: bool, handle: int, data: bytes) -> None:
        self.regions[is_state][self._span(is_state, handle)] = data

    def discard(self, is_state: bool, handle: int) -> None:
        stride = self.block_bytes[is_state]
        self.regions[is_state].madvise(mmap.MADV_DONTNEED, handle * stride, stride)

    def synchronize(self) -> None:
        """The host has no queue of work to wait for."""
