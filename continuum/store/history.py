"""The record of steps, written behind the calls that made them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import orjson
from sqlalchemy import Connection, insert, select

from continuum.calls import ReuseStepRecord
from continuum.concurrency import ForkSafe
from continuum.store.schema import sealed, steps
from continuum.store.store import Store

DELAY_SECONDS = 0.5
MAX_PENDING = 50_000


class History(ForkSafe):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._pending: list[tuple[ReuseStepRecord, str]] = []
        self._timer: threading.Timer | None = None
        self._flushing = threading.Lock()

    def add(self, step: ReuseStepRecord, model_identity: str) -> None:
        if self._store.readonly:
            return
        with self.lock:
            if len(self._pending) < MAX_PENDING:
                self._pending.append((step, model_identity))
            if self._timer is None:
                self._timer = threading.Timer(DELAY_SECONDS, self.flush)
                self._timer.name, self._timer.daemon = "continuum-history", False
                self._timer.start()

    def flush(self) -> None:
        with self._flushing:
            with self.lock:
                pending, self._pending = self._pending, []
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            rows = [_row(step, identity) for step, identity in pending]

            def write(connection: Connection) -> None:
                connection.execute(insert(steps), rows)
                self._store.save_uses(connection)

            if rows:
                self._store.write(write, sum(row["size_bytes"] for row in rows))

    def after_fork(self) -> None:
        self._pending, self._timer, self._flushing = [], None, threading.Lock()

    def find(self, step_id: str) -> ReuseStepRecord | None:
        self.flush()
        rows = self._store.intact(steps, select(steps).where(steps.c.step_id == step_id))
        return ReuseStepRecord.from_dict(orjson.loads(rows[0]["record"])) if rows else None

    def __iter__(self) -> Iterator[ReuseStepRecord]:
        self.flush()
        for row in self._store.scan(steps):
            yield ReuseStepRecord.from_dict(orjson.loads(row["record"]))


def _row(step: ReuseStepRecord, model_identity: str) -> dict[str, Any]:
    record = orjson.dumps(step.to_dict())
    return sealed(
        steps,
        step_id=step.id,
        namespace=step.namespace,
        model=model_identity,
        started_at=float(step.started_at),
        size_bytes=len(record) + 200,
        record=record,
    )
