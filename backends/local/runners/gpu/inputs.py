"""A batch as one array of int32: one copy takes it to the GPU, where the kernels read it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from continuum.backends.local.kernels.interface import AttentionShape, round_up
from continuum.backends.local.kernels.triton import TritonKernels, tables
from continuum.backends.local.kernels.triton.sizes import power_of_two
from continuum.backends.local.kernels.triton.tables import NOWHERE, Ints, Layout, Recurrences
from continuum.backends.local.models.decoder import Batch

_ALIGNMENT = 4  # Triton compiles a kernel anew, and perhaps otherwise, for an unaligned pointer


class Extent(NamedTuple):
    """All that a pass's launches depend on. A batch fits any that is no smaller than its own."""

    rows: int
    sequences: int
    windows: int
    logit_rows: int

    @classmethod
    def of(cls, batch: Batch) -> Extent:
        spans = batch.positions.spans
        return cls(len(batch.ids), len(spans), tables.count_windows(spans), len(batch.logit_rows))

    def rounded(self) -> Extent:
        """To one of a few, whose padding costs little."""
        windows = power_of_two(self.windows)
        return Extent(
            min(power_of_two(self.rows), round_up(self.rows, 64)),
            power_of_two(self.sequences),
            windows if windows.bit_length() % 2 else 2 * windows,  # a power of four
            self.logit_rows and power_of_two(self.logit_rows),
        )


class _Sections(NamedTuple):
    ids: Any
    places: Any
    saves: Any
    logit_rows: Any
    tiles: Any
    sequences: Any
    cos: Any
    sin: Any
    table: Any
    """The last, since it alone has no fixed size."""


class Inputs:
    """Where each table of a batch of some extent lies. Padding changes no state."""

    def __init__(self, extent: Extent, shape: AttentionShape, frequencies: int) -> None:
        self._extent, self._tile_tokens = extent, tables.tile_tokens(shape)
        rows, sequences, _, logit_rows = extent
        # Each sequence's first row opens a tile, and so does each tile's worth of the others.
        tiles = sequences + max(0, rows - sequences) // self._tile_tokens
        self._shapes = [
            *((rows,), (rows, 2), (rows,), (logit_rows,), (tiles, 4), (sequences, 3)),
            *((rows, frequencies), (rows, frequencies)),
        ]
        sizes = [int(np.prod(shape)) for shape in self._shapes]
        *starts, self._table_start = accumulate(
            (round_up(size, _ALIGNMENT) for size in sizes), initial=0
        )
        self._spans = [slice(at, at + size) for at, size in zip(starts, sizes, strict=True)]

    def _split(self, packed: Ints | Tensor) -> _Sections:
        fixed = zip(self._spans, self._shapes, strict=True)
        return _Sections._make(
            [*(packed[span].reshape(shape) for span, shape in fixed), packed[self._table_start :]]
        )

    def pack(self, batch: Batch) -> Ints:
        spans, table, cos, sin = batch.positions
        packed = np.zeros(self._table_start + len(table), np.int32)
        to, rows = self._split(packed), len(batch.ids)
        to.ids[:rows], to.table[:] = batch.ids, table
        to.places[:rows], to.places[rows:] = tables.places_of(spans), NOWHERE
        to.cos[:rows], to.sin[:rows] = cos.view(np.int32), sin.view(np.int32)
        to.logit_rows[: len(batch.logit_rows)] = batch.logit_rows
        tiles = tables.tiles_of(spans, self._tile_tokens)
        to.tiles[: len(tiles)] = tiles
        to.saves[:] = NOWHERE
        chains: dict[int, tuple[int, int, int]] = {}  # a sequence's runs follow each other
        for run in batch.runs:
            first = chains[run.state][0] if run.state in chains else run.rows.start
            chains[run.state] = (first, run.rows.stop - first, run.state)
            if run.save_to is not None:
                to.saves[run.rows.stop - 1] = run.save_to
        if chains:
            to.sequences[: len(chains)] = list(chains.values())
        return packed

    def unpack(self, packed: Tensor, batch: Batch, kernels: TritonKernels) -> Batch:
        """The batch, with all that `pack` took from it now read from the GPU."""
        at = self._split(packed)
        cos, sin = at.cos.view(torch.float32), at.sin.view(torch.float32)
        layout: Any = Layout(at.places, at.tiles, at.table, cos, sin, self._extent.windows)
        recur = partial(kernels.recur, Recurrences(at.sequences, at.saves))
        return replace(
            batch, ids=at.ids, positions=layout, runs=(), recur=recur, logit_rows=at.logit_rows
        )
