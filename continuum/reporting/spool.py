"""A log's requests on disk, each message once, to be gone through many times."""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from xxhash import xxh3_128_digest

from continuum.reporting.logs import Logged
from continuum.reporting.scratch import DiskDict, Recent, temporary_database

_SCHEMA = """
CREATE TABLE requests (number INTEGER PRIMARY KEY, time REAL, packed BLOB);
CREATE INDEX by_time ON requests (time, number);
CREATE TABLE changes (number INTEGER PRIMARY KEY, packed BLOB);
"""


class Spool:
    """Requests are numbered as the log has them, and come back in the order of their times.

    Changes to them are held apart until they are kept or dropped.
    """

    def __init__(self) -> None:
        self._database = temporary_database(self, _SCHEMA)
        self._values, self._recent = DiskDict(), Recent[bytes, Any]()
        self._time = 0.0
        self.num_requests = 0

    def pack(self, values: Iterable[Any]) -> list[bytes]:
        keys = []
        for value in values:
            keys.append(key := xxh3_128_digest(data := orjson.dumps(value)))
            self._recent.get(key, lambda key, data=data: self._keep(key, data))  # type: ignore[misc]
        self._recent.end_request()
        return keys

    def _keep(self, key: bytes, data: bytes) -> tuple[Any, int]:
        return orjson.loads(self._values.setdefault(key, data)), len(data)

    def unpack(self, keys: Iterable[bytes]) -> list[Any]:
        """The values are shared, and must not be edited."""
        values = [self._recent.get(key, self._load) for key in keys]
        self._recent.end_request()
        return values

    def _load(self, key: bytes) -> tuple[Any, int]:
        return orjson.loads(data := self._values.get(key)), len(data)

    def _dump(self, request: Logged) -> bytes:
        return marshal.dumps((self.pack([request.options, *request.messages]), request[2:]))

    def _request(self, packed: bytes) -> Logged:
        keys, others = marshal.loads(packed)
        options, *messages = self.unpack(keys)
        return Logged(messages, options, *others)

    def add(self, request: Logged) -> None:
        """One with no time takes that of the one before."""
        self._time = request.time or self._time
        self.num_requests += 1
        row = (self.num_requests, self._time, self._dump(request._replace(time=self._time)))
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?)", row)

    def __iter__(self) -> Iterator[tuple[int, Logged]]:
        rows = self._database.execute("SELECT number, packed FROM requests ORDER BY time, number")
        return ((number, self._request(packed)) for number, packed in rows)

    def change(self, number: int, request: Logged) -> None:
        self._database.execute("INSERT INTO changes VALUES (?, ?)", (number, self._dump(request)))

    def with_changes(self) -> Iterator[tuple[int, Logged]]:
        rows = self._database.execute(
            "SELECT number, coalesce(changes.packed, requests.packed) FROM requests "
            "LEFT JOIN changes USING (number) ORDER BY time, number"
        )
        return ((number, self._request(packed)) for number, packed in rows)

    def before_and_after(self, number: int) -> list[Logged]:
        query = "SELECT requests.packed, changes.packed FROM requests JOIN changes USING (number)"
        row = self._database.execute(f"{query} WHERE number = ?", (number,)).fetchone()
        return list(map(self._request, row))

    def end_changes(self, *, keep: bool) -> None:
        if keep:
            self._database.execute(
                "UPDATE requests SET packed = "
                "(SELECT packed FROM changes WHERE changes.number = requests.number) "
                "WHERE number IN (SELECT number FROM changes)"
            )
        self._database.execute("DELETE FROM changes")
