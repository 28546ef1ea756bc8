"""What the kernels know of a batch. It lies in device memory, so one graph serves many batches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from continuum.backends.local.kernels.interface import AttentionShape
from continuum.backends.local.kernels.triton.sizes import blocks, power_of_two
from continuum.context import PAGE_TOKENS

WINDOW_TOKENS = 256
NOWHERE = -1
"""The place of a row that only pads the batch, and where a state goes that is not saved."""

Ints = NDArray[np.int32]


class Layout(NamedTuple):
    """`Positions`, as the attention kernels read them."""

    places: Tensor
    """For each row: its position, and the entry of its page in `table`."""
    tiles: Tensor
    """Spans of at most `tile_tokens` rows. One of no rows is padding."""
    table: Tensor
    cos: Tensor
    sin: Tensor
    windows: int
    """At least as many as the longest sequence has."""


class Recurrences(NamedTuple):
    sequences: Tensor
    """For each: first row, rows, state. One of no rows is padding."""
    saves: Tensor
    """For each row: where to save the state that has seen it."""


def tile_lanes(shape: AttentionShape) -> int:
    """A lane is one query head of one token. The heads that share a KV head share a tile."""
    return max(64, power_of_two(shape.heads // shape.kv_heads))


def tile_tokens(shape: AttentionShape) -> int:
    return tile_lanes(shape) // (shape.heads // shape.kv_heads)


def count_windows(spans: Ints) -> int:
    return blocks(max(start + rows for _, rows, start, _ in spans.tolist()), WINDOW_TOKENS)


def places_of(spans: Ints) -> Ints:
    """The spans must follow each other, from row 0."""
    first_row, _, start, first_page = np.repeat(spans, spans[:, 1], axis=0).T
    position = np.arange(len(start), dtype=np.int32) - first_row + start
    return np.array([position, first_page + position // PAGE_TOKENS]).T


def tiles_of(spans: Ints, tokens: int) -> Ints:
    """The last tokens first: they have the most to read, and should not be left to the end."""
    tiles = [
        (first_row + done, min(tokens, rows - done), start + done, first_page)
        for first_row, rows, start, first_page in spans.tolist()
        for done in range(0, rows, tokens)
    ]
    return np.array(tiles[::-1], np.int32)
