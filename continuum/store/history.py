"""The record of steps and runs, written behind the calls that made them."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import orjson
from sqlalchemy import Connection, Integer, RowMapping, Table, func, insert, select
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from continuum.calls import ReuseStepRecord, dump_steps, load_steps
from continuum.concurrency import ForkSafe
from continuum.store import budget
from continuum.store.schema import evictions, runs, sealed, steps
from continuum.store.store import Store
from continuum.stored import LoggedStep

DELAY_SECONDS = 0.5
MAX_PENDING = 50_000
MAX_PENDING_BYTES = 32 << 20
"""Past these, steps and their requests' text are left out rather than make a call wait."""
_RECORD_BYTES = 600


class _Position(FunctionElement[int]):
    """Where in some bytes others first occur, counting from 1."""

    type, inherit_cache = Integer(), True


@compiles(_Position)
def _write_position(element: _Position, compiler: SQLCompiler, **options: Any) -> str:
    whole, part = (compiler.process(clause, **options) for clause in element.clauses)
    is_sqlite = compiler.dialect.name == "sqlite"
    return f"instr({whole}, {part})" if is_sqlite else f"position({part} IN {whole})"


class History(ForkSafe):
    def __init__(self, store: Store, memory_evictions: Mapping[str, int] | None = None) -> None:
        """`memory_evictions` is a live count by tier, whose growth is recorded."""
        super().__init__()
        self._store = store
        self._piece_bytes = min(store.disk_bytes // 64, 1 << 20)
        """The most to write at once, so that a small store can make room in between."""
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
            if size_bytes := len(logged.request):
                self._pending_bytes += size_bytes
                if self._pending_bytes > MAX_PENDING_BYTES or size_bytes > self._piece_bytes:
                    logged = logged._replace(request=b"")
            self._queue(self._steps, logged)

    def add_run(self, run: dict[str, Any]) -> None:
        with self.lock:
            self._queue(self._runs, run)

    def _queue(self, pending: list[Any], item: object) -> None:
        if len(pending) < MAX_PENDING and not self._store.readonly:
            pending.append(item)
            if self._timer is None:
                self._timer = threading.Timer(DELAY_SECONDS, self.flush)
                self._timer.name, self._timer.daemon = "continuum-history", False
                self._timer.start()

    def flush(self) -> None:
        with self._flushing:
            with self.lock:
                new_steps, new_runs = self._steps, self._runs
                self._steps, self._runs, self._pending_bytes = [], [], 0
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            self._insert(steps, self._step_rows(new_steps))
            self._insert(runs, map(_run_row, new_runs))
            if new_steps or new_runs:
                self._store.write(self._save_counts)

    def _step_rows(self, pending: list[LoggedStep]) -> Iterator[dict[str, Any]]:
        """Memo hits share rows: a row of its own would cost more than the hit did."""
        hits = defaultdict[tuple[str, str], list[ReuseStepRecord]](list)
        for step, model, request in pending:
            if step.served_by == "memo":
                hits[step.namespace, model].append(step)
            else:
                yield _step_row([step], model, step.id, bytes.fromhex(step.key), request)
        size = max(1, min(256, self._piece_bytes // _RECORD_BYTES))
        for (_, model), records in hits.items():
            for first in range(0, len(records), size):
                yield _step_row(records[first : first + size], model, "", b"", b"")

    def _insert(self, table: Table, rows: Iterator[dict[str, Any]]) -> None:
        for first in rows:
            piece, size_bytes = [first], first["size_bytes"]
            while size_bytes < self._piece_bytes and (row := next(rows, None)):
                piece.append(row)
                size_bytes += row["size_bytes"]
            self._store.write(partial(_append, table, piece), size_bytes)

    def _save_counts(self, connection: Connection) -> None:
        evicted = Counter(dict(self._evictions)) - self._recorded_evictions
        self._recorded_evictions += evicted
        budget.count_evictions(connection, evicted, self._store.clock(), self._store.disk_bytes)
        self._store.save_uses(connection)

    def find(self, step_id: str) -> LoggedStep | None:
        self.flush()
        among_hits = _Position(steps.c.records, b'"id":' + orjson.dumps(step_id)) > 0
        for condition in (steps.c.step_id == step_id, (steps.c.step_id == "") & among_hits):
            rows = self._store.intact(steps, select(steps).where(condition)) if step_id else []
            for logged in (logged for row in rows for logged in _logged(row)):
                if logged.step.id == step_id:
                    return logged
        return None

    def before(self, step: ReuseStepRecord, count: int) -> list[LoggedStep]:
        """The newest steps of its namespace that began before this one and kept their requests."""
        query = select(steps).where(
            steps.c.namespace == step.namespace,
            steps.c.started_at < step.started_at,
            steps.c.request != b"",
        )
        rows = self._store.intact(steps, query.order_by(steps.c.id.desc()).limit(count))
        return [logged for row in rows for logged in _logged(row)]

    def steps(self, since: float = 0, until: float = 1e18) -> Iterator[ReuseStepRecord]:
        records = (step for row in self._store.scan(steps) for step in load_steps(row["records"]))
        return (step for step in records if since <= step.started_at <= until)

    def runs(self, since: float = 0, until: float = 1e18) -> Iterator[dict[str, Any]]:
        rows = self._store.scan(runs, runs.c.started_at.between(since, until))
        return (orjson.loads(row["record"]) for row in rows)

    def evictions(self, since: float = 0, until: float = 1e18) -> Counter[str]:
        counts = Counter[str]()
        for row in self._store.scan(evictions, evictions.c.happened_at.between(since, until)):
            counts[row["tier"]] += row["count"]
        return counts


def _append(table: Table, rows: list[dict[str, Any]], connection: Connection) -> None:
    newest = connection.scalar(select(func.max(table.c.id))) or 0
    for row in rows:
        newest = row["id"] = newest + row.get("num_steps", 1)
    connection.execute(insert(table), rows)


def _logged(row: RowMapping) -> list[LoggedStep]:
    return [LoggedStep(step, row["model"], row["request"]) for step in load_steps(row["records"])]


def _step_row(
    records: list[ReuseStepRecord], model: str, step_id: str, key: bytes, request: bytes
) -> dict[str, Any]:
    data = dump_steps(records)
    return sealed(
        steps,
        step_id=step_id,
        key=key,
        namespace=records[0].namespace,
        model=model,
        started_at=float(records[0].started_at),
        num_steps=len(records),
        size_bytes=len(data) + len(request) + 200,
        records=data,
        request=request,
    )


def _run_row(run: dict[str, Any]) -> dict[str, Any]:
    record = orjson.dumps(run)
    owner = {"namespace": run["namespace"], "started_at": float(run["started_at"])}
    return sealed(runs, size_bytes=len(record) + 100, record=record, **owner)
