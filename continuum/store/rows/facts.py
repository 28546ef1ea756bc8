"""Fingerprints and model identities, remembered across runs."""

from __future__ import annotations

from sqlalchemy import select

from continuum.store.schema import facts
from continuum.store.store import Store


class FactRows:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, key: str) -> str | None:
        rows = self._store.intact(facts, select(facts).where(facts.c.key == key))
        return str(rows[0]["value"]) if rows and rows[0]["key"] == key else None

    def put(self, key: str, value: str) -> None:
        self._store.write(lambda db: self._store.replace(db, facts, key=key, value=value), 256)

    def items(self) -> dict[str, str]:
        return {row["key"]: row["value"] for row in self._store.scan(facts)}
