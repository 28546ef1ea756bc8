"""What a store needs of the database behind it."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from continuum.store.db.connections import Channel
from continuum.store.db.invalidations import Stamp
from continuum.store.db.locks import Lock
from continuum.store.tensors.blobs import Blobs


class Database(Protocol):
    name: str
    """For messages. It holds no password."""
    path: Path | None
    readonly: bool
    tolerates_outages: bool
    """Whether its users go on without it while it is away, or get the error."""
    num_replacements: int
    """How often another file has taken the place of the one that was opened."""

    @property
    def finder(self) -> Channel:
        """For lookups by key, which must not wait for a long query."""

    @property
    def reader(self) -> Channel: ...

    @property
    def writer(self) -> Channel: ...

    @property
    def blobs(self) -> Blobs: ...

    @property
    def stamp(self) -> Stamp: ...

    @property
    def is_unreachable(self) -> bool: ...

    @property
    def num_outages(self) -> int:
        """Of the database and of the place of its blobs."""

    def lock(self, name: str) -> Lock:
        """A lock among all who have the store open, which ends with its holder."""

    def count_orphans(self) -> int:
        """The blobs, whole or not, that no row names."""

    def collect_orphans(self, *, wait: bool) -> None:
        """Unless told to wait, it may leave them for later."""

    def has_place(self, *, create: bool) -> bool:
        """Before a write. False if its files are gone, and not to be made."""

    def recover_files(self) -> None:
        """Recovers from an accident to its files, as every write does, and reports it."""

    def report_accident(self) -> None:
        """After a write, with no lock held: warns if it had to recover from one."""

    def compact(self) -> None: ...

    def erase_deleted(self) -> None:
        """Leaves no trace of deleted rows in its files, or warns of where one may be."""

    def size_bytes(self) -> int:
        """Of rows and tensors."""

    def close(self) -> None: ...
