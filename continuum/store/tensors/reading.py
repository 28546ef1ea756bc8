"""Reads pages and checkpoints out of their blobs, and verifies them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from sqlalchemy import RowMapping
from xxhash import xxh3_64_digest

from continuum.store.tensors.blobs import Blobs

RUNS_AT_ONCE = 8
_SUM_BYTES = 8


def layer_checksums(data: bytes, layer_bytes: int) -> bytes:
    view = memoryview(data)
    return b"".join(
        xxh3_64_digest(view[at : at + layer_bytes]) for at in range(0, len(data), layer_bytes)
    )


def read_layers(blobs: Blobs, row: RowMapping, layers: range) -> bytes | None:
    """A run of one item's layers; None if they are damaged."""
    sums, layer_bytes = row["layer_checksums"], row["layer_bytes"]
    offset_bytes = row["offset_bytes"] + layers.start * layer_bytes
    data = blobs.read(row["segment"], offset_bytes, len(layers) * layer_bytes)
    expected = sums[layers.start * _SUM_BYTES : layers.stop * _SUM_BYTES]
    return data if layer_checksums(data, layer_bytes) == expected else None


def _end(row: RowMapping) -> int:
    num_layers = len(row["layer_checksums"]) // _SUM_BYTES
    return int(row["offset_bytes"] + num_layers * row["layer_bytes"])


class Reader:
    """For items that will be read in order, from any one on.

    Where each read is a request, neighbours are fetched as one run, and several runs at once.
    """

    def __init__(self, blobs: Blobs, rows: Sequence[RowMapping]) -> None:
        self._blobs, self.rows = blobs, rows
        self._fetched: dict[int, bytes] = {}

    def read(self, number: int) -> bytes | None:
        """None if it is damaged."""
        if number not in self._fetched:
            runs = list(islice(self._runs(number), RUNS_AT_ONCE if self._blobs.run_bytes else 1))
            self._fetched.clear()
            self._fetch_all(runs)
        row, data = self.rows[number], self._fetched.pop(number)
        return data if layer_checksums(data, row["layer_bytes"]) == row["layer_checksums"] else None

    def _runs(self, first: int) -> Iterator[range]:
        rows = self.rows
        for number in range(first + 1, len(rows)):
            last, row = rows[number - 1], rows[number]
            is_next = (row["segment"], row["offset_bytes"]) == (last["segment"], _end(last))
            if not is_next or _end(row) - rows[first]["offset_bytes"] > self._blobs.run_bytes:
                yield range(first, number)
                first = number
        yield range(first, len(rows))

    def _fetch_all(self, runs: list[range]) -> None:
        if len(runs) > 1:
            # A pool takes no work once the main thread has ended; others may still make calls.
            with suppress(RuntimeError), ThreadPoolExecutor(len(runs), "continuum-reader") as pool:
                list(pool.map(self._fetch, runs))
                return
        self._fetch(runs[0])

    def _fetch(self, run: range) -> None:
        first, last = self.rows[run[0]], self.rows[run[-1]]
        start = first["offset_bytes"]
        data = self._blobs.read(first["segment"], start, _end(last) - start)
        for number in run:
            row = self.rows[number]
            self._fetched[number] = data[row["offset_bytes"] - start : _end(row) - start]
