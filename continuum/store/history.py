"""The record of steps and runs, written behind the calls that made them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import methodcaller
from typing import Any

import orjson
from sqlalchemy import Connection, RowMapping, Table, insert, select

from continuum.calls import ReuseStepRecord
from continuum.concurrency import ForkSafe
from continuum.store import budget
from continuum.store.schema import evictions, runs, sealed, steps
from continuum.store.store import Store
from continuum.stored import LoggedStep

DELAY_SECONDS = 0.5
MAX_PENDING = 50_000
MAX_PENDING_BYTES = 32 << 20
"""Past these, steps and their requests' text are left out rather than make a call wait."""


class History(ForkSafe):
    def __init__(self, store: Store, memory_evictions: Mapping[str, int] | None = None) -> None:
        """`memory_evictions` is a live count by tier, whose growth is recorded."""
        super().__init__()
        self._store = store
        self._evictions = {} if memory_evictions is None else memory_evictions
        self.after_fork()

    def after_fork(self) -> None:
        self._steps: list[LoggedStep] = []
        self._runs: list[dict[str, Any]] = []
        self._pending_bytes = 0
        self._recorded_evictions = Counter(self._evictions)
        self._timer: threading.Timer | None = None
        self._flushing = threading.Lock()

    def add(self, logged: LoggedStep) -> None:
        with self.lock:
            if self._has_room():
                self._pending_bytes += len(logged.request)
                fits = (
                    self._pending_bytes < MAX_PENDING_BYTES
                    and len(logged.request) < self._store.disk_bytes // 64
                )
                self._steps.append(logged if fits else logged._replace(request=b""))

    def add_run(self, run: dict[str, Any]) -> None:
        with self.lock:
            if self._has_room():
                self._runs.append(run)

    def _has_room(self) -> bool:
        if self._store.readonly:
            return False
        if self._timer is None:
            self._timer = threading.Timer(DELAY_SECONDS, self.flush)
            self._timer.name, self._timer.daemon = "continuum-history", False
            self._timer.start()
        return len(self._steps) + len(self._runs) < MAX_PENDING

    def flush(self) -> None:
        with self._flushing:
            with self.lock:
                new_steps, new_runs = self._steps, self._runs
                self._steps, self._runs, self._pending_bytes = [], [], 0
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            self._insert(steps, map(_step_row, new_steps))
            self._insert(runs, map(_run_row, new_runs))
            if new_steps or new_runs:
                self._store.write(self._save_counts)

    def _insert(self, table: Table, rows: Iterator[dict[str, Any]]) -> None:
        """In pieces, between which a small store can make room."""
        most_bytes = min(self._store.disk_bytes // 64, 1 << 20)
        for first in rows:
            piece, size_bytes = [first], first["size_bytes"]
            while size_bytes < most_bytes and (row := next(rows, None)):
                piece.append(row)
                size_bytes += row["size_bytes"]
            self._store.write(methodcaller("execute", insert(table), piece), size_bytes)

    def _save_counts(self, connection: Connection) -> None:
        evicted = Counter(dict(self._evictions)) - self._recorded_evictions
        self._recorded_evictions += evicted
        budget.count_evictions(connection, evicted, self._store.clock(), self._store.disk_bytes)
        self._store.save_uses(connection)

    def find(self, step_id: str) -> LoggedStep | None:
        self.flush()
        rows = self._store.intact(steps, select(steps).where(steps.c.step_id == step_id))
        return _logged(rows[0]) if rows else None

    def before(self, step: ReuseStepRecord, count: int) -> list[LoggedStep]:
        """The newest steps of its namespace that began before this one and kept their requests."""
        query = select(steps).where(
            steps.c.namespace == step.namespace,
            steps.c.started_at < step.started_at,
            steps.c.request != b"",
        )
        return list(
            map(_logged, self._store.intact(steps, query.order_by(steps.c.id.desc()).limit(count)))
        )

    def steps(self, since: float = 0, until: float = 1e18) -> Iterator[ReuseStepRecord]:
        return (
            _logged(row).step
            for row in self._store.scan(steps, steps.c.started_at.between(since, until))
        )

    def runs(self, since: float = 0, until: float = 1e18) -> Iterator[dict[str, Any]]:
        return (
            orjson.loads(row["record"])
            for row in self._store.scan(runs, runs.c.started_at.between(since, until))
        )

    def evictions(self, since: float = 0, until: float = 1e18) -> Counter[str]:
        counts = Counter[str]()
        for row in self._store.scan(evictions, evictions.c.happened_at.between(since, until)):
            counts[row["tier"]] += row["count"]
        return counts


def _logged(row: RowMapping) -> LoggedStep:
    return LoggedStep(
        ReuseStepRecord.from_dict(orjson.loads(row["record"])), row["model"], row["request"]
    )


def _step_row(logged: LoggedStep) -> dict[str, Any]:
    step, record = logged.step, orjson.dumps(logged.step.to_dict())
    return sealed(
        steps,
        step_id=step.id,
        key=bytes.fromhex(step.key),
        namespace=step.namespace,
        model=logged.model,
        started_at=float(step.started_at),
        size_bytes=len(record) + len(logged.request) + 200,
        record=record,
        request=logged.request,
    )


def _run_row(run: dict[str, Any]) -> dict[str, Any]:
    record = orjson.dumps(run)
    owner = {"namespace": run["namespace"], "started_at": float(run["started_at"])}
    return sealed(runs, size_bytes=len(record) + 100, record=record, **owner)
