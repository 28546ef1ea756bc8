"""The values of the finished nodes of named runs."""

from __future__ import annotations

from sqlalchemy import select

from continuum.errors import StoreError
from continuum.store.db.connections import Writing
from continuum.store.db.outage import Unreachable
from continuum.store.schema import journal
from continuum.store.store import Store


class Journal:
    def __init__(self, store: Store) -> None:
        self.store = store

    def get(self, key: bytes) -> bytes | None:
        """None if the node has not finished; empty if it has, but its value is lost."""
        try:
            rows = self.store.ask(select(journal).where(journal.c.key == key))
        except Unreachable as error:  # to go on could repeat a side effect
            raise StoreError(f"a run with a run_id needs its journal, but {error}") from None
        for row in rows:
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
            "size_bytes": size_bytes,
            "value": value,
        }
        self.store.write(
            lambda db: self.store.replace(db, journal, **row), size_bytes, Writing.BESIDE
        )
