"""The values of the finished nodes of named runs."""

from __future__ import annotations

from sqlalchemy import select

from continuum.store.schema import journal
from continuum.store.store import Store


class Journal:
    def __init__(self, store: Store) -> None:
        self.store = store

    def get(self, key: bytes) -> bytes | None:
        """None if the node has not finished; empty if it has, but its value is lost."""
        for row in self.store.rows(select(journal).where(journal.c.key == key)):
            if self.store.verify(journal, row) and row["key"] == key:
                return bytes(row["value"])
            return b""
        return None

    def put(
        self, key: bytes, value: bytes, namespace: str, model: str = "", step_id: str = ""
    ) -> None:
        size_bytes = len(value) + 200
        row = {
            "key": key,
            "namespace": namespace,
            "model": model,
            "step_id": step_id,
            "value": value,
        }
        self.store.write(
            lambda db: self.store.replace(db, journal, size_bytes=size_bytes, **row), size_bytes
        )
