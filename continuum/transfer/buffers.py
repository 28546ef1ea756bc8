"""A fixed pool of buffers, and the cutting of state into pieces that fit them."""

from __future__ import annotations

import queue
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from continuum.sizes import check_count, parse_size
from continuum.transfer.frames import TransferError

if TYPE_CHECKING:
    from torch import Tensor

LARGE_BYTES = 1 << 20
"""A part of this size is worth a frame of its own, for which it need not be copied."""


class BufferManager:
    """`count` transfers at a time get a buffer each. All memory is taken at once, and reused."""

    def __init__(self, size: int | str = "8MiB", count: int = 2, device: str = "cpu") -> None:
        import torch

        self.size_bytes = parse_size(size, "size")
        self._free: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        shape = (check_count(count, "count"), self.size_bytes)
        for buffer in torch.empty(shape, dtype=torch.uint8, device=device):
            self._free.put(buffer)

    @contextmanager
    def lease(self, timeout: float) -> Iterator[Tensor]:
        try:
            buffer = self._free.get(timeout=timeout)
        except queue.Empty:
            raise TransferError(f"no transfer buffer came free in {timeout:g} s") from None
        try:
            yield buffer
        finally:
            self._free.put(buffer)


def pieces(views: Iterable[Tensor], limit_bytes: int) -> Iterator[list[Tensor]]:
    """Groups views of bytes into frames. It goes by shapes alone, so both sides cut alike."""
    piece: list[Tensor] = []
    room = limit_bytes
    for view in views:
        for part in _fitting(view, limit_bytes):
            size = part.numel()
            if piece and (size > room or size >= LARGE_BYTES):
                yield piece
                piece, room = [], limit_bytes
            piece.append(part)
            room = 0 if size >= LARGE_BYTES else room - size
    if piece:
        yield piece


def _fitting(view: Tensor, limit_bytes: int) -> Iterator[Tensor]:
    if not view.numel():
        return
    if rows := limit_bytes // (view.numel() // len(view)):
        yield from view.split(rows) if rows < len(view) else [view]
    else:
        for row in view:
            yield from _fitting(row, limit_bytes)


def in_place(piece: list[Tensor]) -> Tensor | None:
    """The piece as one run of bytes, if it lies so in the cache and needs no buffer."""
    return piece[0].view(-1) if len(piece) == 1 and piece[0].is_contiguous() else None


def laid_out(piece: list[Tensor], buffer: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The start of the buffer that the piece fills, and each part's place in it."""
    sizes = [part.numel() for part in piece]
    payload = buffer[: sum(sizes)]
    places = zip(payload.split(sizes), piece, strict=True)
    return payload, [place.view(part.shape) for place, part in places]
