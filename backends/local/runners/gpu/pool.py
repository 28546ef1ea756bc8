"""Pages and recurrent states in a GPU's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from continuum.backends.local.kernels.gpu import Gpu
from continuum.backends.local.kernels.interface import round_up
from continuum.backends.local.runners.gpu.placement import Placement
from continuum.concurrency import ForkSafe
from continuum.context import StateSpec
from continuum.errors import BackendError, describe

ALIGNMENT_BYTES = 256
READ_AHEAD_BYTES = 32 << 20
_ZEROS = -1  # as a source of `copy_blocks`


class BlockKernels(Protocol):
    @property
    def gpu(self) -> Gpu: ...

    @property
    def page_dtype(self) -> torch.dtype: ...

    def copy_blocks(self, source: Tensor, destination: Tensor, pairs: Tensor) -> None:
        """Copies rows of int32 as [from, to] say; from -1 come zeros. None is read and written."""


class Slab:
    """One allocation, seen both as pages and as states. A runner computes on it, by index."""

    def __init__(
        self, spec: StateSpec, size_bytes: int, block_bytes: tuple[int, int], kernels: BlockKernels
    ) -> None:
        words = torch.empty(size_bytes // 4, dtype=torch.int32, device=kernels.gpu.device)
        page_words, state_words = (size // 4 for size in block_bytes)
        pages, states = (size_bytes // size if size else 0 for size in block_bytes)
        self.blocks = (
            words[: pages * page_words].view(pages, page_words),
            words[len(words) - states * state_words :].view(states, state_words),
        )
        self._layers = (
            _layers(self.blocks[0], kernels.page_dtype, spec.attention_layers, spec.page_bytes),
            _layers(self.blocks[1], torch.float32, spec.recurrent_layers, spec.checkpoint_bytes),
        )

    def by_layer(self, is_state: bool) -> Tensor:
        """[layer][index][elements]"""
        return self._layers[is_state]

    def copy(self, is_state: bool, source: int, destination: int) -> None:
        self.blocks[is_state][destination] = self.blocks[is_state][source]

    def discard(self, is_state: bool, handle: int) -> None:
        """A GPU's memory is not given back block by block."""


def _layers(blocks: Tensor, dtype: torch.dtype, layers: int, size_bytes: int) -> Tensor:
    if not layers:
        return blocks.new_empty((0, 0, 0), dtype=dtype)
    elements = blocks.view(dtype)[:, : size_bytes // dtype.itemsize]
    return torch.unflatten(elements, 1, (layers, elements.shape[1] // layers)).transpose(0, 1)


class DevicePool(ForkSafe):
    """Takes the whole budget at once, and no more: its addresses are built into CUDA graphs.

    A handle gets its place when it is first used, and may be moved whenever another gets one.
    All of that is queued on the GPU in order, so only `read` and `synchronize` wait for it.
    """

    def __init__(self, spec: StateSpec, max_bytes: int, kernels: BlockKernels) -> None:
        super().__init__(lock_rank=5)  # guards the placement alone, so `discard` waits for no step
        self.gpu, self._copy_blocks = kernels.gpu, kernels.copy_blocks
        self._sizes = (spec.page_bytes, spec.checkpoint_bytes)
        page_bytes, state_bytes = (round_up(size, ALIGNMENT_BYTES) for size in self._sizes)
        self.block_bytes = (page_bytes, state_bytes)
        size_bytes = max_bytes - max_bytes % ALIGNMENT_BYTES
        self._placement = Placement(size_bytes, self.block_bytes)
        self._failure: str | None = None
        with self.gpu.working():
            self.slab = Slab(spec, size_bytes, self.block_bytes, kernels)
            # Made now, so that a GPU that has run full cannot stop a move half way.
            most = max(map(len, self.slab.blocks))
            self._pairs = torch.empty(most, 2, dtype=torch.int32, device=self.gpu.device)

    def locate(
        self, pages: Sequence[int], states: Sequence[int]
    ) -> tuple[Callable[[int], int], Callable[[int], int]]:
        """From these handles to indexes into `slab`, until `locate` is next called or the caller
        leaves `gpu.working()`."""
        with self.lock:
            self._check_sound()
            try:
                self._place(False, pages)
                self._place(True, states)
            except BaseException as error:
                self._failure = describe(error)  # the books may be ahead of the memory
                raise
        page_slots, state_slots = (side.slots for side in self._placement.sides)
        return page_slots.__getitem__, lambda handle: self._index(True, state_slots[handle])

    def _place(self, is_state: bool, handles: Sequence[int]) -> None:
        moves, fresh = self._placement.place(is_state, handles)
        if moves:
            other = not is_state
            self._rearrange(other, [[self._index(other, slot) for slot in move] for move in moves])
        if fresh:
            # A page in part is stored whole, and must not take another tenant's keys along.
            self._rearrange(is_state, [[_ZEROS, self._index(is_state, slot)] for slot in fresh])

    def _index(self, is_state: bool, slot: int) -> int:
        return len(self.slab.blocks[True]) - 1 - slot if is_state else slot

    def _rearrange(self, is_state: bool, pairs: list[list[int]]) -> None:
        blocks = self.slab.blocks[is_state]
        self._copy_blocks(blocks, blocks, self._upload(pairs))

    def _upload(self, pairs: list[list[int]]) -> Tensor:
        return self.gpu.upload(np.array(pairs, np.int32), self._pairs[: len(pairs)])

    def _indexes(self, is_state: bool, handles: Sequence[int]) -> list[int]:
        found = self.locate((), handles) if is_state else self.locate(handles, ())
        return list(map(found[is_state], handles))

    def copy(self, is_state: bool, source: int, destination: int) -> None:
        with self.gpu.working():
            self.slab.copy(is_state, *self._indexes(is_state, (source, destination)))

    def read(self, is_state: bool, handle: int) -> bytes:
        return self.read_ahead(is_state, [handle])[0]

    def read_ahead(self, is_state: bool, handles: Sequence[int]) -> list[bytes]:
        """The first of the blocks, and as many more as one copy takes.

        They are gathered in turn with the engine's steps, and cross the bus beside the next one.
        """
        handles = handles[: max(1, READ_AHEAD_BYTES // self.block_bytes[is_state])]
        blocks = self.slab.blocks[is_state]
        with self.gpu.working():
            gathered = blocks.new_empty((len(handles), blocks.shape[1]))
            pairs = [[index, n] for n, index in enumerate(self._indexes(is_state, handles))]
            self._copy_blocks(blocks, gathered, self._upload(pairs))
            finish = self.gpu.download(gathered, aside=True)
        return [row[: self._sizes[is_state]].tobytes() for row in finish().view(np.uint8)]

    def write(self, is_state: bool, handle: int, data: bytes) -> None:
        assert len(data) == self._sizes[is_state]
        with self.gpu.working():
            [index] = self._indexes(is_state, [handle])
            block = self.slab.blocks[is_state][index].view(torch.uint8)
            self.gpu.upload(np.frombuffer(data, np.uint8), block[: len(data)])

    def discard(self, is_state: bool, handle: int) -> None:
        with self.lock:
            self._placement.sides[is_state].free(handle)

    def synchronize(self) -> None:
        self.gpu.synchronize()
        self._check_sound()

    def _check_sound(self) -> None:
        if self._failure:
            raise BackendError(f"state on {self.gpu.device} was lost in a move: {self._failure}")
