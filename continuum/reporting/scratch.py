"""What a pass over a log remembers: on disk, or within a bound, so that memory stays level."""

from __future__ import annotations

import marshal
import sqlite3
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_RECENT_BYTES = 1 << 20


def temporary_database(owner: object, schema: str) -> sqlite3.Connection:
    """In a file that has no name, and that goes when its owner does."""
    database = sqlite3.connect("", check_same_thread=False)
    weakref.finalize(owner, database.close)
    database.executescript(f"PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; {schema}")
    return database


def _checked(key: object) -> object:
    """Keys may be a log's ids."""
    if not isinstance(key, str | bytes | int | None):
        raise TypeError(f"an id should be text, not {key!r:.60}")
    return key


class DiskDict:
    """Values are plain data, and come back as copies. None stands for no value."""

    def __init__(self) -> None:
        self._database = temporary_database(self, "CREATE TABLE items (key PRIMARY KEY, value)")

    def get(self, key: str | bytes | int | None) -> Any:
        row = self._database.execute(
            "SELECT value FROM items WHERE key = ?", (_checked(key),)
        ).fetchone()
        return row and marshal.loads(row[0])

    def __setitem__(self, key: str | bytes | int, value: Any) -> None:
        self._database.execute(
            "REPLACE INTO items VALUES (?, ?)", (_checked(key), marshal.dumps(value))
        )

    def setdefault(self, key: str | bytes | int, value: Any) -> Any:
        if (found := self.get(key)) is None:
            found = self[key] = value
        return found


class Recent(Generic[K, V]):
    """Keeps what the last request used, however long, and about a megabyte more."""

    def __init__(self) -> None:
        self._new: dict[K, tuple[V, int]] = {}
        self._old: dict[K, tuple[V, int]] = {}
        self._size_bytes = 0

    def get(self, key: K, make: Callable[[K], tuple[V, int]]) -> V:
        """`make` gives the value, and its size in bytes."""
        if (found := self._new.get(key)) is None:
            found = self._new[key] = self._old.get(key) or make(key)
            self._size_bytes += found[1] + 200
        return found[0]

    def end_request(self) -> None:
        if self._size_bytes > _RECENT_BYTES:
            self._old, self._new, self._size_bytes = self._new, {}, 0
