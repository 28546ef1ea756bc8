"""Host memory for pages and recurrent states."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from continuum.concurrency import ForkSafe
from continuum.context import Pool, StateSpec
from continuum.errors import InvalidRequest
from continuum.sizes import format_size

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13


@runtime_checkable
class ReadsAhead(Protocol):
    """A pool from which many blocks cost little more than one."""

    def read_ahead(self, is_state: bool, handles: Sequence[int]) -> list[bytes]:
        """The first of the blocks, and any number of those that follow."""


def read_ahead(pool: Pool, is_state: bool, handles: Sequence[int]) -> list[bytes]:
    if isinstance(pool, ReadsAhead):
        return pool.read_ahead(is_state, handles)
    return [pool.read(is_state, handles[0])]


def _address_space(size_bytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size_bytes)
    return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)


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
        try:
            self.regions = tuple(
                _address_space(max(1, count * stride))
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
        if sys.platform != "win32":
            stride = self.block_bytes[is_state]
            self.regions[is_state].madvise(mmap.MADV_DONTNEED, handle * stride, stride)

    def synchronize(self) -> None:
        """The host has no queue of work to wait for."""


class MovablePool(HostPool):
    """For state that is loaded before its backend is known. A device's takes it over by `move`."""

    def __init__(self, spec: StateSpec, max_bytes: int) -> None:
        super().__init__(spec, max_bytes)
        self._max_bytes, self._guard = max_bytes, ForkSafe(lock_rank=2)
        self._written: set[tuple[bool, int]] = set()
        self._successor: Pool | None = None

    def move(self, make_pool: Callable[[StateSpec, int], Pool]) -> Pool:
        """The pool that stands behind this one from now on. Its blocks must be no larger."""
        with self._guard.lock:
            if self._successor is None:
                pool = make_pool(self.spec, self._max_bytes)
                for block in self._written:
                    pool.write(*block, super().read(*block))
                self._successor = pool
                while self._written:
                    super().discard(*self._written.pop())
            return self._successor

    def copy(self, is_state: bool, source: int, destination: int) -> None:
        with self._guard.lock:
            self._pool_to_write(is_state, destination).copy(is_state, source, destination)

    def write(self, is_state: bool, handle: int, data: bytes) -> None:
        with self._guard.lock:
            self._pool_to_write(is_state, handle).write(is_state, handle, data)

    def _pool_to_write(self, is_state: bool, handle: int) -> Any:
        if not self._successor:
            self._written.add((is_state, handle))
        return self._successor or super()

    def read(self, is_state: bool, handle: int) -> bytes:
        return self.read_ahead(is_state, [handle])[0]

    def read_ahead(self, is_state: bool, handles: Sequence[int]) -> list[bytes]:
        with self._guard.lock:
            if not self._successor:
                return [super().read(is_state, handles[0])]
        return read_ahead(self._successor, is_state, handles)

    def discard(self, is_state: bool, handle: int) -> None:
        with self._guard.lock:
            self._written.discard((is_state, handle))
            (self._successor.discard if self._successor else super().discard)(is_state, handle)

    def synchronize(self) -> None:
        if self._successor:
            self._successor.synchronize()
