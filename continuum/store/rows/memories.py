"""The memory graph's rows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, RowMapping, Table, insert, select, true, update

from continuum.batches import batched
from continuum.store.rows import budget
from continuum.store.schema import edges, memories, sealed
from continuum.store.store import Store

_BATCH = 500


class MemoryRows:
    def __init__(self, store: Store, max_entries: int) -> None:
        self.store, self._max_entries = store, max_entries

    def put(self, rows: Sequence[Mapping[str, Any]]) -> None:
        def write(connection: Connection) -> None:
            for row in rows:
                unnumbered = {name: value for name, value in row.items() if name != "id"}
                self.store.replace(connection, memories, **unnumbered)
            budget.keep_newest(connection, memories, self._max_entries)

        self.store.write(write, sum(row["size_bytes"] for row in rows))

    def update(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Rewrites rows in place, unless they have been replaced or forgotten since."""

        def write(connection: Connection) -> None:
            for row in rows:
                same = (memories.c.id == row["id"]) & (memories.c.checksum == row["checksum"])
                connection.execute(update(memories).where(same), sealed(memories, **row))

        self.store.write(write, sum(len(row["vector"]) for row in rows))

    def link(self, child: bytes, parents: Collection[bytes], namespace: str, model: str) -> None:
        def write(connection: Connection) -> None:
            known = set(connection.scalars(select(edges.c.parent).where(edges.c.key == child)))
            for parent in sorted(set(parents) - known - {child}):
                row = {"key": child, "parent": parent, "namespace": namespace, "model": model}
                connection.execute(insert(edges), sealed(edges, size_bytes=200, **row))
            budget.keep_newest(connection, edges, 16 * self._max_entries)

        if parents:
            self.store.write(write, 200 * len(parents))

    def _where_in(self, table: Any, column: str, values: Collection[bytes]) -> list[RowMapping]:
        queries = (select(table).where(table.c[column].in_(b)) for b in batched(values, _BATCH))
        return [row for query in queries for row in self.store.intact(table, query)]

    def get(self, keys: Collection[bytes]) -> list[RowMapping]:
        return self._where_in(memories, "key", keys)

    def keys_of_replies(self, digests: Collection[bytes]) -> set[bytes]:
        return {row["key"] for row in self._where_in(memories, "reply_digest", digests)}

    def children(self, keys: Collection[bytes]) -> set[bytes]:
        return {row["key"] for row in self._where_in(edges, "parent", keys)}

    def parents(self, key: bytes) -> set[bytes]:
        return {row["parent"] for row in self._where_in(edges, "key", [key])}

    def of_namespace(self, namespace: str) -> Iterator[RowMapping]:
        return self.store.scan(memories, memories.c.namespace == namespace)

    def copy_from(self, source: MemoryRows, namespace: str | None = None) -> None:
        def scan(table: Table) -> Iterator[RowMapping]:
            is_wanted = true() if namespace is None else table.c.namespace == namespace
            return source.store.scan(table, is_wanted)

        for row in scan(memories):
            if not self.get([row["key"]]):
                self.put([dict(row)])
        for row in scan(edges):
            self.link(row["key"], [row["parent"]], row["namespace"], row["model"])

    def totals(self) -> tuple[int, int]:
        return self.store.totals(memories)
