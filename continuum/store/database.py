"""What a store needs of the database behind it."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from continuum.store.blobs import Blobs
from continuum.store.connections import Channel
from continuum.store.locks import Lock
from continuum.store.notices import Stamp


class Database(Protocol):
    name: str
    """For messages. It holds no password."""
    path: Path | None
    readonly: bool
    rides_outages: bool
    """Whether its users go on without it while it is away, or get the error."""
    finds_at_once: bool
    """Whether `finder` and a try at a `lock` wait for no network, writer or long query."""

    @property
    def finder(self) -> Channel:
        """For lookups by key."""

    @property
    def reader(self) -> Channel: ...

    @property
    def writer(self) -> Channel: ...

    @property
    def blobs(self) -> Blobs: ...

    @property
    def stamp(self) -> Stamp: ...

    @property
    def is_away(self) -> bool: ...

    @property
    def num_outages(self) -> int:
        """Of the database and of the place of its blobs."""

    def lock(self, name: str) -> Lock:
        """A lock among all who have the store open, which ends with its holder."""

    def count_orphans(self) -> int:
        """The blobs, whole or not, that no row names."""

    def collect_orphans(self, *, wait: bool) -> None:
        """Unless told to wait, it may leave them for later."""

    def compact(self) -> None: ...

    def size_bytes(self) -> int:
        """Of rows and tensors."""

    def close(self) -> None: ...
